"""The low-rank candidate head: the op and its planner."""

import torch
from torch import Tensor

from samebits import _host
from samebits._host import CandidateHeadPlan, DeviceFacts
from samebits.ops.device import DeviceLike, device_facts
from samebits.ops.library import dtype_name, ops, refuse_gradients
from samebits.ops.quantized_up import Quantization, stored_dtype

MAX_CANDIDATES = 256


def candidate_head(
    hidden: Tensor,
    down: Tensor | None,
    up: Tensor,
    lm_head: Tensor,
    num_candidates: int,
    *,
    up_scale: Tensor | None = None,
    out: tuple[Tensor, Tensor] | None = None,
    workspace: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each row's best tokens, found without reading all of `lm_head [V, H]`. The true best token can be missing.

    Shortlists the `num_candidates` largest of `hidden [R, H] @ down [r, H].T @ up [V, r].T`, then ranks those by their
    exact logits. Returns int32 `ids`, best first, and float32 `log_probs` over the shortlist, both `[R, Kc]`.

    Args:
        down: `None` skips the projection; then r is H.
        up_scale: goes with an int8 or int4 `up`, as `quantize_up` makes them.
        out: `(ids, log_probs)` to write into.
        workspace: uint8, sized by `plan_candidate_head`. Any size from the plan's minimum gives the same bits.
    """
    if out is None:
        if not 1 <= num_candidates <= MAX_CANDIDATES:
            raise RuntimeError(
                f"candidate_head: num_candidates needs to be from 1 to {MAX_CANDIDATES}, got {num_candidates}"
            )
        shape = (*hidden.shape[:1], num_candidates)
        out = hidden.new_empty(size=shape, dtype=torch.int32), hidden.new_empty(size=shape, dtype=torch.float32)
    ids, log_probs = out
    if ids.shape[-1:] != (num_candidates,):
        raise RuntimeError(f"candidate_head: ids needs shape [R, {num_candidates}], got {list(ids.shape)}")
    refuse_gradients(
        "candidate_head", hidden=hidden, down=down, up=up, lm_head=lm_head, up_scale=up_scale, out=log_probs
    )
    ops.candidate_head.default(ids, log_probs, hidden, down, up, lm_head, up_scale, workspace)
    return ids, log_probs


def plan_candidate_head(
    max_rows: int,
    hidden_size: int,
    vocab_size: int,
    rank: int | None,
    num_candidates: int,
    *,
    dtype: torch.dtype = torch.bfloat16,
    quantize: Quantization | None = None,
    workspace_limit: int | None = None,
    device: DeviceLike | DeviceFacts = None,
) -> CandidateHeadPlan:
    """The plan that `candidate_head` follows for up to `max_rows` rows. It launches nothing.

    Raises for a shape or a device that the op would refuse.

    Args:
        rank: `None` for no projection.
        workspace_limit: in bytes. The plan gives up speed until it fits, and raises below `min_workspace_bytes`.
    """
    up_dtype = stored_dtype("plan_candidate_head", quantize, dtype)
    return _host.plan_candidate_head(
        device_facts(device), max_rows, hidden_size, vocab_size, rank, num_candidates, dtype_name(dtype),
        dtype_name(up_dtype), workspace_limit,
    )  # fmt: skip
