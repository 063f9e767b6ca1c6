"""DeepSeek-V3 and R1: latent attention, and after a few dense layers, experts in groups beside a shared one."""

from dataclasses import replace
from typing import Any

from samebits.models.architecture import Architecture
from samebits.models.architectures import llama
from samebits.models.blocks import Layer
from samebits.models.config import (
    FULL,
    LatentSizes,
    ModelConfig,
    Routing,
    layer_kinds,
    require_at_most,
    require_settings,
    usual_config,
)
from samebits.models.latent import MOST_RANK, ROTARY_COLUMNS, LatentAttention
from samebits.models.mixture import Mixture
from samebits.models.parts import Parts
from samebits.models.rotary import sharpening

_CHOICE_BIAS = "e_score_correction_bias"
_LATENT_EPS = 1e-6  # transformers gives these two norms its default, whatever the configuration says


def read_config(config: Any) -> ModelConfig:
    require_settings(config, sliding_window=(), scoring_func=("sigmoid",), topk_method=("noaux_tc",))
    require_at_most(config, kv_lora_rank=MOST_RANK, qk_rope_head_dim=ROTARY_COLUMNS)
    rope, scale = config.rope_parameters, (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope["rope_type"] != "default" and (strength := rope.get("mscale_all_dim")):
        scale *= sharpening(rope["factor"], strength) ** 2
    latent = LatentSizes(config.kv_lora_rank, config.qk_nope_head_dim, config.v_head_dim, bool(config.rope_interleave))
    groups, best = config.n_group or 1, config.topk_group or 1
    if config.n_routed_experts % groups or best > groups:
        raise ValueError(f"the setting n_group={config.n_group} does not fit n_routed_experts and topk_group")
    routing = Routing(
        config.num_experts_per_tok, bool(config.norm_topk_prob), "sigmoid", groups, best,
        config.routed_scaling_factor,
    )  # fmt: skip
    usual = usual_config(config, layer_kinds(config, [FULL]), attention_scale=scale, latent=latent, routing=routing)
    return replace(usual, kv_heads=1)


def _attention(parts: Parts) -> LatentAttention:
    has_latent_q = parts.has("q_a_proj")
    return LatentAttention(
        parts.projections("q_a_proj" if has_latent_q else "q_proj", "kv_a_proj_with_mqa"),
        parts.norm("q_a_layernorm", _LATENT_EPS) if has_latent_q else None,
        parts.projection("q_b_proj") if has_latent_q else None,
        parts.norm("kv_a_layernorm", _LATENT_EPS),
        parts.expansion("kv_b_proj"),
        parts.projection("o_proj"),
    )


def layer(parts: Parts) -> Layer:
    mlp, mixture = parts.under("mlp"), None
    if mlp.has("experts"):
        shared = llama.gated_mlp(mlp.under("shared_experts"))
        mixture = Mixture(mlp.router("gate", _CHOICE_BIAS), mlp.experts("experts"), shared)
    return llama.layer(parts, mixture, _attention(parts.under("self_attn")))


DEEPSEEK_V3 = Architecture(
    "deepseek_v3", "DeepseekV3ForCausalLM", read_config, layer, wide=(".mlp.gate.weight", _CHOICE_BIAS),
    own_code="modeling_deepseek.DeepseekV3ForCausalLM",
)  # fmt: skip
