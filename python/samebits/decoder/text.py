"""Between text and tokens, at the edges where a tokenizer's own calls give the wrong thing."""

import re
from collections.abc import Sequence
from typing import Any

UNFINISHED = "\N{REPLACEMENT CHARACTER}"

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_CONTEXT_TOKENS = 8  # more than one character's bytes


def encode_prompt(tokenizer: Any, text: str) -> list[int]:
    """With the tokenizer's start token once, though a chat template has written it already, and with no end token."""
    ids = list(tokenizer.encode(text, add_special_tokens=False, verbose=False))
    bare, framed = (list(tokenizer.encode("a", add_special_tokens=add, verbose=False)) for add in (False, True))
    start = next((framed[:i] for i in range(len(framed)) if framed[i : i + len(bare)] == bare), [])
    return ids if ids[: len(start)] == start else start + ids


def continuation(tokenizer: Any, before: Sequence[int], tokens: Sequence[int]) -> str:
    """What `tokens` add to the text of `before`. Alone they might lose a leading space, or part of a character."""
    context = reading_context(tokenizer, before)
    known, whole = _read(tokenizer, context), _read(tokenizer, [*context, *tokens])
    # `known` may end in a cut character, which `tokens` complete.
    same = next((i for i, (old, new) in enumerate(zip(known, whole, strict=False)) if old != new), len(known))
    return whole[same:]


def reading_context(tokenizer: Any, tokens: Sequence[int]) -> list[int]:
    """Enough of the last tokens that later ones read as they do after all of them."""
    count = _CONTEXT_TOKENS
    while count < len(tokens) and not _decode(tokenizer, tokens[-count:]).strip(UNFINISHED):
        count *= 2
    return list(tokens[-count:])


def _decode(tokenizer: Any, tokens: Sequence[int]) -> str:
    return str(tokenizer.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False))


def _read(tokenizer: Any, tokens: Sequence[int]) -> str:
    text = _decode(tokenizer, tokens)
    return _decode(tokenizer, _with_valid_bytes(tokenizer, tokens)) if UNFINISHED in text else text


def _with_valid_bytes(tokenizer: Any, tokens: Sequence[int]) -> list[int]:
    """SentencePiece's byte fallback replaces a whole run of byte tokens if one is bad. This replaces that one alone."""
    if _decode(tokenizer, _byte_tokens(tokenizer, b"A")) != "A":
        return list(tokens)
    repaired: list[int] = []
    run = bytearray()

    def end_run() -> None:
        repaired.extend(_byte_tokens(tokenizer, run.decode(errors="replace").encode()))
        run.clear()

    for token, name in zip(tokens, tokenizer.convert_ids_to_tokens(list(tokens)), strict=True):
        if byte := _BYTE_TOKEN.fullmatch(name or ""):
            run.append(int(byte[1], 16))
        elif not run or _decode(tokenizer, [token, token]):  # a token that shows nothing does not end a run
            end_run()
            repaired.append(token)
    end_run()
    return repaired


def _byte_tokens(tokenizer: Any, data: bytes) -> list[int]:
    ids = tokenizer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in data])
    return [token for token in ids if token is not None]
