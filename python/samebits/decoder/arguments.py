"""Checks on the numbers that users pass to the decoder."""

import operator
from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

from samebits.decoder.state import Sampling

_FLOAT32 = torch.finfo(torch.float32)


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
    """One for each prompt, as int64."""
    given = seed.tolist() if isinstance(seed, Tensor) else seed
    try:
        seeds = [operator.index(one) for one in (given if hasattr(given, "__iter__") else [given] * prompts)]
    except TypeError:
        raise TypeError(f"seed needs to be an integer, or a list with one for each prompt, got {seed!r}") from None
    if len(seeds) != prompts:
        raise ValueError(f"seed needs one integer for each of the {prompts} prompts, got {len(seeds)}")
    for one in seeds:
        if not -(2**63) <= one < 2**64:
            raise ValueError(f"seed needs to fit 64 bits, got {one}")
    return [one - 2**64 if one >= 2**63 else one for one in seeds]
