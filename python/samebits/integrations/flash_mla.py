"""FlashMLA's decoding interface, on samebits' kernels."""

import torch
from torch import Tensor

from samebits.integrations._checks import CallError, checked_lengths, require_table
from samebits.integrations._layout import heads_first, peers_lse
from samebits.ops.attention import merge_attention
from samebits.ops.mla import mla_attention

__all__ = ["flash_mla_with_kvcache", "get_mla_metadata"]

_OP = "flash_mla_with_kvcache"
_FLOAT8_TOKEN_BYTES = 656
_LARGEST_SINK = 1e30  # outweighs any score, as +inf does, and can be subtracted from itself


def _latents(name: str, cache: Tensor, is_fp8_kvcache: bool) -> Tensor:
    """The cache as `[pages, Hkv, page_size, D or bytes]`."""
    cache = heads_first(_OP, name, cache)
    if is_fp8_kvcache != (cache.element_size() == 1):
        raise CallError(f"{_OP}: is_fp8_kvcache is {is_fp8_kvcache}, and {name} has dtype {cache.dtype}")
    if is_fp8_kvcache and cache.shape[3] != _FLOAT8_TOKEN_BYTES:
        raise CallError(f"{_OP}: a float8 {name} needs {_FLOAT8_TOKEN_BYTES} bytes a token, got {cache.shape[3]}")
    return cache.view(torch.uint8) if cache.dtype == torch.int8 else cache


def _with_sink(out: Tensor, lse: Tensor, sink: Tensor) -> Tensor:
    """Joins the sink afterwards, as a part whose value is zero: it cannot be taken out of an LSE that holds it."""
    if sink.shape != lse.shape[1:2]:
        raise CallError(f"{_OP}: attn_sink needs shape [{lse.shape[1]}], got {list(sink.shape)}")
    if not sink.is_floating_point():
        raise CallError(f"{_OP}: attn_sink needs a floating dtype, got {sink.dtype}")
    joined, keys = torch.empty_like(out), out.transpose(1, 2)
    nothing = out.new_zeros(out.shape[3]).expand_as(keys)
    logits = sink.float().clamp(max=_LARGEST_SINK)[:, None].expand_as(lse)
    merge_attention([keys, nothing], [lse, logits], out=joined.transpose(1, 2))
    return joined


def get_mla_metadata(*_: object, **__: object) -> tuple[None, None]:
    """Takes any arguments, and returns placeholders for `tile_scheduler_metadata` and `num_splits`.

    Our kernel makes its schedule from the lengths on each call, so nothing has to be kept or refreshed.
    """
    return None, None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Latent attention from `q [B, n, Hq, D]`. Returns `out [B, n, Hq, head_dim_v]` and float32 `lse [B, Hq, n]`.

    `lse` leaves the sink out, and is `+inf` for a row with no keys. A dense call checks its lengths and pages, which
    waits for the device, unless a CUDA graph is being captured.

    Args:
        k_cache: `[pages, page_size, Hkv, D]`; with `is_fp8_kvcache`, 656 bytes in place of `D`.
        block_table, cache_seqlens: `[B, max_pages]`, and `[B]` with the `n` new keys counted. Unused with `indices`.
        head_dim_v: how many of a key's first columns are its value.
        tile_scheduler_metadata, num_splits: change nothing.
        softmax_scale: `None` is `1 / sqrt(D)`.
        causal: the last row stands at the last key, and no row sees past its own. Not with `indices`.
        indices: `[B, n, topk]`, for sparse attention with one KV head: `page * page_size + offset`, or -1.
        attn_sink: `[Hq]`, one more logit in each head's denominator.
        extra_k_cache, extra_indices_in_kvcache: a second cache and its indices, whose keys join the same softmax.
        topk_length, extra_topk_length: `[B]`, how many of each row's indices are used.
    """
    q, cache = heads_first(_OP, "q", q), _latents("k_cache", k_cache, is_fp8_kvcache)
    extra = None if extra_k_cache is None else _latents("extra_k_cache", extra_k_cache, is_fp8_kvcache)
    (batch, heads, rows, head_dim), kv_heads = q.shape, cache.shape[1]
    if kv_heads == 0 or heads % kv_heads != 0:
        raise CallError(f"{_OP}: q needs a head count that is a multiple of k_cache's {kv_heads}, got {heads}")
    if indices is None:
        if block_table is None or cache_seqlens is None:
            raise CallError(f"{_OP}: needs block_table and cache_seqlens, or indices")
        if any(each is not None for each in (extra, extra_indices_in_kvcache, topk_length, extra_topk_length)):
            raise CallError(f"{_OP}: topk_length and the extra_ arguments need indices, got none")
        require_table(_OP, block_table, batch)
        pages, page_size = cache.shape[0], cache.shape[2]
        cache_seqlens = checked_lengths(_OP, "block_table", cache_seqlens, batch, pages, page_size, table=block_table)
    else:
        if causal:
            raise CallError(f"{_OP}: indices need causal=False, got causal=True")
        if kv_heads != 1 or (extra is not None and extra.shape[1] != 1):
            raise CallError(f"{_OP}: indices need caches with one head")
        block_table = cache_seqlens = None

    out, lse = q.new_empty((batch, rows, heads, head_dim_v)), q.new_empty((batch, heads, rows), dtype=torch.float32)
    group = heads // kv_heads
    for kv_head in range(kv_heads):
        own = slice(kv_head * group, (kv_head + 1) * group)
        mla_attention(
            q[:, own], cache[:, kv_head], cache_seqlens, block_table=block_table, causal=causal, value_dim=head_dim_v,
            scale=head_dim**-0.5 if softmax_scale is None else softmax_scale, indices=indices, index_counts=topk_length,
            extra_cache=None if extra is None else extra[:, 0], extra_indices=extra_indices_in_kvcache,
            extra_index_counts=extra_topk_length, out=out.transpose(1, 2)[:, own], lse=lse[:, own],
        )  # fmt: skip
    return out if attn_sink is None else _with_sink(out, lse, attn_sink), peers_lse(lse)
