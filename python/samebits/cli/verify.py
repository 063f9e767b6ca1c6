"""Check that every result in a run file is exactly what its model, seed and settings give."""

import argparse
import sys
import warnings
from typing import Any, cast

import torch

from samebits import __version__
from samebits._text import read_bytes
from samebits.cli.options import positive
from samebits.cli.progress import progress_bar
from samebits.cli.terminal import printable
from samebits.decoder import Decoder
from samebits.decoder.runs.format import Header, parse_run
from samebits.decoder.runs.origin import arithmetic_of, digests_of, first_difference
from samebits.decoder.runs.verify import first_wrong_listing, first_wrong_result
from samebits.ops.device import resolve_device
from samebits.ops.quantized_weight import WeightFormat


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", help="a file from `samebits generate --output`")
    parser.add_argument("--model", help="a hub name or a folder; default: the one that the file names")
    parser.add_argument("--revision", help="of a model on the hub; default: the one that the file names")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: the kind that made the file")
    parser.add_argument("--cache-tokens", type=positive, metavar="N", help="default: as memory allows")


def _require_origin(path: str, header: Header, ours: dict[str, Any]) -> None:
    if difference := first_difference(header, ours):
        raise ValueError(f"cannot judge {path}: it was made with {difference}")


def _load(arguments: argparse.Namespace, header: Header, device: torch.device) -> Decoder:
    model = arguments.model or header.model
    revision = arguments.revision or (header.revision if model == header.model else None)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* will not be applied")  # each result has all its settings
            return Decoder.from_pretrained(
                model, device, header.dtype, revision=revision, quantize=cast(WeightFormat | None, header.quantize),
                cache_tokens=arguments.cache_tokens,
            )  # fmt: skip
    except OSError as error:
        hint = "" if arguments.model else ". If it lies elsewhere, pass --model"
        raise OSError(f"cannot judge {arguments.run}: {error}{hint}") from error


def run(arguments: argparse.Namespace) -> int:
    path = arguments.run
    header, records, _ = stored = parse_run(read_bytes(path), path)
    device = resolve_device(arguments.device or ("cpu" if header.device == "cpu" else None))
    _require_origin(path, header, arithmetic_of(device))
    decoder = _load(arguments, header, device)
    _require_origin(path, header, digests_of(decoder))
    with progress_bar(len(records)) as bar:
        difference = first_wrong_result(decoder, records, bar.update)
    if difference:
        _require_origin(path, header, {"release": __version__})
    if difference := difference or first_wrong_listing(stored):
        print(printable(f"verify FAILED: {difference}", sys.stdout))
        return 1
    if len(records) < header.results:
        raise ValueError(
            f"cannot judge all of {path}: its {len(records):,} results are right, but the run has {header.results:,}. "
            "It is unfinished, or lines were removed"
        )
    tokens = sum(len(record.answer["tokens"]) for record in records)
    print(f"verified: {len(records):,} results and {tokens:,} tokens, bit for bit ({header.device}, {header.dtype})")
    if failed := sum(record.answer["stop_reason"] == "error" for record in records):
        print(f"{failed:,} of them are prompts that failed, as they do here")
    return 0
