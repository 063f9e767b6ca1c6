import pickle
import random

import pytest
import torch

import samebits
from samebits import QuantizedWeight, quantize, reference
from support import NAN, assert_same_bits, misaligned

SCHEDULES = (None, "lone", "tiles", "wgmma")


def layer(count, hidden, inner, dtype):
    """gate and up are interleaved rows of one tensor, as in gpt-oss."""
    gate_up, down = (torch.randn(count, *shape) / shape[1] ** 0.5 for shape in ((2 * inner, hidden), (hidden, inner)))
    gate_up = gate_up.to(dtype)
    return gate_up[:, ::2], gate_up[:, 1::2], down.to(dtype)


def biases_for(count, hidden, inner, dtype):
    widths = {"gate_bias": inner, "up_bias": inner, "down_bias": hidden}
    return {name: torch.randn(count, width).to(dtype) for name, width in widths.items()}


def routed(rows, count, top_k, hidden, dtype):
    return torch.randn(rows, hidden).to(dtype), *samebits.route(torch.randn(rows, count), top_k)


@pytest.mark.parametrize("activation", ["silu", "gelu", "clamped"])
def test_accuracy(device, dtype, activation):
    (x, *routes), matrices = routed(90, 7, 3, 520, dtype), layer(7, 520, 200, dtype)
    options = biases_for(7, 520, 200, dtype) | {"activation": activation, "limit": 1.5}
    exact = reference.experts(x.double(), *routes, *matrices, **options)
    error = (samebits.experts(x, *routes, *matrices, **options) - exact).norm() / exact.norm()
    assert error < (1e-5 if dtype == torch.float32 else torch.finfo(dtype).eps)  # of four roundings in a row


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("form", [None, "int4", "float8", "mxfp4"])
def test_drawn_calls_have_the_bits_of_linear(device, dtype, form, seed):
    """With one expert for a row and a weight of 1, the sum is that expert's result."""
    if form and dtype == torch.float32:
        pytest.skip("quantised matrices take 16-bit rows")
    rng = random.Random(seed)
    count, rows = rng.choice([1, 3, 20]), rng.choice([1, 9, 100, 700 if device.type == "cuda" else 40])
    hidden, inner = rng.choice([8, 75, 576, 1096]), rng.choice([5, 64, 136, 584])
    (x, ids, _), matrices = routed(rows, count, 1, hidden, dtype), layer(count, hidden, inner, dtype)
    biases, name = biases_for(count, hidden, inner, dtype) if seed % 2 else {}, rng.choice(["silu", "gelu"])
    taken = [quantize(each, form) for each in matrices] if form else matrices
    gate, up, down = [each.dequantize() for each in taken] if form else matrices
    want = torch.empty_like(x)
    for e in range(count):
        own, bias = ids[:, 0] == e, [each[e] for each in biases.values()] or [None] * 3
        gates, ups = samebits.linear(x[own], gate[e], bias[0]), samebits.linear(x[own], up[e], bias[1])
        want[own] = samebits.linear(getattr(samebits, f"gated_{name}")(gates, ups), down[e], bias[2]) + 0
    for schedule in SCHEDULES:
        got = samebits.experts(x, ids, torch.ones(rows, 1), *taken, **biases, activation=name, schedule=schedule)
        assert_same_bits(got, want, f"with {schedule}")


@pytest.mark.parametrize("others", ["the same experts", "other experts", "one expert", "none"])
def test_a_row_does_not_notice_where_other_rows_go(device, dtype, others):
    (x, ids, weights), matrices = routed(400, 12, 3, 136, dtype), layer(12, 136, 72, dtype)
    ids[200] = torch.tensor([7, 2, 5])
    want = samebits.experts(x[200], ids[200], weights[200], *matrices)
    crowd = {"the same experts": [5, 7, 2], "other experts": [0, 1, 11], "one expert": [2, 2, 2], "none": [-1, 12, 99]}
    ids[:200] = ids[201:] = torch.tensor(crowd[others])
    x[:200] = NAN
    for schedule in SCHEDULES:
        got = samebits.experts(x, ids, weights, *matrices, schedule=schedule)
        assert_same_bits(got[200], want, f"with {schedule}")
        assert got[201:].any() == (others != "none")


def test_a_skipped_id_leaves_its_weight_and_every_matrix_unread(device, dtype):
    (x, _, weights), (gate, up, down) = routed(5, 4, 3, 72, dtype), layer(4, 72, 40, dtype)
    ids = torch.tensor([3, -1, 1]).expand(5, 3)
    want = samebits.experts(x, ids[:, ::2], weights[:, ::2].contiguous(), gate, up, down)
    weights[:, 1] = down[0] = gate[0] = NAN
    for schedule in SCHEDULES:
        assert_same_bits(samebits.experts(x, ids, weights, gate, up, misaligned(down), schedule=schedule), want)


def test_a_call_of_several_batches(device):
    (x, ids, weights), matrices = routed(4200, 40, 32, 16, torch.float16), layer(40, 16, 8, torch.float16)
    size = samebits.experts_workspace_bytes(10**9, 32, 40, 16, 8, torch.float16)
    got = samebits.experts(x, ids, weights, *matrices, workspace=torch.empty(size, dtype=torch.uint8))
    assert size < 40e6
    assert_same_bits(got[4000:], samebits.experts(x[4000:], ids[4000:], weights[4000:], *matrices))


@pytest.mark.parametrize("outputs", [40, 128])
@pytest.mark.parametrize("scheme", [("int4",), ("float8",), ("mxfp4",), ("float8", None, None, "tensor")], ids=str)
def test_a_stack_is_its_matrices_quantised_alone(device, scheme, outputs):
    weight = torch.randn(3, outputs, 200).half()
    alone = [quantize(matrix, *scheme) for matrix in weight]
    for stack in (quantize(weight, *scheme), QuantizedWeight.stack(alone)):
        assert_same_bits(stack.dequantize(), torch.stack([each.dequantize() for each in alone]))


E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


@pytest.mark.parametrize(("dtype", "exponents"), [(torch.bfloat16, [1, 127, 250]), (torch.float16, [104, 127, 140])])
def test_every_mxfp4_code(device, dtype, exponents):
    codes, powers = torch.arange(16).repeat(3, 2), torch.tensor(exponents, dtype=torch.uint8)[:, None]
    weight = pickle.loads(pickle.dumps(QuantizedWeight.from_mxfp4(codes, powers, dtype)))
    want = torch.tensor(E2M1 + [-each for each in E2M1]).repeat(2) * 2 ** (powers.double() - 127)
    assert torch.equal(weight.dequantize().double(), want)
    with pytest.raises(ValueError, match="MXFP4 is for experts"):
        samebits.linear(torch.ones(32, dtype=dtype), weight)
    with pytest.raises(ValueError, match="overflows"):
        QuantizedWeight.from_mxfp4(codes, powers | 255, dtype)


def test_mxfp4_rounds_to_the_nearest_with_ties_to_even(device):
    values = torch.tensor([[0.25, 0.26, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 5.5, 7.5]])
    want = torch.tensor([[0, 0.5, 1, 1, 2, 2, 4, 4, 6, 6]])
    for scale in (-1, 2**-9, 64):
        assert torch.equal(quantize((values * scale).half(), "mxfp4").dequantize().float(), want * scale)


def test_matrices_that_do_not_belong_together_are_refused():
    rows, (gate, up, down) = routed(2, 4, 2, 72, torch.float16), layer(4, 72, 40, torch.float16)
    small = [quantize(each, "int4") for each in (gate, up, down)]
    refusals = {
        "all plain or all quantised": (small[0], up, down),
        "down needs dtype uint8": (*small[:2], quantize(down, "float8")),
        "up_scales needs shape": (small[0], quantize(up, "int4", 32), small[2]),
        r"down needs .* shape \[4, 72, 40\]": (*small[:2], quantize(down[..., :39], "int4")),
        r"up needs shape \[4, 40, 72\]": (gate, up[:3], down),
    }
    for words, matrices in refusals.items():
        with pytest.raises(RuntimeError, match=words):
            samebits.experts(*rows, *matrices)
    with pytest.raises(ValueError, match="matrices that are alike"):
        QuantizedWeight.stack([quantize(gate[0], "int4"), quantize(down[0], "int4")])
