"""The clauses of the promise. Each changes one thing about a call, and yields nothing where it does not apply."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.check import layouts
from samebits.check.case import BATCH, HEADS, ROWS, SLOTS, Case, Results
from samebits.ops.device import cpu_isa, cpu_isas

_COUNTS = (1, 2, 8, 16, 64)  # on both sides of the sizes at which kernels change their tiles
_ISA_VARIABLE = "SAMEBITS_CPU_ISA"


class Trial(NamedTuple):
    change: str
    got: Results
    wanted: Results


Clause = Callable[[Case], Iterator[Trial]]


def _parts(case: Case, axis: str, noun: str) -> Iterator[Trial]:
    """Parts from the middle, so that each entry also moves within its tile."""
    size = case.size(axis)
    for count in sorted({*_COUNTS, size // 2, size - 1}):
        if 0 < count < size:
            first = (size - count + 1) // 2
            entries = range(first, first + count)
            got = case.part(axis, entries).run()
            yield Trial(f"{count} of {size} {noun}", got, case.part_of(case.results, axis, entries))


def rows(case: Case) -> Iterator[Trial]:
    yield from _parts(case.alone, ROWS, "rows")
    yield from _parts(case, ROWS, "rows of each sequence")


def others(case: Case) -> Iterator[Trial]:
    """The first half of the rows of the first half of the sequences stay. The keys of later rows change too."""
    kept = {axis: -(-case.size(axis) // 2) for axis in (BATCH, ROWS) if case.size(axis)}

    def corner(labels: str) -> tuple[slice, ...]:
        return tuple(slice(kept.get(label)) for label in labels)

    def disturbed(tensor: Tensor, labels: str, factor: float) -> Tensor:
        if BATCH not in labels or not tensor.is_floating_point():
            return tensor
        other = tensor * (-30 if SLOTS in labels else factor)  # torch's attention lets a masked NaN through
        other[corner(labels)] = tensor[corner(labels)]
        if SLOTS not in labels or ROWS not in kept:
            return other
        last = case.tensors["positions"][:, kept[ROWS] - 1].view(-1, *[1] * (tensor.ndim - 1))
        return other.where(torch.arange(tensor.shape[-2], device=tensor.device)[:, None] <= last, -tensor)

    def kept_part(results: Results) -> Results:
        return tuple(result[corner(labels)] for result, labels in zip(results, case.result_axes, strict=False))

    for change, factor in (("large values in other rows", -30.0), ("NaN in other rows", math.nan)):
        changed = case.changed(partial(disturbed, factor=factor))
        yield Trial(change, kept_part(changed.run()), kept_part(case.results))


def batch(case: Case) -> Iterator[Trial]:
    yield from _parts(case, BATCH, "sequences")
    order = layouts.shuffled(case.size(BATCH))
    yield Trial("the batch in another order", case.part(BATCH, order).run(), case.part_of(case.results, BATCH, order))


def heads(case: Case) -> Iterator[Trial]:
    yield from _parts(case, HEADS, "heads or columns")


def cache(case: Case) -> Iterator[Trial]:
    if not case.size(SLOTS):
        return
    for whole in (case, case.alone):
        yield Trial("a larger capacity", layouts.with_spare_slots(whole, 0, 1111).run(), whole.results)
        if "padding" not in case.lacks:
            starts = torch.full((whole.size(BATCH),), 37, device=case.device)
            yield Trial("left padding", layouts.with_spare_slots(whole, 37, 0).run(key_starts=starts), whole.results)
    if "pages" not in case.lacks:
        for page_size, shuffle in ((16, False), (1, True), (24, True), (256, True)):
            pages, table = layouts.paged(case, page_size, shuffle)
            yield Trial(f"{'shuffled ' * shuffle}pages of {page_size}", pages.run(block_table=table), case.results)


def strides(case: Case) -> Iterator[Trial]:
    views = {"gaps between rows": layouts.with_gaps, "transposed storage": layouts.transposed}
    if "alignment" not in case.lacks:
        views["misaligned rows"] = layouts.misaligned
    for change, view in views.items():
        yield Trial(change, case.kernel(**{name: view(tensor) for name, tensor in case.tensors.items()}), case.results)


def workspace(case: Case) -> Iterator[Trial]:
    for whole in (case, case.alone):
        for size, options in whole.settings(whole.tensors):
            for spare, byte in ((0, 0xFF), (4096, 0x3C)) if size else ():  # NaN, and a plausible number
                memory = torch.full((size + spare,), byte, dtype=torch.uint8, device=case.device)
                got = whole.run(workspace=memory, **options)
                yield Trial(f"a workspace of {size + spare} bytes of {byte:#x}", got, whole.run(**options))


def schedule(case: Case) -> Iterator[Trial]:
    for whole in (case, case.alone):
        for _, options in whole.settings(whole.tensors):
            if options:
                change = ", ".join(f"{name}={value}" for name, value in options.items())
                yield Trial(change, whole.run(**options), whole.results)


def stream(case: Case) -> Iterator[Trial]:
    """The inputs are made on the other stream just before the call, so a kernel that strays from it races them."""
    wanted, side = case.results, torch.cuda.Stream(case.device)
    torch.cuda.synchronize(case.device)
    with torch.cuda.stream(side):
        got = case.changed(lambda tensor, _: tensor.clone()).run()
    side.synchronize()
    yield Trial("another stream", got, wanted)


def graph(case: Case) -> Iterator[Trial]:
    """The graph is captured on zeros, so it has to read every value, lengths included, as it replays."""
    wanted, side = case.results, torch.cuda.Stream(case.device)
    static = {name: torch.zeros_like(tensor) for name, tensor in case.tensors.items()}
    torch.cuda.synchronize(case.device)
    with torch.cuda.stream(side):
        case.run()  # torch's libraries set up each stream on first use, which they cannot do during capture
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured, stream=side):
        got = case.kernel(**static)
    for replay in (1, 2):
        for name, tensor in case.tensors.items():
            static[name].copy_(tensor)
        captured.replay()
        yield Trial(f"replay {replay} of a CUDA graph", tuple(result.clone() for result in got), wanted)
    torch.cuda.synchronize(case.device)  # the graph's memory goes when this returns


def threads(case: Case) -> Iterator[Trial]:
    usual = torch.get_num_threads()
    for whole in (case, case.alone):
        wanted = whole.results
        for count in sorted({1, 2, 5} - {usual}):
            torch.set_num_threads(count)
            try:
                got = whole.run()
            finally:
                torch.set_num_threads(usual)
            yield Trial(f"{count} threads, not {usual}", got, wanted)


@contextmanager
def _instruction_set(name: str) -> Iterator[None]:
    before = os.environ.get(_ISA_VARIABLE)
    os.environ[_ISA_VARIABLE] = name
    try:
        yield
    finally:
        os.environ.pop(_ISA_VARIABLE, None)
        os.environ.update({} if before is None else {_ISA_VARIABLE: before})


def isa(case: Case) -> Iterator[Trial]:
    """On a few rows, because the portable kernels are slow."""
    if "isa" in case.lacks:
        return
    few = case.alone.part(ROWS, range(min(case.size(ROWS), 9)))
    usual, wanted = cpu_isa(), few.results
    for name in cpu_isas():
        if name != usual:
            with _instruction_set(name):
                got = few.run()
            yield Trial(f"{name} kernels, not {usual}", got, wanted)


def clauses_for(device: torch.device) -> dict[str, Clause]:
    own = (stream, graph) if device.type == "cuda" else (threads, isa)
    return {
        clause.__name__: clause for clause in (rows, others, batch, heads, cache, strides, workspace, schedule, *own)
    }
