"""DeepSeek-V4's 584-byte cache, byte by byte and without the reference."""

import pytest
import torch

import samebits
from attention_cases import FLOAT8
from support import INF, NAN, assert_same_bits, ints

PAGE, PAGE_STRIDE, FILL = 3, 2304, 0xAB
TOKEN, SCALES = PAGE_STRIDE + 2 * 576, PAGE_STRIDE + PAGE * 576 + 2 * 8  # of slot 5: page 1, offset 2


def buffer_and_cache():
    buffer = torch.full((2 * PAGE_STRIDE,), FILL, dtype=torch.uint8)
    return buffer, buffer.as_strided((2, PAGE, 584), (PAGE_STRIDE, 584, 1))


@pytest.mark.parametrize("stored", [torch.uint8, FLOAT8], ids=str)
def test_a_written_token(device, dtype, stored):
    # Each group's value, its e4m3 code and its scale's byte. 1e-4 rounds up to 2^-13, whose byte is 114.
    groups = [(448, 0x7E, 127), (450, 0x76, 128), (-224, 0xFE, 126), (0, 0, 114), (2**-13, 0x38, 114), (1, 0x78, 119)]
    values, codes, exponents = zip(*groups, (57344, 0x7E, 134), strict=True)
    key = torch.cat([torch.tensor(values).repeat_interleave(64), torch.arange(64) - 20.5]).to(dtype)
    key[1:3] = torch.tensor([INF, NAN])
    (buffer, cache), (want, _) = buffer_and_cache(), buffer_and_cache()
    samebits.mla_write(cache.view(stored), key[None, None], None, slots=ints([[5]]))

    want[TOKEN : TOKEN + 448] = ints(codes).repeat_interleave(64)
    want[TOKEN + 2] = 0x7F
    want[TOKEN + 448 : TOKEN + 576] = key[448:].bfloat16().view(torch.uint8)
    want[SCALES : SCALES + 7] = ints(exponents)
    assert_same_bits(buffer, want)


def value_of_token(dtype, code, exponents):
    """A row with one key has that key's value as its result."""
    buffer, cache = buffer_and_cache()
    buffer[TOKEN : TOKEN + 448] = code
    buffer[TOKEN + 448 : TOKEN + 576] = torch.arange(64).bfloat16().view(torch.uint8)
    buffer[SCALES : SCALES + 8] = ints([*exponents, 255])
    q = torch.zeros(1, 1, 1, 512, dtype=dtype)
    sparse = samebits.mla_attention(q, cache, scale=1.0, indices=ints([[[5]]]))
    dense = samebits.mla_attention(q, cache, ints([3]), scale=1.0, block_table=ints([[1]]), window=1)
    assert_same_bits(dense, sparse)
    return sparse.flatten()


def test_a_read_token(device, dtype):
    got = value_of_token(dtype, 0xBC, [127, 128, 126, 120, 137, 114, 130])  # the code of -1.5
    scales = torch.tensor([1, 2, 0.5, 2**-7, 1024, 2**-13, 8])
    assert_same_bits(got, torch.cat([-1.5 * scales.repeat_interleave(64), torch.arange(64)]).to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_least_and_the_largest_scale(device, dtype):
    assert value_of_token(dtype, 0x78, [0] * 7)[0].item() == 256 * 2.0**-127
    assert value_of_token(dtype, 0x28, [254] * 7)[0].item() == 0.25 * 2.0**127


def test_a_scale_of_255_is_nan(device, dtype):
    assert value_of_token(dtype, 0x38, [127, 127, 255, 127, 127, 127, 127]).isnan().all()
