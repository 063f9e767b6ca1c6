"""From logits to tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from samebits._library import ops, refuse_gradients


class RowPick(NamedTuple):
    """One entry for each row of logits. NaN is skipped."""

    max: Tensor
    """float32: the largest logit."""
    second: Tensor
    """float32: the largest logit strictly below `max`, or `-inf`."""
    first: Tensor
    """int32: the lowest index of `max`, which is the greedy token. -1 for a row of NaN."""
    last: Tensor
    """int32: the highest index of `max`. It differs from `first` on a tie."""
    nan: Tensor
    """bool: the row holds a NaN."""


_PICK_DTYPES = (torch.float32, torch.float32, torch.int32, torch.int32, torch.bool)


def select(logits: Tensor, *, out: RowPick | None = None) -> RowPick:
    """The best entry of each row of `logits [..., V]`, as five tensors `[...]`."""
    refuse_gradients("select", logits=logits)
    if out is None:
        rows = logits.shape[:-1]
        out = RowPick(*[logits.new_empty(size=rows, dtype=dtype) for dtype in _PICK_DTYPES])
    ops.select.default(*out, logits)
    return out
