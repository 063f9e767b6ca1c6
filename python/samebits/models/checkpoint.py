"""Reads models and tokenizers through transformers. Whatever goes wrong there becomes a one-line error."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from samebits._errors import first_of, is_out_of_memory, one_line
from samebits._extras import import_extra
from samebits.models.folder import (
    CONFIG_TEXTS,
    TOKENIZER_TEXTS,
    WEIGHTS_TEXTS,
    ModelName,
    lacks_tokenizer,
    readable,
    require_one_model,
)

__all__ = [
    "ModelName",
    "further_layers",
    "load_config",
    "load_tokenizer",
    "load_transformers_model",
    "loading",
    "require_end_tokens",
]


@contextmanager
def loading(what: str, name: ModelName, texts: Sequence[str], revision: str | None) -> Iterator[tuple[Any, str]]:
    """Gives transformers, and the name to load from. Its log is silenced: the faults that it logs are refused here."""
    transformers = import_extra("transformers")
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    source = os.fspath(name)
    try:
        with readable(name, texts, revision) as source:
            yield transformers, source
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # each format's reader has exceptions of its own, and Rust's panic is no Exception
        if is_out_of_memory(error):
            raise
        cause = one_line(error).replace(source, os.fspath(name))
        raise OSError(f"cannot load the {what} of {name}: {cause}") from error
    finally:
        logging.set_verbosity(verbosity)


def require_end_tokens(model: Any) -> None:
    ends = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    if ends is not None and not all(isinstance(end, int) for end in (ends if isinstance(ends, list) else [ends])):
        raise ValueError(f"eos_token_id needs to be an integer or a list of them, got {ends!r}")


def further_layers(config: Any) -> tuple[str, ...]:
    """How the names begin of the layers that predict further tokens, which DeepSeek stores after the others."""
    count = getattr(config, "num_nextn_predict_layers", None) or 0
    return tuple(f"model.layers.{config.num_hidden_layers + i}." for i in range(count))


def load_config(name: ModelName, revision: str | None = None) -> Any:
    path = Path(name)
    if path.is_dir() and revision is not None:
        raise ValueError(f"revision needs a model on the hub, but {name} is a folder")
    if path.is_dir() and not (path / "config.json").is_file():
        raise OSError(f"the folder {name} has no config.json")
    try:
        with loading("configuration", name, CONFIG_TEXTS, revision) as (transformers, source):
            return transformers.AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)
    except OSError as error:
        if path.is_dir() or not isinstance(error.__cause__, OSError):
            raise
        at = "" if revision is None else f" at the revision {revision}"
        raise OSError(f"the model {name} is neither a folder nor a hub model that can be reached{at}") from error


def load_transformers_model(
    name: ModelName,
    dtype: torch.dtype | None = None,
    check_config: Callable[[Any], object] | None = None,
    revision: str | None = None,
) -> Any:
    """A causal language model on the CPU, from a hub name or a folder. Its weights may be mappings of the files.

    Args:
        dtype: `None` keeps the checkpoint's.
        check_config: may refuse the configuration before any weights are downloaded.
    """
    config = load_config(name, revision)
    if check_config is not None:
        try:
            check_config(config)
        except (AttributeError, TypeError) as error:
            raise ValueError(f"the configuration of {name} has a setting of the wrong type: {error}") from error
    with loading("weights", name, WEIGHTS_TEXTS, revision) as (transformers, source), torch.device("cpu"):
        require_one_model(Path(source))
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            source,
            config=config,
            revision=revision,
            dtype=dtype or "auto",
            attn_implementation=None,  # config.json may name a kernel that is not installed, and that we do not need
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        require_end_tokens(model)
    faults = {
        "lacks": report["missing_keys"],
        "has the wrong shape for": [entry[0] for entry in report["mismatched_keys"]],
        "holds the unknown tensor": [
            key for key in report["unexpected_keys"] if not key.startswith(further_layers(config))
        ],
    }
    for fault, tensors in faults.items():
        if tensors:
            raise ValueError(f"the checkpoint {name} {fault} {first_of(tensors)}")
    return model.eval()


def load_tokenizer(name: ModelName, revision: str | None = None) -> Any | None:
    """The model's tokenizer, or `None` for a folder that has none."""
    if lacks_tokenizer(name):
        return None
    with loading("tokenizer", name, TOKENIZER_TEXTS, revision) as (transformers, source):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=False)
        tokenizer.decode(tokenizer.encode("a", verbose=False))  # some damage shows only in use
        return tokenizer
