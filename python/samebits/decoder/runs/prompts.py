"""The input of a run: a JSON object on each line, with a prompt and any settings."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from samebits._text import FileName, decode_text, numbered_lines, read_bytes
from samebits.decoder.arguments import checked_ids, checked_prompt, require_messages, require_text
from samebits.decoder.decoder import Decoder
from samebits.decoder.runs.format import Question, json_object, to_json
from samebits.decoder.settings import Settings, checked_settings, no_such_setting

_MOST_RESULTS = 10_000_000  # a run keeps all its prompts and results in memory


class PromptLine(NamedTuple):
    name: str
    """The file and the line, for messages."""
    prompt: Any
    settings: dict[str, Any]
    label: dict[str, Any]
    """The line's `id`, if it has one."""


def read_prompts(path: FileName) -> list[PromptLine]:
    """Checks all that can be checked without the model."""
    lines = []
    for number, text in numbered_lines(decode_text(read_bytes(path), path)):
        name = f"{path}, line {number}"
        try:
            lines.append(_read_line(name, text))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name}: {error}") from None
    if not lines:
        raise ValueError(f"{path} holds no prompts")
    return lines


def _read_line(name: str, text: str) -> PromptLine:
    fields = {key: value for key, value in json_object(text).items() if value is not None}
    if len(kinds := fields.keys() & {"prompt", "messages"}) != 1:
        raise ValueError(f'it needs either "prompt" or "messages", and has {"both" if kinds else "neither"}')
    [kind] = kinds
    prompt, label = fields.pop(kind), {"id": fields.pop("id")} if "id" in fields else {}
    if prompt in ("", []):
        raise ValueError(f'"{kind}" is empty')
    if kind == "messages":
        if not isinstance(prompt, list):
            raise ValueError('"messages" needs to be a list')
        require_messages("it", prompt)
    elif isinstance(prompt, list) and isinstance(prompt[0], dict):
        raise ValueError('"prompt" needs to be a string or a list of token ids: a chat goes under "messages"')
    elif not isinstance(prompt, str):
        checked_ids('"prompt"', prompt)
    try:
        written = to_json([prompt, label])
    except ValueError:
        raise ValueError("it holds NaN or an infinity, which JSON does not allow") from None
    require_text("it", written)
    if unknown := fields.keys() - vars(Settings()).keys():
        raise ValueError(f'{no_such_setting(min(unknown))}. Data of your own goes under "id"')
    return PromptLine(name, prompt, checked_settings(fields), label)


def questions_of(lines: list[PromptLine], decoder: Decoder, common: dict[str, Any]) -> Iterator[Question]:
    """One for each result. A line's own settings come before the `common` ones, and those before the decoder's."""
    defaults, config = decoder.defaults.changed(common), decoder.config
    each = [defaults.changed(line.settings) for line in lines]
    if (results := sum(settings.n for settings in each)) > _MOST_RESULTS:
        raise ValueError(
            f"a run may have {_MOST_RESULTS:,} results, and this one asks for {results:,}: split its input"
        )
    for number, (line, settings) in enumerate(zip(lines, each, strict=True), 1):
        ids = checked_prompt(line.name, line.prompt, decoder.tokenizer, config)
        for sample, own in enumerate(settings.samples()):
            yield Question(line.name, number, sample, line.label, ids, own)
