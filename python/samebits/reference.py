"""Each op's meaning in plain torch: slow, in float64, and with no promise about bits.

Results are rounded to the input's dtype, so pass float64 inputs to get an unrounded answer.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from samebits._quantize import INT4_GROUP
from samebits._sampling import RowPick

FLOAT8_MAX = 448.0


def embed(table: Tensor, ids: Tensor) -> Tensor:
    out = table.new_zeros((*ids.shape, table.shape[1]))
    known = (ids >= 0) & (ids < len(table))
    out[known] = table[ids[known]]
    return out


def rmsnorm(x: Tensor, weight: Tensor, eps: float = 1e-6, *, weight_offset: float = 0.0) -> Tensor:
    wide = x.double()
    return (wide / (wide.square().mean(-1, keepdim=True) + eps).sqrt() * (weight.double() + weight_offset)).to(x.dtype)


def add_rmsnorm(
    residual: Tensor, x: Tensor, weight: Tensor, eps: float = 1e-6, *, weight_offset: float = 0.0
) -> Tensor:
    return rmsnorm(residual.add_(x), weight, eps, weight_offset=weight_offset)


def gated_silu(gate: Tensor, up: Tensor) -> Tensor:
    return (torch.nn.functional.silu(gate.double()) * up.double()).to(gate.dtype)


def rope(
    x: Tensor, positions: Tensor, inv_freq: Tensor, *, interleaved: bool = False, attention_factor: float = 1.0
) -> Tensor:
    if positions.ndim == 1:
        positions = positions[:, None] + torch.arange(x.shape[2], device=x.device)
    angles = positions[:, None, :, None].double() * inv_freq.double()
    cos, sin = angles.cos() * attention_factor, angles.sin() * attention_factor
    pairs = len(inv_freq)
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    a, b, out = x[..., first].double(), x[..., second].double(), x.clone()
    out[..., first], out[..., second] = a * cos - b * sin, b * cos + a * sin
    return out


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return (x.double() @ weight.double().T + (0 if bias is None else bias.double())).to(x.dtype)


def select(logits: Tensor) -> RowPick:
    values, nan = logits.float(), logits.isnan()
    top = values.masked_fill(nan, -math.inf).amax(-1, keepdim=True)
    index = torch.arange(values.shape[-1], device=values.device, dtype=torch.int32)
    last = index.where(values == top, -1).amax(-1)
    first = index.where(values == top, len(index)).amin(-1).minimum(last)
    return RowPick(top[..., 0], values.where(values < top, -math.inf).amax(-1), first, last, nan.any(-1))


def _sequences(rows: Tensor, row_offsets: Tensor | None) -> Iterator[tuple[int, int, slice]]:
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
    for sequence, b, rows in _sequences(k, row_offsets):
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


def _real_values(cache: Tensor, scale: Tensor | None, block_table: Tensor | None, sequence: int) -> Tensor:
    """One sequence's `[Hkv, capacity, D]` in float64. A page outside the pool reads as zeros."""
    pages = torch.tensor([sequence], device=cache.device) if block_table is None else block_table[sequence].long()
    known = pages.clamp(0, len(cache) - 1)
    values = cache[known].double()
    if scale is not None:
        values *= scale[known][..., None] if _is_per_token(scale, cache) else scale.reshape(-1, 1, 1)
    values[known != pages] = 0
    return values.transpose(0, 1).flatten(1, 2)


def _path(row: int, parents: list[int] | None) -> list[int]:
    """A row's ancestors from the root down, and the row itself."""
    if parents is None:
        return list(range(row + 1))
    return [*(_path(parents[row], parents) if 0 <= parents[row] < row else []), row]


def attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor | None = None,
    *,
    block_table: Tensor | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    window_right: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    key_starts: Tensor | None = None,
    row_offsets: Tensor | None = None,
    parents: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    heads, kv_heads, head_dim = q.shape[1], k_cache.shape[1], q.shape[3]
    sink = q.new_full((heads,), -math.inf, dtype=torch.float64) if sinks is None else sinks.double()
    out, lse = torch.zeros_like(q), sink[:, None].expand(q.shape[:-1]).clone()
    for sequence, b, rows in _sequences(q, row_offsets):
        keys = _real_values(k_cache, k_scale, block_table, sequence)
        values = _real_values(v_cache, v_scale, block_table, sequence)
        length = keys.shape[1] if seq_lens is None else min(max(int(seq_lens[sequence]), 0), keys.shape[1])
        start = 0 if key_starts is None else max(int(key_starts[sequence]), 0)
        prefix = length - (rows.stop - rows.start)
        tree = None if parents is None else parents[b, rows].tolist()
        for row in range(rows.start, rows.stop):
            # Where this row and its keys would be in plain decoding, and the slots that hold them.
            path = _path(row - rows.start, tree)
            own = prefix + len(path) - 1
            first = start if window is None else max(start, own + 1 - window)
            end = own + 1 if causal else length if window_right is None else min(length, own + 1 + window_right)
            if end <= first:
                continue
            positions = torch.arange(first, end, device=q.device)
            slots = positions.clone()
            if tree is not None:
                drafted = positions >= prefix
                slots[drafted] = prefix + torch.tensor(path, device=q.device)[positions[drafted] - prefix]

            scores = (q[b, :, row].double().view(kv_heads, -1, head_dim) @ keys[:, slots].mT).flatten(0, 1)
            scores *= head_dim**-0.5 if scale is None else scale
            if softcap is not None:
                scores = softcap * (scores / softcap).tanh()
            if alibi_slopes is not None:
                slopes = alibi_slopes[sequence] if alibi_slopes.ndim == 2 else alibi_slopes
                scores += slopes.double()[:, None] * (positions - own)
            lse[b, :, row] = scores.logsumexp(-1).logaddexp(sink)
            weights = (scores - lse[b, :, row, None]).exp().unflatten(0, (kv_heads, -1))
            out[b, :, row] = (weights @ values[:, slots]).flatten(0, 1)
    return (out, lse.to(torch.promote_types(q.dtype, torch.float32))) if return_lse else out


def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    parts, part_lses = torch.stack(list(outs)).double(), torch.stack(list(lses)).double()
    lse = part_lses.logsumexp(0)
    weighted = (parts * (part_lses - lse).exp()[..., None]).where(part_lses[..., None] != -math.inf, 0)
    return weighted.sum(0).to(outs[0].dtype), lse.to(lses[0].dtype)


def dequantize_up(up: Tensor, up_scale: Tensor | None) -> Tensor:
    """The float64 values `[V, r]` that the shortlist takes `up` to hold."""
    if up_scale is None:
        return up.double()
    if up.dtype == torch.int8:
        return up.double() * up_scale.double()[:, None]
    codes = torch.stack([up & 15, up >> 4], -1).flatten(1)
    scale, offset = up_scale.double().repeat_interleave(INT4_GROUP, 1)[:, : codes.shape[1]].unbind(-1)
    return (codes * scale + offset).to(up_scale.dtype).double()


def _best_first(values: Tensor) -> Tensor:
    """Each row's indices by descending value: the lower index wins a tie, and NaN comes last."""
    order = values.where(~values.isnan(), 0).argsort(dim=-1, descending=True, stable=True)
    return order.gather(-1, values.isnan().gather(-1, order).byte().argsort(dim=-1, stable=True))


def candidate_head(
    hidden: Tensor,
    down: Tensor | None,
    up: Tensor,
    lm_head: Tensor,
    num_candidates: int,
    *,
    up_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    projected = hidden if down is None else linear(hidden, down)
    shortlist = _best_first(projected.double() @ dequantize_up(up, up_scale).T)[:, :num_candidates].sort().values
    logits = (lm_head[shortlist].double() * hidden.double()[:, None]).sum(-1)
    logits = logits.where(logits.isfinite(), -math.inf)
    order = _best_first(logits)
    logits = logits.gather(-1, order)
    log_probs = logits.log_softmax(-1).where(logits.isfinite(), -math.inf)
    return shortlist.gather(-1, order).int(), log_probs.to(torch.promote_types(hidden.dtype, torch.float32))
