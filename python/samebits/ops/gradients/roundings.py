"""Steps whose roundings have to stay. torch.compile keeps float32 between the elementwise ops that it can see."""

import torch
from torch import Tensor

from samebits.ops.gradients.define import Gradients, Needs, gradient_of, opaque
from samebits.ops.library import output_like


@opaque()
def add_scaled(base: Tensor, update: Tensor, scale: float) -> Tensor:
    """`base + update * scale`, rounded after each step."""
    return (update * scale).add_(base)


@gradient_of(add_scaled, lambda _, __, _base, _update, scale: (scale,))
def _add_scaled(_: Needs, grad: Tensor, scale: float) -> Gradients:
    return grad, grad * scale


@opaque()
def stored(x: Tensor) -> Tensor:
    """A copy, which really has its dtype."""
    return output_like(x, None).copy_(x)


@gradient_of(stored, lambda *_: ())
def _stored(_: Needs, grad: Tensor) -> Gradients:
    return [grad]


def rounded(x: Tensor) -> Tensor:
    """The result of one of torch's elementwise ops, with the rounding that it has in eager mode."""
    return stored(x) if torch.compiler.is_compiling() else x
