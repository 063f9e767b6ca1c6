"""A gated delta layer. A row depends on those before it, so the cases cut the rows into calls of several sizes."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import samebits
from samebits import DeviceFacts
from samebits.check.case import Case, Results, Setting
from samebits.check.inputs import Inputs
from samebits.check.shared import many_sequences
from samebits.check.spec import MOST, Arguments, Call, Limit, OpSpec, Size

_ROWS = 70
_CUTS = [Setting(0, {"rows_at_once": count}) for count in (1, 5, 33)]


def _in_pieces(call: Callable[[slice, Tensor], object], like: Tensor, rows_at_once: int) -> None:
    for first in range(0, _ROWS, rows_at_once):
        call(slice(first, first + rows_at_once), torch.full((len(like),), first, device=like.device))


def _conv_cases(inputs: Inputs) -> Iterator[Case]:
    def ours(x: Tensor, weight: Tensor, history: Tensor, out: Tensor, rows_at_once: int = _ROWS) -> Results:
        _in_pieces(
            lambda own, at: samebits.causal_conv(x[:, own], weight, history, at, out=out[:, own]), x, rows_at_once
        )
        return out, history

    width = 4096 if inputs.on_gpu else 300
    tensors = {
        "x": ("b-h", inputs.normal(3, _ROWS, width)),
        "weight": ("h-", inputs.normal(width, 4)),
        "history": ("b-h", inputs.blank(3, 5, width)),
        "out": ("b-h", inputs.blank(3, _ROWS, width)),
    }
    yield Case.of(ours, ["b-h"] * 2, tensors, written=("out", "history"), settings=lambda _: _CUTS)


def _conv_example(inputs: Inputs, size: Size) -> Arguments:
    pool = {"history": inputs.normal(size.batch, 3, 48), "positions": inputs.integers(0, size.keys, size.batch)}
    return {"x": inputs.normal(size.batch, size.rows, 48), "weight": inputs.normal(48, 4)} | pool


def _ragged(inputs: Inputs) -> Arguments:
    return {"positions": inputs.ints([0, 9]), "slots": inputs.ints([2, 0]), "row_offsets": inputs.ints([0, 1, 3])}


def _conv_in_full(inputs: Inputs) -> Iterator[Arguments]:
    pool = {"history": inputs.normal(3, 5, 48), "out": inputs.blank(1, 3, 48)}
    yield _conv_example(inputs, Size(1, 3, 9)) | pool | _ragged(inputs)


def _mixed_rows(inputs: Inputs) -> Arguments:
    """Four sequences in 64 rows, of which the first and the last two are nobody's."""
    return {"positions": inputs.ints([0, 17, 2, 500]), "row_offsets": inputs.ints([1, 38, 39, 44, 62])}


def _conv_calls(inputs: Inputs, _: DeviceFacts) -> Iterator[Call]:
    for wild, values in inputs.tame_and_wild():
        pool = {"history": inputs.normal(4, 6, 1101), "positions": inputs.ints([0, 1, 7, 300])}
        yield Call("4 x 21", {"x": values(4, 21, 1101), "weight": inputs.normal(1101, 4)} | pool, wild=wild)
    arguments = {"x": inputs.normal(1, 64, 72), "weight": inputs.normal(72, 3), "history": inputs.normal(5, 2, 72)}
    arguments |= _mixed_rows(inputs) | {"slots": inputs.ints([3, -1, 0, 4])}
    yield Call("ragged", arguments, across_sequences=("row_offsets", "slots", "positions"))


def _conv_limits(inputs: Inputs) -> Iterator[Limit]:
    yield Limit("weight's width", 4, {"x": inputs.blank(1, 1, 8), "weight": inputs.blank(8, 5)})
    yield Limit("x's width", 1 << 20, {"x": inputs.blank(0, 1, (1 << 20) + 1), "weight": inputs.blank(8, 4)})
    yield Limit("the row count", MOST, {"x": inputs.blank(1, MOST + 1, 0), "weight": inputs.blank(0, 4)})
    yield many_sequences(inputs, {"x": inputs.blank(1, 1, 8), "weight": inputs.blank(8, 4)})


def _tokens(
    inputs: Inputs, batch: int, rows: int, heads: int, key_dim: int, value_dim: int, gates: torch.dtype | None = None
) -> Arguments:
    """With half as many heads of q and k."""
    keys = {name: inputs.normal(batch, heads // 2, rows, key_dim) for name in "qk"}
    g, beta = (inputs.fractions(batch, heads, rows).mul(scale).to(gates or inputs.dtype) for scale in (-0.2, 1))
    return keys | {"v": inputs.normal(batch, heads, rows, value_dim), "g": g, "beta": beta}


def _states(inputs: Inputs, *shape: int) -> Tensor:
    return inputs.normal(*shape, std=0.3, dtype=torch.float32)


def _delta_cases(inputs: Inputs) -> Iterator[Case]:
    def ours(states: Tensor, out: Tensor, rows_at_once: int = _ROWS, **tokens: Tensor) -> Results:
        def call(own: slice, at: Tensor) -> None:
            rows: dict[str, Any] = {name: each[:, :, own] for name, each in tokens.items()}
            samebits.gated_delta(**rows, states=states, positions=at, out=out[:, :, own])

        _in_pieces(call, out, rows_at_once)
        return out, states

    batch, heads, size = (9, 32, 128) if inputs.on_gpu else (3, 4, 40)
    tensors = _tokens(inputs, batch, _ROWS, heads, size, size)
    tensors |= {"states": _states(inputs, batch, heads, size, size), "out": inputs.blank(batch, heads, _ROWS, size)}
    labelled = {name: ("bh--"[: tensor.ndim], tensor) for name, tensor in tensors.items()}
    yield Case.of(ours, ["bh--"] * 2, labelled, written=("out", "states"), settings=lambda _: _CUTS)


def _delta_example(inputs: Inputs, size: Size) -> Arguments:
    pool = {"states": _states(inputs, size.batch, 4, 8, 16), "positions": inputs.integers(0, size.keys, size.batch)}
    return _tokens(inputs, size.batch, size.rows, 4, 16, 8) | pool


def _raw_gates(inputs: Inputs, heads: int) -> Arguments:
    return {"a_log": inputs.normal(heads) - 1, "dt_bias": inputs.normal(heads)}


def _delta_in_full(inputs: Inputs) -> Iterator[Arguments]:
    pools = {"states": _states(inputs, 3, 4, 8, 16), "recent": _states(inputs, 3, 4, 5, 26)}
    drafts = {"held": inputs.ints([0, 7]), "settled": inputs.ints([1, 10]), "out": inputs.blank(1, 4, 3, 8)}
    yield _tokens(inputs, 1, 3, 4, 16, 8) | pools | drafts | _ragged(inputs) | _raw_gates(inputs, 4)


def _delta_calls(inputs: Inputs, facts: DeviceFacts) -> Iterator[Call]:
    pool = {"states": _states(inputs, 4, 2, 128, 128), "positions": inputs.ints([0, 1, 7, 300])}
    yield Call("4 x 40", _tokens(inputs, 4, 40, 2, 128, 128, torch.float32) | pool)
    yield Call("no states", _tokens(inputs, 2, 3, 2, 21, 35) | {"v": inputs.wild(2, 2, 3, 35)}, wild=True)
    drafts = {"held": inputs.ints([0, 14, 1, 498]), "settled": inputs.ints([34, 18, 3, 517])}
    pools = {"states": _states(inputs, 5, 6, 70, 20), "recent": inputs.fractions(5, 6, 24, 92) / 4}
    arguments = _tokens(inputs, 1, 64, 6, 20, 70) | _raw_gates(inputs, 6) | _mixed_rows(inputs) | pools | drafts
    across = ("row_offsets", "slots", "positions", "held", "settled")
    yield Call("ragged, with drafts", arguments | {"slots": inputs.ints([3, 1, 0, 4])}, across_sequences=across)
    if facts.sm:  # so many blocks that each takes more columns
        pool = {"states": _states(inputs, 20, 32, 64, 128), "positions": inputs.integers(0, 3, 20)}
        yield Call("20 x 5", _tokens(inputs, 20, 5, 32, 128, 64) | pool)
        pools = {"states": _states(inputs, 4, 2, 128, 128), "recent": inputs.fractions(4, 2, 12, 258) / 4}
        drafts = {"held": inputs.ints([0, 14, 1, 498]), "settled": inputs.ints([3, 18, 3, 501])}
        steps = _tokens(inputs, 4, 5, 2, 128, 128) | {"positions": inputs.ints([0, 17, 2, 500])}
        yield Call("4 x 5, with drafts", steps | pools | drafts)


def _delta_limits(inputs: Inputs) -> Iterator[Limit]:
    yield Limit("the keys' head size", 128, _tokens(inputs, 1, 1, 2, 129, 8))
    yield Limit("the values' head size", 512, _tokens(inputs, 1, 1, 2, 8, 513))
    yield many_sequences(inputs, _tokens(inputs, 1, 1, 2, 8, 8))


SPECS = [
    OpSpec("causal_conv", _conv_calls, _conv_cases, _conv_example, _conv_in_full, _conv_limits),
    OpSpec("gated_delta", _delta_calls, _delta_cases, _delta_example, _delta_in_full, _delta_limits),
]
