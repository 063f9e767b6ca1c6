"""What the running texts keep on the device, and how a plan gets there. csrc/ops/rounds/params.h has the meanings."""

import struct
from array import array
from collections.abc import Sequence
from enum import IntEnum
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.decoder.graphs import is_queued
from samebits.decoder.pages import PAGE_SIZE, pages_for
from samebits.decoder.requests import Task
from samebits.decoder.scheduler import Plan
from samebits.models.blocks import PassInputs
from samebits.models.seeds import sampling_key
from samebits.ops.sampling import sample

round_ops: Any = torch.ops._samebits_rounds

# Every setting is data, so that the same graphs serve every prompt. These are the words of a place's row.
_SETTINGS = struct.Struct("=qii7f4x")
_TOP_K, _PROMPT_LENGTH, _TEMPERATURE, _TOP_P, _MIN_P, _LOGPROB_TEMPERATURE, _PENALTIES = 2, 3, 4, 5, 6, 7, slice(8, 11)
_WORDS = _SETTINGS.size // 4
_LEAST = torch.finfo(torch.float32).tiny  # a value above 0 must not round to 0
_PADDING = (-1, 0, 0, 0)


class Model(IntEnum):
    """Whose pass is packed."""

    TARGET = 0
    WITH_OWN_CACHE = 1
    ON_TARGETS_CACHE = 2


class Texts(NamedTuple):
    tokens: Tensor  # [places, capacity]
    lengths: Tensor  # [places]
    limits: Tensor  # [places]


class Draws(NamedTuple):
    """For each logit row of a pass, what it needs to pick a token."""

    fields: Tensor  # [6, rows]
    settings: Tensor  # [rows, words]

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


class DeviceState:
    """All of it lies in one buffer, so that whatever a plan changes travels in one copy."""

    def __init__(self, places: int, capacity: int, draft_tokens: int, device: torch.device) -> None:
        widths = [capacity, 1, 1, _WORDS, pages_for(capacity), len(_PADDING), draft_tokens, draft_tokens]
        self._buffer = torch.zeros(places * sum(widths), dtype=torch.int32, device=device)
        parts = self._buffer.split_with_sizes([places * width for width in widths])
        tables = [part.view(places, width) for part, width in zip(parts, widths, strict=True)]
        tokens, lengths, limits, self._settings, self._pages, self.entries, self.drafts, self.leaves = tables
        self.texts = Texts(tokens, lengths[:, 0], limits[:, 0])
        self._entries: list[int] = []

    def load(self, plan: Plan[Task], entries: int, drafts: Sequence[list[int]] | None) -> None:
        """Queues the changes. A round that only goes on with the last one's texts has none."""
        indices, values = array("i"), array("i")

        def write(table: Tensor, row: int, column: int, words: Sequence[int]) -> None:
            start = int(table.storage_offset()) + row * table.stride(0) + column
            indices.extend(range(start, start + len(words)))
            values.extend(words)

        for place, task in plan.admitted:
            write(self.texts.tokens, place, 0, task.text)
            write(self.texts.lengths, place, 0, [len(task.text)])
            write(self.texts.limits, place, 0, [task.limit])
            write(self._settings, place, 0, _words(task))
        for place, first, pages in plan.new_pages:
            write(self._pages, place, first, pages)
        padded = [*plan.entries, *_PADDING * (entries - len(plan.jobs))]
        if padded != self._entries:
            write(self.entries, 0, 0, padded)
        if drafts is not None:
            width = self.drafts.shape[1]
            write(self.drafts, 0, 0, list(chain.from_iterable(draft + [-1] * (width - len(draft)) for draft in drafts)))
        if indices:
            changes = torch.frombuffer(indices + values, dtype=torch.int32)
            if self._buffer.is_cuda:
                changes = changes.pin_memory().to(self._buffer.device, non_blocking=True)
            self._buffer.scatter_(0, changes[: len(indices)].long(), changes[len(indices) :])
        self._entries = padded

    def pack(
        self, model: Model, drafts: Tensor, leaves: int, rows: int, logit_rows: int, logit_offsets: Tensor
    ) -> tuple[PassInputs, Draws]:
        """A pass over as many entries as `drafts` has. Where the host can see how many rows it has, it has no more."""
        new, entries = self._buffer.new_empty, len(drafts)
        fields, draws, settings = new((4, rows)), new((6, logit_rows)), new((logit_rows, _WORDS))
        block_table, row_offsets, seq_lens = new((entries, self._pages.shape[1])), new(entries + 1), new(entries)
        round_ops.pack(
            fields, draws, settings, block_table, row_offsets, logit_offsets, seq_lens, *self.texts,
            self.entries[:entries], drafts, self.leaves[:entries, :leaves], self._pages, self._settings, PAGE_SIZE,
            int(model),
        )  # fmt: skip
        if not is_queued(drafts.device):
            rows, logit_rows = max(int(row_offsets[-1]), 1), int(logit_offsets[-1])
            fields, draws, settings = fields[:, :rows], draws[:, :logit_rows], settings[:logit_rows]
        tokens, positions, slots, parents = fields
        inputs = PassInputs(tokens, positions, slots, row_offsets, seq_lens, block_table, wanted=draws[0])
        return inputs._replace(parents=parents) if leaves else inputs, Draws(draws, settings)


def _words(task: Task) -> Sequence[int]:
    own = task.settings
    heat = own.temperature and max(own.temperature, _LEAST)
    key = sampling_key(own.seed, task.text[: task.prompt_length])
    words = _SETTINGS.pack(
        key, min(own.top_k, 2**31 - 1), task.prompt_length, heat, max(own.top_p, _LEAST), own.min_p,
        heat if own.logprobs_at_temperature and heat else 1, max(own.repetition_penalty, _LEAST), own.presence_penalty,
        own.frequency_penalty,
    )  # fmt: skip
    return array("i", words)
