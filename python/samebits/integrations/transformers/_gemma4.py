"""Forwards for the arithmetic that Gemma 4's layers and trunk do themselves."""

from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from samebits.integrations.transformers._layers import StandIn
from samebits.integrations.transformers._mlps import as_module, experts_forwards, require_activation, with_hooks
from samebits.integrations.transformers._packing import BOUNDS
from samebits.integrations.transformers._parts import Child, Forwards, stock, unwrapped
from samebits.models.architectures.gemma4 import Gemma4Layer, OwnInputs, ScaledRouter
from samebits.models.config import ModelConfig
from samebits.ops.gradients.roundings import rounded
from samebits.ops.library import autocast
from samebits.ops.rows import gated_gelu, tanh


def _layer(
    module: Any, block: Gemma4Layer, config: ModelConfig, hidden_states: Tensor, per_layer_input: Tensor | None = None,
    **options: Any,
) -> Tensor:  # fmt: skip
    assert block.after_attention_norm is not None
    residual = rounded(autocast(hidden_states))
    update, _ = module.self_attn(hidden_states=block.attention_norm(residual, config), **options)
    residual = rounded(residual + block.after_attention_norm(update, config))
    activation = gated_gelu if block.own_input is None else with_hooks(gated_gelu, module.act_fn)
    return block.finished(residual, per_layer_input, config, "fixed", None, activation)


def _router(block: ScaledRouter, config: ModelConfig, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    logits, (ids, weights) = block.routes(hidden_states, config, "fixed")
    return logits.softmax(-1, dtype=torch.float32), weights, ids.long()


def layer_forwards(layer: Any, block: Gemma4Layer, config: ModelConfig) -> Forwards:
    forwards, block = Forwards(), replace(block, mlp=as_module(block.mlp, layer))
    if block.own_input is not None:
        require_activation(unwrapped(layer.act_fn), gated_gelu)
    if (sparse := block.sparse) is not None:
        forwards = {stock(layer.router): StandIn(_router, sparse.router, config)} | experts_forwards(
            sparse.experts, config
        )
        block = replace(block, sparse=replace(sparse, router=cast(Any, Child(layer, "router"))))
    return forwards | {layer: StandIn(_layer, layer, block, config)}


def _own_inputs(block: OwnInputs, config: ModelConfig, inputs_embeds: Tensor, per_layer_inputs: Any = None) -> Tensor:
    return block.combined(inputs_embeds, per_layer_inputs, config, "fixed")


def _last_rows(trunk: Any, *arguments: Any, **options: Any) -> Any:
    """The layers without keys of their own may skip the rows that need no logits, but not among packed texts."""
    return (
        arguments[:4] if BOUNDS in options else type(trunk)._maybe_slice_kv_shared_inputs(trunk, *arguments, **options)
    )


def trunk_methods(trunk: nn.Module, own_inputs: OwnInputs | None, config: ModelConfig) -> dict[str, StandIn]:
    methods = {"_maybe_slice_kv_shared_inputs": StandIn(_last_rows, trunk)}
    return methods | ({"project_per_layer_inputs": StandIn(_own_inputs, own_inputs, config)} if own_inputs else {})


class _Logits(Tensor):
    """The model caps its logits itself, after the head. Their `tanh`, even after a division, is ours."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.tanh and not kwargs:
                return tanh(args[0])
            if func in (Tensor.div, Tensor.__truediv__) and isinstance(args[1], int | float) and args[1] and not kwargs:
                return (args[0] * (1 / args[1])).as_subclass(cls)  # torch does that in some backends, and not in others
            return func(*args, **(kwargs or {}))


def head_before_cap(head: StandIn, x: Tensor) -> Any:
    return head(x).as_subclass(_Logits)
