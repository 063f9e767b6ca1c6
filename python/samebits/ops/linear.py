"""Matrix products: our kernel, and torch's for comparison."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from samebits.ops.library import ops, refuse_gradients

LinearMode = Literal["fixed", "rows", "gemm", "batched_gemv"]


def _one_call_per_row(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # Each row is copied because a BLAS library also picks its kernel by the address's alignment.
    results = [torch.nn.functional.linear(row.clone(), weight, bias) for row in rows.split(1)]
    return torch.cat(results)


def _batched_gemv(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    weights = weight.T.expand(len(rows), -1, -1)
    return (torch.bmm(rows[:, None], weights) if bias is None else torch.baddbmm(bias, rows[:, None], weights))[:, 0]


_TORCH_MODES: dict[str, Callable[[Tensor, Tensor, Tensor | None], Tensor]] = {
    "rows": _one_call_per_row,
    "gemm": torch.nn.functional.linear,
    "batched_gemv": _batched_gemv,
}


def check_linear_mode(name: str, mode: str) -> None:
    if mode != "fixed" and mode not in _TORCH_MODES:
        raise ValueError(f"{name} needs to be one of fixed, {', '.join(_TORCH_MODES)}, got {mode!r}")


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    mode: LinearMode = "fixed",
    constant_weight: bool = False,
    next_weight: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x [..., K] @ weight [N, K].T + bias [N]`, as `[..., N]`.

    Args:
        mode: `"fixed"` is our kernel. The others call torch's matmul: `"rows"` once for each row, `"gemm"` once, and
            `"batched_gemv"` once as a batch of single rows. The last two give up the promise.
        constant_weight: your word that no earlier kernel on the stream is still writing `weight`, which lets the GPU
            start loading it before that kernel ends.
        next_weight: a matrix that a later call will read. The GPU may fetch part of it into L2 as this call ends,
            while memory would be idle. It changes no result.
    """
    refuse_gradients("linear", x=x, weight=weight, bias=bias, next_weight=next_weight, out=out)
    if out is None:
        out = x.new_empty(size=(*x.shape[:-1], *weight.shape[:1]))
    if mode == "fixed":
        ops.linear.default(out, x, weight, bias, constant_weight, next_weight)
        return out

    check_linear_mode("linear: mode", mode)
    rows = x.reshape(x.shape[:-1].numel(), *x.shape[-1:])
    # A call with no rows launches nothing, and gives these modes the same checks of the operands.
    ops.linear.default(out.new_empty((0, *out.shape[-1:])), rows[:0], weight, bias, False, next_weight)
    if out.shape[:-1] != x.shape[:-1]:
        raise RuntimeError(f"linear: out needs shape {[*x.shape[:-1], len(weight)]}, got {list(out.shape)}")
    return out.copy_(_TORCH_MODES[mode](rows, weight, bias).view(out.shape))
