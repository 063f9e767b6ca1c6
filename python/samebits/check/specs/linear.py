"""linear."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from samebits import DeviceFacts
from samebits.check.case import Case, Results
from samebits.check.inputs import Inputs
from samebits.check.layouts import misaligned
from samebits.check.shared import batch_and_rows, wrapper_kernel
from samebits.check.spec import MOST, Arguments, Call, Limit, OpSpec, Size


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
        yield Case.of(wrapper_kernel("linear"), ["brh"], tensors, torch_kernel=theirs)


def _example(inputs: Inputs, size: Size) -> Arguments:
    return {"x": inputs.normal(size.batch, size.rows, 48), "weight": inputs.normal(24, 48), "bias": inputs.normal(24)}


def _in_full(inputs: Inputs) -> Iterator[Arguments]:
    yield _example(inputs, Size(2, 3, 0)) | {"next_weight": inputs.normal(7, 8), "out": inputs.blank(2, 3, 24)}


def _call(inputs: Inputs, rows: int, outputs: int, width: int, layout: str = "plain") -> Call:
    def overlapping(count: int, length: int) -> Tensor:
        """A matrix of tens of megabytes in little memory."""
        return inputs.normal(8 * count + length).as_strided((count, length), (8, 1))

    x = inputs.wild(rows, width) if layout == "wild" else inputs.normal(rows, width)
    if layout in ("misaligned", "large"):
        x = misaligned(x)
    if layout == "batched":  # TMA cannot follow two strides
        x = x.view(2, -1, width).transpose(0, 1)
    weight = overlapping(outputs, width) if layout == "large" else inputs.normal(outputs, width)
    arguments = {"x": x, "weight": weight, "bias": inputs.normal(outputs), "constant_weight": rows % 2 == 1}
    if rows == 2:  # large enough to be fetched ahead
        arguments["next_weight"] = overlapping(4000, 4096)
    return Call(f"{rows} x {outputs} x {width}, {layout}", arguments, wild=layout == "wild")


def _calls(inputs: Inputs, facts: DeviceFacts) -> Iterator[Call]:
    call = partial(_call, inputs)
    yield from (call(rows, 83, 2101) for rows in (*range(1, 10), 19))  # the CPU's register tiles
    yield call(67, 83, 2101, "wild")
    if not facts.sm or inputs.dtype == torch.float32:
        return
    yield from (call(3, 41, 2056, "misaligned"), call(13, 41, 1027), call(2, 41, 7240), call(13, 8501, 72))
    yield from (call(rows, 1793, 16384, "large") for rows in (1, 9))
    yield from (call(20, 8443, 72, "misaligned"), call(20, 8443, 200, "batched"), call(70, 16891, 72, "batched"))
    yield from (call(70, outputs, 72) for outputs in (1101, 3201, 4301, 8501))  # wgmma's tile widths
    yield from (call(20, 41, 2056), call(200, 2101, 72), call(20, 25401, 8))


def _limits(inputs: Inputs) -> Iterator[Limit]:
    yield Limit("x's row count", MOST, {"x": inputs.repeated(MOST + 1, 8), "weight": inputs.blank(0, 8)})
    yield Limit("weight's row count", MOST, {"x": inputs.blank(0, 8), "weight": inputs.repeated(MOST + 1, 8)})
    yield Limit("x's width", MOST, dict.fromkeys(("x", "weight"), inputs.blank(0, MOST + 1)))


SPECS = [OpSpec("linear", _calls, _linear_cases, _example, _in_full, _limits, any_rank=("x",))]
