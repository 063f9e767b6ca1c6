"""A model with its matrices in int4, and all else shared with the original. It drafts for that model."""

from dataclasses import dataclass, fields, is_dataclass, replace
from math import prod
from typing import Any

import torch
from torch import Tensor

from samebits.models.blocks import Projection, Projections, Unquantized
from samebits.models.config import ModelConfig
from samebits.models.mixture import Experts, run_experts
from samebits.models.stored import Weight, pieces_of, values_of
from samebits.models.transformer import Transformer
from samebits.ops.experts import Routes
from samebits.ops.linear import LinearMode
from samebits.ops.packing import TILE
from samebits.ops.quantize import quantize
from samebits.ops.quantized_weight import QuantizedWeight, join

_BYTES_FOR_A_WEIGHT = 0.5 + 4 / 64  # a code, and its share of a scale and a zero point


@dataclass(frozen=True)
class _Widened(Projection):
    """For a float32 model, since quantised matrices take 16-bit rows."""

    def product(self, x: Tensor, mode: LinearMode, later: Projection | None, out: Tensor | None) -> Tensor:
        result = super().product(x.bfloat16(), mode, later, None)
        return result.float() if out is None else out.copy_(result)


@dataclass(frozen=True)
class _Int4Experts(Experts):
    def __call__(self, x: Tensor, routes: Routes, config: ModelConfig) -> Tensor:
        rows, *biases = (each.to(self.gate.dtype) for each in (x, *self.biases))
        return run_experts(rows, routes, (self.gate, self.up, self.down), biases, config).to(x.dtype)


class Int4Copy:
    def __init__(self, original: Transformer) -> None:
        self.original = original
        self._sources: list[tuple[Projection, Projections]] = []
        self._stacks: list[tuple[QuantizedWeight, Weight]] = []
        layers, [output] = self._copied(original.layers), self._copied((original.output,))
        inputs = self._copied(original.layer_inputs)
        self.model = replace(
            original, linear_mode="fixed", layers=layers, output=output, stored=(), layer_inputs=inputs
        )

    @staticmethod
    def bytes_for(original: Transformer) -> int:
        weights = [
            piece
            for stored in original.stored
            if "embed_tokens" not in min(stored.lengths)
            for _, piece in pieces_of(stored.value)
        ]
        weights += [original.lm_head] if original.lm_head is original.embedding else []
        counts = (prod(weight.shape) for weight in weights if len(weight.shape) > 1 and not _has_4_bits(weight))
        return int(sum(counts) * _BYTES_FOR_A_WEIGHT)

    def refresh(self) -> None:
        """Quantises the original's weights as they are now, into the same addresses."""
        for stack, original in self._stacks:
            stack.copy_(_quantized(original))
        for copy, parts in self._sources:
            new = _in_int4(parts)
            assert isinstance(copy.weight, QuantizedWeight)
            assert isinstance(new.weight, QuantizedWeight)
            copy.weight.copy_(new.weight)
            if copy.bias is not None and new.bias is not None:
                copy.bias.copy_(new.bias)

    def _copied(self, part: Any) -> Any:
        """Of any part of a model. Matrices with one input are joined where they can be, since that saves launches."""
        if isinstance(part, Experts) and not _has_4_bits(part.gate):
            stacks = [(_quantized(original), original) for original in (part.gate, part.up, part.down)]
            self._stacks += stacks
            return _Int4Experts(stacks[0][0], stacks[1][0], stacks[2][0], part.biases)
        if isinstance(part, Projection):
            if _has_4_bits(part.weight) or isinstance(part, Unquantized):
                return part
            return self._joined((part,))
        if isinstance(part, tuple):
            return (self._joined(part),) if _can_join(part) else tuple(map(self._copied, part))
        if is_dataclass(part) and not isinstance(part, type):
            return replace(part, **{field.name: self._copied(getattr(part, field.name)) for field in fields(part)})
        return part

    def _joined(self, parts: Projections) -> Projection:
        self._sources.append((copy := _in_int4(parts), parts))
        return copy


def _has_4_bits(weight: Weight) -> bool:
    return isinstance(weight, QuantizedWeight) and weight.format != "float8"


def _can_join(parts: tuple[Any, ...]) -> bool:
    return (
        len(parts) > 1
        and all(
            isinstance(part, Projection) and not _has_4_bits(part.weight) and part.adapter is None for part in parts
        )
        and all(part.weight.shape[0] % TILE == 0 for part in parts[:-1])
        and len({part.bias is None for part in parts}) == 1
    )


def _quantized(weight: Weight) -> QuantizedWeight:
    values = values_of(weight).to(torch.bfloat16 if weight.dtype == torch.float32 else weight.dtype)
    try:
        return quantize(values, "int4")
    except ValueError:  # it is not finite, which is for the original to report, prompt by prompt
        return quantize(torch.zeros_like(values), "int4")


def _in_int4(parts: Projections) -> Projection:
    wide, weights = parts[0].weight.dtype == torch.float32, [_quantized(part.weight) for part in parts]
    biases = [part.bias.to(weights[0].dtype) for part in parts if part.bias is not None]
    weight = join(weights) if len(weights) > 1 else weights[0]
    return (_Widened if wide else Projection)(weight, torch.cat(biases) if biases else None, adapter=parts[0].adapter)
