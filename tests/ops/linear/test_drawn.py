"""linear, on drawn calls."""

import torch

from drawing import drawn
from host_calls import run_on, unwritten
from samebits import reference
from support import assert_accurate, assert_same_bits


def call(x, weight, bias):
    return {"out": unwritten((*x.shape[:-1], len(weight)), x.dtype), "x": x, "weight": weight, "bias": bias}


def draw_sizes(draw):
    """A GPU takes the many-row kernels only for enough rows times outputs, and their wide tiles for more."""
    if draw.choice("wide", False, False, True):
        rows = draw.size("rows", 17, 400)
        outputs = draw.integer("outputs", 300_000 // max(rows, 64), min(2_000_000 // rows, 20_000))
    else:
        rows, outputs = draw.size("rows", 1, 300), draw.size("outputs", 8, 300)
    inputs = draw.size("inputs", 1, min(5000, 1_500_000 // (rows + outputs), 200_000_000 // (rows * outputs)))
    return rows, outputs, -(-inputs // 8) * 8 if draw.flag("whole pieces") else inputs


@drawn(percent=14)
def test_linear(draw, device):
    dtype, (rows, outputs, inputs) = draw.dtype(), draw_sizes(draw)
    x = torch.randn(rows, inputs) * torch.randn(inputs).mul(2).exp().clamp(max=30)  # shows any change of order
    x, weight = x.to(dtype), torch.randn(outputs, inputs).to(dtype)
    bias = torch.randn(outputs).to(dtype) if draw.flag("bias") else None
    [result] = run_on(device, "linear", call(x, weight, bias))

    few = torch.randperm(rows)[: draw.integer("rows alone", 1, 16)]
    exact = reference.linear(x[few].double(), weight, bias)
    assert_accurate(result[few], exact, exact.to(dtype))
    assert_same_bits(run_on(device, "linear", call(x[few], weight, bias)), [result[few]], "for a few rows")

    batch = draw.choice("batch", *(size for size in (1, 2, 3, 5) if rows % size == 0))
    relaid = draw.layout(call(x.view(batch, -1, inputs), weight, bias)) | {"constant_weight": draw.flag("constant")}
    assert_same_bits(run_on(device, "linear", relaid), [result.view(batch, -1, outputs)], "in another layout")

    shard, repeats = draw.part("outputs", min(outputs, 300)), draw.size("repeats", 1, 40)
    repeated = call(x[-1].expand(repeats, -1), weight[shard].clone(), None if bias is None else bias[shard])
    assert_same_bits(run_on(device, "linear", repeated), [result[-1, shard].expand(repeats, -1)], "for a shard")
