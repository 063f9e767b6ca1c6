"""What each drafter gains or loses on real weights, one prompt at a time. Every drafter must give the same text."""

import argparse
import itertools
import time
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from harness import Benchmark, Case, Row
from samebits import CandidateHead, Decoder
from timing import machine

NOTICE = (
    "The town library will close for repairs on the first of March and open again in the middle of May. During that "
    "time, readers can borrow books from the van that stops outside the market on Tuesdays and Fridays. Books that are "
    "due while the building is closed can be kept until it opens, and no fines will be charged. The children's reading "
    "hour moves to the school hall, where it starts at ten o'clock on Saturdays."
)
CODE = """def mean_length(words):
    total = 0
    for word in words:
        total += len(word)
    if len(words) == 0:
        return 0
    return total / len(words)"""
PROMPTS = {
    "editing": [
        f"Copy this notice, but change March to April:\n\n{NOTICE}",
        f"Rename the variable total to letters in this code:\n\n{CODE}",
    ],
    "summarising": [f"Summarise this notice:\n\n{NOTICE}", f"Say what this function does:\n\n{CODE}"],
    "open": ["Tell me a story about a ferry that is late.", "Why do leaves change colour in autumn?"],
}


def cases(arguments: argparse.Namespace) -> Iterator[Case]:
    @cache
    def model(name: str, role: str) -> Decoder:
        """`role` keeps the target and the draft model apart, even if they are the same checkpoint."""
        return Decoder.from_pretrained(name, arguments.device)

    @cache
    def drafting(drafter: str) -> dict[str, Any]:
        if drafter in ("none", "ngram"):
            return {"draft": None if drafter == "none" else drafter}
        draft = model(arguments.draft, "draft")
        head = None if drafter == "model" else CandidateHead.from_file(arguments.draft_head, draft.lm_head)
        return {"draft": draft, "draft_head": head}

    @cache
    def timed(kind: str, temperature: float, drafter: str) -> tuple[list[Any], float]:
        """The results, and the seconds that they took."""
        target = model(arguments.target, "target")
        settings = {"temperature": temperature, "max_new_tokens": arguments.max_new_tokens, **drafting(drafter)}
        chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS[kind]]
        prompts = target.tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        if target.device.type == "cuda":  # grows the cache to the longest prompt, then captures each one's graphs
            for prompt in [max(prompts, key=len), *prompts]:
                target.generate([prompt], **settings)
        start = time.perf_counter()
        results = [target.generate([prompt], **settings)[0] for prompt in prompts]
        return results, time.perf_counter() - start

    def measure(kind: str, temperature: float, drafter: str) -> Row:
        plain, plain_seconds = timed(kind, temperature, "none")
        results, seconds = timed(kind, temperature, drafter)
        if [result.tokens for result in results] != [result.tokens for result in plain]:
            raise AssertionError(f"{drafter} changed the text")
        tokens = sum(len(result.tokens) for result in results)
        return {
            "tokens": tokens,
            "tokens_per_pass": tokens / sum(result.passes for result in results),
            "tokens_per_s": tokens / seconds,
            "speedup": plain_seconds / seconds,
        }

    drafters = ["none", "ngram", "model", *(["model with head"] if arguments.draft_head else [])]
    for temperature, kind, drafter in itertools.product(arguments.temperatures, PROMPTS, drafters):
        key = {"prompts": kind, "temperature": temperature, "draft": drafter}
        yield Case(key, partial(measure, kind, temperature, drafter))


def main() -> None:
    benchmark = Benchmark(__doc__)
    benchmark.add_setting("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    benchmark.add_setting("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    benchmark.add_setting("--max-new-tokens", type=int, default=96)
    benchmark.add_argument("--draft-head", type=Path, help="the draft model's factors, from `samebits factorize`")
    benchmark.add_argument("--temperatures", nargs="+", type=float, default=[0.0, 0.7])
    benchmark.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = benchmark.parse_args()
    benchmark.run(cases(arguments), arguments, partial(machine, device="CPU" if arguments.device == "cpu" else ""))


if __name__ == "__main__":
    main()
