"""The forward pass. Prefill, decode and verify rows of any sequences go through it together, as one ragged list."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from samebits.models.architecture import Architecture
from samebits.models.attention import Attention
from samebits.models.blocks import CacheSize, Layer, LayerCache, LayerInputs, LayerPass, Norm, PassInputs, Projection
from samebits.models.config import ModelConfig, rounded_to
from samebits.models.stored import Held, Stored
from samebits.models.weights import TensorSource
from samebits.ops.linear import LinearMode
from samebits.ops.rows import embed, tanh


@dataclass(frozen=True, eq=False)
class Transformer:
    architecture: Architecture
    config: ModelConfig
    linear_mode: LinearMode
    embedding: Tensor
    embedding_scale: float
    layers: tuple[Layer, ...]
    inv_freqs: tuple[Tensor, ...]
    final_norm: Norm
    lm_head: Tensor
    output: Projection
    """What `head` runs: that matrix, or a stand-in for it."""
    stored: tuple[Stored, ...]
    """Every weight above, under transformers' names."""
    layer_inputs: LayerInputs | None = None

    @classmethod
    def build(
        cls, architecture: Architecture, config: ModelConfig, tensors: TensorSource, linear_mode: LinearMode
    ) -> "Transformer":
        tensors = replace(tensors, config=config, wide=architecture.wide)
        trunk = tensors.under(architecture.trunk)
        tied = tensors.discard_if_tied("lm_head.weight", to=architecture.embedding)
        embedding = tensors.take(architecture.embedding)
        head = (embedding, None) if tied else (tensors.take("lm_head.weight"), tensors.take_optional("lm_head.bias"))
        output = Projection(*head, adapter=tensors.adapter("lm_head"))
        layers = tuple(architecture.layer(trunk.under(f"layers.{i}")) for i in range(len(config.windows)))
        final_norm = trunk.norm("norm")
        layer_inputs = None if architecture.layer_inputs is None else architecture.layer_inputs(trunk)
        tensors.require_all_used()
        frequencies = {
            rotary: embedding.new_tensor(rotary.inv_freq, dtype=torch.float32) for rotary in set(config.rotaries)
        }
        inv_freqs = tuple(frequencies[rotary] for rotary in config.rotaries)
        scale = rounded_to(embedding.dtype, config.embedding_scale)
        return cls(
            architecture, config, linear_mode, embedding, scale, layers, inv_freqs, final_norm, head[0],
            output, tuple(tensors.stored), layer_inputs,
        )  # fmt: skip

    def named_weights(self) -> dict[str, Held]:
        """Views, under transformers' names."""
        return {name: part for stored in self.stored for name, part in stored.parts().items()}

    @property
    def has_states(self) -> bool:
        """Whether some layers keep a state, which no other text can share and which cannot go back."""
        return self.config.delta is not None

    @property
    def takes_trees(self) -> bool:
        return all(isinstance(layer.attention, Attention) for layer in self.layers)

    def new_cache(self, size: CacheSize) -> list[LayerCache]:
        """Each layer's. One that uses another's keys has the same object."""
        own = self._own_caches(self.embedding, size)
        return [own[source] for source in self.config.key_sources or own]

    def cache_bytes(self, size: CacheSize) -> int:
        like = torch.empty(0, dtype=self.embedding.dtype, device="meta")
        return sum(tensor.nbytes for cache in self._own_caches(like, size).values() for tensor in cache)

    def _own_caches(self, like: Tensor, size: CacheSize) -> dict[int, LayerCache]:
        owners = dict.fromkeys(self.config.key_sources or range(len(self.layers)))
        return {number: self.layers[number].attention.new_cache(like, self.config, number, size) for number in owners}

    def forward(self, inputs: PassInputs, cache: Iterable[LayerCache]) -> Tensor:
        """Writes the rows' keys and values into each layer's `cache`, and returns the wanted rows' final states."""
        return self.tapped_forward(inputs, cache, ())[0]

    def tapped_forward(
        self, inputs: PassInputs, cache: Iterable[LayerCache], taps: Container[int]
    ) -> tuple[Tensor, list[Tensor]]:
        """Also returns the residual after as many layers as each of `taps` says."""
        tokens = inputs.tokens
        for placeholder, embedded in self.config.placeholders:
            tokens = tokens.masked_fill(inputs.tokens == placeholder, embedded)
        residual = embed(self.embedding, tokens, scale=self.embedding_scale)
        update: Tensor | None = None
        tapped = [residual.clone()] if 0 in taps else []
        following = [*(layer.attention.first for layer in self.layers[1:]), self.output]
        own_inputs: list[Tensor | None] = [None] * len(self.layers)
        if self.layer_inputs is not None:
            own_inputs = [*self.layer_inputs(tokens, residual, self.config, self.linear_mode).unbind(1)]
        for number, (layer, later, layer_cache) in enumerate(zip(self.layers, following, cache, strict=True)):
            at = LayerPass(
                self.config, self.linear_mode, inputs, number, self.inv_freqs[number], layer_cache, own_inputs[number]
            )
            residual, update = layer(residual, update, at, later, inputs.wanted if later is following[-1] else None)
            if number + 1 in taps:
                tapped.append(residual.clone() if update is None else residual + update)
        return self.final_norm(residual, self.config, update), tapped

    def head(self, hidden: Tensor, logits: Tensor | None = None) -> Tensor:
        return self.capped(self.output(hidden, self.linear_mode, None, logits))

    def capped(self, logits: Tensor) -> Tensor:
        """In place, with transformers' three roundings."""
        cap = self.config.logit_cap
        return logits if cap is None else tanh(logits.mul_(1 / cap), out=logits).mul_(cap)
