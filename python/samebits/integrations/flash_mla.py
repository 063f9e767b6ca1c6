"""FlashMLA's decoding and sparse prefill interfaces, on samebits' kernels."""

import torch
from torch import Tensor

from samebits.integrations._checks import CallError, LastCheck, checked_lengths, require_table, require_vector
from samebits.integrations._layout import heads_first, peers_lse
from samebits.ops.mla import mla_attention

__all__ = ["flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]

_OP, _PREFILL = "flash_mla_with_kvcache", "flash_mla_sparse_fwd"
_LARGEST_SINK = 1e30  # outweighs any score, as +inf does, and can be subtracted from itself


def _latents(name: str, cache: Tensor, is_fp8_kvcache: bool) -> Tensor:
    """The cache as `[pages, Hkv, page_size, D or bytes]`."""
    cache = heads_first(_OP, name, cache)
    if is_fp8_kvcache != (cache.element_size() == 1):
        raise CallError(f"{_OP}: is_fp8_kvcache is {is_fp8_kvcache}, and {name} has dtype {cache.dtype}")
    if is_fp8_kvcache and cache.shape[3] not in (656, 584):
        raise CallError(f"{_OP}: a float8 {name} needs 656 or 584 bytes a token, got {cache.shape[3]}")
    return cache.view(torch.uint8) if cache.dtype == torch.int8 else cache


def _sinks(op: str, attn_sink: Tensor | None, heads: int) -> Tensor | None:
    if attn_sink is None:
        return None
    require_vector(op, "attn_sink", attn_sink, heads)
    if not attn_sink.is_floating_point():
        raise CallError(f"{op}: attn_sink needs a floating dtype, got {attn_sink.dtype}")
    return attn_sink.float().clamp(max=_LARGEST_SINK)


def _require_lengths(op: str, name: str, lengths: Tensor | None, count: int) -> None:
    require_vector(op, name, lengths, count)
    if lengths is not None and lengths.dtype not in (torch.int32, torch.int64):
        raise CallError(f"{op}: {name} needs dtype int32 or int64, got {lengths.dtype}")


def get_mla_metadata(*_: object, **__: object) -> tuple[LastCheck, None]:
    """Takes any arguments, and returns a `tile_scheduler_metadata` and a `num_splits`.

    Our kernel makes its schedule on each call. The metadata only remembers which lengths and pages were last checked.
    """
    return LastCheck(), None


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
    enable_batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Latent attention from `q [B, n, Hq, D]`. Returns `out [B, n, Hq, head_dim_v]` and float32 `lse [B, Hq, n]`.

    `lse` leaves the sink out, and is `+inf` for a row with no keys. A dense call checks its lengths and pages, which
    waits for the device, unless a CUDA graph is being captured or `tile_scheduler_metadata` has seen them.

    Args:
        k_cache: `[pages, page_size, Hkv, D]`; with `is_fp8_kvcache`, 656 or 584 bytes in place of `D`.
        block_table, cache_seqlens: `[B, max_pages]`, and `[B]` with the `n` new keys counted. Unused with `indices`.
        head_dim_v: how many of a key's first columns are its value.
        tile_scheduler_metadata, num_splits, enable_batch_invariant: change no result.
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
        last = tile_scheduler_metadata if isinstance(tile_scheduler_metadata, LastCheck) else None
        cache_seqlens = checked_lengths(
            _OP, "block_table", cache_seqlens, batch, pages, page_size, table=block_table, last=last
        )
    else:
        if causal:
            raise CallError(f"{_OP}: indices need causal=False, got causal=True")
        if kv_heads != 1 or (extra is not None and extra.shape[1] != 1):
            raise CallError(f"{_OP}: indices need caches with one head")
        if (extra is None) != (extra_indices_in_kvcache is None) or (extra is None and extra_topk_length is not None):
            raise CallError(f"{_OP}: an extra cache needs both extra_k_cache and extra_indices_in_kvcache")
        _require_lengths(_OP, "topk_length", topk_length, batch)
        _require_lengths(_OP, "extra_topk_length", extra_topk_length, batch)
        block_table = cache_seqlens = None

    out, lse = q.new_empty((batch, rows, heads, head_dim_v)), q.new_empty((batch, heads, rows), dtype=torch.float32)
    sinks, results, group = _sinks(_OP, attn_sink, heads), out.transpose(1, 2), heads // kv_heads
    for kv_head in range(kv_heads):
        own = slice(kv_head * group, (kv_head + 1) * group)
        own_q, own_out, own_lse = (q, results, lse) if kv_heads == 1 else (q[:, own], results[:, own], lse[:, own])
        mla_attention(
            own_q, cache.select(1, kv_head), cache_seqlens, block_table=block_table, causal=causal,
            scale=head_dim**-0.5 if softmax_scale is None else softmax_scale, value_dim=head_dim_v, indices=indices,
            index_counts=topk_length, extra_cache=None if extra is None else extra.select(1, 0),
            extra_indices=extra_indices_in_kvcache, extra_index_counts=extra_topk_length,
            sinks=None if sinks is None else sinks[own], lse_omits_sink=sinks is not None, out=own_out, lse=own_lse,
        )  # fmt: skip
    return out, peers_lse(lse)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sparse latent attention from `q [n, Hq, D]`. Returns `out [n, Hq, d_v]`, `max_logits` and `lse`.

    The last two are float32 `[n, Hq]`, in natural units, and leave the sink out. A row with no keys has zeros, `-inf`
    and `+inf`.

    Args:
        kv: `[keys, 1, D]`, in `q`'s dtype. A key's first `d_v` columns are its value.
        indices: `[n, 1, topk]`, each row's keys. One that is negative or past the last key is skipped.
        attn_sink: `[Hq]`, one more logit in each head's denominator.
        topk_length: `[n]`, how many of each row's indices are used.
    """
    if q.ndim != 3:
        raise CallError(f"{_PREFILL}: q needs shape [rows, heads, D], got {list(q.shape)}")
    rows, heads, head_dim = q.shape
    if kv.shape[1:] != (1, head_dim):
        raise CallError(f"{_PREFILL}: kv needs shape [keys, 1, {head_dim}], got {list(kv.shape)}")
    if kv.dtype != q.dtype or q.element_size() == 1:
        raise CallError(f"{_PREFILL}: q and kv need one dtype of 16 or 32 bits, got {q.dtype} and {kv.dtype}")
    if indices.shape[:-1] != (rows, 1):
        raise CallError(f"{_PREFILL}: indices needs shape [{rows}, 1, topk], got {list(indices.shape)}")
    _require_lengths(_PREFILL, "topk_length", topk_length, rows)
    if d_v not in (256, 512):
        raise CallError(f"{_PREFILL}: d_v needs to be 256 or 512, got {d_v}")

    # Each row is a sequence of its own, and all of them read one page.
    out = q.new_empty((rows, heads, d_v))
    max_logits, lse = (q.new_empty((rows, heads), dtype=torch.float32) for _ in range(2))
    mla_attention(
        q.unsqueeze(2), kv.transpose(0, 1), scale=sm_scale, value_dim=d_v, indices=indices, index_counts=topk_length,
        sinks=_sinks(_PREFILL, attn_sink, heads), lse_omits_sink=attn_sink is not None, out=out.unsqueeze(2),
        lse=lse.unsqueeze(2), max_logits=max_logits.unsqueeze(2),
    )  # fmt: skip
    return out, max_logits, peers_lse(lse)
