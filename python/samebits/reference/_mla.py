"""Multi-head latent attention, and its cache formats."""

import math

import torch
from torch import Tensor

from samebits.ops.mla import result_dtype
from samebits.reference._cache import FLOAT8_MAX, kv_write, real_values, sequences

FLOAT8 = torch.float8_e4m3fn


def _is_packed(cache: Tensor) -> bool:
    return cache.element_size() == 1 and cache.shape[-1] == 656


def dequantize_latent(kv_cache: Tensor, kv_scale: Tensor | None = None, rope_cache: Tensor | None = None) -> Tensor:
    """The float64 values `[B or pages, capacity or page_size, D]` that a cache of any format holds."""
    if _is_packed(kv_cache):
        content, scales, rotary = (
            part.flatten().clone() for part in kv_cache.view(torch.uint8).split([512, 16, 128], -1)
        )
        values = content.view(FLOAT8).double().view(-1, 128) * scales.view(torch.float32)[:, None]
        tokens = torch.cat([values.view(-1, 512), rotary.view(torch.bfloat16).view(-1, 64).double()], -1)
        return tokens.view(*kv_cache.shape[:2], 576)
    values = kv_cache.double()
    if kv_scale is not None:
        values = values * kv_scale[..., None]
    return values if rope_cache is None else torch.cat([values, rope_cache.double()], -1)


def _packed_tokens(content: Tensor, rotary: Tensor) -> Tensor:
    groups = content.float().unflatten(-1, (4, 128))
    largest = groups.abs().nan_to_num(0, 0).amax(-1).double()
    scales = (largest / FLOAT8_MAX).clamp(min=torch.finfo(torch.float32).tiny).float()
    codes = (groups / scales[..., None]).clamp(-FLOAT8_MAX, FLOAT8_MAX).to(FLOAT8).flatten(-2)
    return torch.cat([part.contiguous().view(torch.uint8) for part in (codes, scales, rotary.bfloat16())], -1)


def mla_write(
    kv_cache: Tensor,
    content: Tensor,
    rotary: Tensor | None,
    positions: Tensor | None = None,
    *,
    slots: Tensor | None = None,
    block_table: Tensor | None = None,
    row_offsets: Tensor | None = None,
    kv_scale: Tensor | None = None,
    rope_cache: Tensor | None = None,
) -> None:
    def write(cache: Tensor, tokens: Tensor, scale: Tensor | None = None) -> None:
        if scale is not None and scale.shape == cache.shape[:2]:
            scale = scale[:, None]
        cache, tokens = cache[:, None], tokens[:, None]
        kv_write(
            cache, cache, tokens, tokens, positions, slots=slots, block_table=block_table, row_offsets=row_offsets,
            k_scale=scale, v_scale=scale,
        )  # fmt: skip

    if rotary is None:
        write(kv_cache, content, kv_scale)
    elif _is_packed(kv_cache):
        write(kv_cache.view(torch.uint8), _packed_tokens(content, rotary))
    elif rope_cache is None:
        write(kv_cache, torch.cat([content, rotary], -1), kv_scale)
    else:
        write(kv_cache, content, kv_scale)
        write(rope_cache, rotary)


def mla_attention(
    q: Tensor,
    kv_cache: Tensor,
    seq_lens: Tensor | None = None,
    *,
    scale: float,
    value_dim: int = 512,
    block_table: Tensor | None = None,
    causal: bool = True,
    window: int | None = None,
    sinks: Tensor | None = None,
    key_starts: Tensor | None = None,
    row_offsets: Tensor | None = None,
    lens_include_rows: bool = True,
    q_scale: Tensor | None = None,
    kv_scale: Tensor | None = None,
    rope_cache: Tensor | None = None,
    indices: Tensor | None = None,
    index_counts: Tensor | None = None,
    index_positions: Tensor | None = None,
    extra_cache: Tensor | None = None,
    extra_scale: Tensor | None = None,
    extra_rope_cache: Tensor | None = None,
    extra_indices: Tensor | None = None,
    extra_index_counts: Tensor | None = None,
    extra_index_positions: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    cache = dequantize_latent(kv_cache, kv_scale, rope_cache)
    sources = [(cache, indices, index_counts, index_positions)] if indices is not None else []
    if extra_cache is not None and extra_indices is not None:
        extra = dequantize_latent(extra_cache, extra_scale, extra_rope_cache)
        sources.append((extra, extra_indices, extra_index_counts, extra_index_positions))
    queries = q.double()
    if q_scale is not None:
        queries = queries * (q_scale[:, None] if q_scale.ndim == 2 else q_scale)[..., None]
    sink = queries.new_full(q.shape[1:2], -math.inf) if sinks is None else sinks.double()
    out, lse = queries.new_zeros((*q.shape[:-1], value_dim)), sink[:, None].expand(q.shape[:-1]).clone()

    for sequence, b, rows in sequences(q, row_offsets):
        dense = cache[:0, 0] if sources else real_values(cache[:, None], None, block_table, sequence)[0]
        capacity = 2**28 if sources else len(dense)
        length = capacity if seq_lens is None else max(int(seq_lens[sequence]), 0)
        length = min(length + (0 if lens_include_rows else rows.stop - rows.start), capacity)
        start = 0 if key_starts is None else max(int(key_starts[sequence]), 0)
        for row in range(rows.start, rows.stop):
            own = length - (rows.stop - row)
            first, end = start if window is None else max(start, own + 1 - window), own + 1 if causal else length
            parts = [dense[first : max(end, 0)]]
            for values, slots, counts, positions in sources:
                tokens, used = values.flatten(0, 1), torch.ones_like(slots[b, row], dtype=torch.bool)
                if counts is not None:
                    used[max(int(counts[b, row] if counts.ndim == 2 else counts[sequence]), 0) :] = False
                if positions is not None:
                    used &= (positions[b, row] >= first) & (positions[b, row] < end)
                parts.append(tokens[slots[b, row, used & (slots[b, row] >= 0) & (slots[b, row] < len(tokens))]])
            keys = torch.cat(parts)
            if len(keys):
                scores = queries[b, :, row] @ keys.T * scale
                lse[b, :, row] = scores.logsumexp(-1).logaddexp(sink)
                out[b, :, row] = (scores - lse[b, :, row, None]).exp() @ keys[:, :value_dim]
    out = out.to(result_dtype(q, kv_cache, rope_cache, extra_cache, extra_rope_cache))
    return (out, lse.to(torch.promote_types(out.dtype, torch.float32))) if return_lse else out
