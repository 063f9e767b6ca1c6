"""The block for a gated delta layer, which keeps a state for each sequence in place of keys."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from samebits.models.attention import by_sequence
from samebits.models.blocks import CacheSize, LayerCache, LayerPass, Learned, Projection, Projections, project_apart
from samebits.models.config import DeltaSizes, ModelConfig
from samebits.ops.delta import causal_conv, gated_delta
from samebits.ops.linear import LinearMode
from samebits.ops.rows import gated_silu, rmsnorm


def sizes_of(config: ModelConfig) -> DeltaSizes:
    assert config.delta is not None
    return config.delta


def state_shapes(config: ModelConfig, draft_tokens: int) -> list[tuple[int, ...]]:
    """Of one slot's `history`, in the model's dtype, and its float32 `states` and, for drafts, `recent`.

    The tokens that a state leaves out are at most the last pass's draft with its successor, and this pass's.
    """
    sizes = sizes_of(config)
    history = max(sizes.taps - 1, 1) + (draft_tokens and draft_tokens + 1), sum(sizes.widths)
    recent = sizes.value_heads, 2 * draft_tokens + 2, sizes.key_dim + sizes.value_dim + 2
    return [history, (sizes.value_heads, sizes.value_dim, sizes.key_dim), *([recent] if draft_tokens else [])]


def split_heads(mixed: Tensor, config: ModelConfig) -> list[Tensor]:
    """q, k and v from the convolution's `[B, n, C]`, each as `[B, heads, n, D]`."""
    sizes = sizes_of(config)
    parts = zip(mixed.split_with_sizes(sizes.widths, -1), (sizes.key_dim, sizes.key_dim, sizes.value_dim), strict=True)
    return [torch.unflatten(part, -1, (-1, size)).transpose(1, 2) for part, size in parts]


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, config: ModelConfig) -> Tensor:
    return gated_silu(gate, rmsnorm(x, weight, config.norm_eps))


@dataclass(frozen=True)
class GatedNorm:
    weight: Tensor

    def __call__(self, x: Tensor, gate: Tensor, config: ModelConfig) -> Tensor:
        return gated_norm(x, gate, self.weight, config)


@dataclass(frozen=True)
class DeltaRule:
    inputs: Projections
    """q, k and v together; the norm's gate; beta; and g."""
    taps: Learned
    a_log: Learned
    dt_bias: Learned
    norm: GatedNorm
    out: Projection

    @property
    def first(self) -> Projection:
        return self.inputs[0]

    def new_cache(self, like: Tensor, config: ModelConfig, number: int, size: CacheSize) -> LayerCache:
        history, *others = ((size.slots, *shape) for shape in state_shapes(config, size.draft_tokens))
        return [like.new_empty(history), *(like.new_empty(shape, dtype=torch.float32) for shape in others)]

    def projected(self, x: Tensor, config: ModelConfig, mode: LinearMode, later: Projection | None) -> Sequence[Tensor]:
        sizes = sizes_of(config)
        widths = [sum(sizes.widths), sizes.widths[2], sizes.value_heads, sizes.value_heads]
        return project_apart(self.inputs, widths, x, mode, later)

    def attend(self, x: Tensor, at: LayerPass, later: Projection) -> Tensor:
        config, offsets, (history, states, *recent) = at.config, at.inputs.row_offsets, at.cache
        assert at.inputs.recurrence is not None
        slots, positions, held, settled = at.inputs.recurrence
        slots = slots if slots.ndim == 1 else slots[at.number]
        mixed, gate, beta, g = self.projected(x, config, at.mode, later)
        mixed, beta, g = (each.unsqueeze(int(offsets is None)) for each in (mixed, beta, g))
        mixed = causal_conv(mixed, self.taps.tensor[:, 0], history, positions, slots=slots, row_offsets=offsets)
        q, k, v = split_heads(mixed, config)
        attended = x.new_empty((len(x), v.shape[1], v.shape[3]))
        gated_delta(
            q, k, v, g.mT, beta.mT, states, positions, slots=slots, row_offsets=offsets, a_log=self.a_log.tensor,
            dt_bias=self.dt_bias.tensor, recent=recent[0] if recent else None, held=held if recent else None,
            settled=settled if recent else None, out=by_sequence(attended, at),
        )  # fmt: skip
        return self.norm(attended, gate.view(attended.shape), config).flatten(1)
