"""The blocks that architectures are made of. Each holds its weights, and runs on a ragged list of rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from samebits.models.config import ModelConfig
from samebits.ops.attention import Schedule, attention
from samebits.ops.cache import rope_kv_write
from samebits.ops.linear import LinearMode, linear
from samebits.ops.quantized_weight import QuantizedWeight
from samebits.ops.rows import add_rmsnorm, embed, gated_silu, rmsnorm

_SMALL_MATRIX_BYTES, _FEW_ROWS = 24 << 20, 8


class PassInputs(NamedTuple):
    """Index tensors on the model's device. A padding row has slot -1, and no sequence owns it."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    slots: Tensor  # [rows]
    row_offsets: Tensor | None  # [batch + 1]; `None` gives each sequence one row
    seq_lens: Tensor  # [batch]
    block_table: Tensor | None = None  # [batch, pages]; `None` gives each sequence one page
    wanted: Tensor | None = None  # the rows whose final states are needed; `None` is all
    parents: Tensor | None = None  # [rows], for tree drafts
    schedule: Schedule | None = None  # attention's


@dataclass(frozen=True)
class Projection:
    weight: Tensor | QuantizedWeight
    bias: Tensor | None

    def __call__(self, x: Tensor, mode: LinearMode, later: "Projection | None", out: Tensor | None = None) -> Tensor:
        """`later` is the next one that will run, whose weights start to load as this one ends."""
        # A shared weight is constant too. Every call starts with a copy to the device, which ends only after all
        # earlier kernels on the stream have, an optimizer's among them, and no launch overlaps a copy.
        return linear(
            x, self.weight, self.bias, mode=mode, constant_weight=True, next_weight=later.weight if later else None,
            out=out,
        )  # fmt: skip


Projections = tuple[Projection, ...]
"""Of one input, with their outputs side by side. `linear` gives the same bits whether they are joined or apart."""


def project_all(parts: Projections, x: Tensor, mode: LinearMode, later: Projection) -> Tensor:
    widths = [part.weight.shape[0] for part in parts]
    joined = x.new_empty(size=(x.shape[0], sum(widths)))
    for part, following, out in zip(parts, (*parts[1:], later), joined.split_with_sizes(widths, 1), strict=True):
        part(x, mode, following, out)
    return joined


class LayerPass(NamedTuple):
    """What a layer's blocks are given in one pass, besides their rows."""

    config: ModelConfig
    mode: LinearMode
    inputs: PassInputs
    number: int
    inv_freq: Tensor
    cache: Tensor
    """`[keys or values, pages, Hkv, page size, D]`."""


def normalized(config: ModelConfig, weight: Tensor, residual: Tensor, update: Tensor | None = None) -> Tensor:
    """The norm of the residual, once the update has been added to it in place."""
    if update is None:
        return rmsnorm(residual, weight, config.norm_eps, weight_offset=config.norm_offset)
    return add_rmsnorm(residual, update, weight, config.norm_eps, weight_offset=config.norm_offset)


@dataclass(frozen=True)
class Attention:
    qkv: Projections
    out: Projection
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None

    def attend(self, x: Tensor, at: LayerPass, later: Projection) -> Tensor:
        """Caches the rows' keys and values, and returns what `out` takes."""
        config, inputs = at.config, at.inputs

        def by_head(rows: Tensor) -> Tensor:
            return rows.view(1, rows.shape[0], -1, config.head_dim).transpose(1, 2)

        heads = by_head(project_all(self.qkv, x, at.mode, later))
        q, k, v = heads.split_with_sizes([config.q_heads, config.kv_heads, config.kv_heads], 1)
        keys, values = at.cache.unbind()
        rope_kv_write(
            keys, values, q, k, v, inputs.positions[None], at.inv_freq, slots=inputs.slots[None], q_weight=self.q_norm,
            k_weight=self.k_norm, eps=config.norm_eps, weight_offset=config.norm_offset,
            attention_factor=config.rotaries[at.number].attention_factor, out=q,
        )  # fmt: skip
        attended = x.new_empty((x.shape[0], config.q_heads * config.head_dim))
        out = by_head(attended)
        if inputs.row_offsets is None:
            q, out = q.transpose(0, 2), out.transpose(0, 2)
        attention(
            q, keys, values, inputs.seq_lens, block_table=inputs.block_table, scale=config.attention_scale,
            window=config.windows[at.number], row_offsets=inputs.row_offsets,
            parents=None if inputs.parents is None else inputs.parents[None], schedule=inputs.schedule, out=out,
        )  # fmt: skip
        return attended


@dataclass(frozen=True)
class GatedMlp:
    gate_up: Projections
    down: Projection
    activation: Callable[[Tensor, Tensor], Tensor] = gated_silu

    def __call__(self, x: Tensor, mode: LinearMode, later: Projection) -> Tensor:
        gate, up = project_all(self.gate_up, x, mode, self.down).chunk(2, -1)
        return self.down(self.activation(gate, up), mode, later)


@dataclass(frozen=True)
class Layer:
    """Attention and an MLP, each of which adds to the residual. Each has a norm before it, and may have one after."""

    attention_norm: Tensor
    attention: Attention
    mlp_norm: Tensor
    mlp: GatedMlp
    after_attention_norm: Tensor | None = None
    after_mlp_norm: Tensor | None = None

    def __call__(
        self, residual: Tensor, update: Tensor | None, at: LayerPass, later: Projection, wanted: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The residual and the update that is still to be added to it, before this layer and after it.

        Once every row's keys are cached, only the `wanted` rows go on.
        """
        config, out, gate = at.config, self.attention.out, self.mlp.gate_up[0]
        # The output's matrix needs no hint if most of it loads while attention runs: if it is small, or that is long.
        unaided = out.weight.nbytes <= _SMALL_MATRIX_BYTES or residual.shape[0] > _FEW_ROWS
        after_qkv, after_out = (gate, None) if unaided else (out, gate)
        attended = self.attention.attend(normalized(config, self.attention_norm, residual, update), at, after_qkv)
        if wanted is not None:
            attended, residual = embed(attended, wanted), embed(residual, wanted)
        update = out(attended, at.mode, after_out)
        if self.after_attention_norm is not None:
            update = normalized(config, self.after_attention_norm, update)
        update = self.mlp(normalized(config, self.mlp_norm, residual, update), at.mode, later)
        if self.after_mlp_norm is not None:
            update = normalized(config, self.after_mlp_norm, update)
        return residual, update
