"""mla_write in each cache format."""

import pytest
import torch

import samebits
from attention_cases import FLOAT8
from mla_cases import FORMATS, columns_of, content_and_rotary, empty_cache, relaid
from samebits import reference
from support import INF, NAN, assert_same_bits, bits, ints, misaligned

PLACEMENTS = {
    "first positions": lambda: {"positions": ints([-1, 30])},
    "each position": lambda: {"positions": ints([[3, 9, -1, 32], [0, 1, 31, 2]], torch.int64)},
    "slots": lambda: {"slots": ints([[63, -1, 5, 64], [0, 33, 1, 2]])},
    "pages": lambda: {"positions": ints([30, 31]), "block_table": ints([[1, 0], [0, 7]])},
}


def write_both_ways(caches, content, rotary, **placement):
    samebits.mla_write(content=content, rotary=rotary, **caches[0], **placement)
    reference.mla_write(content=content, rotary=rotary, **caches[1], **placement)
    assert_same_bits(list(caches[0].values()), list(caches[1].values()))


def tokens(dtype, *shape):
    return (torch.randn(shape) * torch.randn(*shape[:-1], 1).mul(2).exp()).to(dtype)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("form", FORMATS)
def test_formats_and_placements(device, dtype, form, placement):
    caches = [empty_cache(form, dtype, 2, 32) for _ in range(2)]
    columns = columns_of(form)[0]
    write_both_ways(caches, **content_and_rotary(tokens(dtype, 2, 4, sum(columns)), columns), **PLACEMENTS[placement]())
    assert reference.dequantize_latent(**caches[0]).isfinite().any()


@pytest.mark.parametrize("form", FORMATS[:4])
@pytest.mark.parametrize("columns", [(512, 0), (256, 64)], ids=str)
def test_other_sizes_and_ragged_rows(device, dtype, form, columns):
    caches = [empty_cache(form, dtype, 3, 8, columns) for _ in range(2)]
    new = content_and_rotary(tokens(dtype, 1, 7, sum(columns)), columns)
    write_both_ways(caches, **new, positions=ints([1, 0, 5]), row_offsets=ints([1, 3, 3, 6]))


@pytest.mark.parametrize("form", FORMATS)
def test_any_alignment(device, dtype, form):
    def shifted(cache):
        return {name: misaligned(part) for name, part in cache.items()}

    caches, columns = [relaid(empty_cache(form, dtype, 2, 8), shifted) for _ in range(2)], columns_of(form)[0]
    new = content_and_rotary(misaligned(tokens(dtype, 2, 3, sum(columns))), columns)
    write_both_ways(caches, **new, positions=ints([0, 4]))


def test_one_scale_may_cover_a_whole_token(device, dtype):
    caches = [empty_cache("float8", dtype, 1, 8) | {"kv_scale": torch.zeros(1, 8)} for _ in range(2)]
    write_both_ways(caches, *tokens(dtype, 1, 5, 576).split(512, -1), positions=ints([2]))


def test_a_656_byte_token(device):
    content = torch.tensor([448.0, 896, -224, 0]).repeat_interleave(128)[None, None].bfloat16()
    content[0, 0, 1:3] = torch.tensor([INF, NAN])
    cache = torch.zeros(1, 1, 656, dtype=torch.uint8)
    samebits.mla_write(cache.view(FLOAT8), content, torch.full((1, 1, 64), 1.5).bfloat16(), ints([0]))
    token = cache.flatten()
    assert token[[0, 1, 2, 128, 256, 384]].tolist() == [0x7E, 0x7E, 0x7F, 0x7E, 0xFE, 0]
    assert token[512:528].view(torch.float32).tolist() == [1, 2, 0.5, torch.finfo(torch.float32).tiny]
    assert (token[528:].view(torch.bfloat16) == 1.5).all()


def test_the_three_parts_may_share_one_buffer(device):
    buffer = torch.zeros(2, 8, 656, dtype=torch.uint8)
    shared = {
        "kv_cache": buffer[..., :512].view(FLOAT8),
        "kv_scale": buffer[..., 640:644].view(torch.float32)[..., 0],
        "rope_cache": buffer[..., 512:640].view(torch.bfloat16),
    }
    apart = {name: bits(part).clone().view(part.dtype) for name, part in shared.items()}
    write_both_ways([shared, apart], *tokens(torch.bfloat16, 2, 8, 576).split(512, -1), positions=ints([0, 0]))
    q = torch.randn(2, 4, 1, 576).bfloat16()
    assert_same_bits(*(samebits.mla_attention(q, **cache, scale=0.01) for cache in (shared, apart)))
