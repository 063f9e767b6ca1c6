"""Checks a run's results against the model, each in one prefill."""

import json
from collections.abc import Callable, Sequence
from itertools import takewhile, zip_longest
from typing import Any

from samebits.decoder.arguments import checked_prompt
from samebits.decoder.decoder import Decoder
from samebits.decoder.engine import Work
from samebits.decoder.requests import Replay, Request
from samebits.decoder.runs.format import Key, Record, Run, answer_of, input_digest
from samebits.decoder.stops import Pieces
from samebits.models.config import ModelConfig

_ABSENT = "nothing"


def first_wrong_result(decoder: Decoder, records: Sequence[Record], checked: Callable[[], object]) -> str | None:
    """The first difference in the file, in words. Calls `checked` for each result that has none."""
    pieces = Pieces(decoder.tokenizer)

    def prepare(config: ModelConfig) -> list[Replay]:
        replays = []
        for index, (question, answer, _) in enumerate(records):
            prompt = checked_prompt(question.name, question.prompt_tokens, None, config)
            request = Request(question.name, prompt, question.settings, config.context, pieces, index)
            # The model gives no token outside its vocabulary, so the first difference lies no later than that.
            tokens = takewhile(lambda token: type(token) is int and 0 <= token < config.vocab_size, answer["tokens"])
            replays.append(Replay(request, list(tokens)))
        return replays

    first, words, unchecked = len(records), None, set(range(len(records)))
    for finished in (replaying := decoder._engine.run(prepare, Work())):
        for request in (replay.request for replay in finished):
            unchecked.remove(request.index)
            if (difference := _difference(records[request.index], request)) is None:
                checked()
            elif request.index < first:
                first, words = request.index, difference
        if words is not None and min(unchecked, default=first) >= first:
            break
    replaying.close()
    return words


def _difference(record: Record, request: Request) -> str | None:
    """Up to the first wrong token, each of the request's was drawn after the right ones."""
    theirs, ours, question = record.answer, answer_of(request.result()), record.question
    where = f"{question.name} (input line {question.line}, sample {question.sample})"

    def words(what: str, stored: Any, right: Any) -> str:
        stored, right = (
            value if value is _ABSENT else json.dumps(value, ensure_ascii=False) for value in (stored, right)
        )
        return f"{where}: {what} is {stored} in the file, but the model gives {right}"

    lists = {"tokens": "token {}", "logprobs": "token {}'s log-probability", "top_logprobs": "token {}'s top_logprobs"}
    columns = (zip_longest(theirs[field], ours[field], fillvalue=_ABSENT) for field in lists)
    for index, pairs in enumerate(zip_longest(*columns, fillvalue=(_ABSENT, _ABSENT))):
        for what, (stored, right) in zip(lists.values(), pairs, strict=True):
            if stored != right or isinstance(stored, bool):
                return words(what.format(index), stored, right)
    if theirs["stop_reason"] != ours["stop_reason"]:
        return words("the stop reason", theirs["stop_reason"], ours["stop_reason"])
    if theirs["text"] == ours["text"]:
        return None
    if not (isinstance(theirs["text"], str) and isinstance(ours["text"], str)):
        return words("the text", theirs["text"], ours["text"])
    start = next(i for i, (one, other) in enumerate(zip_longest(theirs["text"], ours["text"])) if one != other)
    return words(
        f"the text from character {start}", theirs["text"][start : start + 40], ours["text"][start : start + 40]
    )


def first_wrong_listing(run: Run) -> str | None:
    """Finds repeated and added results, and changes to prompts or settings that changed no result."""
    seen: dict[Key, str] = {}
    for question in (record.question for record in run.records):
        if question.key in seen:
            return f"{question.name} repeats the result of {seen[question.key]}"
        seen[question.key] = question.name
    if len(seen) >= run.header.results and input_digest(r.question for r in run.records) != run.header.input_digest:
        return "the results' prompts, settings or ids are not those that the header records"
    return None
