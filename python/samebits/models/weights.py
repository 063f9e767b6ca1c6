"""Hands a state dict's tensors to an architecture: every one shared, or every one copied."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from samebits.models.blocks import Adapter, Learned, Norm, Projection, Projections, Unquantized
from samebits.models.config import ModelConfig
from samebits.models.delta import GatedNorm
from samebits.models.latent import Expansion, head_sides
from samebits.models.mixture import Experts, Outputs, Router, expert_outputs
from samebits.models.stored import Pieces, Stored, View, Weight
from samebits.ops.packing import TILE
from samebits.ops.quantize import quantize
from samebits.ops.quantized_weight import QuantizedWeight, WeightFormat, join


@runtime_checkable
class Unread(Protocol):
    """What a checkpoint has in place of one of the state dict's matrices, or of a stack of them."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def scheme(self) -> Hashable | None:
        """Equal for those that can be joined, and `None` for one that is not quantised."""

    def values(self) -> Tensor: ...

    def packed(self, outputs: slice) -> QuantizedWeight: ...


def require_plain_tensor(owner: str, name: str, tensor: object) -> Tensor:
    if tensor is not None and type(tensor) is not Tensor:
        raise ValueError(f"{owner}'s {name} is a {type(tensor).__name__}, which is not supported")
    if tensor is None or tensor.is_meta or not tensor.untyped_storage().nbytes():
        raise ValueError(f"{owner} has no tensor {name}; merge adapters and load offloaded weights first")
    return tensor


def quantized(owner: str, name: str, make: Callable[[], QuantizedWeight]) -> QuantizedWeight:
    try:
        return make()
    except ValueError as error:
        raise ValueError(f"{owner}'s {name} cannot be quantised ({error})") from error


def view_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _values(entry: Tensor | Unread) -> Tensor:
    return entry if isinstance(entry, Tensor) else entry.values()


@dataclass(frozen=True)
class TensorSource:
    """Hands out each tensor of a state dict once, and empties it, so that one which no block takes is noticed."""

    state: dict[str, Tensor | Unread]
    place: Callable[[Sequence[Tensor], torch.dtype], Tensor]
    dtype: torch.dtype
    joins: bool
    form: WeightFormat | None = None
    prefix: str = ""
    stored: list[Stored] = field(default_factory=list)
    config: ModelConfig | None = None
    wide: tuple[str, ...] = ()

    def under(self, module: str) -> "TensorSource":
        return replace(self, prefix=f"{self.prefix}{module}.")

    def has(self, module: str) -> bool:
        return any(name.startswith(f"{self.prefix}{module}.") for name in self.state)

    def take(self, *names: str) -> Tensor:
        """The named tensors, joined along their first dimension, and never quantised."""
        lengths = self._lengths(names)
        dtype = torch.float32 if next(iter(lengths)).endswith(self.wide) else self.dtype
        tensor = self.place([_values(self.state.pop(name)) for name in lengths], dtype)
        self.stored.append(Stored(lengths, tensor))
        return tensor

    def take_optional(self, *names: str) -> Tensor | None:
        return self.take(*names) if self.prefix + names[0] in self.state else None

    def learned(self, name: str) -> Learned:
        return Learned(self.take(name))

    def norm(self, module: str, eps: float | None = None) -> Norm:
        return Norm(self.take(f"{module}.weight"), eps)

    def bare_norm(self, module: str, like: Norm) -> Norm:
        return Norm(torch.ones_like(like.weight))

    def gated_norm(self, module: str) -> GatedNorm:
        return GatedNorm(self.take(f"{module}.weight"))

    def adapter(self, module: str) -> Adapter | None:
        if (scale := self._adapter_scales.get(self.prefix + module)) is None:
            return None
        names = (f"{module}.lora_A", f"{module}.lora_B")
        down, up = (Projection(self.take(f"{name}.weight"), self.take_optional(f"{name}.bias")) for name in names)
        return Adapter(down, up, scale)

    def projection(self, *modules: str) -> Projection:
        """With its bias if it has one, and quantised if the source is."""
        names = [f"{module}.weight" for module in modules]
        weight: Weight
        if self._scheme(names[0]) is None:
            weight = self.take(*names)
        else:
            lengths = self._lengths(names)
            parts = [self._packed(name, self.state.pop(name)) for name in lengths]
            weight = join(parts) if len(parts) > 1 else parts[0]
            self.stored.append(Stored(lengths, weight))
        bias = self.take_optional(*(f"{module}.bias" for module in modules))
        return Projection(weight, bias, adapter=self.adapter(modules[0]))

    def projections(self, *modules: str) -> Projections:
        """They are joined where that is possible."""
        kinds = {(self._scheme(f"{module}.weight"), f"{self.prefix}{module}.bias" in self.state) for module in modules}
        alike = len(kinds) == 1 and not any(self.prefix + module in self._adapter_scales for module in modules)
        # Each matrix is quantised alone, so that no block of scales spans two. Packed ones join only at a tile's edge.
        upper = self._lengths([f"{module}.weight" for module in modules[:-1]])
        fit = kinds.pop()[0] is None or all(length % TILE == 0 for length in upper.values())
        return (self.projection(*modules),) if self.joins and alike and fit else tuple(map(self.projection, modules))

    def unquantized(self, module: str) -> Unquantized:
        weight, bias = self.take(f"{module}.weight"), self.take_optional(f"{module}.bias")
        return Unquantized(weight, bias, adapter=self.adapter(module))

    def expansion(self, module: str) -> Expansion:
        assert self.config is not None
        if self.prefix + module in self._adapter_scales:
            raise ValueError(f"an adapter on {self.prefix}{module} is not supported, since that is absorbed: merge it")
        return Expansion(*self._plain_pieces(f"{module}.weight", head_sides(self.config)))

    def router(self, module: str, choice_bias: str | None = None) -> Router:
        weight, bias = self.take(f"{module}.weight"), self.take_optional(f"{module}.bias")
        return Router(weight, bias, choice_bias=None if choice_bias is None else self.take(f"{module}.{choice_bias}"))

    def experts(self, module: str, is_woven: bool = False) -> Experts:
        gate_up, down = f"{module}.gate_up_proj", f"{module}.down_proj"
        *halves, whole = expert_outputs(self._entry(gate_up).shape[1] // 2, is_woven)
        matrices: Sequence[Weight]
        if (is_plain := self._scheme(gate_up) is None) != (self._scheme(down) is None):
            raise ValueError(f"{self.prefix}{module} is not supported: only some of its matrices are quantised")
        if not is_plain:
            matrices = *self._packed_pieces(gate_up, halves), *self._packed_pieces(down, [whole])
        elif is_woven:
            matrices = *self._plain_pieces(gate_up, halves), *self._plain_pieces(down, [whole])
        else:
            matrices = *self.take(gate_up).chunk(2, 1), self.take(down)
        biases = (*self._plain_pieces(f"{gate_up}_bias", halves), self.take(f"{down}_bias")) if is_woven else ()
        return Experts(matrices[0], matrices[1], matrices[2], biases)

    def discard_if_tied(self, name: str, to: str) -> bool:
        one, other = self.state.get(name), self.state.get(to)
        tied = isinstance(one, Tensor) and isinstance(other, Tensor) and view_of(one) == view_of(other)
        if tied:
            del self.state[name]
        return tied

    def require_all_used(self) -> None:
        if self.state:
            raise ValueError(f"the model's tensor {min(self.state)} is not supported")

    @property
    def _adapter_scales(self) -> dict[str, float]:
        return {} if self.config is None else dict(self.config.adapter_scales)

    def _entry(self, name: str) -> Tensor | Unread:
        entry = self.state.get(self.prefix + name)
        if not isinstance(entry, Tensor) and isinstance(entry, Unread):
            return entry
        return require_plain_tensor("the model", self.prefix + name, entry)

    def _lengths(self, names: Sequence[str]) -> dict[str, int]:
        return {self.prefix + name: self._entry(name).shape[0] for name in names}

    def _scheme(self, name: str) -> Hashable | None:
        entry = self._entry(name)
        return self.form if isinstance(entry, Tensor) or entry.scheme is None else entry.scheme

    def _packed(self, name: str, entry: Tensor | Unread, outputs: Outputs | None = None) -> QuantizedWeight:
        if not isinstance(entry, Tensor) and entry.scheme is not None:
            return entry.packed(slice(None) if outputs is None else outputs.rows)
        assert self.form is not None
        values = self.place([_values(entry) if outputs is None else outputs(_values(entry))], self.dtype)
        return quantized("the model", name, partial(quantize, values, self.form))

    def _packed_pieces(self, name: str, views: Sequence[Outputs]) -> list[QuantizedWeight]:
        pieces = [self._packed(self.prefix + name, self._entry(name), view) for view in views]
        self._keep(name, views, pieces)
        return pieces

    def _plain_pieces(self, name: str, views: Sequence[View]) -> list[Tensor]:
        values = _values(self._entry(name))
        pieces = [self.place([view(values)], self.dtype) for view in views]
        self._keep(name, views, pieces)
        return pieces

    def _keep(self, name: str, views: Sequence[View], pieces: Sequence[Weight]) -> None:
        shape = tuple(self.state.pop(self.prefix + name).shape)
        self.stored.append(
            Stored({self.prefix + name: shape[0]}, Pieces(shape, tuple(zip(views, pieces, strict=True))))
        )


def _emptied(state: dict[str, Tensor] | dict[str, Tensor | Unread]) -> dict[str, Tensor | Unread]:
    """So that the caller's reference keeps no tensor alive."""
    moved: Mapping[str, Tensor | Unread] = state.copy()
    state.clear()
    return dict(moved)


def copying(
    state: dict[str, Tensor] | dict[str, Tensor | Unread], device: torch.device, dtype: torch.dtype,
    form: WeightFormat | None,
) -> TensorSource:  # fmt: skip
    """With a `form`, the layers' matrices are quantised one by one as they reach the device."""

    def joined(parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        # Copied straight into place: parts made and freed on the device would leave holes in its allocator.
        sizes = [len(part) for part in parts]
        whole = torch.empty((sum(sizes), *parts[0].shape[1:]), device=device, dtype=dtype)
        for target, part in zip(whole.split(sizes), parts, strict=True):
            target.copy_(part)
        return whole

    return TensorSource(_emptied(state), joined, dtype, joins=True, form=form)


def sharing(state: dict[str, Tensor], dtype: torch.dtype, mirrors: list[tuple[Tensor, Tensor]]) -> TensorSource:
    """A weight that the kernels need in another layout or dtype gets a mirror.

    The caller refreshes each `(mirror, weight)` of `mirrors`.
    """

    def shared(parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        [weight] = parts
        if weight.is_contiguous() and weight.dtype == dtype:
            return weight
        mirrors.append((weight.to(dtype).contiguous(), weight))
        return mirrors[-1][0]

    return TensorSource(_emptied(state), shared, dtype, joins=False)
