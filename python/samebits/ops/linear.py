"""Matrix products: our kernels and their planner, and torch's for comparison."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from samebits import _host
from samebits._host import DeviceFacts, LinearPlan
from samebits.ops.device import DeviceLike, device_facts
from samebits.ops.gradients import linear as gradients
from samebits.ops.library import dtype_name, needs_gradients, ops, refuse_gradients, refuse_options
from samebits.ops.packing import MXFP4
from samebits.ops.quantized_weight import QuantizedWeight, WeightFormat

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
    weight: Tensor | QuantizedWeight,
    bias: Tensor | None = None,
    *,
    mode: LinearMode = "fixed",
    constant_weight: bool = False,
    next_weight: Tensor | QuantizedWeight | None = None,
    schedule: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x [..., K] @ weight [N, K].T + bias [N]`, as `[..., N]`.

    A `QuantizedWeight` gives the bits of its `dequantize()`.

    Args:
        mode: `"fixed"` is our kernel. The others call torch's matmul: `"rows"` once for each row, `"gemm"` once, and
            `"batched_gemv"` once as a batch of single rows. The last two give up the promise.
        constant_weight: your word that no earlier kernel on the stream is still writing `weight`, which lets the GPU
            start loading it before that kernel ends.
        next_weight: a matrix that a later call will read. The GPU may fetch part of it into L2 as this call ends,
            while memory would be idle. It changes no result, and is ignored if either matrix is quantised.
        schedule: forces one of `linear_schedules`. It changes no bit.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"linear: x needs to be a tensor, got {type(x).__name__}")
    if mode != "fixed" and (schedule is not None or isinstance(weight, QuantizedWeight)):
        raise ValueError(f"linear: a schedule or a QuantizedWeight needs mode='fixed', got {mode!r}")
    if isinstance(weight, QuantizedWeight):
        if weight.codes.dtype == MXFP4:
            raise ValueError("linear: weight needs to be int4 or float8. MXFP4 is for experts")
        if x.dtype != weight.dtype or x.shape[-1:] != weight.shape[1:]:
            raise RuntimeError(
                f"linear: x needs the weight's dtype {dtype_name(weight.dtype)} and shape [..., {weight.shape[1]}], "
                f"got {dtype_name(x.dtype)} and {list(x.shape)}"
            )
        if not needs_gradients(x, bias):
            return quantized_linear(
                x, weight.codes, weight.scales, bias, outputs=weight.shape[0], constant_weight=constant_weight,
                schedule=schedule, out=out,
            )  # fmt: skip
        weight, schedule = weight.dequantize(), None
    if isinstance(next_weight, QuantizedWeight):
        next_weight = None
    if needs_gradients(x, weight, bias, out):
        refuse_options("linear", out=out, mode=mode != "fixed")
        return gradients.linear(x, weight, bias, schedule)
    if out is None:
        out = x.new_empty(size=(*x.shape[:-1], *weight.shape[:1]))
    if mode == "fixed":
        ops.linear.default(out, x, weight, bias, constant_weight, next_weight, schedule)
        return out

    check_linear_mode("linear: mode", mode)
    rows = x.reshape(x.shape[:-1].numel(), *x.shape[-1:])
    # A call with no rows launches nothing, and gives these modes the same checks of the operands.
    ops.linear.default(out.new_empty((0, *out.shape[-1:])), rows[:0], weight, bias, False, next_weight)
    if out.shape[:-1] != x.shape[:-1]:
        raise RuntimeError(f"linear: out needs shape {[*x.shape[:-1], len(weight)]}, got {list(out.shape)}")
    return out.copy_(_TORCH_MODES[mode](rows, weight, bias).view(out.shape))


def quantized_linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    *,
    outputs: int,
    constant_weight: bool = False,
    schedule: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`linear` of `x [..., K]` and the `codes` and `scales` of a `QuantizedWeight [outputs, K]`, as `[..., outputs]`.

    Prefer `linear(x, weight)`, which also checks the dtype and the exact `K`: the packed tensors do not hold them.
    """
    refuse_gradients("quantized_linear", x=x, codes=codes, scales=scales, bias=bias, out=out)
    if out is None:
        out = x.new_empty(size=(*x.shape[:-1], outputs))
    elif out.shape[-1:] != (outputs,):
        raise RuntimeError(f"quantized_linear: out needs shape {[*x.shape[:-1], outputs]}, got {list(out.shape)}")
    ops.quantized_linear.default(out, x, codes, scales, bias, constant_weight, schedule)
    return out


def head_linear(x: Tensor, weight: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`linear` of each head of `x [n, H, K]` with its own `weight [H, N, K]`, and with its bits, as `[n, H, N]`."""
    if not isinstance(weight, Tensor):
        raise TypeError(f"head_linear: weight needs to be a tensor, got {type(weight).__name__}")
    if needs_gradients(x, weight, out):
        refuse_options("head_linear", out=out)
        return gradients.head_linear(x, weight)
    out = x.new_empty(size=(*x.shape[:2], *weight.shape[1:2])) if out is None else out
    ops.head_linear.default(out, x, weight)
    return out


def plan_linear(
    rows: int,
    outputs: int,
    inputs: int,
    *,
    dtype: torch.dtype = torch.bfloat16,
    quantize: WeightFormat | None = None,
    aligned: bool = True,
    constant_weight: bool = False,
    schedule: str | None = None,
    device: DeviceLike | DeviceFacts = None,
) -> LinearPlan:
    """The plan that `linear` follows for these sizes. It launches nothing, and raises if the call would be refused.

    Args:
        quantize: the format of a `QuantizedWeight`, or `None` for a plain matrix.
        aligned: whether every row of `x`, and of a 16-bit weight, starts on a multiple of 16 bytes.
        constant_weight: as `linear` takes it. A `next_weight` leads to the same plan.
        schedule: gives that schedule's plan, in place of the planner's choice.
    """
    problem = _host.LinearProblem(rows, outputs, inputs, dtype_name(dtype), quantize, aligned, constant_weight)
    return _host.plan_linear(problem, device_facts(device), schedule)


def linear_schedules(
    rows: int,
    outputs: int,
    inputs: int,
    *,
    dtype: torch.dtype = torch.bfloat16,
    quantize: WeightFormat | None = None,
    aligned: bool = True,
    device: DeviceLike | DeviceFacts = None,
) -> list[str]:
    """Every schedule that `plan_linear` weighs for these sizes. All give the same bits."""
    problem = _host.LinearProblem(rows, outputs, inputs, dtype_name(dtype), quantize, aligned, False)
    return _host.linear_schedules(problem, device_facts(device))
