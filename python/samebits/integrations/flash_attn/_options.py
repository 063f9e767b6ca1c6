"""From the options of FlashAttention 2, FlashAttention 3 and vLLM's fork to those of `attention`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.integrations._checks import CallError, require
from samebits.integrations._layout import peers_lse

_TUNING = ("fa_version", "num_splits", "pack_gqa", "scheduler_metadata", "sm_margin")
# What we do not serve, and the value that turns each off.
_UNSERVED: dict[str, int | None] = {"attention_chunk": 0, "cp_rank": 0, "cp_world_size": 1, "dropout_p": 0}
_UNSERVED |= dict.fromkeys([
    "aux_tensor_leading_dims", "aux_tensors", "block_sparse_tensors", "cp_tot_seqused_k", "dynamic_causal",
    "gather_kv_indices", "gather_kv_valid_length", "mask_mod", "output_scale", "q_v", "qv", "seqused_q",
])  # fmt: skip


def refuse_unserved(op: str, keywords: dict[str, Any]) -> None:
    for name, value in keywords.items():
        if name in _UNSERVED:
            off = _UNSERVED[name]
            if isinstance(value, Tensor) or value != off:
                raise CallError(f"{op}: samebits does not serve {name}, so it needs to be {off}")
        elif name not in _TUNING:
            raise TypeError(f"{op}() got an unexpected keyword argument '{name}'")


def score_options(
    op: str,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int] | None,
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    require(op, not isinstance(causal, Tensor), "causal needs to be a bool, got a tensor")
    window_size = (-1, -1) if window_size is None else window_size
    is_pair = isinstance(window_size, Sequence) and len(window_size) == 2
    is_pair = is_pair and all(side is not None for side in window_size)
    require(op, is_pair, "window_size needs to be (left, right), two integers")
    require(op, softcap is not None, "softcap needs to be a number, got None; 0 turns it off")
    left, right = window_size[0], 0 if causal else window_size[1]
    return {
        "scale": softmax_scale, "softcap": softcap if softcap > 0 else None, "alibi_slopes": alibi_slopes,
        "causal": right == 0, "window": left + 1 if left >= 0 else None, "window_right": right if right > 0 else None,
    }  # fmt: skip


def _head_scales(op: str, name: str, descale: Tensor | None, batch: int, heads: int) -> Tensor | None:
    if descale is not None and not isinstance(descale, Tensor):
        raise CallError(f"{op}: {name} needs to be a tensor, got {type(descale).__name__}")
    if descale is None or descale.numel() == 1:
        return descale
    if descale.shape != (batch, heads):
        raise CallError(f"{op}: {name} needs shape [{batch}, {heads}] or one element, got {list(descale.shape)}")
    is_shared = batch <= 1 or descale.stride(0) == 0
    require(op, is_shared, f"{name} needs one row for all sequences, as `expand` makes it, got one for each")
    return descale[0] if batch else None


def scale_options(
    op: str,
    q: Tensor,
    k: Tensor,
    batch: int,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
) -> dict[str, Tensor | None]:
    """For heads-first tensors. As in FlashAttention 3, descales count for float8 alone: engines always pass them."""
    require(op, q.element_size() > 1, "samebits does not serve a float8 q; pass it unquantised")
    if k.dtype != torch.float8_e4m3fn:
        return {}
    require(op, q_descale is None, "q_descale needs to be None beside float8 keys, since q is not quantised")
    return {
        "k_scale": _head_scales(op, "k_descale", k_descale, batch, k.shape[1]),
        "v_scale": _head_scales(op, "v_descale", v_descale, batch, k.shape[1]),
    }


def output_for(op: str, q: Tensor, v: Tensor, out: Tensor | None) -> Tensor:
    """`out`, or a new tensor, in the caller's layout."""
    shape = (*q.shape[:-1], v.shape[-1])
    if out is not None and out.shape != shape:
        raise CallError(f"{op}: out needs shape {list(shape)}, got {list(out.shape)}")
    return q.new_empty(shape) if out is None else out


def results(out: Tensor, lse: Tensor | None, return_softmax_lse: bool) -> Any:
    """An LSE without `return_softmax_lse` is for `return_attn_probs`, whose third result is empty without dropout."""
    if lse is None:
        return out
    return (out, peers_lse(lse)) if return_softmax_lse else (out, peers_lse(lse), out.new_empty(0))
