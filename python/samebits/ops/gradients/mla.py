"""Causal `mla_attention` over keys that are not paged, with gradients, also for texts that are packed into rows."""

import torch
from torch import Tensor

from samebits.ops.gradients.attention import attention_backward, text_offsets
from samebits.ops.gradients.define import Gradients, Needs, gradient_of, opaque
from samebits.ops.library import ops


def _results(q: Tensor, _keys: Tensor, value_dim: int, *_: object) -> tuple[Tensor, Tensor]:
    return q.new_empty((*q.shape[:-1], value_dim)), q.new_empty(q.shape[:-1], dtype=torch.float32)


@opaque(_results, tags=[torch.Tag.cudagraph_unsafe])
def mla_attention(
    q: Tensor, keys: Tensor, value_dim: int, seq_lens: Tensor | None, key_starts: Tensor | None, bounds: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Of `q [B, n, H, D]` and `keys [B, length, D]`. The results and `bounds` are those of `attention` beside it."""
    out, lse = results = _results(q, keys, value_dim)
    row_offsets = None
    if bounds is not None:
        row_offsets, _ = text_offsets(bounds, q.shape[0] * q.shape[1], q.device)
        key_starts, seq_lens = row_offsets[:-1], row_offsets[1:]
        q, keys, out, lse = (each.flatten(0, 1)[None] for each in (q, keys, out, lse))
        keys = keys.expand(len(seq_lens), -1, -1)
    by_head = lse.new_empty(lse.mT.shape)
    ops.mla_attention.default(
        out.transpose(1, 2), q.transpose(1, 2), keys, scale, seq_lens, key_starts=key_starts, row_offsets=row_offsets,
        lse=by_head,
    )  # fmt: skip
    lse.copy_(by_head.mT)
    return results


@gradient_of(mla_attention, lambda _, results, *inputs: (*results, *inputs))
def _mla_attention(
    _: Needs, grad: Tensor, _of_lse: Tensor, out: Tensor, lse: Tensor, q: Tensor, keys: Tensor, value_dim: int,
    seq_lens: Tensor | None, key_starts: Tensor | None, bounds: Tensor | None, scale: float,
) -> Gradients:  # fmt: skip
    of_q, of_k, of_v = attention_backward(
        grad, out, lse, q.transpose(1, 2), keys[:, None], keys[:, None, :, :value_dim], seq_lens, key_starts, None,
        bounds, None, scale, True, None, None, None,
    )  # fmt: skip
    return of_q, (of_k + torch.nn.functional.pad(of_v, (0, keys.shape[2] - value_dim)))[:, :, 0]
