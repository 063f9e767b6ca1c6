"""Reads a quantised checkpoint's files, with no model to load them into.

The tensors are mappings of the shards, each of which is let go once its tensors have been copied. A matrix goes to the
device as codes and scales, and is packed there.
"""

import copy
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samebits._errors import first_of
from samebits._extras import import_extra
from samebits.models.architecture import Architecture
from samebits.models.architectures import read_architecture
from samebits.models.checkpoint import further_layers, loading, require_end_tokens
from samebits.models.codes import UNUSED, Codes, Target, require_supported_quantization, take_codes
from samebits.models.folder import WEIGHTS_TEXTS, ModelName, require_one_model, safetensors_files
from samebits.models.weights import Unread
from samebits.ops.quantized_weight import QuantizedWeight

# How checkpoints' names differ from those of transformers' models.
_RENAMES = (
    (".block_sparse_moe.", ".mlp."), (".w1.", ".gate_proj."), (".w3.", ".up_proj."), (".w2.", ".down_proj."),
    ("language_model.model.", "model.language_model."), ("language_model.lm_head.", "lm_head."),
)  # fmt: skip
_OLD_TOWERS = ("vision_tower.", "multi_modal_projector.")
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def is_quantized(config: Any) -> bool:
    return _settings(config) is not None


def _settings(config: Any) -> Any:
    return getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )


def blank_model(name: ModelName, config: Any, revision: str | None) -> Any:
    """The model that the checkpoint stands for, with no weights."""
    try:
        require_supported_quantization(_settings(config))
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"the quantization_config of {name} is damaged: {error!r}") from error
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    read_architecture(config)
    with loading("weights", name, WEIGHTS_TEXTS, revision) as (transformers, source):
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                config, attn_implementation="eager", dtype=config.dtype or torch.bfloat16
            )
        if transformers.utils.cached_file(
            source, "generation_config.json", revision=revision, _raise_exceptions_for_missing_entries=False
        ):
            model.generation_config = transformers.GenerationConfig.from_pretrained(source, revision=revision)
        require_end_tokens(model)
    return model


@dataclass(frozen=True)
class _Stack:
    """Experts' matrices. Each expert's is one part, or gate and up apart."""

    name: str
    shape: tuple[int, ...]
    experts: Sequence[Sequence[Codes | Tensor]]

    @property
    def scheme(self) -> Hashable | None:
        schemes = {None if isinstance(part, Tensor) else part.scheme for parts in self.experts for part in parts}
        if len(schemes) > 1:
            raise ValueError(f"{self.name} is not supported: its matrices are not all quantised alike")
        return schemes.pop()

    def values(self) -> Tensor:
        parts = [part if isinstance(part, Tensor) else part.values() for parts in self.experts for part in parts]
        return torch.cat(parts).view(self.shape)

    def packed(self, outputs: slice) -> QuantizedWeight:
        def one(parts: Sequence[Any]) -> Any:
            return parts[0].packed(outputs) if len(parts) == 1 else parts[bool(outputs.start)].packed(slice(None))

        return QuantizedWeight.stack([one(parts) for parts in self.experts])


def _take(tensors: dict[str, Tensor], name: str, shape: tuple[int, ...], target: Target) -> Tensor | Codes:
    if len(shape) == 2 and (codes := take_codes(tensors, name, shape, target)):
        return codes[0]
    if name not in tensors:
        raise ValueError(f"lacks {name}")
    if (tensor := tensors.pop(name)).shape != shape:
        raise ValueError(f"has the wrong shape for {name}")
    if not tensor.is_floating_point() or tensor.element_size() < 2:
        raise ValueError(f"has no scales that samebits can read for {name}")
    return tensor


def _take_experts(
    tensors: dict[str, Tensor], name: str, shape: tuple[int, ...], is_woven: bool, target: Target
) -> Tensor | Unread:
    count, outputs, inputs = (shape[0], shape[2], shape[1]) if is_woven else shape
    module, _, own = name.rpartition(".")
    if (not is_woven or name not in tensors) and (codes := take_codes(tensors, name, (count, outputs, inputs), target)):
        return _Stack(name, shape, [[matrix] for matrix in codes])
    if name in tensors or is_woven:
        return _take(tensors, name, shape, target)
    each = outputs // len(_STACKS[own]), inputs
    parts = [
        [_take(tensors, f"{module}.{e}.{part}.weight", each, target) for part in _STACKS[own]] for e in range(count)
    ]
    return _Stack(name, shape, parts)


def _renamed(name: str, architecture: Architecture) -> str:
    for old, new in _RENAMES:
        name = name.replace(old, new)
    name = f"model.{name}" if name.startswith(_OLD_TOWERS) else name
    return architecture.own_name(name)


def read_state(name: ModelName, revision: str | None, model: Any, target: Target) -> dict[str, Tensor | Unread]:
    """In place of the state dict of `model`, which is the `blank_model`."""
    architecture, config = read_architecture(model.config)
    with loading("weights", name, WEIGHTS_TEXTS, revision) as (_, source):
        require_one_model(Path(source))
        tensors: dict[str, Tensor] = {}
        for file in safetensors_files(source, revision):
            shard = import_extra("safetensors.torch").load_file(file)
            tensors |= {_renamed(key, architecture): tensor for key, tensor in shard.items()}
    state: dict[str, Tensor | Unread] = {}
    blanks = architecture.text_tensors(model.state_dict(keep_vars=True))
    is_woven = config.routing is not None and config.routing.activation == "clamped"
    try:
        for key, blank in blanks.items():
            if blank is blanks[architecture.embedding] and key not in tensors and architecture.embedding in state:
                state[key] = state[architecture.embedding]
            elif blank.ndim == 3 and key.rpartition(".")[2] in _STACKS:
                state[key] = _take_experts(tensors, key, tuple(blank.shape), is_woven, target)
            else:
                state[key] = _take(tensors, key, tuple(blank.shape), target)
        ignored = _ignored(model)
        unknown = [
            key for key in tensors if architecture.is_used(key) and not key.endswith(UNUSED) and not ignored.search(key)
        ]
        if unknown:
            raise ValueError(f"holds the unknown tensor {first_of(unknown)}")
    except ValueError as error:
        raise ValueError(f"the checkpoint {name} {error}") from None
    return state


def _ignored(model: Any) -> re.Pattern[str]:
    """What transformers leaves out too, such as the layers that predict further tokens."""
    lists = (getattr(module, "_keys_to_ignore_on_load_unexpected", None) or () for module in model.modules())
    return re.compile(
        "|".join(
            [
                r"rotary_emb\.inv_freq",
                *map(re.escape, further_layers(model.config)),
                *(pattern for each in lists for pattern in each),
            ]
        )
    )
