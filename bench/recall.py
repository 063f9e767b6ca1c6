"""The candidate head's recall on a real model, on text that its factors never saw.

The factors are fitted as `samebits factorize` fits them by default: on text that the model samples, and nothing else.
English is Python's pydoc topics, code is Python's standard library, and a language model wrote non_english.txt.

python bench/recall.py [MODEL] [-o bench/results/recall.csv]
"""

import argparse
import inspect
import platform
import shutil
import statistics
import tarfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch

import samebits
from samebits.factors.file import head_fingerprint
from samebits.factors.pipeline import DEFAULT_POSITIONS, split_states
from samebits.factors.states import sampled_states, text_states
from samebits.models.checkpoint import load_tokenizer, load_transformers_model
from timing import Row, report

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


def measure_all(name: str) -> Iterator[Row]:
    model, tokenizer = load_transformers_model(name), load_tokenizer(name)
    lm_head = model.get_output_embeddings().weight.detach()
    model.float()
    fitted, _ = split_states(sampled_states(model, tokenizer, DEFAULT_POSITIONS, 0, quiet))
    held_out = {kind: torch.cat(text_states(model, tokenizer, texts, 4096, quiet)) for kind, texts in TEXTS.items()}
    return measure_fits(lm_head, torch.cat(fitted), held_out)


def measure_fits(lm_head: torch.Tensor, fitted: torch.Tensor, held_out: dict[str, torch.Tensor]) -> Iterator[Row]:
    quarter, half = (lm_head.shape[1] // part // 16 * 16 for part in (4, 2))
    for fit, rank, quantize, candidates in [
        ("factorize", quarter, None, 256),
        ("factorize", None, "int4", 64),
        ("factorize", half, "int8", 64),
        ("plain SVD", quarter, None, 256),
    ]:
        factors = (
            samebits.fit_factors(lm_head, fitted, rank, quantize=quantize)
            if fit == "factorize"
            else plain_svd(lm_head, rank)
        )
        for kind, states in held_out.items():
            [result] = samebits.measure_recall(factors, lm_head, states, [candidates])
            yield {
                "fit": fit, "rank": rank or "none", "up": quantize or "16 bits", "candidates": candidates, "text": kind,
                "positions": result.positions, "recall_percent": 100 * result.recall, "mass_percent": 100 * result.mass,
            }  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("-o", "--output", type=Path, help="a CSV file to write")
    arguments = parser.parse_args()
    report(measure_all(arguments.model), arguments.output, f"{arguments.model}; Python {platform.python_version()}")


if __name__ == "__main__":
    main()
