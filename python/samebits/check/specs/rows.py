"""The ops that take each row by itself."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import samebits
from samebits import DeviceFacts
from samebits.check.case import Case, Results
from samebits.check.inputs import Inputs
from samebits.check.shared import (
    BAD_NORM_OPTIONS,
    batch_and_rows,
    row_width,
    wrapper_kernel,
)
from samebits.check.spec import MOST_ROWS, NOT_FINITE, Arguments, Call, Limit, OpSpec, Size


def _embed_cases(inputs: Inputs) -> Iterator[Case]:
    def theirs(table: Tensor, ids: Tensor, **_: Tensor) -> Results:
        return (functional.embedding(ids, table),)

    tensors = {
        "table": ("-h", inputs.normal(100, row_width(inputs))),
        "ids": ("br", inputs.integers(0, 100, *batch_and_rows(inputs))),
        "out": ("brh", inputs.blank(*batch_and_rows(inputs), row_width(inputs))),
    }
    yield Case.of(wrapper_kernel("embed"), ["brh"], tensors, torch_kernel=theirs)


def _embed_example(inputs: Inputs, size: Size) -> Arguments:
    return {"table": inputs.normal(50, 48), "ids": inputs.integers(0, 50, size.batch, size.rows)}


def _embed_in_full(inputs: Inputs) -> Iterator[Arguments]:
    yield _embed_example(inputs, Size(2, 3, 0)) | {"out": inputs.blank(2, 3, 48)}


def _embed_calls(inputs: Inputs, _: DeviceFacts) -> Iterator[Call]:
    yield Call("ids on both sides of the table", {"table": inputs.normal(9, 2101), "ids": inputs.integers(-1, 10, 23)})
    yield Call("scaled", {"table": inputs.normal(9, 2101), "ids": inputs.integers(-1, 10, 23), "scale": 33.75})


def _embed_limits(inputs: Inputs) -> Iterator[Limit]:
    ids = inputs.repeated(MOST_ROWS + 1, dtype=torch.int32)
    yield Limit("the number of ids", MOST_ROWS, {"table": inputs.blank(5, 0), "ids": ids})


def _norm_tensors(inputs: Inputs) -> dict[str, tuple[str, Tensor]]:
    shape = (*batch_and_rows(inputs), row_width(inputs))
    return {
        "x": ("br-", inputs.normal(*shape)),
        "weight": ("-", inputs.normal(shape[-1])),
        "out": ("br-", inputs.blank(*shape)),
    }


def _torch_rmsnorm(x: Tensor, weight: Tensor, **_: Tensor) -> Results:
    return (functional.rms_norm(x, list(weight.shape), weight, 1e-6),)


def _rmsnorm_cases(inputs: Inputs) -> Iterator[Case]:
    yield Case.of(wrapper_kernel("rmsnorm"), ["br-"], _norm_tensors(inputs), torch_kernel=_torch_rmsnorm)


def _add_rmsnorm_cases(inputs: Inputs) -> Iterator[Case]:
    def ours(residual: Tensor, x: Tensor, weight: Tensor, out: Tensor) -> Results:
        return samebits.add_rmsnorm(residual, x, weight, out=out), residual

    def theirs(residual: Tensor, x: Tensor, weight: Tensor, **_: Tensor) -> Results:
        return *_torch_rmsnorm(residual.add_(x), weight), residual

    tensors = _norm_tensors(inputs) | {"residual": ("br-", inputs.normal(*batch_and_rows(inputs), row_width(inputs)))}
    yield Case.of(ours, ["br-"] * 2, tensors, written=("out", "residual"), torch_kernel=theirs)


def _gated_cases(name: str, activation: Callable[[Tensor], Tensor], inputs: Inputs) -> Iterator[Case]:
    def theirs(gate: Tensor, up: Tensor, **_: Tensor) -> Results:
        return (activation(gate) * up,)

    shape = (*batch_and_rows(inputs), row_width(inputs))
    tensors = {
        "gate": ("brh", inputs.normal(*shape)),
        "up": ("brh", inputs.normal(*shape)),
        "out": ("brh", inputs.blank(*shape)),
    }
    yield Case.of(wrapper_kernel(name), ["brh"], tensors, torch_kernel=theirs)


def _tanh_cases(inputs: Inputs) -> Iterator[Case]:
    shape = (*batch_and_rows(inputs), row_width(inputs))
    tensors = {"x": ("brh", inputs.normal(*shape)), "out": ("brh", inputs.blank(*shape))}
    yield Case.of(wrapper_kernel("tanh"), ["brh"], tensors, torch_kernel=lambda x, **_: (x.tanh(),))


def _columnwise(name: str, cases: Callable[[Inputs], Iterator[Case]], *operands: str, is_norm: bool) -> OpSpec:
    """An op whose `operands` and result all have one shape. The first of them decides it."""

    def arguments(inputs: Inputs, values: Callable[..., Tensor], *shape: int) -> Arguments:
        weight = {"weight": inputs.normal(shape[-1])} if is_norm else {}
        return {operand: values(*shape) for operand in operands} | weight

    def example(inputs: Inputs, size: Size) -> Arguments:
        return arguments(inputs, inputs.normal, size.batch, size.rows, 48)

    def in_full(inputs: Inputs) -> Iterator[Arguments]:
        yield example(inputs, Size(2, 3, 0)) | {"out": inputs.blank(2, 3, 48)}

    def calls(inputs: Inputs, _: DeviceFacts) -> Iterator[Call]:
        yield Call("4 x 1027", arguments(inputs, inputs.normal, 4, 1027))
        offset = {"weight_offset": 1.0} if is_norm else {}
        yield Call("23 x 2101", arguments(inputs, inputs.wild, 23, 2101) | offset, wild=True)

    def limits(inputs: Inputs) -> Iterator[Limit]:
        yield Limit(f"{operands[0]}'s row count", MOST_ROWS, arguments(inputs, inputs.blank, MOST_ROWS + 1, 0))

    bad_options = BAD_NORM_OPTIONS if is_norm else {}
    return OpSpec(name, calls, cases, example, in_full, limits, bad_options=bad_options, any_rank=operands[:1])


def _rope_cases(inputs: Inputs) -> Iterator[Case]:
    def theirs(x: Tensor, positions: Tensor, inv_freq: Tensor, **_: Tensor) -> Results:
        angles = positions[:, None, :, None] * inv_freq
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        first, second = x.chunk(2, -1)
        return (torch.cat([first * cos - second * sin, second * cos + first * sin], -1),)

    batch, rows = batch_and_rows(inputs)
    shape = (batch, 32, rows, 128) if inputs.on_gpu else (batch, 4, rows, 72)
    tensors = {
        "x": ("bhr-", inputs.normal(*shape)),
        "positions": ("br", inputs.positions(batch, rows, 8192)),
        "inv_freq": ("-", inputs.frequencies(shape[-1])),
        "out": ("bhr-", inputs.blank(*shape)),
    }
    yield Case.of(wrapper_kernel("rope"), ["bhr-"], tensors, torch_kernel=theirs)


def _rope_example(inputs: Inputs, size: Size) -> Arguments:
    turn = {"positions": inputs.integers(0, size.keys, size.batch), "inv_freq": inputs.fractions(8)}
    return {"x": inputs.normal(size.batch, 4, size.rows, 16)} | turn


def _rope_in_full(inputs: Inputs) -> Iterator[Arguments]:
    yield _rope_example(inputs, Size(2, 3, 9)) | {"out": inputs.blank(2, 4, 3, 16)}


def _rope_calls(inputs: Inputs, _: DeviceFacts) -> Iterator[Call]:
    for (wild, values), interleaved in itertools.product(inputs.tame_and_wild(), (False, True)):
        turn = {"positions": inputs.ints([5, 100_000 if wild else 99]), "inv_freq": inputs.fractions(33)}
        arguments = {"x": values(2, 10, 31, 71), "interleaved": interleaved} | turn
        yield Call("interleaved" if interleaved else "halves", arguments, wild=wild)


def _rope_limits(inputs: Inputs) -> Iterator[Limit]:
    x = inputs.blank(1, 0, MOST_ROWS + 1, 2)
    yield Limit("the row count", MOST_ROWS, {"x": x, "positions": inputs.ints([0]), "inv_freq": inputs.fractions(1)})


SPECS = [
    OpSpec(
        "embed", _embed_calls, _embed_cases, _embed_example, _embed_in_full, _embed_limits, any_rank=("ids",),
        bad_options={"scale": NOT_FINITE},
    ),
    _columnwise("rmsnorm", _rmsnorm_cases, "x", is_norm=True),
    _columnwise("add_rmsnorm", _add_rmsnorm_cases, "x", "residual", is_norm=True),
    *(
        _columnwise(name, partial(_gated_cases, name, activation), "gate", "up", is_norm=False)
        for name, activation in (
            ("gated_silu", functional.silu), ("gated_gelu", partial(functional.gelu, approximate="tanh")),
            ("gated_sigmoid", torch.sigmoid),
        )
    ),
    _columnwise("tanh", _tanh_cases, "x", is_norm=False),
    OpSpec(
        "rope", _rope_calls, _rope_cases, _rope_example, _rope_in_full, _rope_limits,
        bad_options={"attention_factor": NOT_FINITE},
    ),
]  # fmt: skip
