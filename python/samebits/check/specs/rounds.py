"""The decoder's private ops. They have no wrapper, so their calls pass the outputs too."""

from collections.abc import Iterator

import torch
from torch import Tensor

from samebits import DeviceFacts
from samebits.check.inputs import Inputs
from samebits.check.spec import Arguments, Call, OpSpec


def _texts(inputs: Inputs) -> Arguments:
    return {
        "texts": inputs.integers(0, 4, 4, 30, dtype=torch.int32),
        "lengths": inputs.ints([20, 1, 28, 9]),
        "limits": inputs.ints([30, 9, 30, 0]),
    }


def _unwritten(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _look_up(inputs: Inputs, _: DeviceFacts) -> Iterator[Call]:
    yield Call("four texts", {"drafts": _unwritten(4, 3)} | _texts(inputs))


def _pack(inputs: Inputs, _: DeviceFacts) -> Iterator[Call]:
    arguments = {"rows": _unwritten(4, 17), "row_seeds": _unwritten(17, dtype=torch.int64)}
    arguments |= {"row_offsets": _unwritten(5), "seq_lens": _unwritten(4)} | _texts(inputs)
    arguments |= {"drafts": inputs.integers(-1, 4, 4, 3, dtype=torch.int32), "seeds": inputs.integers(0, 99, 4)}
    yield Call("four texts", arguments, across_sequences=tuple(arguments))


def _accept(inputs: Inputs, _: DeviceFacts) -> Iterator[Call]:
    lists = {"tokens": [1] * 9, "picks": [1] * 8 + [2], "row_offsets": [0, 4, 7, 9, 9]}
    arguments = {"counts": _unwritten(4), "is_end": inputs.ints(range(4)) == 2} | _texts(inputs)
    arguments |= {name: inputs.ints(values) for name, values in lists.items()}
    yield Call("four texts", arguments, across_sequences=tuple(lists))


SPECS = [
    OpSpec(name, calls, library="_samebits_rounds")
    for name, calls in (("look_up", _look_up), ("pack", _pack), ("accept", _accept))
]
