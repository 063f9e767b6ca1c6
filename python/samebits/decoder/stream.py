"""`Stream`: a call's results, as they finish."""

from collections import deque
from collections.abc import Callable, Iterator

from samebits.decoder.engine import Engine, Work
from samebits.decoder.requests import Request
from samebits.decoder.results import Generation
from samebits.models.config import ModelConfig


class Stream(Iterator[tuple[int, Generation]]):
    """Gives `(index, result)`, where `index` is the result's place in the list that `generate` would return.

    The model runs only while you iterate. Until the last result or `close`, the stream holds a KV cache.
    """

    def __init__(self, engine: Engine, prepare: Callable[[ModelConfig], list[Request]], work: Work) -> None:
        unfinished: dict[int, Request] = {}

        def noted(config: ModelConfig) -> list[Request]:  # it must not hold `self`, which would then outlive its user
            requests = prepare(config)
            unfinished.update((request.index, request) for request in requests)
            return requests

        self._unfinished, self._cancelled = unfinished, deque[Request]()
        self._finishing = engine.run(noted, work, self._cancelled)
        self._ready = deque(next(self._finishing))
        self.total = len(unfinished)
        """How many results it gives in all."""

    def __next__(self) -> tuple[int, Generation]:
        while not self._ready:
            self._ready.extend(next(self._finishing))
        request = self._unfinished.pop(self._ready.popleft().index)
        return request.index, request.result()

    def cancel(self, index: int | None = None) -> None:
        """Ends one result, or all that are unfinished. Each still comes, with the tokens that it has.

        Any thread may call this, and so may `on_token`.
        """
        if index is None:
            self._cancelled.extend(list(self._unfinished.values()))
        elif not 0 <= index < self.total:
            raise IndexError(f"index needs to be from 0 to {self.total - 1}, got {index}")
        elif (request := self._unfinished.get(index)) is not None:
            self._cancelled.append(request)

    def close(self) -> None:
        """Drops all that has not been taken."""
        self._finishing.close()
        self._ready.clear()
        self._unfinished.clear()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
