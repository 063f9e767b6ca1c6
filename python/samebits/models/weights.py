"""The decoder's weights, taken from a transformers model's state dict: every one shared, or every one copied."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from samebits.models.config import ModelConfig
from samebits.ops.packing import TILE
from samebits.ops.quantize import quantize
from samebits.ops.quantized_weight import QuantizedWeight, WeightFormat, join


@dataclass(frozen=True)
class Projection:
    weight: Tensor | QuantizedWeight
    bias: Tensor | None


Projections = tuple[Projection, ...]
"""Of one input, with their outputs side by side. `linear` gives the same bits whether they are joined or apart."""


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Projections
    q_norm: Tensor | None
    k_norm: Tensor | None
    attention_out: Projection
    mlp_norm: Tensor
    gate_up: Projections
    down: Projection


@dataclass(frozen=True)
class Weights:
    embedding: Tensor
    layers: tuple[Layer, ...]
    final_norm: Tensor
    lm_head: Tensor
    head_bias: Tensor | None
    inv_freq: Tensor

    @property
    def head(self) -> Projection:
        return Projection(self.lm_head, self.head_bias)


def copy_weights(
    config: ModelConfig, state: dict[str, Tensor], device: torch.device, dtype: torch.dtype, form: WeightFormat | None
) -> Weights:
    """Empties `state`. With a `form`, the layers' matrices are quantised one by one as they reach the device."""

    def joined(parts: Sequence[Tensor]) -> Tensor:
        # Copied straight into place: parts made and freed on the device would leave holes in its allocator.
        sizes = [len(part) for part in parts]
        whole = torch.empty((sum(sizes), *parts[0].shape[1:]), device=device, dtype=dtype)
        for target, part in zip(whole.split(sizes), parts, strict=True):
            target.copy_(part)
        return whole

    return _take_all(config, _TensorSource(state, joined, joins=True, form=form), device)


def share_weights(
    config: ModelConfig, state: dict[str, Tensor], device: torch.device
) -> tuple[Weights, list[tuple[Tensor, Tensor]]]:
    """Empties `state`. A weight that is not contiguous gets a mirror: the caller refreshes each `(mirror, weight)`."""
    mirrors = []

    def shared(parts: Sequence[Tensor]) -> Tensor:
        [weight] = parts
        if weight.is_contiguous():
            return weight
        mirrors.append((weight.contiguous(), weight))
        return mirrors[-1][0]

    return _take_all(config, _TensorSource(state, shared, joins=False), device), mirrors


class _TensorSource:
    """Hands out each tensor of a state dict once, so that one which the decoder would ignore is noticed."""

    def __init__(
        self, state: dict[str, Tensor], place: Callable[[Sequence[Tensor]], Tensor], joins: bool,
        form: WeightFormat | None = None,
    ) -> None:  # fmt: skip
        self._state, self._place, self._joins, self._form = state, place, joins, form

    def take(self, *names: str) -> Tensor:
        """The named tensors, joined along their first dimension."""
        for name in names:
            tensor = self._state.get(name)
            if tensor is not None and type(tensor) is not Tensor:
                raise ValueError(f"the model's {name} is a {type(tensor).__name__}, which is not supported")
            if tensor is None or tensor.is_meta or not tensor.untyped_storage().nbytes():
                raise ValueError(f"the model has no tensor {name}; merge adapters and load offloaded weights first")
        return self._place([self._state.pop(name) for name in names])

    def take_optional(self, *names: str) -> Tensor | None:
        return self.take(*names) if names[0] in self._state else None

    def projection(self, *modules: str) -> Projection:
        names = [f"{module}.weight" for module in modules]
        weight = (
            self.take(*names) if self._form is None else join([self._quantized(name, self._form) for name in names])
        )
        return Projection(weight, self.take_optional(*(f"{module}.bias" for module in modules)))

    def projections(self, *modules: str) -> Projections:
        alike = len({f"{module}.bias" in self._state for module in modules}) == 1
        # Each matrix is quantised alone, so that no block of scales spans two. Packed ones join only at a tile's edge.
        fit = self._form is None or all(len(self._state[f"{module}.weight"]) % TILE == 0 for module in modules[:-1])
        return (self.projection(*modules),) if self._joins and alike and fit else tuple(map(self.projection, modules))

    def _quantized(self, name: str, form: WeightFormat) -> QuantizedWeight:
        weight = self.take(name)
        try:
            return quantize(weight, form)
        except ValueError as error:
            raise ValueError(f"the model's {name} cannot be quantised ({error})") from error

    def discard_if_tied(self, name: str, to: str) -> bool:
        one, other = self._state.get(name), self._state.get(to)
        tied = one is not None and other is not None and _view_of(one) == _view_of(other)
        if tied:
            del self._state[name]
        return tied

    def require_all_used(self) -> None:
        if self._state:
            raise ValueError(f"the model's tensor {min(self._state)} is not supported")


def _view_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _take_all(config: ModelConfig, tensors: _TensorSource, device: torch.device) -> Weights:
    tied = tensors.discard_if_tied("lm_head.weight", to="model.embed_tokens.weight")
    embedding = tensors.take("model.embed_tokens.weight")
    lm_head, head_bias = embedding, None
    if not tied:
        lm_head, head_bias = tensors.take("lm_head.weight"), tensors.take_optional("lm_head.bias")
    layers = tuple(_take_layer(tensors, f"model.layers.{i}.") for i in range(len(config.windows)))
    final_norm = tensors.take("model.norm.weight")
    tensors.require_all_used()
    inv_freq = torch.tensor(config.rotary.inv_freq, dtype=torch.float32, device=device)
    return Weights(embedding, layers, final_norm, lm_head, head_bias, inv_freq)


def _take_layer(tensors: _TensorSource, layer: str) -> Layer:
    attention, mlp = layer + "self_attn.", layer + "mlp."
    return Layer(
        attention_norm=tensors.take(layer + "input_layernorm.weight"),
        qkv=tensors.projections(attention + "q_proj", attention + "k_proj", attention + "v_proj"),
        q_norm=tensors.take_optional(attention + "q_norm.weight"),
        k_norm=tensors.take_optional(attention + "k_norm.weight"),
        attention_out=tensors.projection(attention + "o_proj"),
        mlp_norm=tensors.take(layer + "post_attention_layernorm.weight"),
        gate_up=tensors.projections(mlp + "gate_proj", mlp + "up_proj"),
        down=tensors.projection(mlp + "down_proj"),
    )
