"""Qwen3: Qwen2's settings, and a norm on each head of q and k."""

from dataclasses import replace

from samebits.models.architecture import Architecture
from samebits.models.architectures import llama, qwen2
from samebits.models.attention import Attention
from samebits.models.blocks import Layer, Mlp
from samebits.models.parts import Parts


def attention(parts: Parts) -> Attention:
    return replace(llama.attention(parts), q_norm=parts.norm("q_norm"), k_norm=parts.norm("k_norm"))


def layer(parts: Parts, mlp: Mlp | None = None) -> Layer:
    return llama.layer(parts, mlp, attention(parts.under("self_attn")))


QWEN3 = Architecture("qwen3", "Qwen3ForCausalLM", qwen2.read_config, layer)
