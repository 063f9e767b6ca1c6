"""Multi-head latent attention, and its cache formats."""

import math

import torch
from torch import Tensor

from samebits.ops.mla import result_dtype
from samebits.reference._cache import FLOAT8_MAX, kv_write, real_values, sequences

FLOAT8 = torch.float8_e4m3fn


def _is_packed(cache: Tensor) -> bool:
    return cache.element_size() == 1 and cache.shape[-1] == 656


def _is_v4(cache: Tensor) -> bool:
    return cache.element_size() == 1 and cache.shape[-1] == 584


def v4_tokens(pages: Tensor) -> Tensor:
    """A copy of a 584-byte cache in which each token's 576 bytes of values are followed by its own 8 of scales."""
    size = pages.shape[1]
    values, scales = pages.view(torch.uint8).flatten(1).split([576 * size, 8 * size], 1)
    return torch.cat([values.unflatten(1, (size, 576)), scales.unflatten(1, (size, 8))], -1)


def v4_pages(tokens: Tensor) -> Tensor:
    """Undoes `v4_tokens`."""
    return torch.cat([part.flatten(1) for part in tokens.split([576, 8], -1)], 1).view(tokens.shape)


def dequantize_latent(kv_cache: Tensor, kv_scale: Tensor | None = None, rope_cache: Tensor | None = None) -> Tensor:
    """The float64 values `[B or pages, capacity or page_size, D]` that a cache of any format holds."""
    if _is_packed(kv_cache):
        content, scales, rotary = (
            part.flatten().clone() for part in kv_cache.view(torch.uint8).split([512, 16, 128], -1)
        )
        values = content.view(FLOAT8).double().view(-1, 128) * scales.view(torch.float32)[:, None]
        tokens = torch.cat([values.view(-1, 512), rotary.view(torch.bfloat16).view(-1, 64).double()], -1)
        return tokens.view(*kv_cache.shape[:2], 576)
    if _is_v4(kv_cache):
        content, rotary, exponents, _ = v4_tokens(kv_cache).split([448, 128, 7, 1], -1)
        scales = (exponents.double() - 127).exp2().masked_fill(exponents == 255, math.nan)
        values = content.view(FLOAT8).double() * scales.repeat_interleave(64, -1)
        return torch.cat([values, rotary.view(torch.bfloat16).double()], -1)
    values = kv_cache.double()
    if kv_scale is not None:
        values = values * kv_scale[..., None]
    return values if rope_cache is None else torch.cat([values, rope_cache.double()], -1)


def _least_scales(groups: Tensor) -> Tensor:
    """What brings each group's largest finite magnitude to the top of the float8 range."""
    return groups.abs().nan_to_num(0, 0).amax(-1).double() / FLOAT8_MAX


def _codes(groups: Tensor, scales: Tensor) -> Tensor:
    return (groups / scales[..., None]).clamp(-FLOAT8_MAX, FLOAT8_MAX).to(FLOAT8).flatten(-2)


def _bytes(*parts: Tensor) -> Tensor:
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1)


def _packed_tokens(content: Tensor, rotary: Tensor) -> Tensor:
    groups = content.float().unflatten(-1, (4, 128))
    scales = _least_scales(groups).clamp(min=torch.finfo(torch.float32).tiny).float()
    return _bytes(_codes(groups, scales), scales, rotary.bfloat16())


def _v4_bytes(keys: Tensor) -> Tensor:
    """Without the byte of padding, which is never written."""
    groups = keys[..., :448].float().unflatten(-1, (7, 64))
    powers = _least_scales(groups).clamp(min=1e-4).log2().ceil()
    return _bytes(_codes(groups, powers.exp2().float()), keys[..., 448:].bfloat16(), (powers + 127).to(torch.uint8))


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

    if _is_v4(kv_cache):
        tokens = v4_tokens(kv_cache)
        write(tokens[..., :583], _v4_bytes(content))
        kv_cache.view(torch.uint8).copy_(v4_pages(tokens))
    elif rotary is None:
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
    lse_omits_sink: bool = False,
    max_logits: Tensor | None = None,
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
    out, lse = queries.new_zeros((*q.shape[:-1], value_dim)), queries.new_full(q.shape[:-1], -math.inf)
    if max_logits is not None:
        max_logits.fill_(-math.inf)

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
                lse[b, :, row] = scores.logsumexp(-1)
                out[b, :, row] = (scores - lse[b, :, row].logaddexp(sink)[:, None]).exp() @ keys[:, :value_dim]
                if max_logits is not None:
                    max_logits[b, :, row] = scores.amax(-1)
    if not lse_omits_sink:
        lse = lse.logaddexp(sink[:, None])
    out = out.to(result_dtype(q, kv_cache, rope_cache, extra_cache, extra_rope_cache))
    return (out, lse.to(torch.promote_types(out.dtype, torch.float32))) if return_lse else out
