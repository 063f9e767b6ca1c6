"""How a command tells of its progress and its speed."""

from typing import Any

from samebits._extras import import_extra
from samebits.decoder import Decoder
from samebits.ops.library import dtype_name


def progress_bar(total: int, done: int = 0) -> Any:
    """It shows only on a terminal."""
    return import_extra("tqdm").tqdm(total=total, initial=done, unit=" results", disable=None, leave=False)


def describe_speed(tokens: int, passes: int, seconds: float, decoder: Decoder, quantize: str | None) -> str:
    weights = f", {quantize} weights" if quantize else ""
    return (
        f"{tokens} tokens, {tokens / seconds:.1f} tokens/s, {tokens / max(passes, 1):.2f} tokens per pass "
        f"({decoder.device}, {dtype_name(decoder.dtype)}{weights})"
    )
