"""`linear` with gradients."""

from torch import Tensor

from samebits.ops.gradients.define import Gradients, Needs, every_input, gradient_of, opaque
from samebits.ops.library import ops


@opaque()
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, schedule: str | None) -> Tensor:
    ops.linear.default(out := x.new_empty((*x.shape[:-1], *weight.shape[:1])), x, weight, bias, False, None, schedule)
    return out


@gradient_of(linear, lambda needs, _, x, weight, *__: (x if needs[1] else None, weight if needs[0] else None))
def _linear(needs: Needs, grad: Tensor, x: Tensor | None, weight: Tensor | None) -> Gradients:
    rows = as_rows(grad)
    return [
        None if weight is None else (rows @ weight).view(*grad.shape[:-1], weight.shape[1]),
        None if x is None else rows.T @ as_rows(x),
        rows.sum(0) if needs[2] else None,
    ]


@opaque()
def head_linear(x: Tensor, weight: Tensor) -> Tensor:
    ops.head_linear.default(out := x.new_empty((*x.shape[:2], *weight.shape[1:2])), x, weight)
    return out


@gradient_of(head_linear, every_input)
def _head_linear(needs: Needs, grad: Tensor, x: Tensor, weight: Tensor) -> Gradients:
    grad = grad.transpose(0, 1)
    return (grad @ weight).transpose(0, 1) if needs[0] else None, grad.mT @ x.transpose(0, 1) if needs[1] else None


def as_rows(tensor: Tensor) -> Tensor:
    return tensor[None] if tensor.ndim == 1 else tensor.flatten(0, -2)
