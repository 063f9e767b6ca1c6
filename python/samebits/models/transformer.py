"""The forward pass. Prefill, decode and verify rows of any sequences go through it together, as one ragged list."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from samebits.models.config import ModelConfig
from samebits.models.weights import Layer, Projection, Projections, Weights
from samebits.ops.attention import attention
from samebits.ops.cache import rope_kv_write
from samebits.ops.linear import LinearMode, linear
from samebits.ops.rows import add_rmsnorm, embed, gated_silu, rmsnorm

_SMALL_MATRIX_BYTES, _FEW_ROWS = 24 << 20, 8


class PassInputs(NamedTuple):
    """Index tensors on the model's device. A padding row has slot -1, and no sequence owns it."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    slots: Tensor  # [rows]
    row_offsets: Tensor  # [batch + 1]
    seq_lens: Tensor  # [batch]


@dataclass(frozen=True)
class Transformer:
    config: ModelConfig
    weights: Weights
    linear_mode: LinearMode

    def new_cache(self, batch: int, capacity: int) -> Tensor:
        """`[layers, keys or values, batch, Hkv, capacity, D]`, uninitialised: dead slots may hold anything."""
        shape = (len(self.weights.layers), 2, batch, self.config.kv_heads, capacity, self.config.head_dim)
        return self.weights.embedding.new_empty(shape)

    def forward(self, inputs: PassInputs, cache: Tensor) -> Tensor:
        """Writes the rows' keys and values into `cache`, and returns their final states for `head`."""
        eps = self.config.norm_eps
        residual = embed(self.weights.embedding, inputs.tokens)
        update: Tensor | None = None

        def normalized(weight: Tensor) -> Tensor:
            return rmsnorm(residual, weight, eps) if update is None else add_rmsnorm(residual, update, weight, eps)

        layers = self.weights.layers
        following = [*(layer.qkv[0] for layer in layers), self.weights.head][1:]
        for layer, after, window, layer_cache in zip(layers, following, self.config.windows, cache, strict=True):
            update = self._attend(layer, normalized(layer.attention_norm), inputs, layer_cache, window)
            gate, up = self._project_all(normalized(layer.mlp_norm), layer.gate_up, layer.down).chunk(2, -1)
            update = self._project(gated_silu(gate, up), layer.down, after)
        return normalized(self.weights.final_norm)

    def head(self, hidden: Tensor, logits: Tensor) -> Tensor:
        return self._project(hidden, self.weights.head, None, logits)

    def _attend(self, layer: Layer, x: Tensor, inputs: PassInputs, cache: Tensor, window: int | None) -> Tensor:
        config = self.config
        # The output's matrix needs no hint if most of it loads while attention runs: if it is small, or that is long.
        unaided = layer.attention_out.weight.nbytes <= _SMALL_MATRIX_BYTES or x.shape[0] > _FEW_ROWS
        after_qkv, after_out = (layer.gate_up[0], None) if unaided else (layer.attention_out, layer.gate_up[0])
        heads = self._by_head(self._project_all(x, layer.qkv, after_qkv))
        q, k, v = heads.split_with_sizes([config.q_heads, config.kv_heads, config.kv_heads], 1)
        keys, values = cache.unbind()
        rope_kv_write(
            keys, values, q, k, v, inputs.positions[None], self.weights.inv_freq, slots=inputs.slots[None],
            q_weight=layer.q_norm, k_weight=layer.k_norm, eps=config.norm_eps,
            attention_factor=config.rotary.attention_factor, out=q,
        )  # fmt: skip
        attended = x.new_empty((x.shape[0], config.q_heads * config.head_dim))
        out = self._by_head(attended)
        attention(q, keys, values, inputs.seq_lens, window=window, row_offsets=inputs.row_offsets, out=out)
        return self._project(attended, layer.attention_out, after_out)

    def _by_head(self, rows: Tensor) -> Tensor:
        """`[rows, heads * D]` as a view `[1, heads, rows, D]`."""
        return rows.view(1, rows.shape[0], -1, self.config.head_dim).transpose(1, 2)

    def _project_all(self, x: Tensor, parts: Projections, later: Projection) -> Tensor:
        widths = [part.weight.shape[0] for part in parts]
        joined = x.new_empty(size=(x.shape[0], sum(widths)))
        for part, following, out in zip(parts, (*parts[1:], later), joined.split_with_sizes(widths, 1), strict=True):
            self._project(x, part, following, out)
        return joined

    def _project(
        self, x: Tensor, projection: Projection, later: Projection | None, out: Tensor | None = None
    ) -> Tensor:
        # A shared weight is constant too. Every call starts with a copy to the device, which ends only after all
        # earlier kernels on the stream have, an optimizer's among them, and no launch overlaps a copy.
        return linear(
            x, projection.weight, projection.bias, mode=self.linear_mode, constant_weight=True,
            next_weight=later.weight if later else None, out=out,
        )  # fmt: skip
