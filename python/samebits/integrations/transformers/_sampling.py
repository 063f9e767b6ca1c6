"""Logits processors that treat each prompt of a batch as they would treat it alone."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, TopPLogitsWarper

from samebits.integrations._layout import dense_rows
from samebits.models.seeds import sampling_key
from samebits.ops.sampling import sample


def unpadded(ids: Tensor, pads: Sequence[int]) -> list[Tensor]:
    """Each prompt's rows, which are its beams or samples, without their left padding."""
    return [rows[:, pad:] for rows, pad in zip(ids.chunk(len(pads)), pads, strict=True)]


class EachPrompt(LogitsProcessor):
    """Gives each prompt a processor of its own, which sees neither padding nor other prompts."""

    def __init__(self, processors: Sequence[Callable[[Any, Any], Tensor]], pads: Sequence[int]) -> None:
        self.processors, self.pads = processors, pads

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        parts = zip(self.processors, unpadded(input_ids, self.pads), scores.chunk(len(self.pads)), strict=True)
        # The copy aligns the rows, since torch's sums on a GPU follow the address.
        return torch.cat([processor(ids, rows.clone()) for processor, ids, rows in parts])


class TopP(LogitsProcessor):
    """transformers' top-p filter with its sums in fixed point, where their order cannot matter."""

    def __init__(self, stock: TopPLogitsWarper) -> None:
        self.stock = stock

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        ascending, order = scores.sort(stable=True)
        mass = ((ascending - ascending[:, -1:]).exp() * 2.0**40).long().cumsum(1)
        dropped = mass <= mass[:, -1:].double() * (1 - self.stock.top_p)
        dropped[:, -self.stock.min_tokens_to_keep :] = False
        return scores.masked_fill(dropped.scatter(1, order, dropped), self.stock.filter_value)


class Draw(LogitsProcessor):
    """Samples each row's token with noise of the row's own, and lifts its score so that a greedy step takes it."""

    def __init__(self, prompts: Sequence[tuple[int, ...]], width: int, device: torch.device) -> None:
        """`prompts` has the tokens of each row, and `width` is the length of the ids at the first step."""
        seed, seen, keys = int(torch.randint(2**62, (), device=device)), Counter[tuple[int, ...]](), []
        for prompt in prompts:
            keys.append(sampling_key(seed + seen[prompt], prompt))
            seen[prompt] += 1
        self.keys, self.width = torch.tensor(keys, device=device), width
        self.lifted: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        step, keys = input_ids.shape[1] - self.width, self.keys.to(scores.device)
        tokens = sample(dense_rows(scores), keys, torch.full_like(keys, step)).long()[:, None]
        torch._assert_async((tokens >= 0).all(), "samebits cannot sample from scores that hold NaN or are all -inf")
        self.lifted[step] = tokens, scores.gather(1, tokens)
        return scores.scatter(1, tokens, torch.finfo(scores.dtype).max)

    def restore(self, kept_scores: Sequence[Tensor] | None) -> None:
        """Undoes the lift in the scores that `generate` keeps for `output_scores`, one for each step."""
        for step, (tokens, scores) in self.lifted.items():
            if kept_scores and step < len(kept_scores):
                kept_scores[step].scatter_(1, tokens, scores)
        self.lifted.clear()
