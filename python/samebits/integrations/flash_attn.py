"""FlashAttention 2's `flash_attn_with_kvcache`, on samebits' kernels."""

from typing import Any

import torch
from torch import Tensor

from samebits.integrations._layout import dense_rows, heads_first, peers_lse
from samebits.ops.attention import attention, merge_attention
from samebits.ops.cache import kv_write

__all__ = ["flash_attn_with_kvcache"]

_OP = "flash_attn_with_kvcache"


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(f"{_OP}: {problem}")


def _rows(name: str, tensor: Tensor) -> Tensor:
    return dense_rows(heads_first(_OP, name, tensor))


def _check_rotary(cos: Tensor, sin: Tensor, head_dim: int, capacity: int) -> None:
    if cos.ndim != 2 or cos.shape != sin.shape or cos.shape[0] < capacity or 2 * cos.shape[1] > head_dim:
        raise ValueError(
            f"{_OP}: rotary_cos and rotary_sin need one shape, [{capacity} or more, up to {head_dim // 2}], "
            f"got {list(cos.shape)} and {list(sin.shape)}"
        )


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, starts: Tensor, advance: bool, interleaved: bool) -> Tensor:
    """Rotates `x [B, heads, n, D]` by the tables' rows from `starts` on, or by that one row unless `advance`.

    `rope` takes frequencies, not tables. These are float32 products and sums of single elements, so their bits do not
    depend on the shape either.
    """
    steps = torch.arange(x.shape[2] if advance else 1, device=x.device)
    positions = (starts[:, None, None] + steps).clamp(0, cos.shape[0] - 1)
    cos, sin, pairs = cos[positions].float(), sin[positions].float(), cos.shape[1]
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    out = x.clone()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., first] * sin + x[..., second] * cos
    return out


def _attend_both_ways(
    q: Tensor, out: Tensor, slopes: Tensor, window: int | None, window_right: int | None, **keys: Any
) -> Tensor:
    """ALiBi that falls off on both sides of a row, where ours keeps its sign. Writes `out`, and returns the LSE.

    The keys up to a row's own are one call, and those after it are a second, with the slopes negated.
    """
    behind, behind_lse = attention(q, alibi_slopes=slopes, window=window, return_lse=True, **keys)
    ahead, ahead_lse = torch.zeros_like(behind), torch.full_like(behind_lse, -torch.inf)
    # Without the last row, which has no key ahead, each row stands one key later: a window of 1 starts just past it.
    attention(
        q[:, :, :-1], alibi_slopes=-slopes, causal=False, window=1, out=ahead[:, :, :-1], lse=ahead_lse[:, :, :-1],
        window_right=None if window_right is None else window_right - 1, **keys,
    )  # fmt: skip
    return merge_attention([behind, ahead], [behind_lse, ahead_lse - slopes[..., None]], out=out)[1]


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Stores any new keys and values, then attends from `q [B, n, Hq, D]`. Returns `[B, n, Hq, D]`.

    Args:
        k_cache, v_cache: `[B or more, capacity, Hkv, D]`, or `[pages, page_size, Hkv, D]` with `block_table`.
        k, v: `[B, new, Hkv, D]`, written from slot `cache_seqlens` on.
        rotary_cos, rotary_sin: `[capacity or more, rotary_dim / 2]`, read by slot, for `q` and `k`. With neither
            `causal` nor a window, all rows of `q` take the angle of slot `cache_seqlens`.
        cache_seqlens: an int or `[B]`, the slots in use before this call, left padding included. `None` is all.
        cache_batch_idx: `[B]`, the row of the caches that each sequence has.
        cache_leftpad: `[B]`, the slot where each sequence begins.
        block_table: `[B, max_pages]`.
        softmax_scale: `None` is `1 / sqrt(D)`.
        causal: the last row stands at the last key, and no row sees past its own.
        window_size: how many keys a row sees before its own and after it; a negative count is no limit.
        softcap: off unless above 0.
        rotary_interleaved: pair adjacent columns, instead of the two halves.
        alibi_slopes: float32 `[Hq]` or `[B, Hq]`. A score loses the slope times the distance.
        num_splits: changes nothing.
        return_softmax_lse: return `(out, lse)`, with float32 `lse [B, Hq, n]`, which is `+inf` for a row with no keys.
    """
    q, k_cache, v_cache = _rows("q", q), heads_first(_OP, "k_cache", k_cache), heads_first(_OP, "v_cache", v_cache)
    batch, heads, rows, head_dim = q.shape
    _require((k is None) == (v is None), "k and v need each other, got one")
    _require((rotary_cos is None) == (rotary_sin is None), "rotary_cos and rotary_sin need each other, got one")
    _require(rotary_cos is None or k is not None, "rotary_cos needs k and v, got none")
    _require(block_table is None or cache_batch_idx is None, "needs block_table or cache_batch_idx, got both")
    if cache_batch_idx is not None:
        block_table = cache_batch_idx[..., None]  # each row of the caches is one page
    elif block_table is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    seq_lens = cache_seqlens
    if seq_lens is not None and not isinstance(seq_lens, Tensor):
        seq_lens = q.new_full((batch,), seq_lens, dtype=torch.int32)
    left, right = window_size[0], 0 if causal else window_size[1]

    if k is not None and v is not None:
        if seq_lens is None or seq_lens.shape != (batch,):
            raise ValueError(f"{_OP}: k and v need cache_seqlens, as an int or of shape [{batch}]")
        k = _rows("k", k)
        if rotary_cos is not None and rotary_sin is not None:
            capacity = k_cache.shape[2] * (1 if block_table is None else block_table.shape[-1])
            _check_rotary(rotary_cos, rotary_sin, head_dim, capacity)
            q = _rotate(q, rotary_cos, rotary_sin, seq_lens, left >= 0 or right >= 0, rotary_interleaved)
            k = _rotate(k, rotary_cos, rotary_sin, seq_lens, True, rotary_interleaved)
        kv_write(k_cache, v_cache, k, _rows("v", v), seq_lens, block_table=block_table)
        seq_lens = seq_lens + k.shape[2]

    out = q.new_empty((batch, rows, heads, head_dim))
    arguments: dict[str, Any] = {
        "k_cache": k_cache, "v_cache": v_cache, "seq_lens": seq_lens, "block_table": block_table,
        "key_starts": cache_leftpad, "scale": softmax_scale, "softcap": softcap if softcap > 0 else None,
        "window": left + 1 if left >= 0 else None, "window_right": right if right > 0 else None,
        "out": out.transpose(1, 2),
    }  # fmt: skip
    if alibi_slopes is not None and right != 0 and rows > 1:
        lse: Tensor | None = _attend_both_ways(q, slopes=alibi_slopes, **arguments)
    else:
        lse = q.new_empty((batch, heads, rows), dtype=torch.float32) if return_softmax_lse else None
        attention(q, causal=right == 0, alibi_slopes=alibi_slopes, lse=lse, **arguments)
    return (out, peers_lse(lse)) if return_softmax_lse and lse is not None else out
