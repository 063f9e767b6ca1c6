"""Routing, and a mixture of experts."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

import samebits
from samebits import DeviceFacts
from samebits.check.case import Case, Results, Setting, Tensors
from samebits.check.inputs import Inputs
from samebits.check.shared import batch_and_rows, wrapper_kernel
from samebits.check.spec import MOST, NOT_FINITE, Arguments, Call, Limit, OpSpec, Size
from samebits.ops.quantized_weight import ExpertFormat

_SCHEDULES = ("lone", "tiles", "wgmma")
_SCHEMES: dict[ExpertFormat | None, list[dict[str, Any]]] = {
    None: [{}],
    "int4": [{}, {"group_size": 32}, {"group_size": 128, "zero_points": False}],
    "float8": [{}, {"scale_per": "output"}],
    "mxfp4": [{}],
}


def _routes(inputs: Inputs, *shape: int) -> samebits.Routes:
    return samebits.Routes(inputs.blank(*shape, dtype=torch.int32), inputs.blank(*shape, dtype=torch.float32))


def _route_cases(inputs: Inputs) -> Iterator[Case]:
    def ours(logits: Tensor, **options: Any) -> Results:
        return tuple(samebits.route(logits, 8, **options))

    def theirs(logits: Tensor) -> Results:
        weights, ids = (each[..., :8] for each in logits.float().softmax(-1).sort(dim=-1, descending=True, stable=True))
        return ids.int(), weights / weights.sum(-1, keepdim=True)

    logits = {"logits": ("br-", inputs.normal(*batch_and_rows(inputs), 160))}
    yield Case.of(ours, ["br-"] * 2, logits, torch_kernel=theirs)
    grouped = partial(ours, scoring="sigmoid", groups=8, top_groups=3)
    yield Case.of(grouped, ["br-"] * 2, logits | {"bias": ("-", inputs.fractions(160))})


def _route_example(inputs: Inputs, size: Size) -> Arguments:
    return {"logits": inputs.normal(size.batch, size.rows, 24), "top_k": 4}


def _route_in_full(inputs: Inputs) -> Iterator[Arguments]:
    yield _route_example(inputs, Size(2, 3, 0)) | {"bias": inputs.fractions(24), "out": _routes(inputs, 2, 3, 4)}


def _route_calls(inputs: Inputs, _: DeviceFacts) -> Iterator[Call]:
    yield Call("8 of 128", {"logits": inputs.normal(23, 128), "top_k": 8})
    yield Call("6 of 200", {"logits": inputs.normal(3, 200), "top_k": 6})
    yield Call("32 of 1021", {"logits": inputs.wild(7, 1021), "top_k": 32, "normalize": False}, wild=True)
    options = {"scoring": "sigmoid", "bias": inputs.fractions(96), "groups": 8, "top_groups": 3, "scale": 2.5}
    yield Call("groups", {"logits": inputs.normal(23, 96), "top_k": 6, **options})


def _route_limits(inputs: Inputs) -> Iterator[Limit]:
    yield Limit("the number of experts", 1024, {"logits": inputs.blank(1, 1025), "top_k": 1})
    yield Limit("top_k", 32, {"logits": inputs.blank(1, 64), "top_k": 33})


def _layer(inputs: Inputs, count: int, hidden: int, inner: int) -> Arguments:
    gate, up = inputs.normal(count, 2 * inner, hidden, std=hidden**-0.5).chunk(2, 1)
    return {
        "gate": gate.contiguous(),
        "up": up.contiguous(),
        "down": inputs.normal(count, hidden, inner, std=inner**-0.5),
    }


def _biases(inputs: Inputs, count: int, hidden: int, inner: int) -> Arguments:
    widths = {"gate_bias": inner, "up_bias": inner, "down_bias": hidden}
    return {name: inputs.normal(count, width, std=0.3) for name, width in widths.items()}


def _rows(inputs: Inputs, rows: tuple[int, ...], top_k: int, count: int, hidden: int) -> Arguments:
    """Some ids are padding, and a row may name an expert twice."""
    ids, weights = inputs.integers(-1, count, *rows, top_k), inputs.fractions(*rows, top_k) / top_k
    return {"x": inputs.normal(*rows, hidden), "ids": ids, "weights": weights}


def _workspace_bytes(x: Tensor, ids: Tensor, count: int, inner: int) -> int:
    return samebits.experts_workspace_bytes(x.shape[:-1].numel(), ids.shape[-1], count, x.shape[-1], inner, x.dtype)


def _experts_cases(inputs: Inputs) -> Iterator[Case]:
    count, hidden, inner = (16, 1088, 576) if inputs.on_gpu else (5, 136, 72)

    def settings(tensors: Tensors) -> list[Setting]:
        size = _workspace_bytes(tensors["x"], tensors["ids"], count, inner)
        return [Setting(size, {"schedule": name}) for name in _SCHEDULES if inputs.on_gpu]

    rows = _rows(inputs, batch_and_rows(inputs), 3, count, hidden) | {
        "out": inputs.blank(*batch_and_rows(inputs), hidden)
    }
    tensors = {name: ("br-", tensor) for name, tensor in rows.items()}
    tensors |= {name: ("---", tensor) for name, tensor in _layer(inputs, count, hidden, inner).items()}
    yield Case.of(wrapper_kernel("experts"), ["br-"], tensors, settings=settings)


def _experts_example(inputs: Inputs, size: Size) -> Arguments:
    return _rows(inputs, (size.batch, size.rows), 3, 6, 48) | _layer(inputs, 6, 48, 40)


def _quantized(layer: Arguments, form: ExpertFormat | None, scheme: dict[str, Any]) -> Arguments:
    return layer if form is None else {name: samebits.quantize(each, form, **scheme) for name, each in layer.items()}


def _experts_in_full(inputs: Inputs) -> Iterator[Arguments]:
    for form in (None, "int4"):
        arguments = _rows(inputs, (2, 3), 3, 6, 72) | _quantized(_layer(inputs, 6, 72, 136), form, {})
        memory = inputs.blank(_workspace_bytes(arguments["x"], arguments["ids"], 6, 136), dtype=torch.uint8)
        yield arguments | _biases(inputs, 6, 72, 136) | {"out": inputs.blank(2, 3, 72), "workspace": memory}


def _experts_calls(inputs: Inputs, facts: DeviceFacts) -> Iterator[Call]:
    """With 5 experts and 3 for each row, the row counts reach each tile height."""
    activations = cycle(("silu", "clamped", "gelu", "silu"))
    for form in _SCHEMES if inputs.dtype != torch.float32 else [None]:
        schemes = cycle(_SCHEMES[form])
        sizes = [(2, 1096, 136, "lone"), (70, 75, 37, "tiles")]
        if facts.sm and inputs.dtype != torch.float32:
            sizes += [(2, 75, 37, "lone"), (23, 1096, 136, "wgmma"), (70, 136, 584, "wgmma"), (600, 200, 584, "wgmma")]
        for place, (rows, hidden, inner, schedule) in enumerate(sizes):
            arguments = _rows(inputs, (rows,), 3, 5, hidden) | _quantized(
                _layer(inputs, 5, hidden, inner), form, next(schemes)
            )
            arguments |= _biases(inputs, 5, hidden, inner) if place % 3 != 2 else {}
            options = {"activation": next(activations), "limit": 1.5, "schedule": schedule}
            yield Call(f"{rows} x {hidden} x {inner}, {form or 'plain'}", arguments | options)
    arguments = _rows(inputs, (9,), 3, 5, 72) | _layer(inputs, 5, 72, 40)
    yield Call("9 x 72 x 40", arguments | {"x": inputs.wild(9, 72)}, wild=True)


def _experts_limits(inputs: Inputs) -> Iterator[Limit]:
    def call(rows: int = 1, top_k: int = 1, count: int = 1, hidden: int = 0, inner: int = 1) -> Arguments:
        return {
            "x": inputs.blank(rows, hidden), "ids": inputs.repeated(rows, top_k, dtype=torch.int32),
            "weights": inputs.repeated(rows, top_k, dtype=torch.float32), "gate": inputs.blank(count, inner, hidden),
            "up": inputs.blank(count, inner, hidden), "down": inputs.blank(count, hidden, inner),
        }  # fmt: skip

    yield Limit("x's row count", MOST, call(rows=MOST + 1))
    yield Limit("top_k", 32, call(top_k=33))
    yield Limit("the number of experts", 1024, call(count=1025))
    yield Limit("x's width", 1 << 20, call(rows=0, count=0, hidden=(1 << 20) + 1))
    yield Limit("gate's row count", 1 << 20, call(inner=(1 << 20) + 1))


SPECS = [
    OpSpec(
        "route", _route_calls, _route_cases, _route_example, _route_in_full, _route_limits, any_rank=("logits",),
        bad_options={"scoring": ["tanh"], "groups": [0, 5, 24], "top_groups": [0, 2], "scale": NOT_FINITE},
        steering=("logits",),
    ),
    OpSpec(
        "experts", _experts_calls, _experts_cases, _experts_example, _experts_in_full, _experts_limits, any_rank=("x",),
        bad_options={"activation": ["relu"], "alpha": NOT_FINITE, "limit": [-1.0, *NOT_FINITE], "schedule": ["fast"]},
    ),
]  # fmt: skip
