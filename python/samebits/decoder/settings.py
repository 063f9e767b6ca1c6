"""One prompt's settings, and the checks on them."""

import operator
import reprlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch

from samebits.decoder.arguments import is_list, require_count, require_text
from samebits.models.generation import checked_end_tokens

MOST_SAMPLES, MOST_TOP_LOGPROBS = 65536, 256
_LARGEST = torch.finfo(torch.float32).max


@dataclass(frozen=True)
class Settings:
    """All that decides a result, besides the model and the prompt. `Decoder.generate` says what each means."""

    max_new_tokens: int = 128
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0
    n: int = 1
    stop: tuple[str, ...] = ()
    eos_token_ids: tuple[int, ...] = ()
    top_logprobs: int = 0
    logprobs_at_temperature: bool = False

    @property
    def penalizes(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)

    def changed(self, changes: Mapping[str, Any]) -> "Settings":
        """With each change checked. `None` changes nothing."""
        return replace(self, **checked_settings(changes)) if changes else self

    def samples(self) -> Iterator["Settings"]:
        """The settings with which each of the `n` samples comes alone."""
        if self.n > 1 and self.temperature == 0:
            warnings.warn("with temperature 0, which is greedy, all n samples of a prompt are equal", stacklevel=1)
        for seed in range(self.seed, self.seed + self.n):
            yield self if self.n == 1 else replace(self, seed=seed if seed < 2**64 else seed - 2**64, n=1)


def no_such_setting(name: str) -> str:
    return f"there is no setting {name!r}; these are: {', '.join(_CHECKS)}"


def checked_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := [name for name in given if name not in _CHECKS]:
        raise TypeError(no_such_setting(unknown[0]))
    return {name: _CHECKS[name](name, _plain(value)) for name, value in given.items() if value is not None}


def for_each_prompt(defaults: Settings, given: Mapping[str, Any], prompts: int) -> list[Settings]:
    """From settings that are each one value, or a list with one for each prompt."""
    values = {name: _plain(value) for name, value in given.items()}
    values = {name: list(value) if is_list(value) else value for name, value in values.items()}
    lists = {name: value for name, value in values.items() if _has_one_for_each(name, value)}
    common = defaults.changed({name: value for name, value in values.items() if name not in lists})
    for name, each in lists.items():
        if len(each) != prompts:
            what = "integer" if name == "seed" else "list" if name in _LISTS else "value"
            raise ValueError(f"{name} needs one {what} for each of the {prompts} prompts, got {len(each)}")
    settings = []
    for index in range(prompts):
        try:
            settings.append(common.changed({name: each[index] for name, each in lists.items()}))
        except (TypeError, ValueError) as error:
            raise type(error)(f"prompt {index}: {error}") from None
    return settings


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _has_one_for_each(name: str, value: Any) -> bool:
    if name in _LISTS:
        return isinstance(value, list) and any(each is None or is_list(_plain(each)) for each in value)
    return isinstance(value, list)


def _count(least: int, most: int | None = None) -> Callable[[str, Any], int]:
    def checked(name: str, value: Any) -> int:
        require_count(name, value, least)
        if most is not None and value > most:
            raise ValueError(f"{name} needs to be at most {most}, got {value}")
        return operator.index(value)

    return checked


def _number(needed: str, holds: Callable[[Any], bool]) -> Callable[[str, Any], float]:
    def checked(name: str, value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, Real):
            raise ValueError(f"{name} needs to be a number, got {reprlib.repr(value)}")
        if not holds(value):
            raise ValueError(f"{name} needs to be {needed}, got {reprlib.repr(value)}")
        return float(value)

    return checked


def _seed(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} needs to be an integer, got {reprlib.repr(value)}")
    if not -(2**63) <= value < 2**64:
        raise ValueError(f"{name} needs to fit 64 bits, got {value}")
    return operator.index(value)


def _stop_strings(name: str, value: Any) -> tuple[str, ...]:
    strings = tuple(value) if is_list(value) else (value,)
    for string in strings:
        if not isinstance(string, str) or not string:
            raise ValueError(f"{name} needs to be a list of strings that are not empty, got {reprlib.repr(value)}")
        require_text(name, string)
    return strings


def _switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} needs to be true or false, got {reprlib.repr(value)}")
    return value


_LISTS = ("stop", "eos_token_ids")
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "max_new_tokens": _count(0),
    "temperature": _number("finite and not negative", lambda value: 0 <= value <= _LARGEST),
    "top_k": _count(0),
    "top_p": _number("above 0 and at most 1", lambda value: 0 < value <= 1),
    "min_p": _number("from 0 to 1", lambda value: 0 <= value <= 1),
    "repetition_penalty": _number("finite and above 0", lambda value: 0 < value <= _LARGEST),
    "presence_penalty": _number("finite", lambda value: abs(value) <= _LARGEST),
    "frequency_penalty": _number("finite", lambda value: abs(value) <= _LARGEST),
    "seed": _seed,
    "n": _count(1, MOST_SAMPLES),
    "stop": _stop_strings,
    "eos_token_ids": checked_end_tokens,
    "top_logprobs": _count(0, MOST_TOP_LOGPROBS),
    "logprobs_at_temperature": _switch,
}
