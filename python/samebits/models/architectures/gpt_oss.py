"""gpt-oss: attention with sinks, and experts with biases and a clamped activation."""

from dataclasses import replace
from typing import Any

from samebits.models.architecture import Architecture
from samebits.models.architectures import llama
from samebits.models.blocks import Layer
from samebits.models.config import FULL, SLIDING, ModelConfig, Routing, layer_kinds, require_settings, usual_config
from samebits.models.mixture import Mixture
from samebits.models.parts import Parts


def read_config(config: Any) -> ModelConfig:
    require_settings(config)
    usual = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}  # which older versions of transformers always use
    alpha, limit = (getattr(config, name) if hasattr(type(config), name) else usual[name] for name in usual)
    routing = Routing(config.num_experts_per_tok, activation="clamped", alpha=alpha, limit=limit)
    return usual_config(config, layer_kinds(config, [FULL, SLIDING]), routing=routing)


def layer(parts: Parts) -> Layer:
    attention = replace(llama.attention(parts.under("self_attn")), sinks=parts.learned("self_attn.sinks"))
    return llama.layer(
        parts, Mixture(parts.router("mlp.router"), parts.experts("mlp.experts", is_woven=True)), attention
    )


GPT_OSS = Architecture("gpt_oss", "GptOssForCausalLM", read_config, layer)
