"""`samebits generate` with one prompt, whose text is printed as it comes."""

import argparse
import hashlib
import time
import warnings
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from samebits.cli.progress import describe_speed
from samebits.cli.streaming import TextStream
from samebits.decoder import Decoder, GenerationError
from samebits.decoder.text import encode_prompt
from samebits.models.chat import chat_ids, has_chat_format

Trace = list[tuple[int, bytes]]
"""Each token, and a digest of the logits that chose it."""


def _prompt_ids(tokenizer: Any, prompt: str) -> list[int]:
    return chat_ids(tokenizer, prompt) if has_chat_format(tokenizer) else encode_prompt(tokenizer, prompt)


def _digest(logits: Tensor) -> bytes:
    return hashlib.sha256(logits.view(torch.uint8).cpu().numpy().data).digest()


def _check(decoder: Decoder, ids: list[int], settings: dict[str, Any], trace: Trace) -> bool:
    plain: Trace = []
    decoder.generate([ids], **settings, on_token=lambda _, token, logits: plain.append((token, _digest(logits))))
    for index, (ours, theirs) in enumerate(zip_longest(trace, plain, fillvalue=(None, None))):
        if ours != theirs:
            what = "logit bits" if ours[0] == theirs[0] else "tokens"
            print(f"check FAILED: the {what} differ from decoding without drafts, first at new token {index}")
            return False
    print(f"check passed: {len(trace)} tokens and all their logit bits equal decoding without drafts")
    return True


def run(
    arguments: argparse.Namespace, settings: dict[str, Any], load: Callable[[], tuple[Decoder, dict[str, Any]]]
) -> int:
    if not arguments.prompt:
        raise ValueError("the prompt is empty")
    if any("\ud800" <= character <= "\udfff" for character in arguments.prompt):
        raise ValueError("the prompt holds bytes that are not valid text in this locale")
    decoder, drafting = load()
    if decoder.tokenizer is None:
        raise ValueError(f"the folder {arguments.model} has no tokenizer")
    ids = _prompt_ids(decoder.tokenizer, arguments.prompt)

    stream = TextStream(decoder.tokenizer, ids, decoder.defaults.changed(settings).stop)
    trace: Trace = []

    def on_token(_: int, token: int, logits: Tensor) -> None:
        stream.add(token)
        if arguments.check:
            trace.append((token, _digest(logits)))

    start = time.perf_counter()
    try:
        [result] = decoder.generate([ids], **settings, **drafting, on_token=on_token)
    except GenerationError as error:
        raise RuntimeError(f"the prompt {error.results[0].error}") from error
    seconds = time.perf_counter() - start
    stream.finish()
    if result.stop_reason == "context":
        warnings.warn(f"stopped at the end of the model's context of {decoder.config.context}", stacklevel=1)

    print()
    passed = not arguments.check or _check(decoder, ids, settings, trace)
    print(describe_speed(len(result.tokens), result.passes, seconds, decoder, arguments.quantize))
    return 0 if passed else 1
