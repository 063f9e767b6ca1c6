"""The decoder reads a model's weights and runs none of its modules, so it refuses a module that was given new code."""

import copy
import os
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from samebits._extras import import_extra
from samebits.models.adapters import is_lora
from samebits.models.architecture import Architecture
from samebits.models.config import ModelConfig

# Whose hooks and wrappers leave a module's meaning alone: they record outputs, ask for gradients, move tensors between
# devices, choose a precision, compile, put it on our kernels, or add a keyword for a fused loss.
_HARMLESS_CODE = (
    "transformers.utils.output_capturing",
    "transformers.modeling_utils",
    "accelerate.",
    "torch.amp.",
    "torch._dynamo.",
    "samebits.",
    "trl.trainer.utils",
)
# How the names end of the numbers that modules copy from the configuration, which is where the decoder reads them.
_NUMBERS = ("eps", "epsilon", "scaling", "scale")


def bare_model(model: Any) -> Any:
    """The transformers model itself. Of all wrappers, only `torch.compile`'s and LoRA's leave its meaning alone."""
    model, kind = getattr(model, "_orig_mod", model), import_extra("transformers").PreTrainedModel
    if isinstance(model, kind):
        return model
    got = type(model).__name__
    if hasattr(model, "peft_config"):
        if {config.peft_type for config in model.peft_config.values()} == {"LORA"}:
            return bare_model(model.base_model.model if hasattr(model, "get_base_model") else model.model)
        raise ValueError(
            f"peft's {got} is not supported with other adapters than LoRA: pass the result of "
            "merge_and_unload(), or use samebits.integrations.transformers.patch for one that cannot be merged"
        )
    hint = ". For a name or a folder, use Decoder.from_pretrained" if isinstance(model, str | os.PathLike) else ""
    raise TypeError(f"hf_model needs to be a transformers PreTrainedModel, got {got}{hint}")


class Expected(NamedTuple):
    """A module as transformers makes it."""

    classes: tuple[type[nn.Module], ...]
    numbers: dict[str, float]


def expected_modules(architecture: Architecture, config: Any) -> dict[str, Expected]:
    """By name, from a model with no weights that is built from the same configuration."""
    config = copy.deepcopy(config)
    config._attn_implementation = "eager"
    with torch.device("meta"):
        blank = getattr(import_extra("transformers"), architecture.model_class)(config)
    silus = (nn.SiLU, type(import_extra("transformers.activations").ACT2FN["silu"]))
    return {
        name: Expected(
            silus if isinstance(module, silus) else (type(module),),
            {key: value for key, value in vars(module).items() if key.endswith(_NUMBERS) and isinstance(value, float)},
        )
        for name, module in blank.named_modules()
    }


def require_plain_modules(model: Any, architecture: Architecture, expected: Mapping[str, Expected]) -> None:
    """Quick enough for every call: it looks at no tensor."""
    for hook in (*torch_module._global_forward_pre_hooks.values(), *torch_module._global_forward_hooks.values()):
        if not _is_harmless(hook):
            raise ValueError("a global forward hook is not supported: the decoder would not run it")
    for name, module in model.named_modules():
        if not architecture.is_used(name):
            continue
        shown = f"the module {name}" if name else "the model"
        if not all(map(_is_harmless, _added_code(module))):
            raise ValueError(
                f"{shown} has a forward hook or a replaced forward, which the decoder would not run: remove it first"
            )
        classes, numbers = expected.get(name, Expected((), {}))
        if classes and not is_lora(module) and not any(type(module).forward is kind.forward for kind in classes):
            raise ValueError(
                f"{shown} is a {type(module).__module__}.{type(module).__name__}, which is not supported: the decoder "
                f"would run it as a {classes[0].__name__}. If it is an adapter other than plain LoRA on a linear "
                "layer, merge it first with merge_and_unload()"
            )
        for attribute, want in numbers.items():
            got = vars(module).get(attribute, want)
            if isinstance(got, int | float) and abs(got - want) > 1e-6 * want:
                raise ValueError(f"{name}.{attribute} is {got}, but the model's configuration gives {want}")


def frequency_buffers(rotary: nn.Module) -> dict[str, Tensor]:
    """The frequencies that a rotary module would use for a short text, by name."""
    # longrope writes its other frequencies over those in use whenever a text is long.
    original = getattr(rotary, "rope_type", None) == "longrope"
    buffers = rotary.named_buffers(remove_duplicate=False)
    return {name: got for name, got in buffers if name.endswith("inv_freq") and ("original" in name) == original}


def changed_frequencies(rotary: nn.Module, config: ModelConfig) -> str | None:
    """The name of a buffer that does not hold what the configuration gives."""
    wanted = [torch.tensor(each.inv_freq, dtype=torch.float32, device="cpu") for each in set(config.rotaries)]
    for name, got in frequency_buffers(rotary).items():
        # Casting a model to 16 bits rounds its frequencies.
        if not got.is_meta and not any(
            got.shape == want.shape and torch.allclose(got.cpu().float(), want, rtol=2**-7, atol=2**-24)
            for want in wanted
        ):
            return name
    return None


def require_configured_frequencies(model: Any, architecture: Architecture, config: ModelConfig) -> None:
    if name := changed_frequencies(model.get_submodule(architecture.rotary), config):
        raise ValueError(f"{architecture.rotary}.{name} is not what the model's configuration gives")


def _added_code(module: nn.Module) -> Iterator[object]:
    """Its hooks, and each wrapper between its `forward` and its class's."""
    yield from module._forward_pre_hooks.values()
    yield from module._forward_hooks.values()
    forward = vars(module).get("forward")
    while forward is not None and getattr(forward, "__func__", None) is not type(module).forward:
        if forward is type(module).forward:
            return
        yield forward
        forward = getattr(forward, "__wrapped__", None)


def _is_harmless(code: Any) -> bool:
    while isinstance(code, partial):
        code = code.func
    # Not a function's __module__, which a wrapper takes from what it wraps.
    home = getattr(code, "__globals__", {}).get("__name__", type(code).__module__)
    return bool(home.startswith(_HARMLESS_CODE))
