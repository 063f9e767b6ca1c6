"""Phi-3, Phi-3.5 and Phi-4: Mistral's layers, whose matrices are stored joined. Part of a head may not be rotated."""

from typing import Any

from samebits.models.architecture import Architecture
from samebits.models.attention import Attention
from samebits.models.blocks import GatedMlp, Layer
from samebits.models.config import ModelConfig, one_kind_of_layer, require_settings, usual_config
from samebits.models.parts import Parts


def read_config(config: Any) -> ModelConfig:
    require_settings(config, partial_rotary_factor=None)
    return usual_config(config, one_kind_of_layer(config))


def layer(parts: Parts) -> Layer:
    attention, mlp = parts.under("self_attn"), parts.under("mlp")
    return Layer(
        attention_norm=parts.norm("input_layernorm"),
        attention=Attention(attention.projections("qkv_proj"), attention.projection("o_proj")),
        mlp_norm=parts.norm("post_attention_layernorm"),
        mlp=GatedMlp(mlp.projections("gate_up_proj"), mlp.projection("down_proj")),
    )


PHI3 = Architecture("phi3", "Phi3ForCausalLM", read_config, layer, own_code="modeling_phi3.Phi3ForCausalLM")
