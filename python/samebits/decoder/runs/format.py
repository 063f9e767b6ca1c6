"""The lines of a run file. It is a stored format: a change needs a new version, and every old one has to open."""

import hashlib
import json
import math
import re
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, NamedTuple

from samebits._text import FileName, decode_text, numbered_lines
from samebits.decoder.arguments import checked_ids, require_count
from samebits.decoder.results import Generation
from samebits.decoder.settings import Settings

FORMAT, VERSION = "samebits run", 1
_SETTINGS = (
    "max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty",
    "frequency_penalty", "seed", "stop", "eos_token_ids", "top_logprobs", "logprobs_at_temperature",
)  # fmt: skip
_NOT_ASCII = bytes(range(128, 256))

Key = tuple[int, int]
"""A result's input line and sample."""


@dataclass(frozen=True)
class Header:
    release: str
    model: str
    revision: str | None
    dtype: str
    quantize: str | None
    device: str
    order_version: int
    weights_digest: str
    config_digest: str
    tokenizer_digest: str | None
    input_digest: str
    results: int

    def line(self) -> str:
        return to_json({"format": FORMAT, "version": VERSION, **asdict(self)})


class Question(NamedTuple):
    """All of a result that is known before the model runs."""

    name: str
    """Where it stands in a file, for messages."""
    line: int
    sample: int
    label: dict[str, Any]
    prompt_tokens: list[int]
    settings: Settings

    @property
    def key(self) -> Key:
        return self.line, self.sample

    def fields(self) -> dict[str, Any]:
        settings = {name: getattr(self.settings, name) for name in _SETTINGS}
        known = {"prompt_tokens": self.prompt_tokens, "settings": settings}
        return {"line": self.line, "sample": self.sample, **self.label, **known}


class Record(NamedTuple):
    question: Question
    answer: dict[str, Any]
    text: str
    """The line as it stands."""


class Run(NamedTuple):
    header: Header
    records: list[Record]
    header_text: str


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def json_object(text: str) -> dict[str, Any]:
    def no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(unique := dict(pairs)) < len(pairs):
            names = [name for name, _ in pairs]
            raise ValueError(f'it has "{next(name for name in unique if names.count(name) > 1)}" twice')
        return unique

    try:
        value = json.loads(text, object_pairs_hook=no_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not a JSON object on one line: {error.msg}, column {error.colno}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError(f"it needs to be a JSON object, got {reprlib.repr(value)}")
    return value


def answer_of(result: Generation) -> dict[str, Any]:
    """As JSON reads it back. A float32 survives that exactly, and one that is not finite becomes `None`."""

    def finite(value: float) -> float | None:
        return value if math.isfinite(value) else None

    return {
        "text": result.text,
        "stop_reason": result.stop_reason,
        "tokens": result.tokens,
        "logprobs": list(map(finite, result.logprobs)),
        "top_logprobs": [[[token, finite(value)] for token, value in top.items()] for top in result.top_logprobs],
        **({} if result.error is None else {"error": result.error}),
    }


def result_line(question: Question, result: Generation) -> str:
    """The long fields come last, so that the text is in view."""
    known = question.fields()
    last = {name: known.pop(name) for name in ("prompt_tokens", "settings")}
    return to_json({**known, **answer_of(result), **last})


def input_digest(questions: Iterable[Question]) -> str:
    digest = hashlib.sha256()
    for question in sorted(questions, key=lambda question: question.key):
        digest.update(json.dumps(question.fields(), sort_keys=True, separators=(",", ":")).encode())
    return digest.hexdigest()


def parse_run(data: bytes, path: FileName) -> Run:
    """A last line that was cut short, as by a kill, is left out."""
    if data.endswith(bytes(2)):  # what a power cut leaves of the last writes
        data = data.rstrip(bytes(1))
    text = decode_text(data.rstrip(_NOT_ASCII), path)  # the cut may lie inside a character
    lines = numbered_lines(text)
    if not lines:
        raise ValueError(f"{path} is empty")
    header, records = _parse_header(lines[0][1], path), []
    for number, line in lines[1:]:
        name = f"{path}, line {number}"
        try:
            values = json_object(line)
        except ValueError as error:
            if number == lines[-1][0] and not text.endswith(("\n", "\r")) and _is_cut_short(line):
                break
            raise ValueError(f"{name} is damaged: {error}") from None
        if values.get("format") == FORMAT:
            raise ValueError(f"{name} begins a second run: each needs a file of its own")
        try:
            records.append(_parse_record(name, values, line))
        except KeyError as field:
            raise ValueError(f"{name} is damaged: it lacks {field}") from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} is damaged: {error}") from None
    return Run(header, records, lines[0][1])


def _is_cut_short(line: str) -> bool:
    """Whether it is the start of a line of ours, and not something that a user wrote or spoiled."""
    start = '{"line": '
    return start.startswith(line[: len(start)]) and not re.search(rf'"{_SETTINGS[-1]}": \w+}}.', line)


def _parse_header(line: str, path: FileName) -> Header:
    try:
        values = json_object(line)
    except ValueError:
        values = {}
    if values.get("format") != FORMAT:
        raise ValueError(f"{path} is not a run file: its first line is not a run's header")
    if values.get("version") != VERSION:
        raise ValueError(
            f"{path} is a run file of version {values.get('version')}, and this samebits reads version {VERSION}: "
            "upgrade samebits"
        )
    for field in fields(Header):
        if not isinstance(values.get(field.name, ...), field.type):  # type: ignore[arg-type]
            raise ValueError(f"{path} is damaged: its header's {field.name} is missing or of the wrong type")
    return Header(**{field.name: values[field.name] for field in fields(Header)})


def _parse_record(name: str, values: Mapping[str, Any], line: str) -> Record:
    require_count("line", values["line"], 1)
    require_count("sample", values["sample"], 0)
    if not isinstance(values["settings"], dict):
        raise ValueError("settings needs to be an object")
    question = Question(
        name, values["line"], values["sample"], {"id": values["id"]} if "id" in values else {},
        checked_ids("prompt_tokens", values["prompt_tokens"]),
        Settings().changed({setting: values["settings"][setting] for setting in _SETTINGS}),
    )  # fmt: skip
    answer = {field: values[field] for field in ("text", "stop_reason", "tokens", "logprobs", "top_logprobs")}
    for field in ("tokens", "logprobs", "top_logprobs"):
        if not isinstance(answer[field], list):
            raise ValueError(f"{field} needs to be a list")
    if "error" in values and answer["stop_reason"] != "error":
        raise ValueError("it has an error, but another stop reason")
    return Record(question, answer, line)
