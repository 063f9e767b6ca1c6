"""Forward functions to put in place of a module's own, and which modules they fit."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samebits import reference
from samebits.integrations._layout import dense_rows
from samebits.ops.linear import linear
from samebits.ops.rows import rmsnorm

_ACTIVATIONS = (nn.GELU, nn.Hardswish, nn.LeakyReLU, nn.Mish, nn.ReLU, nn.ReLU6, nn.Sigmoid, nn.SiLU, nn.Tanh)


class Forward(partial[Tensor]):
    """A function bound to its module. The type marks it as ours, in a copy of the model too."""


def _linear(module: nn.Linear, x: Tensor) -> Tensor:
    return linear(dense_rows(x), module.weight, module.bias)


def _rmsnorm(module: Any, eps: float, weight_offset: float, x: Tensor) -> Tensor:
    # Some models keep their norms in float32, beside 16-bit activations.
    dtype = torch.promote_types(x.dtype, module.weight.dtype)
    return rmsnorm(dense_rows(x).to(dtype), module.weight.to(dtype), eps, weight_offset=weight_offset).to(x.dtype)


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
    twin._parameters = {"weight": nn.Parameter(weight, requires_grad=False)}
    try:
        got = twin.forward(x)
        for offset in (0.0, 1.0):
            if torch.allclose(got, reference.rmsnorm(x, weight, eps, weight_offset=offset), rtol=1e-4, atol=1e-5):
                return offset
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError):  # it takes other arguments or shapes
        pass
    return None


def _norm_forward(module: nn.Module) -> Forward | None:
    parameters = dict(module.named_parameters())
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    takes_one_tensor = type(module).forward.__code__.co_argcount == 2
    if list(parameters) != ["weight"] or parameters["weight"].ndim != 1 or eps is None or not takes_one_tensor:
        return None
    offset = _weight_offset(module, len(parameters["weight"]), eps)
    return None if offset is None else Forward(_rmsnorm, module, eps, offset)


def replacement(module: nn.Module) -> Forward | None:
    """A forward with this module's meaning whose bits depend on a row alone, if we have one."""
    kind = type(module)
    own = list(module.parameters(recurse=False))
    if "forward" in vars(module) or any(type(parameter) is not nn.Parameter for parameter in own):
        return None  # wrapped by another library, quantised or sharded
    if isinstance(module, nn.Linear):
        return Forward(_linear, module) if kind.forward is nn.Linear.forward else None
    if not own and (kind in _ACTIVATIONS or kind.__module__ == "transformers.activations"):
        return Forward(_activation, module)
    return _norm_forward(module) if "Norm" in kind.__name__ else None


def is_harmless(module: nn.Module) -> bool:
    """Whether a module's own code, its children apart, is known to treat each row alone."""
    if isinstance(module, nn.Embedding | nn.Dropout | nn.Identity | nn.ModuleList | nn.ModuleDict):
        return True
    if type(module).__name__.endswith("RotaryEmbedding"):
        # These two choose their frequencies by the call's last position. A model may have a type per kind of layer.
        rope_types = str(getattr(module, "rope_type", ""))
        return "dynamic" not in rope_types and "longrope" not in rope_types
    has_children = next(module.children(), None) is not None
    return has_children and all(name == "sinks" for name, _ in module.named_parameters(recurse=False))
