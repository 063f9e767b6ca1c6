"""An architecture's `Parts`, from a model's own modules.

Each is looked up at every call, since peft may wrap a module later, and FSDP swaps parameters.
"""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from samebits.integrations.transformers._layers import StandIn, is_foreign
from samebits.models.config import ModelConfig
from samebits.models.latent import HeadSide, head_sides
from samebits.ops.experts import Routes
from samebits.ops.gradients.roundings import rounded
from samebits.ops.library import autocast

Forwards = dict[nn.Module, StandIn]
_WRAPPED = ("_checkpoint_wrapped_module", "_orig_mod", "_fsdp_wrapped_module")


def unwrapped(module: Any) -> Any:
    """Looks through torch's wrappers for checkpointing, compiling and FSDP, which only call the module."""
    return next((unwrapped(module._modules[name]) for name in _WRAPPED if name in module._modules), module)


def module_at(module: nn.Module, path: str) -> Any:
    for name in filter(None, path.split(".")):
        module = unwrapped(getattr(module, name))
    return module


def require(holds: bool, module: nn.Module) -> None:
    if not holds:
        raise ValueError(f"a {type(module).__name__} is not as transformers makes it")


def is_stock(module: nn.Module) -> bool:
    return type(module).forward.__module__.startswith("transformers.models.") and not is_foreign(module)


def stock(module: nn.Module) -> Any:
    require(is_stock(module := unwrapped(module)), module)
    return module


@dataclass
class Child:
    """A norm, a projection or a tensor."""

    parent: nn.Module
    name: str
    takes_heads_first: bool = False

    @property
    def module(self) -> Any:
        return getattr(self.parent, self.name)

    @property
    def tensor(self) -> Tensor:
        return rounded(autocast(self.module))

    def __call__(self, x: Tensor, *_: object) -> Any:
        module = self.module
        return module(x.transpose(1, 2)).transpose(1, 2) if self.takes_heads_first else module(x)

    def routes(self, x: Tensor, *_: object) -> tuple[Tensor, Routes]:
        logits, weights, ids = self.module(x)
        return logits, Routes(ids, weights)


class _GatedNorm(Child):
    def __call__(self, x: Tensor, *others: Any) -> Any:
        return self.module(x.flatten(0, -2), others[0].flatten(0, -2)).view(x.shape)


class _Experts(Child):
    def __call__(self, x: Tensor, *others: Any) -> Any:
        return self.module(x, *others[0])


@dataclass
class _Expansion:
    child: Child
    sides: list[HeadSide]

    @property
    def keys(self) -> Tensor:
        return self.sides[0](autocast(self.child.module.weight)).contiguous()

    @property
    def values(self) -> Tensor:
        return self.sides[1](autocast(self.child.module.weight))


@dataclass
class Children:
    module: nn.Module
    config: ModelConfig
    taken: set[nn.Module] = field(default_factory=set)

    def under(self, module: str) -> "Children":
        return Children(module_at(self.module, module), self.config, self.taken)

    def has(self, module: str) -> bool:
        path, _, name = module.rpartition(".")
        return getattr(module_at(self.module, path), name, None) is not None

    def learned(self, name: str) -> Any:
        path, _, name = name.rpartition(".")
        return Child(module_at(self.module, path), name)

    def projection(self, module: str, *_: object) -> Any:
        self.taken.add((child := self.learned(module)).module)
        return child

    unquantized = router = bare_norm = projection

    def projections(self, *modules: str) -> tuple[Any, ...]:
        return tuple(map(self.projection, modules))

    def norm(self, module: str, eps: float | None = None) -> Any:
        child = self.projection(module)
        child.takes_heads_first = type(child.parent).__name__ == "Gemma3Attention"  # as a hook on it expects
        return child

    def gated_norm(self, module: str) -> Any:
        return _GatedNorm(**vars(self.projection(module)))

    def experts(self, module: str, is_woven: bool = False) -> Any:
        return _Experts(**vars(self.projection(module)))

    def expansion(self, module: str) -> Any:
        own = (child := self.projection(module)).module
        require(type(own) is nn.Linear and not is_foreign(own), own)
        return _Expansion(child, head_sides(self.config))
