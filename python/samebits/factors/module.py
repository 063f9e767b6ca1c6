"""The candidate head as a module."""

import torch
from torch import Tensor, nn

from samebits._host import CandidateHeadPlan
from samebits._text import FileName
from samebits.factors.file import Factors, head_fingerprint
from samebits.ops.candidate_head import candidate_head, plan_candidate_head
from samebits.ops.quantized_up import quantization_of


def _aligned(matrix: Tensor) -> Tensor:
    usable = matrix.stride(1) == 1 and matrix.data_ptr() % 16 == matrix.stride(0) * matrix.element_size() % 16 == 0
    return matrix if usable else matrix.clone(memory_format=torch.contiguous_format)


class CandidateHead(nn.Module):
    """`candidate_head` with its factors, its plan and its workspace. It has one workspace, so use it on one stream.

    The factors take `lm_head`'s device and dtype. `lm_head [V, H]` is not in `state_dict`. It is shared, unless its
    rows are not aligned, as in a checkpoint that is mapped from a file: then it is copied.

    Args:
        max_rows: the most rows that a call is planned for. 64 covers any number.
        workspace_limit: in bytes, as in `plan_candidate_head`.
    """

    lm_head: Tensor
    down: Tensor | None
    up: Tensor
    up_scale: Tensor | None

    def __init__(
        self,
        factors: Factors,
        lm_head: Tensor,
        num_candidates: int = 64,
        *,
        max_rows: int = 64,
        workspace_limit: int | None = None,
    ) -> None:
        super().__init__()
        if lm_head.ndim != 2 or head_fingerprint(lm_head) != factors.fingerprint:
            raise ValueError(
                "CandidateHead: these factors were made for another model's head than this one of shape "
                f"{list(lm_head.shape)}; run `samebits factorize` on this model"
            )
        self.num_candidates, self.max_rows, self.workspace_limit = num_candidates, max_rows, workspace_limit
        self.register_buffer("lm_head", _aligned(lm_head.detach()), persistent=False)
        for name, part in {"down": factors.down, "up": factors.up, "up_scale": factors.up_scale}.items():
            dtype = lm_head.dtype if part is None or part.is_floating_point() else part.dtype
            self.register_buffer(name, None if part is None else part.to(lm_head.device, dtype))
        self._workspace = self._new_workspace()
        self._planned_for = (lm_head.device, lm_head.dtype)
        self(self.lm_head[:0])  # launches nothing, and checks every shape

    @classmethod
    def from_file(
        cls,
        path: FileName,
        lm_head: Tensor,
        num_candidates: int = 64,
        *,
        max_rows: int = 64,
        workspace_limit: int | None = None,
    ) -> "CandidateHead":
        """From a file that `samebits factorize` wrote for the model whose output matrix is `lm_head`."""
        return cls(Factors.load(path), lm_head, num_candidates, max_rows=max_rows, workspace_limit=workspace_limit)

    @property
    def plan(self) -> CandidateHeadPlan:
        vocab_size, hidden_size = self.lm_head.shape
        return plan_candidate_head(
            self.max_rows, hidden_size, vocab_size, None if self.down is None else len(self.down), self.num_candidates,
            dtype=self.lm_head.dtype, quantize=quantization_of(self.up), workspace_limit=self.workspace_limit,
            device=self.lm_head.device,
        )  # fmt: skip

    @property
    def workspace(self) -> Tensor:
        """Made anew after the module has moved to another device or dtype."""
        if self._planned_for != (self.lm_head.device, self.lm_head.dtype):
            self._workspace = self._new_workspace()
            self._planned_for = (self.lm_head.device, self.lm_head.dtype)
        return self._workspace

    def _new_workspace(self) -> Tensor:
        return self.lm_head.new_empty(self.plan.workspace_bytes, dtype=torch.uint8)

    def forward(self, hidden: Tensor, *, out: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """`(ids, log_probs)`, both `[R, num_candidates]`, for `hidden [R, H]`."""
        return candidate_head(
            hidden, self.down, self.up, self.lm_head, self.num_candidates,
            up_scale=self.up_scale, out=out, workspace=self.workspace,
        )  # fmt: skip

    def extra_repr(self) -> str:
        rank = None if self.down is None else len(self.down)
        return f"rank={rank}, quantize={quantization_of(self.up)}, num_candidates={self.num_candidates}"
