"""The matrix product."""

from torch import Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return (x.double() @ weight.double().T + (0 if bias is None else bias.double())).to(x.dtype)
