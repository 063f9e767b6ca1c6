import itertools

import pytest
import torch

import samebits
from samebits import reference
from support import NAN, assert_accurate, assert_same_bits, capture, misaligned


def operands(dtype, rows, outputs, inputs):
    return [torch.randn(shape).to(dtype) for shape in ((rows, inputs), (outputs, inputs), (outputs,))]


def check_accuracy(got, x, weight, bias):
    assert_accurate(got, reference.linear(x.double(), weight, bias), torch.nn.functional.linear(x, weight, bias))


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 257, 1027), (5, 33, 576), (16, 64, 4096), (9, 20, 14336), (100, 130, 72), (3, 7, 15)]
)
@pytest.mark.parametrize("with_bias", [False, True])
def test_matches_float64(device, dtype, shape, with_bias):
    x, weight, bias = operands(dtype, *shape)
    bias = bias if with_bias else None
    out = torch.full((len(x), len(weight)), NAN, dtype=dtype)
    check_accuracy(samebits.linear(x, weight, bias, out=out), x, weight, bias)


@pytest.mark.parametrize("inputs", [1027, 2056])
def test_every_row_count_has_the_bits_of_single_rows(device, dtype, inputs):
    x, weight, bias = operands(dtype, 33, 257, inputs)
    singles = torch.cat([samebits.linear(row, weight, bias) for row in x.split(1)])
    for rows in (*range(1, 18), 33):
        assert_same_bits(samebits.linear(x[-rows:], weight, bias, constant_weight=rows % 2 == 0), singles[-rows:])


@pytest.mark.parametrize("inputs", [40, 1027, 1600])
def test_the_many_row_kernels_have_the_same_bits(cuda, dtype, inputs):
    x, weight, bias = operands(dtype, 300, 17001, inputs)
    x *= torch.randn(x.shape).mul(2).exp().clamp(max=30)  # terms of very different sizes show any change of order
    pieces = torch.cat([samebits.linear(rows, weight, bias) for rows in x.split(7)])
    check_accuracy(pieces, x, weight, bias)
    for rows in (17, 64, 65, 300):
        assert_same_bits(samebits.linear(x[:rows], weight, bias), pieces[:rows])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("outputs", [1, 2001, 4096, 6001, 8008, 16384, 25000])
def test_every_tile_shape_has_the_same_bits(cuda, dtype, outputs):
    """On Hopper the shape picks the tile; 2,200 rows are more than one band of them."""
    x, weight, bias = operands(dtype, 2200, outputs, 1096)
    x *= torch.randn(x.shape).mul(2).exp().clamp(max=30)
    pieces = torch.cat([samebits.linear(rows, weight, bias) for rows in x.split(16)])
    for rows in (17, 64, 128, 200, 2200):
        padded = torch.full((rows + 1, outputs + rows % 3), NAN, dtype=dtype)
        want = padded.clone()
        want[:rows, :outputs] = pieces[:rows]
        samebits.linear(x[:rows], weight, bias, constant_weight=rows % 2 == 0, out=padded[:rows, :outputs])
        assert_same_bits(padded, want, f"with {rows} rows")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 8), (41, 9000), (2100, 1096), (9001, 200), (20_011, 2504)])
def test_both_few_row_kernels_have_the_same_bits(cuda, dtype, outputs, inputs):
    """A misaligned x takes the portable one. Hopper's own wraps its rings and takes several passes at these sizes."""
    x, weight, bias = operands(dtype, 16, outputs, inputs)
    x *= torch.randn(x.shape).mul(2).exp().clamp(max=30)
    portable = samebits.linear(misaligned(x), weight, bias)
    check_accuracy(portable, x, weight, bias)
    for rows, constant_weight in itertools.product((1, 3, 8, 9, 16), (False, True)):
        padded = torch.full((rows + 1, outputs + rows % 3), NAN, dtype=dtype)
        want = padded.clone()
        want[:rows, :outputs] = portable[:rows]
        samebits.linear(x[:rows], weight, bias, constant_weight=constant_weight, out=padded[:rows, :outputs])
        assert_same_bits(padded, want, f"with {rows} rows")


@pytest.mark.parametrize("rows", [8, 40, 300])
def test_a_chain_of_calls_waits_for_each_input(cuda, rows):
    """Each result is the next call's weight, and then its x."""
    x, weight, _ = operands(torch.bfloat16, rows, 512, 512)

    def chain(between):
        result, square = x, weight / 22
        for _ in range(10):
            square = samebits.linear(weight / 22, square)
            between()
            result = samebits.linear(result, square)
            between()
            result = samebits.linear(result, square)
            between()
        return result

    want, results = chain(torch.cuda.synchronize), []
    capture(lambda: results.append(chain(lambda: None))).replay()
    assert_same_bits(results[0], want)


@pytest.mark.parametrize("rows", [1, 16, 40])
def test_the_next_weight_changes_nothing(device, rows):
    """Only one of over 16 MiB is fetched. Overlapping rows make such matrices out of little memory."""
    x, weight, bias = operands(torch.bfloat16, rows, 2100, 264)
    want, memory = samebits.linear(x, weight, bias), torch.full((5_000_000,), NAN, dtype=x.dtype)
    for shape, stride, offset in (
        ((0, 64), 64, 0), ((64, 0), 8, 0), ((9, 64), 64, 0), ((2052, 4096), 8, 0), ((600_000, 64), 8, 0),
        ((2**40, 8), 0, 0), ((9, 4_500_000), 8, 0), ((9000, 4099), 8, 0), ((9000, 4096), 9, 0), ((9000, 4096), 8, 1),
    ):  # fmt: skip
        later = memory.as_strided(shape, (stride, 1), offset)
        assert_same_bits(samebits.linear(x, weight, bias, next_weight=later), want, f"with {shape}")
    assert_same_bits(samebits.linear(x, weight, bias, next_weight=weight), want)


def test_sharding_by_output_changes_nothing(device, dtype):
    x, weight, bias = operands(dtype, 100, 203, 640)
    shards = [samebits.linear(x, w, b) for w, b in zip(weight.split(37), bias.split(37), strict=True)]
    assert_same_bits(torch.cat(shards, 1), samebits.linear(x, weight, bias))


def test_other_rows_do_not_matter(device, dtype):
    x, weight, _ = operands(dtype, 9, 40, 100)
    among_nan = torch.full_like(x, NAN)
    among_nan[4] = x[4]
    assert_same_bits(samebits.linear(among_nan, weight)[4], samebits.linear(x[4], weight))


def test_layouts_do_not_matter(device, dtype):
    x, weight, bias = operands(dtype, 24, 50, 520)
    want = samebits.linear(x, weight, bias)
    out = misaligned(torch.zeros_like(want))
    assert_same_bits(samebits.linear(misaligned(x), misaligned(weight), misaligned(bias), out=out), want)
    shuffled = samebits.linear(x.view(2, 3, 4, 520).permute(2, 0, 1, 3), weight, bias)
    assert shuffled.is_contiguous()
    assert_same_bits(shuffled, want.view(2, 3, 4, 50).permute(2, 0, 1, 3))
    assert_same_bits(
        samebits.linear(x[:1].expand(5, -1), weight[:1].expand(3, -1)), samebits.linear(x[:1], weight[:1]).expand(5, 3)
    )


def test_empty_sizes(device, dtype):
    x, weight, bias = operands(dtype, 2, 3, 4)
    assert samebits.linear(x[:0], weight).shape == (0, 3)
    assert samebits.linear(x, weight[:0]).shape == (2, 0)
    assert_same_bits(samebits.linear(x[:, :0], weight[:, :0], bias), bias.expand(2, 3))


@pytest.mark.parametrize("mode", ["rows", "gemm", "batched_gemv"])
def test_torch_modes(device, dtype, mode):
    x, weight, bias = operands(dtype, 6, 40, 100)
    for each_bias in (bias, None):
        got = samebits.linear(x.view(2, 3, 100), weight, each_bias, mode=mode)
        check_accuracy(got.flatten(0, 1), x, weight, each_bias)
    assert samebits.linear(x[:0], weight, mode=mode).shape == (0, 40)


def test_rows_mode_keeps_a_rows_bits(device, dtype):
    x, weight, bias = operands(dtype, 9, 257, 1027)
    assert_same_bits(samebits.linear(x, weight, bias, mode="rows")[3], samebits.linear(x[3], weight, bias, mode="rows"))


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 512, 128), (130, 128, 512), (5, 37, 75), (3, 8, 0)])
def test_each_head_has_the_bits_of_linear(device, dtype, rows, outputs, inputs):
    x, weight = (
        torch.randn(rows, 3, inputs + 8).to(dtype)[..., 8:],
        torch.randn(3, outputs + 5, inputs).to(dtype)[:, 5:],
    )
    want = torch.stack([samebits.linear(x[:, head], weight[head]) for head in range(3)], 1)
    assert_same_bits(samebits.head_linear(x, weight), want)
    assert_same_bits(samebits.head_linear(misaligned(x), weight), want)
