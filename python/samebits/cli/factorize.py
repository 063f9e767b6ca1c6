"""Fit a candidate head to a model, and report its recall."""

import argparse
import os
import sys
from pathlib import Path

from samebits.cli.options import positive
from samebits.factors import factorize
from samebits.factors.file import holds_factors, require_writable
from samebits.factors.pipeline import DEFAULT_POSITIONS
from samebits.factors.text import read_text
from samebits.models.folder import model_paths

_SOURCES = {"sampled": "text that the model sampled", "text": "your text"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the safetensors file to write")
    parser.add_argument(
        "--rank", type=positive, metavar="R", help="a multiple of 16; leave it out to quantize the whole head"
    )
    parser.add_argument("--quantize", choices=["int8", "int4"], help="how to store the large factor; default: 16 bits")
    parser.add_argument(
        "--text", nargs="+", action="extend", default=[], metavar="FILE", help="also calibrate on these text files"
    )
    parser.add_argument(
        "--positions",
        type=positive,
        default=DEFAULT_POSITIONS,
        metavar="N",
        help="tokens to sample, and about the most to take from the files; default: %(default)s",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the sampling; default: %(default)s")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: the GPU, if there is one")


def _show_progress(stage: str, done: int, total: int) -> None:
    """One line that updates on a terminal; elsewhere, a line for each tenth."""
    line = f"{stage}: {100 * done // total}%"
    if sys.stderr.isatty():
        print(f"\r{line}", end="\n" if done == total else "", file=sys.stderr, flush=True)
    elif 10 * done // total != 10 * (done - 1) // total:
        print(line, file=sys.stderr, flush=True)


def _same_file(one: Path, other: Path) -> bool:
    """Sees through symbolic and hard links, and also compares places that hold no file yet."""
    if os.path.exists(one) and os.path.exists(other):
        return one.samefile(other)
    return os.path.realpath(one) == os.path.realpath(other)


def _require_no_input(output: Path, model: str, texts: list[str]) -> None:
    if any(_same_file(output, Path(text)) for text in texts):
        raise ValueError(f"the output {output} is also a --text file")
    if holds_factors(output):  # from an earlier run, which may have put it in the model's folder
        return
    for path in model_paths(model):
        if _same_file(output, path):
            raise ValueError(f"the output {output} would take the place of the model's file {path}: choose another")


def run(arguments: argparse.Namespace) -> int:
    if arguments.rank is None and arguments.quantize is None:
        raise ValueError("give --rank, --quantize or both")
    output = Path(arguments.output)
    require_writable(output)
    _require_no_input(output, arguments.model, arguments.text)
    texts = [read_text(path) for path in arguments.text]
    factors, recalls = factorize(
        arguments.model, arguments.rank, quantize=arguments.quantize, texts=texts, positions=arguments.positions,
        seed=arguments.seed, device=arguments.device, progress=_show_progress,
    )  # fmt: skip
    factors.save(output)

    print(f"wrote {output} ({output.stat().st_size / 1e6:.1f} MB)")
    for source, rows in recalls.items():
        print(f"\nOn {rows[0].positions} held-out positions of {_SOURCES[source]}:")
        print("candidates  best token listed  probability mass")
        for row in rows:
            print(f"{row.num_candidates:>10}  {row.recall:>17.1%}  {row.mass:>16.1%}")
    return 0
