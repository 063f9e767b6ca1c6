"""`quantize`: rounds a matrix to the nearest int4, float8 or MXFP4 codes.

Every step is exact or correctly rounded, so all devices give the same codes and scales.
"""

from itertools import pairwise
from typing import get_args

import torch
from torch import Tensor
from torch.nn.functional import pad

from samebits.ops.packing import BLOCK, E2M1, FLOAT8, MIDDLE_CODE, MXFP4, MXFP4_GROUP, Unpacked, bands, count_of, spread
from samebits.ops.quantized_weight import (
    WEIGHT_DTYPES,
    ExpertFormat,
    QuantizedWeight,
    ScalePer,
    checked_group_size,
    checked_matrix,
    float8_group_size,
    from_bands,
    unflattened,
)

_LARGEST_FLOAT8 = 448


def quantize(
    weight: Tensor,
    format: ExpertFormat,
    group_size: int | None = None,
    zero_points: bool | None = None,
    scale_per: ScalePer | None = None,
) -> QuantizedWeight:
    """Rounds a float16 or bfloat16 `weight [N, K]` to `"int4"` or `"float8"` (e4m3), on its own device.

    Of a stack `[E, N, K]`, it rounds each matrix by itself. `experts` also takes `"mxfp4"`, which has no options.

    Args:
        group_size: in int4, the consecutive inputs of one output that share a scale: 32, 64 (the default) or 128.
        zero_points: in int4, whether each group has its own code for zero, as by default. If not, that code is 8.
        scale_per: in float8, what shares a scale: a `"block"` of 128 x 128 (the default), an `"output"`, or the
            `"tensor"`.
    """
    if isinstance(weight, Tensor) and weight.ndim == 3 and len(weight):
        options = format, group_size, zero_points, scale_per
        if weight.shape[1] % BLOCK or scale_per == "tensor":
            return QuantizedWeight.stack([quantize(matrix, *options) for matrix in weight])
        return unflattened(quantize(weight.flatten(0, 1), *options), *weight.shape[:2])  # no block spans two
    shape = checked_matrix("quantize", "weight", weight, WEIGHT_DTYPES)
    if format not in get_args(ExpertFormat):
        raise ValueError(f"quantize: format needs to be 'int4', 'float8' or 'mxfp4', got {format!r}")
    weight = weight.detach()

    def finite(rows: slice) -> Tensor:
        values = weight[rows].float()
        if not values.isfinite().all():
            raise ValueError("quantize: weight needs to be finite, got NaN or infinity")
        return values

    if format == "mxfp4":
        if (group_size, zero_points, scale_per) != (None, None, None):
            raise ValueError("quantize: mxfp4 takes no group_size, zero_points or scale_per")
        return from_bands(
            "quantize", lambda rows: _to_mxfp4(finite(rows), weight.dtype), shape, weight.dtype, group_size=MXFP4_GROUP
        )

    if format == "int4":
        size = checked_group_size("quantize", 64 if group_size is None else group_size)
        if zero_points not in (None, True, False):
            raise ValueError(f"quantize: zero_points needs to be True or False, got {zero_points!r}")
        has_zero_points = zero_points is None or zero_points
        if scale_per is not None:
            raise ValueError("quantize: scale_per is for float8; int4 takes group_size")
        return from_bands(
            "quantize", lambda rows: _to_int4(finite(rows), size, has_zero_points, weight.dtype), shape, weight.dtype,
            group_size=size,
        )  # fmt: skip

    scale_per = "block" if scale_per is None else scale_per
    if scale_per not in get_args(ScalePer):
        raise ValueError(f"quantize: scale_per needs to be 'block', 'output' or 'tensor', got {scale_per!r}")
    if group_size is not None or zero_points is not None:
        raise ValueError("quantize: group_size and zero_points are for int4; float8 takes scale_per")
    overall = None
    if scale_per == "tensor" and weight.numel():
        overall = torch.stack([finite(rows).abs().amax() for rows in bands(*shape)]).amax()
    return from_bands(
        "quantize", lambda rows: _to_float8(finite(rows), scale_per, overall), shape, weight.dtype, scale_per=scale_per
    )


def quantize_like(weight: Tensor, other: QuantizedWeight) -> QuantizedWeight:
    """In the other's format and scheme."""
    if other.format == "int4":
        return quantize(weight, "int4", other.group_size, other.has_zero_points)
    return quantize(weight, other.format, scale_per=other.scale_per)


def nearest_steps(values: Tensor, scale: Tensor) -> Tensor:
    """`values / scale` in whole numbers, where 0 / 0 is 0."""
    return (values / scale.float()).nan_to_num_(0).round_()


def _grouped(values: Tensor, size: int) -> Tensor:
    """`[n, groups, size]`. The zeros that fill the last group change no range, since every range holds zero."""
    count, width = values.shape
    return pad(values, (0, -width % size)).reshape(count, count_of(width, size), size)


def _least_scale(reach: Tensor, steps: float | Tensor, dtype: torch.dtype) -> Tensor:
    """The least value of `dtype` of which so many steps cover `reach`. The nearest could clip much, if subnormal."""
    # A GPU would turn a division by a Python number into a product with its reciprocal.
    exact = reach.double().abs() / (torch.zeros_like(reach, dtype=torch.float64) + steps)
    nearest = exact.float().to(dtype)
    bits = nearest.view(torch.int32 if dtype == torch.float32 else torch.int16)
    return (bits + (nearest.double() < exact)).view(dtype)


def _to_int4(values: Tensor, group_size: int, has_zero_points: bool, dtype: torch.dtype) -> Unpacked:
    groups = _grouped(values, group_size)
    below, above = -groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    if has_zero_points:
        zeros = nearest_steps(below, _least_scale(above.double() + below.double(), 15, dtype))
    else:
        zeros = torch.full_like(below, MIDDLE_CODE)
    # The end codes also serve the half steps beyond them, which makes every step a little finer.
    scales = _least_scale(above, 15.5 - zeros, dtype).maximum(_least_scale(below, zeros + 0.5, dtype))
    codes = nearest_steps(groups, scales[..., None]).add_(zeros[..., None]).clamp_(0, 15).byte()
    zero_points = zeros.byte().to(dtype) if has_zero_points else None  # by way of integers, which have no -0
    return Unpacked(codes.flatten(1)[:, : values.shape[1]], scales, zero_points, group_size)


def _to_mxfp4(values: Tensor, dtype: torch.dtype) -> Unpacked:
    """A group's scale is a quarter of the power of two below its largest value. Ties go to the even code."""
    groups = _grouped(values, MXFP4_GROUP)
    powers = (groups.abs().amax(-1).view(torch.int32) & 0x7F800000).view(torch.float32)
    scales = (powers * 0.25).clamp(min=2.0**-24 if dtype == torch.float16 else 2.0**-126)
    sizes, codes = groups.abs() / scales[..., None], groups.signbit().to(MXFP4) << 3
    for code, (low, high) in enumerate(pairwise(E2M1)):
        codes += sizes >= (low + high) / 2 if code % 2 else sizes > (low + high) / 2
    return Unpacked(codes.flatten(1)[:, : values.shape[1]], scales.to(dtype), None, MXFP4_GROUP)


def _to_float8(values: Tensor, scale_per: ScalePer, overall: Tensor | None) -> Unpacked:
    count, width = values.shape
    group_size = float8_group_size(scale_per, width)
    reach = _grouped(values.abs(), group_size).amax(-1)
    if scale_per == "block":
        reach = spread(_grouped(reach.T, BLOCK).amax(-1), BLOCK, count).T
    elif overall is not None:
        reach = overall.expand_as(reach)
    scales = _least_scale(reach.contiguous(), _LARGEST_FLOAT8, torch.float32)
    codes = (values / spread(scales, group_size, width)).nan_to_num_(0).to(FLOAT8)
    return Unpacked(codes, scales, None, group_size)
