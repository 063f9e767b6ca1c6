"""What a batch of running prompts keeps on the device."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.ops.sampling import sample

round_ops: Any = torch.ops._samebits_rounds


class Sampling(NamedTuple):
    temperature: float
    top_k: int
    top_p: float


class Texts(NamedTuple):
    """int32. A sequence runs while its length is below its limit, and its last token's key is not yet cached."""

    tokens: Tensor  # [batch, capacity]
    lengths: Tensor  # [batch]
    limits: Tensor  # [batch]


def upload(target: Tensor, values: Sequence[Any]) -> None:
    target.copy_(torch.tensor(values, dtype=target.dtype, device="cpu"), non_blocking=True)


class BatchState:
    """Every setting is a tensor, so that the same graphs serve every call."""

    def __init__(self, batch: int, capacity: int, vocab_size: int, device: torch.device) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self.texts = Texts(zeros(batch, capacity), zeros(batch), zeros(batch))
        self.seeds = zeros(batch, dtype=torch.int64)
        self.is_end = zeros(vocab_size, dtype=torch.bool)
        self._temperature_and_top_p, self._top_k = zeros(2, dtype=torch.float32), zeros(1)

    def configure(self, sampling: Sampling, end_tokens: Collection[int]) -> None:
        vocab_size = len(self.is_end)
        upload(self._temperature_and_top_p, [sampling.temperature, sampling.top_p])
        upload(self._top_k, [min(sampling.top_k, vocab_size)])
        is_end = torch.zeros_like(self.is_end, device="cpu")
        is_end[torch.tensor([t for t in end_tokens if 0 <= t < vocab_size], dtype=torch.int64, device="cpu")] = True
        self.is_end.copy_(is_end, non_blocking=True)

    def load(self, prompts: Sequence[Sequence[int]], budgets: Sequence[int], seeds: Sequence[int]) -> None:
        """Sequences past the last prompt stay idle."""
        idle = len(self.seeds) - len(prompts)
        for row, prompt in zip(self.texts.tokens, prompts, strict=False):
            upload(row[: len(prompt)], prompt)
        upload(self.texts.lengths, [*map(len, prompts), *[1] * idle])
        upload(
            self.texts.limits, [len(ids) + budget for ids, budget in zip(prompts, budgets, strict=True)] + [0] * idle
        )
        upload(self.seeds, [*seeds, *[0] * idle])

    def sample(self, logits: Tensor, seeds: Tensor, positions: Tensor, token_ids: Tensor | None, out: Tensor) -> None:
        temperature, top_p = self._temperature_and_top_p[:, None].expand(2, len(out))
        top_k = self._top_k.expand(len(out))
        sample(
            logits, seeds, positions, temperature=temperature, top_k=top_k, top_p=top_p, token_ids=token_ids, out=out
        )
