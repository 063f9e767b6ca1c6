"""`OpSpec`: all that `samebits check` and the tests of every op need to know about one op."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

import samebits
from samebits import DeviceFacts
from samebits.check.case import Case
from samebits.check.inputs import Inputs

Arguments = dict[str, Any]
"""For the op's wrapper, by name."""

MOST, MOST_ROWS = 1 << 28, (1 << 31) - 1
"""The usual limits: of positions, and of rows that each take a thread block."""
NOT_FINITE = [math.nan, math.inf, 1e300]
"""In float32, as kernels take their options."""


class Size(NamedTuple):
    batch: int
    rows: int
    keys: int


class Call(NamedTuple):
    """A small call, made on the CPU. Its results have recorded digests, and it is run on garbage too."""

    name: str
    arguments: Arguments
    of_even_sequences: Callable[[Tensor], Tensor] = lambda result: result[::2]
    """The part of a result that garbage in the odd sequences must leave alone."""
    across_sequences: Sequence[str] = ("row_offsets",)
    """An index's first axis goes by sequence, unless it has one entry or is named here."""
    wild: bool = False
    """The values are such that two backends need not give results near each other."""


class Limit(NamedTuple):
    """A call just past a limit. Its tensors take no memory, so that a check which came after any work would show."""

    what: str
    most: int
    arguments: Arguments


def _nothing(_: Inputs) -> Iterator[Any]:
    return iter(())


@dataclass(frozen=True)
class OpSpec:
    """A public op needs every function below, and a private one only `calls`."""

    name: str
    calls: Callable[[Inputs, DeviceFacts], Iterator[Call]]
    """Between them they reach every instance of the op's kernels on that device. For digests and garbage inputs."""
    cases: Callable[[Inputs], Iterator[Case]] = _nothing
    """Calls with labelled axes, on which `samebits check` tests the promise."""
    example: Callable[[Inputs, Size], Arguments] = lambda *_: {}
    """An everyday call, in which only tensors depend on the size. For `opcheck`, compilation, graphs, large batches."""
    in_full: Callable[[Inputs], Iterator[Arguments]] = _nothing
    """Tiny calls that between them pass every tensor, outputs included. The tests spoil each in turn."""
    limits: Callable[[Inputs], Iterator[Limit]] = _nothing
    bad_options: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """For each of the op's arguments that is a number or a string, values that it refuses."""
    any_rank: Sequence[str] = ()
    """Tensors that may have any number of dimensions."""
    steering: Sequence[str] = ()
    """Floating tensors whose values steer a kernel, as indices do. They get garbage too."""
    needs_alignment: bool = False
    library: str = "samebits"

    @property
    def is_public(self) -> bool:
        return self.library == "samebits"

    @property
    def op(self) -> Any:
        return getattr(getattr(torch.ops, self.library), self.name).default

    @property
    def wrapper(self) -> Any:
        return getattr(samebits, self.name) if self.is_public else self.op

    @property
    def reference(self) -> Any:
        return getattr(samebits.reference, self.name)

    def calls_for(self, facts: DeviceFacts, dtype: torch.dtype) -> Iterator[Call]:
        """Each call draws from the start of the stream, so that a new one leaves the others' digests as they are."""
        inputs = Inputs(torch.device("cpu"), dtype)
        for call in self.calls(inputs, facts):
            yield call._replace(name=f"{call.name}, wild") if call.wild else call
            inputs.rewind()
