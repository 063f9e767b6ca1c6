"""Continue a prompt, greedily or by sampling, with or without drafts."""

import argparse
import hashlib
import time
import warnings
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from samebits.cli.options import positive
from samebits.cli.streaming import TextStream
from samebits.decoder import Decoder
from samebits.decoder.arguments import checked_sampling, checked_seeds
from samebits.decoder.decoder import DTYPES
from samebits.decoder.text import encode_prompt
from samebits.factors import CandidateHead
from samebits.models.chat import chat_ids, has_chat_format
from samebits.ops.library import dtype_name
from samebits.ops.quantized_weight import WEIGHT_FORMATS

Trace = list[tuple[int, bytes]]
"""Each token, and a digest of the logits that chose it."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("prompt", help="put into the model's chat template, if it has one")
    parser.add_argument("--max-new-tokens", type=positive, default=128, metavar="N", help="default: %(default)s")
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    parser.add_argument("--top-k", type=int, default=0, metavar="K", help="default: 0, which keeps every token")
    parser.add_argument("--top-p", type=float, default=1.0, metavar="P", help="default: 1, which keeps every token")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="default: %(default)s")
    parser.add_argument(
        "--draft",
        metavar="ngram|MODEL",
        help="guess tokens from the text so far or with a smaller model, and verify them",
    )
    parser.add_argument("--draft-head", metavar="FILE", help="the draft model's factors, from `samebits factorize`")
    parser.add_argument("--draft-tokens", type=positive, default=4, metavar="N", help="default: %(default)s")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: the GPU, if there is one")
    parser.add_argument("--dtype", choices=DTYPES, help="default: the checkpoint's")
    parser.add_argument("--quantize", choices=WEIGHT_FORMATS, help="round the layers' weights as they are loaded")
    parser.add_argument(
        "--check", action="store_true", help="decode again without drafts, and exit with 1 if any bit differs"
    )


def _prompt_ids(tokenizer: Any, prompt: str) -> list[int]:
    return chat_ids(tokenizer, prompt) if has_chat_format(tokenizer) else encode_prompt(tokenizer, prompt)


def _digest(logits: Tensor) -> bytes:
    return hashlib.sha256(logits.view(torch.uint8).cpu().numpy().data).digest()


def _drafting(arguments: argparse.Namespace, target: Decoder) -> dict[str, Any]:
    draft, head = arguments.draft, None
    if draft not in (None, "ngram"):
        draft = Decoder.from_pretrained(draft, target.device, arguments.dtype, quantize=arguments.quantize)
        if arguments.draft_head is not None:
            head = CandidateHead.from_file(arguments.draft_head, draft.lm_head, max_rows=1)
    return {"draft": draft, "draft_tokens": arguments.draft_tokens, "draft_head": head}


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


def run(arguments: argparse.Namespace) -> int:
    if not arguments.prompt:
        raise ValueError("the prompt is empty")
    if any("\ud800" <= character <= "\udfff" for character in arguments.prompt):
        raise ValueError("the prompt holds bytes that are not valid text in this locale")
    if arguments.draft_head is not None and arguments.draft in (None, "ngram"):
        raise ValueError("--draft-head needs --draft MODEL")
    settings = {name: getattr(arguments, name) for name in ("max_new_tokens", "temperature", "top_k", "top_p", "seed")}
    checked_sampling(arguments.temperature, arguments.top_k, arguments.top_p)  # before the wait for a model
    checked_seeds(arguments.seed, 1)
    decoder = Decoder.from_pretrained(arguments.model, arguments.device, arguments.dtype, quantize=arguments.quantize)
    if decoder.tokenizer is None:
        raise ValueError(f"the folder {arguments.model} has no tokenizer")
    ids = _prompt_ids(decoder.tokenizer, arguments.prompt)
    drafting = _drafting(arguments, decoder)

    stream = TextStream(decoder.tokenizer, ids)
    trace: Trace = []

    def on_token(_: int, token: int, logits: Tensor) -> None:
        stream.add(token)
        if arguments.check:
            trace.append((token, _digest(logits)))

    start = time.perf_counter()
    [result] = decoder.generate([ids], **settings, **drafting, on_token=on_token)
    seconds = time.perf_counter() - start
    stream.finish()
    if result.stop_reason == "context":
        warnings.warn(f"stopped at the end of the model's context of {decoder.config.context}", stacklevel=1)

    print()
    passed = not arguments.check or _check(decoder, ids, settings, trace)
    count, weights = len(result.tokens), f", {arguments.quantize} weights" if arguments.quantize else ""
    print(
        f"{count} tokens, {count / seconds:.1f} tokens/s, {count / result.passes:.2f} tokens per pass "
        f"({decoder.device}, {dtype_name(decoder.dtype)}{weights})"
    )
    return 0 if passed else 1
