"""Puts a whole model on samebits' kernels, and takes it off again."""

import warnings
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from samebits.integrations.transformers._attention import NAME, register
from samebits.integrations.transformers._layers import Forward, is_harmless, replacement

_BEFORE = "_samebits_attention_before"


def _is_patched(module: nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), Forward)


def _attention_implementations(config: Any) -> dict[str, str]:
    """In the form that `set_attn_implementation` takes."""
    parts = {"": config} | {name: getattr(config, name) for name in config.sub_configs}
    return {name: part._attn_implementation for name, part in parts.items() if part is not None}


def _warn_of(left: dict[str, nn.Module]) -> None:
    by_class: dict[str, list[str]] = {}
    for name, module in left.items():
        by_class.setdefault(type(module).__name__, []).append(name)
    listed = ", ".join(
        f"{kind} ({names[0]}{f' and {len(names) - 1} more' if names[1:] else ''})" for kind, names in by_class.items()
    )
    warnings.warn(f"samebits left these modules as they are, so bits may depend on the batch: {listed}", stacklevel=3)


def patch(model: PreTrainedModel) -> list[str]:
    """Runs a model's attention, linears and RMS norms on samebits' kernels, in place, until `unpatch`.

    Modules and weights stay where they are, so hooks, `state_dict` and `to` work as before.

    Returns:
        The names of the modules left as they are that could make a row's bits depend on the batch, such as experts
        and layer norms. A warning sums them up.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"patch: model needs to be a transformers PreTrainedModel, got {type(model).__name__}")
    register()
    before = _attention_implementations(model.config)
    model.set_attn_implementation(NAME)
    if model.config._attn_implementation != NAME:
        model.set_attn_implementation(before)
        raise ValueError(f"patch: {type(model).__name__} computes attention itself, so samebits cannot serve it")
    vars(model).setdefault(_BEFORE, before)

    left = {}
    for name, module in model.named_modules():
        if forward := replacement(module):
            module.forward = forward
        elif not _is_patched(module) and not is_harmless(module):
            left[name] = module
    if left:
        _warn_of(left)
    return list(left)


def unpatch(model: PreTrainedModel) -> None:
    """Undoes `patch`. A model that is not patched stays as it is."""
    for module in model.modules():
        if _is_patched(module):
            del module.forward
    if before := vars(model).pop(_BEFORE, None):
        model.set_attn_implementation(before)
