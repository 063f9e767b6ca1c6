"""Forwards for an MLP, and for a mixture's router and experts."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from samebits.integrations._layout import dense_rows
from samebits.integrations.transformers._layers import StandIn, has_hooks, is_foreign
from samebits.integrations.transformers._parts import Child, Forwards, require, stock, unwrapped
from samebits.models.blocks import GatedMlp, Mlp
from samebits.models.config import ModelConfig
from samebits.models.mixture import Experts, Mixture, Outputs, choose, expert_outputs, routing_of, run_experts
from samebits.ops.experts import Routes
from samebits.ops.library import autocast
from samebits.ops.linear import linear
from samebits.ops.rows import gated_gelu, gated_silu

Gated = Callable[[Tensor, Tensor], Tensor]


def with_hooks(fused: Gated, activation: Any) -> Gated:
    """Hooks see the module's call and its gradients. What they leave unchanged keeps the fused op's bits."""

    def hooked(gate: Tensor, up: Tensor) -> Tensor:
        product = (seen := activation(gate)) * up
        ours: Tensor = fused(gate.detach(), up.detach()) + (product - product.detach())
        return ours.where(seen == activation.forward(gate.detach()), product)

    return hooked if has_hooks(activation) else fused


def _mlp(block: GatedMlp, activation: Any, x: Tensor) -> Tensor:
    return block.with_activation(with_hooks(block.activation, activation), x, "fixed", None)


def _router(module: Any, config: ModelConfig, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rows, bias = dense_rows(autocast(hidden_states)).flatten(0, -2), getattr(module, "bias", None)
    if (choice_bias := getattr(module, "e_score_correction_bias", None)) is None:
        logits = linear(rows, autocast(module.weight), None if bias is None else autocast(bias))
    else:
        logits, choice_bias = linear(rows.float(), module.weight.float()), choice_bias.float()
    ids, weights = choose(logits, config, choice_bias)
    return logits, weights, ids.long()


def _experts(
    module: Any, config: ModelConfig, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if has_hooks(module.act_fn):  # the op has nowhere to call them
        warnings.warn("experts with a hook on their act_fn run on torch's kernels, and follow the batch", stacklevel=2)
        out: Tensor = type(module).forward(module, hidden_states, top_k_index, top_k_weights)
        return out
    gate, up = autocast(module.gate_up_proj).chunk(2, 1)
    routes = Routes(top_k_index, dense_rows(top_k_weights.float()))
    return run_experts(dense_rows(autocast(hidden_states)), routes, (gate, up, autocast(module.down_proj)), (), config)


def _woven_experts(
    module: Any, views: list[Outputs], config: ModelConfig, hidden_states: Tensor, router_indices: Tensor,
    routing_weights: Tensor,
) -> Tensor:  # fmt: skip
    """The op needs another layout, so each call copies the experts that it can use."""
    ids, count = router_indices, len(module.down_proj)
    stacks = [module.gate_up_proj, module.down_proj, module.gate_up_proj_bias, module.down_proj_bias]
    if 0 < ids.numel() < count:
        stacks = [stack[ids.flatten().clamp(0, count - 1)] for stack in stacks]
        ids = torch.arange(ids.numel(), device=ids.device).view_as(ids).where((ids >= 0) & (ids < count), -1)
    gate, up, down, *biases = (
        dense_rows(autocast(view(stacks[place]))) for view, place in zip(views * 2, (0, 0, 1, 2, 2, 3), strict=True)
    )
    routes = Routes(ids, dense_rows(routing_weights.float()))
    return run_experts(dense_rows(autocast(hidden_states)), routes, (gate, up, down), biases, config)


def _mixture(block: Mixture, config: ModelConfig, hidden_states: Tensor) -> Tensor:
    return block(hidden_states.flatten(0, -2), config, "fixed", None).view(hidden_states.shape)


def require_activation(module: nn.Module, fused: Gated) -> None:
    """It has to compute what the block does in its place."""
    require(not is_foreign(module) and next(module.parameters(), None) is None, module)
    x = torch.linspace(-4, 4, 32, dtype=torch.float32, device="cpu")
    require(torch.allclose(type(module).forward(module, x), fused(x, torch.ones_like(x)), rtol=1e-5, atol=1e-5), module)


def _activation_of(module: nn.Module, fused: Gated, taken: set[nn.Module]) -> nn.Module:
    """The one child that the block leaves out."""
    left: list[nn.Module] = [unwrapped(child) for child in module.children() if child not in taken]
    require(len(left) == 1, module)
    require_activation(left[0], fused)
    return left[0]


def as_module(mlp: Mlp, holder: nn.Module) -> Any:
    """The call of the child of `holder` that the block stands for, so that its hooks run."""
    module = cast(Child, cast(GatedMlp, mlp).down).parent
    return Child(holder, next(name for name, child in holder.named_children() if unwrapped(child) is module))


def experts_forwards(block: Experts, config: ModelConfig) -> Forwards:
    module, activation = stock(cast(Child, block).module), routing_of(config).activation
    if activation == "clamped":
        require((module.alpha, module.limit) == (routing_of(config).alpha, routing_of(config).limit), module)
        return {module: StandIn(_woven_experts, module, expert_outputs(module.down_proj.shape[1], True), config)}
    _activation_of(module, gated_silu if activation == "silu" else gated_gelu, set())
    return {module: StandIn(_experts, module, config)}


def mlp_forwards(block: Mlp, config: ModelConfig, taken: set[nn.Module]) -> Forwards:
    if isinstance(block, GatedMlp):
        mlp = stock(cast(Child, block.down).parent)
        return {mlp: StandIn(_mlp, block, _activation_of(mlp, block.activation, taken))}
    assert isinstance(block, Mixture)
    holder, router = stock(cast(Child, block.router).parent), stock(cast(Child, block.router).module)
    forwards = {router: StandIn(_router, router, config)} | experts_forwards(block.experts, config)
    if block.shared is not None:  # otherwise the holder does no arithmetic, and keeps its wiring
        forwards[holder] = StandIn(_mixture, replace(block, shared=as_module(block.shared, holder)), config)
        forwards |= mlp_forwards(block.shared, config, taken)
    return forwards
