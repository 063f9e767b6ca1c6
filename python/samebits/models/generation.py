"""What the decoder takes from a model's generation settings: the end tokens. It warns of the rest."""

import operator
import warnings
from collections.abc import Mapping
from typing import Any

# Settings that cannot change a text. Every other one that a model sets is named, whatever transformers adds later.
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_BOOKKEEPING = ("_", "transformers_version", "output_", "return_dict", "use_cache", "cache_", "compile_", "disable_")


def checked_end_tokens(name: str, ids: Any) -> tuple[int, ...]:
    """From `None`, one integer of any library, or several."""
    values = ids.tolist() if hasattr(ids, "tolist") else ids
    if values is None:
        return ()
    several = hasattr(values, "__iter__") and not isinstance(values, str | bytes | bytearray | Mapping)
    try:
        return tuple(map(operator.index, values if several else [values]))
    except TypeError:
        raise TypeError(f"{name} needs to be an integer or a list of them, got {ids!r}") from None


def read_end_tokens(model: Any, tokenizer: Any | None) -> tuple[int, ...]:
    """A transformers model's end tokens, and its tokenizer's, which a fine-tuned chat model often has only there."""
    ends = model.generation_config.eos_token_id
    own = checked_end_tokens("eos_token_id", model.config.eos_token_id if ends is None else ends)
    tokenizers = checked_end_tokens("the tokenizer's eos_token_id", getattr(tokenizer, "eos_token_id", None))
    return tuple(dict.fromkeys(own + tokenizers))


def warn_of_replaced_settings(generation: Any) -> None:
    """Names all that differs from a default `GenerationConfig`."""
    blank = type(generation)()
    # transformers leaves a setting at None until `generate` fills it in from these.
    defaults = {**vars(blank), **getattr(blank, "_get_default_generation_params", dict)()}
    replaced = [
        f"{name}={value.to_dict() if hasattr(value, 'to_dict') else value}"
        for name, value in vars(generation).items()
        if name not in _TOKEN_IDS
        and not name.startswith(_BOOKKEEPING)
        and value not in (None, [], defaults.get(name))
        and value is not False
    ]
    if replaced:
        message = f"the model's {', '.join(replaced)} will not be applied: only the options passed are"
        warnings.warn(message, stacklevel=3)
