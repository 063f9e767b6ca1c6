"""`QuantizedWeight`: a matrix of int4, float8 or MXFP4 codes with their scales, packed for our kernels."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from samebits.ops import packing
from samebits.ops.library import dtype_name
from samebits.ops.packing import BLOCK, CHUNK, FLOAT8, GROUP_SIZES, MXFP4, MXFP4_GROUP, TILE, Unpacked, count_of

WeightFormat = Literal["int4", "float8"]
ExpertFormat = Literal[WeightFormat, "mxfp4"]
ScalePer = Literal["block", "output", "tensor"]
WEIGHT_FORMATS: tuple[WeightFormat, ...] = get_args(WeightFormat)
WEIGHT_DTYPES = (torch.float16, torch.bfloat16)

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """A matrix `[N, K]` in int4 or float8, for `linear`; or a stack `[E, N, K]` of them, for `experts`.

    Experts may also be in MXFP4. Make one with `quantize`, `from_int4`, `from_float8`, `from_mxfp4` or `stack`.
    """

    codes: Tensor
    scales: Tensor
    """Both are packed, as `quantized_linear` takes them. Zero points lie among the scales."""
    shape: tuple[int, ...]
    dtype: torch.dtype
    """Of the values that it stands for, and so of the `x` that it multiplies."""
    group_size: int | None = None
    """In int4 and MXFP4, the inputs that share a scale."""
    scale_per: ScalePer | None = None
    """In float8, what shares a scale."""

    @staticmethod
    def from_int4(
        codes: Tensor, scales: Tensor, zero_points: Tensor | None = None, *, group_size: int
    ) -> "QuantizedWeight":
        """The matrix `(codes - zero_points) * scales`, with each value rounded once to the dtype of the scales.

        Args:
            codes: integers from 0 to 15, `[N, K]`.
            scales: float16 or bfloat16, `[N, ceil(K / group_size)]`.
            zero_points: integers from 0 to 15, in the shape of the scales. `None` is 8 everywhere.
        """
        op = "QuantizedWeight.from_int4"
        group_size = checked_group_size(op, group_size)
        outputs, inputs = checked_matrix(op, "codes", codes, _INTEGERS)
        of_groups = [(outputs, count_of(inputs, group_size))]
        _require_scales(op, scales, WEIGHT_DTYPES, of_groups, codes.device)
        if zero_points is not None:
            _require_beside(op, "zero_points", zero_points, _INTEGERS, of_groups, codes.device)

        def band(rows: slice) -> Unpacked:
            zeros = None if zero_points is None else _nibbles(op, "zero_points", zero_points[rows]).to(scales.dtype)
            return Unpacked(_nibbles(op, "codes", codes[rows]), scales[rows], zeros, group_size)

        return from_bands(op, band, (outputs, inputs), scales.dtype, group_size=group_size)

    @staticmethod
    def from_float8(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> "QuantizedWeight":
        """The matrix `codes * scales`, with each product computed in float32 and then rounded to `dtype`.

        Args:
            codes: float8_e4m3fn, `[N, K]`.
            scales: float32, float16 or bfloat16. `[ceil(N / 128), ceil(K / 128)]` has one for each block, `[N]` or
                `[N, 1]` one for each output, and `[]` or `[1]` one for the tensor.
            dtype: float16 or bfloat16.
        """
        op = "QuantizedWeight.from_float8"
        outputs, inputs = checked_matrix(op, "codes", codes, (FLOAT8,))
        _require_weight_dtype(op, dtype)
        meanings: dict[tuple[int, ...], ScalePer] = {
            (outputs,): "output", (outputs, 1): "output", (): "tensor", (1,): "tensor",
            (count_of(outputs, BLOCK), count_of(inputs, BLOCK)): "block",
        }  # fmt: skip
        _require_scales(op, scales, (torch.float32, *WEIGHT_DTYPES), list(meanings), codes.device)
        scale_per = meanings[tuple(scales.shape)]

        def band(rows: slice) -> Unpacked:
            if codes[rows].float().isnan().any():
                raise ValueError(f"{op}: codes needs to be finite, got NaN")
            if scale_per == "block":
                own = scales[torch.arange(rows.start, rows.stop, device=scales.device) // BLOCK]
            else:
                own = scales.reshape(-1, 1).expand(outputs, 1)[rows]
            return Unpacked(codes[rows], own.float(), None, float8_group_size(scale_per, inputs))

        return from_bands(op, band, (outputs, inputs), dtype, scale_per=scale_per)

    @staticmethod
    def from_mxfp4(codes: Tensor, exponents: Tensor, dtype: torch.dtype) -> "QuantizedWeight":
        """The matrix `e2m1(codes) * 2 ** (exponents - 127)`, with the power and the product rounded to `dtype`.

        Args:
            codes: integers from 0 to 15, `[N, K]`. The low three bits stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and the
                fourth for the sign.
            exponents: uint8, `[N, ceil(K / 32)]`.
            dtype: float16 or bfloat16.
        """
        op = "QuantizedWeight.from_mxfp4"
        shape = checked_matrix(op, "codes", codes, _INTEGERS)
        _require_weight_dtype(op, dtype)
        of_groups = [(shape[0], count_of(shape[1], MXFP4_GROUP))]
        _require_beside(op, "exponents", exponents, [torch.uint8], of_groups, codes.device)

        def band(rows: slice) -> Unpacked:
            scales = (exponents[rows].int() << 23).clamp(min=1 << 22).view(torch.float32).to(dtype)
            return Unpacked(_nibbles(op, "codes", codes[rows]).view(MXFP4), scales, None, MXFP4_GROUP)

        return from_bands(op, band, shape, dtype, group_size=MXFP4_GROUP)

    @staticmethod
    def stack(matrices: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        """Matrices of one shape and scheme, as `[E, N, K]`."""
        if len(set(map(repr, matrices))) != 1 or len(matrices[0].shape) != 2:
            raise ValueError(
                f"QuantizedWeight.stack: needs 1 or more matrices that are alike, got {set(map(repr, matrices))}"
            )
        return unflattened(join(matrices), len(matrices), matrices[0].shape[0])

    @property
    def format(self) -> ExpertFormat:
        return "float8" if self.codes.dtype == FLOAT8 else "mxfp4" if self.codes.dtype == MXFP4 else "int4"

    @property
    def has_zero_points(self) -> bool:
        return self.scales.shape[-1] > TILE

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        """Of the codes and the scales, with their padding."""
        return self.codes.nbytes + self.scales.nbytes

    def dequantize(self) -> Tensor:
        """The values that it stands for."""
        *stacked, outputs, inputs = self.shape
        if not stacked:
            return packing.dequantize(self.codes, self.scales, outputs, inputs, self.dtype)
        codes, scales, padded = self.codes.flatten(0, 1), self.scales.flatten(0, 1), self.codes.shape[1] * TILE
        values = packing.dequantize(codes, scales, stacked[0] * padded, inputs, self.dtype)
        return values.view(*stacked, padded, inputs)[:, :outputs].contiguous()

    def to(self, device: torch.device | str | int) -> "QuantizedWeight":
        """The same matrix on a device. Every device has the same layout, so this is a plain copy, or none."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"QuantizedWeight.to takes a device. For {device}, quantise a matrix of that dtype")
        device = torch.device(device)
        return replace(self, codes=self.codes.to(device), scales=self.scales.to(device))

    def copy_(self, other: "QuantizedWeight") -> None:
        """Takes the values of a matrix of the same shape and scheme, in place."""
        if repr(other.to("meta")) != repr(self.to("meta")):
            raise ValueError(f"QuantizedWeight.copy_: other needs to be like {self}, got {other}")
        self.codes.copy_(other.codes)
        self.scales.copy_(other.scales)

    def __getstate__(self) -> dict[str, Any]:
        """The codes travel as bytes, because torch cannot unpickle a float8 tensor."""
        return {**vars(self), "codes": self.codes.view(torch.uint8) if self.codes.dtype == FLOAT8 else self.codes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, codes=state["codes"] if state["scale_per"] is None else state["codes"].view(FLOAT8))

    def __repr__(self) -> str:
        int4 = f"group_size={self.group_size}, zero_points={self.has_zero_points}"
        scheme = int4 if self.scale_per is None else f"scale_per={self.scale_per!r}"
        return (
            f"QuantizedWeight({self.format!r}, {scheme}, shape={self.shape}, dtype={self.dtype}, "
            f"device='{self.device}')"
        )


@torch.no_grad()
def from_bands(
    op: str, band: Callable[[slice], Unpacked], shape: tuple[int, int], dtype: torch.dtype, *,
    group_size: int | None = None, scale_per: ScalePer | None = None,
) -> QuantizedWeight:  # fmt: skip
    """Packs a matrix a few rows at a time. `band` gives those rows, and has checked that they hold no NaN."""
    whole: list[Tensor] = []
    for rows in packing.bands(*shape):
        unpacked = band(rows)
        if not unpacked.values(dtype).isfinite().all():
            raise ValueError(f"{op}: a code times its scale overflows {dtype_name(dtype)}")
        parts = packing.pack(unpacked, tiles_share_scales=scale_per in ("block", "tensor"))
        whole = whole or [part.new_empty((count_of(shape[0], TILE), *part.shape[1:])) for part in parts]
        for target, part in zip(whole, parts, strict=True):
            target[packing.tiles_of(rows)] = part
    return QuantizedWeight(whole[0], whole[1], shape, dtype, group_size, scale_per)


def join(parts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """One matrix below another. They need the same settings and inputs, and all but the last whole tiles."""
    first = parts[0]
    codes = torch.cat([part.codes.view(torch.uint8) for part in parts]).view(first.codes.dtype)
    shape = sum(part.shape[0] for part in parts), first.shape[1]
    return replace(first, codes=codes, scales=torch.cat([part.scales for part in parts]), shape=shape)


def unflattened(tall: QuantizedWeight, count: int, outputs: int) -> QuantizedWeight:
    """The stack of the `count` matrices whose tiles lie one below another."""
    codes, scales = (torch.unflatten(each, 0, (count, count_of(outputs, TILE))) for each in (tall.codes, tall.scales))
    return replace(tall, codes=codes, scales=scales, shape=(count, outputs, tall.shape[1]))


def split(whole: QuantizedWeight, outputs: Sequence[int]) -> list[QuantizedWeight]:
    """Views of the parts that `join` took, given each one's outputs."""
    tiles = [count_of(count, TILE) for count in outputs]
    return [
        replace(whole, codes=codes, scales=scales, shape=(count, whole.shape[1]))
        for count, codes, scales in zip(outputs, whole.codes.split(tiles), whole.scales.split(tiles), strict=True)
    ]


def float8_group_size(scale_per: ScalePer, inputs: int) -> int:
    return BLOCK if scale_per == "block" else max(count_of(inputs, CHUNK), 1) * CHUNK


def checked_group_size(op: str, group_size: int) -> int:
    """As a plain `int`, which is all that `torch.load` trusts."""
    if not isinstance(group_size, Integral) or group_size not in GROUP_SIZES:
        raise ValueError(f"{op}: group_size needs to be 32, 64 or 128, got {group_size!r}")
    return int(group_size)


def checked_matrix(op: str, name: str, tensor: Tensor, dtypes: Sequence[torch.dtype]) -> tuple[int, int]:
    """Its shape."""
    _require_dtype(op, name, tensor, dtypes)
    if tensor.ndim != 2:
        raise ValueError(f"{op}: {name} needs shape [N, K], got {list(tensor.shape)}")
    return tensor.shape[0], tensor.shape[1]


def _nibbles(op: str, name: str, values: Tensor) -> Tensor:
    if (outside := values[(values < 0) | (values > 15)]).numel():
        raise ValueError(f"{op}: {name} needs values from 0 to 15, got {int(outside[0])}")
    return values.byte()


def _require_weight_dtype(op: str, dtype: torch.dtype) -> None:
    if dtype not in WEIGHT_DTYPES:
        raise ValueError(f"{op}: dtype needs to be torch.float16 or torch.bfloat16, got {dtype!r}")


def _require_dtype(op: str, name: str, tensor: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{op}: {name} needs to be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        wanted = " or ".join(map(dtype_name, dtypes))
        raise ValueError(f"{op}: {name} needs dtype {wanted}, got {dtype_name(tensor.dtype)}")


def _require_beside(
    op: str, name: str, tensor: Tensor, dtypes: Sequence[torch.dtype], shapes: Sequence[tuple[int, ...]],
    device: torch.device,
) -> None:  # fmt: skip
    _require_dtype(op, name, tensor, dtypes)
    if tuple(tensor.shape) not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{op}: {name} needs shape {wanted}, got {list(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{op}: {name} needs to be on {device} like codes, got {tensor.device}")


def _require_scales(
    op: str, scales: Tensor, dtypes: Sequence[torch.dtype], shapes: Sequence[tuple[int, ...]], device: torch.device
) -> None:
    _require_beside(op, "scales", scales, dtypes, shapes, device)
    if not scales.isfinite().all():
        raise ValueError(f"{op}: scales needs to be finite, got NaN or infinity")


def _flatten(weight: QuantizedWeight) -> tuple[list[Any], Any]:
    return [weight.codes, weight.scales], (*weight.shape, dtype_name(weight.dtype), weight.group_size, weight.scale_per)


def _flatten_with_keys(weight: QuantizedWeight) -> tuple[list[tuple[Any, Any]], Any]:
    return [(pytree.GetAttrKey(name), getattr(weight, name)) for name in ("codes", "scales")], _flatten(weight)[1]


def _unflatten(tensors: Any, context: Any) -> QuantizedWeight:
    (codes, scales), (*shape, dtype, group_size, scale_per) = tensors, context
    return QuantizedWeight(codes, scales, tuple(shape), getattr(torch, dtype), group_size, scale_per)


# So that it may be an input of an exported program, and be read by `torch.load`, which trusts only listed classes.
pytree.register_pytree_node(
    QuantizedWeight, _flatten, _unflatten, flatten_with_keys_fn=_flatten_with_keys,
    serialized_type_name="samebits.QuantizedWeight", to_dumpable_context=json.dumps,
    from_dumpable_context=lambda text: tuple(json.loads(text)),
)  # fmt: skip
torch.serialization.add_safe_globals([QuantizedWeight])
