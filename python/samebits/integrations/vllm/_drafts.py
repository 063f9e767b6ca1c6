"""A draft token is accepted where it equals the target's own pick, so no drafter changes a text."""

import torch
from torch import Tensor


def accepted(picks: Tensor, tokens: Tensor, offsets: Tensor, draft_tokens: int) -> tuple[Tensor, Tensor]:
    """Each request's picks, `[requests, draft_tokens + 1]`, and how many of them count. `tokens` are the rows' own."""
    rows = offsets[:-1, None] + torch.arange(draft_tokens + 1, device=picks.device)
    is_own, rows = rows < offsets[1:, None], rows.clamp(max=len(picks) - 1)
    sampled = picks[rows]
    guessed = (sampled[:, :-1] == tokens[rows[:, 1:]]) & is_own[:, 1:]
    return sampled, 1 + guessed.cumprod(1).sum(1, dtype=torch.int32)
