"""Every schedule that the planner can pick has the same bits, at every row count and for any of the outputs."""

import random

import pytest
import torch

import samebits
from samebits import linear, linear_schedules, quantize
from support import NAN, assert_same_bits, capture

each_format = pytest.mark.parametrize("form", [None, "int4", "float8"])


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
def dtype(request):
    return request.param


def operands(dtype, form, rows, outputs, inputs):
    """x has terms of very different sizes, which show any change of order. The last is the result, row by row."""
    x = (torch.randn(rows, inputs) * torch.randn(rows, inputs).mul(2).exp().clamp(max=30)).to(dtype)
    dense, bias = torch.randn(outputs, inputs).to(dtype), torch.randn(outputs).to(dtype)
    weight = quantize(dense, form) if form else dense
    dense = weight.dequantize() if form else dense
    return x, weight, bias, torch.stack([linear(row, dense, bias) for row in x])


def schedules(x, weight, form):
    return linear_schedules(len(x), *weight.shape, dtype=x.dtype, quantize=form, device=x.device)


def assert_schedules_give(want, x, weight, bias, names):
    """Into a part of a larger tensor, of which the rest must stay as it is."""
    rows, outputs = want.shape
    padded = torch.full((rows + 1, outputs + 8), NAN, dtype=x.dtype)
    expected = padded.clone()
    expected[:rows, :outputs] = want
    for place, name in enumerate(names):
        out = padded.fill_(NAN)[:rows, :outputs]
        linear(x, weight, bias, schedule=name, constant_weight=place % 2 == 0, out=out)
        assert_same_bits(padded, expected, f"for {rows} rows with {name}")


@each_format
def test_every_row_count_under_every_kernel(cuda, dtype, form):
    """The planner's own choice, and drawn schedules of each kernel."""
    x, weight, bias, want = operands(dtype, form, 1500, 264, 1096)
    generator = random.Random(0)
    for rows in (*range(1, 301), *generator.sample(range(301, 1501), 10)):
        by_kernel = {}
        for name in schedules(x[:rows], weight, form):
            by_kernel.setdefault(name.split()[0], []).append(name)
        drawn = [name for names in by_kernel.values() for name in generator.sample(names, min(len(names), 3))]
        assert_schedules_give(want[:rows], x[:rows], weight, bias, [None, *drawn])


@each_format
@pytest.mark.parametrize(
    "shape",
    [
        (5, 8, 8),
        (37, 203, 264),
        (70, 200, 320),
        (131, 328, 584),
        (177, 136, 4040),
        (45, 20_008, 648),
        (700, 1032, 1160),
    ],
    ids=str,
)
def test_every_schedule(cuda, dtype, form, shape):
    """From one slice to eight with a short last one; rings that wrap; and blocks that take several tiles."""
    x, weight, bias, want = operands(dtype, form, *shape)
    assert_schedules_give(want, x, weight, bias, schedules(x, weight, form))


@pytest.mark.parametrize("rows", [3, 50, 333])
def test_any_subset_of_the_outputs(cuda, dtype, rows):
    """Fewer outputs change the tiles, the split and the kernel."""
    x, weight, bias, want = operands(dtype, None, rows, 9000, 2056)
    plans = set()
    for count in (1, 17, 300, 1111, 4000, 8999):
        chosen = torch.randperm(len(weight))[:count]
        assert_same_bits(linear(x, weight[chosen], bias[chosen]), want[:, chosen], f"for {count} outputs")
        plans.add(samebits.plan_linear(rows, count, 2056, device=x.device).blocks)
    assert len(plans) > 2


@each_format
def test_every_schedule_waits_for_its_input(cuda, form):
    """In a graph each kernel starts while the one that writes its x, and the one that reads its out, still run."""
    x, weight, _, _ = operands(torch.bfloat16, None, 40, 1024, 1024)
    weight = quantize(weight / 32, form) if form else weight / 32
    names = schedules(x, weight, form)
    want, buffers = x, [x.clone(), torch.empty_like(x)]
    for _ in names:
        want = linear(want, weight)

    def chain():
        buffers[0].copy_(x)
        for place, name in enumerate(names):
            linear(
                buffers[place % 2], weight, schedule=name, constant_weight=place % 3 == 0, out=buffers[1 - place % 2]
            )

    capture(chain).replay()
    assert want.isfinite().all()
    assert_same_bits(buffers[len(names) % 2], want)
