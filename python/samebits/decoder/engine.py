"""Sets a call up: its drafter, the sizes of its rounds, and its cache."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from heapq import nlargest
from typing import NamedTuple, TypeVar, cast

from samebits.decoder.adapt import Draft, Kind, options_for
from samebits.decoder.drafters import Drafter, DraftModel, DraftSource, SelfDraft
from samebits.decoder.graphs import power_of_two, rounded_up
from samebits.decoder.loop import Layout, Loop
from samebits.decoder.pages import pages_for
from samebits.decoder.requests import Request, Task
from samebits.decoder.rounds import Size, Steps
from samebits.decoder.scheduler import Room
from samebits.decoder.self_draft import SelfDrafts
from samebits.decoder.workspaces import Workspaces
from samebits.models.config import ModelConfig
from samebits.models.sources import OwnedModel, SharedModel
from samebits.models.transformer import Transformer

T = TypeVar("T", bound=Task)

# Enough rows to fill a large GPU with tiles, and few enough to keep the activations small.
_GPU_ROWS, _CPU_ROWS = 2048, 1024
_SCORED_ROWS = 512  # of logits, for texts that are known
_MOST_TEXT_TOKENS = 1 << 28  # over all places, so that 32 bits index them
_LONGEST_TREE = 31  # attention takes trees of 64 nodes


class Work(NamedTuple):
    """How a call runs. None of it changes a result."""

    draft: DraftSource = None
    draft_tokens: int = 0
    draft_tree: bool = False
    adapt: bool = False
    picks: bool = True
    keeps_logits: bool = False
    rows: int | None = None
    """The most in one pass, in place of the usual."""


@dataclass(frozen=True)
class Engine:
    source: OwnedModel | SharedModel
    workspaces: Workspaces
    max_sequences: int
    self_drafts: SelfDrafts = field(default_factory=SelfDrafts)

    def run(
        self, prepare: Callable[[ModelConfig], list[T]], work: Work, cancelled: deque[Request] | None = None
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
                drafts = _drafts(work._replace(draft_tree=work.draft_tree and model.takes_trees), tasks)
                draft = self._draft_model(work.draft, model) if drafts[-1].length else None
                layout, size = self._layout(tasks, work, drafts)
                pages, longest = _useful_pages(tasks, layout.room), max(tasks, key=lambda task: task.limit)
                with self.workspaces.take(model, draft, size, pages, longest) as rounds:
                    loop = Loop(rounds, tasks, layout)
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

    def _draft_model(self, source: DraftSource, target: Transformer) -> DraftModel | None:
        if isinstance(source, SelfDraft):
            return DraftModel(self.self_drafts.model_for(target, self.workspaces), source.shortlist, is_self=True)
        return source if isinstance(source, DraftModel) else None

    def _layout(self, tasks: Sequence[Task], work: Work, drafts: Sequence[Draft]) -> tuple[Layout, Size]:
        capacity = power_of_two(max(64, *(task.limit for task in tasks)))
        rows = work.rows or (_GPU_ROWS if self.source.device.type == "cuda" else _CPU_ROWS)
        places = max(min(power_of_two(len(tasks)), self.max_sequences, _MOST_TEXT_TOKENS // capacity), 1)
        if tasks[0].scored is None:
            least, most = drafts[0].rows, max(draft.rows for draft in drafts)
            places = min(places, max(rows // least, 1)) if least > 1 else places
            room = Room(places, max(rows, 2 * places * least), max(places * least, min(places * most, rows // 2)))
        else:
            wanted = power_of_two(sum(task.limit - 1 - (task.scored or 0) for task in tasks))
            room = Room(places, rows, min(work.rows or _SCORED_ROWS, wanted))
        top = max(task.settings.top_logprobs for task in tasks)
        steps = Steps(work.picks, any(task.settings.penalizes for task in tasks), top)
        layout = Layout(room, steps, drafts, work.draft if isinstance(work.draft, Drafter) else None, work.keeps_logits)
        return layout, Size(places, capacity, room.logit_rows, drafts[-1].length, top)


def _useful_pages(tasks: Sequence[Task], room: Room) -> int:
    """With this many, nothing is ever evicted, and nothing waits for pages."""
    largest = nlargest(room.places, (pages_for(task.limit - 1) for task in tasks))
    # A text that draws needs a page to spare when it starts. One that is known lasts only as long as its prefill.
    if tasks[0].scored is None:
        return rounded_up(sum(largest) + len(largest) - 1)
    return rounded_up(min(sum(largest), sum(largest[:4]) + 2 * (pages_for(room.rows) + room.places)))


def _drafts(work: Work, tasks: Sequence[Task]) -> list[Draft]:
    """Those that a round may have, from the least to the longest."""
    length = min(work.draft_tokens, max(task.limit - len(task.text) for task in tasks) - 1)
    if work.draft is None or length < 1:
        return [Draft()]
    by_model = isinstance(work.draft, SelfDraft | DraftModel)
    kind: Kind = "model" if by_model else "ngram" if isinstance(work.draft, str) else "host"
    trees = by_model and work.draft_tree and length <= _LONGEST_TREE
    if not work.adapt:
        return [Draft(kind, length, trees)]
    kinds: list[Kind] = ["ngram", kind] if isinstance(work.draft, SelfDraft) else [kind]
    # A model with a cache of its own has to see every token, so it drafts in every round.
    return options_for(kinds, length, trees, may_skip=not isinstance(work.draft, DraftModel))
