"""Decodes one DeepSeek-V3 attention layer from transformers through `mla_attention`, and compares the outputs.

The layer expands its latent into a key and a value for every head. Both expansions are linear, so they can be absorbed:
the key's into the query, and the value's into the result. Attention then reads the 576-column latent alone.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention, DeepseekV3RotaryEmbedding

import samebits


class AbsorbedAttention:
    def __init__(self, layer: Any, rotary: Any, batch: int, capacity: int) -> None:
        self.layer, self.rotary, config = layer, rotary, layer.config
        expansion = layer.kv_b_proj.weight.unflatten(0, (config.num_attention_heads, -1))
        self.key_up, self.value_up = expansion.split([config.qk_nope_head_dim, config.v_head_dim], 1)
        self.cache = expansion.new_empty(batch, capacity, config.kv_lora_rank + config.qk_rope_head_dim)

    def __call__(self, hidden: Tensor, positions: Tensor) -> Tensor:
        """`hidden` is `[B, n, hidden size]`, and `positions [B]` counts the tokens before it."""
        layer, config = self.layer, self.layer.config

        def rotate(x: Tensor) -> Tensor:
            factor = self.rotary.attention_scaling
            return samebits.rope(
                x, positions, self.rotary.inv_freq, interleaved=config.rope_interleave, attention_factor=factor
            )

        content, key_rotary = layer.kv_a_proj_with_mqa(hidden).split(config.kv_lora_rank, -1)
        samebits.mla_write(self.cache, layer.kv_a_layernorm(content), rotate(key_rotary[:, None])[:, 0], positions)

        heads = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(hidden))).unflatten(
            -1, (config.num_attention_heads, -1)
        )
        plain, query_rotary = heads.transpose(1, 2).split([config.qk_nope_head_dim, config.qk_rope_head_dim], -1)
        q = torch.cat([plain @ self.key_up, rotate(query_rotary)], -1)
        latent = samebits.mla_attention(q, self.cache, positions, scale=layer.scaling, lens_include_rows=False)
        out: Tensor = layer.o_proj((latent @ self.value_up.mT).transpose(1, 2).flatten(2))
        return out


@torch.no_grad()
def relative_error(dtype: torch.dtype, batch: int = 2, prompt: int = 70, steps: int = 10) -> float:
    """A prompt in one call and then single steps, against the layer's own float32 pass over the whole text."""
    config = DeepseekV3Config(hidden_size=256, num_attention_heads=8, num_key_value_heads=8, q_lora_rank=96)
    config._attn_implementation = "eager"
    layer, rotary = DeepseekV3Attention(config, layer_idx=0), DeepseekV3RotaryEmbedding(config)
    layer.q_b_proj.weight *= 6  # so that attention is far from a plain mean
    length = prompt + steps
    hidden = torch.randn(batch, length, config.hidden_size)
    mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
    want = layer(hidden, rotary(hidden, torch.arange(length)[None]), mask)[0]

    absorbed = AbsorbedAttention(layer.to(dtype), rotary, batch, length)
    spans = [(0, prompt), *((position, position + 1) for position in range(prompt, length))]
    got = torch.cat([absorbed(hidden[:, a:b].to(dtype), torch.full((batch,), a)) for a, b in spans], 1)
    return float((got - want).norm() / want.norm())


if __name__ == "__main__":
    with torch.device("cuda" if torch.cuda.is_available() and samebits.built_architectures() else "cpu"):
        for dtype in (torch.float32, torch.bfloat16):
            print(f"{dtype}: relative error {relative_error(dtype):.1e}")
