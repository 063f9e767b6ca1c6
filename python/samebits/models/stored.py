"""How a model holds a state dict's tensors: as they are, joined, quantised, or cut into pieces."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from samebits.ops.quantized_weight import QuantizedWeight, split

Weight = Tensor | QuantizedWeight
View = Callable[[Tensor], Tensor]


class Pieces(NamedTuple):
    """A tensor that the kernels need in another arrangement. Between them, the views cover it."""

    shape: tuple[int, ...]
    pieces: tuple[tuple[View, Weight], ...]


Held = Weight | Pieces


def values_of(held: Held) -> Tensor:
    if not isinstance(held, Pieces):
        return held if isinstance(held, Tensor) else held.dequantize()
    values = [(view, values_of(piece)) for view, piece in held.pieces]
    whole = values[0][1].new_empty(held.shape)
    for view, piece in values:
        view(whole).copy_(piece)
    return whole


def _whole(tensor: Tensor) -> Tensor:
    return tensor


def pieces_of(held: Held) -> tuple[tuple[View, Weight], ...]:
    return held.pieces if isinstance(held, Pieces) else ((_whole, held),)


class Stored(NamedTuple):
    """Some of a state dict's tensors, one below another."""

    lengths: dict[str, int]
    value: Held

    def parts(self) -> dict[str, Held]:
        """Views, by name."""
        value, lengths = self.value, list(self.lengths.values())
        if len(lengths) == 1 or isinstance(value, Pieces):
            return dict.fromkeys(self.lengths, value)
        parts = value.split_with_sizes(lengths) if isinstance(value, Tensor) else split(value, lengths)
        return dict(zip(self.lengths, parts, strict=True))
