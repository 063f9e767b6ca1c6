"""`quantize` and `QuantizedWeight`: what they stand for, how they are stored, and what they refuse."""

import copy
import itertools
import pickle
import re

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from op_routes import tensors_in
from samebits import QuantizedWeight, quantize
from samebits.ops import packing
from samebits.ops.packing import FLOAT8
from support import INF, NAN, assert_same_bits, halves

INT4 = [{"format": "int4", "group_size": size, "zero_points": has} for size in (32, 64, 128) for has in (True, False)]
FLOAT8S = [{"format": "float8", "scale_per": per} for per in ("block", "output", "tensor")]


def each(schemes):
    return pytest.mark.parametrize("scheme", schemes, ids=lambda scheme: "-".join(map(str, scheme.values())))


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
def dtype(request):
    return request.param


def varied(outputs, inputs, dtype):
    """Rows from subnormal to large, and rows that are all zero, all negative zero, constant, or of one sign."""
    info = torch.finfo(dtype)
    exponents = torch.linspace(*torch.tensor([info.tiny * info.eps, info.max / 64]).double().log2().tolist(), outputs)
    weight = (torch.randn(outputs, inputs).double() * exponents.double().exp2()[:, None]).to(dtype)
    weight[20], weight[21], weight[22], weight[23], weight[24] = 0, -0.0, 3, weight[23].abs(), -weight[24].abs()
    return weight


def over_groups(values, height, width):
    """Each element becomes the largest of its group."""
    result = torch.empty_like(values)
    for row, column in itertools.product(range(0, len(values), height), range(0, values.shape[1], width)):
        group = slice(row, row + height), slice(column, column + width)
        result[group] = values[group].amax(1, keepdim=True) if height == 1 else values[group].max()
    return result


def assert_same_weight(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert_same_bits((got.codes.cpu(), got.scales.cpu()), (want.codes.cpu(), want.scales.cpu()))


@each(INT4)
def test_int4_is_within_half_a_step(device, dtype, scheme):
    weight, info = varied(70, 200, dtype), torch.finfo(dtype)
    exact, least = weight.double(), info.tiny * info.eps
    above, below = (over_groups(side.clamp(min=0), 1, scheme["group_size"]) for side in (exact, -exact))
    step = (above + below) / 15 if scheme["zero_points"] else torch.maximum(above / 7, below / 8)
    got = quantize(weight, **scheme).dequantize().double()
    assert ((got - exact).abs() <= (step * (1 + 2 * info.eps) + least) / 2 + got.abs() * info.eps / 2).all()
    assert (got[exact == 0] == 0).all()


@each(FLOAT8S)
def test_float8_is_the_nearest_code(device, dtype, scheme):
    weight, info = varied(200, 300, dtype), torch.finfo(dtype)
    exact = weight.double()
    group = {"block": (128, 128), "output": (1, 300), "tensor": (200, 300)}[scheme["scale_per"]]
    scale = over_groups(exact.abs(), *group) / 448
    got = quantize(weight, **scheme).dequantize().double()
    half_steps = torch.maximum(exact.abs() / 16, scale * 2**-10) + (got.abs() + info.tiny) * info.eps / 2
    assert ((got - exact).abs() <= 1.001 * half_steps).all()


@each(INT4 + FLOAT8S)
def test_the_gpu_gives_the_codes_of_the_cpu(cuda, dtype, scheme):
    for weight in (varied(700, 1000, dtype), torch.randn(700, 1000).to(dtype)):
        on_cpu, on_gpu = quantize(weight.cpu(), **scheme), quantize(weight, **scheme)
        assert (on_cpu.device.type, on_gpu.device.type, on_cpu.to(cuda).device.type) == ("cpu", "cuda", "cuda")
        assert_same_weight(on_cpu, on_gpu)
        assert_same_bits(on_gpu.dequantize().cpu(), on_gpu.to("cpu").dequantize())


@each([*INT4, FLOAT8S[1]])
def test_a_row_does_not_depend_on_the_others(device, dtype, scheme):
    weight = varied(200, 150, dtype)
    whole = quantize(weight, **scheme).dequantize()
    for rows in (slice(7, 8), slice(3, 170), torch.randperm(200)):
        assert_same_bits(quantize(weight[rows], **scheme).dequantize(), whole[rows])


@each(INT4[:2] + FLOAT8S)
def test_layout_bands_and_gradients_change_nothing(device, scheme, monkeypatch):
    weight = halves(300, 256) * torch.arange(300)[:, None].half()
    want = quantize(weight, **scheme)
    values, before = want.dequantize(), weight.clone()
    monkeypatch.setattr(packing, "_VALUES_AT_ONCE", 1)
    for same in (weight, weight.T.contiguous().T, torch.nn.Parameter(weight)):
        got = quantize(same, **scheme)
        assert_same_weight(got, want)
        assert_same_bits((got.dequantize(), weight), (values, before))
        assert not got.scales.requires_grad


@each([INT4[2], FLOAT8S[0], FLOAT8S[2]])
def test_temporary_tensors_do_not_grow_with_the_rows(device, scheme, monkeypatch):
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            made.extend(tensor.untyped_storage() for tensor in tensors_in(result))
            return result

    monkeypatch.setattr(packing, "_VALUES_AT_ONCE", 128 * 256)
    weight, made = halves(4096, 256), []
    with Sizes():
        result = quantize(weight, **scheme)
    lasting = {tensor.data_ptr() for tensor in (weight, result.codes, result.scales)}
    assert max(storage.nbytes() for storage in made if storage.data_ptr() not in lasting) == 4 * 128 * 256


@each(INT4 + FLOAT8S)
@pytest.mark.parametrize("shape", [(0, 0), (0, 70), (70, 0), (1, 1), (65, 33), (129, 129)], ids=str)
def test_padding_stands_for_zeros(device, scheme, shape):
    weight = quantize(torch.rand(shape).half() - 3, **scheme)
    assert (weight.shape, weight.dequantize().shape) == (shape, shape)
    stored = packing.unpack(weight.codes, weight.scales).values(torch.float32)
    assert int(stored.count_nonzero()) == int(weight.dequantize().count_nonzero()) == shape[0] * shape[1]


@pytest.mark.parametrize("size", [32, 64, 128])
def test_int4_from_codes(device, dtype, size):
    groups = 70, -(-200 // size)
    codes, zeros, scales = torch.randint(16, (70, 200)), torch.randint(16, groups), torch.randn(groups).to(dtype)
    group_of = torch.arange(200) // size
    for given, meant in ((zeros, zeros[:, group_of]), (None, 8)):
        weight = QuantizedWeight.from_int4(codes, scales, given, group_size=size)
        assert_same_bits(weight.dequantize(), ((codes - meant) * scales[:, group_of].double()).to(dtype))
        assert (weight.format, weight.group_size, weight.has_zero_points) == ("int4", size, given is not None)


@pytest.mark.parametrize(
    ("shape", "per"), [((2, 3), "block"), ((130,), "output"), ((130, 1), "output"), ((), "tensor"), ((1,), "tensor")]
)
def test_float8_from_codes(device, dtype, shape, per):
    codes = (torch.randn(130, 300) * 50).to(FLOAT8)
    for scales in (torch.randn(shape), torch.randn(shape).bfloat16()):
        meant = scales[torch.arange(130) // 128][:, torch.arange(300) // 128] if per == "block" else scales.view(-1, 1)
        weight = QuantizedWeight.from_float8(codes, scales, dtype)
        assert_same_bits(weight.dequantize(), (codes.float() * meant.float()).to(dtype))
        assert (weight.format, weight.scale_per) == ("float8", per)


def test_the_layout_is_the_manuals():
    """Saved weights and exported programs hold it."""
    n, k = torch.arange(128)[:, None], torch.arange(192)
    fragment, lower, g = n % 64 // 16, n % 16 // 8, n % 8
    half, word, t, odd = k % 64 // 32, k % 32 // 8, k % 8 // 2, k % 2

    codes, scales, zeros = torch.randint(16, (128, 192)), halves(128, 6), torch.randint(16, (128, 6))
    weight = QuantizedWeight.from_int4(codes, scales, zeros, group_size=32)
    nibble = 1024 * fragment + 128 * g + 32 * t + 8 * word + 4 * odd + 2 * half + lower
    assert torch.equal(weight.codes[n // 64, k // 64, nibble // 2] >> 4 * (nibble % 2) & 15, codes)
    place = 16 * fragment + 2 * g + lower
    assert torch.equal(weight.scales[n // 64, torch.arange(6), place], scales)
    assert torch.equal(weight.scales[n // 64, torch.arange(6), 64 + place], zeros.half())

    codes, scales = torch.randint(127, (128, 192), dtype=torch.uint8), torch.randn(128, 1)
    weight = QuantizedWeight.from_float8(codes.view(FLOAT8), scales, torch.float16)
    byte = 1024 * fragment + 512 * half + 64 * g + 16 * t + 4 * word + 2 * lower + odd
    assert torch.equal(weight.codes.view(torch.uint8)[n // 64, k // 64, byte], codes)
    assert torch.equal(weight.scales[n // 64, 0, 32 * lower + 8 * fragment + g], scales)
    weight = QuantizedWeight.from_float8(codes.view(FLOAT8), scales[:2].T, torch.float16)
    assert torch.equal(weight.scales, scales[:2].expand(2, 2, 4))


def test_what_it_says_of_itself():
    int4, float8 = quantize(halves(128, 256), "int4"), quantize(halves(128, 256), "float8")
    ending = "shape=(128, 256), dtype=torch.float16, device='cpu')"
    assert repr(int4) == f"QuantizedWeight('int4', group_size=64, zero_points=True, {ending}"
    assert repr(float8) == f"QuantizedWeight('float8', scale_per='block', {ending}"
    assert (int4.nbytes, float8.nbytes) == (128 * 256 * 4.5 / 8, 128 * 256 + 4 * 16)


@each([INT4[0], FLOAT8S[0]])
def test_copies_and_files(device, scheme, tmp_path):
    weight = quantize(halves(70, 100), **scheme)
    torch.save({"w": weight}, tmp_path / "w.pt")
    loaded = torch.load(tmp_path / "w.pt", map_location="cpu", weights_only=True)["w"].to(device)
    for other in (loaded, pickle.loads(pickle.dumps(weight)), copy.deepcopy(weight)):
        assert repr(other) == repr(weight)
        assert_same_weight(other, weight)


def test_a_group_size_from_numpy_is_saved_as_a_number(tmp_path):
    dense = halves(3, 100)
    torch.save(quantize(dense, "int4", np.int64(32)), tmp_path / "w.pt")
    assert_same_weight(torch.load(tmp_path / "w.pt", weights_only=True), quantize(dense, "int4", 32))


@each([INT4[0], *FLOAT8S])
@pytest.mark.parametrize("value", [NAN, INF, -INF])
def test_a_weight_that_is_not_finite_is_refused(device, scheme, value, monkeypatch):
    monkeypatch.setattr(packing, "_VALUES_AT_ONCE", 1)
    weight = halves(130, 70)
    weight[-1, -1] = value
    with pytest.raises(ValueError, match="quantize: weight needs to be finite"):
        quantize(weight, **scheme)


def test_the_largest_values(device, dtype):
    """float8 has a code for them. int4's nearest step may lie beyond."""
    weight = torch.tensor([[1.0, -1.0]], dtype=dtype) * torch.finfo(dtype).max
    assert_same_bits(quantize(weight, "float8").dequantize(), weight)
    assert quantize(weight * 0.9, "int4").dequantize().isfinite().all()
    with pytest.raises(ValueError, match=r"quantize: a code times its scale overflows b?float16"):
        quantize(weight * weight.new_tensor([0.95, 1]), "int4", zero_points=False)


def int4(**changes):
    arguments = {"codes": torch.full((2, 40), 15), "scales": halves(2, 2), "zero_points": torch.zeros(2, 2).long()}
    return QuantizedWeight.from_int4(**arguments | {"group_size": 32} | changes)


def float8(**changes):
    arguments = {"codes": torch.full((2, 40), 448.0).to(FLOAT8), "scales": torch.ones(2), "dtype": torch.float16}
    return QuantizedWeight.from_float8(**arguments | changes)


REFUSALS = {
    "weight needs dtype float16 or bfloat16, got float32": lambda: quantize(torch.ones(2, 2), "int4"),
    "weight needs to be a tensor, got Linear": lambda: quantize(torch.nn.Linear(2, 2), "int4"),
    "weight needs shape [N, K], got [2]": lambda: quantize(halves(2), "int4"),
    "format needs to be 'int4', 'float8' or 'mxfp4', got 'int8'": lambda: quantize(halves(2, 2), "int8"),
    "group_size needs to be 32, 64 or 128, got 16": lambda: quantize(halves(2, 2), "int4", 16),
    "zero_points needs to be True or False, got 'no'": lambda: quantize(halves(2, 2), "int4", zero_points="no"),
    "scale_per is for float8": lambda: quantize(halves(2, 2), "int4", scale_per="block"),
    "group_size and zero_points are for int4": lambda: quantize(halves(2, 2), "float8", 64),
    "are for int4; float8 takes scale_per": lambda: quantize(halves(2, 2), "float8", zero_points=True),
    "scale_per needs to be 'block', 'output' or": lambda: quantize(halves(2, 2), "float8", scale_per="row"),
    "group_size needs to be 32, 64 or 128, got 32.0": lambda: int4(group_size=32.0),
    "codes needs values from 0 to 15, got -8": lambda: int4(codes=torch.full((2, 40), -8, dtype=torch.int8)),
    "codes needs values from 0 to 15, got 256": lambda: int4(codes=torch.full((2, 40), 256)),
    "codes needs dtype uint8": lambda: int4(codes=halves(2, 40)),
    "zero_points needs values from 0 to 15, got 16": lambda: int4(zero_points=torch.full((2, 2), 16)),
    "zero_points needs dtype uint8": lambda: int4(zero_points=halves(2, 2)),
    "zero_points needs shape [2, 2], got [2]": lambda: int4(zero_points=torch.zeros(2).long()),
    "scales needs shape [2, 1], got [2, 2]": lambda: int4(group_size=64),
    "scales needs dtype float16 or bfloat16, got float32": lambda: int4(scales=torch.ones(2, 2)),
    "scales needs to be on": lambda: int4(scales=halves(2, 2).to("meta")),
    "from_int4: scales needs to be finite": lambda: int4(scales=halves(2, 2) * NAN),
    "from_int4: a code times its scale overflows float16": lambda: int4(scales=torch.full((2, 2), 4400.0).half()),
    "codes needs to be finite": lambda: float8(codes=torch.full((2, 40), 255, dtype=torch.uint8).view(FLOAT8)),
    "codes needs dtype float8_e4m3fn": lambda: float8(codes=torch.ones(2, 40).to(torch.float8_e5m2)),
    "scales needs shape [2] or [2, 1] or [] or [1] or [1, 1], got [3]": lambda: float8(scales=torch.ones(3)),
    "from_float8: scales needs to be finite": lambda: float8(scales=torch.tensor([1, INF])),
    "from_float8: a code times its scale overflows float16": lambda: float8(scales=torch.tensor(147.0)),
    "dtype needs to be torch.float16 or torch.bfloat16, got torch.float32": lambda: float8(dtype=torch.float32),
    "or torch.bfloat16, got 'bfloat16'": lambda: float8(dtype="bfloat16"),
    "to takes a device. For torch.bfloat16, quantise": lambda: float8().to(torch.bfloat16),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(device, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        REFUSALS[message]()
