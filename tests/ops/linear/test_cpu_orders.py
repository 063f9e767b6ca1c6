"""The CPU's `linear` under each instruction set: its order of sums, and its quantised weights."""

import pytest
import torch

import samebits
from samebits.ops.packing import pack_codes, pack_records
from samebits.ops.quantized_weight import QuantizedWeight
from support import INSTRUCTION_SETS, assert_same_bits


@pytest.fixture(params=INSTRUCTION_SETS)
def isa(request, monkeypatch):
    monkeypatch.setenv("SAMEBITS_CPU_ISA", request.param)


def drawn_weight(form, outputs, inputs, dtype, magnitude=1.0):
    """Random codes and scales, which beyond the edges are not even zeros."""
    kind, group, has_second = form
    height, width = -(-outputs // 64) * 64, -(-inputs // 64) * 64
    codes = torch.randint(16 if kind == "int4" else 256, (height, width), dtype=torch.uint8)
    scales = torch.randn(height, -(-width // (group or width))) * magnitude
    if kind == "int4":
        parts = [scales, torch.rand_like(scales) * 15][: 1 + has_second]
        records = torch.cat([pack_records(part.to(dtype)) for part in parts], -1)
        return QuantizedWeight(pack_codes(codes, True), records, (outputs, inputs), dtype)
    codes[codes % 128 == 127] = 0
    records = pack_records(scales / 64)[..., : 64 if has_second else 4].contiguous()
    return QuantizedWeight(pack_codes(codes, False).view(torch.float8_e4m3fn), records, (outputs, inputs), dtype)


FORMS = [("int4", 32, True), ("int4", 64, False), ("int4", 128, True), ("float8", 128, False), ("float8", 0, True)]


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_quantised_weights_have_the_bits_of_their_matrix(form, dtype):
    for rows, outputs, inputs in [(1, 130, 1220), (2, 17, 33), (3, 64, 128), (5, 70, 1025), (70, 81, 200), (1, 1, 1)]:
        w, x = drawn_weight(form, outputs, inputs, dtype), torch.randn(rows, inputs).to(dtype)
        bias, got = torch.randn(outputs).to(dtype), torch.empty(rows, outputs, dtype=dtype)
        torch.ops.samebits.quantized_linear(got, x, w.codes, w.scales, bias)
        assert_same_bits(got, samebits.linear(x, w.dequantize(), bias), (rows, outputs, inputs))
