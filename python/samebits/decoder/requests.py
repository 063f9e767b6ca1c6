"""The jobs that the engine runs, and what each makes of a round's results."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from samebits.decoder.results import Generation, StopReason
from samebits.decoder.scheduler import Job
from samebits.decoder.settings import Settings
from samebits.decoder.stops import Pieces, StopFinder, result_text

OnToken = Callable[[int, int, Tensor], object]

_NO_TOKEN = "gave NaN logits, or no finite one: check the weights, or try a wider dtype"


class Rows(NamedTuple):
    """What the model made of some logit rows."""

    picks: list[int]
    """-1 stands for logits that have no token."""
    logprobs: list[float]
    top: int
    top_ids: list[int]
    top_logprobs: list[float]
    """Both have `top` for each row. They are flat, since a list for each row would keep the garbage collector busy."""
    logits: Tensor | None


class Task(Job):
    """A job with settings. `name` stands for it in messages."""

    def __init__(self, name: str, text: list[int], limit: int, scored: int | None, settings: Settings) -> None:
        super().__init__(text, limit, scored)
        self.name, self.settings, self.prompt_length = name, settings, len(text)

    def take(self, rows: Rows, own: Sequence[int]) -> None:
        """Its own rows of one round, in the order of their positions. Only a tree draft's have a gap."""
        raise NotImplementedError


class Request(Task):
    """One sample of one prompt, drawn token by token."""

    def __init__(
        self, name: str, prompt: list[int], settings: Settings, context: int, pieces: Pieces, index: int,
        on_token: OnToken | None = None,
    ) -> None:  # fmt: skip
        """`index` is its place among the results."""
        # The last new token is never fed back, so it needs no position.
        super().__init__(name, prompt[:], min(len(prompt) + settings.max_new_tokens, context + 1), None, settings)
        self.index, self._tokenizer, self._on_token = index, pieces.tokenizer, on_token
        if settings.stop and pieces.tokenizer is None:
            raise ValueError(f"{name} has stop strings, but this model has no tokenizer: pass eos_token_ids")
        self._stop_finder = StopFinder(pieces, settings.stop, len(prompt)) if settings.stop else None
        self._logprobs: list[float] = []
        self._top_logprobs: list[dict[int, float]] = []
        self._passes = 0
        self._reason: StopReason = "length" if self.limit - len(prompt) == settings.max_new_tokens else "context"
        self.done = settings.max_new_tokens == 0

    def end(self, reason: StopReason) -> None:
        self.done, self._reason = True, reason

    def take(self, rows: Rows, own: Sequence[int]) -> None:
        text, settings = self.text, self.settings
        self._passes += rows.picks[own[0]] >= 0
        for row in own:
            if (token := rows.picks[row]) < 0:
                return self.end("error")
            text.append(token)
            self._logprobs.append(rows.logprobs[row])
            if top := settings.top_logprobs:
                best = slice(row * rows.top, row * rows.top + top)
                listed = zip(rows.top_ids[best], rows.top_logprobs[best], strict=True)
                self._top_logprobs.append({token: logprob for token, logprob in listed if token >= 0})
            if token in settings.eos_token_ids:
                self.end("end")
            elif self._stop_finder is not None and self._stop_finder.is_complete(text):
                self.end("stop")
            elif len(text) == self.limit:
                self.done = True
            if self._on_token is not None and rows.logits is not None:
                self._on_token(self.index, token, rows.logits[row])
            if self.done:
                break

    def result(self) -> Generation:
        prompt, tokens = self.text[: self.prompt_length], self.text[self.prompt_length :]
        text = result_text(self._tokenizer, prompt, tokens, self.settings.stop)
        error = _NO_TOKEN if self._reason == "error" else None
        return Generation(
            tokens, text, self._passes, self._reason, self._logprobs, self.settings.seed, prompt, self._top_logprobs,
            error,
        )  # fmt: skip


class Replay(Task):
    """Gives a request what the model draws after each start of a known text, all from one prefill."""

    def __init__(self, request: Request, tokens: list[int]) -> None:
        """It draws one token past `tokens`, if the request has room for that."""
        text = (request.text + tokens)[: request.limit - 1]
        super().__init__(request.name, text, len(text) + 1, request.prompt_length - 1, request.settings)
        self.request, self.prompt_length, self.done = request, request.prompt_length, request.done

    def take(self, rows: Rows, own: Sequence[int]) -> None:
        self.request.take(rows, own)
        self.done = self.request.done or len(self.request.text) == self.limit


class Scoring(Task):
    """The log-probability of each next token of a known text."""

    def __init__(self, name: str, text: list[int], settings: Settings) -> None:
        super().__init__(name, text, len(text), 0, settings)
        self.logprobs: list[float] = []
        self.done = len(text) == 1

    def take(self, rows: Rows, own: Sequence[int]) -> None:
        self.logprobs += rows.logprobs[own[0] : own[-1] + 1]
        self.done = len(self.logprobs) == self.limit - 1


class AllLogits(Task):
    """Fills `logits` with those after each token of a known text."""

    def __init__(self, name: str, text: list[int], logits: Tensor) -> None:
        super().__init__(name, text, len(text) + 1, 0, Settings())
        self.logits, self._filled = logits, 0

    def take(self, rows: Rows, own: Sequence[int]) -> None:
        assert rows.logits is not None
        self.logits[self._filled : self._filled + len(own)] = rows.logits[own[0] : own[-1] + 1]
        self._filled += len(own)
        self.done = self._filled == len(self.text)
