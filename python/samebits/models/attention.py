"""The block for attention over keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from samebits.models.blocks import (
    CacheSize,
    LayerCache,
    LayerPass,
    Learned,
    Norm,
    Projection,
    Projections,
    project_apart,
)
from samebits.models.config import ModelConfig
from samebits.ops.attention import attention
from samebits.ops.cache import rope_kv_write
from samebits.ops.linear import LinearMode
from samebits.ops.rows import gated_sigmoid, rope


class Heads(NamedTuple):
    """Each is `[..., heads, D]`."""

    turning: Sequence[Tensor]
    """q and k, before their norms; or q alone, in a layer that uses another's keys and values."""
    v: Tensor | None
    gate: Tensor | None


def rotated(x: Tensor, positions: Tensor, inv_freq: Tensor, config: ModelConfig, number: int) -> Tensor:
    """Of `x [B, n, heads, D]`. Each token goes in as a sequence, so that the result has tokens first too."""
    factor, each = config.rotaries[number].attention_factor, positions.expand(x.shape[:2]).flatten()
    interleaved = config.latent is not None and config.latent.interleaved
    tokens = x.flatten(0, 1)[:, :, None]
    return rope(tokens, each, inv_freq, interleaved=interleaved, attention_factor=factor).view(x.shape)


def by_sequence(rows: Tensor, at: LayerPass) -> Tensor:
    """`[rows, heads, D]` as the ops take them: ragged, or with one row for each sequence."""
    return rows[:, :, None] if at.inputs.row_offsets is None else rows.transpose(0, 1)[None]


@dataclass(frozen=True)
class Attention:
    qkv: Projections
    out: Projection
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm: Norm | None = None
    sinks: Learned | None = None
    is_gated: bool = False
    """Whether each head of q is followed by as many columns, whose sigmoids multiply that head's result."""
    projects: Literal["qkv", "qk", "q"] = "qkv"
    """Without v, the values are the keys before their norm."""

    @property
    def first(self) -> Projection:
        return self.qkv[0]

    def new_cache(self, like: Tensor, config: ModelConfig, number: int, size: CacheSize) -> LayerCache:
        kv_heads, head_dim = config.heads_of(number)
        return like.new_empty((2, size.pages, kv_heads, size.page_size, head_dim)).unbind()

    def heads(self, x: Tensor, config: ModelConfig, number: int, mode: LinearMode, later: Projection | None) -> Heads:
        kv_heads, size = config.heads_of(number)
        widths = [config.q_heads * size * (1 + self.is_gated), *[kv_heads * size] * (len(self.projects) - 1)]
        q, *others = (torch.unflatten(part, -1, (-1, size)) for part in project_apart(self.qkv, widths, x, mode, later))
        v = others[-1] if others else None
        if v is not None and self.v_norm is not None:
            v = self.v_norm(v, config)
        if self.is_gated:
            return Heads([q[..., ::2, :], *others[:1]], v, q[..., 1::2, :])
        return Heads([q, *others[:1]], v, None)

    def normalized(self, heads: Heads, config: ModelConfig) -> list[Tensor]:
        """This and `rotated` are the steps of `attend`'s fused op, with its bits, for a pass that needs gradients."""
        norms = self.q_norm, self.k_norm
        return [x if norm is None else norm(x, config) for x, norm in zip(heads.turning, norms, strict=False)]

    def attend(self, x: Tensor, at: LayerPass, later: Projection) -> Tensor:
        config, inputs, (keys, values) = at.config, at.inputs, at.cache
        heads = self.heads(x, config, at.number, at.mode, later)
        if heads.v is None:
            rows = rotated(self.normalized(heads, config)[0][None], inputs.positions, at.inv_freq, config, at.number)[0]
        else:
            q, k, v = (each.transpose(0, 1)[None] for each in (*heads.turning, heads.v))
            q_weight, k_weight = (None if norm is None else norm.weight for norm in (self.q_norm, self.k_norm))
            rope_kv_write(
                keys, values, q, k, v, inputs.positions[None], at.inv_freq, slots=inputs.slots[None],
                q_weight=q_weight, k_weight=k_weight, eps=config.norm_eps, weight_offset=config.norm_offset,
                attention_factor=config.rotaries[at.number].attention_factor, out=q,
            )  # fmt: skip
            rows = heads.turning[0]
        attended = x.new_empty(rows.shape)
        attention(
            by_sequence(rows, at), keys, values, inputs.seq_lens, block_table=inputs.block_table,
            scale=config.attention_scale, window=config.windows[at.number], row_offsets=inputs.row_offsets,
            sinks=None if self.sinks is None else self.sinks.tensor,
            parents=None if inputs.parents is None else inputs.parents[None], schedule=inputs.schedule,
            out=by_sequence(attended, at),
        )  # fmt: skip
        return (attended if heads.gate is None else gated_sigmoid(heads.gate, attended, out=attended)).flatten(1)
