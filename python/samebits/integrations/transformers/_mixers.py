"""Forwards for the modules that let a token see earlier ones, on transformers' caches."""

from typing import Any, cast

import torch
import transformers
from packaging.version import Version
from torch import Tensor, nn

from samebits.integrations._layout import dense_rows
from samebits.integrations.transformers._attention import attention_forward, latent_attention_forward
from samebits.integrations.transformers._frequencies import Frequencies
from samebits.integrations.transformers._layers import StandIn, has_hooks, is_foreign, is_harmless
from samebits.integrations.transformers._packing import BOUNDS, MASK
from samebits.integrations.transformers._parts import Child, Forwards, require, stock
from samebits.models.attention import Attention
from samebits.models.blocks import Mixer
from samebits.models.config import ModelConfig
from samebits.models.delta import DeltaRule, gated_norm, sizes_of, split_heads
from samebits.models.latent import LatentAttention, joined, stored_rank
from samebits.ops.gradients import delta
from samebits.ops.rows import gated_sigmoid


def _dropout(module: Any) -> Any:
    return module.attention_dropout if module.training else 0.0


def _attention(
    module: Any, block: Attention, frequencies: Frequencies, number: int, hidden_states: Tensor,
    position_embeddings: Any = None, attention_mask: Any = None, cache: Any = None, **options: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    config, cache, shared = (
        frequencies.config,
        options.pop("past_key_values", cache),
        options.pop("shared_kv_states", {}),
    )
    heads = block.heads(hidden_states, config, number, "fixed", None)
    turned = frequencies.turned(
        block.normalized(heads, config), options.get("position_ids"), position_embeddings, module, number
    )
    if heads.v is None:
        k, v = (each.to(hidden_states.device) for each in shared[module.layer_type])
    else:
        k, v = turned[1].transpose(1, 2), heads.v.transpose(1, 2)
        if cache is not None:
            cached = cache.update(k, v, module.layer_idx)
            k, v = (k, v) if BOUNDS in options else cached
        if getattr(module, "store_full_length_kv", False):
            shared[module.layer_type] = k, v
    options["sliding_window"] = config.windows[number]
    attended, _ = attention_forward(
        module, turned[0].transpose(1, 2), k, v, attention_mask, _dropout(module), module.scaling,
        s_aux=None if block.sinks is None else block.sinks.tensor, **options,
    )  # fmt: skip
    attended = attended if heads.gate is None else gated_sigmoid(heads.gate, attended)
    return block.out(attended.flatten(2), "fixed", None), None


def _latent_attention(
    module: Any, block: LatentAttention, frequencies: Frequencies, number: int, hidden_states: Tensor,
    position_embeddings: Any = None, attention_mask: Any = None, cache: Any = None, **options: Any,
) -> Any:  # fmt: skip
    """The cache's keys are the latents with their rotary columns, and its values a column that nothing reads."""
    config, cache = frequencies.config, options.pop("past_key_values", cache)
    if has_hooks(module.kv_b_proj):  # which the absorbed form never calls
        return type(module).forward(module, hidden_states, position_embeddings, attention_mask, cache, **options)
    q, k, *turning = block.heads(hidden_states, config, "fixed", None)
    q_rotary, k_rotary = frequencies.turned(turning, options.get("position_ids"), position_embeddings, module, number)
    keys = joined(k, k_rotary, config).transpose(1, 2)
    if cache is not None:
        cached, _ = cache.update(keys, keys[..., :1], module.layer_idx)
        keys = keys if BOUNDS in options else cached
    attended = latent_attention_forward(
        module, joined(q, q_rotary, config), keys, stored_rank(config), attention_mask, _dropout(module), options
    )
    return block.out(block.expanded(attended, config), "fixed", None), None


def _delta_rule(
    module: Any, block: DeltaRule, config: ModelConfig, hidden_states: Tensor, cache: Any = None,
    attention_mask: Tensor | None = None, **options: Any,
) -> Tensor:  # fmt: skip
    (batch, rows, _), sizes, cache = hidden_states.shape, sizes_of(config), options.get("cache_params", cache)
    mixed, gate, beta, g = block.projected(hidden_states, config, "fixed", None)
    offsets, before, kept, learned = options.get(BOUNDS), None, 0, (block.a_log.tensor, block.dt_bias.tensor)
    if offsets is not None:
        cache = None
        mixed, beta, g = (each.flatten(0, 1)[None] for each in (mixed, beta, g))
    elif (mask := options.get(MASK, attention_mask)) is not None:  # zeros before a text leave its state at zero
        mixed = mixed.where(mask[:, -rows:, None].to(mixed.device, torch.bool), 0)
    if cache is not None:
        own = cache.layers[module.layer_idx]
        if own.has_previous_state[0]:
            before = own.recurrent_states[0].mT.clone()
        else:
            before = mixed.new_zeros((batch, sizes.value_heads, sizes.value_dim, sizes.key_dim), dtype=torch.float32)
        # Assisted generation asks for the state after each of the last tokens, so that it can go back.
        kept = min(getattr(own, "recurrent_states_to_keep", 0), rows - 1) if own.record_past else 0
        mixed = dense_rows(cache.update_conv_state(mixed.mT, module.layer_idx, conv_kernel_size=sizes.taps).mT)
    mixed = delta.causal_conv(mixed, block.taps.tensor[:, 0], offsets)[:, -g.shape[1] :]
    q, k, v = split_heads(mixed, config)

    results, states = [], []
    for part in zip(
        *(each.split([v.shape[2] - kept, *[1] * kept], 2) for each in (q, k, v, g.mT, beta.mT)), strict=True
    ):
        result, before = delta.gated_delta(part[0], part[1], part[2], part[3], part[4], *learned, before, offsets)
        results.append(result.transpose(1, 2))
        states.append(before.mT if cache is not None else before)
    if cache is not None:
        cache.update_recurrent_state(states if kept else states[0], module.layer_idx)
    attended = torch.cat(results, 1).view(batch, rows, sizes.value_heads, -1)
    return block.out(block.norm(attended, gate.view(attended.shape), config).flatten(2), "fixed", None)


def _gated_norm(module: Any, config: ModelConfig, hidden_states: Tensor, gate: Tensor) -> Tensor:
    return gated_norm(hidden_states, gate, module.weight.to(hidden_states.dtype), config)


def _unused(module: nn.Module, x: Tensor) -> Any:
    """Marks a module of which the model uses only the weight."""
    return type(module).forward(module, x)


def mixer_forwards(block: Mixer, frequencies: Frequencies, number: int, taken: set[nn.Module]) -> Forwards:
    module, forwards = stock(cast(Child, block.out).parent), Forwards()
    if isinstance(block, DeltaRule):
        if Version(transformers.__version__).release < (5, 17):  # whose caches hold states in another way
            raise ValueError("its gated delta layers need transformers 5.17 or later")
        norm, conv = stock(cast(Child, block.norm).module), cast(Child, block.taps).parent
        require(type(conv) is nn.Conv1d and conv.bias is None and not is_foreign(conv), conv)
        forwards[module] = StandIn(_delta_rule, module, block, frequencies.config)
        forwards[norm] = StandIn(_gated_norm, norm, frequencies.config)
        forwards[conv] = StandIn(_unused, conv)
    else:
        forward = _attention if isinstance(block, Attention) else _latent_attention
        forwards[module] = StandIn(forward, module, block, frequencies, number)
    require(all(each in taken or each in forwards or is_harmless(each) for each in module.children()), module)
    return forwards
