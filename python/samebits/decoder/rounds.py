"""A round: draft, pack, verify, pick and accept. On a GPU it is one graph, and waits for nothing from the host."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.decoder.adapt import Draft, Experience, Outcome
from samebits.decoder.balance import even_schedule, sort_by_length
from samebits.decoder.capture import Arena
from samebits.decoder.drafters import DraftModel, ModelDrafter
from samebits.decoder.draws import round_ops
from samebits.decoder.graphs import Download, Graphs, Stopwatch, is_queued, padded_rows, power_of_two
from samebits.decoder.requests import Rows, Task
from samebits.decoder.scheduler import UNKNOWN, Plan, Room
from samebits.decoder.state import DeviceState, Model
from samebits.models.blocks import CacheSize
from samebits.models.transformer import Transformer
from samebits.ops.attention import Schedule
from samebits.ops.cache import kv_accept
from samebits.ops.device import device_facts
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
    draft: Draft
    has_chunks: bool
    schedule: Schedule | None = None

    def report_sizes(self) -> list[int]:
        """Logit offsets and accepted counts; then ids and log-probabilities, of the picks and of the top tokens."""
        return [self.entries + 1, 2 * self.entries, *[self.logit_rows] * 2, *[self.logit_rows * self.steps.top] * 2]


class Report:
    """A round's results, on their way to the host. They lie in one buffer, so that they are one copy."""

    def __init__(
        self, plan: Plan[Task], shape: Shape, report: Tensor, logits: Tensor | None, stopwatch: Stopwatch | None
    ) -> None:
        self.plan, self.stopwatch, self._shape, self._logits = plan, stopwatch, shape, logits
        self._download = Download(report)
        self._offsets: list[int] = []
        self._counts: list[int] = []
        self._last_rows: list[int] = []

    def hand_out(self) -> list[Task]:
        """Waits for the round, and gives each task its rows. Returns those that it finished."""
        shape = self._shape
        offsets, counts, picks, logprobs, top_ids, top_logprobs = self._download.wait().split(shape.report_sizes())
        rows = Rows(
            picks.tolist(), logprobs.view(torch.float32).tolist(), shape.steps.top, top_ids.tolist(),
            top_logprobs.view(torch.float32).tolist(), self._logits,
        )  # fmt: skip
        self._offsets, (self._counts, self._last_rows) = offsets.tolist(), counts.view(2, -1).tolist()
        finished: list[Task] = []
        for task, first, count, last in zip(self.plan.jobs, self._offsets, self._counts, self._last_rows, strict=False):
            if count and not task.done:
                task.take(
                    rows,
                    range(first, first + count) if last < count else [*range(first, first + count - 1), first + last],
                )
                if task.done:
                    finished.append(task)
        return finished

    def outcome(self) -> Outcome:
        """After `hand_out`."""
        accepted = rejected = rescued = 0
        length = self._shape.draft.length
        for entry, start in enumerate(self.plan.entries[1::4] if length else ()):
            count, drafted = self._counts[entry], min(self._offsets[entry + 1] - self._offsets[entry] - 1, length)
            if start == UNKNOWN and count:
                by_leaf = self._last_rows[entry] >= count
                accepted += (right := count - 1 - by_leaf)
                rejected += right < drafted or (drafted == 0 and not self.plan.jobs[entry].done)
                rescued += by_leaf
        return Outcome(accepted, rejected, rescued)


class Rounds:
    """A cache, the buffers around it, and the graphs that hold their addresses."""

    def __init__(self, model: Transformer, draft: DraftModel | None, size: Size, room: CacheSize, arena: Arena) -> None:
        self.model, self.size, self.device = model, size, model.embedding.device
        self.pages, self.slots, self._cache = room.pages, room.slots, model.new_cache(room)
        self.drafter = None if draft is None else ModelDrafter(draft, self._cache, room, model.config.vocab_size)
        self._state = DeviceState(size.places, size.capacity, size.draft_tokens, self.device)
        self._logits = model.embedding.new_empty((size.logit_rows, model.config.vocab_size))
        largest = Shape(Steps(top=size.top), size.places, 0, size.logit_rows, Draft(), True)
        self._report = model.embedding.new_zeros(sum(largest.report_sizes()), dtype=torch.int32)
        modes = {model.linear_mode, model.linear_mode if draft is None else draft.model.linear_mode}
        self._graphs = Graphs(self.device, arena, warms_up=modes != {"fixed"})
        self._sm_count = device_facts(self.device).sm_count if is_queued(self.device) else 0
        self.experience: defaultdict[Steps, Experience] = defaultdict(Experience)

    @property
    def shares_prefixes(self) -> bool:
        """A state has no part that stands for a prefix."""
        return not self.model.has_states and not (self.drafter is not None and self.drafter.draft.model.has_states)

    def start(
        self, plan: Plan[Task], room: Room, steps: Steps, draft: Draft, proposals: Sequence[list[int]] | None,
        keep_logits: bool, timed: bool,
    ) -> Report:  # fmt: skip
        """Queues a round. It is not timed if it has to be captured first."""
        shape = self._shape(plan, room, steps, draft)
        if shape.schedule is not None:
            sort_by_length(plan)
        self._state.load(plan, shape.entries, proposals)
        stopwatch = Stopwatch(self.device) if timed and shape in self._graphs else None
        self._graphs.run(shape, lambda: self._run(shape))
        if stopwatch is not None:
            stopwatch.stop()
        logits = self._logits[: shape.logit_rows].clone() if keep_logits else None
        return Report(plan, shape, self._report[: sum(shape.report_sizes())], logits, stopwatch)

    def _shape(self, plan: Plan[Task], room: Room, steps: Steps, draft: Draft) -> Shape:
        entries, rows, logit_rows = len(plan.jobs), padded_rows(self.device, plan.rows), plan.logit_rows
        if not plan.has_chunks:
            entries = min(padded_rows(self.device, entries), room.places, room.logit_rows // draft.rows)
            rows = logit_rows = entries * draft.rows
        elif is_queued(self.device):  # three counts vary here, so the two that cost little are padded further
            entries = min(power_of_two(entries), room.places)
            logit_rows = min(power_of_two(logit_rows), room.logit_rows)
        schedule = even_schedule(plan, self.model.config.kv_heads, self._sm_count)
        return Shape(steps, entries, rows, logit_rows, draft, plan.has_chunks, schedule)

    def _run(self, shape: Shape) -> None:
        state, steps, draft, sizes = self._state, shape.steps, shape.draft, shape.report_sizes()
        offsets, counts, picks, logprobs, top_ids, top_logprobs = self._report[: sum(sizes)].split(sizes)
        entries, drafts = state.entries[: shape.entries], state.drafts[: shape.entries, : draft.length]
        if draft.kind == "ngram":
            round_ops.look_up(drafts, *state.texts, entries)
        elif draft.kind == "model" and self.drafter is not None:
            self.drafter.write(state, drafts, draft.tree, shape.rows if shape.has_chunks else None, steps.penalizes)

        leaves = draft.length * draft.tree
        inputs, draws = state.pack(
            Model.TARGET, drafts, leaves, shape.rows, shape.logit_rows, offsets, self.model.has_states
        )
        if not shape.has_chunks:
            inputs = inputs._replace(
                wanted=None, row_offsets=inputs.row_offsets if draft.length else None, schedule=shape.schedule
            )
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
        moves = picks.new_empty((shape.entries, 2 + draft.length if draft.tree else 0))
        round_ops.accept(counts.view(2, -1), moves, *state.texts, entries, picks, draws.fields, offsets)
        for keys, values in {id(cache): cache for cache in self._cache}.values() if draft.tree else ():
            kv_accept(keys, values, moves[:, 0], moves[:, 1:], block_table=inputs.block_table)
