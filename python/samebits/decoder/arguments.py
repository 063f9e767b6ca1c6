"""Checks on what users pass to the decoder."""

import operator
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from samebits.decoder.state import Sampling
from samebits.decoder.text import encode_prompt
from samebits.models.config import ModelConfig

Prompt = str | Sequence[int] | Tensor

_FLOAT32 = torch.finfo(torch.float32)
# Iterating over these works, and gives what the user did not mean: bytes, keys, or an order of Python's choosing.
_NOT_LISTS = (bytes, bytearray, memoryview, Mapping, set, frozenset)


def require_count(name: str, value: int, least: int) -> None:
    if not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} needs to be an integer of {least} or more, got {value!r}")


def checked_sampling(temperature: float, top_k: int, top_p: float) -> Sampling:
    """The values will be float32 tensors, in which one above 0 must not round to 0."""
    if not (_is_real(temperature) and 0 <= temperature <= _FLOAT32.max):
        raise ValueError(f"temperature needs to be finite and not negative, got {temperature!r}")
    require_count("top_k", top_k, 0)
    if not (_is_real(top_p) and 0 < top_p <= 1):
        raise ValueError(f"top_p needs to be above 0 and at most 1, got {top_p!r}")
    return Sampling(temperature and max(temperature, _FLOAT32.tiny), top_k, max(top_p, _FLOAT32.tiny))


def _is_real(value: object) -> bool:
    return isinstance(value, Real)


def checked_seeds(seed: int | Sequence[int] | Tensor, prompts: int) -> list[int]:
    """One for each prompt."""
    given = seed.tolist() if hasattr(seed, "tolist") else seed
    try:
        seeds = _integers(given if hasattr(given, "__iter__") else [given] * prompts)
    except TypeError:
        raise TypeError(f"seed needs to be an integer, or a list with one for each prompt, got {seed!r}") from None
    if len(seeds) != prompts:
        raise ValueError(f"seed needs one integer for each of the {prompts} prompts, got {len(seeds)}")
    for one in seeds:
        if not -(2**63) <= one < 2**64:
            raise ValueError(f"seed needs to fit 64 bits, got {one}")
    return seeds


def checked_prompts(prompts: Iterable[Prompt], tokenizer: Any | None, config: ModelConfig) -> list[list[int]]:
    if isinstance(prompts, (str, *_NOT_LISTS)) or not hasattr(prompts, "__iter__"):
        got = "one string" if isinstance(prompts, str) else type(prompts).__name__
        hint = '. From a tokenizer\'s output, pass its "input_ids", unpadded' if isinstance(prompts, Mapping) else ""
        raise TypeError(f"prompts needs to be a list of prompts, each a string or a list of token ids, got {got}{hint}")
    return [checked_prompt(f"prompt {index}", prompt, tokenizer, config) for index, prompt in enumerate(prompts)]


def checked_prompt(name: str, prompt: Prompt, tokenizer: Any | None, config: ModelConfig) -> list[int]:
    if isinstance(prompt, str):
        if tokenizer is None:
            raise ValueError(f"{name} is text, but this model has no tokenizer: pass token ids")
        if any("\ud800" <= character <= "\udfff" for character in set(prompt)):
            raise ValueError(f"{name} is not valid text: it holds a lone surrogate")
        prompt = encode_prompt(tokenizer, prompt) if prompt else []
    try:
        ids = _integers(prompt)
    except TypeError:
        got = type(prompt).__name__
        raise TypeError(
            f"{name} needs to be a string or a flat list of token ids, got this {got}: {reprlib.repr(prompt)}"
        ) from None
    if not ids:
        raise ValueError(f"{name} is empty")
    if len(ids) > config.context:
        raise ValueError(f"{name} has {len(ids)} tokens, past the model's context of {config.context}")
    for token in ids:
        if not 0 <= token < config.vocab_size:
            raise ValueError(f"{name} holds the id {token}, outside the vocabulary of {config.vocab_size}")
    return ids


def _integers(values: Any) -> list[int]:
    """Or a `TypeError`, for a mask of booleans too."""
    if isinstance(values, _NOT_LISTS):
        raise TypeError
    listed = list(values.tolist() if hasattr(values, "tolist") else values)
    if bool in set(map(type, listed)):
        raise TypeError
    return list(map(operator.index, listed))
