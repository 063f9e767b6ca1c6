"""The attention function that transformers calls by the name "samebits"."""

from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from samebits.integrations.transformers._mask import ADVICE, KeySpans, make_mask, require
from samebits.integrations.transformers._packing import BOUNDS, MASK
from samebits.ops.attention import attention
from samebits.ops.gradients import attention as gradients
from samebits.ops.gradients.mla import mla_attention
from samebits.ops.library import autocast, needs_gradients

NAME = "samebits"

# Models hand all their keyword arguments down. Any tensor but these may be meant to change the scores.
_UNRELATED_TENSORS = frozenset({
    "cache_position", "encoder_attention_mask", "encoder_hidden_states", "labels", "logits_to_keep",
    "mm_token_type_ids", "num_items_in_batch", "position_ids", "shift_labels", "token_type_ids", BOUNDS, MASK,
})  # fmt: skip


def _refuse_unsupported(dropout: float, options: dict[str, Any]) -> None:
    if dropout:
        raise ValueError(f"samebits attention has no dropout, got {dropout}; set it to 0, or call model.eval()")
    if options.get("output_attentions"):
        raise ValueError(f"samebits attention never forms the weights that output_attentions asks for; {ADVICE}")
    for name, value in options.items():
        if isinstance(value, Tensor) and name not in _UNRELATED_TENSORS:
            raise ValueError(f"samebits attention cannot apply {name}; {ADVICE}")


def _visible_keys(module: torch.nn.Module, q: Tensor, k: Tensor, mask: Any, options: dict[str, Any]) -> dict[str, Any]:
    if mask is not None:
        key_starts, seq_lens, causal, window = KeySpans.unpack(mask, q.shape[0])
        seq_lens = seq_lens if causal else seq_lens.clamp(max=k.shape[2])
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:  # Llama 4, which counts slots
            unscaled = (key_starts == 0) | (seq_lens < getattr(module, "floor_scale", 0))
            require(unscaled.all(), "cannot keep left padding out of attn_temperature_tuning in rows this long")
        return {"key_starts": key_starts, "seq_lens": seq_lens, "causal": causal, "window": window}

    # Layers that make no mask, such as a vision tower's, say what they are.
    is_causal = options.get("is_causal")
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if options.get("sliding_window") is not None or (causal and q.shape[2] != k.shape[2]):
        raise ValueError(f"samebits attention got no mask, so it cannot tell which keys are live; {ADVICE}")
    return {"causal": bool(causal)}


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: `query [B, Hq, n, D]` in, and `[B, n, Hq, Dv]` out."""
    _refuse_unsupported(dropout, options)
    visible = _visible_keys(module, query, key, attention_mask, options)
    query, key, value = autocast(query), autocast(key), autocast(value)
    if (bounds := options.get(BOUNDS)) is not None or needs_gradients(query, key, value, s_aux):
        lengths = [visible.get(name) if bounds is None else None for name in ("seq_lens", "key_starts")]
        return gradients.attention(
            query, key, value, s_aux, lengths[0], lengths[1], None, bounds, None, scaling, visible["causal"],
            visible.get("window"), None, softcap, None,
        )[0], None  # fmt: skip
    batch, heads, rows, _ = query.shape
    out = query.new_empty((batch, rows, heads, value.shape[-1]))
    attention(query, key, value, scale=scaling, softcap=softcap, sinks=s_aux, out=out.transpose(1, 2), **visible)
    return out, None


def latent_attention_forward(
    module: Any, q: Tensor, keys: Tensor, value_dim: int, attention_mask: Any, dropout: float, options: dict[str, Any]
) -> Tensor:
    """Of `q [B, n, H, D]` over `keys [B, 1, length, D]`, as `[B, n, H, value_dim]`."""
    _refuse_unsupported(dropout, options)
    visible, bounds = _visible_keys(module, q.transpose(1, 2), keys, attention_mask, options), options.get(BOUNDS)
    if not visible["causal"] or visible.get("window") is not None:
        raise ValueError(f"samebits' latent attention takes only a causal mask; {ADVICE}")
    lengths = [visible.get(name) if bounds is None else None for name in ("seq_lens", "key_starts")]
    return mla_attention(q, keys[:, 0], value_dim, lengths[0], lengths[1], bounds, module.scaling)[0]


def add_to_interfaces() -> None:
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, make_mask)


def register() -> None:
    """Makes `attn_implementation="samebits"` available to every model. Calling it again changes nothing.

    This swaps attention alone. For logits that do not depend on batching or drafting, use `patch`.
    """
    if Version(transformers.__version__).release < (5, 4):
        raise ImportError(f"samebits needs transformers 5.4 or later, and this is {transformers.__version__}")
    add_to_interfaces()
