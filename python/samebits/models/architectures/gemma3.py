"""Gemma 3's text model. Each block has a norm on both sides, and sliding layers have frequencies of their own."""

from dataclasses import replace
from math import sqrt
from typing import Any

from samebits.models.architecture import WITH_VISION, Architecture
from samebits.models.architectures import llama, qwen3
from samebits.models.blocks import GatedMlp, Layer
from samebits.models.config import FULL, GELU, SLIDING, ModelConfig, layer_kinds, require_settings, usual_config
from samebits.models.parts import Parts
from samebits.ops.rows import gated_gelu


def read_config(config: Any) -> ModelConfig:
    require_settings(config, hidden_activation=GELU, hidden_act=None)
    return usual_config(
        config,
        layer_kinds(config, [FULL, SLIDING]),
        attention_scale=1 / sqrt(config.query_pre_attn_scalar),
        norm_offset=1.0,
        embedding_scale=sqrt(config.hidden_size),
    )


def gated_mlp(parts: Parts) -> GatedMlp:
    return replace(llama.gated_mlp(parts), activation=gated_gelu)


def layer(parts: Parts) -> Layer:
    return Layer(
        attention_norm=parts.norm("input_layernorm"),
        attention=qwen3.attention(parts.under("self_attn")),
        after_attention_norm=parts.norm("post_attention_layernorm"),
        mlp_norm=parts.norm("pre_feedforward_layernorm"),
        mlp=gated_mlp(parts.under("mlp")),
        after_mlp_norm=parts.norm("post_feedforward_layernorm"),
    )


GEMMA3 = Architecture("gemma3_text", "Gemma3ForCausalLM", read_config, layer)

# The checkpoints of 4B parameters and more hold a vision model too.
GEMMA3_WITH_VISION = replace(
    GEMMA3,
    model_type="gemma3",
    model_class="Gemma3ForConditionalGeneration",
    trunk=WITH_VISION,
    unused=("model.vision_tower", "model.multi_modal_projector"),
)
