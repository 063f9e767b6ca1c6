"""A quantised checkpoint's layouts: which it has, and how its tensors make our packed matrices.

The settings are only checked. Which matrices are quantised, and how, is read from the tensors themselves.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits._errors import is_out_of_memory, one_line
from samebits.ops.packing import BLOCK, FLOAT8, GROUP_SIZES, MXFP4_GROUP, count_of, spread
from samebits.ops.quantized_weight import QuantizedWeight

UNUSED = (
    ".input_scale", ".input_zero_point", ".activation_scale", ".output_scale", ".k_scale", ".v_scale", ".q_scale",
    ".kv_scale", ".prob_scale",
)  # fmt: skip
"""How the names end of the scales for activations, which we never quantise."""


def _require(holder: Mapping[str, Any], **supported: Sequence[object]) -> None:
    for name, values in supported.items():
        if (value := holder.get(name)) not in values:
            shown = "" if isinstance(value, dict) else f"={value}"
            raise ValueError(f"quantization_config's {name}{shown} is not supported")


def require_supported_quantization(settings: Mapping[str, Any]) -> None:
    blocks = [None, [BLOCK, BLOCK], (BLOCK, BLOCK)]
    _require(settings, quant_method=["fp8", "mxfp4", "compressed-tensors"], weight_block_size=blocks)
    _require(settings, expert_dtype=[None, "fp8"], transform_config=[None, {}])
    _require(settings.get("sparsity_config") or {}, format=[None, "dense"])
    for group in (settings.get("config_groups") or {}).values():
        if weights := group.get("weights"):
            if weights.get("type") == "float" and weights.get("num_bits") != 8:
                form, bits = settings.get("format"), weights.get("num_bits")
                raise ValueError(f"quantization_config's format={form} is not supported: its floats have {bits} bits")
            _require(weights, type=["int", "float"], actorder=[None, False, "weight", "static"])
            _require(weights, num_bits=[4 if weights["type"] == "int" else 8], block_structure=blocks)
            is_int4 = weights["type"] == "int"
            _require(weights, strategy=["group", "channel"] if is_int4 else ["tensor", "channel", "block"])
            if is_int4:
                _require({"format": group.get("format") or settings.get("format")}, format=["pack-quantized"])
            if weights["strategy"] == "group" and weights["group_size"] % BLOCK:
                _require(weights, group_size=GROUP_SIZES)


class Target(NamedTuple):
    device: torch.device
    dtype: torch.dtype


def _nibbles(packed: Tensor, count: int) -> Tensor:
    """Along the last axis, low bits first."""
    both = packed.contiguous().view(torch.uint8)
    return torch.stack([both & 15, both >> 4], -1).flatten(-2)[..., :count]


def _float8(parts: Sequence[Tensor], rows: slice, shape: tuple[int, int], dtype: torch.dtype) -> QuantizedWeight:
    codes, scales = parts
    if scales.dtype == torch.uint8:  # exponents
        scales = scales.view(torch.float8_e8m0fnu)
    if not scales.is_floating_point():
        raise ValueError(f"its scales are {scales.dtype}")
    scales = scales.float()
    if scales.numel() == 1:
        return QuantizedWeight.from_float8(codes[rows], scales.reshape(()), dtype)
    if scales.shape in ((shape[0],), (shape[0], 1)):
        return QuantizedWeight.from_float8(codes[rows], scales[rows], dtype)
    first, end, step = rows.indices(shape[0])
    if first % BLOCK or step > 1:
        raise ValueError("a block of scales spans its gate and its up")
    return QuantizedWeight.from_float8(
        codes[rows], scales[first // BLOCK : count_of(end, BLOCK)] if end - first < shape[0] else scales, dtype
    )


def _int4(parts: Sequence[Tensor], rows: slice, shape: tuple[int, int], dtype: torch.dtype) -> QuantizedWeight:
    """Groups of more than 128 inputs, and whole rows, become groups of 128 that repeat their scale."""
    (outputs, inputs), groups = shape, parts[1].shape[-1]
    stored = next(
        (size for size in GROUP_SIZES if count_of(inputs, size) == groups), count_of(inputs, groups * BLOCK) * BLOCK
    )
    if stored >= BLOCK and (count_of(inputs, stored) != groups or (stored > BLOCK and groups > 1 and inputs % stored)):
        raise ValueError(f"{groups} scales do not divide its {inputs} inputs into groups that are supported")
    size = min(stored, BLOCK)
    of_groups = [parts[1].to(dtype), *(_nibbles(zeros.T, outputs).T for zeros in parts[2:])]
    scales, *zeros = (spread(each[rows], stored // size, count_of(inputs, size)) for each in of_groups)
    return QuantizedWeight.from_int4(_nibbles(parts[0][rows], inputs), scales, *zeros, group_size=size)


def _mxfp4(parts: Sequence[Tensor], rows: slice, shape: tuple[int, int], dtype: torch.dtype) -> QuantizedWeight:
    return QuantizedWeight.from_mxfp4(_nibbles(parts[0][rows].flatten(1), shape[1]), parts[1][rows], dtype)


@dataclass(frozen=True)
class Codes:
    """One matrix, as its file has it. Nothing is read until it is packed."""

    name: str
    shape: tuple[int, int]
    parts: Sequence[Tensor]
    read: Callable[[Sequence[Tensor], slice, tuple[int, int], torch.dtype], QuantizedWeight]
    target: Target

    @property
    def scheme(self) -> Hashable:
        scales = self.parts[1]
        share = "tensor" if scales.numel() == 1 else scales.shape[0] == self.shape[0], scales.shape[1:]
        return self.read, share, len(self.parts)

    def packed(self, outputs: slice) -> QuantizedWeight:
        try:
            weight = self.read(
                [part.to(self.target.device) for part in self.parts], outputs, self.shape, self.target.dtype
            )
        except (IndexError, RuntimeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            raise ValueError(f"the checkpoint's {self.name} cannot be read ({one_line(error)})") from error
        return weight

    def values(self) -> Tensor:
        return self.packed(slice(None)).dequantize()


def take_codes(tensors: dict[str, Tensor], name: str, shape: tuple[int, ...], target: Target) -> list[Codes] | None:
    """The matrix of that name, or each of a stack's, if it is quantised. `shape` ends in outputs and inputs."""
    scale = next((name + end for end in ("_scale_inv", "_scale") if name + end in tensors), None)
    if scale is not None and name in tensors and tensors[name].dtype == FLOAT8:
        read, names, width = _float8, [name, scale], [shape[-1]]
    elif scale is not None and f"{name}_packed" in tensors and tensors[f"{name}_packed"].dtype == torch.int32:
        read, names, width = _int4, [f"{name}_packed", scale], [count_of(shape[-1], 8)]
        names += [f"{name}_zero_point"] if f"{name}_zero_point" in tensors else []
        tensors.pop(f"{name}_shape", None)
    elif f"{name}_blocks" in tensors and f"{name}_scales" in tensors and len(shape) == 3:
        read, names = _mxfp4, [f"{name}_blocks", f"{name}_scales"]
        width = [count_of(shape[-1], MXFP4_GROUP), MXFP4_GROUP // 2]
    else:
        return None
    parts = [tensors.pop(each) for each in names]
    if list(parts[0].shape) != [*shape[:-1], *width] or any(
        part.shape[: len(shape) - 2] != shape[:-2] for part in parts
    ):
        raise ValueError(f"has the wrong shape for {names[0]}")
    matrices = zip(*parts, strict=True) if len(shape) == 3 else [parts]
    return [Codes(name, (shape[-2], shape[-1]), each, read, target) for each in matrices]
