"""Chooses the rows of each round. It is plain Python: nothing here knows a tensor or a model.

Jobs start in their order, and older ones come first in everything. The scheduler plans a round before the last one has
been read, so it knows a text's length only within bounds, and takes pages for the upper one.
"""

from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from samebits.decoder.pages import PAGE_SIZE, Lease, PagePool, pages_for

UNKNOWN = -1
"""As an entry's `first`, the text's last token. As its `stop`, the text's end, where it draws."""


@dataclass(eq=False)
class Job:
    """A text that needs passes of the model. Its owner appends the tokens that it draws."""

    text: list[int]
    limit: int
    """The length at which the text is whole. Its last token needs no row, and so no page."""
    scored: int | None = None
    """For a text that draws nothing, the first position that needs logits."""
    done: bool = field(default=False, init=False)
    lease: Lease = field(default_factory=Lease, init=False)
    planned: int | None = field(default=0, init=False)
    """The positions that rounds have been planned for, until it starts to draw."""
    unread: int = field(default=0, init=False)
    """Its planned rounds that have not been read."""
    ahead: int = field(default=0, init=False)
    """The most tokens that those may add."""


J = TypeVar("J", bound=Job)


class Room(NamedTuple):
    """The most that a round may hold. A draft that follows a prompt's last chunk may pass `rows`."""

    places: int
    rows: int
    logit_rows: int


@dataclass
class Plan(Generic[J]):
    draft_rows: int
    jobs: list[J] = field(default_factory=list)
    entries: list[int] = field(default_factory=list)
    """Four for each job: its place, and the positions `first`, `scored` and `stop` of its rows."""
    admitted: list[tuple[int, J]] = field(default_factory=list)
    """A place, and the job whose text and settings have to be written there first."""
    new_pages: list[tuple[int, int, list[int]]] = field(default_factory=list)
    """A place, and from which of its pages on it has these."""
    rows: int = 0
    logit_rows: int = 0
    """Both are upper bounds."""
    has_chunks: bool = False
    """Whether any rows are for tokens that the host knows."""


class Scheduler(Generic[J]):
    def __init__(self, jobs: Iterable[J], pages: int, room: Room, shares_prefixes: bool = True) -> None:
        """Each job has to fit the pages by itself."""
        self._waiting, self._room, self._pool = deque(jobs), room, PagePool(pages)
        self._shares_prefixes = shares_prefixes
        self._running: dict[J, int] = {}  # their places, oldest first
        self._free_places = list(range(room.places - 1, -1, -1))

    @property
    def running(self) -> Collection[J]:
        """Oldest first. It is a view, which follows the scheduler."""
        return self._running.keys()

    def plan(self, draft_rows: int) -> Plan[J] | None:
        """`None` if nothing can run until a round has been read, or ever. The running jobs' drafts have to fit."""
        plan, each = Plan[J](draft_rows), 1 + draft_rows
        for job, place in list(self._running.items()):
            if job not in self._running:  # evicted just now, as were all the younger ones
                break
            if job.planned is not None:
                self._add_chunk(plan, job, place)
            elif len(job.text) + job.unread < job.limit:  # each round gives it a token at least
                keys = min(len(job.text) + job.ahead + draft_rows, job.limit - 1)
                if keys > len(job.lease.pages) * PAGE_SIZE and not self._make_room(plan, job, keys):
                    break
                plan.jobs.append(job)
                plan.entries += (place, UNKNOWN, 0, UNKNOWN)
                plan.rows += each
                plan.logit_rows += each
                job.unread += 1
                job.ahead += each
        while self._has_rows(plan) and self._admit(plan):
            pass
        return plan if plan.jobs else None

    def read(self, plan: Plan[J]) -> None:
        """Once the plan's tokens are in its jobs' texts. Those that are done give up their places and pages."""
        for job, stop in zip(plan.jobs, plan.entries[3::4], strict=True):
            job.unread -= 1
            if stop == UNKNOWN:
                job.ahead -= 1 + plan.draft_rows
            if job.done:
                self.drop(job)

    def drop(self, job: J) -> None:
        """Rounds run in order, so a later one may use these pages while an earlier one is still queued."""
        if (place := self._running.pop(job, None)) is not None:
            self._free_places.append(place)
            self._pool.release(job.lease)

    def _has_rows(self, plan: Plan[J]) -> bool:
        return plan.rows < self._room.rows and plan.logit_rows + plan.draft_rows < self._room.logit_rows

    def _make_room(self, plan: Plan[J], job: J, keys: int) -> bool:
        """Evicts the youngest jobs until there are pages for these keys. False if it came to this one."""
        held = len(job.lease.pages)
        needed = pages_for(keys) - held
        while job in self._running and self._pool.available < needed:
            self._waiting.appendleft(youngest := next(reversed(self._running)))
            self.drop(youngest)
        if job in self._running and needed > 0:
            self._pool.grow(job.lease, needed)
            plan.new_pages.append((self._running[job], held, job.lease.pages[held:]))
        return job in self._running

    def _admit(self, plan: Plan[J]) -> bool:
        while self._waiting and self._waiting[0].done:
            self._waiting.popleft()
        if not self._waiting or not self._free_places or self._waiting[0].unread:
            return False
        job, pool = self._waiting[0], self._pool
        lease = pool.lease(job.text, len(job.text) - 1 if job.scored is None else job.scored)
        needed = pages_for(min(len(job.text) + plan.draft_rows, job.limit - 1)) - len(lease.pages)
        # A page is left for each running job, or this one would soon be evicted again.
        if pool.available < needed + (len(self._running) if job.scored is None else 0):
            pool.release(lease)
            return False
        job.lease, job.planned = lease, len(lease.pages) * PAGE_SIZE
        pool.grow(lease, needed)
        place = self._running[self._waiting.popleft()] = self._free_places.pop()
        plan.admitted.append((place, job))
        plan.new_pages.append((place, 0, lease.pages[:]))
        self._add_chunk(plan, job, place)
        return True

    def _add_chunk(self, plan: Plan[J], job: J, place: int) -> None:
        first, known = job.planned or 0, min(len(job.text), job.limit - 1)
        stop = min(known, first + self._room.rows - plan.rows)
        scored = stop
        if job.scored is not None:
            scored = min(max(job.scored, first), stop)
            stop = min(stop, scored + self._room.logit_rows - plan.logit_rows)
        draws = job.scored is None and stop == known
        if stop <= first or (draws and not self._make_room(plan, job, min(known + plan.draft_rows, job.limit - 1))):
            return
        plan.jobs.append(job)
        plan.entries += (place, first, scored, UNKNOWN if draws else stop)
        plan.rows += stop - first + (plan.draft_rows if draws else 0)
        plan.logit_rows += 1 + plan.draft_rows if draws else stop - scored
        plan.has_chunks = True
        # A layer writes every row's keys before any row attends, so even this round's later jobs can share them.
        if self._shares_prefixes:
            self._pool.list_pages(job.lease, job.text, stop)
        job.planned = None if draws else stop
        job.unread += 1
        job.ahead += 1 + plan.draft_rows if draws else 0
