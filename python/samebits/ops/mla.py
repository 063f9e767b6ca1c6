"""Multi-head latent attention, the op that writes its cache, and its planner."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from samebits import _host
from samebits._host import AttentionPlan, DeviceFacts
from samebits.ops.device import DeviceLike, device_facts
from samebits.ops.library import dtype_name, lse_like, ops, refuse_gradients

MlaSchedule = Literal["whole", "split", "balanced"]
MlaKernel = Literal["mma", "wgmma"]


def result_dtype(*tensors: Tensor | None) -> torch.dtype:
    """That of the first tensor which is not stored in single bytes, or else bfloat16."""
    for tensor in tensors:
        if tensor is not None and tensor.dtype.itemsize > 1:
            return tensor.dtype
    return torch.bfloat16


@overload
def mla_attention(
    q: Tensor, kv_cache: Tensor, seq_lens: Tensor | None = None, *, scale: float, return_lse: Literal[True], **_: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def mla_attention(
    q: Tensor,
    kv_cache: Tensor,
    seq_lens: Tensor | None = None,
    *,
    scale: float,
    return_lse: Literal[False] = False,
    **_: Any,
) -> Tensor: ...
def mla_attention(  # type: ignore[misc]  # the overloads only tell the result's type; the options are listed here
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
    out: Tensor | None = None,
    lse: Tensor | None = None,
    max_logits: Tensor | None = None,
    workspace: Tensor | None = None,
    schedule: MlaSchedule | None = None,
    kernel: MlaKernel | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of `q [B, H, n, D]` over a latent cache that all heads share. Returns `[B, H, n, value_dim]`.

    A key's first `value_dim` columns (512 or 256) are its value, and `D` is that or 64 more. `seq_lens`, `block_table`,
    `causal`, `window`, `sinks`, `key_starts`, `row_offsets` and `return_lse` mean what they do in `attention`.

    Args:
        q: may be `float8_e4m3fn`. The result then has the dtype of `out`, or of the cache's 16-bit part, or bfloat16.
        kv_cache: `[B or pages, capacity or page_size, D]`, in `q`'s dtype or in `float8_e4m3fn`; or uint8 with 656
            bytes a token (DeepSeek-V3.2, `D` = 576) or 584 (DeepSeek-V4, `D` = 512), in FlashMLA's formats.
        scale: multiplies the dot products.
        lens_include_rows: if false, `seq_lens` counts only the keys before the `n` new ones.
        q_scale: float32, for float8 queries: one element, `[B, n]` or `[B, H, n]`.
        kv_scale: float32, for a float8 cache: one element, or one per token.
        rope_cache: `[B or pages, capacity or page_size, 64]`, if `kv_cache` holds only the value columns.
        indices: `[B, n, topk]`, for sparse attention: each row's keys, as flat slots. One outside the cache is skipped.
        index_counts: `[B]` or `[B, n]`, how many of a row's indices are used.
        index_positions: `[B, n, topk]`, each slot's position in its sequence. With these, `seq_lens`, `causal` and
            `window` decide which of its keys a row sees; without them it sees all.
        extra_cache: a second cache for a sparse call, whose keys join the same softmax. The other `extra_` arguments
            are its scale, rotary columns, indices, counts and positions.
        lse_omits_sink: the LSE is that of the keys alone. The sink still weighs on the output.
        out, lse: buffers for the results.
        max_logits: float32 `[B, H, n]`, which receives each row's largest score, or `-inf` if it has no keys.
        workspace: uint8, of at least `plan_mla_attention(...).workspace_bytes`.
        schedule, kernel: override the planner. All give the same bits.
    """
    refuse_gradients(
        "mla_attention", q=q, kv_cache=kv_cache, sinks=sinks, q_scale=q_scale, kv_scale=kv_scale, rope_cache=rope_cache,
        extra_cache=extra_cache, extra_scale=extra_scale, extra_rope_cache=extra_rope_cache, out=out, lse=lse,
        max_logits=max_logits,
    )  # fmt: skip
    if value_dim not in (256, 512):
        raise RuntimeError(f"mla_attention: value_dim needs to be 256 or 512, got {value_dim}")
    if out is None:
        dtype = result_dtype(q, kv_cache, rope_cache, extra_cache, extra_rope_cache)
        out = q.new_empty(size=(*q.shape[:-1], value_dim), dtype=dtype)
    elif out.shape[-1:] != (value_dim,):
        raise RuntimeError(f"mla_attention: out needs value_dim's {value_dim} columns, got shape {list(out.shape)}")
    if return_lse:
        lse = lse_like(q, lse)
    ops.mla_attention.default(
        out, q, kv_cache, scale, seq_lens, block_table, causal, window, sinks, key_starts, row_offsets,
        lens_include_rows, q_scale, kv_scale, rope_cache, indices, index_counts, index_positions, extra_cache,
        extra_scale, extra_rope_cache, extra_indices, extra_index_counts, extra_index_positions, lse, workspace,
        schedule, kernel, max_logits, lse_omits_sink,
    )  # fmt: skip
    return (out, lse) if return_lse and lse is not None else out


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
    """Stores `content [B, n, 512 or 256]` and `rotary [B, n, 64]`, if any, in a cache of any `mla_attention` format.

    `positions`, `slots`, `block_table` and `row_offsets` place the rows as in `kv_write`. A `kv_scale` of one element
    is read. Scales that belong to a token, there or in a cache of bytes, are worked out and written. A cache of 584
    bytes a token takes whole keys as `content`, with their rotary columns last, and no `rotary`.
    """
    refuse_gradients(
        "mla_write", kv_cache=kv_cache, content=content, rotary=rotary, kv_scale=kv_scale, rope_cache=rope_cache
    )
    ops.mla_write.default(kv_cache, content, rotary, positions, slots, block_table, row_offsets, kv_scale, rope_cache)


def plan_mla_attention(
    batch: int,
    rows: int,
    heads: int,
    keys: int,
    *,
    head_dim: int = 576,
    value_dim: int = 512,
    dtype: torch.dtype = torch.bfloat16,
    cache_dtype: torch.dtype | None = None,
    causal: bool = True,
    window: int | None = None,
    ragged: bool = False,
    topk: int | None = None,
    schedule: MlaSchedule | None = None,
    kernel: MlaKernel | None = None,
    device: DeviceLike | DeviceFacts = None,
) -> AttentionPlan:
    """The plan that `mla_attention` follows for these shapes. It launches nothing, and reports an unsupported call.

    Args:
        rows: query rows per sequence; with `ragged`, in all.
        keys: live keys per sequence; in a sparse call, those that a row sees. It changes only the cost figures.
        dtype: of the result.
        cache_dtype: uint8 stands for 656 bytes a token, or for 584 if `head_dim` is 512.
        topk: for a sparse call, the width of `indices`, or of `extra_indices` if that is more.
    """
    return _host.plan_mla_attention(
        device_facts(device), batch, rows, heads, keys, head_dim, value_dim, dtype_name(dtype),
        dtype_name(cache_dtype or dtype), ragged, topk, causal, window, schedule, kernel,
    )  # fmt: skip
