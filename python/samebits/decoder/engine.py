"""The host's side of a call: it queues rounds, and hands out their results."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from heapq import nlargest
from typing import NamedTuple, TypeVar, cast

import torch

from samebits.decoder.drafters import Drafter, DraftModel, DraftSource, checked_proposal
from samebits.decoder.graphs import is_queued, on_present_stream, power_of_two, rounded_up
from samebits.decoder.pages import pages_for
from samebits.decoder.requests import Request, Task
from samebits.decoder.rounds import Report, Rounds, Size, Steps
from samebits.decoder.scheduler import UNKNOWN, Plan, Room, Scheduler
from samebits.decoder.workspaces import Workspaces
from samebits.models.config import ModelConfig
from samebits.models.sources import OwnedModel, SharedModel

T = TypeVar("T", bound=Task)

# Enough rows to fill a large GPU with tiles, and few enough to keep the activations small.
_GPU_ROWS, _CPU_ROWS = 2048, 1024
_SCORED_ROWS = 512  # of logits, for texts that are known
_MOST_TEXT_TOKENS = 1 << 28  # over all places, so that 32 bits index them


class Work(NamedTuple):
    """How a call runs. None of it changes a result."""

    draft: DraftSource = None
    draft_tokens: int = 0
    picks: bool = True
    keeps_logits: bool = False
    rows: int | None = None
    """The most in one pass, in place of the usual."""


@dataclass(frozen=True)
class Engine:
    source: OwnedModel | SharedModel
    workspaces: Workspaces
    max_sequences: int

    def run(
        self, prepare: Callable[[ModelConfig], list[T]], work: Work, cancelled: deque[T] | None = None
    ) -> Generator[list[T], None, None]:
        """Yields the tasks that `prepare` makes, as they finish.

        The first list comes after every check, and before any work. A request that is put in `cancelled` is ended.
        """
        with self.source.in_use() as (model, require_unchanged):
            tasks = prepare(model.config)
            finished, tasks = [task for task in tasks if task.done], [task for task in tasks if not task.done]
            if tasks:
                if tasks[0].scored is None:  # the longest first, or the call would end with a few of them running alone
                    tasks.sort(key=lambda task: len(task.text) - task.limit)
                work = _with_useful_drafts(work, tasks)
                room, size, steps = self._layout(tasks, work)
                pages, longest = _useful_pages(tasks, room), max(tasks, key=lambda task: task.limit)
                draft = work.draft if isinstance(work.draft, DraftModel) else None
                with self.workspaces.take(model, draft, size, pages, longest) as rounds:
                    loop = _Loop(rounds, tasks, room, steps, work)
                    del tasks
                    while loop.unfinished:
                        yield finished
                        finished = cast(list[T], loop.advance(deque() if cancelled is None else cancelled))
                        require_unchanged()
        yield finished  # with all given back, so that the caller may change the weights at its last result

    def finish(self, prepare: Callable[[ModelConfig], list[T]], work: Work) -> list[T]:
        """The tasks, in their order, once all are done."""
        tasks: list[T] = []

        def kept(config: ModelConfig) -> list[T]:
            tasks.extend(prepare(config))
            return tasks

        deque(self.run(kept, work), maxlen=0)
        return tasks

    def _layout(self, tasks: Sequence[Task], work: Work) -> tuple[Room, Size, Steps]:
        each, capacity = 1 + work.draft_tokens, power_of_two(max(64, *(task.limit for task in tasks)))
        rows = work.rows or (_GPU_ROWS if self.source.device.type == "cuda" else _CPU_ROWS)
        places = max(min(power_of_two(len(tasks)), self.max_sequences, _MOST_TEXT_TOKENS // capacity), 1)
        if tasks[0].scored is None:
            places = min(places, max(rows // each, 1)) if work.draft_tokens else places
            room = Room(places, max(rows, 2 * places * each), places * each)
        else:
            wanted = power_of_two(sum(task.limit - 1 - (task.scored or 0) for task in tasks))
            room = Room(places, rows, min(work.rows or _SCORED_ROWS, wanted))
        top = max(task.settings.top_logprobs for task in tasks)
        steps = Steps(
            "model" if isinstance(work.draft, DraftModel) else "ngram" if isinstance(work.draft, str) else None,
            work.picks, any(task.settings.penalizes for task in tasks), top,
        )  # fmt: skip
        return room, Size(places, capacity, room.logit_rows, work.draft_tokens, top), steps


def _useful_pages(tasks: Sequence[Task], room: Room) -> int:
    """With this many, nothing is ever evicted, and nothing waits for pages."""
    largest = nlargest(room.places, (pages_for(task.limit - 1) for task in tasks))
    # A text that draws needs a page to spare when it starts. One that is known lasts only as long as its prefill.
    if tasks[0].scored is None:
        return rounded_up(sum(largest) + len(largest) - 1)
    return rounded_up(min(sum(largest), sum(largest[:4]) + 2 * (pages_for(room.rows) + room.places)))


def _with_useful_drafts(work: Work, tasks: Sequence[Task]) -> Work:
    count = 0 if work.draft is None else min(work.draft_tokens, max(task.limit - len(task.text) for task in tasks) - 1)
    return work._replace(draft=work.draft if count else None, draft_tokens=count)


class _Loop:
    def __init__(self, rounds: Rounds, tasks: Sequence[Task], room: Room, steps: Steps, work: Work) -> None:
        self._rounds, self._room, self._steps, self._work = rounds, room, steps, work
        self._scheduler, self.unfinished = Scheduler(tasks, rounds.pages, room), len(tasks)
        self._host_drafter = work.draft if isinstance(work.draft, Drafter) else None
        # The next round is queued before the last one is read, so a GPU never waits for the host.
        self._depth = 2 if is_queued(rounds.device) and self._host_drafter is None else 1
        self._unread: deque[Report] = deque()
        self._own_stream = on_present_stream(rounds.device)  # between two results the caller may switch streams

    def advance(self, cancelled: deque[T]) -> list[Task]:
        """Runs until some tasks have finished, and returns them."""
        finished: list[Task] = []
        with torch.inference_mode(), self._own_stream():
            while not finished:
                while cancelled:
                    if isinstance(task := cancelled.popleft(), Request) and not task.done:
                        task.end("cancelled")
                        self._scheduler.drop(task)
                        finished.append(task)
                if not finished:
                    self._queue_rounds()
                    report = self._unread.popleft()
                    finished = report.hand_out()
                    self._scheduler.read(report.plan)
            self.unfinished -= len(finished)
            if self._depth > 1:
                self._queue_rounds()  # for the GPU to do while the caller looks at these
        return finished

    def _queue_rounds(self) -> None:
        while len(self._unread) < self._depth and (plan := self._scheduler.plan(self._work.draft_tokens)):
            drafts = None if self._host_drafter is None else self._ask(self._host_drafter, plan)
            self._unread.append(self._rounds.start(plan, self._room, self._steps, drafts, self._work.keeps_logits))

    def _ask(self, drafter: Drafter, plan: Plan[Task]) -> list[list[int]]:
        vocab_size, drafts = self._rounds.model.config.vocab_size, []
        for task, stop in zip(plan.jobs, plan.entries[3::4], strict=True):
            count = min(plan.draft_tokens, task.limit - len(task.text) - 1)
            wanted = isinstance(task, Request) and stop == UNKNOWN and count > 0
            drafts.append(
                checked_proposal(drafter, cast(Request, task).index, task.text, count, vocab_size) if wanted else []
            )
        return drafts
