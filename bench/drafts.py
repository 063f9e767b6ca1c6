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
from samebits import CandidateHead, Decoder, Generation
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
    "chat": ["Tell me a story about a ferry that is late.", "Why do leaves change colour in autumn?"],
    "code": [
        "Write a Python class for a queue with a largest size, and show how to use it.",
        "Write a C function that finds a number in a sorted array, and explain it.",
    ],
    "maths": [
        "A train goes 180 km in 2 hours, then 150 km in 3 hours. What is its average speed? Show your steps.",
        "Solve x^2 - 5x + 6 = 0 step by step, and check the answers.",
    ],
}
DRAFTERS: dict[str, dict[str, Any]] = {
    "ngram": {"draft": "ngram"},
    "self": {"draft": "self"},
    "self, chains of 4": {"draft": "self", "adapt": False, "draft_tree": False},
    "self, trees of 4": {"draft": "self", "adapt": False},
}


def cases(arguments: argparse.Namespace) -> Iterator[Case]:
    @cache
    def model(name: str, role: str) -> Decoder:
        """`role` keeps the target and the draft model apart, even if they are the same checkpoint."""
        return Decoder.from_pretrained(name, arguments.device)

    @cache
    def drafting(drafter: str) -> dict[str, Any]:
        if drafter in DRAFTERS:
            return DRAFTERS[drafter]
        draft = model(arguments.draft, "draft")
        head = None if drafter == "model" else CandidateHead.from_file(arguments.draft_head, draft.lm_head)
        return {"draft": draft, "draft_head": head}

    def measure(kind: str, temperature: float, drafter: str) -> Row:
        """Each prompt runs without drafts and then with them, so that a machine's drift touches both alike."""
        target, prompts = (
            model(arguments.target, "target"),
            [[{"role": "user", "content": text}] for text in PROMPTS[kind]],
        )
        plain = {"temperature": temperature, "max_new_tokens": arguments.max_new_tokens}
        drafted = plain | drafting(drafter)

        def timed(prompt: Any, settings: dict[str, Any]) -> tuple[Generation, float]:
            start = time.perf_counter()
            [result] = target.generate([prompt], **settings)
            return result, time.perf_counter() - start

        tokens = passes = seconds = plain_seconds = 0.0
        for prompt in prompts:
            for settings in (drafted, plain):  # makes any int4 copy, and on a GPU the graphs
                timed(prompt, settings if target.device.type == "cuda" else settings | {"max_new_tokens": 2})
            (want, before), (result, after) = timed(prompt, plain), timed(prompt, drafted)
            if result != want:
                raise AssertionError(f"{drafter} changed the text")
            tokens, passes = tokens + len(result.tokens), passes + result.passes
            seconds, plain_seconds = seconds + after, plain_seconds + before
        return {
            "tokens": int(tokens),
            "tokens_per_pass": tokens / passes,
            "plain_tokens_per_s": tokens / plain_seconds,
            "speedup": plain_seconds / seconds,
        }

    drafters = [
        *DRAFTERS,
        *(["model"] if arguments.draft else []),
        *(["model with head"] if arguments.draft_head else []),
    ]
    for temperature, kind, drafter in itertools.product(arguments.temperatures, PROMPTS, drafters):
        key = {"prompts": kind, "temperature": temperature, "draft": drafter}
        yield Case(key, partial(measure, kind, temperature, drafter))


def main() -> None:
    benchmark = Benchmark(__doc__)
    benchmark.add_setting("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    benchmark.add_setting("--draft", help="a smaller model to draft with as well")
    benchmark.add_setting("--max-new-tokens", type=int, default=128)
    benchmark.add_argument("--draft-head", type=Path, help="the draft model's factors, from `samebits factorize`")
    benchmark.add_argument("--temperatures", nargs="+", type=float, default=[0.0, 0.7])
    benchmark.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = benchmark.parse_args()
    benchmark.run(cases(arguments), arguments, partial(machine, device="CPU" if arguments.device == "cpu" else ""))


if __name__ == "__main__":
    main()
