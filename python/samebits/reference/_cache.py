"""Writing and reading the key and value cache."""

from collections.abc import Iterator

import torch
from torch import Tensor

from samebits.reference._rows import rmsnorm, rope

FLOAT8_MAX = 448.0


def sequences(rows: Tensor, row_offsets: Tensor | None) -> Iterator[tuple[int, int, slice]]:
    """Each sequence's number, and its batch index and rows in `rows [B, heads, n, D]`."""
    if row_offsets is None:
        yield from ((b, b, slice(0, rows.shape[2])) for b in range(len(rows)))
    else:
        offsets = row_offsets.tolist()
        yield from ((b, 0, slice(offsets[b], offsets[b + 1])) for b in range(len(offsets) - 1))


def _place(cache: Tensor, block_table: Tensor | None, sequence: int, position: int) -> tuple[int, int] | None:
    """The page and offset of a position, if the cache has it."""
    pages = [sequence] if block_table is None else block_table[sequence].tolist()
    index, offset = divmod(position, cache.shape[2])
    return (pages[index], offset) if 0 <= index < len(pages) and 0 <= pages[index] < len(cache) else None


def _is_per_token(scale: Tensor, cache: Tensor) -> bool:
    return scale.shape == cache.shape[:-1]


def _store_token(cache: Tensor, scale: Tensor | None, page: int, offset: int, token: Tensor) -> None:
    if scale is not None and _is_per_token(scale, cache):
        largest = token.float().abs().nan_to_num(0, 0).amax(-1).double()
        scale[page, :, offset] = (largest / FLOAT8_MAX).clamp(min=torch.finfo(torch.float32).tiny)
        scale = scale[page, :, offset]
    if cache.dtype == torch.float8_e4m3fn:
        token = (token.float() if scale is None else token.float() / scale.reshape(-1, 1)).clamp(
            -FLOAT8_MAX, FLOAT8_MAX
        )
    cache[page, :, offset] = token.to(cache.dtype)


def kv_write(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor | None = None,
    *,
    slots: Tensor | None = None,
    block_table: Tensor | None = None,
    row_offsets: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    for sequence, b, rows in sequences(k, row_offsets):
        for row in range(rows.start, rows.stop):
            place = None
            if positions is not None:
                position = positions[b, row] if positions.ndim == 2 else positions[sequence] + row - rows.start
                place = _place(k_cache, block_table, sequence, int(position))
            elif slots is not None and 0 <= slots[b, row] < len(k_cache) * k_cache.shape[2]:
                place = divmod(int(slots[b, row]), k_cache.shape[2])
            if place is not None:
                _store_token(k_cache, k_scale, *place, k[b, :, row])
                _store_token(v_cache, v_scale, *place, v[b, :, row])


def rope_kv_write(
    k_cache: Tensor,
    v_cache: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    inv_freq: Tensor,
    *,
    slots: Tensor | None = None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    interleaved: bool = False,
    attention_factor: float = 1.0,
    **cache_options: Tensor | None,
) -> Tensor:
    def turned(x: Tensor, weight: Tensor | None) -> Tensor:
        x = x if weight is None else rmsnorm(x, weight, eps, weight_offset=weight_offset)
        return rope(x, positions, inv_freq, interleaved=interleaved, attention_factor=attention_factor)

    places = positions if slots is None else None
    kv_write(k_cache, v_cache, turned(k, k_weight), v, places, slots=slots, **cache_options)
    return turned(q, q_weight)


def kv_accept(
    k_cache: Tensor,
    v_cache: Tensor,
    starts: Tensor,
    path: Tensor,
    *,
    block_table: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    moved = [k_cache, v_cache, *(s for s in (k_scale, v_scale) if s is not None and _is_per_token(s, k_cache))]
    for sequence, (start, nodes) in enumerate(zip(starts.tolist(), path.tolist(), strict=True)):
        for depth, node in enumerate(nodes):
            if node < 0:
                break
            source, target = (_place(k_cache, block_table, sequence, start + i) for i in (node, depth))
            if source is not None and target is not None:
                for tensor in moved:
                    tensor[target[0], :, target[1]] = tensor[source[0], :, source[1]].clone()


def real_values(cache: Tensor, scale: Tensor | None, block_table: Tensor | None, sequence: int) -> Tensor:
    """One sequence's `[Hkv, capacity, D]` in float64. A page outside the pool reads as zeros."""
    pages = torch.tensor([sequence], device=cache.device) if block_table is None else block_table[sequence].long()
    known = pages.clamp(0, len(cache) - 1)
    values = cache[known].double()
    if scale is not None:
        values *= scale[known][..., None] if _is_per_token(scale, cache) else scale.reshape(-1, 1, 1)
    values[known != pages] = 0
    return values.transpose(0, 1).flatten(1, 2)
