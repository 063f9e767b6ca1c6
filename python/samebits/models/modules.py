"""The decoder reads a model's weights and runs none of its modules, so it refuses a module that was given new code."""

import importlib
import os
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from samebits._extras import import_extra
from samebits.models.config import ARCHITECTURES, ModelConfig

# Whose hooks and wrappers leave a module's meaning alone: they record outputs, ask for gradients, move tensors between
# devices, choose a precision, compile, or put it on our kernels.
_HARMLESS_CODE = (
    "transformers.utils.output_capturing",
    "transformers.modeling_utils",
    "accelerate.",
    "torch.amp.",
    "torch._dynamo.",
    "samebits.",
)


def bare_model(model: object) -> Any:
    """The transformers model itself. Of all wrappers, only `torch.compile`'s is known to leave its meaning alone."""
    model, kind = getattr(model, "_orig_mod", model), import_extra("transformers").PreTrainedModel
    if isinstance(model, kind):
        return model
    got = type(model).__name__
    if hasattr(model, "peft_config"):
        raise ValueError(
            f"peft's {got} is not supported, since the decoder would not run its adapters: pass the result of "
            "merge_and_unload(), or use samebits.integrations.transformers.patch for one that cannot be merged"
        )
    hint = ". For a name or a folder, use Decoder.from_pretrained" if isinstance(model, str | os.PathLike) else ""
    raise TypeError(f"hf_model needs to be a transformers PreTrainedModel, got {got}{hint}")


def require_plain_modules(model: Any, config: ModelConfig) -> None:
    """Quick enough for every call: it looks at no tensor."""
    for hook in (*torch_module._global_forward_pre_hooks.values(), *torch_module._global_forward_hooks.values()):
        if not _is_harmless(hook):
            raise ValueError("a global forward hook is not supported: the decoder would not run it")
    classes = _classes(model.config.model_type)
    # The modules copy these from the configuration, which is where the decoder reads them.
    numbers = {
        "variance_epsilon": config.norm_eps,
        "scaling": config.head_dim**-0.5,
        "attention_scaling": config.rotary.attention_factor,
    }
    for name, module in model.named_modules():
        shown = f"the module {name}" if name else "the model"
        if not all(map(_is_harmless, _added_code(module))):
            raise ValueError(
                f"{shown} has a forward hook or a replaced forward, which the decoder would not run: remove it first"
            )
        role = name.rpartition(".")[2]
        expected = classes.get("layer" if role.isdigit() else role.rpartition("_")[2])
        if expected and not any(type(module).forward is kind.forward for kind in expected):
            raise ValueError(
                f"{shown} is a {type(module).__module__}.{type(module).__name__}, which is not supported: the decoder "
                f"would run it as a {expected[0].__name__}. If it is an adapter, merge it first with merge_and_unload()"
            )
        for attribute, want in numbers.items():
            got = vars(module).get(attribute, want)
            if isinstance(got, int | float) and abs(got - want) > 1e-6 * want:
                raise ValueError(f"{name}.{attribute} is {got}, but the model's configuration gives {want}")


def require_configured_frequencies(model: Any, config: ModelConfig) -> None:
    got = model.model.rotary_emb.inv_freq
    if not got.is_meta:
        want = torch.tensor(config.rotary.inv_freq, dtype=torch.float32, device="cpu")
        # Casting a model to 16 bits rounds its frequencies.
        if got.shape != want.shape or not torch.allclose(got.cpu().float(), want, rtol=2**-7, atol=2**-24):
            raise ValueError("model.rotary_emb.inv_freq is not what the model's configuration gives")


@cache
def _classes(model_type: str) -> dict[str, tuple[type[nn.Module], ...]]:
    """By the last word of a module's name."""
    modeling = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    family = ARCHITECTURES[model_type].removesuffix("ForCausalLM")
    own = {
        "": "ForCausalLM",
        "model": "Model",
        "layer": "DecoderLayer",
        "attn": "Attention",
        "mlp": "MLP",
        "norm": "RMSNorm",
        "layernorm": "RMSNorm",
        "emb": "RotaryEmbedding",
    }
    return {
        **{word: (getattr(modeling, family + suffix),) for word, suffix in own.items()},
        "tokens": (nn.Embedding,),
        "proj": (nn.Linear,),
        "head": (nn.Linear,),
        "fn": (nn.SiLU, type(modeling.ACT2FN["silu"])),
    }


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
