"""Runs an architecture of `samebits.models` on its blocks, so that a patched model has a `Decoder`'s bits.

The blocks get the model's own modules as their parts, and the layers keep their wiring. So hooks, adapters, gradient
checkpointing and FSDP see the calls that they would see without the patch. A forward makes no block itself, since
torch 2.11 could not compile its call.
"""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from samebits.integrations.transformers import _gemma4
from samebits.integrations.transformers._frequencies import Frequencies
from samebits.integrations.transformers._layers import StandIn, replacement, rounding_forwards
from samebits.integrations.transformers._mixers import mixer_forwards
from samebits.integrations.transformers._mlps import mlp_forwards
from samebits.integrations.transformers._parts import (
    Child,
    Children,
    Forwards,
    is_stock,
    module_at,
    require,
    stock,
    unwrapped,
)
from samebits.models.architecture import Architecture
from samebits.models.architectures import ARCHITECTURES
from samebits.models.architectures.gemma4 import Gemma4Layer, own_inputs
from samebits.models.config import rounded_to
from samebits.ops.gradients.roundings import rounded, stored
from samebits.ops.library import autocast
from samebits.ops.rows import embed


def _layer(module: nn.Module, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, rounded(autocast(hidden_states)), *args, **kwargs)


def _mlp_norm(norm: StandIn, residual: Tensor) -> Any:
    """The layer goes on to add to this tensor, so that is where its rounding has to be pinned."""
    return norm(residual.copy_(stored(residual)) if torch.compiler.is_compiling() else residual)


def _scaled_embedding(module: nn.Embedding, scales: dict[torch.dtype, float], input_ids: Tensor) -> Tensor:
    """The rows are rounded before they are scaled, which torch.compile would skip if it saw the product."""
    rows = autocast(nn.Embedding.forward(module, input_ids))
    each = torch.arange(input_ids.numel(), device=rows.device).view(input_ids.shape)
    return embed(rows.reshape(-1, rows.shape[-1]), each, scale=scales[rows.dtype])


def _embedding_forwards(module: nn.Module, scale: float) -> Forwards:
    if scale == 1 or not is_stock(module := unwrapped(module)):
        return {}
    scales = {dtype: rounded_to(dtype, scale) for dtype in (torch.float16, torch.bfloat16, torch.float32)}
    return {module: StandIn(_scaled_embedding, module, scales)}


def _layer_forwards(layer: nn.Module, architecture: Architecture, frequencies: Frequencies, number: int) -> Forwards:
    config = frequencies.config
    blocks = architecture.layer(parts := Children(layer, config))
    forwards = mixer_forwards(blocks.attention, frequencies, number, parts.taken)
    forwards |= mlp_forwards(blocks.mlp, config, parts.taken)
    if isinstance(blocks, Gemma4Layer):
        return forwards | _gemma4.layer_forwards(layer, blocks, config)
    for norm, forward in rounding_forwards(unwrapped(cast(Child, blocks.mlp_norm).module)).items():
        forwards[norm] = StandIn(_mlp_norm, forward)
    return forwards | {layer: StandIn(_layer, layer)}


class OnBlocks(NamedTuple):
    forwards: Forwards
    frequencies: Frequencies
    trunk: nn.Module
    trunk_methods: dict[str, StandIn]


def on_blocks(root: PreTrainedModel) -> OnBlocks | str:
    """Or why not. A `Decoder` would refuse such a model too, so there are no bits of its to match."""
    architecture = next((each for each in ARCHITECTURES if each.model_type == root.config.model_type), None)
    if architecture is None:
        return f"the architecture {root.config.model_type} is not supported"
    methods = {}
    try:
        config = architecture.read_config(text_config := root.config.get_text_config())
        trunk: Any = module_at(unwrapped(root.base_model), architecture.trunk.partition(".")[2])
        frequencies = Frequencies(rotary := stock(trunk.rotary_emb), config)
        require(frequencies.follow(), rotary)
        require(len(trunk.layers) == len(config.windows), trunk.layers)
        forwards = _embedding_forwards(trunk.embed_tokens, config.embedding_scale)
        for number, layer in enumerate(trunk.layers):
            forwards |= _layer_forwards(stock(layer), architecture, frequencies, number)
        if architecture.layer_inputs is own_inputs:
            if (block := own_inputs(Children(trunk, config))) is not None:
                scale = text_config.hidden_size_per_layer_input**0.5
                forwards |= _embedding_forwards(trunk.embed_tokens_per_layer, scale)
            methods = _gemma4.trunk_methods(trunk, block, config)
    except (AttributeError, ValueError) as error:
        return str(error)
    head = root.get_output_embeddings()
    for module in (*trunk.modules(), *(() if head is None else head.modules())):
        if module not in forwards:
            forwards |= rounding_forwards(module)
    if config.logit_cap is not None and head is not None and (plain := forwards.get(head) or replacement(head)):
        forwards[head] = StandIn(_gemma4.head_before_cap, plain)
    return OnBlocks(forwards, frequencies, trunk, methods)
