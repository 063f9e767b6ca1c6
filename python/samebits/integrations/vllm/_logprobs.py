"""Log-probabilities in vLLM's form: the chosen token's, and then the best tokens'. The lower id wins a tie."""

import math

import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors

from samebits.ops.sampling import log_probs, top_tokens

__all__ = ["log_probs", "of_prompt", "of_tokens"]


def of_tokens(logits: Tensor, chosen: Tensor, top: int, named: tuple[Tensor, Tensor] | None = None) -> LogprobsTensors:
    """`named` is some rows, and for each the `top` ids that it wants in place of the best, padded with -1."""
    others = top_tokens(logits, top)
    if named is not None:
        others[named[0]] = named[1]
    ids = torch.cat([chosen[:, None].int(), others], 1)
    ranks = (logits >= logits.gather(1, chosen[:, None].long())).sum(1)
    return LogprobsTensors(ids.clamp(min=0).long(), log_probs(logits, ids).masked_fill_(ids < 0, -math.inf), ranks)


def of_prompt(logits: Tensor, top: int, tokens: Tensor, **_: object) -> LogprobsTensors:
    return of_tokens(logits, tokens, top)
