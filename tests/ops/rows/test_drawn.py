"""embed, rmsnorm, add_rmsnorm, gated_silu and rope, on drawn calls."""

import torch

from drawing import drawn
from host_calls import run_on, unwritten
from samebits import reference
from support import assert_accurate, assert_same_bits


def draw_rows(draw):
    """`[batch, rows, width]`."""
    dtype, batch, width = draw.dtype(), draw.integer("batch", 1, 4), draw.size("width", 1, 9000)
    shape = (batch, draw.size("rows", 1, min(100, 100_000 // (batch * width))), width)
    return (torch.randn(shape) * draw.choice("magnitude", 1, 0.01, 20)).to(dtype)


def run_with_part(draw, device, op, like, by_row, **shared):
    """The op's results, after checking that some rows alone, in another layout, have the same bits."""

    def call(index):
        inputs = {name: tensor[index] for name, tensor in by_row.items()}
        return {"out": unwritten(like[index].shape, like.dtype)} | inputs | shared

    result = run_on(device, op, call(...))
    index = (draw.part("batch", len(like)), draw.part("rows", like.shape[1]))
    assert_same_bits(run_on(device, op, draw.layout(call(index))), [part[index] for part in result], "for some rows")
    return result


@drawn(percent=2)
def test_embed(draw, device):
    like = draw_rows(draw)
    table = torch.randn(draw.integer("vocabulary", 1, 20), like.shape[2]).to(like.dtype)
    ids = torch.randint(-2, len(table) + 2, like.shape[:2])
    result = run_with_part(draw, device, "embed", like, {"ids": ids}, table=table)
    assert_same_bits(result, [reference.embed(table, ids)])


@drawn(percent=4)
def test_norms(draw, device):
    x = draw_rows(draw)
    options = {"weight": torch.randn(x.shape[2]).to(x.dtype), "eps": draw.choice("eps", 1e-6, 1e-2)}
    options["weight_offset"] = draw.choice("weight offset", 0.0, 1.0)
    residual = torch.randn(x.shape).to(x.dtype)
    [out] = run_with_part(draw, device, "rmsnorm", x, {"x": residual + x}, **options)
    exact = reference.rmsnorm((residual + x).double(), **options)
    assert_accurate(out, exact, exact.to(x.dtype))
    fused = run_with_part(draw, device, "add_rmsnorm", x, {"residual": residual, "x": x}, **options)
    assert_same_bits(fused, [out, residual + x])


@drawn(percent=2)
def test_gated_silu(draw, device):
    gate = draw_rows(draw).clamp(min=-60)  # keeps the result well inside float32's normal range
    up = torch.randn(gate.shape).to(gate.dtype)
    [out] = run_with_part(draw, device, "gated_silu", gate, {"gate": gate, "up": up})
    exact = reference.gated_silu(gate.double(), up)
    assert_accurate(out, exact, exact.to(gate.dtype))


@drawn(percent=3)
def test_rope(draw, device):
    def call(x, positions):
        return {"out": unwritten(x.shape, x.dtype), "x": x, "positions": positions} | options

    batch, heads, rows = draw.integer("batch", 1, 3), draw.size("heads", 1, 40), draw.size("rows", 1, 9)
    x = torch.randn(batch, heads, rows, draw.size("head size", 1, 300)).to(draw.dtype())
    options = {"inv_freq": torch.rand(draw.size("pairs", 0, x.shape[3] // 2)) ** 4}
    options |= draw.options(interleaved=lambda: True, attention_factor=lambda: 1.25)
    starts = torch.randint(-3, draw.choice("farthest position", 10, 5000, 4_000_000), (batch,))
    [out] = run_on(device, "rope", call(x, starts))
    exact = reference.rope(x.double(), starts, **options)
    assert_accurate(out, exact, exact.to(x.dtype))

    index = (draw.part("batch", batch), draw.part("heads", heads), draw.part("rows", rows))
    positions = (starts[:, None] + torch.arange(rows))[index[0], index[2]]
    assert_same_bits(run_on(device, "rope", draw.layout(call(x[index], positions))), [out[index]], "for some rows")
