"""Puts a whole model on samebits' kernels, keeps it there as it changes, and takes it off again."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel

from samebits.integrations.transformers._attention import NAME, register
from samebits.integrations.transformers._blocks import on_blocks
from samebits.integrations.transformers._dropout import dropout_guard, require_no_dropout
from samebits.integrations.transformers._frequencies import has_image_positions
from samebits.integrations.transformers._generate import STEPS, has_stock_loop
from samebits.integrations.transformers._layers import WANTED, StandIn, is_harmless, replacement
from samebits.integrations.transformers._packing import MASK
from samebits.integrations.transformers._positions import position_arguments, with_positions
from samebits.integrations.transformers._servable import needs_trial, require_servable, require_trial

# What the patch keeps on modules, so that copies and pickles take it along.
_BEFORE = "_samebits_attention_before"
_HOOK = "_samebits_hook"
_SEEN = "_samebits_seen"  # whether the module's forward was ours when `patch` last saw it
_FREQUENCIES = "_samebits_frequencies"  # `None` unless the model runs on the blocks


def _is_patched(module: nn.Module) -> bool:
    return isinstance(module.__dict__.get("forward"), StandIn)


def _outermost(module: nn.Module) -> list[PreTrainedModel]:
    """The module itself, or the models inside a wrapper such as peft's."""
    if isinstance(module, PreTrainedModel):
        return [module]
    return list(dict.fromkeys(model for child in module.children() for model in _outermost(child)))


def _attention_implementations(config: Any) -> dict[str, str]:
    """In the form that `set_attn_implementation` takes."""
    parts = {"": config} | {name: getattr(config, name) for name in config.sub_configs}
    return {name: part._attn_implementation for name, part in parts.items() if part is not None}


@contextmanager
def _own_configs(model: nn.Module) -> Iterator[None]:
    """Copies the configurations, which name the attention and may serve other models too. An error puts them back."""
    held = [(vars(m), k, v) for m in model.modules() for k, v in vars(m).items() if isinstance(v, PreTrainedConfig)]
    copies: dict[int, Any] = {}
    try:
        for attributes, name, config in held:
            attributes[name] = copy.deepcopy(config, copies)
        yield
    except BaseException:
        for attributes, name, config in held:
            attributes[name] = config
        raise


def _warn_of(left: dict[str, nn.Module]) -> None:
    by_class: dict[str, list[str]] = {}
    for name, module in left.items():
        by_class.setdefault(type(module).__name__, []).append(name)
    listed = ", ".join(
        f"{kind} ({names[0]}{f' and {len(names) - 1} more' if names[1:] else ''})" for kind, names in by_class.items()
    )
    warnings.warn(f"samebits left these modules as they are, so bits may depend on the batch: {listed}", stacklevel=3)


def _has_changed(model: nn.Module) -> bool:
    """Whether a module has been added, its forward replaced or the rotary frequencies changed, since `patch`."""
    if torch.compiler.is_compiling():  # Dynamo sees a StandIn as a plain partial
        return not all(hasattr(module, _SEEN) for module in model.modules())
    stack: list[Any] = [model]  # this runs before every call, and `model.modules()` takes several times as long
    while stack:
        if (module := stack.pop()) is not None:
            if module.__dict__.get(_SEEN) != _is_patched(module):
                return True
            stack.extend(module._modules.values())
    return (frequencies := getattr(model, _FREQUENCIES)) is not None and not frequencies.follow()


@torch.compiler.disable(reason="the model has changed; patch it again")  # type: ignore[untyped-decorator]
def _patch_again(model: nn.Module) -> None:
    patch(model)


class _BeforeCall:
    """The hook on each transformers model within `root`. It is a class so that it can be copied and pickled."""

    def __init__(self, root: PreTrainedModel, names: tuple[str, ...] | None) -> None:
        self.root, self.names = root, names

    def __call__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if (attention := model.config._attn_implementation) != NAME:
            raise ValueError(
                f"this model's attention was set to {attention} after patch; unpatch it, or patch it again"
            )
        if _has_changed(self.root):
            _patch_again(self.root)
        require_no_dropout(model)
        if self.names is None:
            return args, kwargs
        frequencies = getattr(self.root, _FREQUENCIES)
        if frequencies is not None and frequencies.config.delta is not None:
            mask = (dict(zip(self.names, args, strict=False)) | kwargs).get("attention_mask")
            kwargs = kwargs | ({MASK: mask} if isinstance(mask, torch.Tensor) and mask.ndim == 2 else {})
        return with_positions(self.names, args, kwargs, frequencies is not None, frequencies and frequencies.limit)


def _remove_hook(model: nn.Module) -> None:
    if handle := vars(model).pop(_HOOK, None):
        handle.remove()


def _install_around(root: PreTrainedModel) -> None:
    """All that is not a module's forward: the hooks, and the steps of `generate`."""
    frequencies = getattr(root, _FREQUENCIES)
    has_plain_positions = frequencies is not None and not has_image_positions(frequencies.rotary)
    for model in root.modules():
        if isinstance(model, PreTrainedModel) and model.config._attn_implementation == NAME:
            # An outer model may work out positions of its own, for images say, and hand them to the one inside.
            is_innermost = not any(_outermost(child) for child in model.children())
            counts_tokens = is_innermost or (has_plain_positions and model is root.base_model)
            hook = _BeforeCall(root, position_arguments(model) if counts_tokens else None)
            _remove_hook(model)
            vars(model)[_HOOK] = model.register_forward_pre_hook(hook, with_kwargs=True)
            if isinstance(model, GenerationMixin) and has_stock_loop(model):
                vars(model).update({name: StandIn(step, model) for name, step in STEPS.items()})


def _left(model: nn.Module, forwards: dict[nn.Module, StandIn | None]) -> dict[str, nn.Module]:
    left: dict[str, Any] = {}
    for name, module in model.named_modules():
        keeps_its_attention = isinstance(module, PreTrainedModel) and module.config._attn_implementation != NAME
        if keeps_its_attention or not (forwards[module] or is_harmless(module)):
            left[name] = module
        if isinstance(module, GenerationMixin) and not has_stock_loop(module):
            left[f"{name}.generate".lstrip(".")] = module
    return left


def patch(model: nn.Module) -> list[str]:
    """Makes a prompt's logits and generated text independent of the batch, in place, until `unpatch`.

    Attention, linears and RMS norms run on samebits' kernels, with gradients. An architecture that `Decoder` runs gets
    its bits, in training too.

    Modules and weights stay where they are, so hooks,
    `state_dict` and `to` work as before, and a module that is added later is patched at the next call. If `patch`
    raises, it has changed nothing.

    Args:
        model: a transformers model, or a wrapper that holds one, such as peft's.

    Returns:
        The names of the modules left as they are that could make a row's bits depend on the batch, such as experts
        and layer norms. A warning sums them up.
    """
    register()
    if not (roots := _outermost(model) if isinstance(model, nn.Module) else []):
        raise TypeError(f"patch: model needs to be or hold a transformers PreTrainedModel, got {type(model).__name__}")
    require_servable(model)
    before = [_attention_implementations(root.config) for root in roots]
    with _own_configs(model):
        for root in roots:
            is_on_trial = _BEFORE not in vars(root) and needs_trial(root)
            root.set_attn_implementation(NAME)
            if root.config._attn_implementation != NAME:
                raise ValueError(f"patch: {type(root).__name__} computes attention itself, so samebits cannot serve it")
            if is_on_trial:
                require_trial(root)
        inside = {module for root in roots for module in root.modules()}
        forwards = {
            module: replacement(module) or (None if module in inside else dropout_guard(name, module))
            for name, module in model.named_modules()
        }
        blocks = [on_blocks(root) for root in roots]
        for root, found in zip(roots, blocks, strict=True):
            if not isinstance(found, str):
                forwards |= found.forwards
            elif getattr(root, _FREQUENCIES, None) is not None:
                warnings.warn(f"this patched model no longer has a Decoder's bits: {found}", stacklevel=2)
        if left := _left(model, forwards):
            _warn_of(left)  # which may be set to raise

    for module, forward in forwards.items():
        if forward:
            module.forward = forward
        elif _is_patched(module):
            del module.forward
        vars(module)[_SEEN] = _is_patched(module)
    for root, implementations, found in zip(roots, before, blocks, strict=True):
        vars(root)[_FREQUENCIES] = None if isinstance(found, str) else found.frequencies
        if not isinstance(found, str):
            vars(found.trunk).update(found.trunk_methods)
        vars(root).setdefault(_BEFORE, implementations)
        _install_around(root)
    return list(left)


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`. A model that is not patched stays as it is."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and _BEFORE in vars(module):
            with _own_configs(module):
                module.set_attn_implementation(vars(module).pop(_BEFORE))
        _remove_hook(module)
        for name, value in list(vars(module).items()):
            if isinstance(value, StandIn) or name in (_SEEN, _FREQUENCIES, WANTED):
                del vars(module)[name]


def root_on_blocks(model: nn.Module) -> PreTrainedModel | str:
    """The patched transformers model inside, or why it has no `Decoder`'s bits."""
    root = next((root for root in _outermost(model) if _BEFORE in vars(root)), None)
    if root is None:
        return "it is not patched"
    if getattr(root, _FREQUENCIES) is None and isinstance(reason := on_blocks(root), str):
        return reason
    return root
