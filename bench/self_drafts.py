"""The time of a round of self-drafting, and what adapting costs, on bench/engine.py's random 8B model.

Random weights say nothing of how many drafts a real model accepts: bench/drafts.py measures that. A round's time is
what 128 more tokens add to a prompt of 880, over the passes that they add. An adapting drafter is timed over a whole
second call of 256 tokens from prompts of 64, so its ratio includes whatever the random model happens to accept.
"""

import random
import time
from functools import cache, partial
from typing import Any

import torch

import samebits
from engine import random_decoder, random_prompt
from harness import Benchmark, Case, Row
from samebits.factors.file import head_fingerprint
from timing import machine

RANK = 1024
decoder = cache(random_decoder)


@cache
def candidate_head() -> samebits.CandidateHead:
    """Of random factors, with an int8 `up`."""
    lm_head = decoder().lm_head
    up, scale = samebits.quantize_up(torch.randn_like(lm_head[:, :RANK]), "int8")
    down = torch.randn_like(lm_head[:RANK])
    return samebits.CandidateHead(samebits.Factors(down, up, scale, head_fingerprint(lm_head)), lm_head, 64)


def timed(prompts: list[list[int]], tokens: int, options: dict[str, Any]) -> tuple[float, float]:
    """The seconds, and the passes of the mean prompt."""
    start = time.perf_counter()
    results = decoder().generate(prompts, tokens, **options)
    return time.perf_counter() - start, sum(result.passes for result in results) / len(results)


def round_ms(**options: Any) -> float:
    prompts = [random_prompt(random.Random(0), 880)]
    timed(prompts, 144, options)
    (long, more), (short, fewer) = (timed(prompts, tokens, options) for tokens in (144, 16))
    return (long - short) / (more - fewer) * 1e3


plain_ms = cache(round_ms)


def one_round(drafts: int, shape: str, head: str) -> Row:
    options = {"draft_tokens": drafts, "draft_tree": shape == "tree", "adapt": False}
    ours = round_ms(draft="self", draft_head=candidate_head() if head == "candidates" else None, **options)
    return {"ours_ms": ours, "plain_ms": plain_ms(), "ratio": ours / plain_ms()}


@cache
def whole_call(batch: int, draft: str | None) -> tuple[float, float]:
    """Sampled, so that the text does not repeat itself."""
    rng, options = random.Random(batch), {"draft": draft, "temperature": 1.0}
    timed([random_prompt(rng, 64) for _ in range(batch)], 256, options)
    return timed([random_prompt(rng, 64) for _ in range(batch)], 256, options)


def adapting(batch: int, draft: str) -> Row:
    (plain, _), (ours, passes) = whole_call(batch, None), whole_call(batch, draft)
    return {"ours_ms": ours * 1e3, "plain_ms": plain * 1e3, "ratio": ours / plain, "tokens_per_pass": 256 / passes}


def main() -> None:
    benchmark = Benchmark(__doc__)
    rounds = [
        (1, "chain", "int4"),
        (4, "chain", "int4"),
        (4, "tree", "int4"),
        (4, "chain", "candidates"),
        (4, "tree", "candidates"),
    ]
    cases = [
        *(
            Case(
                {"case": "round", "batch": 1, "draft": f"{shape} of {drafts}, {head}"},
                partial(one_round, drafts, shape, head),
            )
            for drafts, shape, head in rounds
        ),
        *(
            Case({"case": "adapting", "batch": batch, "draft": draft}, partial(adapting, batch, draft))
            for batch in (256, 32, 1)
            for draft in ("self", "ngram")
        ),
    ]
    benchmark.run(cases, benchmark.parse_args(), machine)


if __name__ == "__main__":
    main()
