"""Qwen3.5's text, dense or with experts. Most layers have the gated delta rule in place of attention."""

from dataclasses import replace
from typing import Any

from samebits.models.architecture import WITH_VISION, Architecture
from samebits.models.architectures import llama, mixtral, qwen3
from samebits.models.blocks import Layer, Mixer
from samebits.models.config import (
    FULL,
    RECURRENT,
    DeltaSizes,
    ModelConfig,
    Routing,
    layer_kinds,
    require_at_most,
    require_settings,
    usual_config,
)
from samebits.models.delta import DeltaRule
from samebits.models.parts import Parts


def read_config(config: Any) -> ModelConfig:
    """The three axes of its rotary positions are all the same for text."""
    require_settings(config, partial_rotary_factor=None)
    require_at_most(config, linear_key_head_dim=128, linear_value_head_dim=512, linear_conv_kernel_dim=4)
    kinds = layer_kinds(config, [FULL, RECURRENT])
    delta = DeltaSizes(
        config.linear_num_key_heads, config.linear_num_value_heads, config.linear_key_head_dim,
        config.linear_value_head_dim, config.linear_conv_kernel_dim,
    )  # fmt: skip
    routing = Routing(config.num_experts_per_tok) if "moe" in config.model_type else None
    return usual_config(config, kinds, norm_offset=1.0, delta=delta if RECURRENT in kinds else None, routing=routing)


def _mixer(parts: Parts) -> Mixer:
    if parts.has("self_attn"):
        return replace(qwen3.attention(parts.under("self_attn")), is_gated=True)
    own = parts.under("linear_attn")
    return DeltaRule(
        own.projections("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"), own.learned("conv1d.weight"),
        own.learned("A_log"), own.learned("dt_bias"), own.gated_norm("norm"), own.projection("out_proj"),
    )  # fmt: skip


def layer(parts: Parts) -> Layer:
    if not parts.has("mlp.experts"):
        return llama.layer(parts, None, _mixer(parts))
    shared, gate = llama.gated_mlp(parts.under("mlp.shared_expert")), parts.unquantized("mlp.shared_expert_gate")
    return llama.layer(parts, replace(mixtral.mixture(parts), shared=shared, shared_gate=gate), _mixer(parts))


def _variants(model_type: str, prefix: str) -> tuple[Architecture, Architecture]:
    """The text model alone, and with the vision model that the makers' checkpoints hold."""
    text = Architecture(
        f"{model_type}_text", f"{prefix}ForCausalLM", read_config, layer, unused=("model.visual", "mtp")
    )
    return text, replace(
        text, model_type=model_type, model_class=f"{prefix}ForConditionalGeneration", trunk=WITH_VISION,
    )  # fmt: skip


QWEN3_5 = (*_variants("qwen3_5", "Qwen3_5"), *_variants("qwen3_5_moe", "Qwen3_5Moe"))
