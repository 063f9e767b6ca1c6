"""Writes a state dict over a model's weights, at their addresses. It checks all of them before it writes any."""

from collections.abc import Mapping

import torch
from torch import Tensor

from samebits._errors import first_of
from samebits.models.adapters import is_adapter, plain_name
from samebits.models.stored import Held, pieces_of
from samebits.models.transformer import Transformer
from samebits.models.weights import quantized, require_plain_tensor, view_of
from samebits.ops.library import dtype_name
from samebits.ops.quantize import quantize_like
from samebits.ops.quantized_weight import QuantizedWeight

_OWNER, _HEAD = "the state dict", "lm_head.weight"
_SAMPLED_ROWS = 32


@torch.inference_mode()
def write_weights(
    model: Transformer, targets: Mapping[str, Held], state_dict: Mapping[str, Tensor], strict: bool
) -> None:
    architecture = model.architecture
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict needs to map names to tensors, got {type(state_dict).__name__}")
    plain = {architecture.own_name(plain_name(name)): tensor for name, tensor in state_dict.items()}
    if len(plain) < len(state_dict):
        raise ValueError(
            f"{_OWNER} holds several adapters: pass peft's get_peft_model_state_dict for one of them, and strict=False"
        )
    state = {
        name: require_plain_tensor(_OWNER, name, tensor.detach() if isinstance(tensor, Tensor) else tensor)
        for name, tensor in architecture.text_tensors(plain).items()
    }
    if _HEAD in state and _HEAD not in targets:
        _fold_tied_head(state, architecture.embedding)
    missing = targets.keys() - state.keys() if strict else set()
    for fault, names in (("holds the unknown tensor", state.keys() - targets.keys()), ("lacks", missing)):
        if fault != "lacks" and any(map(is_adapter, names)):
            raise ValueError(f"{_OWNER} holds the adapter {first_of(names)}, but this Decoder was made without it")
        if names:
            raise ValueError(
                f"{_OWNER} {fault} {first_of(names)}. Names are those of the bare model's state_dict(), such as "
                f"{architecture.embedding}"
            )

    held = {
        _storage(piece) for target in targets.values() for _, piece in pieces_of(target) if isinstance(piece, Tensor)
    }
    for name, tensor in state.items():
        target = targets[name]
        if tuple(tensor.shape) != tuple(target.shape):
            raise ValueError(f"{_OWNER}'s {name} needs shape {list(target.shape)}, got {list(tensor.shape)}")
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise ValueError(
                f"{_OWNER}'s {name} needs to be floating and not quantised, got {dtype_name(tensor.dtype)}"
            )
        for view, piece in pieces_of(target):
            if isinstance(piece, QuantizedWeight):
                _like(piece, name, view(tensor))  # a trial: keeping every result would take a second model's memory
        if _storage(tensor) in held and not (isinstance(target, Tensor) and view_of(tensor) == view_of(target)):
            state[name] = tensor.clone()  # or an earlier write could reach it

    for module, scale in model.config.adapter_scales:
        _require_unmerged(module, scale, targets, state)

    for name, tensor in state.items():
        for view, piece in pieces_of(targets[name]):
            if isinstance(piece, Tensor):
                piece.copy_(view(tensor))
            else:
                piece.copy_(_like(piece, name, view(tensor)))


def _require_unmerged(module: str, scale: float, targets: Mapping[str, Held], state: Mapping[str, Tensor]) -> None:
    """A state dict does not say that its adapter is merged, but its base weight has then moved by just that much."""
    names = [f"{module}.{part}weight" for part in ("", "lora_A.", "lora_B.")]
    if isinstance(old := targets[names[0]], Tensor) and all(name in state for name in names):
        new, down, up = (state[name].to(old.device) for name in names)
        new, old = new[:_SAMPLED_ROWS].to(old.dtype).float(), old[:_SAMPLED_ROWS]
        merged = (old + scale * up[:_SAMPLED_ROWS].float() @ down.float()).to(old.dtype)
        if (new - merged).norm() < (new - old).norm() / 2:
            raise ValueError(f"{_OWNER}'s {names[0]} has its adapter merged in, which would count twice: unmerge it")


def _fold_tied_head(state: dict[str, Tensor], embedding: str) -> None:
    head = state.pop(_HEAD)
    other = state.setdefault(embedding, head)
    if view_of(head) != view_of(other) and not torch.equal(head.to(other), other):
        raise ValueError(f"{_OWNER}'s {_HEAD} differs from its {embedding}, but this model ties them")


def _storage(tensor: Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _like(target: QuantizedWeight, name: str, tensor: Tensor) -> QuantizedWeight:
    return quantized(_OWNER, name, lambda: quantize_like(tensor.to(target.device, target.dtype), target))
