"""linear, and quantized_linear, which takes no float32."""

from collections.abc import Iterator
from functools import cache, partial
from itertools import cycle, groupby, product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import samebits
from samebits import DeviceFacts, LinearPlan, QuantizedWeight
from samebits.check.case import Case, Results, Setting, Tensors
from samebits.check.inputs import FLOAT8, Inputs
from samebits.check.layouts import misaligned
from samebits.check.shared import batch_and_rows, wrapper_kernel
from samebits.check.spec import MOST, Arguments, Call, Limit, OpSpec, Size
from samebits.ops.packing import BLOCK, count_of, dequantize
from samebits.ops.quantized_weight import WEIGHT_FORMATS, WeightFormat

_SCHEMES = {
    "int4": [f"{size}{zeros}" for zeros in (" with zero points", "") for size in (32, 64, 128)],
    "float8": ["block", "output", "tensor"],
}
"""What shares a scale."""
_CPU_ROWS = (*range(1, 10), 19)  # the CPU's register tiles
_SAMPLED_SCHEDULES = 6  # of up to several hundred
_BAD_OPTIONS = {"schedule": ["fast", ""]}


def _weight(inputs: Inputs, form: WeightFormat, scheme: str, outputs: int, width: int) -> QuantizedWeight:
    """From codes, so that no digest depends on how `quantize` rounds. Its values have a deviation below 1."""
    if form == "float8":
        shape = {"block": (count_of(outputs, BLOCK), count_of(width, BLOCK)), "output": (outputs,), "tensor": ()}
        codes = inputs.normal(outputs, width, std=64, dtype=FLOAT8)
        return QuantizedWeight.from_float8(codes, (inputs.fractions(*shape[scheme]) + 0.5) / 256, inputs.dtype)
    size, _, zeros = scheme.partition(" ")
    groups = outputs, count_of(width, int(size))
    codes, scales = inputs.integers(0, 16, outputs, width, dtype=torch.uint8), inputs.normal(*groups, std=1 / 16)
    zero_points = inputs.integers(0, 16, *groups) if zeros else None
    return QuantizedWeight.from_int4(codes, scales, zero_points, group_size=int(size))


def _packed(weight: QuantizedWeight) -> Arguments:
    return {"codes": weight.codes, "scales": weight.scales, "outputs": weight.shape[0]}


def _settings(form: WeightFormat | None, tensors: Tensors) -> list[Setting]:
    """An even sample of each kernel's schedules."""
    x, outputs = tensors["x"], tensors["out"].shape[-1]
    names = samebits.linear_schedules(
        x.shape[:-1].numel(), outputs, x.shape[-1], dtype=x.dtype, quantize=form, device=x.device
    )
    kernels = [list(own) for _, own in groupby(names, lambda name: name.partition(" ")[0])]
    return [Setting(0, {"schedule": name}) for own in kernels for name in own[:: len(own) // _SAMPLED_SCHEDULES + 1]]


def _linear_cases(inputs: Inputs) -> Iterator[Case]:
    def theirs(x: Tensor, weight: Tensor, bias: Tensor, **_: Tensor) -> Results:
        return (functional.linear(x, weight, bias),)

    for width, outputs in ((4096, 6144), (1027, 257)) if inputs.on_gpu else ((2100, 257),):
        tensors = {
            "x": ("br-", inputs.normal(*batch_and_rows(inputs), width)),
            "weight": ("h-", inputs.normal(outputs, width, std=width**-0.5)),
            "bias": ("h", inputs.normal(outputs)),
            "out": ("brh", inputs.blank(*batch_and_rows(inputs), outputs)),
        }
        yield Case.of(
            wrapper_kernel("linear"), ["brh"], tensors, settings=partial(_settings, None), torch_kernel=theirs
        )


def _quantized_cases(inputs: Inputs) -> Iterator[Case]:
    """Outputs are cut in whole tiles. The codes travel as bytes, since torch can do little with float8."""

    def packed(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        return codes.contiguous().view(FLOAT8 if scales.dtype == torch.float32 else torch.uint8), scales.contiguous()

    def ours(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor, **options: Any) -> Results:
        return (samebits.quantized_linear(x, *packed(codes, scales), bias, outputs=len(bias), **options),)

    def theirs(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor, **_: Tensor) -> Results:
        return (functional.linear(x, dequantize(*packed(codes, scales), len(bias), x.shape[-1], x.dtype), bias),)

    width, outputs = (4104, 3072) if inputs.on_gpu else (1100, 192)
    for form in WEIGHT_FORMATS if inputs.dtype != torch.float32 else ():
        weight = _weight(inputs, form, _SCHEMES[form][0], outputs, width)
        tensors = {
            "x": ("br-", inputs.normal(*batch_and_rows(inputs), width)),
            "codes": ("h--", weight.codes.view(torch.uint8)),
            "scales": ("h--", weight.scales),
            "bias": ("h", inputs.normal(outputs)),
            "out": ("brh", inputs.blank(*batch_and_rows(inputs), outputs)),
        }
        yield Case.of(ours, ["brh"], tensors, settings=partial(_settings, form), torch_kernel=theirs)


def _example(inputs: Inputs, size: Size) -> Arguments:
    return {"x": inputs.normal(size.batch, size.rows, 48), "weight": inputs.normal(24, 48), "bias": inputs.normal(24)}


def _quantized_example(inputs: Inputs, size: Size, form: WeightFormat = "int4") -> Arguments:
    weight = _weight(inputs, form, _SCHEMES[form][0], 72, 136)
    return {"x": inputs.normal(size.batch, size.rows, 136), "bias": inputs.normal(72)} | _packed(weight)


def _in_full(inputs: Inputs) -> Iterator[Arguments]:
    yield _example(inputs, Size(2, 3, 0)) | {"next_weight": inputs.normal(7, 8), "out": inputs.blank(2, 3, 24)}


def _quantized_in_full(inputs: Inputs) -> Iterator[Arguments]:
    for form in WEIGHT_FORMATS:
        yield _quantized_example(inputs, Size(2, 3, 0), form) | {"out": inputs.blank(2, 3, 72)}


def _plans(rows: int, outputs: int, width: int, **problem: Any) -> list[LinearPlan]:
    names = samebits.linear_schedules(rows, outputs, width, **problem)
    return [samebits.plan_linear(rows, outputs, width, schedule=name, **problem) for name in names]


@cache
def _tile_heights(form: WeightFormat | None) -> list[int]:
    """Of the wgmma kernel's instances. They are an H100's on every device, so that calls have the same names."""
    hopper = DeviceFacts()
    plans = (plan for rows in range(8, 257, 8) for plan in _plans(rows, 8, 8, quantize=form, device=hopper))
    return sorted({plan.tile_rows for plan in plans if plan.kernel == "wgmma"})


def _call(
    inputs: Inputs, facts: DeviceFacts, rows: int, outputs: int, width: int, layout: str = "plain", *,
    form: WeightFormat | None = None, scheme: str = "", kernel: str = "", height: int = 0, breadth: int = 0,
    place: int = 0,
) -> Call:  # fmt: skip
    """If the device offers `kernel` with tiles of `height` x `breadth`, the one at `place` of those is forced."""

    def overlapping(count: int, length: int) -> Tensor:
        """A matrix of tens of megabytes in little memory."""
        return inputs.normal(8 * count + length).as_strided((count, length), (8, 1))

    x = inputs.wild(rows, width) if layout == "wild" else inputs.normal(rows, width)
    if layout in ("misaligned", "large"):
        x = misaligned(x)
    if layout == "batched":  # TMA cannot follow two strides
        x = x.view(2, -1, width).transpose(0, 1)
    if form is None:
        arguments: Arguments = {"weight": (overlapping if layout == "large" else inputs.normal)(outputs, width)}
    else:
        arguments = _packed(_weight(inputs, form, scheme, outputs, width))
    arguments |= {"x": x, "bias": inputs.normal(outputs), "constant_weight": rows % 2 == 1}
    if outputs % 8 == 0:  # TMA may store it, which compute-sanitizer's initcheck does not count as a write
        arguments["out"] = inputs.blank(*x.shape[:-1], outputs)
    if rows == 2 and form is None:  # large enough to be fetched ahead
        arguments["next_weight"] = overlapping(4000, 4096)

    plans = _plans(rows, outputs, width, dtype=inputs.dtype, quantize=form, device=facts) if kernel else []
    plans = [plan for plan in plans if height in (0, plan.tile_rows) and breadth in (0, plan.tile_outputs)]
    if offered := [plan.schedule for plan in plans if plan.kernel == kernel]:
        arguments["schedule"] = offered[place % len(offered)]
    name = f"{rows} x {outputs} x {width}, {layout}" + (f", {form} by {scheme}" if form else "")
    tiles = (f", tiles of {height}" if height else "") + (f" x {breadth}" if breadth else "")
    return Call(name + tiles, arguments, wild=layout == "wild")


def _wgmma_calls(inputs: Inputs, facts: DeviceFacts, form: WeightFormat | None) -> Iterator[Call]:
    """One for each instance: of one or two row tiles, stored by TMA or not, and with clusters of several shapes."""
    schemes = cycle(_SCHEMES[form] if form else [""])
    for index, height in enumerate(_tile_heights(form)):
        rows, outputs = height * (2 if index % 3 == 2 else 1) - 3, 203 if index % 4 == 3 else 200
        place = 7 * index + 3 * (inputs.dtype == torch.float16)
        yield _call(
            inputs, facts, rows, outputs, 1096, form=form, scheme=next(schemes), kernel="wgmma", height=height,
            place=place,
        )  # fmt: skip


def _calls(inputs: Inputs, facts: DeviceFacts) -> Iterator[Call]:
    call = partial(_call, inputs, facts)
    yield from (call(rows, 83, 2101) for rows in _CPU_ROWS)
    yield call(67, 83, 2101, "wild")
    if not facts.sm or inputs.dtype == torch.float32:
        return
    few, many, resident = (partial(call, kernel=kernel) for kernel in ("few_rows", "many_rows", "resident"))
    yield from (few(3, 41, 2056, "misaligned"), few(13, 41, 1027), resident(2, 41, 7240), resident(13, 8501, 72))
    yield from (few(rows, 1793, 16384, "large") for rows in (1, 9))
    yield from (many(20, 8443, 72, "misaligned"), call(20, 8443, 200, "batched"), call(70, 16891, 72, "batched"))
    yield many(150, 141, 1096, height=128)
    yield from (call(70, outputs, 72) for outputs in (1101, 3201, 4301, 8501))  # as the planner chooses
    yield from (call(20, 41, 2056), call(200, 2101, 72), call(20, 25401, 8))
    yield from _wgmma_calls(inputs, facts, None)


def _quantized_calls(inputs: Inputs, facts: DeviceFacts) -> Iterator[Call]:
    for form in WEIGHT_FORMATS if inputs.dtype != torch.float32 else ():
        call, schemes = partial(_call, inputs, facts, form=form), cycle(_SCHEMES[form])
        yield from (call(rows, 83, 1101, scheme=next(schemes)) for rows in (*_CPU_ROWS, 67))
        yield call(5, 83, 1101, "wild", scheme=next(schemes))
        if facts.sm:
            yield call(3, 41, 2056, "misaligned", scheme=next(schemes), kernel="few_rows")
            for place, (height, breadth) in enumerate(product((8, 16, 32), (16, 32, 64))):
                few = partial(call, kernel="few_rows", height=height, breadth=breadth, place=place)
                yield few(height + 5 - 8 * (place % 2), 141, 2120, scheme=next(schemes))
            yield call(20, 141, 1096, "batched", scheme=next(schemes), kernel="many_rows")
            yield call(150, 141, 1096, scheme=next(schemes), kernel="many_rows", height=128)
            yield call(20, 25401, 72, scheme=next(schemes), kernel="wgmma")  # a block takes several tiles
            yield from _wgmma_calls(inputs, facts, form)
            if form == "int4":  # the last has several rounds, and a ring that wraps
                for rows, outputs, width in ((1, 141, 2112), (2, 4301, 320), (1, 41, 64), (3, 25401, 192)):
                    yield call(rows, outputs, width, scheme=next(schemes), kernel="resident_int4")


def _limits(inputs: Inputs) -> Iterator[Limit]:
    yield Limit("x's row count", MOST, {"x": inputs.repeated(MOST + 1, 8), "weight": inputs.blank(0, 8)})
    yield Limit("weight's row count", MOST, {"x": inputs.blank(0, 8), "weight": inputs.repeated(MOST + 1, 8)})
    yield Limit("x's width", MOST, dict.fromkeys(("x", "weight"), inputs.blank(0, MOST + 1)))


def _quantized_limits(inputs: Inputs) -> Iterator[Limit]:
    empty = _packed(samebits.quantize(inputs.blank(0, 8), "int4"))
    yield Limit("x's row count", MOST, empty | {"x": inputs.repeated(MOST + 1, 8)})
    yield Limit("weight's row count", MOST, empty | {"x": inputs.blank(0, 8), "outputs": MOST + 1})
    yield Limit("x's width", MOST, empty | {"x": inputs.blank(0, MOST + 1)})


def _heads(inputs: Inputs, rows: int, heads: int, outputs: int, width: int) -> Arguments:
    return {"x": inputs.normal(rows, heads, width), "weight": inputs.normal(heads, outputs, width, std=width**-0.5)}


def _heads_cases(inputs: Inputs) -> Iterator[Case]:
    def ours(x: Tensor, weight: Tensor) -> Results:
        return (samebits.head_linear(x.flatten(0, 1), weight).view(*x.shape[:3], -1),)

    def theirs(x: Tensor, weight: Tensor) -> Results:
        return (torch.einsum("brhk,hnk->brhn", x, weight),)

    heads, width = (16, 512) if inputs.on_gpu else (4, 72)
    x, weight = inputs.normal(*batch_and_rows(inputs), heads, width), inputs.normal(heads, 136, width, std=0.1)
    yield Case.of(ours, ["brh-"], {"x": ("brh-", x), "weight": ("h--", weight)}, torch_kernel=theirs)


def _heads_example(inputs: Inputs, size: Size) -> Arguments:
    return _heads(inputs, size.batch * size.rows, 4, 40, 24)


def _heads_in_full(inputs: Inputs) -> Iterator[Arguments]:
    yield _heads(inputs, 5, 4, 40, 24) | {"out": inputs.blank(5, 4, 40)}


def _heads_calls(inputs: Inputs, _: DeviceFacts) -> Iterator[Call]:
    yield Call("70 x 3 x 136 x 584", _heads(inputs, 70, 3, 136, 584))
    yield Call("3 x 2 x 37 x 75", _heads(inputs, 3, 2, 37, 75) | {"x": inputs.wild(3, 2, 75)}, wild=True)


def _heads_limits(inputs: Inputs) -> Iterator[Limit]:
    names = ("x's row count", "the number of heads", "weight's row count", "x's width")
    for name in names:
        rows, heads, outputs, width = (MOST + 1 if each == name else 0 for each in names)
        yield Limit(name, MOST, {"x": inputs.blank(rows, heads, width), "weight": inputs.blank(heads, outputs, width)})


SPECS = [
    OpSpec("head_linear", _heads_calls, _heads_cases, _heads_example, _heads_in_full, _heads_limits),
    OpSpec("linear", _calls, _linear_cases, _example, _in_full, _limits, _BAD_OPTIONS, any_rank=("x",)),
    OpSpec(
        "quantized_linear", _quantized_calls, _quantized_cases, _quantized_example, _quantized_in_full,
        _quantized_limits, _BAD_OPTIONS, any_rank=("x",), needs_alignment=True,
    ),
]  # fmt: skip
