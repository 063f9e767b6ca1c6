"""The low-rank candidate head."""

import math

import torch
from torch import Tensor

from samebits.ops.quantized_up import INT4_GROUP
from samebits.reference._linear import linear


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
