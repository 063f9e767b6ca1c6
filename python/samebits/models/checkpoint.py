"""Reads models and tokenizers through transformers. Whatever goes wrong there becomes a one-line error."""

import importlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from samebits._errors import is_out_of_memory, one_line

ModelName = str | os.PathLike[str]

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def import_extra(name: str) -> Any:
    """A module that the `hf` extra installs."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"this needs {name}: install samebits with its hf extra, `pip install '.[hf]'`") from error


@contextmanager
def _loading(what: str, name: ModelName) -> Iterator[Any]:
    """Gives transformers, silenced: all that it would only warn about is checked here, and refused."""
    transformers = import_extra("transformers")
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield transformers
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # each format's reader has exceptions of its own, and Rust's panic is no Exception
        if is_out_of_memory(error):
            raise
        raise OSError(f"cannot load the {what} of {name}: {one_line(error)}") from error
    finally:
        logging.set_verbosity(verbosity)


def _require_json_objects(name: ModelName, *files: str) -> None:
    """transformers would not say which file is damaged, and would skip a damaged generation_config.json."""
    for file in files:
        if (path := Path(name, file)).is_file():
            try:
                settings = json.loads(path.read_bytes())
            except ValueError as error:
                raise ValueError(f"{file} is damaged: {error}") from error
            if not isinstance(settings, dict):
                raise ValueError(f"{file} is damaged: it holds no JSON object")


def _require_end_tokens(model: Any) -> None:
    ends = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    if ends is not None and not all(isinstance(end, int) for end in (ends if isinstance(ends, list) else [ends])):
        raise ValueError(f"eos_token_id needs to be an integer or a list of them, got {ends!r}")


def load_config(name: ModelName) -> Any:
    path = Path(name)
    if path.is_dir() and not (path / "config.json").is_file():
        raise OSError(f"the folder {name} has no config.json")
    try:
        with _loading("configuration", name) as transformers:
            _require_json_objects(name, "config.json")
            return transformers.AutoConfig.from_pretrained(os.fspath(name), trust_remote_code=False)
    except OSError as error:
        if path.is_dir() or not isinstance(error.__cause__, OSError):
            raise
        raise OSError(f"the model {name} is neither a folder nor a hub model that can be reached") from error


def load_transformers_model(
    name: ModelName, dtype: torch.dtype | None = None, check_config: Callable[[Any], object] | None = None
) -> Any:
    """A causal language model on the CPU, from a hub name or a folder.

    Args:
        dtype: `None` keeps the checkpoint's.
        check_config: may refuse the configuration before any weights are downloaded.
    """
    config = load_config(name)
    if check_config is not None:
        try:
            check_config(config)
        except (AttributeError, TypeError) as error:
            raise ValueError(f"the configuration of {name} has a setting of the wrong type: {error}") from error
    with _loading("weights", name) as transformers, torch.device("cpu"):
        _require_json_objects(name, "generation_config.json", "model.safetensors.index.json")
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            os.fspath(name),
            config=config,
            dtype=dtype or "auto",
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        _require_end_tokens(model)
    faults = {
        "lacks": report["missing_keys"],
        "has the wrong shape for": [entry[0] for entry in report["mismatched_keys"]],
        "holds the unknown tensor": report["unexpected_keys"],
    }
    for fault, tensors in faults.items():
        if tensors:
            others = f" and {len(tensors) - 1} more" if len(tensors) > 1 else ""
            raise ValueError(f"the checkpoint {name} {fault} {min(tensors)}{others}")
    return model.eval()


def load_tokenizer(name: ModelName) -> Any | None:
    """The model's tokenizer, or `None` for a folder that has none."""
    if Path(name).is_dir() and not any(Path(name, file).is_file() for file in _TOKENIZER_FILES):
        return None
    with _loading("tokenizer", name) as transformers:
        _require_json_objects(name, "tokenizer.json", "tokenizer_config.json")
        tokenizer = transformers.AutoTokenizer.from_pretrained(os.fspath(name), trust_remote_code=False)
        tokenizer.decode(tokenizer.encode("a", verbose=False))  # some damage shows only in use
        return tokenizer
