"""The FlashMLA adapter against a float64 statement of what FlashMLA documents."""

import inspect
import re

import pytest
import torch

import samebits
from samebits.integrations import _checks
from samebits.integrations.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata
from support import INF, NAN, assert_accurate, assert_same_bits, capture, ints

HEADS, PAGE = 6, 64


def plain_mla(q, keys, sink, scale):
    """One row, in its inputs' dtype: q [Hq, D] over keys [L, Hkv, D]."""
    keys = keys.repeat_interleave(HEADS // keys.shape[1], 1)
    scores = torch.einsum("hd,lhd->hl", q, keys) * (scale or q.shape[1] ** -0.5)
    lse = scores.logsumexp(-1)
    out = torch.einsum("hl,lhd->hd", scores.softmax(-1), keys[..., :512])
    if len(keys) == 0:
        return out, -lse
    return out if sink is None else out * (lse - sink).sigmoid()[:, None].to(q.dtype), lse


def assert_rows(results, q, keys_of, sink=None, scale=None):
    out, lse = results
    assert (out.shape, lse.shape, lse.dtype) == ((*q.shape[:3], 512), (len(q), HEADS, q.shape[1]), torch.float32)
    for b in range(q.shape[0]):
        for row in range(q.shape[1]):
            keys = keys_of(b, row)
            exact = plain_mla(q[b, row].double(), keys.double(), sink, scale)
            assert_accurate(out[b, row], exact[0], plain_mla(q[b, row], keys.to(q.dtype), sink, scale)[0])
            # A GPU rounds what it dequantises to the queries' dtype.
            want_lse = (
                plain_mla(q[b, row].double(), keys.to(q.dtype).double(), sink, scale)[1] if q.is_cuda else exact[1]
            )
            torch.testing.assert_close(lse[b, :, row].double(), want_lse, atol=2e-5, rtol=1e-6)


def float8_cache(pages):
    """Tokens laid out byte by byte, and the values [slots, 1, 576] that they hold."""
    codes = (torch.randn(pages * PAGE, 4, 128) * 50).to(torch.float8_e4m3fn)
    scales, rotary = torch.rand(pages * PAGE, 4, 1) / 50 + 0.01, torch.randn(pages * PAGE, 64).bfloat16()
    tokens = torch.cat([part.flatten(1).view(torch.uint8) for part in (codes, scales, rotary)], 1)
    values = torch.cat([(codes.double() * scales).flatten(1), rotary.double()], 1)
    return tokens.view(pages, PAGE, 1, 656), values[:, None]


def v4_cache(pages):
    """The same for DeepSeek-V4's format, whose pages end in padding. Its values are [slots, 1, 512]."""
    codes = (torch.randn(pages, PAGE, 7, 64) * 50).to(torch.float8_e4m3fn)
    exponents, rotary = torch.randint(119, 123, (pages, PAGE, 8)), torch.randn(pages, PAGE, 64).bfloat16()
    rows = torch.cat([part.flatten(2).view(torch.uint8) for part in (codes, rotary)], 2)
    stored = torch.cat([rows.flatten(1), exponents.byte().flatten(1), torch.full((pages, 64), 255).byte()], 1)
    values = torch.cat([(codes.double() / 2 ** (127 - exponents[..., :7, None])).flatten(2), rotary.double()], 2)
    return stored[:, : PAGE * 584].view(pages, PAGE, 1, 584), values.view(-1, 1, 512)


def test_the_signature_is_flash_mlas():
    names = """q k_cache block_table cache_seqlens head_dim_v tile_scheduler_metadata num_splits softmax_scale causal
        is_fp8_kvcache indices attn_sink extra_k_cache extra_indices_in_kvcache topk_length extra_topk_length
        enable_batch_invariant"""
    parameters = inspect.signature(flash_mla_with_kvcache).parameters
    assert list(parameters) == names.split()
    assert [each.default for each in parameters.values()][6:] == [None, None, False, False, *[None] * 6, False]
    parameters = inspect.signature(flash_mla_sparse_fwd).parameters
    assert list(parameters) == ["q", "kv", "indices", "sm_scale", "d_v", "attn_sink", "topk_length"]
    assert [each.default for each in parameters.values()][4:] == [512, None, None]


@pytest.mark.parametrize("kv_heads", [1, 3])
@pytest.mark.parametrize("causal", [False, True])
def test_dense(device, dtype, kv_heads, causal):
    lens, q = [150, 0, 2], torch.randn(3, 3, HEADS, 576).to(dtype)
    cache, table = torch.full((9, PAGE, kv_heads, 576), NAN, dtype=dtype), torch.randperm(9).view(3, 3).int()
    slots = (table[..., None] * PAGE + torch.arange(PAGE)).flatten(1)
    for b, length in enumerate(lens):
        cache.flatten(0, 1)[slots[b, :length]] = torch.randn(length, kv_heads, 576).to(dtype)
    table[1:, 1:] = 2**31 - 1

    metadata = get_mla_metadata(ints(lens), 3 * HEADS // kv_heads, kv_heads)
    for sink in (None, torch.arange(HEADS).float()):
        results = flash_mla_with_kvcache(q, cache, table, ints(lens), 512, *metadata, causal=causal, attn_sink=sink)
        assert_rows(
            results, q, lambda b, row: cache.flatten(0, 1)[slots[b, : max(lens[b] - causal * (2 - row), 0)]], sink
        )


@pytest.mark.parametrize("stored", [torch.uint8, torch.int8, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("with_sink", [False, True], ids=["no sink", "sink"])
@pytest.mark.parametrize("make_cache", [float8_cache, v4_cache])
def test_sparse(device, stored, with_sink, make_cache):
    (cache, values), (extra, extra_values) = map(make_cache, (4, 2))
    q = torch.randn(3, 2, HEADS, values.shape[2]).bfloat16()
    indices, extra_indices = torch.randint(-1, 4 * PAGE, (3, 2, 128)).int(), torch.randint(-1, 99, (3, 2, 9)).int()
    indices[2, 1] = -1
    counts, extra_counts = [128, 0, 70], [9, 4, 0]
    sink = torch.tensor([-INF, -3.0, 2.0, 6.0, 40.0, INF]) if with_sink else None

    def keys_of(b, row):
        own, more = indices[b, row, : counts[b]], extra_indices[b, row, : extra_counts[b]]
        return torch.cat([values[own[own >= 0]], extra_values[more[more >= 0]]])

    results = flash_mla_with_kvcache(
        q, cache.view(stored), None, None, 512, *get_mla_metadata(), 0.05, False, True, indices, sink,
        extra.view(stored), extra_indices, ints(counts), ints(extra_counts),
    )  # fmt: skip
    assert_rows(results, q, keys_of, sink, 0.05)
    assert (results[1][2, :, 1] == INF).all()
    assert not results[0][2, 1].any()


@pytest.mark.parametrize("head_dim", [512, 576])
@pytest.mark.parametrize("in_full", [False, True], ids=["plain", "sink and lengths"])
def test_sparse_prefill(device, dtype, head_dim, in_full):
    q, kv = torch.randn(5, HEADS, head_dim).to(dtype), torch.randn(300, 1, head_dim).to(dtype)
    indices, lengths = torch.randint(-9, 330, (5, 1, 640)).int(), [640, 0, 257, 640, 3] if in_full else [640] * 5
    indices[3] = 300
    sink = torch.tensor([-INF, -3.0, 2.0, 6.0, 40.0, INF]) if in_full else None

    def keys_of(row, _=0):
        used = indices[row, 0, : lengths[row]]
        return kv[used[(used >= 0) & (used < 300)]]

    def run(rows):
        return flash_mla_sparse_fwd(
            q[rows], kv, indices[rows], 0.05, 512, sink, ints(lengths[rows]) if in_full else None
        )

    out, max_logits, lse = results = run(slice(None))
    assert_rows((out[:, None], lse[..., None]), q[:, None], keys_of, sink, 0.05)
    assert (max_logits.shape, max_logits.dtype) == ((5, HEADS), torch.float32)
    for row in range(5):
        scores = torch.nn.functional.pad(q[row].double() @ keys_of(row)[:, 0].double().T * 0.05, (0, 1), value=-INF)
        torch.testing.assert_close(max_logits[row].double(), scores.amax(-1), atol=2e-5, rtol=1e-6)
        assert_same_bits(run(slice(row, row + 1)), [part[row : row + 1] for part in results])
    assert not out[3].any()


def test_sparse_prefill_of_nothing(device):
    for rows, keys, topk in [(0, 4, 2), (2, 0, 2), (2, 4, 0)]:
        q, kv = torch.ones(rows, HEADS, 512).half(), torch.ones(keys, 1, 512).half()
        results = flash_mla_sparse_fwd(q, kv, torch.zeros(rows, 1, topk).int(), 1.0)
        assert_same_bits(results, (q * 0, torch.full((rows, HEADS), -INF), torch.full((rows, HEADS), INF)))


def test_sparse_prefill_compiles(device):
    q, kv, indices = torch.randn(3, HEADS, 512).half(), torch.randn(9, 1, 512).half(), torch.randint(9, (3, 1, 4))
    arguments = q, kv, indices, 0.05, 512, torch.randn(HEADS), ints([4, 0, 1])
    torch.compiler.reset()
    compiled = torch.compile(flash_mla_sparse_fwd, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(*arguments), flash_mla_sparse_fwd(*arguments))


def test_sparse_calls_ignore_the_dense_arguments(device):
    q, cache = torch.randn(1, 2, HEADS, 576).half(), torch.randn(2, PAGE, 1, 576).half()
    indices = ints([[[3, 100, -1], [127, 127, 0]]])
    out, _ = flash_mla_with_kvcache(q, cache, ints([[1]]), ints([0]), 512, None, indices=indices)
    want = samebits.mla_attention(q.transpose(1, 2), cache[:, :, 0], scale=576**-0.5, indices=indices)
    assert_same_bits(out, want.transpose(1, 2))


def test_drafts_and_tuning_change_no_bit(device, dtype):
    q, (cache, _) = torch.randn(1, 4, HEADS, 576).to(dtype), float8_cache(3)
    options = {"causal": True, "is_fp8_kvcache": True, "attn_sink": torch.randn(HEADS)}
    out, lse = flash_mla_with_kvcache(q, cache, ints([[2, 0, 1]]), ints([130]), 512, None, **options)
    for row in range(4):
        one, tuning = slice(row, row + 1), (ints([[row] * 8]), ints([0, row]))
        step = flash_mla_with_kvcache(q[:, one], cache, ints([[2, 0, 1]]), ints([127 + row]), 512, *tuning, **options)
        assert_same_bits(step, (out[:, one], lse[..., one]))


def test_one_graph_serves_every_length(cuda):
    lens, results = ints([1]), []
    arguments = torch.randn(1, 1, HEADS, 576).half(), torch.randn(2, PAGE, 1, 576).half(), ints([[1, 0]]), lens, 512
    flash_mla_with_kvcache(*arguments, None)
    graph = capture(lambda: results.append(flash_mla_with_kvcache(*arguments, None)))
    lens.fill_(100)
    graph.replay()
    assert_same_bits(results[0], flash_mla_with_kvcache(*arguments, None))


def test_the_layers_of_a_step_check_its_lengths_once(device, monkeypatch):
    checks, check = [], _checks._check_values
    monkeypatch.setattr(_checks, "_check_values", lambda *arguments: checks.append(check(*arguments)))
    q, table, lens, metadata = torch.ones(1, 1, HEADS, 576), ints([[1, 0]]), ints([5]), get_mla_metadata()

    def layer(pages=2, lens=lens):
        flash_mla_with_kvcache(q, torch.ones(pages, 4, 1, 576), table, lens, 512, *metadata)

    for _ in range(3):
        layer()
    assert len(checks) == 1
    with pytest.raises(RuntimeError, match="block_table needs values from 0 to 0"):
        layer(pages=1)
    with pytest.raises(RuntimeError, match="block_table has room for 8 tokens"):
        layer(lens=ints([9]))
    for tensor, message in ((table, "block_table needs values"), (lens, "block_table has room")):
        layer()
        tensor += 4
        for _ in range(2):
            with pytest.raises(RuntimeError, match=message):
                layer()
        tensor -= 4
    with torch.inference_mode():
        uncounted = ints([5])
        layer(lens=uncounted)
        with pytest.raises(RuntimeError, match="block_table has room"):
            layer(lens=uncounted.add_(4))


def test_a_compiled_call_checks_its_lengths_each_time(device):
    arguments = torch.randn(1, 1, HEADS, 576).half(), torch.randn(2, PAGE, 1, 576).half(), ints([[1, 0]])
    torch.compiler.reset()
    compiled = torch.compile(flash_mla_with_kvcache, fullgraph=True, backend="aot_eager")
    full = *arguments, ints([2 * PAGE]), 512, *get_mla_metadata()
    assert_same_bits(compiled(*full), flash_mla_with_kvcache(*full))
    with pytest.raises(RuntimeError, match="block_table has room for 128 tokens"):
        compiled(*arguments, ints([2 * PAGE + 1]), 512, None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"block_table": None}, "needs block_table and cache_seqlens, or indices"),
        (lambda: {"topk_length": ints([1])}, "topk_length and the extra_ arguments need indices"),
        (lambda: {"indices": ints([[[0]]]), "causal": True}, "indices need causal=False"),
        (lambda: {"indices": ints([[[0]]]), "k_cache": torch.ones(1, 4, 2, 576)}, "indices need caches with one head"),
        (lambda: {"k_cache": torch.ones(1, 4, 4, 576)}, "a multiple of k_cache's 4, got 6"),
        (lambda: {"is_fp8_kvcache": True}, "is_fp8_kvcache is True, and k_cache has dtype torch.float32"),
        (
            lambda: {"is_fp8_kvcache": True, "k_cache": torch.ones(1, 4, 1, 528, dtype=torch.uint8)},
            "a float8 k_cache needs 656 or 584 bytes a token, got 528",
        ),
        (lambda: {"attn_sink": torch.ones(1)}, "attn_sink needs shape [6], got [1]"),
        (lambda: {"attn_sink": ints([1] * HEADS)}, "attn_sink needs a floating dtype"),
        (lambda: {"cache_seqlens": ints([5])}, "block_table has room for 4 tokens a sequence, got cache_seqlens 5"),
        (lambda: {"cache_seqlens": ints([-1])}, "cache_seqlens needs values of 0 or more, got -1"),
        (lambda: {"cache_seqlens": ints([1, 1])}, "cache_seqlens needs shape [1], got [2]"),
        (lambda: {"block_table": ints([[1]])}, "block_table needs values from 0 to 0 where it is used, got 1"),
        (lambda: {"block_table": ints([0])}, "block_table needs shape [1, max_pages], got [1]"),
        (lambda: {"k_cache": torch.ones(1, 4, 1, 576).half()}, "kv_cache needs"),
        (lambda: {"k_cache": torch.ones(1, 4, 1, 512)}, "kv_cache needs"),
        (lambda: {"head_dim_v": 576}, "value_dim needs to be 256 or 512"),
        (lambda: {"indices": ints([[[0], [1]]])}, "indices needs"),
        (lambda: {"indices": ints([[[0]]]), "topk_length": ints([1, 1])}, "topk_length needs shape [1], got [2]"),
        (lambda: {"indices": ints([[[0]]]), "topk_length": torch.ones(1)}, "topk_length needs dtype int32 or int64"),
        (lambda: {"indices": ints([[[0]]]), "extra_k_cache": torch.ones(1, 4, 1, 576)}, "extra_indices_in_kvcache"),
        (lambda: {"indices": ints([[[0]]]), "extra_indices_in_kvcache": ints([[[0]]])}, "both extra_k_cache"),
        (lambda: {"indices": ints([[[0]]]), "extra_topk_length": ints([1])}, "both extra_k_cache"),
    ],
)
def test_bad_calls(device, change, message):
    good = {"q": torch.ones(1, 1, HEADS, 576), "k_cache": torch.ones(1, 4, 1, 576), "head_dim_v": 512}
    good |= {"block_table": ints([[0]]), "cache_seqlens": ints([2]), "tile_scheduler_metadata": None}
    with pytest.raises(RuntimeError, match=re.escape(message)):
        flash_mla_with_kvcache(**good | change())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"q": torch.ones(1, 2, HEADS, 512)}, "q needs shape [rows, heads, D], got [1, 2, 6, 512]"),
        (lambda: {"kv": torch.ones(4, 2, 512)}, "kv needs shape [keys, 1, 512], got [4, 2, 512]"),
        (lambda: {"kv": torch.ones(4, 1, 512).half()}, "q and kv need one dtype of 16 or 32 bits"),
        (lambda: {"indices": ints([[[0], [1]]])}, "indices needs shape [2, 1, topk], got [1, 2, 1]"),
        (lambda: {"topk_length": ints([[1], [1]])}, "topk_length needs shape [2], got [2, 1]"),
        (lambda: {"attn_sink": torch.ones(1)}, "attn_sink needs shape [6], got [1]"),
        (lambda: {"d_v": -1}, "d_v needs to be 256 or 512, got -1"),
    ],
)
def test_bad_prefill_calls(device, change, message):
    good = {"q": torch.ones(2, HEADS, 512), "kv": torch.ones(4, 1, 512), "indices": ints([[[0]], [[1]]]), "sm_scale": 1}
    with pytest.raises(RuntimeError, match=re.escape(f"flash_mla_sparse_fwd: {message}")):
        flash_mla_sparse_fwd(**good | change())
