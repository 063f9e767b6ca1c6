"""The candidate head's recall on a real model, on text that its factors never saw.

The factors are fitted as `samebits factorize` fits them by default: on text that the model samples, and nothing else.
English is Python's pydoc topics, code is Python's standard library, and a language model wrote non_english.txt.
"""

import argparse
import inspect
import platform
import shutil
import statistics
import tarfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

import samebits
from harness import Benchmark, Case, Row
from samebits.factors.file import head_fingerprint
from samebits.factors.pipeline import DEFAULT_POSITIONS, split_states
from samebits.factors.states import sampled_states, text_states
from samebits.models.checkpoint import load_tokenizer, load_transformers_model
from timing import machine

TEXTS = {
    "english": [topics[name] for name in sorted(topics)],
    "code": [inspect.getsource(module) for module in (argparse, shutil, statistics, tarfile)],
    "non-english": Path(__file__).with_name("non_english.txt").read_text("utf-8").split("\n\n"),
}


def quiet(*_: object) -> None:
    """Progress that shows nothing."""


def plain_svd(lm_head: torch.Tensor, rank: int) -> samebits.Factors:
    down = torch.linalg.svd(lm_head.float(), full_matrices=False).Vh[:rank].contiguous()
    return samebits.Factors(down, lm_head.float() @ down.T, None, head_fingerprint(lm_head))


def cases(name: str) -> Iterator[Case]:
    model, tokenizer = load_transformers_model(name), load_tokenizer(name)
    lm_head = model.get_output_embeddings().weight.detach()
    model.float()

    @cache
    def fitted_states() -> torch.Tensor:
        return torch.cat(split_states(sampled_states(model, tokenizer, DEFAULT_POSITIONS, 0, quiet))[0])

    @cache
    def held_out(text: str) -> torch.Tensor:
        return torch.cat(text_states(model, tokenizer, TEXTS[text], 4096, quiet))

    @cache
    def factors(fit: str, rank: Any, quantize: Any) -> samebits.Factors:
        if fit == "plain SVD":
            return plain_svd(lm_head, rank)
        return samebits.fit_factors(lm_head, fitted_states(), rank, quantize=quantize)

    def measure(form: tuple[str, Any, Any], candidates: int, text: str) -> Row:
        [result] = samebits.measure_recall(factors(*form), lm_head, held_out(text), [candidates])
        return {"positions": result.positions, "recall_percent": 100 * result.recall, "mass_percent": 100 * result.mass}

    quarter, half = (lm_head.shape[1] // part // 16 * 16 for part in (4, 2))
    for fit, rank, quantize, candidates in [
        ("factorize", quarter, None, 256),
        ("factorize", None, "int4", 64),
        ("factorize", half, "int8", 64),
        ("plain SVD", quarter, None, 256),
    ]:
        key = {"fit": fit, "rank": rank or "none", "up": quantize or "16 bits", "candidates": candidates}
        for text in TEXTS:
            yield Case({**key, "text": text}, partial(measure, (fit, rank, quantize), candidates, text))


def main() -> None:
    benchmark = Benchmark(__doc__)
    benchmark.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = benchmark.parse_args()
    versions = arguments.model, f"Python {platform.python_version()}"
    benchmark.run(cases(arguments.model), arguments, partial(machine, *versions))


if __name__ == "__main__":
    main()
