"""The ops that treat each row on its own, with gradients."""

import torch
from torch import Tensor
from torch.nn import functional

from samebits.ops.gradients.define import Gradients, Needs, every_input, gradient_of, opaque
from samebits.ops.library import ops, output_like

aten = torch.ops.aten


@opaque()
def embed(table: Tensor, ids: Tensor, scale: float) -> Tensor:
    ops.embed.default(out := table.new_empty((*ids.shape, *table.shape[-1:])), table, ids, scale)
    return out


@gradient_of(embed, lambda _, __, table, ids, scale: (table.shape[0], ids, scale))
def _embed(_: Needs, grad: Tensor, rows: int, ids: Tensor, scale: float) -> Gradients:
    ids = ids.where((ids >= 0) & (ids < rows), rows)  # a spare row stands for those outside the table
    return [aten.embedding_dense_backward(grad * scale, ids, rows + 1, rows, False)[:rows]]


@opaque()
def rmsnorm(x: Tensor, weight: Tensor, eps: float, weight_offset: float) -> Tensor:
    ops.rmsnorm.default(out := output_like(x, None), x, weight, eps, weight_offset)
    return out


@gradient_of(rmsnorm, every_input)
def _rmsnorm(needs: Needs, grad: Tensor, x: Tensor, weight: Tensor, eps: float, weight_offset: float) -> Gradients:
    dtype, width = x.dtype, x.shape[-1]
    scale = (torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square() / width + eps).rsqrt()
    if x.is_cuda and not weight_offset and x.numel():  # with an offset, 16 bits would not hold the factors
        fused: Gradients = aten._fused_rms_norm_backward(grad, x, [width], scale.contiguous(), weight, list(needs[:2]))
        return fused
    normal = x * scale
    scaled = grad * (weight.float() + weight_offset)
    return [
        ((scaled - normal * (scaled * normal).mean(-1, keepdim=True)) * scale).to(dtype) if needs[0] else None,
        (grad * normal).sum_to_size(width).to(dtype) if needs[1] else None,
    ]


@opaque()
def add_rmsnorm(residual: Tensor, x: Tensor, weight: Tensor, eps: float, weight_offset: float) -> tuple[Tensor, Tensor]:
    """The norm, and the new residual."""
    out, total = output_like(x, None), residual.clone(memory_format=torch.contiguous_format)
    ops.add_rmsnorm.default(out, total, x, weight, eps, weight_offset)
    return out, total


@gradient_of(add_rmsnorm, lambda _, results, _residual, _x, *others: (results[1], *others))
def _add_rmsnorm(
    needs: Needs, grad: Tensor, later: Tensor, total: Tensor, weight: Tensor, eps: float, weight_offset: float
) -> Gradients:
    of_total, of_weight = _rmsnorm((True, needs[2]), grad, total, weight, eps, weight_offset)
    assert of_total is not None
    return [of_total := of_total + later, of_total, of_weight]


@opaque()
def gated_silu(gate: Tensor, up: Tensor) -> Tensor:
    ops.gated_silu.default(out := output_like(gate, None), gate, up)
    return out


@gradient_of(gated_silu, every_input)
def of_gated_silu(_: Needs, grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return aten.silu_backward(grad * up, gate), grad * functional.silu(gate)


@opaque()
def gated_gelu(gate: Tensor, up: Tensor) -> Tensor:
    ops.gated_gelu.default(out := output_like(gate, None), gate, up)
    return out


@gradient_of(gated_gelu, every_input)
def of_gated_gelu(_: Needs, grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return aten.gelu_backward(grad * up, gate, approximate="tanh"), grad * functional.gelu(gate, approximate="tanh")


@opaque()
def gated_sigmoid(gate: Tensor, up: Tensor) -> Tensor:
    ops.gated_sigmoid.default(out := output_like(up, None), gate, up)
    return out


@gradient_of(gated_sigmoid, every_input)
def _gated_sigmoid(_: Needs, grad: Tensor, gate: Tensor, up: Tensor) -> Gradients:
    share = gate.float().sigmoid()
    of_gate = aten.sigmoid_backward((grad.float() * up).sum_to_size(gate.shape), share)
    return of_gate.to(gate.dtype), (grad * share).to(up.dtype)


@opaque()
def tanh(x: Tensor) -> Tensor:
    ops.tanh.default(out := output_like(x, None), x)
    return out


@gradient_of(tanh, lambda _, result, _x: (result,))
def _tanh(_: Needs, grad: Tensor, result: Tensor) -> Gradients:
    return [aten.tanh_backward(grad, result)]


@opaque()
def rope(x: Tensor, positions: Tensor, inv_freq: Tensor, interleaved: bool, attention_factor: float) -> Tensor:
    ops.rope.default(out := output_like(x, None), x, positions, inv_freq, interleaved, attention_factor)
    return out


@gradient_of(rope, lambda _, __, _x, *others: others)
def _rope(_: Needs, grad: Tensor, positions: Tensor, inv_freq: Tensor, interleaved: bool, factor: float) -> Gradients:
    """A rotation's transpose turns the other way."""
    return [rope(grad.contiguous(), positions, -inv_freq, interleaved, factor)]
