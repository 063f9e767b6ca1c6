"""Fits factors to the hidden states that a head really sees.

Plain SVD spends its rank on directions that hidden states never take, and on tokens that are never likely. This fit
minimises the error of the logits over the given states, with each token weighted by how likely it is.
"""

import torch
from torch import Tensor

from samebits.factors.file import Factors, head_fingerprint
from samebits.ops.candidate_head import plan_candidate_head
from samebits.ops.quantized_up import Quantization, quantize_up

_RIDGE = 1e-3  # of the median eigenvalue
_ROWS_AT_ONCE = 1024  # of the states or of the head; bounds the temporaries


def check_fit(op: str, lm_head: Tensor, rank: int | None, quantize: Quantization | None) -> None:
    """Refuses what the op would refuse later."""
    if lm_head.ndim != 2 or not lm_head.is_floating_point():
        raise ValueError(f"{op}: lm_head needs to be a floating [V, H], got {lm_head.dtype} {list(lm_head.shape)}")
    if rank is None and quantize is None:
        raise ValueError(f"{op}: give a rank, a quantization or both; with neither, the shortlist reads the whole head")
    try:
        plan_candidate_head(1, lm_head.shape[1], len(lm_head), rank, 1, quantize=quantize, device="cpu")
    except (RuntimeError, ValueError) as error:
        raise ValueError(str(error).replace("plan_candidate_head", op)) from None


def _token_weights(head: Tensor, states: Tensor) -> Tensor:
    """The square root of each token's mean probability, normalised."""
    total = head.new_zeros(len(head))
    for rows in states.split(_ROWS_AT_ONCE // 4):
        total += (rows @ head.T).softmax(-1).sum(0)
    return total.sqrt() / total.sqrt().sum()


def _gram(matrix: Tensor, weights: Tensor) -> Tensor:
    """`matrix.T @ diag(weights) @ matrix`, in float64."""
    total = matrix.new_zeros((matrix.shape[1],) * 2, dtype=torch.float64)
    for rows, row_weights in zip(matrix.split(_ROWS_AT_ONCE), weights.split(_ROWS_AT_ONCE), strict=True):
        total += (rows.double().T * row_weights) @ rows.double()
    return total


def _low_rank(centred: Tensor, states: Tensor, weights: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    variances, axes = torch.linalg.eigh(_gram(states, states.new_full((len(states),), 1 / len(states))))
    # The second term holds where fewer states than dimensions leave the median at zero.
    spreads = (variances.clamp(min=0) + _RIDGE * variances.median().clamp(min=1e-4 * variances.mean())).sqrt()
    colour = axes * spreads  # its inverse whitens the states
    energies, directions = torch.linalg.eigh(colour.T @ _gram(centred, weights) @ colour)
    energies, directions = energies.flip(0)[:rank], directions.flip(1)[:, :rank]
    # Each factor takes half of a direction's size, which keeps the columns of a quantisation group alike.
    sizes = (energies / energies[0]).nan_to_num(1).clamp(min=1e-8) ** 0.25
    down = (axes / spreads) @ (directions * sizes)
    return down.T.float(), centred @ (colour @ (directions / sizes)).float()


@torch.no_grad()
def fit_factors(
    lm_head: Tensor, hidden_states: Tensor, rank: int | None, *, quantize: Quantization | None = None
) -> Factors:
    """Factors of `lm_head [V, H]` for inputs like `hidden_states [N, H]`. Give ten or more states for each dimension.

    They are bfloat16 for a bfloat16 head, and otherwise float16.

    Args:
        rank: `None` skips the projection, so that `up` is the whole head, quantised.
    """
    check_fit("fit_factors", lm_head, rank, quantize)
    if hidden_states.shape[1:] != lm_head.shape[1:] or len(hidden_states) == 0:
        raise ValueError(
            f"fit_factors: hidden_states needs shape [1 or more, {lm_head.shape[1]}], got {list(hidden_states.shape)}"
        )
    head, states = lm_head.to(torch.float32, copy=True), hidden_states.to(lm_head.device, torch.float32)
    weights = _token_weights(head, states)
    if not (weights.isfinite().all() and states.any()):
        raise ValueError("fit_factors: lm_head and hidden_states need to be finite, and the states not all zero")
    head -= weights @ head  # moves all of a row's scores alike, so no rank need be spent on it

    dtype = torch.bfloat16 if lm_head.dtype == torch.bfloat16 else torch.float16
    down, up = (None, head) if rank is None else _low_rank(head, states, weights, rank)
    down = None if down is None else down.to(dtype).contiguous()
    up, up_scale = (up.to(dtype), None) if quantize is None else quantize_up(up, quantize, dtype=dtype)
    if not all(part.isfinite().all() for part in (down, up, up_scale) if part is not None):
        raise ValueError("fit_factors: the factors pass the range of float16; give lm_head in bfloat16")
    return Factors(down, up, up_scale, head_fingerprint(lm_head))
