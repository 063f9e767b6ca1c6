"""embed, rmsnorm, add_rmsnorm, the gated activations and rope."""

import pytest
import torch
from torch.nn import functional

import samebits
from samebits import reference
from support import INF, NAN, assert_accurate, assert_same_bits, ints, misaligned

WIDTHS = [1, 7, 64, 576, 4096, 8195]
ACTIVATIONS = {
    "gated_sigmoid": torch.sigmoid,
    "gated_silu": functional.silu,
    "gated_gelu": lambda x: functional.gelu(x, approximate="tanh"),
}


def frequencies(rotary_dim, base=10000.0):
    return base ** (-torch.arange(0, rotary_dim, 2) / rotary_dim)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_embed(device, dtype, width, index_dtype):
    table, ids = torch.randn(10, width).to(dtype), ints([[9, 10], [-1, 0], [3, 3]], index_dtype).T
    want = torch.stack([table[9], 0 * table[0].abs(), table[3], 0 * table[0].abs(), table[0], table[3]]).view(2, 3, -1)
    assert_same_bits(reference.embed(table, ids), want)
    assert_same_bits(samebits.embed(table, ids), want)
    assert_same_bits(samebits.embed(misaligned(table), ids, out=misaligned(want + NAN)), want)


def test_embed_scales_in_float32_and_rounds_once(device, dtype):
    table, ids = torch.randn(10, 77).to(dtype), ints([3, -1, 9])
    want = (samebits.embed(table, ids).float() * 33.94).to(dtype)
    assert_same_bits(samebits.embed(table, ids, scale=33.94), want)
    torch.testing.assert_close(reference.embed(table, ids, scale=33.94), want)


def test_embed_does_not_wrap_large_ids(device):
    assert (samebits.embed(torch.ones(4, 8), ints(2**32 + 1, torch.int64)) == 0).all()


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_rmsnorm_matches_float64(device, dtype, width, offset):
    x, weight = torch.randn(2, 3, width).to(dtype), torch.randn(width).to(dtype)
    got = samebits.rmsnorm(x, weight, 1e-2, weight_offset=offset)
    exact = torch.rms_norm(x.double(), [width], weight.double() + offset, 1e-2)
    assert_accurate(got, exact, exact.to(dtype))
    torch.testing.assert_close(reference.rmsnorm(x.double(), weight, 1e-2, weight_offset=offset), exact)
    view = misaligned(x)
    assert_same_bits(samebits.rmsnorm(view, misaligned(weight), 1e-2, weight_offset=offset, out=view), got)


def test_rmsnorm_float16_range(device):
    x = torch.full((2, 4096), 300, dtype=torch.float16)
    assert (samebits.rmsnorm(x, torch.ones_like(x[0])) == 1).all()


def test_rmsnorm_does_not_depend_on_the_row_count(device, dtype):
    x, weight = torch.randn(4096, 4096).to(dtype), torch.randn(4096).to(dtype)
    whole = samebits.rmsnorm(x, weight)
    for rows in (1, 4, 255):
        assert_same_bits(torch.cat([samebits.rmsnorm(piece, weight) for piece in x.split(rows)]), whole)


@pytest.mark.parametrize("width", WIDTHS)
def test_add_rmsnorm_has_the_bits_of_its_steps(device, dtype, width):
    x, residual, weight = (torch.randn(shape).to(dtype) for shape in ((5, width), (5, width), (width,)))
    total, exact = residual + x, reference.add_rmsnorm(residual.clone(), x, weight)
    assert_same_bits(samebits.add_rmsnorm(residual, x, weight, out=x), samebits.rmsnorm(total, weight))
    assert_same_bits(residual, total)
    torch.testing.assert_close(x, exact)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_gated_activations(device, dtype, width, name):
    op, (gate, up) = getattr(samebits, name), (4 * torch.randn(3, 2 * width)).to(dtype).chunk(2, -1)
    got, exact = op(gate, up), getattr(reference, name)(gate.double(), up)
    torch.testing.assert_close(exact, ACTIVATIONS[name](gate.double()) * up)
    assert_accurate(got, exact, exact.to(dtype))
    assert_same_bits(op(gate[1, -1:], up[1, -1:]), got[1, -1:])
    assert_same_bits(op(gate, up, out=gate), got)


def test_one_gate_serves_its_row(device, dtype):
    gate, up = torch.randn(5, 3).to(dtype)[:, 1:2], torch.randn(5, 2101).to(dtype)
    assert_same_bits(samebits.gated_sigmoid(gate, up), samebits.gated_sigmoid(gate.repeat(1, 2101), up))


def test_tanh(device, dtype):
    x = torch.cat([torch.randn(2000) * torch.logspace(-4, 1, 2000), torch.tensor([0, INF, -INF, NAN])]).to(dtype)
    want = x.double().tanh().to(dtype)
    torch.testing.assert_close(samebits.tanh(x), want, rtol=3 * torch.finfo(dtype).eps, atol=0, equal_nan=True)


@pytest.mark.parametrize("op", [samebits.gated_silu, samebits.gated_gelu])
def test_gated_extremes(device, dtype, op):
    gate = torch.tensor([-60000, -200, 0, 200, INF, NAN], dtype=dtype)
    want = torch.tensor([0, 0, 0, 200, INF, NAN], dtype=dtype)
    torch.testing.assert_close(op(gate, torch.ones_like(gate)), want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("head_dim", "rotary_dim"), [(2, 2), (64, 64), (128, 128), (81, 34), (8, 0)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_matches_float64(device, dtype, head_dim, rotary_dim, interleaved):
    x, inv_freq = torch.randn(3, 5, 19, head_dim).to(dtype).transpose(1, 2), frequencies(rotary_dim)
    starts, options = ints([0, 1_000_000, -3]), {"interleaved": interleaved, "attention_factor": 1.25}
    got, exact = samebits.rope(x, starts, inv_freq, **options), reference.rope(x.double(), starts, inv_freq, **options)
    assert got.is_contiguous()
    assert_accurate(got, exact, exact.to(dtype))
    assert_same_bits(samebits.rope(misaligned(x), starts[:, None] + torch.arange(5), inv_freq, **options), got)
    assert_same_bits(samebits.rope(x[1:2, 7:8, 4:], starts[1:2] + 4, inv_freq, **options), got[1:2, 7:8, 4:])


@pytest.mark.parametrize("op", [samebits.rope, reference.rope])
def test_rope_angles_are_not_rounded_to_16_bits(device, op):
    x = torch.zeros(1, 1, 3, 128, dtype=torch.bfloat16)
    x[..., 0] = 1
    out = op(x, ints([[256, 257, 131071]]), frequencies(128))[0, 0, :, ::64]
    want = torch.tensor([[-0.0398, -0.9992], [0.8193, -0.5734], [-0.8180, -0.5752]])
    torch.testing.assert_close(out.float(), want, atol=2e-3, rtol=0)


@pytest.mark.parametrize("op", [samebits.rope, reference.rope])
def test_partial_rotary(device, op):
    x = torch.zeros(1, 1, 1, 80)
    x[..., 1], x[..., 32:] = 1, torch.randn(48)
    want = x.clone()
    want[..., 1], want[..., 17] = 0.9509, -0.3094
    out = op(x, ints([100]), frequencies(32))
    torch.testing.assert_close(out, want, atol=1e-4, rtol=0)
    assert_same_bits(out[..., 32:], x[..., 32:])


@pytest.mark.parametrize("op", [samebits.rope, reference.rope])
def test_interleaved_pairs_are_neighbours(device, op):
    out = op(torch.tensor([1.0, 0, 0, 2]).view(1, 1, 1, 4), ints([1]), torch.full((2,), torch.pi / 2), interleaved=True)
    torch.testing.assert_close(out.flatten(), torch.tensor([0.0, 1, -2, 0]))


def test_rope_in_place_on_a_fused_projection(device, dtype):
    fused = torch.randn(2, 4, 12, 64).to(dtype)
    q, k, v = fused.transpose(1, 2).split([8, 2, 2], 1)
    positions, inv_freq = ints([3, 70]), frequencies(64)
    want = (samebits.rope(q, positions, inv_freq), samebits.rope(k, positions, inv_freq), v.clone())
    for part in (q, k):
        assert samebits.rope(part, positions, inv_freq, out=part) is part
    assert_same_bits((q, k, v), want)
