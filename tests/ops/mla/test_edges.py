"""MLA at the edges of pages, tiles and caches, where other decode kernels have had faults."""

import pytest
import torch

import samebits
from attention_cases import random_case
from mla_cases import FORMATS, columns_of, content_and_rotary, dense_case, empty_cache
from support import INF, NAN, assert_same_bits, ints


@pytest.mark.parametrize("page_size", [1, 16, 24, 256])
def test_page_sizes(device, dtype, page_size):
    case = dense_case(dtype, [page_size - 1, page_size, page_size + 1], heads=4)
    paged = case.paged(page_size)
    used = torch.arange(paged["block_table"].shape[1]) * page_size < case["seq_lens"][:, None]
    assert_same_bits(paged.run(block_table=paged["block_table"].where(used, -1)), case.run())


@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize("form", ["plain", "float8"])
def test_dead_slots(device, dtype, length, form):
    cache = empty_cache(form, dtype, 1, 200)["kv_cache"]
    cache[:, 100 : 100 + length] = 2
    q = torch.zeros(1, 4, 1, 576, dtype=dtype)
    assert (samebits.mla_attention(q, cache[:, 100:], ints([length]), scale=1.0) == 2).all()
    assert (samebits.mla_attention(q, cache, ints([100 + length]), scale=1.0, window=length) == 2).all()


def test_the_last_draft_rows_value_is_nan(device, dtype):
    case, latent = random_case(dtype, [70], 4), dense_case(dtype, [70], 4)
    case.v[:, :, 69] = latent["kv_cache"][:, 69] = NAN
    for call in (case, latent):
        out = call.run()[0]
        assert out[:, :, 3].isnan().all()
        assert out[:, :, :3].isfinite().all()
        assert_same_bits(out[:, :, :3], torch.cat([call.decode_step(row).run()[0] for row in range(3)], 2))


def test_empty_rows(device, dtype):
    case = dense_case(dtype, [5, 0, 700, 0], heads=4)
    for way in case.ways():
        out, lse = case.run(**way)
        assert_same_bits(out[1::2], torch.zeros_like(out[1::2]))
        assert (lse[1::2] == -INF).all()
        for sequence in (0, 2):
            assert_same_bits(case.alone(sequence).run(), (out[None, sequence], lse[None, sequence]))


@pytest.mark.parametrize("position", [60, 250, 1020])
def test_verify_rows_across_tile_edges(device, dtype, position):
    longest = dense_case(dtype, [position + 16], 16, 2)
    steps = torch.cat([longest.decode_step(row).run()[0] for row in range(16)], 2)
    for rows in range(1, 17):
        verify = longest.part(rows=slice(rows)).changed(seq_lens=ints([position + rows]))
        assert_same_bits(verify.run()[0], steps[:, :, :rows])


def test_fused_and_latent_writes_out_of_range(device, dtype):
    buffer, latents = torch.zeros(2, 1, 2, 48, 8, dtype=dtype), torch.zeros(1, 48, 576, dtype=dtype)
    for position, count in ((-1, 1), (30, 4)):
        rows, tokens = torch.ones(1, 2, count, 8, dtype=dtype), torch.ones(1, count, 576, dtype=dtype)
        samebits.rope_kv_write(*buffer[:, :, :, 8:40], rows, rows, rows, ints([position]), torch.zeros(4))
        samebits.mla_write(latents[:, 8:40], *tokens.split(512, -1), ints([position]))
    for cache in (buffer, latents):
        want = torch.zeros_like(cache)
        want[..., 38:40, :] = 1
        assert_same_bits(cache, want)


@pytest.mark.parametrize("form", FORMATS)
def test_padded_graph_batch(device, dtype, form, monkeypatch):
    monkeypatch.setenv("SAMEBITS_CHECK", "1")
    case = dense_case(dtype, [40, 0], heads=4, form=form).paged(16)
    case["block_table"][1] = case["block_table"][0]
    cache = {name: case[name] for name in ("kv_cache", "kv_scale", "rope_cache") if name in case.arguments}
    before = [tensor.clone() for tensor in cache.values()]
    columns = columns_of(form)[0]
    new = content_and_rotary(torch.ones(2, 1, sum(columns), dtype=dtype), columns)
    samebits.mla_write(**new, slots=ints([[-1], [-1]]), block_table=case["block_table"], **cache)
    assert_same_bits(list(cache.values()), before)
    assert (case.run()[0][1] == 0).all()
