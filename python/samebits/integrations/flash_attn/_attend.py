"""`attention` with FlashAttention's ALiBi, which falls off on both sides of a row where ours keeps its sign."""

from typing import Any

import torch
from torch import Tensor

from samebits.ops.attention import attention, merge_attention


def _keys_ahead(q: Tensor, slopes: Tensor, **keys: Any) -> tuple[Tensor, Tensor]:
    """Attention over the keys after each row's own.

    Each query moves down a row, where it stands one key later and a window of 1 starts just past its own key. A
    sequence's last query has no key ahead. It lands on a first row, whose result is dropped.
    """
    out, lse = attention(q.roll(1, 2), alibi_slopes=-slopes, causal=False, window=1, return_lse=True, **keys)
    rows = torch.arange(q.shape[2], device=q.device)
    if (offsets := keys.get("row_offsets")) is None:
        is_first, slopes = rows == 0, slopes[..., None]
    else:
        offsets = offsets.contiguous()
        owners = (torch.searchsorted(offsets, rows, right=True) - 1).clamp(0, offsets.shape[0] - 2)
        is_first, slopes = rows == offsets[owners], slopes[:, None] if slopes.ndim == 1 else slopes[owners].T
    return out.masked_fill(is_first[:, None], 0).roll(-1, 2), (lse - slopes).masked_fill(is_first, -torch.inf).roll(
        -1, 2
    )


def attend(q: Tensor, out: Tensor, wants_lse: bool, **arguments: Any) -> Tensor | None:
    """Writes `out`, and returns our LSE if it is wanted. `arguments` are those of `attention`."""
    offsets = arguments.get("row_offsets")
    has_keys_ahead = not arguments["causal"] and (q.shape[2] > 1 if offsets is None else offsets.shape[0] > 1)
    if arguments["alibi_slopes"] is None or not has_keys_ahead:
        lse = q.new_empty(q.shape[:-1], dtype=torch.float32) if wants_lse else None
        attention(q, out=out, lse=lse, **arguments)
        return lse

    keys = {name: value for name, value in arguments.items() if name not in ("causal", "window", "sinks")}
    slopes, right = keys.pop("alibi_slopes"), keys.pop("window_right")
    behind = attention(
        q, alibi_slopes=slopes, window=arguments["window"], sinks=arguments.get("sinks"), return_lse=True, **keys
    )
    ahead = _keys_ahead(q, slopes, window_right=None if right is None else right - 1, **keys)
    lse = merge_attention([behind[0], ahead[0]], [behind[1], ahead[1]], out=out)[1]
    return lse if wants_lse else None
