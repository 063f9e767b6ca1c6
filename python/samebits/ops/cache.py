"""Ops that write the key and value cache."""

from torch import Tensor

from samebits.ops.library import ops, output_like, refuse_gradients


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
    """Stores `k [B, Hkv, n, D]` and `v [B, Hkv, n, Dv]`. A row whose place is outside the cache is dropped.

    Args:
        k_cache, v_cache: `[B, Hkv, capacity, D]`, or `[pages, Hkv, page_size, D]`; `v_cache` has `Dv` for `D`.
        positions: `[B]`, the position of each sequence's row 0, or `[B, n]`.
        slots: `[B, n]`, in place of `positions`: `page * page_size + offset`, where a contiguous cache has one page
            for each sequence. A negative slot is skipped.
        block_table: `[B, max_pages]`, to find `positions` in a paged cache.
        row_offsets: `[B + 1]`, for ragged rows: `k` and `v` are then `[1, Hkv, total rows, D or Dv]`.
        k_scale, v_scale: float32, for a `float8_e4m3fn` cache. One element or `[Hkv]` is read; a tensor of the cache's
            shape less its last axis is worked out for each token and written.
    """
    refuse_gradients("kv_write", k_cache=k_cache, v_cache=v_cache, k=k, v=v, k_scale=k_scale, v_scale=v_scale)
    ops.kv_write.default(k_cache, v_cache, k, v, positions, slots, block_table, row_offsets, k_scale, v_scale)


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
    block_table: Tensor | None = None,
    row_offsets: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    interleaved: bool = False,
    attention_factor: float = 1.0,
    out: Tensor | None = None,
) -> Tensor:
    """`rmsnorm` and `rope` of `q` and `k`, then `kv_write` of that `k` and of `v`, in one kernel and with their bits.

    Returns the new `q [B, Hq, n, D]`, and leaves `k` as it was. `v` may have a head size of its own, and both are at
    most 512. Other arguments are those ops'.

    Args:
        positions: `[B]` or `[B, n]`; with `row_offsets`, `[1, total rows]`. They give the angles, and also the places
            in the cache unless there are `slots`, as a tree's nodes need.
        q_weight, k_weight: `[D]`, the weight of each head's norm. `None` leaves that norm out.
        out: may be `q`.
    """
    refuse_gradients(
        "rope_kv_write", k_cache=k_cache, v_cache=v_cache, q=q, k=k, v=v, inv_freq=inv_freq, k_scale=k_scale,
        v_scale=v_scale, q_weight=q_weight, k_weight=k_weight, out=out,
    )  # fmt: skip
    out = output_like(q, out)
    ops.rope_kv_write.default(
        out, k_cache, v_cache, q, k, v, positions, inv_freq, slots, block_table, row_offsets, k_scale, v_scale,
        q_weight, k_weight, eps, weight_offset, interleaved, attention_factor,
    )  # fmt: skip
    return out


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
    """After a tree was verified, moves the accepted path to where plain decoding would have put it.

    Args:
        k_cache, v_cache: as in `kv_write`, so their head sizes may differ.
        starts: `[B]`, the position in the cache of each tree's node 0.
        path: `[B, m]`, the accepted nodes from the root down, ending at the first negative entry. The token at
            `starts[b] + path[b, i]` moves to `starts[b] + i`.
        k_scale, v_scale: scales that have one entry per token move with it.
    """
    refuse_gradients("kv_accept", k_cache=k_cache, v_cache=v_cache, k_scale=k_scale, v_scale=v_scale)
    ops.kv_accept.default(k_cache, v_cache, starts, path, block_table, k_scale, v_scale)
