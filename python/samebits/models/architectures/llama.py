"""Llama 2 and 3, and the many models that use their class, such as SmolLM2."""

from typing import Any

from samebits.models.architecture import Architecture
from samebits.models.attention import Attention
from samebits.models.blocks import GatedMlp, Layer, Mixer, Mlp
from samebits.models.config import FULL, ModelConfig, layer_kinds, require_settings, usual_config
from samebits.models.parts import Parts


def read_config(config: Any) -> ModelConfig:
    require_settings(config, sliding_window=())
    return usual_config(config, layer_kinds(config, [FULL]))


def gated_mlp(parts: Parts) -> GatedMlp:
    return GatedMlp(parts.projections("gate_proj", "up_proj"), parts.projection("down_proj"))


def attention(parts: Parts) -> Attention:
    return Attention(parts.projections("q_proj", "k_proj", "v_proj"), parts.projection("o_proj"))


def layer(parts: Parts, mlp: Mlp | None = None, mixer: Mixer | None = None) -> Layer:
    return Layer(
        attention_norm=parts.norm("input_layernorm"),
        attention=mixer or attention(parts.under("self_attn")),
        mlp_norm=parts.norm("post_attention_layernorm"),
        mlp=mlp or gated_mlp(parts.under("mlp")),
    )


LLAMA = Architecture("llama", "LlamaForCausalLM", read_config, layer)
