"""Test on this machine that no op's bits depend on how the work was batched, stored or launched."""

import argparse
from collections.abc import Iterable, Sequence

import torch

import samebits
from samebits.check import Verdict, check_op
from samebits.check.clauses import clauses_for
from samebits.check.specs import PUBLIC_SPECS
from samebits.decoder.loading import DTYPES
from samebits.ops.device import require_supported, resolve_device

_DIFFERS = "DIFFERS"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: the GPU, if there is one")
    parser.add_argument("--dtype", choices=DTYPES, help="default: all three")
    parser.add_argument(
        "--op",
        choices=PUBLIC_SPECS,
        nargs="+",
        action="extend",
        metavar="OP",
        help="such as attention; default: every op",
    )
    parser.add_argument(
        "--against", choices=["torch"], help="also show the table for torch's own ops, which cannot fail the check"
    )


def _cell(verdict: Verdict) -> str:
    if verdict.differences:
        return _DIFFERS
    return "error" if verdict.refusal else "same" if verdict.comparisons else "-"


def _print_row(label: str, cells: Iterable[str], columns: Iterable[str]) -> None:
    padded = (cell.ljust(max(len(column), len(_DIFFERS))) for cell, column in zip(cells, columns, strict=True))
    print(" ".join([label.ljust(max(map(len, PUBLIC_SPECS)) + 1), *padded]).rstrip(), flush=True)


def _table(library: str, ops: Sequence[str], device: torch.device, dtypes: Sequence[torch.dtype]) -> bool:
    """Prints each op's row as it is known, then an example of each difference. Returns whether there was none."""
    columns = list(clauses_for(device))
    print()
    _print_row(library, columns, columns)
    verdicts: dict[str, Verdict] = {}
    for op in ops:
        row = check_op(PUBLIC_SPECS[op], device, dtypes, of_torch=library == "torch")
        _print_row(op, map(_cell, row.values()), columns)
        verdicts |= {f"{op}, {clause}": verdict for clause, verdict in row.items()}
    print()
    for place, verdict in verdicts.items():
        if verdict.differences or verdict.refusal:
            print(f"{place}: {next(iter(verdict.differences), verdict.refusal)}")
    comparisons = sum(verdict.comparisons for verdict in verdicts.values())
    differences = sum(len(verdict.differences) for verdict in verdicts.values())
    if library != "torch" and not comparisons:
        raise ValueError(f"nothing was compared: {', '.join(ops)} does not run in this dtype on {device}")
    print(f"{library}: {differences} of {comparisons} comparisons differ")
    return not differences


def run(arguments: argparse.Namespace) -> int:
    device = resolve_device(arguments.device)
    require_supported(device)
    names = list(DTYPES) if arguments.dtype is None else [arguments.dtype]
    ops, dtypes = list(dict.fromkeys(arguments.op or PUBLIC_SPECS)), [DTYPES[name] for name in names]
    machine = torch.cuda.get_device_name(device) if device.type == "cuda" else samebits.cpu_isa()
    print(f"samebits {samebits.__version__}, torch {torch.__version__}, {device} ({machine}), {', '.join(names)}")
    passed = _table("samebits", ops, device, dtypes)
    if arguments.against:
        _table(arguments.against, ops, device, dtypes)
    return 0 if passed else 1
