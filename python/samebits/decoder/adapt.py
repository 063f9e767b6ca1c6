"""Chooses each round's draft from the acceptance seen and the time that rounds take. It is plain Python.

Costs are in rounds of the first option, which is usually no draft. A draft that has not been timed at this batch size
gets a rough model's cost, corrected by the last one of its kind that was timed near that size.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Sequence
from statistics import median_low
from typing import Literal, NamedTuple

from samebits.decoder.repeats import Rate, Repeats
from samebits.decoder.scheduler import Job

Kind = Literal["ngram", "model", "host"]

_MARGIN = 1.03  # a draft has to promise this much more than the first option
_REMEASURE = 32  # rounds, after which the first option is timed again: texts grow, and machines drift
_FADE = 0.997  # for each round without a drafter, which brings its estimate back to where it is tried again
_DOUBT = 0.85  # of a draft's extra cost, until it has been timed three times
_DRAFT_PASS, _EXTRA_ROW = 0.4, 0.012  # the rough model's costs, while memory and not arithmetic sets the time


class Draft(NamedTuple):
    kind: Kind | None = None
    length: int = 0
    tree: bool = False
    """Whether each token has a runner-up beside it."""

    @property
    def rows(self) -> int:
        """For each text, with its last token."""
        return 1 + self.length * (1 + self.tree)


class Outcome(NamedTuple):
    """Of one round, over its texts that had a whole draft."""

    accepted: int
    rejected: int
    rescued: int
    """Of the rejected tokens, those whose runner-up was right."""


class Experience:
    """What earlier rounds showed of one drafter on one device."""

    def __init__(self) -> None:
        self.accepted, self.rescued = Rate(0.85, 5), Rate(0.6, 4)
        # The first option's latest times, and the others' latest costs.
        self.seconds: defaultdict[tuple[Draft, Hashable], deque[float]] = defaultdict(lambda: deque(maxlen=3))
        self.costs: dict[tuple[Draft, Draft, Hashable], deque[float]] = {}
        self.corrections: dict[tuple[Kind | None, int], float] = {}  # for each doubling of the batch


class Chooser:
    def __init__(self, options: Sequence[Draft], experience: Experience, free_rows: int) -> None:
        """`free_rows` is about how many rows a pass takes before its time grows with them."""
        self._options, self._known, self._free_rows = options, experience, free_rows
        self._repeats = Repeats() if any(option.kind == "ngram" for option in options) else None
        self._since_first = 0
        # This call's texts may be of another kind, and its machine less busy.
        experience.accepted.fade(8 / max(experience.accepted.trials, 8))
        for costs in experience.costs.values():
            least = min(costs)
            costs.clear()
            costs.append(least)

    def choose(self, running: Collection[Job], load: Hashable, most_rows: int) -> Draft:
        """`load` is equal for rounds that take equally long with the same draft."""
        best = first = self._options[0]
        known, texts = self._known, max(len(running), 1)
        if len(known.seconds.get((first, load), ())) >= 2 and self._since_first < _REMEASURE:
            repeats = (0.0, 0.0) if self._repeats is None else self._repeats.chances(running)
            gain = _MARGIN * self._tokens(first, repeats)
            for option in self._options[1:]:
                # A drafter starts with one token, which costs little if it turns out to be poor or slow.
                earned = known.accepted.hits if (option.kind, texts.bit_length()) in known.corrections else 0
                bold = option.kind != "ngram" and option.rows > 2 + earned
                if option.rows * texts <= most_rows and not bold:
                    own = self._tokens(option, repeats) / self._cost(option, load, texts)
                    best, gain = (option, own) if own > gain else (best, gain)
        self._since_first = 0 if best == first else self._since_first + 1
        if best.kind in (None, "ngram"):
            known.accepted.fade(_FADE)
        return best

    def note(self, draft: Draft, load: Hashable, texts: int, seconds: float | None, outcome: Outcome) -> None:
        """`seconds` is `None` for a round that did other work too."""
        known = self._known
        if draft.kind in ("model", "host"):
            known.accepted.add(outcome.accepted, outcome.accepted + outcome.rejected)
            if draft.tree:
                known.rescued.add(outcome.rescued, outcome.rejected)
        first = self._options[0]
        if seconds is not None and draft == first:
            known.seconds[first, load].append(seconds)
        elif seconds is not None and known.seconds[first, load]:
            costs = known.costs.setdefault((first, draft, load), deque(maxlen=7))
            costs.append(seconds / median_low(known.seconds[first, load]))
            surplus = max(median_low(costs) - 1, 0)
            known.corrections[draft.kind, texts.bit_length()] = surplus / self._rough_surplus(draft, texts)

    def _tokens(self, draft: Draft, repeats: tuple[float, float]) -> float:
        """What a round is expected to give each text."""
        first, later = repeats if draft.kind == "ngram" else (self._known.accepted.value,) * 2
        chain = 1 + sum(first * later**depth for depth in range(draft.length))
        return chain + (1 - later**draft.length) * self._known.rescued.value if draft.tree else chain

    def _cost(self, draft: Draft, load: Hashable, texts: int) -> float:
        if costs := self._known.costs.get((self._options[0], draft, load), ()):
            surplus = median_low(costs) - 1
        else:
            surplus = self._known.corrections.get((draft.kind, texts.bit_length()), 1) * self._rough_surplus(
                draft, texts
            )
        return 1 + max(surplus, 0) * (_DOUBT if len(costs) < 3 else 1)

    def _rough_surplus(self, draft: Draft, texts: int) -> float:
        def rough(option: Draft) -> float:
            full = texts / self._free_rows
            verify = max(1 + _EXTRA_ROW * (option.rows - 1), full * option.rows)
            return verify + (option.length * max(_DRAFT_PASS, full) if option.kind == "model" else 0)

        return rough(draft) / rough(self._options[0]) - 1


def options_for(kinds: Sequence[Kind], length: int, trees: bool, may_skip: bool) -> list[Draft]:
    """Few, since each needs a graph. The first is the least."""
    lengths = sorted({1, max(length // 2, 1), length})
    chains = [Draft(kind, own) for kind in kinds for own in lengths]
    with_trees = [chain._replace(tree=True) for chain in chains if trees and chain.kind == "model"]
    return [Draft()] * may_skip + chains + with_trees
