"""Kinds of fault that other decode kernels have had, for the ops and backends that their own test files leave out."""

import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import samebits
from attention_cases import random_case
from mla_cases import FORMATS, dense_case, empty_cache
from samebits import Decoder
from support import INF, NAN, assert_same_bits, capture, ints
from tiny_models import VOCAB, tiny_model


@pytest.mark.parametrize("page_size", [1, 16, 24, 256])
def test_mla_page_sizes(device, dtype, page_size):
    case = dense_case(dtype, [page_size - 1, page_size, page_size + 1], heads=4)
    paged = case.paged(page_size)
    used = torch.arange(paged["block_table"].shape[1]) * page_size < case["seq_lens"][:, None]
    assert_same_bits(paged.run(block_table=paged["block_table"].where(used, -1)), case.run())


@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize("form", ["plain", "float8"])
def test_mla_dead_slots(device, dtype, length, form):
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


def test_mla_empty_rows(device, dtype):
    case = dense_case(dtype, [5, 0, 700, 0], heads=4)
    for way in case.ways():
        out, lse = case.run(**way)
        assert_same_bits(out[1::2], torch.zeros_like(out[1::2]))
        assert (lse[1::2] == -INF).all()
        for sequence in (0, 2):
            assert_same_bits(case.alone(sequence).run(), (out[None, sequence], lse[None, sequence]))


@pytest.mark.parametrize("position", [60, 250, 1020])
def test_mla_verify_rows_across_tile_edges(device, dtype, position):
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
def test_mla_padded_graph_batch(device, dtype, form, monkeypatch):
    monkeypatch.setenv("SAMEBITS_CHECK", "1")
    case = dense_case(dtype, [40, 0], heads=4, form=form).paged(16)
    case["block_table"][1] = case["block_table"][0]
    cache = {name: case[name] for name in ("kv_cache", "kv_scale", "rope_cache") if name in case.arguments}
    before = [tensor.clone() for tensor in cache.values()]
    content, rotary = torch.ones(2, 1, 576, dtype=dtype).split(512, -1)
    samebits.mla_write(
        content=content, rotary=rotary, slots=ints([[-1], [-1]]), block_table=case["block_table"], **cache
    )
    assert_same_bits(list(cache.values()), before)
    assert (case.run()[0][1] == 0).all()


def test_mla_stale_workspace(cuda):
    small, large = dense_case(torch.bfloat16, [900]), dense_case(torch.bfloat16, [3000] * 6, 4)
    want = small.run()[0]
    out = torch.full_like(want, NAN)
    graph = capture(lambda: samebits.mla_attention(**small.arguments, out=out))
    large.run()
    canaries = [torch.full((size,), 7, dtype=torch.uint8) for size in (small.plan().workspace_bytes, 1 << 24) * 4]
    graph.replay()
    assert_same_bits(out, want)
    assert all((canary == 7).all() for canary in canaries)


def test_each_thread_sees_its_own_values(device):
    """What streams are to a GPU, threads are to the CPU. On a GPU, each thread also has a stream of its own."""

    def calls(index):
        with device, torch.cuda.stream(torch.cuda.Stream() if device.type == "cuda" else None):
            q, latent_q = torch.zeros(1, 8, 1, 64).half(), torch.zeros(1, 2, 1, 576).half()
            k, v, latents = (torch.zeros(shape).half() for shape in [(1, 2, 300, 64)] * 2 + [(1, 300, 576)])
            errors = torch.zeros((), dtype=torch.int64)
            for value in range(index, 400, 2):
                errors += (samebits.attention(q, k, v.fill_(value)) != value).sum()
                errors += (samebits.mla_attention(latent_q, latents.fill_(value), scale=1.0) != value).sum()
            return errors.item()

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(calls, range(2))) == [0, 0]


class FixedDraft:
    def propose(self, prompt_index, tokens, count):
        return [5, 2, 7, 8][:count]


def test_an_end_token_inside_a_draft_that_is_all_accepted(device):
    model = tiny_model()
    with torch.no_grad():  # after 1 the model says 5, 2, 7, 8, 9
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        model.model.norm.weight.fill_(1)
        model.model.embed_tokens.weight.copy_(torch.eye(VOCAB, 96))
        model.lm_head.weight.zero_()
        for token, following in {1: 5, 5: 2, 2: 7, 7: 8, 8: 9}.items():
            model.lm_head.weight[following, token] = 1
    decoder = Decoder.from_transformers(model, device)
    for budget, ends, want in ((5, [], [5, 2, 7, 8, 9]), (9, [2, 3], [5, 2]), (1, [2, 3], [5])):
        [result] = decoder.generate([[1]], budget, FixedDraft(), 4, eos_token_ids=ends)
        assert (result.tokens, result.passes) == (want, 1)


def test_import_from_another_folder_before_torch_reaches_the_gpu(cuda, tmp_path):
    program = f"""
import sys
sys.path.append({str(Path(samebits.__file__).parents[1])!r})
import samebits, torch
print(samebits.linear(torch.ones(3, device="cuda"), torch.ones(1, 3, device="cuda")).item())
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "3.0\n", result.stderr


@pytest.mark.skipif(not shutil.which("nm"), reason="nm is not installed")
def test_a_change_of_torch_version_leaves_no_symbol_missing():
    """Only torch's C interface is stable. `make install-matrix` runs one wheel under two versions."""
    libraries = sorted(Path(samebits.__file__).parent.glob("*.so"))
    needed = subprocess.run(["nm", "-DCu", *libraries], capture_output=True, text=True, check=True).stdout
    assert "aoti_torch_" in needed
    assert re.findall(r".*\b(?:at|c10|torch|caffe2)::.*", needed) == []
