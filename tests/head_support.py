"""Inputs and comparisons for the candidate head's tests."""

from dataclasses import dataclass, replace

import pytest
import torch
from torch import Tensor

import samebits
from host_calls import unwritten
from samebits import reference
from samebits.ops.quantized_up import quantization_of

FORMS = [None, "int8", "int4"]


@dataclass
class Head:
    hidden: Tensor
    down: Tensor | None
    up: Tensor
    lm_head: Tensor
    candidates: int
    up_scale: Tensor | None = None

    def run(self, op=samebits.candidate_head, **options):
        return op(self.hidden, self.down, self.up, self.lm_head, self.candidates, up_scale=self.up_scale, **options)

    def call(self):
        """The wrapper's arguments, for `run_on`."""
        shape = (len(self.hidden), self.candidates)
        inputs = {name: value for name, value in vars(self).items() if name != "candidates"}
        return {"out": (unwritten(shape, torch.int32), unwritten(shape)), "num_candidates": self.candidates} | inputs

    def rows(self, index):
        return replace(self, hidden=self.hidden[index])

    def plan(self, device=None, **options):
        return samebits.plan_candidate_head(
            *self.hidden.shape, len(self.up), None if self.down is None else len(self.down), self.candidates,
            dtype=self.hidden.dtype, quantize=quantization_of(self.up),
            device=device or self.hidden.device, **options,
        )  # fmt: skip

    def assert_matches_reference(self, **options):
        """For inputs whose scores and logits are exact in float32."""
        (ids, log_probs), (want_ids, want_log_probs) = self.run(**options), self.run(reference.candidate_head)
        assert torch.equal(ids, want_ids)
        torch.testing.assert_close(log_probs, want_log_probs, rtol=1e-6, atol=2e-6)


def skip_float32_on_gpu(device, dtype):
    if device.type == "cuda" and dtype == torch.float32:
        pytest.skip("the candidate head takes float32 on the CPU only")


def integer_head(rows, width, vocab, rank, candidates, dtype=torch.float16, form=None):
    """Small integers: every sum is exact in any order, and ties are everywhere. `rank=None` has no projection."""

    def draw(most, *shape):
        return torch.randint(-most, most + 1, shape).to(dtype)

    down, rank = (None, width) if rank is None else (draw(1, rank, width), rank)
    if form == "int8":
        up, up_scale = torch.randint(-128, 128, (vocab, rank), dtype=torch.int8), draw(2, vocab)
    elif form == "int4":
        up, up_scale = torch.randint(0, 256, (vocab, rank // 2), dtype=torch.uint8), draw(3, vocab, -(-rank // 64), 2)
    else:
        up, up_scale = draw(1, vocab, rank), None
    return Head(draw(1, rows, width), down, up, draw(1, vocab, width), candidates, up_scale)


def random_head(rows, width, vocab, rank, candidates, dtype=torch.float16, form=None):
    down = None if rank is None else (torch.randn(rank, width) / width**0.5).to(dtype)
    up = torch.randn(vocab, rank or width).to(dtype)
    up, up_scale = (up, None) if form is None else samebits.quantize_up(up, form)
    lm_head = (torch.randn(vocab, width) / width**0.5).to(dtype)
    return Head(torch.randn(rows, width).to(dtype), down, up, lm_head, candidates, up_scale)


def ladder(plan_for):
    """Every plan that some workspace limit gives, from the preferred to the least."""
    plans = [plan_for(workspace_limit=None)]
    while plans[-1].workspace_bytes > plans[-1].min_workspace_bytes:
        plans.append(plan_for(workspace_limit=plans[-1].workspace_bytes - 1))
    return plans
