"""How often the shortlist holds what the full head would choose."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.factors.file import Factors
from samebits.factors.module import CandidateHead


class Recall(NamedTuple):
    num_candidates: int
    recall: float
    """The share of positions whose best token is in the shortlist."""
    mass: float
    """The mean probability that the full head gives to the shortlist."""
    positions: int


@torch.no_grad()
def measure_recall(
    factors: Factors, lm_head: Tensor, hidden_states: Tensor, candidate_counts: Sequence[int] = (16, 64, 256)
) -> list[Recall]:
    """Runs the op on `hidden_states [N, H]`, beside the full head in float32. Counts above V are cut to V."""
    if hidden_states.ndim != 2 or len(hidden_states) == 0:
        raise ValueError(f"measure_recall: hidden_states needs shape [1 or more, H], got {list(hidden_states.shape)}")
    exact = lm_head.float()
    narrow = lm_head.to(lm_head.dtype if lm_head.element_size() == 2 else torch.float16, copy=True)  # aligned, for all
    heads = [CandidateHead(factors, narrow, count) for count in sorted({min(c, len(exact)) for c in candidate_counts})]
    totals = torch.zeros(len(heads), 2, dtype=torch.float64, device=exact.device)
    for rows in hidden_states.to(exact.device).split(256):
        probabilities = (rows.float() @ exact.T).softmax(-1)
        best = probabilities.amax(-1)
        for head, total in zip(heads, totals, strict=True):
            listed = probabilities.gather(1, head(rows.to(narrow.dtype).contiguous())[0].long())
            total += torch.stack([(listed.amax(-1) == best).sum(), listed.sum()])
    shares = (totals / len(hidden_states)).tolist()
    return [
        Recall(head.num_candidates, recall, mass, len(hidden_states))
        for head, (recall, mass) in zip(heads, shares, strict=True)
    ]
