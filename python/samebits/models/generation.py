"""What the decoder takes from a model's generation settings, and a warning of what it leaves."""

import operator
import warnings
from collections.abc import Collection, Mapping
from typing import Any

# Settings that cannot change a text. Every other one that a model sets is named, whatever transformers adds later.
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_BOOKKEEPING = ("_", "transformers_version", "output_", "return_dict", "use_cache", "cache_", "compile_", "disable_")

# By transformers' names, the decoder's own. The second group applies only with `do_sample`.
_SETTINGS = {"max_new_tokens": "max_new_tokens", "repetition_penalty": "repetition_penalty", "stop_strings": "stop"}
_SAMPLING = {name: name for name in ("temperature", "top_k", "top_p", "min_p")}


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
    own = checked_end_tokens("eos_token_id", model.config.get_text_config().eos_token_id if ends is None else ends)
    tokenizers = checked_end_tokens("the tokenizer's eos_token_id", getattr(tokenizer, "eos_token_id", None))
    return tuple(dict.fromkeys(own + tokenizers))


def read_settings(generation: Any, use: bool) -> dict[str, Any]:
    """The arguments of `generate` that a `GenerationConfig` states, or none unless `use`. Warns of all the others."""
    known = {*_SETTINGS, *_SAMPLING, "do_sample"}
    if left := _stated(generation, known if use else ()):
        hint = "" if use or not known & left.keys() else ", unless you ask to use the generation config"
        listed = ", ".join(f"{name}={value}" for name, value in left.items())
        warnings.warn(f"the model's {listed} will not be applied: only the options passed are{hint}", stacklevel=4)
    if not use:
        return {}
    names = _SETTINGS | _SAMPLING if generation.do_sample else _SETTINGS
    settings = {ours: value for name, ours in names.items() if (value := getattr(generation, name, None)) is not None}
    return {"temperature": 1.0} | settings if generation.do_sample else settings


def _stated(generation: Any, apart_from: Collection[str]) -> dict[str, Any]:
    """All that differs from a default `GenerationConfig`."""
    blank = type(generation)()
    # transformers leaves a setting at None until `generate` fills it in from these.
    defaults = {**vars(blank), **getattr(blank, "_get_default_generation_params", dict)()}
    return {
        name: value.to_dict() if hasattr(value, "to_dict") else value
        for name, value in vars(generation).items()
        if name not in (*_TOKEN_IDS, *apart_from)
        and not name.startswith(_BOOKKEEPING)
        and value not in (None, [], defaults.get(name))
        and value is not False
    }
