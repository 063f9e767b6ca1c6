"""The decoder's private ops. They have no wrapper, so their calls pass the outputs too."""

from collections.abc import Iterator

import torch
from torch import Tensor

from samebits import DeviceFacts
from samebits.check.inputs import Inputs
from samebits.check.spec import Arguments, Call, OpSpec

# A text that draws, one whose prompt ends here, a chunk with logits, a text at its limit, and padding.
_ENTRIES = [[2, -1, 0, -1], [1, 3, 0, -1], [0, 2, 6, 9], [3, -1, 0, -1], [-1, 0, 0, 0]]


def _texts(inputs: Inputs) -> Arguments:
    return {
        "texts": inputs.integers(0, 4, 4, 30, dtype=torch.int32),
        "lengths": inputs.ints([20, 9, 27, 9]),
        "limits": inputs.ints([30, 29, 30, 9]),
    }


def _planned(inputs: Inputs) -> Arguments:
    return _texts(inputs) | {"entries": inputs.ints([field for entry in _ENTRIES for field in entry]).view(5, 4)}


def _unwritten(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _call(name: str, arguments: Arguments) -> Call:
    return Call(name, arguments, across_sequences=tuple(arguments))


def _look_up(inputs: Inputs, _: DeviceFacts) -> Iterator[Call]:
    yield _call("five entries", {"drafts": _unwritten(5, 3)} | _planned(inputs))


def _pack(inputs: Inputs, _: DeviceFacts) -> Iterator[Call]:
    passes = (
        ("chains", 3, 0, 0),
        ("trees", 1, 1, 0),
        ("catching up", 0, 0, 1),
        ("a third draft", 2, 0, 1),
        ("self", 0, 0, 2),
    )
    for name, width, leaves, model in passes:
        arguments: Arguments = {
            "rows": _unwritten(4, 24),
            "draws": _unwritten(6, 13),
            "row_settings": _unwritten(13, 2),
        }
        arguments |= {"block_table": _unwritten(5, 8), "row_offsets": _unwritten(6), "logit_offsets": _unwritten(6)}
        arguments |= {"states": _unwritten(4, 0 if leaves else 5), "held": inputs.ints([2, 0, 24, 7])}
        tables = {"drafts": (5, width), "leaves": (5, leaves), "pages": (4, 8), "settings": (4, 2)}
        arguments |= {table: inputs.integers(0, 9, *shape, dtype=torch.int32) for table, shape in tables.items()}
        yield _call(
            f"{name}, with states",
            arguments | {"seq_lens": _unwritten(5), "page_size": 4, "model": model} | _planned(inputs),
        )


def _penalize(inputs: Inputs, _: DeviceFacts) -> Iterator[Call]:
    draws = inputs.ints([0, 0, 0, 2, 0, 1, 29, 20, 1, 0, 0, 0, 9000, 2, 7, 0, 0, 0]).view(6, 3)
    arguments = {"out": _unwritten(3, 9001, dtype=torch.float32), "logits": inputs.normal(3, 9001), "draws": draws}
    settings = {"penalties": inputs.fractions(3, 3) + 0.5, "prompt_lengths": inputs.ints([3, 18, 1])}
    yield _call("three places", arguments | settings | _texts(inputs))


def _accept(inputs: Inputs, _: DeviceFacts) -> Iterator[Call]:
    tokens, parents = [0, 1, 2, 0, 1, 1, 0, 0, 0, 0, 0], [-1, 0, 0, -1, 0, 1, 2, -1, 0, 1, -1]
    arguments = {"counts": _unwritten(2, 5), "moves": _unwritten(5, 5), "picks": inputs.ints([2, 5, 6] + [1] * 8)}
    arguments |= {"draws": inputs.ints([0] * 44 + tokens + parents).view(6, 11)} | _planned(inputs)
    yield _call("a leaf and a chain", arguments | {"logit_offsets": inputs.ints([0, 3, 7, 10, 11, 11])})


SPECS = [
    OpSpec(name, calls, library="_samebits_rounds")
    for name, calls in (("look_up", _look_up), ("pack", _pack), ("penalize", _penalize), ("accept", _accept))
]
