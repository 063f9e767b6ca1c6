"""`flash_attn_with_kvcache` against a float64 statement of what FlashAttention 2 documents."""

import inspect
import itertools
import re

import pytest
import torch

import samebits
from flash_reference import plain_attention
from samebits.integrations.flash_attn import flash_attn_with_kvcache
from support import INF, NAN, assert_accurate, assert_same_bits, capture, ints

HEADS, KV_HEADS, DIM, CAPACITY, PAGE = 6, 2, 48, 256, 32


def rotated(x, cos, sin, interleaved):
    """x [n, heads, D] as complex numbers, times cos + i sin [n or 1, pairs]."""
    pairs = cos.shape[1]
    real = torch.arange(pairs) * (2 if interleaved else 1)
    imaginary = real + (1 if interleaved else pairs)
    turn = torch.complex(cos.double(), sin.double())[:, None]
    product = torch.complex(x[..., real].double(), x[..., imaginary].double()) * turn
    x = x.clone()
    x[..., real], x[..., imaginary] = product.real.to(x.dtype), product.imag.to(x.dtype)
    return x


def check(dtype, lens, rows, new, placement="plain", rotary=None, leftpad=None, alibi=None, **options):
    """Runs one call on caches whose dead slots hold NaN, and checks its results and the whole of both caches."""
    batch, starts = len(lens), leftpad or [0] * len(lens)
    q = torch.randn(batch, rows, HEADS, DIM).to(dtype)
    added = torch.randn(2, batch, new, KV_HEADS, DIM).to(dtype)
    arguments = {"cache_seqlens": ints(lens), "cache_leftpad": leftpad and ints(leftpad), **options}
    if new:
        arguments |= {"k": added[0], "v": added[1]}
    if rotary:
        angles = torch.rand(CAPACITY, 16) * 6
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        arguments |= {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": rotary == "pairs"}
    slopes = None if alibi is None else torch.rand(alibi) / 3

    size = PAGE if placement == "paged" else CAPACITY
    caches = torch.full((2, (batch + 2) * CAPACITY // size, size, KV_HEADS, DIM), NAN, dtype=dtype)
    table = torch.arange(batch) if placement == "plain" else torch.randperm(caches.shape[1])
    table = table[: batch * CAPACITY // size].view(batch, -1).int()
    arguments |= {"plain": {}, "indexed": {"cache_batch_idx": table[:, 0]}, "paged": {"block_table": table}}[placement]
    slots = (table[..., None] * size + torch.arange(size)).flatten(1)
    for b, (start, length) in enumerate(zip(starts, lens, strict=True)):
        caches.flatten(1, 2)[:, slots[b, start:length]] = torch.randn(2, length - start, KV_HEADS, DIM).to(dtype)
    expected = caches.clone().flatten(1, 2)

    out, lse = flash_attn_with_kvcache(q, *caches, alibi_slopes=slopes, return_softmax_lse=True, **arguments)
    assert out.is_contiguous()
    for b, (start, length) in enumerate(zip(starts, lens, strict=True)):
        query, fresh = q[b], added[:, b].clone()
        if rotary:
            advances = options.get("causal") or options.get("window_size", (-1, -1)) != (-1, -1)
            at = slice(length, length + (rows if advances else 1))
            query = rotated(query, cos[at], sin[at], rotary == "pairs")
            fresh[0] = rotated(fresh[0], cos[length : length + new], sin[length : length + new], rotary == "pairs")
        expected[:, slots[b, length : length + new]] = fresh
        inputs = query, *expected[:, slots[b, start : length + new]]
        own = None if slopes is None else slopes.expand(batch, -1)[b]
        exact = plain_attention(*(each.double() for each in inputs), slopes=own, **options)
        assert_accurate(out[b], exact[0], plain_attention(*inputs, slopes=own, **options)[0])
        torch.testing.assert_close(lse[b].double(), exact[1], atol=1e-4 if dtype == torch.float32 else 2e-2, rtol=0)
    step = torch.finfo(dtype).eps if rotary else 0
    torch.testing.assert_close(caches.flatten(1, 2), expected, atol=4 * step, rtol=0, equal_nan=True)


def test_the_signature_is_flash_attention_2s():
    defaults = {name: each.default for name, each in inspect.signature(flash_attn_with_kvcache).parameters.items()}
    optional = "k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table softmax_scale"
    assert list(defaults.items()) == [
        *((name, inspect.Parameter.empty) for name in ("q", "k_cache", "v_cache")),
        *((name, None) for name in optional.split()),
        ("causal", False), ("window_size", (-1, -1)), ("softcap", 0.0), ("rotary_interleaved", True),
        ("alibi_slopes", None), ("num_splits", 0), ("return_softmax_lse", False),
    ]  # fmt: skip


@pytest.mark.parametrize("placement", ["plain", "indexed", "paged"])
@pytest.mark.parametrize(("rows", "new"), [(1, 0), (1, 1), (5, 5), (7, 3), (2, 70)])
def test_appending_to_each_kind_of_cache(device, dtype, placement, rows, new):
    check(dtype, [130, 0, 62], rows, new, placement, causal=True)
    check(dtype, [130, 9, 62], rows, new, placement, leftpad=[67, 9, 0], softmax_scale=0.3)


@pytest.mark.parametrize("window_size", [(-1, -1), (0, 0), (4, -1), (-1, 0), (-1, 1), (70, 3), (900, 900)], ids=str)
@pytest.mark.slow
def test_windows_with_alibi_and_softcap(device, dtype, window_size):
    for causal, rows, alibi in itertools.product((False, True), (1, 6), (None, (HEADS,), (3, HEADS))):
        softcap = 2.0 if alibi == (HEADS,) else 0.0
        check(dtype, [140, 3, 0], rows, 0, alibi=alibi, causal=causal, window_size=window_size, softcap=softcap)


@pytest.mark.parametrize("rotary", ["pairs", "halves"])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (20, -1)}], ids=["full", "causal", "local"])
def test_rotary(device, dtype, rotary, options):
    check(dtype, [100, 0, CAPACITY - 4], 4, 4, "paged", rotary, **options)
    check(dtype, [100, 30], 3, 5, "indexed", rotary, leftpad=[7, 30], alibi=(HEADS,), **options)


def test_a_windows_bounds_are_inclusive(device):
    values = torch.arange(10.0).view(1, 10, 1, 1)
    out = flash_attn_with_kvcache(torch.zeros(1, 3, 1, 1), values, values, window_size=(2, 1))
    assert out.flatten().tolist() == [6.5, 7.5, 8.0]


def test_drafts_and_tuning_change_no_bit(device, dtype):
    q, (k, v) = torch.randn(2, 5, HEADS, DIM).to(dtype), torch.randn(2, 2, 5, KV_HEADS, DIM).to(dtype)
    caches, tables = torch.randn(2, 2, 2, CAPACITY, KV_HEADS, DIM).to(dtype), torch.randn(2, CAPACITY, 11).to(dtype)
    caches[1] = caches[0]
    verified = flash_attn_with_kvcache(q, *caches[0], k, v, *tables, 61, causal=True)
    for row in range(5):
        query, *added = (each[:, row : row + 1] for each in (q, k, v))
        step = flash_attn_with_kvcache(query, *caches[1], *added, *tables, 61 + row, num_splits=row)
        assert_same_bits(step, verified[:, row : row + 1])
    assert_same_bits(caches[1], caches[0])


def test_it_compiles_whole(device):
    q, (k, v) = torch.randn(2, 3, HEADS, DIM), torch.randn(2, 2, 3, KV_HEADS, DIM)
    caches, tables = [torch.randn(2, CAPACITY, KV_HEADS, DIM) for _ in "kv"], torch.randn(2, CAPACITY, 8)
    copies = [cache.clone() for cache in caches]
    torch.compiler.reset()
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    rest = k, v, *tables, ints([5, 99])
    assert_same_bits(compiled(q, *copies, *rest, causal=True), flash_attn_with_kvcache(q, *caches, *rest, causal=True))
    assert_same_bits(copies, caches)


@pytest.mark.parametrize("paged", [False, True], ids=["plain", "paged"])
def test_one_graph_serves_every_length(cuda, paged):
    q, cache = torch.randn(2, 1, HEADS, DIM).half(), torch.randn(2, 2, CAPACITY, KV_HEADS, DIM).half()
    lens, results = ints([1, 1]), []
    arguments = q, *cache, q[:, :, :2], q[:, :, 2:4], *torch.randn(2, CAPACITY, 8).half(), lens
    arguments += (None, None, ints([[1], [0]]) if paged else None)
    graph = capture(lambda: results.append(flash_attn_with_kvcache(*arguments)))
    lens.copy_(ints([200, 0]))
    graph.replay()
    assert_same_bits(results[0], flash_attn_with_kvcache(*arguments))
    assert_same_bits(results[0][1, 0, 0], q[1, 0, 2])


def test_it_is_attention_by_another_name(device):
    q, (k, v) = torch.randn(2, 3, HEADS, 2 * DIM)[..., ::2], torch.randn(2, 2, 90, KV_HEADS, DIM)
    want = samebits.attention(*(each.contiguous().transpose(1, 2) for each in (q, k, v)), causal=False)
    assert_same_bits(flash_attn_with_kvcache(q, k, v), want.transpose(1, 2))


def test_values_of_their_own_head_size(device):
    q, k, v = torch.randn(1, 3, HEADS, DIM), torch.randn(1, 3, KV_HEADS, DIM), torch.randn(1, 3, KV_HEADS, 20)
    out = flash_attn_with_kvcache(q, torch.zeros_like(k), torch.zeros_like(v), k, v, cache_seqlens=0, causal=True)
    assert_same_bits(out, samebits.attention(*(each.transpose(1, 2) for each in (q, k, v))).transpose(1, 2))


def good_call(**changes):
    """Appends one key to each of two sequences, whose caches hold 8 slots."""
    new = torch.ones(2, 1, 2, 16)
    call = {"q": torch.ones(2, 1, 4, 16), "k": new, "v": new, "cache_seqlens": ints([2, 7])}
    return call | {"k_cache": torch.zeros(2, 8, 2, 16), "v_cache": torch.zeros(2, 8, 2, 16)} | changes


def tables(rows=8, dtype=torch.float32):
    return {"rotary_cos": torch.ones(rows, 4, dtype=dtype), "rotary_sin": torch.ones(rows, 4, dtype=dtype)}


def assert_refused(call, message, function=flash_attn_with_kvcache):
    with pytest.raises(RuntimeError, match=re.escape(message)):
        function(**call)
    assert not call["k_cache"].any()
    assert not call["v_cache"].any()


BAD_CALLS = {
    "k and v need each other": lambda: {"v": None},
    "k and v need cache_seqlens": lambda: {"cache_seqlens": None},
    "rotary_cos and rotary_sin need each other": lambda: tables() | {"rotary_sin": None},
    "rotary_cos needs k and v": lambda: tables() | {"k": None, "v": None},
    "need one shape, [8 or more, up to 8], got [7, 4]": lambda: tables(7),
    "need one floating dtype": lambda: tables(dtype=torch.int32),
    "needs block_table or cache_batch_idx": lambda: {"block_table": ints([[0], [1]]), "cache_batch_idx": ints([0, 1])},
    "q needs 4 dimensions": lambda: {"q": torch.ones(2, 4, 16)},
    "q needs at most the 8 rows": lambda: {"q": torch.ones(2, 9, 4, 16)},
    "the same first dimension": lambda: {"k_cache": torch.zeros(3, 8, 2, 16)},
    "cache_seqlens needs shape [2], got [1]": lambda: {"cache_seqlens": ints([1])},
    "cache_leftpad needs shape [2], got [1]": lambda: {"cache_leftpad": ints([1])},
    "cache_batch_idx needs shape [2], got [1]": lambda: {"cache_batch_idx": ints([1])},
    "block_table needs shape [2, max_pages], got [2]": lambda: {"block_table": ints([0, 1])},
    # Values that the ops would clamp.
    "k_cache has room for 8 tokens a sequence, got cache_seqlens 8 and 1": lambda: {"cache_seqlens": ints([2, 8])},
    "k_cache has room for 8 tokens a sequence, got cache_seqlens 9 and 1": lambda: {"cache_seqlens": 9},
    "got cache_seqlens 2147483647 and 1 more": lambda: {"cache_seqlens": ints([2, 2**31 - 1])},
    "cache_seqlens needs values of 0 or more, got -1": lambda: {"cache_seqlens": ints([2, -1])},
    "cache_leftpad needs values of 0 or more, got -1": lambda: {"cache_leftpad": ints([0, -1])},
    "cache_batch_idx needs values from 0 to 1 where it is used, got 2": lambda: {"cache_batch_idx": ints([0, 2])},
    "block_table needs values from 0 to 1 where it is used, got -1": lambda: {
        "block_table": ints([[0, 9], [1, -1]]),
        "cache_seqlens": ints([2, 8]),
    },
    "rotary_cos has room for 8 tokens": lambda: tables() | {"q": torch.ones(2, 2, 4, 16), "causal": True},
    # What only the attention after the write looks at.
    "attention: alibi_slopes needs": lambda: {"alibi_slopes": torch.ones(3)},
    "attention: key_starts needs": lambda: {"cache_leftpad": torch.ones(2)},
    "attention: scale needs": lambda: {"softmax_scale": INF},
    "attention: k_cache needs": lambda: {"q": torch.ones(2, 1, 4, 16).half()},
    "multiple": lambda: {"q": torch.ones(2, 1, 3, 16)},
    "q requires grad": lambda: {"q": torch.ones(2, 1, 4, 16, requires_grad=True)},
    "kv_write: v needs": lambda: {"v": torch.ones(2, 2, 2, 16)},
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_is_refused_before_the_caches_change(device, message):
    flash_attn_with_kvcache(**good_call())
    assert_refused(good_call(**BAD_CALLS[message]()), message)


@pytest.mark.parametrize("as_tensor", [False, True], ids=["int", "tensor"])
@pytest.mark.parametrize(("length", "new"), [(256, 1), (300, 0)])
def test_a_sequence_that_outgrows_its_block_table(device, length, new, as_tensor):
    q, (k_cache, v_cache) = torch.zeros(1, 1, 1, 16).half(), torch.zeros(2, 2, 256, 1, 16).half()
    call = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "block_table": ints([[0]])}
    call |= {"cache_seqlens": ints([length]) if as_tensor else length} | ({"k": q, "v": q + 257} if new else {})
    assert_refused(call, f"block_table has room for 256 tokens a sequence, got cache_seqlens {length}")
    assert (flash_attn_with_kvcache(**call | {"block_table": ints([[0, 1]])}).float() - new).abs().max() < 1e-2


@pytest.mark.parametrize("option", ["window_size", "cache_leftpad"])
def test_pages_that_a_call_does_not_use_may_be_anything(device, option):
    q, caches = torch.randn(1, 2, 1, 16), torch.randn(2, 4, 8, 1, 16)

    def call(table, first_key):
        """The rows stand at keys 18 and 19."""
        value = (18 - first_key, 0) if option == "window_size" else ints([first_key])
        return flash_attn_with_kvcache(q, *caches, cache_seqlens=20, block_table=ints([table]), **{option: value})

    assert_same_bits(call([-1, 1, 2, 99], 8), call([0, 1, 2, 3], 8))
    with pytest.raises(RuntimeError, match="block_table needs values from 0 to 3 where it is used, got -1"):
        call([-1, 1, 2, 99], 7)


def test_a_compiled_call_checks_its_lengths_each_time(device):
    torch.compiler.reset()
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    paged = {"block_table": ints([[1], [0]])}
    assert_same_bits(compiled(**good_call(**paged)), flash_attn_with_kvcache(**good_call(**paged)))
    assert_refused(good_call(**paged, cache_seqlens=ints([2, 8])), "block_table has room for 8 tokens", compiled)
    for length in (1, 2, 3):  # from the second on, torch traces it as a symbol
        ours, eager = (good_call(**paged, cache_seqlens=length) for _ in range(2))
        assert_same_bits(compiled(**ours), flash_attn_with_kvcache(**eager))


def test_a_length_needs_to_be_an_integer():
    with pytest.raises(TypeError, match="integer"):
        flash_attn_with_kvcache(**good_call(cache_seqlens=2.5))
