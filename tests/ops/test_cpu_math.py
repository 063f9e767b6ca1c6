"""The CPU's own maths functions, conversions and fused multiply-add, under each instruction set.

docs/cpu.md states the errors. `pytest -s` prints them.
"""

import ctypes
import math
import os
import shutil
import subprocess
from fractions import Fraction
from pathlib import Path

import pytest
import torch

from support import INF, INSTRUCTION_SETS, NAN, assert_same_bits, bits, ints

ROOT = Path(__file__).parents[2]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
FLAGS = {"portable": [], "avx2": AVX2, "avx512": [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]}
STRIDE = int(os.environ.get("SAMEBITS_TEST_STRIDE", "251"))  # 1 tries every float32
SMALL_TYPES = ["float16", "bfloat16", "float8_e4m3fn"]


@pytest.fixture(scope="module", params=[isa for isa in INSTRUCTION_SETS if isa in FLAGS])
def probe(request, tmp_path_factory):
    """Calls a function of tests/cpp/simd_probe.cpp. Several operands are stacked."""
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if compiler is None:
        pytest.skip("there is no C++ compiler")
    path = tmp_path_factory.mktemp(request.param) / "probe.so"
    options = ["-std=c++17", "-O2", "-ffp-contract=off", "-shared", "-fPIC", "-Icsrc", "-Icsrc/include"]
    options += [f"-DSAMEBITS_ISA_{request.param.upper()}", *FLAGS[request.param]]
    subprocess.run([compiler, *options, "tests/cpp/simd_probe.cpp", "-o", path], cwd=ROOT, check=True)
    library = ctypes.CDLL(str(path))

    def call(name, x, dtype=torch.float32):
        padded = torch.nn.functional.pad(bits(x), (0, -x.shape[-1] % 16)).contiguous()
        y = torch.empty(padded.shape[-1], dtype=dtype)
        library[f"probe_{name}"](
            ctypes.c_void_p(y.data_ptr()), ctypes.c_void_p(padded.data_ptr()), ctypes.c_int64(len(y))
        )
        return y[: x.shape[-1]]

    return call


def floats_between(low, high):
    """Every STRIDE-th float32 from `low` to `high`, in pieces."""
    for sign, start, stop in ((1, max(low, 0), high), (-1, 0, -low)):
        first, last = bits(torch.tensor([start, max(stop, 0)], dtype=torch.float32)).tolist()
        for piece in range(first, last, STRIDE << 20):
            patterns = torch.arange(piece, min(piece + (STRIDE << 20), last + 1), STRIDE).int()
            yield sign * patterns.view(torch.float32)


@pytest.mark.parametrize(
    ("name", "low", "high", "most_ulps"),
    [("exp2", -126, 127.49, 1.0), ("tanh", -3e38, 3e38, 1.5), ("log2", 1, 3e38, 0.51)],
)
@pytest.mark.slow
def test_worst_error(probe, name, low, high, most_ulps):
    def ulps(x):
        exact = getattr(torch, name)(x.double())
        last_place = (exact.abs().clamp(min=2.0**-126).log2().floor() - 23).exp2()
        return ((probe(name, x) - exact).abs() / last_place).max()

    worst = torch.stack([ulps(x) for x in floats_between(low, high)]).max()
    print(f"{name}: {worst:.4f} units in the last place")
    assert worst <= most_ulps


@pytest.mark.parametrize("name", ["sin", "cos"])
@pytest.mark.slow
def test_worst_error_of_angles(probe, name):
    within_a_turn = torch.linspace(-1, 1, 4_000_001, dtype=torch.float64)
    turns = torch.cat([within_a_turn, within_a_turn * 12345678.9])
    worst = (probe(name, turns) - getattr(torch, name)(turns.frac() * math.tau)).abs().max()
    print(f"{name}: {worst:.3e}")
    assert worst <= 3.0e-8


def test_special_values(probe):
    x = torch.tensor([0, -INF, -127, 128, INF, NAN])
    assert_same_bits(probe("exp2", x), torch.tensor([1, 0, 0, INF, INF, NAN]))
    assert_same_bits(probe("tanh", x), torch.tensor([0, -1, -1, 1, 1, NAN]))
    assert_same_bits(probe("log2", torch.tensor([1, 1024, INF, NAN])), torch.tensor([0, 10, INF, NAN]))


def nearest_float32(exact):
    step = Fraction(2) ** max(math.frexp(exact)[1] - 24, -149)
    return float(round(exact / step) * step)


def test_multiply_add_rounds_once(probe):
    """Each product is within 2^-40 of half a last place of its addend, where rounding through float64 goes wrong."""
    offsets, sign = torch.randint(1, 8, (3000,)) * 2.0**-23, torch.randint(2, (3000,)) * 2 - 1
    scale = torch.randint(-140, 100, (3000,)).double().exp2()
    addend = ((1 + (2 * torch.randint(1 << 22, (3000,)) + 1) * 2.0**-23) * scale).float()
    half_place = (scale * 2.0**-24).clamp(min=2.0**-150)
    near_ties = torch.stack([sign * (1 + offsets) * 2.0**-26, ((1 - offsets) * half_place * 2.0**26).float(), addend])
    operands = torch.cat([near_ties, torch.randn(3, 3000)], 1)
    want = torch.tensor([nearest_float32(Fraction(a) * Fraction(b) + Fraction(c)) for a, b, c in operands.T.tolist()])
    a, b, c = operands.double()
    assert ((a * b + c).float() != want).sum() > 1000
    assert_same_bits(probe("fma", operands), want)

    special = torch.cartesian_prod(*[torch.tensor([0.0, -0.0, 2, -3e38, INF, -INF, NAN])] * 3).T
    a, b, c = special.double()
    assert_same_bits(probe("fma", special), with_one_nan((a * b + c).float()))


def test_only_an_exact_bfloat16_unit_is_trusted(probe):
    """The others add in another order, round once, keep subnormals, or flush before they round."""
    assert probe("trusts_unit", ints(range(5)), torch.bool).tolist() == [True, False, False, False, False]


def test_a_processor_with_the_bfloat16_unit_passes_the_check():
    """Otherwise the unit's tests would be left out without a word."""
    assert ("avx512_bf16" in INSTRUCTION_SETS) == ("avx512_bf16" in Path("/proc/cpuinfo").read_text().split())


def with_one_nan(values):
    return values.where(values == values, NAN)


def every_value(dtype):
    return torch.arange(1 << 8 * dtype.itemsize).to(bits(torch.empty(0, dtype=dtype)).dtype).view(dtype)


@pytest.mark.parametrize("name", SMALL_TYPES)
def test_every_value_widens_exactly(probe, name):
    values = every_value(getattr(torch, name))
    assert_same_bits(probe(f"widen_{name}", values), with_one_nan(values.float()))


@pytest.mark.parametrize("name", SMALL_TYPES)
def test_narrowing_at_every_value_and_tie(probe, name):
    dtype = getattr(torch, name)
    values = every_value(dtype).double().sort().values
    middles = ((values[1:] + values[:-1]) / 2).float()
    beyond = torch.tensor([INF, -INF, 3.4e38, 65519, 65520, 464, 465, -1e-45])
    x = torch.cat([values.float(), middles, middles.nextafter(middles * 2), middles.nextafter(middles / 2), beyond])
    got, known = probe(f"narrow_{name}", x, dtype), x == x
    want = (x.clamp(-448, 448) if dtype.itemsize == 1 else x).to(dtype)
    assert_same_bits(bits(got)[known], bits(want)[known])
    assert bits(got)[~known].unique().view(dtype).float().isnan().tolist() == [True]
