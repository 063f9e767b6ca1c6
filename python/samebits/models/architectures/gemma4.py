"""Gemma 4's text models.

They have Gemma 3's norms, and larger heads in the layers without a window. The small ones give each layer an input of
its own, and let the last layers use earlier ones' keys. One size has experts beside its MLP.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import sqrt
from typing import Any, Literal

import torch
from torch import Tensor

from samebits.models.architecture import WITH_VISION, Architecture
from samebits.models.architectures import gemma3
from samebits.models.attention import Attention
from samebits.models.blocks import Layer, LayerPass, Learned, Norm, Projection, Unquantized
from samebits.models.config import (
    FULL,
    GELU,
    SLIDING,
    ModelConfig,
    Routing,
    layer_kinds,
    require_settings,
    rounded_to,
    usual_config,
)
from samebits.models.mixture import Experts, choose
from samebits.models.parts import Parts
from samebits.ops.experts import Routes
from samebits.ops.gradients.roundings import rounded
from samebits.ops.linear import LinearMode
from samebits.ops.rows import embed, gated_gelu


def read_config(config: Any) -> ModelConfig:
    require_settings(
        config, hidden_activation=GELU, hidden_act=None, partial_rotary_factor=None, final_logit_softcapping=None,
        use_bidirectional_attention=("vision",),
    )  # fmt: skip
    kinds = layer_kinds(config, [FULL, SLIDING])
    owners = len(kinds) - config.num_kv_shared_layers
    last = {kind: number for number, kind in enumerate(kinds[:owners])}
    if len(last) < len(set(kinds)):
        raise ValueError(f"the setting num_kv_shared_layers={config.num_kv_shared_layers} leaves some layers no keys")
    each = [config.per_layer_config[number] for number in range(len(kinds))]
    return usual_config(
        config,
        kinds,
        attention_scale=1.0,
        embedding_scale=sqrt(config.hidden_size),
        routing=Routing(config.top_k_experts, activation="gelu") if config.enable_moe_block else None,
        layer_heads=tuple((own.num_key_value_heads, own.head_dim) for own in each),
        key_sources=(*range(owners), *(last[kind] for kind in kinds[owners:])),
        logit_cap=config.final_logit_softcapping,
    )


@dataclass(frozen=True)
class ScaledRouter:
    norm: Norm
    input_scales: Learned
    logits: Unquantized
    expert_scales: Learned

    def routes(self, x: Tensor, config: ModelConfig, mode: LinearMode) -> tuple[Tensor, Routes]:
        scaled = rounded(self.norm(x, config) * self.input_scales.tensor) * x.shape[-1] ** -0.5
        ids, weights = choose(logits := self.logits(scaled, mode, None), config)
        return logits, Routes(ids, weights * self.expert_scales.tensor[ids])


@dataclass(frozen=True)
class Sparse:
    """Experts beside the MLP. Each of the two has its own norms."""

    router: ScaledRouter
    norm: Norm
    experts: Experts
    after_norm: Norm
    after_dense_norm: Norm

    def __call__(self, residual: Tensor, dense: Tensor, config: ModelConfig, mode: LinearMode) -> Tensor:
        rows = residual.flatten(0, -2)
        routed = self.experts(self.norm(rows, config), self.router.routes(rows, config, mode)[1], config)
        return self.after_dense_norm(dense, config) + self.after_norm(routed.view(dense.shape), config)


@dataclass(frozen=True)
class OwnInput:
    """Adds the layer's own input to the residual, which gates it."""

    gate: Projection
    up: Projection
    norm: Norm


@dataclass(frozen=True)
class Gemma4Layer(Layer):
    scale: Learned = field(kw_only=True)
    sparse: Sparse | None = None
    own_input: OwnInput | None = None

    def after_attention(
        self, residual: Tensor, update: Tensor, at: LayerPass, later: Projection
    ) -> tuple[Tensor, None]:
        return self.finished(residual + update, at.own_input, at.config, at.mode, later), None

    def finished(
        self, residual: Tensor, own_input: Tensor | None, config: ModelConfig, mode: LinearMode,
        later: Projection | None, activation: Callable[[Tensor, Tensor], Tensor] = gated_gelu,
    ) -> Tensor:  # fmt: skip
        assert self.after_mlp_norm is not None
        update = self.mlp(self.mlp_norm(residual, config), config, mode, later)
        if self.sparse is not None:
            update = self.sparse(residual, update, config, mode)
        residual = rounded(residual + self.after_mlp_norm(update, config))
        if (own := self.own_input) is not None and own_input is not None:
            update = own.up(activation(own.gate(residual, mode, None), own_input), mode, later)
            residual = rounded(residual + own.norm(update, config))
        return rounded(residual * self.scale.tensor)


@dataclass(frozen=True)
class OwnInputs:
    """Each layer's is made from an embedding of its own and from the usual one."""

    table: Learned
    projection: Projection
    norm: Norm

    def __call__(self, tokens: Tensor, embedded: Tensor, config: ModelConfig, mode: LinearMode) -> Tensor:
        table, layers = self.table.tensor, len(config.windows)
        own = embed(table, tokens, scale=rounded_to(table.dtype, sqrt(table.shape[1] // layers)))
        return self.combined(embedded, own.view(len(tokens), layers, -1), config, mode)

    def combined(self, embedded: Tensor, own: Tensor | None, config: ModelConfig, mode: LinearMode) -> Tensor:
        projected = self.projection(embedded, mode, None) * embedded.shape[-1] ** -0.5
        projected = self.norm(torch.unflatten(projected, -1, (len(config.windows), -1)), config)
        return projected if own is None else rounded(projected + own) * sqrt(0.5)


def _attention(parts: Parts) -> Attention:
    projects: Literal["qkv", "qk", "q"] = "qkv" if parts.has("v_proj") else "qk" if parts.has("k_proj") else "q"
    q_norm, qkv = parts.norm("q_norm"), parts.projections(*(f"{letter}_proj" for letter in projects))
    k_norm, v_norm = (None, None) if projects == "q" else (parts.norm("k_norm"), parts.bare_norm("v_norm", q_norm))
    return Attention(qkv, parts.projection("o_proj"), q_norm, k_norm, v_norm, projects=projects)


def _sparse(parts: Parts) -> Sparse:
    norm, own = parts.norm("pre_feedforward_layernorm_2"), parts.under("router")
    router = ScaledRouter(
        own.bare_norm("norm", norm), own.learned("scale"), own.unquantized("proj"), own.learned("per_expert_scale")
    )
    after_norm, after_dense_norm = (
        parts.norm("post_feedforward_layernorm_2"),
        parts.norm("post_feedforward_layernorm_1"),
    )
    return Sparse(router, norm, parts.experts("experts"), after_norm, after_dense_norm)


def layer(parts: Parts) -> Layer:
    own_input = None
    if parts.has("per_layer_input_gate"):
        gate, up = parts.projection("per_layer_input_gate"), parts.projection("per_layer_projection")
        own_input = OwnInput(gate, up, parts.norm("post_per_layer_input_norm"))
    return Gemma4Layer(
        attention_norm=parts.norm("input_layernorm"),
        attention=_attention(parts.under("self_attn")),
        after_attention_norm=parts.norm("post_attention_layernorm"),
        mlp_norm=parts.norm("pre_feedforward_layernorm"),
        mlp=gemma3.gated_mlp(parts.under("mlp")),
        after_mlp_norm=parts.norm("post_feedforward_layernorm"),
        scale=parts.learned("layer_scalar"),
        sparse=_sparse(parts) if parts.has("experts") else None,
        own_input=own_input,
    )


def own_inputs(trunk: Parts) -> OwnInputs | None:
    if not trunk.has("embed_tokens_per_layer"):
        return None
    table, norm = trunk.learned("embed_tokens_per_layer.weight"), trunk.norm("per_layer_projection_norm")
    return OwnInputs(table, trunk.projection("per_layer_model_projection"), norm)


def placeholders(config: Any) -> tuple[tuple[int, int], ...]:
    ids, text = (config.image_token_id, config.video_token_id, config.audio_token_id), config.text_config
    return tuple((each, text.pad_token_id) for each in ids if each is not None and each < text.vocab_size)


GEMMA4 = Architecture("gemma4_text", "Gemma4ForCausalLM", read_config, layer, layer_inputs=own_inputs)

# The makers' checkpoints hold a vision model too, and the small ones an audio model.
GEMMA4_WITH_VISION = replace(
    GEMMA4,
    model_type="gemma4",
    model_class="Gemma4ForConditionalGeneration",
    trunk=WITH_VISION,
    unused=("model.vision_tower", "model.embed_vision", "model.audio_tower", "model.embed_audio"),
    placeholders=placeholders,
)
