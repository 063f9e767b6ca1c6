"""One decode step as compiled torch, with cuBLAS and cuDNN, on the weights of a samebits model."""

from collections.abc import Callable

import torch
import torch._inductor.config
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from samebits.models.blocks import LayerCache, Projections
from samebits.models.transformer import Transformer


def _layer(
    update: Tensor, residual: Tensor, weights: list[Tensor], cache: list[Tensor], at: list[Tensor], eps: float
) -> tuple[Tensor, Tensor]:
    attention_norm, qkv, attention_out, mlp_norm, gate_up, down = weights
    (keys, values), (position, cos, sin) = cache, at
    batch, kv_heads, _, head_dim = keys.shape

    def project(x: Tensor, norm: Tensor, weight: Tensor) -> Tensor:
        return functional.linear(functional.rms_norm(x, norm.shape, norm, eps), weight)

    def turned(x: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

    residual = residual + update
    heads = project(residual, attention_norm, qkv).view(batch, -1, 1, head_dim)
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    keys[:, :, position], values[:, :, position] = turned(k), v
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        attended = functional.scaled_dot_product_attention(turned(q), keys, values, enable_gqa=True)
    residual = residual + functional.linear(attended.flatten(1), attention_out)
    gate, up = project(residual, mlp_norm, gate_up).chunk(2, -1)
    return functional.linear(functional.silu(gate) * up, down), residual


def _joined(parts: Projections) -> Tensor:
    return parts[0].weight if len(parts) == 1 else torch.cat([part.weight for part in parts])


def compiled_step(model: Transformer, tokens: Tensor, cache: list[LayerCache]) -> Callable[[], Tensor]:
    """A call that gives the logits of `tokens [batch]`, which are at the last position of a full cache."""
    eps, inv_freq = model.config.norm_eps, model.inv_freqs[0]
    torch._inductor.config.compile_threads = 1  # a pool of workers would still be busy while later cases are timed
    layer = torch.compile(_layer, fullgraph=True, dynamic=False)
    layers = [
        [
            w.attention_norm.weight,
            _joined(w.attention.qkv),
            w.attention.out.weight,
            w.mlp_norm.weight,
            _joined(w.mlp.gate_up),
            w.mlp.down.weight,
        ]
        for w in model.layers
    ]
    caches = [[side.clone() for side in pair] for pair in cache]
    position = torch.tensor([cache.shape[-2] - 1])
    at = [position, (position * inv_freq).cos(), (position * inv_freq).sin()]
    zeros = model.embedding.new_zeros(len(tokens), model.embedding.shape[1])

    def step() -> Tensor:
        update, residual = functional.embedding(tokens, model.embedding), zeros
        for layer_weights, layer_cache in zip(layers, caches, strict=True):
            update, residual = layer(update, residual, layer_weights, layer_cache, at, eps)
        hidden = functional.rms_norm(residual + update, update.shape[-1:], model.final_norm.weight, eps)
        return functional.linear(hidden, model.lm_head)

    return step
