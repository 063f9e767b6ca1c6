"""What FlashAttention 2 documents, in plain torch."""

import torch

from support import INF


def plain_attention(q, k, v, causal=False, window_size=(-1, -1), softcap=0.0, slopes=None, softmax_scale=None):
    """One sequence, in its inputs' dtype: q [n, Hq, D] over k and v [L, Hkv, D]."""
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = torch.einsum("nhd,lhd->hnl", q, k) * (softmax_scale or q.shape[2] ** -0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    ahead = torch.arange(len(k)) - (torch.arange(len(q)) + len(k) - len(q))[:, None]
    if slopes is not None:
        scores = scores - (slopes[:, None, None] * ahead.abs()).to(q.dtype)
    left, right = (INF if bound < 0 else bound for bound in window_size)
    scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -INF)
    lse = scores.logsumexp(-1)
    return torch.einsum("hnl,lhd->nhd", scores.softmax(-1).nan_to_num(0), v), lse.masked_fill(lse == -INF, INF)
