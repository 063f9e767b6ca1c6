"""The matrix products."""

import torch
from torch import Tensor

from samebits.ops.packing import FLOAT8, dequantize


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return (x.double() @ weight.double().T + (0 if bias is None else bias.double())).to(x.dtype)


def quantized_linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None = None, *, outputs: int) -> Tensor:
    """The weights are rounded first: in int4 to the dtype of the scales, and in float8 to that of `x`."""
    dtype = x.dtype if codes.dtype == FLOAT8 else scales.dtype
    return linear(x, dequantize(codes, scales, outputs, x.shape[-1], dtype), bias)


def head_linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.einsum("rhk,hnk->rhn", x.double(), weight.double()).to(x.dtype)
