"""The blocks that architectures are made of. Each runs on a list of rows.

A decoder's hold their weights. A patched transformers model runs the same ones, with its own modules as their parts.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from samebits.models.config import ModelConfig
from samebits.ops.attention import Schedule
from samebits.ops.gradients.roundings import add_scaled
from samebits.ops.linear import LinearMode, linear
from samebits.ops.quantized_weight import QuantizedWeight
from samebits.ops.rows import add_rmsnorm, embed, gated_silu, rmsnorm

_SMALL_MATRIX_BYTES, _FEW_ROWS = 24 << 20, 8


LayerCache = Sequence[Tensor]


class CacheSize(NamedTuple):
    pages: int
    page_size: int
    slots: int = 1
    """For states, of which each running sequence has one."""
    draft_tokens: int = 0


class Recurrence(NamedTuple):
    """`gated_delta`'s arguments, each `[batch]`. The last two are for drafts."""

    slots: Tensor
    """Or `[layers, batch]`."""
    positions: Tensor
    held: Tensor | None = None
    settled: Tensor | None = None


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
    recurrence: Recurrence | None = None


@dataclass(frozen=True)
class Projection:
    weight: Tensor | QuantizedWeight
    bias: Tensor | None
    _: KW_ONLY
    adapter: "Adapter | None" = None

    def __call__(self, x: Tensor, mode: LinearMode, later: "Projection | None", out: Tensor | None = None) -> Tensor:
        """`later` is the next one that will run, whose weights start to load as this one ends."""
        if self.adapter is None:
            return self.product(x, mode, later, out)
        result = self.adapter(self.product(x, mode, later, None), x, mode)
        return result if out is None else out.copy_(result)

    def product(self, x: Tensor, mode: LinearMode, later: "Projection | None", out: Tensor | None) -> Tensor:
        # No earlier kernel can still be writing the weight, even a shared one: a decoder's calls start with a copy to
        # the device, which ends only after all earlier kernels, and no launch overlaps a copy.
        return linear(
            x, self.weight, self.bias, mode=mode, constant_weight=True,
            next_weight=later.weight if later and later.weight.dtype == x.dtype else None, out=out,
        )  # fmt: skip


@dataclass(frozen=True)
class Unquantized(Projection):
    """A small one whose results choose or weigh others, so that a small error in them would count for much."""


class Adapter(NamedTuple):
    """LoRA, unmerged. Its weights and each step's result have the model's dtype."""

    down: Projection
    up: Projection
    scale: float

    def __call__(self, base: Tensor, x: Tensor, mode: LinearMode) -> Tensor:
        return add_scaled(base, self.up(self.down(x, mode, None), mode, None), self.scale)


Projections = tuple[Projection, ...]
"""Of one input: one for each result, or one for all. `linear` gives the same bits whether they are joined or apart."""


def project_all(parts: Projections, x: Tensor, mode: LinearMode, later: Projection | None) -> list[Tensor]:
    return [part(x, mode, following) for part, following in zip(parts, (*parts[1:], later), strict=True)]


def project_apart(
    parts: Projections, widths: list[int], x: Tensor, mode: LinearMode, later: Projection | None
) -> Sequence[Tensor]:
    """One result of each width."""
    results = project_all(parts, x, mode, later)
    return results[0].split_with_sizes(widths, -1) if len(results) == 1 else results


@dataclass(frozen=True)
class Learned:
    """A tensor that a block uses as it is."""

    tensor: Tensor


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    eps: float | None = None
    """In place of the configuration's."""

    def __call__(self, x: Tensor, config: ModelConfig, update: Tensor | None = None) -> Tensor:
        """The norm of `x`, once the update has been added to it in place."""
        eps = self.eps or config.norm_eps
        if update is None:
            return rmsnorm(x, self.weight, eps, weight_offset=config.norm_offset)
        return add_rmsnorm(x, update, self.weight, eps, weight_offset=config.norm_offset)


class Mlp(Protocol):
    """What follows attention in a layer."""

    @property
    def first(self) -> Projection:
        """The one that runs first."""

    def __call__(self, x: Tensor, config: ModelConfig, mode: LinearMode, later: Projection | None) -> Tensor: ...


class LayerPass(NamedTuple):
    """What a layer's blocks are given in one pass, besides their rows."""

    config: ModelConfig
    mode: LinearMode
    inputs: PassInputs
    number: int
    inv_freq: Tensor
    cache: LayerCache
    own_input: Tensor | None = None
    """For a model that gives each layer one, `[rows, width]`."""


class Mixer(Protocol):
    """What lets a layer's rows see earlier ones."""

    @property
    def first(self) -> Projection: ...

    @property
    def out(self) -> Projection: ...

    def new_cache(self, like: Tensor, config: ModelConfig, number: int, size: CacheSize) -> LayerCache:
        """Uninitialised: dead slots may hold anything."""

    def attend(self, x: Tensor, at: LayerPass, later: Projection) -> Tensor:
        """Caches what later rows need of these, and returns what `out` takes."""


@dataclass(frozen=True)
class GatedMlp:
    gate_up: Projections
    down: Projection
    activation: Callable[[Tensor, Tensor], Tensor] = gated_silu

    @property
    def first(self) -> Projection:
        return self.gate_up[0]

    def __call__(self, x: Tensor, config: ModelConfig, mode: LinearMode, later: Projection | None) -> Tensor:
        return self.with_activation(self.activation, x, mode, later)

    def with_activation(
        self, activation: Callable[[Tensor, Tensor], Tensor], x: Tensor, mode: LinearMode, later: Projection | None
    ) -> Tensor:
        parts = project_all(self.gate_up, x, mode, self.down)
        gate, up = parts[0].chunk(2, -1) if len(parts) == 1 else parts
        return self.down(activation(gate, up), mode, later)


@dataclass(frozen=True)
class Layer:
    """Attention and an MLP, each of which adds to the residual. Each has a norm before it, and may have one after."""

    attention_norm: Norm
    attention: Mixer
    mlp_norm: Norm
    mlp: Mlp
    after_attention_norm: Norm | None = None
    after_mlp_norm: Norm | None = None

    def __call__(
        self, residual: Tensor, update: Tensor | None, at: LayerPass, later: Projection, wanted: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The residual and the update that is still to be added to it, before this layer and after it.

        Once every row's keys are cached, only the `wanted` rows go on.
        """
        config, out, gate = at.config, self.attention.out, self.mlp.first
        # The output's matrix needs no hint if most of it loads while attention runs: if it is small, or that is long.
        unaided = out.weight.nbytes <= _SMALL_MATRIX_BYTES or residual.shape[0] > _FEW_ROWS
        after_qkv, after_out = (gate, None) if unaided else (out, gate)
        attended = self.attention.attend(self.attention_norm(residual, config, update), at, after_qkv)
        if wanted is not None:
            attended, residual = embed(attended, wanted), embed(residual, wanted)
            at = at if at.own_input is None else at._replace(own_input=embed(at.own_input, wanted))
        update = out(attended, at.mode, after_out)
        if self.after_attention_norm is not None:
            update = self.after_attention_norm(update, config)
        return self.after_attention(residual, update, at, later)

    def after_attention(
        self, residual: Tensor, update: Tensor, at: LayerPass, later: Projection
    ) -> tuple[Tensor, Tensor | None]:
        update = self.mlp(self.mlp_norm(residual, at.config, update), at.config, at.mode, later)
        return residual, update if self.after_mlp_norm is None else self.after_mlp_norm(update, at.config)


class LayerInputs(Protocol):
    """Makes each layer's own input, `[rows, layers, width]`."""

    def __call__(self, tokens: Tensor, embedded: Tensor, config: ModelConfig, mode: LinearMode) -> Tensor: ...
