"""The block for multi-head latent attention, with its projections absorbed.

The matrix that would expand each cached latent into keys multiplies the queries instead, and the one that would expand
it into values multiplies the results. So all heads attend to the latents themselves.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from samebits.models.attention import by_sequence, rotated
from samebits.models.blocks import CacheSize, LayerCache, LayerPass, Norm, Projection, Projections, project_all
from samebits.models.config import LatentSizes, ModelConfig
from samebits.ops.linear import LinearMode, head_linear
from samebits.ops.mla import mla_attention, mla_write

ROTARY_COLUMNS, MOST_RANK = 64, 512


def sizes_of(config: ModelConfig) -> LatentSizes:
    assert config.latent is not None
    return config.latent


def stored_rank(config: ModelConfig) -> int:
    """The kernels have two widths. Zeros fill a narrower model's columns."""
    return MOST_RANK // 2 if sizes_of(config).rank <= MOST_RANK // 2 else MOST_RANK


def _filled(x: Tensor, width: int) -> Tensor:
    return x if x.shape[-1] == width else pad(x, (0, width - x.shape[-1]))


def joined(content: Tensor, rotary: Tensor, config: ModelConfig) -> Tensor:
    """A query or a key, as the kernels take it."""
    return torch.cat([_filled(content, stored_rank(config)), _filled(rotary, ROTARY_COLUMNS)], -1)


@dataclass(frozen=True)
class HeadSide:
    """One side of the expanding matrix, as `head_linear` takes it."""

    heads: int
    key_dim: int
    is_keys: bool

    def __call__(self, weight: Tensor) -> Tensor:
        by_head = torch.unflatten(weight, 0, (self.heads, -1))
        return by_head[:, : self.key_dim].mT if self.is_keys else by_head[:, self.key_dim :]


def head_sides(config: ModelConfig) -> list[HeadSide]:
    return [HeadSide(config.q_heads, sizes_of(config).key_dim, is_keys) for is_keys in (True, False)]


@dataclass(frozen=True)
class Expansion:
    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class LatentAttention:
    inputs: Projections
    """The queries, or their own latent; and the keys' latent with its rotary columns."""
    q_norm: Norm | None
    q_up: Projection | None
    kv_norm: Norm
    expansion: Expansion
    out: Projection

    @property
    def first(self) -> Projection:
        return self.inputs[0]

    def new_cache(self, like: Tensor, config: ModelConfig, number: int, size: CacheSize) -> LayerCache:
        return [like.new_empty((size.pages, size.page_size, stored_rank(config) + ROTARY_COLUMNS))]

    def heads(self, x: Tensor, config: ModelConfig, mode: LinearMode, later: Projection | None) -> list[Tensor]:
        """The content of q and of k, and their rotary columns before they turn. Each is `[..., heads or 1, D]`."""
        sizes, parts = sizes_of(config), project_all(self.inputs, x, mode, self.q_up or later)
        width = sizes.rank + config.head_dim
        q, k = (parts[0][..., :-width], parts[0][..., -width:]) if len(parts) == 1 else parts
        if self.q_norm is not None and self.q_up is not None:
            q = self.q_up(self.q_norm(q, config), mode, later)
        q = torch.unflatten(q, -1, (config.q_heads, -1))
        absorbed = head_linear(q[..., : sizes.key_dim].flatten(0, -3), self.expansion.keys).view(*q.shape[:-1], -1)
        latent = self.kv_norm(k[..., : sizes.rank], config)
        return [absorbed, latent[..., None, :], q[..., sizes.key_dim :], k[..., None, sizes.rank :]]

    def expanded(self, attended: Tensor, config: ModelConfig) -> Tensor:
        """From `[..., heads, stored rank]` to what `out` takes."""
        rows = attended[..., : sizes_of(config).rank].flatten(0, -3)
        return head_linear(rows, self.expansion.values).view(*attended.shape[:-2], -1)

    def attend(self, x: Tensor, at: LayerPass, later: Projection) -> Tensor:
        config, inputs, [cache], rank = at.config, at.inputs, at.cache, stored_rank(at.config)
        q, k, *turning = self.heads(x, config, at.mode, later)
        q_rotary, k_rotary = (
            rotated(each[None], inputs.positions, at.inv_freq, config, at.number)[0] for each in turning
        )
        content, rotary = _filled(k, rank).transpose(0, 1), _filled(k_rotary, ROTARY_COLUMNS).transpose(0, 1)
        mla_write(cache, content, rotary, slots=inputs.slots[None])
        attended = x.new_empty((len(x), config.q_heads, rank))
        assert config.attention_scale is not None
        mla_attention(
            by_sequence(joined(q, q_rotary, config), at), cache, inputs.seq_lens, scale=config.attention_scale,
            value_dim=rank, block_table=inputs.block_table, row_offsets=inputs.row_offsets,
            out=by_sequence(attended, at),
        )  # fmt: skip
        return self.expanded(attended, config)
