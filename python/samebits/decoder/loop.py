"""The host's side of a call: it queues rounds, and hands out their results."""

import time
from collections import deque
from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

import torch

from samebits.decoder.adapt import Chooser, Draft, Experience
from samebits.decoder.drafters import Drafter, checked_proposal
from samebits.decoder.graphs import is_queued, on_present_stream, padded_rows
from samebits.decoder.requests import Request, Task
from samebits.decoder.rounds import Report, Rounds, Steps
from samebits.decoder.scheduler import UNKNOWN, Plan, Room, Scheduler

# About as many rows as a pass takes in the time that it needs to read the weights.
_GPU_FREE_ROWS, _CPU_FREE_ROWS = 160, 5


class Layout(NamedTuple):
    """How all the rounds of one call are made."""

    room: Room
    steps: Steps
    drafts: Sequence[Draft]
    """Those that a round may have."""
    host_drafter: Drafter | None
    keeps_logits: bool


class _Queued(NamedTuple):
    report: Report
    draft: Draft
    load: Hashable
    host_seconds: float


class Loop:
    def __init__(self, rounds: Rounds, tasks: Sequence[Task], layout: Layout) -> None:
        self._rounds, self._layout = rounds, layout
        room = layout.room._replace(places=min(layout.room.places, rounds.slots))
        self._scheduler, self.unfinished = Scheduler(tasks, rounds.pages, room, rounds.shares_prefixes), len(tasks)
        # The next round is queued before the last one is read, so a GPU never waits for the host.
        self._depth = 2 if is_queued(rounds.device) and layout.host_drafter is None else 1
        self._unread: deque[_Queued] = deque()
        self._own_stream = on_present_stream(rounds.device)  # between two results the caller may switch streams
        self._chooser = None
        if len(layout.drafts) > 1:
            experience = rounds.experience[layout.steps] if layout.host_drafter is None else Experience()
            free_rows = _GPU_FREE_ROWS if rounds.device.type == "cuda" else _CPU_FREE_ROWS
            self._chooser = Chooser(layout.drafts, experience, free_rows)

    def advance(self, cancelled: deque[Request]) -> list[Task]:
        """Runs until some tasks have finished, and returns them."""
        finished: list[Task] = []
        with torch.inference_mode(), self._own_stream():
            while not finished:
                while cancelled:
                    if not (request := cancelled.popleft()).done:
                        request.end("cancelled")
                        self._scheduler.drop(request)
                        finished.append(request)
                if not finished:
                    self._queue_rounds()
                    finished = self._read_round()
            self.unfinished -= len(finished)
            if self._depth > 1:
                self._queue_rounds()  # for the GPU to do while the caller looks at these
        return finished

    def _queue_rounds(self) -> None:
        layout, running = self._layout, self._scheduler.running
        while len(self._unread) < self._depth:
            draft, load = layout.drafts[0], None
            if self._chooser is not None:
                keys = sum(len(task.text) for task in running)
                load = padded_rows(self._rounds.device, len(running)), (keys >> 12).bit_length()
                draft = self._chooser.choose(running, load, layout.room.logit_rows)
            if (plan := self._scheduler.plan(draft.rows - 1)) is None:
                return
            start = time.perf_counter()
            proposals = (
                self._ask(layout.host_drafter, plan) if layout.host_drafter is not None and draft.length else None
            )
            host_seconds = time.perf_counter() - start
            timed = self._chooser is not None and not plan.has_chunks and len(plan.jobs) == len(running)
            report = self._rounds.start(plan, layout.room, layout.steps, draft, proposals, layout.keeps_logits, timed)
            self._unread.append(_Queued(report, draft, load, host_seconds))

    def _read_round(self) -> list[Task]:
        report, draft, load, host_seconds = self._unread.popleft()
        finished = report.hand_out()
        if self._chooser is not None:
            seconds = None if report.stopwatch is None else report.stopwatch.seconds() + host_seconds
            self._chooser.note(draft, load, len(report.plan.jobs), seconds, report.outcome())
        self._scheduler.read(report.plan)
        return finished

    def _ask(self, drafter: Drafter, plan: Plan[Task]) -> list[list[int]]:
        vocab_size, proposals = self._rounds.model.config.vocab_size, []
        for request, stop in zip(cast(list[Request], plan.jobs), plan.entries[3::4], strict=True):
            count = min(plan.draft_rows, request.limit - len(request.text) - 1) if stop == UNKNOWN else 0
            proposals.append(checked_proposal(drafter, request.index, request.text, count, vocab_size) if count else [])
        return proposals
