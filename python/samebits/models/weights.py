"""The decoder's weights, taken from a transformers model."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Projection:
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Projection
    q_norm: Tensor | None
    k_norm: Tensor | None
    attention_out: Projection
    mlp_norm: Tensor
    gate_up: Projection
    down: Projection


@dataclass(frozen=True)
class Weights:
    embedding: Tensor
    layers: tuple[Layer, ...]
    final_norm: Tensor
    head: Projection
    inv_freq: Tensor
    attention_factor: float

    @classmethod
    def from_transformers(cls, model: Any, device: torch.device, dtype: torch.dtype) -> "Weights":
        """Shares the model's memory wherever no move, cast or join is needed."""
        tensors = _TensorSource(model.state_dict(), device, dtype)
        embedding = tensors.take("model.embed_tokens.weight")
        if model.lm_head.weight is model.model.embed_tokens.weight:
            tensors.discard("lm_head.weight")
            head = Projection(embedding, None)
        else:
            head = tensors.projection("lm_head")
        layers = tuple(_take_layer(tensors, f"model.layers.{i}.") for i in range(model.config.num_hidden_layers))
        final_norm = tensors.take("model.norm.weight")
        tensors.require_all_used()
        # Built afresh, because casting a model to 16 bits also rounds its frequencies.
        with torch.device("cpu"):
            rotary = type(model.model.rotary_emb)(model.config)
        inv_freq = rotary.inv_freq.to(device, torch.float32)
        return cls(embedding, layers, final_norm, head, inv_freq, float(rotary.attention_scaling))


class _TensorSource:
    """Hands out each tensor of a state dict once, so that one which the decoder would ignore is noticed."""

    def __init__(self, state: dict[str, Tensor], device: torch.device, dtype: torch.dtype) -> None:
        self._state, self._device, self._dtype = state, device, dtype

    def take(self, *names: str) -> Tensor:
        """The named tensors, joined along their first dimension."""
        for name in names:
            if name not in self._state or self._state[name].is_meta:
                raise ValueError(f"the model has no tensor {name}; merge adapters and load offloaded weights first")
        parts = [self._state.pop(name) for name in names]
        if len(parts) == 1:
            return parts[0].to(self._device, self._dtype).contiguous()
        # Copied straight into place: parts made and freed on the device would leave holes in its allocator.
        sizes = [len(part) for part in parts]
        joined = torch.empty((sum(sizes), *parts[0].shape[1:]), device=self._device, dtype=self._dtype)
        for target, part in zip(joined.split(sizes), parts, strict=True):
            target.copy_(part)
        return joined

    def take_optional(self, *names: str) -> Tensor | None:
        return self.take(*names) if names[0] in self._state else None

    def projection(self, *modules: str) -> Projection:
        weight = self.take(*(f"{module}.weight" for module in modules))
        return Projection(weight, self.take_optional(*(f"{module}.bias" for module in modules)))

    def discard(self, name: str) -> None:
        del self._state[name]

    def require_all_used(self) -> None:
        if self._state:
            raise ValueError(f"the model's tensor {min(self._state)} is not supported")


def _take_layer(tensors: _TensorSource, layer: str) -> Layer:
    attention, mlp = layer + "self_attn.", layer + "mlp."
    return Layer(
        attention_norm=tensors.take(layer + "input_layernorm.weight"),
        qkv=tensors.projection(attention + "q_proj", attention + "k_proj", attention + "v_proj"),
        q_norm=tensors.take_optional(attention + "q_norm.weight"),
        k_norm=tensors.take_optional(attention + "k_norm.weight"),
        attention_out=tensors.projection(attention + "o_proj"),
        mlp_norm=tensors.take(layer + "post_attention_layernorm.weight"),
        gate_up=tensors.projection(mlp + "gate_proj", mlp + "up_proj"),
        down=tensors.projection(mlp + "down_proj"),
    )
