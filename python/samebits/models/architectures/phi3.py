"""Phi-3, Phi-3.5 and Phi-4: Mistral's layers, whose matrices are stored joined. Part of a head may not be rotated."""

from typing import Any

from samebits.models.architecture import Architecture
from samebits.models.blocks import Attention, GatedMlp, Layer
from samebits.models.config import ModelConfig, one_kind_of_layer, require_settings, usual_config
from samebits.models.weights import TensorSource


def read_config(config: Any) -> ModelConfig:
    require_settings(config, partial_rotary_factor=None)
    return usual_config(config, one_kind_of_layer(config))


def layer(tensors: TensorSource) -> Layer:
    attention, mlp = tensors.under("self_attn"), tensors.under("mlp")
    return Layer(
        attention_norm=tensors.take("input_layernorm.weight"),
        attention=Attention(attention.projections("qkv_proj"), attention.projection("o_proj")),
        mlp_norm=tensors.take("post_attention_layernorm.weight"),
        mlp=GatedMlp(mlp.projections("gate_up_proj"), mlp.projection("down_proj")),
    )


PHI3 = Architecture("phi3", "Phi3ForCausalLM", read_config, layer, own_code="modeling_phi3.Phi3ForCausalLM")
