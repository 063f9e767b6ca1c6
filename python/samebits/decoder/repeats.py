"""How often n-gram drafts would be right, worked out on the host. So they are judged without being tried."""

from collections.abc import Iterable

from samebits.decoder.scheduler import Job

_LONGEST = 3  # as in the look_up op
_WATCHED = 4


class Rate:
    """A share of hits, in which a prior counts as a few trials, and older trials count less."""

    def __init__(self, prior: float, weight: float) -> None:
        self._prior, self._weight = prior, weight
        self.hits = self.trials = 0.0

    @property
    def value(self) -> float:
        return (self.hits + self._prior * self._weight) / (self.trials + self._weight)

    def add(self, hits: int, trials: int) -> None:
        self.fade(0.5 ** (trials / 48))
        self.hits += hits
        self.trials += trials

    def fade(self, share: float) -> None:
        self.hits *= share
        self.trials *= share


class _Text:
    """What follows each short run of tokens in a text, and so the guess at its next token."""

    def __init__(self, tokens: list[int]) -> None:
        self.read, self.was_hit = len(tokens), False
        self.followers: dict[tuple[int, ...], int] = {}
        for length in range(1, _LONGEST + 1):
            before = zip(*(tokens[start:] for start in range(length)), strict=False)
            self.followers.update(zip(before, tokens[length:], strict=False))
        self._look_up(tokens)

    def read_next(self, tokens: list[int]) -> None:
        self.was_hit = self.guess == tokens[self.read]
        self.followers.update(dict.fromkeys(self._endings, tokens[self.read]))
        self.read += 1
        self._look_up(tokens)

    def _look_up(self, tokens: list[int]) -> None:
        self._endings = [tuple(tokens[start : self.read]) for start in range(max(self.read - _LONGEST, 0), self.read)]
        match = next((ending for ending in self._endings if ending in self.followers), ())
        self.matched, self.guess = len(match), self.followers.get(match)


class Repeats:
    """Follows a few of the running texts. A guess is likelier to be right the more tokens its match has."""

    def __init__(self) -> None:
        self._texts: dict[Job, _Text] = {}
        self._by_match = [Rate(prior, 4) for prior in (0.0, 0.2, 0.45, 0.7)]
        self._after_hit, self._overall = Rate(0.6, 3), Rate(0.1, 8)

    def chances(self, running: Iterable[Job]) -> tuple[float, float]:
        """That a draft's first token is right, and that each later one is if all before it were."""
        self._texts = {job: text for job, text in self._texts.items() if not job.done}
        unwatched = False
        for job in running:
            if job not in self._texts:
                if unwatched := len(self._texts) == _WATCHED:
                    break
                self._texts[job] = _Text(job.text)
        for job, text in self._texts.items():
            while text.read < len(job.text):
                rates = [self._overall, self._by_match[text.matched], *[self._after_hit] * text.was_hit]
                text.read_next(job.text)
                for rate in rates:
                    rate.add(text.was_hit, 1)
        firsts = [self._by_match[text.matched].value for text in self._texts.values()]
        return self._overall.value if unwatched or not firsts else sum(firsts) / len(firsts), self._after_hit.value
