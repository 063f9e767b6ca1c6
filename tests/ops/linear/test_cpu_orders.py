"""The CPU's `linear` under each instruction set: its order of sums in bfloat16, and its quantised weights."""

import pytest
import torch
from torch.nn.functional import pad

import samebits
from samebits import QuantizedWeight
from support import INF, INSTRUCTION_SETS, NAN, assert_same_bits

BFLOAT16, TINY = torch.bfloat16, 2.0**-126


@pytest.fixture(params=INSTRUCTION_SETS, autouse=True)
def isa(request, monkeypatch):
    monkeypatch.setenv("SAMEBITS_CPU_ISA", request.param)


def flushed(exact):
    """From float64 to float32 and back. What would be subnormal after rounding to 24 bits becomes zero."""
    return exact.where(~(exact.abs() < TINY * (1 - 2.0**-25)), exact * 0).float().double()


def in_documented_order(x, weight):
    """As docs/numerics.md has it. Such short products let float64 stand in for a fused multiply-add."""
    total = torch.zeros(len(x), len(weight))
    for left, right in zip(x.split(1024, 1), weight.split(1024, 1), strict=True):
        products = flushed(left.double())[:, None] * flushed(right.double())
        sums = torch.zeros(*total.shape, 16, dtype=torch.float64)
        for line in pad(products, (0, -left.shape[1] % 32)).split(32, 2):
            sums = flushed(flushed(sums + line[..., 1::2]) + line[..., 0::2])
        for gap in (8, 4, 2, 1):
            sums = flushed(sums[..., :gap] + sums[..., gap:])
        total += sums[..., 0].float()
    return total.to(BFLOAT16).where(total == total, torch.tensor(0x7FC0, dtype=torch.int16).view(BFLOAT16))


@pytest.mark.parametrize(
    ("x_scale", "weight_scale"),
    [(1, 1), (2.0**-62, 2.0**-63), (TINY, 2.0**20), (2.0**20, TINY), (2.0**63, 2.0**62)],
    ids=["ordinary", "subnormal sums", "subnormal x", "subnormal weights", "overflow"],
)
def test_bfloat16_has_its_order(x_scale, weight_scale):
    """Each row's products cancel, so that the result is made of rounding errors, and shows any other order."""
    for rows, outputs, half in [
        *((rows, 7, 49) for rows in range(1, 10)),
        (1, 301, 1100),
        (3, 70, 1100),
        (9, 330, 520),
        (67, 5, 16),
    ]:
        order = torch.randperm(2 * half + 1)
        x, weight = torch.randn(rows, half) * torch.randn(half).exp() * x_scale, torch.randn(outputs, half)
        x = pad(torch.cat([x, x], 1), (0, 1))[:, order].to(BFLOAT16)
        weight = (pad(torch.cat([weight, -weight], 1), (0, 1))[:, order] * weight_scale).to(BFLOAT16)
        assert_same_bits(samebits.linear(x, weight), in_documented_order(x, weight), (rows, outputs, half))


@pytest.mark.parametrize("dtype", [BFLOAT16, torch.float32], ids=str)
def test_rows_too_wide_to_prepare_at_once_keep_their_bits(dtype):
    x, weight = torch.randn(2, 32 * 1024 + 1).to(dtype), torch.randn(9, 32 * 1024 + 1).to(dtype)
    assert_same_bits(samebits.linear(x, weight), torch.cat([samebits.linear(row, weight) for row in x.split(1)]))


def test_bfloat16_at_the_ends_of_its_range():
    """One chain takes the least normal number, and then a product near the last place below it."""
    values = torch.tensor([0, -0.0, TINY / 2, TINY, -1, 3e38, INF, -INF, NAN])
    special = torch.cartesian_prod(values, values)
    steps = torch.tensor([0.25, 0.49, 0.5, 0.51, 1, 2]) * 2.0**-75
    x = torch.cat([special, torch.stack([steps, torch.ones(6)], 1)]).to(BFLOAT16)
    weight = torch.cat([special, torch.tensor([[-(2.0**-75), TINY]])]).to(BFLOAT16)
    got = samebits.linear(x, weight)
    assert_same_bits(got, in_documented_order(x, weight))
    assert got[-6:, -1].tolist() == [TINY, TINY, TINY, 0, 0, 0]


def test_the_threads_keep_their_subnormals():
    samebits.linear(torch.ones(8, 1024, dtype=BFLOAT16), torch.ones(1024, 1024, dtype=BFLOAT16))
    assert (torch.full((1 << 20,), TINY) / 4 * 4 == TINY).all()


def drawn_weight(form, outputs, inputs, dtype):
    """Every code. The first 64 outputs have scales from subnormal ones up, and the others have ordinary ones."""
    info = torch.finfo(dtype)
    sizes = torch.tensor([1, -0.01, 64, info.tiny, info.tiny / 16])[torch.randint(5, (outputs, 1))]
    sizes[64:] = sizes[64:].where(sizes[64:].abs() > info.tiny, 0.1)
    if isinstance(form, tuple):
        group_size, has_zero_points = form
        scales = ((torch.rand(outputs, -(-inputs // group_size)) + 0.5) * sizes).to(dtype)
        codes, zero_points = (
            torch.randint(16, shape, dtype=torch.uint8) for shape in ((outputs, inputs), scales.shape)
        )
        return QuantizedWeight.from_int4(codes, scales, zero_points if has_zero_points else None, group_size=group_size)
    codes = torch.randint(127, (outputs, inputs), dtype=torch.uint8) + 128 * torch.randint(2, (outputs, inputs)).byte()
    scales = sizes if form == "output" else sizes[::128].expand(-1, -(-inputs // 128))
    return QuantizedWeight.from_float8(codes.view(torch.float8_e4m3fn), scales * torch.rand(scales.shape), dtype)


@pytest.mark.parametrize("dtype", [BFLOAT16, torch.float16], ids=str)
@pytest.mark.parametrize("form", [(32, True), (64, False), (128, True), "block", "output"], ids=str)
@pytest.mark.slow
def test_quantised_weights_have_the_bits_of_their_matrix(form, dtype):
    shapes = [(1, 700, 1220), (2, 17, 33), (5, 70, 1025), (70, 81, 200), (1, 1, 1)]
    for rows, outputs, inputs in [*shapes, *((rows, 145, 1216) for rows in range(1, 10))]:
        weight, x = drawn_weight(form, outputs, inputs, dtype), torch.randn(rows, inputs).to(dtype)
        assert_same_bits(samebits.linear(x, weight), samebits.linear(x, weight.dequantize()), (rows, outputs, inputs))


@pytest.mark.parametrize("high_byte", [0, 3, 4, 0x3C, 0x70, 0x71, 0x7B])
def test_one_row_rounds_every_int4_weight_as_its_matrix_does(high_byte):
    """Each sign and low byte of a scale, with each code and zero point, on both sides of the range of the tables."""
    patterns = (torch.arange(256) + 256 * high_byte).short().view(BFLOAT16)
    scales = torch.cat([patterns, -patterns]).repeat(16)[:, None]
    zero_points, codes = torch.arange(16).repeat_interleave(512)[:, None], torch.arange(64).expand(8192, 64) // 4
    weight = QuantizedWeight.from_int4(codes, scales, zero_points, group_size=64)
    x = torch.eye(64, dtype=BFLOAT16)[torch.arange(16) * 4 + torch.randint(4, (16,))]
    got = torch.cat([samebits.linear(row, weight) for row in x.split(1)])
    assert_same_bits(got, samebits.linear(x, weight.dequantize()))


@pytest.mark.parametrize("zero_point", [-1, 7.5, 16, 1e9, NAN])
def test_a_zero_point_that_is_no_code_has_the_same_bits_at_every_row_count(zero_point):
    """`from_int4` refuses it, but the op takes any packed tensors."""
    weight, x = samebits.quantize(torch.randn(64, 128).to(BFLOAT16), "int4"), torch.randn(9, 128).to(BFLOAT16)
    weight.scales[0, 1, 64 + 37] = zero_point
    assert_same_bits(samebits.linear(x[:1], weight), samebits.linear(x, weight)[:1])
