"""One call of an op, with its axes labelled so that a clause can rearrange it without knowing the op."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

BATCH, ROWS, HEADS, SLOTS = "b", "r", "h", "s"
"""An axis's label; any other axis has `-`. HEADS is any axis that may be sharded. SLOTS is a cache's last but one."""

Tensors = Mapping[str, Tensor]
Results = tuple[Tensor, ...]
Kernel = Callable[..., Results]
"""Takes a case's tensors by name, and the options that a clause adds: `block_table`, `workspace` and so on."""


class Setting(NamedTuple):
    """One way in which an op that has a planner can run a call."""

    workspace_bytes: int
    options: Mapping[str, Any]


@dataclass(frozen=True)
class Case:
    """The whole call is the standard: every rearranged call must give its bits.

    A case that has a cache also has `positions [B, n]`, each row's place in its sequence.
    """

    kernel: Kernel
    tensors: Tensors
    axes: Mapping[str, str]
    result_axes: Sequence[str]
    written: Sequence[str] = ("out",)
    settings: Callable[[Tensors], Sequence[Setting]] = field(default=lambda _: ())
    lacks: frozenset[str] = frozenset()
    """What the kernel does not offer, of `pages`, `padding`, `alignment` and `isa`."""
    torch_kernel: Kernel | None = None
    torch_lacks: frozenset[str] = frozenset()

    @classmethod
    def of(
        cls, kernel: Kernel, result_axes: Sequence[str], tensors: Mapping[str, tuple[str, Tensor]], **fields: Any
    ) -> "Case":
        """From each tensor's `(labels, values)`."""
        values = {name: tensor for name, (_, tensor) in tensors.items()}
        return cls(kernel, values, {name: labels for name, (labels, _) in tensors.items()}, result_axes, **fields)

    def for_torch(self) -> "Case | None":
        """The same call to torch's own op, if it has one. torch chooses its instruction set once, as it starts."""
        if self.torch_kernel is None:
            return None
        return replace(self, kernel=self.torch_kernel, settings=lambda _: (), lacks=self.torch_lacks | {"isa"})

    @property
    def device(self) -> torch.device:
        return next(iter(self.tensors.values())).device

    def size(self, axis: str) -> int:
        """0 if the case has no such axis. Heads are counted in the tensor that has the fewest."""
        sizes = [self.tensors[name].shape[labels.index(axis)] for name, labels in self.axes.items() if axis in labels]
        return min(sizes, default=0)

    def run(self, **options: Any) -> Results:
        fresh = {name: tensor.clone() if name in self.written else tensor for name, tensor in self.tensors.items()}
        return self.kernel(**fresh, **options)

    @cached_property
    def results(self) -> Results:
        return self.run()

    @cached_property
    def alone(self) -> "Case":
        """The first sequence by itself, for which kernels choose other schedules than for a batch."""
        return self.part(BATCH, range(1))

    def changed(self, change: Callable[[Tensor, str], Tensor]) -> "Case":
        """With `change(tensor, labels)` in place of each tensor."""
        return replace(self, tensors={name: change(tensor, self.axes[name]) for name, tensor in self.tensors.items()})

    def part(self, axis: str, entries: Sequence[int]) -> "Case":
        """The call on just these entries of an axis, in tensors of its own."""
        return self.changed(lambda tensor, labels: _take(tensor, labels, axis, entries, self.size(axis)))

    def part_of(self, results: Results, axis: str, entries: Sequence[int]) -> Results:
        pairs = zip(results, self.result_axes, strict=False)  # torch's op may give only the first
        return tuple(_take(result, labels, axis, entries, self.size(axis)) for result, labels in pairs)


def _take(tensor: Tensor, labels: str, axis: str, entries: Sequence[int], size: int) -> Tensor:
    """An entry may stand for several of this tensor's, as a KV head does for its group of query heads."""
    if axis not in labels:
        return tensor
    dim = labels.index(axis)
    group = tensor.shape[dim] // size
    index = [entry * group + member for entry in entries for member in range(group)]
    return tensor.index_select(dim, torch.tensor(index, device=tensor.device))
