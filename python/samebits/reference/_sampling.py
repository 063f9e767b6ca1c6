"""From logits to tokens. Sampling is by a full sort, with the ops' own noise."""

import math

import torch
from torch import Tensor

from samebits.ops.sampling import RowPick


def select(logits: Tensor) -> RowPick:
    values, nan = logits.float(), logits.isnan()
    top = values.masked_fill(nan, -math.inf).amax(-1, keepdim=True)
    index = torch.arange(values.shape[-1], device=values.device, dtype=torch.int32)
    last = index.where(values == top, -1).amax(-1)
    first = index.where(values == top, len(index)).amin(-1).minimum(last)
    return RowPick(top[..., 0], values.where(values < top, -math.inf).amax(-1), first, last, nan.any(-1))


def _splitmix64(state: Tensor, counter: Tensor | int) -> Tensor:
    """In int64, whose products wrap as unsigned ones do."""

    def folded(bits: Tensor, shift: int) -> Tensor:
        return bits ^ (bits >> shift & (1 << 64 - shift) - 1)

    bits = state + (torch.as_tensor(counter, device=state.device).long() + 1) * (0x9E3779B97F4A7C15 - 2**64)
    bits = folded(bits, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = folded(bits, 27) * (0x94D049BB133111EB - 2**64)
    return folded(bits, 31)


def gumbel_noise(seeds: Tensor, positions: Tensor, token_ids: Tensor) -> Tensor:
    """float64 `[..., V]`, for `seeds` and `positions [...]` and `token_ids [V]` or `[..., V]`."""
    stream = _splitmix64(_splitmix64(seeds.long(), 0), positions)
    bits = _splitmix64(stream[..., None], token_ids) | 1
    uniform = (bits.double() / 2.0**64 + (bits < 0)).clamp(max=1 - 2**-24)
    return -(-(-uniform).log1p()).log()


def _by_row(option: float | Tensor, logits: Tensor) -> Tensor:
    return torch.as_tensor(option, dtype=torch.float64, device=logits.device).expand(logits.shape[:-1])[..., None]


def sample(
    logits: Tensor,
    seeds: Tensor,
    positions: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    token_ids: Tensor | None = None,
) -> Tensor:
    heat, count, share, ratio = (_by_row(option, logits) for option in (temperature, top_k, top_p, min_p))
    places = torch.arange(logits.shape[-1], device=logits.device)
    ids, by_id = (places if token_ids is None else token_ids.long()).expand(logits.shape).sort()
    values = logits.double().gather(-1, by_id).masked_fill((ids < 0) | (ids >= 2**31), -math.inf)
    usable = values.isfinite().any(-1, keepdim=True) & ~values.isnan().any(-1, keepdim=True)
    usable &= (heat >= 0) & heat.isfinite() & (count >= 0) & (share > 0) & (share <= 1) & (ratio >= 0) & (ratio <= 1)

    values, order = (values + 0.0).sort(descending=True, stable=True)
    ids, best = ids.gather(-1, order), values[..., :1]
    scores = ((values - best) / heat).masked_fill((count > 0) & (places >= count), -math.inf)
    probabilities = scores.softmax(-1)
    dropped = ((probabilities.cumsum(-1) - probabilities >= share) & (share < 1)) | (scores.exp() < ratio)
    noisy = (scores + gumbel_noise(seeds, positions, ids)).masked_fill(dropped, -math.inf)
    winner = noisy.argmax(-1, keepdim=True).masked_fill((heat == 0) | (best == math.inf), 0)
    return ids.gather(-1, winner).masked_fill(~usable, -1)[..., 0].int()


def top_tokens(logits: Tensor, count: int) -> Tensor:
    usable = logits.isfinite().any(-1, keepdim=True) & ~logits.isnan().any(-1, keepdim=True)
    ids = (logits.double() + 0.0).argsort(descending=True, stable=True).masked_fill(~usable, -1)
    return torch.nn.functional.pad(ids, (0, count - logits.shape[-1]), value=-1).int()


def log_probs(logits: Tensor, ids: Tensor, *, temperature: float | Tensor = 1.0) -> Tensor:
    """float64 for float64 logits, and otherwise float32."""
    heat = _by_row(temperature, logits)
    scores = logits.double() / heat.where((heat > 0) & heat.isfinite(), math.nan)
    table = torch.nn.functional.pad(scores, (0, 1), value=-math.inf).log_softmax(-1)
    lists = ids.long() if ids.ndim == logits.ndim else ids.long()[..., None]
    picked = table.gather(-1, lists.clamp(0, logits.shape[-1])).masked_fill(lists < 0, 0)
    return picked.reshape(ids.shape).to(torch.promote_types(logits.dtype, torch.float32))
