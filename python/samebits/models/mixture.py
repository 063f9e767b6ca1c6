"""The blocks of a mixture of experts, which takes the place of a layer's MLP."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from samebits.models.blocks import Mlp, Projection, Unquantized
from samebits.models.config import ModelConfig, Routing
from samebits.ops.experts import Matrices, Routes, experts, route
from samebits.ops.gradients.roundings import rounded
from samebits.ops.linear import LinearMode
from samebits.ops.rows import gated_sigmoid


def routing_of(config: ModelConfig) -> Routing:
    assert config.routing is not None
    return config.routing


def choose(logits: Tensor, config: ModelConfig, bias: Tensor | None = None) -> Routes:
    how = routing_of(config)
    return route(
        logits, how.top_k, scoring=how.scoring, bias=bias, groups=how.groups, top_groups=how.top_groups,
        normalize=how.normalize, scale=how.scale,
    )  # fmt: skip


def run_experts(
    x: Tensor, routes: Routes, matrices: Sequence[Matrices], biases: Sequence[Tensor], config: ModelConfig
) -> Tensor:
    how, (gate, up, down), (gate_bias, up_bias, down_bias) = routing_of(config), matrices, biases or (None, None, None)
    return experts(
        x, *routes, gate, up, down, gate_bias=gate_bias, up_bias=up_bias, down_bias=down_bias,
        activation=how.activation, alpha=how.alpha, limit=how.limit,
    )  # fmt: skip


@dataclass(frozen=True)
class Outputs:
    """Some outputs of each of transformers' experts, from their matrices or their biases, as `experts` takes them."""

    rows: slice
    inputs_first: bool

    def __call__(self, stack: Tensor) -> Tensor:
        return (stack.mT if self.inputs_first and stack.ndim == 3 else stack)[:, self.rows]


def expert_outputs(inner: int, is_woven: bool) -> list[Outputs]:
    """Gate's, up's and down's. Woven experts have their inputs first, and alternate between gate and up."""
    halves = [slice(0, None, 2), slice(1, None, 2)] if is_woven else [slice(inner), slice(inner, None)]
    return [Outputs(rows, is_woven) for rows in (*halves, slice(None))]


@dataclass(frozen=True)
class Router(Unquantized):
    choice_bias: Tensor | None = field(default=None, kw_only=True)
    """It and the weight are then float32, and so are the logits."""

    def routes(self, x: Tensor, config: ModelConfig, mode: LinearMode) -> tuple[Tensor, Routes]:
        """The logits, and each row's choice."""
        logits = self(x if self.choice_bias is None else x.float(), mode, None)
        return logits, choose(logits, config, self.choice_bias)


@dataclass(frozen=True)
class Experts:
    gate: Matrices
    up: Matrices
    down: Matrices
    biases: tuple[Tensor, ...] = ()

    def __call__(self, x: Tensor, routes: Routes, config: ModelConfig) -> Tensor:
        return run_experts(x, routes, (self.gate, self.up, self.down), self.biases, config)


@dataclass(frozen=True)
class Mixture:
    router: Router
    experts: Experts
    shared: Mlp | None = None
    """An expert that every row takes."""
    shared_gate: Unquantized | None = None
    """The sigmoid of its one result weighs that expert."""

    @property
    def first(self) -> Projection:
        return self.router

    def __call__(self, x: Tensor, config: ModelConfig, mode: LinearMode, later: Projection | None) -> Tensor:
        routed = self.experts(x, self.router.routes(x, config, mode)[1], config)
        if self.shared is None:
            return routed
        shared = self.shared(x, config, mode, later)
        if self.shared_gate is not None:
            shared = gated_sigmoid(self.shared_gate(x, mode, None), shared)
        return rounded(routed + shared)
