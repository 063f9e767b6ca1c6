"""Between other libraries' tensor layouts and conventions, and ours."""

import torch
from torch import Tensor

from samebits.integrations._checks import CallError


def dense_rows(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if its last stride is not the 1 that the ops need."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def heads_first(op: str, name: str, tensor: Tensor) -> Tensor:
    """A view of `[B, tokens, heads, D]` as `[B, heads, tokens, D]`."""
    if tensor.ndim != 4:
        raise CallError(f"{op}: {name} needs 4 dimensions, with tokens before heads, got shape {list(tensor.shape)}")
    return tensor.transpose(1, 2)


def peers_lse(lse: Tensor) -> Tensor:
    """A row with no keys has `+inf` where we have `-inf`."""
    return lse.nan_to_num(nan=torch.nan, posinf=torch.inf, neginf=torch.inf)
