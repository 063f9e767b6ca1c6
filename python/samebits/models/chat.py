"""Messages as the tokens that a chat model expects."""

from collections.abc import Mapping, Sequence
from typing import Any

from samebits._errors import one_line
from samebits._extras import import_extra


def has_chat_format(tokenizer: Any) -> bool:
    """Most tokenizers keep the format in a template. Those of mistral-common have no template, and keep it in code."""
    usual = import_extra("transformers").PreTrainedTokenizerBase.apply_chat_template
    return bool(tokenizer.chat_template) or type(tokenizer).apply_chat_template is not usual


def chat_ids(tokenizer: Any, chat: str | Sequence[Mapping[str, Any]]) -> list[int]:
    """Of one message from the user, or of a list of messages.

    The tokenizer makes the ids itself: rendered text, encoded again, does not always give the same ones.
    """
    messages = [{"role": "user", "content": chat}] if isinstance(chat, str) else list(map(dict, chat))
    try:
        encoded = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=True, return_dict=True)
    except Exception as error:  # a template is a program
        raise ValueError(f"the model's chat template failed: {one_line(error)}") from error
    return list(encoded["input_ids"])
