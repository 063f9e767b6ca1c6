"""`attention` with gradients, also for texts that are packed into rows."""

from typing import Any

import torch
from torch import Tensor

from samebits.ops.gradients.attention_backward import Scores, Spans, backward
from samebits.ops.gradients.define import Gradients, Needs, gradient_of, opaque
from samebits.ops.library import ops


def _results(q: Tensor, _k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    if q.ndim != 4:
        raise RuntimeError(f"attention: q needs 4 dimensions, got shape {list(q.shape)}")
    rows = q.transpose(1, 2).shape[:-1]
    return q.new_empty(rows + v.shape[-1:]), q.new_empty(rows, dtype=torch.float32)


def text_offsets(bounds: Tensor, tokens: int, device: torch.device) -> tuple[Tensor, int]:
    """`bounds` without its padding, on the device, and the longest text's length."""
    bounds = bounds.cpu()
    bounds = bounds[: int(torch.searchsorted(bounds, tokens)) + 1].int()
    longest = int(bounds.diff().max()) if tokens else 0
    return bounds.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else bounds, longest


def _tokens(tensor: Tensor) -> Tensor:
    """`[B, heads, n, D]` as `[B * n, heads, D]`."""
    return tensor.transpose(1, 2).flatten(0, 1)


@opaque(_results, tags=[torch.Tag.cudagraph_unsafe])
def attention(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, seq_lens: Tensor | None, key_starts: Tensor | None,
    row_offsets: Tensor | None, bounds: Tensor | None, alibi_slopes: Tensor | None, scale: float | None, causal: bool,
    window: int | None, window_right: int | None, softcap: float | None, schedule: str | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The result `[B, n, Hq, Dv]` and its LSE `[B, n, Hq]`: tokens come first here, as a next layer wants them.

    `bounds` takes the place of the three tensors before it, where each token has a row and a key. It lies on the CPU,
    and says where each text begins among the `B * n` tokens. It ends in that count, which may repeat.
    """
    results = _results(q, k, v)
    out, lse = results
    if bounds is not None:
        row_offsets, _ = text_offsets(bounds, q.shape[0] * q.shape[2], q.device)
        key_starts, seq_lens = row_offsets[:-1], row_offsets[1:]
        q, k, v = (_tokens(each).transpose(0, 1)[None] for each in (q, k, v))
        k, v = (each.expand(len(seq_lens), -1, -1, -1) for each in (k, v))
        out, lse = out.flatten(0, 1)[None], lse.flatten(0, 1)[None]
    by_head = lse.new_empty(q.shape[:-1])
    ops.attention.default(
        out.transpose(1, 2), q, k, v, seq_lens, None, scale, causal, window, window_right, softcap, sinks, alibi_slopes,
        None, None, key_starts, row_offsets, None, by_head, None, schedule,
    )  # fmt: skip
    lse.copy_(by_head.transpose(1, 2))
    return results


def _like_inputs(_grad: Tensor, _out: Tensor, _lse: Tensor, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = (each.new_empty(each.transpose(1, 2).shape) for each in inputs[:3])
    return q, k, v


@opaque(_like_inputs, tags=[torch.Tag.cudagraph_unsafe])
def attention_backward(
    grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, seq_lens: Tensor | None,
    key_starts: Tensor | None, row_offsets: Tensor | None, bounds: Tensor | None, alibi_slopes: Tensor | None,
    scale: float | None, causal: bool, window: int | None, window_right: int | None, softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of `q`, `k` and `v`, with tokens first."""
    if bounds is None:
        spans = Spans.of_caches(q, k, seq_lens, key_starts, row_offsets)
    else:
        offsets, longest = text_offsets(bounds, q.shape[0] * q.shape[2], q.device)
        spans = Spans(offsets, None, longest, longest)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    scores = Scores(scale, window, 0 if causal else window_right, softcap, alibi_slopes)
    grad, out, lse = (each.flatten(0, 1) for each in (grad, out, lse))
    results = backward(grad, out, lse, _tokens(q), _tokens(k), _tokens(v), spans, scores)
    of_q, of_k, of_v = (each.view(like.transpose(1, 2).shape) for each, like in zip(results, (q, k, v), strict=True))
    return of_q, of_k, of_v


@gradient_of(attention, lambda _, results, q, k, v, sinks, *others: (*results, sinks, q, k, v, *others[:-1]))
def _attention(
    needs: Needs, grad: Tensor, _of_lse: Tensor, out: Tensor, lse: Tensor, sinks: Tensor, *inputs: Any
) -> Gradients:
    results = [each.transpose(1, 2) for each in attention_backward(grad, out, lse, *inputs)]
    if needs[3]:
        shares = (sinks.float() - lse).exp().nan_to_num(0)  # both may be -inf
        results.append(-(shares * (grad.float() * out).sum(-1)).sum((0, 1)).to(sinks.dtype))
    return results
