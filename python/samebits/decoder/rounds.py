"""A round: draft, pack, verify, pick and accept. On a GPU it is one graph, and waits for nothing from the host."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from samebits.decoder.capture import Arena
from samebits.decoder.drafters import DraftModel, ModelDrafter
from samebits.decoder.graphs import Download, Graphs, is_queued, padded_rows, power_of_two
from samebits.decoder.pages import PAGE_SIZE
from samebits.decoder.requests import Rows, Task
from samebits.decoder.scheduler import Plan, Room
from samebits.decoder.state import DeviceState, round_ops
from samebits.models.transformer import Transformer
from samebits.ops.sampling import log_probs, top_tokens


class Size(NamedTuple):
    """What the buffers have room for, besides the cache."""

    places: int
    capacity: int
    """Of one text."""
    logit_rows: int
    draft_tokens: int
    top: int


class Steps(NamedTuple):
    """What all the rounds of one call do."""

    drafter: Literal["ngram", "model"] | None = None
    """With `None`, drafts come from the host."""
    picks: bool = True
    """Otherwise the log-probabilities are those of the text's own next tokens."""
    penalizes: bool = False
    top: int = 0


class Shape(NamedTuple):
    """All that a round's graph depends on."""

    steps: Steps
    entries: int
    rows: int
    logit_rows: int
    draft_tokens: int
    has_chunks: bool

    def report_sizes(self) -> list[int]:
        """Logit offsets and accepted counts; then ids and log-probabilities, of the picks and of the top tokens."""
        return [self.entries + 1, self.entries, *[self.logit_rows] * 2, *[self.logit_rows * self.steps.top] * 2]


class Report:
    """A round's results, on their way to the host. They lie in one buffer, so that they are one copy."""

    def __init__(self, plan: Plan[Task], shape: Shape, report: Tensor, logits: Tensor | None) -> None:
        self.plan, self._shape, self._logits = plan, shape, logits
        self._download = Download(report)

    def hand_out(self) -> list[Task]:
        """Waits for the round, and gives each task its rows. Returns those that it finished."""
        shape = self._shape
        offsets, counts, picks, logprobs, top_ids, top_logprobs = self._download.wait().split(shape.report_sizes())
        rows = Rows(
            picks.tolist(), logprobs.view(torch.float32).tolist(), shape.steps.top, top_ids.tolist(),
            top_logprobs.view(torch.float32).tolist(), self._logits,
        )  # fmt: skip
        finished: list[Task] = []
        for task, first, count in zip(self.plan.jobs, offsets.tolist(), counts.tolist(), strict=False):
            if count and not task.done:
                task.take(rows, first, count)
                if task.done:
                    finished.append(task)
        return finished


class Rounds:
    """A cache, the buffers around it, and the graphs that hold their addresses."""

    def __init__(self, model: Transformer, draft: DraftModel | None, size: Size, pages: int, arena: Arena) -> None:
        self.model, self.size, self.pages, self.device = model, size, pages, model.embedding.device
        self._cache = model.new_cache(pages, PAGE_SIZE)
        self.drafter = None if draft is None else ModelDrafter(draft, pages, model.config.vocab_size)
        self._state = DeviceState(size.places, size.capacity, size.draft_tokens, self.device)
        self._logits = self._cache.new_empty((size.logit_rows, model.config.vocab_size))
        largest = Shape(Steps(top=size.top), size.places, 0, size.logit_rows, 0, True)
        self._report = self._cache.new_zeros(sum(largest.report_sizes()), dtype=torch.int32)
        modes = {model.linear_mode, model.linear_mode if draft is None else draft.model.linear_mode}
        self._graphs = Graphs(self.device, arena, warms_up=modes != {"fixed"})

    def start(
        self, plan: Plan[Task], room: Room, steps: Steps, drafts: Sequence[list[int]] | None, keep_logits: bool
    ) -> Report:
        """Queues a round."""
        shape = self._shape(plan, room, steps)
        self._state.load(plan, shape.entries, drafts)
        self._graphs.run(shape, lambda: self._run(shape))
        logits = self._logits[: shape.logit_rows].clone() if keep_logits else None
        return Report(plan, shape, self._report[: sum(shape.report_sizes())], logits)

    def _shape(self, plan: Plan[Task], room: Room, steps: Steps) -> Shape:
        entries, rows, logit_rows = len(plan.jobs), padded_rows(self.device, plan.rows), plan.logit_rows
        if not plan.has_chunks:
            entries = min(padded_rows(self.device, entries), room.places)
            rows = logit_rows = entries * (1 + plan.draft_tokens)
        elif is_queued(self.device):  # three counts vary here, so the two that cost little are padded further
            entries, logit_rows = (
                min(power_of_two(entries), room.places),
                min(power_of_two(logit_rows), room.logit_rows),
            )
        return Shape(steps, entries, rows, logit_rows, plan.draft_tokens, plan.has_chunks)

    def _run(self, shape: Shape) -> None:
        state, steps, sizes = self._state, shape.steps, shape.report_sizes()
        offsets, counts, picks, logprobs, top_ids, top_logprobs = self._report[: sum(sizes)].split(sizes)
        entries, drafts = state.entries[: shape.entries], state.drafts[: shape.entries, : shape.draft_tokens]
        if steps.drafter == "ngram":
            round_ops.look_up(drafts, *state.texts, entries)
        elif steps.drafter == "model" and self.drafter is not None:
            self.drafter.write(state, drafts, shape.rows if shape.has_chunks else 2 * shape.entries, steps.penalizes)

        trim = not is_queued(self.device)
        inputs, draws = state.pack(drafts, shape.rows, shape.logit_rows, offsets, for_drafter=False, trim=trim)
        if not shape.has_chunks:
            inputs = inputs._replace(wanted=None, row_offsets=inputs.row_offsets if shape.draft_tokens else None)
        hidden = self.model.forward(inputs, self._cache)
        rows = len(hidden)
        logits, picks = self.model.head(hidden, self._logits[:rows]), picks[:rows]

        if steps.picks:
            draws.sample(draws.penalized(logits, state.texts) if steps.penalizes else logits, None, picks)
        heat, scored = draws.logprob_temperature, picks if steps.picks else draws.next_tokens
        log_probs(logits, scored, temperature=heat, out=logprobs[:rows].view(torch.float32))
        if top := steps.top:
            top_ids = top_tokens(logits, top, out=top_ids.view(shape.logit_rows, top)[:rows])
            out = top_logprobs.view(torch.float32).view(shape.logit_rows, top)[:rows]
            log_probs(logits, top_ids, temperature=heat, out=out)
        round_ops.accept(counts, *state.texts, entries, picks, offsets)
