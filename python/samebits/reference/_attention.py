"""Attention, and joining its results."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from samebits.reference._cache import real_values, sequences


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
    out, lse = q.new_zeros(*q.shape[:-1], v_cache.shape[3]), sink[:, None].expand(q.shape[:-1]).clone()
    for sequence, b, rows in sequences(q, row_offsets):
        keys = real_values(k_cache, k_scale, block_table, sequence)
        values = real_values(v_cache, v_scale, block_table, sequence)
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
