"""From logits to a token, by a text's settings. csrc/ops/rounds/params.h has the meanings of the fields."""

import struct
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.decoder.settings import Settings
from samebits.models.seeds import sampling_key
from samebits.ops.sampling import sample

round_ops: Any = torch.ops._samebits_rounds

# Every setting is data, so that the same graphs serve every prompt. These are the words of a place's row.
_SETTINGS = struct.Struct("=qii7f4x")
_TOP_K, _PROMPT_LENGTH, _TEMPERATURE, _TOP_P, _MIN_P, _LOGPROB_TEMPERATURE, _PENALTIES = 2, 3, 4, 5, 6, 7, slice(8, 11)
SETTINGS_WORDS = _SETTINGS.size // 4
_LEAST = torch.finfo(torch.float32).tiny  # a value above 0 must not round to 0


class Texts(NamedTuple):
    tokens: Tensor  # [places, capacity]
    lengths: Tensor  # [places]
    limits: Tensor  # [places]


class Draws(NamedTuple):
    """For each logit row of a pass, what it needs to pick a token."""

    fields: Tensor  # [6, rows]
    settings: Tensor  # [rows, words]

    @classmethod
    def of(cls, places: Tensor, tokens: Tensor, positions: Tensor, settings: Tensor) -> "Draws":
        """For rows that `pack` did not make. Each has its text's place, and its own token and position."""
        return cls(torch.stack([places, places, positions.int() + 1, tokens, tokens, places]), settings)

    @property
    def next_tokens(self) -> Tensor:
        """-1 past the end of a text."""
        return self.fields[3]

    @property
    def logprob_temperature(self) -> Tensor:
        return self.settings.view(torch.float32)[:, _LOGPROB_TEMPERATURE]

    def penalized(self, logits: Tensor, texts: Texts) -> Tensor:
        out = torch.empty_like(logits, dtype=torch.float32, memory_format=torch.contiguous_format)
        penalties = self.settings.view(torch.float32)[:, _PENALTIES]
        round_ops.penalize(out, logits, *texts, self.fields, penalties, self.settings[:, _PROMPT_LENGTH])
        return out

    def sample(self, logits: Tensor, token_ids: Tensor | None, out: Tensor) -> None:
        floats = self.settings.view(torch.float32)
        sample(
            logits, self.settings.view(torch.int64)[:, 0], self.fields[2], temperature=floats[:, _TEMPERATURE],
            top_k=self.settings[:, _TOP_K], top_p=floats[:, _TOP_P], min_p=floats[:, _MIN_P], token_ids=token_ids,
            out=out,
        )  # fmt: skip


def settings_words(own: Settings, prompt: Sequence[int]) -> "array[int]":
    heat = own.temperature and max(own.temperature, _LEAST)
    words = _SETTINGS.pack(
        sampling_key(own.seed, prompt), min(own.top_k, 2**31 - 1), len(prompt), heat, max(own.top_p, _LEAST), own.min_p,
        heat if own.logprobs_at_temperature and heat else 1, max(own.repetition_penalty, _LEAST), own.presence_penalty,
        own.frequency_penalty,
    )  # fmt: skip
    return array("i", words)
