"""What the running texts keep on the device, and how a plan gets there. csrc/ops/rounds/params.h has the meanings."""

from array import array
from collections.abc import Sequence
from enum import IntEnum
from itertools import chain

import torch
from torch import Tensor

from samebits.decoder.draws import SETTINGS_WORDS, Draws, Texts, round_ops, settings_words
from samebits.decoder.graphs import is_queued, upload
from samebits.decoder.pages import PAGE_SIZE, pages_for
from samebits.decoder.requests import Task
from samebits.decoder.scheduler import Plan
from samebits.models.blocks import PassInputs, Recurrence

_PADDING = (-1, 0, 0, 0)


class Model(IntEnum):
    """Whose pass is packed."""

    TARGET = 0
    WITH_OWN_CACHE = 1
    ON_TARGETS_CACHE = 2


class DeviceState:
    """All of it lies in one buffer, so that whatever a plan changes travels in one copy."""

    def __init__(self, places: int, capacity: int, draft_tokens: int, device: torch.device) -> None:
        widths = [capacity, 1, 1, SETTINGS_WORDS, pages_for(capacity), len(_PADDING), draft_tokens, draft_tokens, 1, 1]
        self._buffer = torch.zeros(places * sum(widths), dtype=torch.int32, device=device)
        parts = self._buffer.split_with_sizes([places * width for width in widths])
        tables = [part.view(places, width) for part, width in zip(parts, widths, strict=True)]
        tokens, lengths, limits, self._settings, self._pages, self.entries, self.drafts, self.leaves = tables[:-2]
        self._held = parts[-2:]  # by the target's states, and by those of a model with its own cache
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
            write(self._settings, place, 0, settings_words(task.settings, task.text[: task.prompt_length]))
        for place, first, pages in plan.new_pages:
            write(self._pages, place, first, pages)
        padded = [*plan.entries, *_PADDING * (entries - len(plan.jobs))]
        if padded != self._entries:
            write(self.entries, 0, 0, padded)
        if drafts is not None:
            width = self.drafts.shape[1]
            write(self.drafts, 0, 0, list(chain.from_iterable(draft + [-1] * (width - len(draft)) for draft in drafts)))
        if indices:
            changes = upload(indices + values, self._buffer.device)
            self._buffer.scatter_(0, changes[: len(indices)].long(), changes[len(indices) :])
        self._entries = padded

    def pack(
        self,
        model: Model,
        drafts: Tensor,
        leaves: int,
        rows: int,
        logit_rows: int,
        logit_offsets: Tensor,
        has_states: bool,
    ) -> tuple[PassInputs, Draws]:
        """A pass over as many entries as `drafts` has. Where the host can see how many rows it has, it has no more."""
        new, entries = self._buffer.new_empty, len(drafts)
        fields, draws, settings = new((4, rows)), new((6, logit_rows)), new((logit_rows, SETTINGS_WORDS))
        block_table, row_offsets, seq_lens = new((entries, self._pages.shape[1])), new(entries + 1), new(entries)
        states, held = new((len(Recurrence._fields), entries * has_states)), self._held[model == Model.WITH_OWN_CACHE]
        round_ops.pack(
            fields, draws, settings, block_table, row_offsets, logit_offsets, seq_lens, states, held, *self.texts,
            self.entries[:entries], drafts, self.leaves[:entries, :leaves], self._pages, self._settings, PAGE_SIZE,
            int(model),
        )  # fmt: skip
        if not is_queued(drafts.device):
            rows, logit_rows = max(int(row_offsets[-1]), 1), int(logit_offsets[-1])
            fields, draws, settings = fields[:, :rows], draws[:, :logit_rows], settings[:logit_rows]
        tokens, positions, slots, parents = fields
        inputs = PassInputs(
            tokens,
            positions,
            slots,
            row_offsets,
            seq_lens,
            block_table,
            wanted=draws[0],
            recurrence=Recurrence(*states),
        )
        return inputs._replace(parents=parents) if leaves else inputs, Draws(draws, settings)
