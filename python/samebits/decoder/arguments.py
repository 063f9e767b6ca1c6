"""Checks on the prompts and counts that users pass to the decoder."""

import operator
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from samebits.decoder.text import encode_prompt
from samebits.models.chat import chat_ids, has_chat_format
from samebits.models.config import ModelConfig

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | Tensor
"""Text, token ids or chat messages."""

# Iterating over these works, and gives what the user did not mean: characters, bytes, keys, or an order of Python's.
_NOT_LISTS = (str, bytes, bytearray, memoryview, Mapping, set, frozenset)
_SURROGATE = re.compile("[\ud800-\udfff]")


def is_list(value: object) -> bool:
    return hasattr(value, "__iter__") and not isinstance(value, _NOT_LISTS)


def require_count(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} needs to be an integer of {least} or more, got {reprlib.repr(value)}")


def require_text(name: str, text: str) -> None:
    if _SURROGATE.search(text):
        raise ValueError(f"{name} is not valid text: it holds a lone surrogate")


def require_messages(name: str, messages: Sequence[Any]) -> None:
    for number, message in enumerate(messages):
        if not (
            isinstance(message, Mapping)
            and isinstance(message.get("role"), str)
            and (isinstance(message.get("content"), str) or message.get("tool_calls"))
        ):
            raise TypeError(
                f'{name} needs messages that each have a "role" and a "content", both strings, but message {number} is '
                f"{reprlib.repr(message)}"
            )
        require_text(name, str(message.get("content")))


def checked_prompts(
    argument: str, prompts: Iterable[Prompt], tokenizer: Any | None, config: ModelConfig, beyond_context: int
) -> list[list[int]]:
    if not is_list(prompts):
        got = "one string" if isinstance(prompts, str) else type(prompts).__name__
        hint = '. From a tokenizer\'s output, pass its "input_ids", unpadded' if isinstance(prompts, Mapping) else ""
        raise TypeError(
            f"{argument} needs to be a list of prompts, each a string or a list of token ids, got {got}{hint}"
        )
    return [
        checked_prompt(f"prompt {i}", prompt, tokenizer, config, beyond_context) for i, prompt in enumerate(prompts)
    ]


def checked_prompt(
    name: str, prompt: Any, tokenizer: Any | None, config: ModelConfig, beyond_context: int = 0
) -> list[int]:
    """`beyond_context` counts last tokens that need no position."""
    ids = checked_ids(name, _encoded(name, prompt, tokenizer))
    if len(ids) > config.context + beyond_context:
        raise ValueError(f"{name} has {len(ids)} tokens, past the model's context of {config.context}")
    if min(ids) < 0 or max(ids) >= config.vocab_size:
        token = next(token for token in ids if not 0 <= token < config.vocab_size)
        raise ValueError(f"{name} holds the id {token}, outside the vocabulary of {config.vocab_size}")
    return ids


def checked_ids(name: str, prompt: Any) -> list[int]:
    try:
        listed = list(prompt.tolist() if hasattr(prompt, "tolist") else prompt)
        if not is_list(prompt) or bool in set(map(type, listed)):
            raise TypeError
        ids = list(map(operator.index, listed))
    except TypeError:
        is_message = isinstance(prompt, Mapping) and "role" in prompt
        raise TypeError(
            f"{name} needs to be a string or a flat list of token ids or of chat messages, got this "
            f"{type(prompt).__name__}: {reprlib.repr(prompt)}{'. Put each chat in a list of its own' * is_message}"
        ) from None
    if not ids:
        raise ValueError(f"{name} is empty")
    return ids


def _encoded(name: str, prompt: Any, tokenizer: Any | None) -> Any:
    is_chat = isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], Mapping)
    if not (is_chat or isinstance(prompt, str)):
        return prompt
    if tokenizer is None:
        raise ValueError(f"{name} is text, but this model has no tokenizer: pass token ids")
    if not is_chat:
        require_text(name, prompt)
        return encode_prompt(tokenizer, prompt) if prompt else []
    require_messages(name, prompt)
    if not has_chat_format(tokenizer):
        raise ValueError(f"{name} is a chat, but this model has no chat template: pass a string")
    try:
        return chat_ids(tokenizer, prompt)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error
