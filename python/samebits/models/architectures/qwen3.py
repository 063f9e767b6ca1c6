"""Qwen3: Qwen2's settings, and a norm on each head of q and k."""

from dataclasses import replace

from samebits.models.architecture import Architecture
from samebits.models.architectures import llama, qwen2
from samebits.models.blocks import Layer
from samebits.models.weights import TensorSource


def layer(tensors: TensorSource) -> Layer:
    plain = llama.layer(tensors)
    q_norm, k_norm = tensors.take("self_attn.q_norm.weight"), tensors.take("self_attn.k_norm.weight")
    return replace(plain, attention=replace(plain.attention, q_norm=q_norm, k_norm=k_norm))


QWEN3 = Architecture("qwen3", "Qwen3ForCausalLM", qwen2.read_config, layer)
