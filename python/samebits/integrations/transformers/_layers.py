"""Forward functions to put in place of a module's own, and which modules they fit."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samebits import reference
from samebits.integrations._layout import dense_rows
from samebits.integrations.transformers._positions import fixed_rope_length, is_rotary, rotary
from samebits.models.adapters import active_adapters, is_lora
from samebits.ops.gradients.roundings import add_scaled
from samebits.ops.library import autocast
from samebits.ops.linear import linear
from samebits.ops.rows import rmsnorm
from samebits.ops.sampling import linear_log_probs

WANTED = "_samebits_wanted"
"""On a head, the ids and the temperature of the log-probabilities that it is to give in place of logits."""
_ACTIVATIONS = (nn.GELU, nn.Hardswish, nn.LeakyReLU, nn.Mish, nn.ReLU, nn.ReLU6, nn.Sigmoid, nn.SiLU, nn.Tanh)


class StandIn(partial[Any]):
    """A function bound to its module, in place of a method. The type marks it as ours, in a copy of the model too."""


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def is_foreign(module: nn.Module) -> bool:
    """Whether another library has wrapped the module's forward."""
    return "forward" in vars(module) and not isinstance(vars(module)["forward"], StandIn)


def _linear(module: nn.Linear, input: Tensor) -> Tensor:
    if (wanted := getattr(module, WANTED, None)) is not None:
        ids, temperature = wanted
        return linear_log_probs(
            input[:, :-1], module.weight, ids.to(input.device), module.bias, temperature=temperature
        )
    bias = None if module.bias is None else autocast(module.bias)
    return linear(dense_rows(autocast(input)), autocast(module.weight), bias)


def _adapter_linear(module: nn.Linear, input: Tensor) -> Tensor:
    """peft keeps adapters in float32, for the optimizer's sake. They run in the dtype of the rows."""
    x = dense_rows(autocast(input))
    return linear(x, module.weight.to(x.dtype), None if module.bias is None else module.bias.to(x.dtype))


def _lora(module: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The steps of the blocks' `Adapter`."""
    names = active_adapters(module)
    if args or kwargs or not names:
        return type(module).forward(module, x, *args, **kwargs)
    result = module.base_layer(x)
    for name in names:
        update = module.lora_B[name](module.lora_A[name](module.lora_dropout[name](x).to(result.dtype)))
        result = add_scaled(result, update, module.scaling[name])
    return result


def _rounded_rmsnorm(module: Any, eps: float, weight_offset: float, x: Tensor) -> Tensor:
    x = autocast(x)
    return rmsnorm(dense_rows(x), module.weight.to(x.dtype), eps, weight_offset=weight_offset)


def _rmsnorm(module: Any, eps: float, weight_offset: float, x: Tensor) -> Tensor:
    weight = getattr(module, "weight", None)
    weight = x.new_ones(x.shape[-1]) if weight is None else weight
    # Some models keep their norms in float32, beside 16-bit activations.
    dtype = torch.promote_types(x.dtype, weight.dtype)
    return rmsnorm(dense_rows(x).to(dtype), weight.to(dtype), eps, weight_offset=weight_offset).to(x.dtype)


def _activation(module: nn.Module, x: Tensor) -> Tensor:
    """On the CPU, torch computes the end of a tensor with other code than the rest, so each row goes alone."""
    own: Callable[[nn.Module, Tensor], Tensor] = type(module).forward
    if not x.is_cpu or x.ndim < 2 or x.numel() == 0 or torch.compiler.is_compiling():
        return own(module, x)
    return torch.stack([own(module, row) for row in x.contiguous().flatten(0, -2)]).view(x.shape)


def _weight_offset(module: nn.Module, width: int, eps: float) -> float | None:
    """The offset with which `rmsnorm` is this module, if any. Each model has a norm class of its own, so we try it."""
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(shape, generator=generator, device="cpu") for shape in ((2, 3, width), (width,)))
    x[0] *= eps**0.5  # where it matters how eps comes in
    twin = copy.copy(module)
    if getattr(module, "weight", None) is None:
        weight.fill_(1)
    else:
        twin._parameters = module._parameters | {"weight": nn.Parameter(weight, requires_grad=False)}
    try:
        got = type(twin).forward(twin, x)
        for offset in (0.0, 1.0):
            if torch.allclose(got, reference.rmsnorm(x, weight, eps, weight_offset=offset), rtol=1e-4, atol=1e-5):
                return offset
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError):  # it takes other arguments or shapes
        pass
    return None


def _norm_forward(module: nn.Module) -> StandIn | None:
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    shape = shapes.pop("weight", (16,))  # a norm without a weight takes any width
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    takes_one_tensor = type(module).forward.__code__.co_argcount == 2
    if shapes or len(shape) != 1 or next(module.buffers(), None) is not None or eps is None or not takes_one_tensor:
        return None
    offset = _weight_offset(module, shape[0], eps)
    return None if offset is None else StandIn(_rmsnorm, module, eps, offset)


def _is_whole_in_a_call(module: nn.Module, parameter: Tensor) -> bool:
    """Not so a quantised parameter, or one that tensor parallelism has sharded. FSDP gathers its own."""
    is_gathered = type(parameter).__name__ == "DTensor" and getattr(module, "_is_fsdp_managed_module", False)
    return is_gathered or type(parameter) in (nn.Parameter, Tensor)


def replacement(module: nn.Module) -> StandIn | None:
    """A forward with this module's meaning whose bits depend on a row alone, if we have one."""
    kind = type(module)
    own = list(module.parameters(recurse=False))
    if is_foreign(module) or not all(_is_whole_in_a_call(module, parameter) for parameter in own):
        return None
    if isinstance(module, nn.Linear):
        return StandIn(_linear, module) if kind.forward is nn.Linear.forward else None
    if is_rotary(module):
        return None if own else StandIn(rotary, module, fixed_rope_length(module))
    if not own and (kind in _ACTIVATIONS or kind.__module__ == "transformers.activations"):
        return StandIn(_activation, module)
    return _norm_forward(module) if "Norm" in kind.__name__ else None


def rounding_forwards(module: Any) -> dict[nn.Module, StandIn]:
    """For a norm or a LoRA layer, forwards that round its weights as a `Decoder` does."""
    if is_lora(module) and not is_foreign(module):
        parts = [
            part for adapters in (module.lora_A, module.lora_B) for part in adapters.children() if replacement(part)
        ]
        return {module: StandIn(_lora, module)} | {part: StandIn(_adapter_linear, part) for part in parts}
    plain = replacement(module) if "Norm" in type(module).__name__ and hasattr(module, "weight") else None
    return {module: StandIn(_rounded_rmsnorm, *plain.args)} if plain else {}


def is_harmless(module: nn.Module) -> bool:
    """Whether a module's own code, its children apart, is known to treat each row alone."""
    if isinstance(module, nn.Embedding | nn.Dropout | nn.Identity | nn.ModuleList | nn.ModuleDict):
        return True
    if isinstance(module, nn.ParameterDict | nn.ParameterList):
        return len(module) == 0
    if type(module).__name__ == "Func" and type(module).__module__.startswith("kernels."):
        return True  # the kernels package's wrapper of the function that applies rope
    if is_rotary(module):
        return fixed_rope_length(module) is None
    has_children = next(module.children(), None) is not None
    return has_children and all(name == "sinks" for name, _ in module.named_parameters(recurse=False))
