"""`causal_conv` and `gated_delta` with gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits.ops.gradients.attention import text_offsets
from samebits.ops.gradients.define import Gradients, Needs, every_input, gradient_of, opaque
from samebits.ops.gradients.delta_backward import backward
from samebits.ops.library import ops, output_like

_LENGTH_EPS = 1e-6


def _on_device(row_offsets: Tensor | None, rows: int, device: torch.device) -> Tensor | None:
    """They may be the `bounds` of packed texts, which lie on the CPU and are padded."""
    if row_offsets is None or row_offsets.device == device:
        return row_offsets
    return text_offsets(row_offsets, rows, device)[0]


def _owners(rows: int, row_offsets: Tensor | None, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each row, the number of its sequence, and whether it has one."""
    places = torch.arange(rows, device=device)
    if row_offsets is None:
        return places * 0, places >= 0
    owners = torch.searchsorted(row_offsets.to(device, torch.int64).contiguous(), places, right=True)
    return owners, (owners > 0) & (owners < len(row_offsets))


@opaque(lambda x, *_: output_like(x, None), tags=[torch.Tag.cudagraph_unsafe])
def causal_conv(x: Tensor, weight: Tensor, row_offsets: Tensor | None) -> Tensor:
    ops.causal_conv.default(
        out := output_like(x, None), x, weight, None, None, None, _on_device(row_offsets, x.shape[1], x.device)
    )
    return out


@gradient_of(causal_conv, every_input)
def _causal_conv(_: Needs, grad: Tensor, x: Tensor, weight: Tensor, row_offsets: Tensor | None) -> Gradients:
    rows, (owners, is_owned) = x.shape[1], _owners(x.shape[1], row_offsets, x.device)
    taps, inputs = weight.float().flip(1).unbind(1), []
    reaches = [(functional.pad(owners, (back, 0), value=-1)[:rows] == owners) & is_owned for back in range(len(taps))]
    for back, reach in enumerate(reaches):
        inputs.append(functional.pad(x, (0, 0, back, 0))[:, :rows].where(reach[:, None], 0))
    of_sum = torch.ops.aten.silu_backward(grad.float(), sum(map(torch.mul, inputs, taps)))
    of_x = torch.zeros_like(of_sum)
    for back, (reach, tap) in enumerate(zip(reaches, taps, strict=True)):
        of_x += functional.pad(of_sum.where(reach[:, None], 0) * tap, (0, 0, 0, back))[:, back:]
    return of_x.to(x.dtype), torch.stack([(of_sum * each).sum((0, 1)) for each in inputs[::-1]], 1).to(x.dtype)


def _results(_q: Tensor, _k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    before = others[-2]
    return output_like(v, None), v.new_empty(0 if before is None else before.shape, dtype=torch.float32)


@opaque(_results, tags=[torch.Tag.cudagraph_unsafe])
def gated_delta(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, a_log: Tensor | None, dt_bias: Tensor | None,
    before: Tensor | None, row_offsets: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The result, and the states afterwards if there are states from `before`. Those do not go with `row_offsets`."""
    out, states, positions = output_like(v, None), None, None
    if before is not None:
        states, positions = output_like(before, None).copy_(before), v.new_ones(len(before), dtype=torch.int32)
    row_offsets = _on_device(row_offsets, v.shape[2], v.device)
    ops.gated_delta.default(out, q, k, v, g, beta, states, positions, None, row_offsets, a_log, dt_bias)
    return out, v.new_empty(0, dtype=torch.float32) if states is None else states


def _blank(grad: Tensor, _of_after: Tensor, *inputs: Any) -> list[Tensor]:
    return [grad.new_empty(0) if each is None else each.new_empty(each.shape) for each in inputs[:-1]]


@opaque(_blank)
def gated_delta_backward(
    grad: Tensor, of_after: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, a_log: Tensor | None,
    dt_bias: Tensor | None, before: Tensor | None, row_offsets: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    results = _blank(grad, of_after, q, k, v, g, beta, a_log, dt_bias, before, row_offsets)
    group, scale = v.shape[1] // q.shape[1], q.shape[3] ** -0.5
    owners, is_owned = _owners(v.shape[2], row_offsets, v.device)
    grad, q, k, v = (each.float().where(is_owned[:, None], 0) for each in (grad, q, k, v))
    g, beta = (each.float().where(is_owned, 0) for each in (g, beta))
    factors = [(each.square().sum(-1, keepdim=True) + _LENGTH_EPS).rsqrt() for each in (q, k)]
    q, k, decay, strength = q * factors[0], k * factors[1], g, beta
    if a_log is not None and dt_bias is not None:
        rate, g = -a_log.float().exp()[:, None], g + dt_bias[:, None]
        decay, strength = rate * functional.softplus(g), beta.sigmoid()
    zeros = v.new_zeros(*v.shape[:2], v.shape[3], q.shape[3])
    with torch.autocast(v.device.type, enabled=False):
        of_q, of_k, of_v, of_g, of_beta, of_before = backward(
            grad, (q * scale).repeat_interleave(group, 1), k.repeat_interleave(group, 1), v, decay, strength, owners,
            *((zeros, zeros) if before is None else (before, of_after)),
        )  # fmt: skip
    for result, of_unit, unit, factor in zip(results, (of_q * scale, of_k), (q, k), factors, strict=False):
        shared = torch.unflatten(of_unit, 1, (q.shape[1], group)).sum(2)
        result.copy_((shared - unit * (shared * unit).sum(-1, keepdim=True)) * factor)
    if a_log is not None:
        results[5].copy_((of_g * decay).sum((0, 2)))
        of_g, of_beta = of_g * rate * g.sigmoid(), of_beta * strength * (1 - strength)
        results[6].copy_(of_g.sum((0, 2)))
    for result, value in zip(results[2:5], (of_v, of_g, of_beta), strict=True):
        result.copy_(value)
    if before is not None:
        results[7].copy_(of_before)
    return results


@gradient_of(gated_delta, every_input)
def _gated_delta(needs: Needs, *arguments: Any) -> Gradients:
    return [result if need else None for result, need in zip(gated_delta_backward(*arguments), needs, strict=False)]
