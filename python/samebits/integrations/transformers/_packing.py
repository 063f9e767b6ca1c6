"""Finds the texts that are packed into a batch's rows, by where their positions start again."""

import torch
from torch import Tensor

from samebits.integrations.transformers._mask import GAP, require
from samebits.ops.gradients.define import opaque

BOUNDS = "samebits_bounds"
"""The keyword under which they travel to attention."""
MASK = "samebits_mask"
"""And that of the padding mask, for gated delta layers. transformers gives them none in a pass of one token."""
FLASH_KEYWORDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
"""A collator may say the same in these. As with transformers' SDPA, the positions count."""


def text_starts(positions: Tensor, live: Tensor) -> Tensor:
    """`[B, n]`: whether a text, or a run of padding, begins at each token."""
    positions, live = torch.broadcast_tensors(positions, live)
    later = (live[:, 1:] ^ live[:, :-1]) | (live[:, 1:] & (positions[:, 1:] <= positions[:, :-1]))
    return torch.cat([torch.ones_like(live[:, :1]), later], 1)


@opaque(
    lambda starts: torch.empty(starts.numel() + 1, dtype=torch.int64, device="cpu"), tags=[torch.Tag.cudagraph_unsafe]
)
def text_bounds(starts: Tensor) -> Tensor:
    """As the differentiable `attention` takes them. Their size does not depend on the data, for torch.compile."""
    firsts = starts.cpu().flatten().nonzero()[:, 0]
    return torch.nn.functional.pad(firsts, (0, starts.numel() + 1 - len(firsts)), value=starts.numel())


def packed_bounds(positions: Tensor, live: Tensor, batch: int, limit: int | None) -> Tensor | None:
    """`None` if each row is known to hold one text at most. Past `limit`, rope follows a row's largest position."""
    starts = text_starts(positions, live).expand(batch, -1)
    later = starts & live & (live.cumsum(1) > 1)
    if not torch.compiler.is_compiling() and (
        (starts.is_cuda and torch.cuda.is_current_stream_capturing()) or not later.any()
    ):
        return None
    require(~(later[:, 1:] & ~live[:, :-1] & (positions[:, 1:] != 0)).any(), GAP)
    if limit is not None:
        is_long = (positions * live).amax(1, keepdim=True) >= limit
        require(~(later & is_long).any(), f"cannot pack a text that passes longrope's {limit} positions")
    return text_bounds(starts)
