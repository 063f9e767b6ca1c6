"""From logits to tokens: select, sample, log_probs and top_tokens."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import samebits
from samebits import DeviceFacts
from samebits.check.case import Case, Results
from samebits.check.inputs import Inputs
from samebits.check.shared import wrapper_kernel
from samebits.check.spec import MOST_ROWS, NOT_FINITE, Arguments, Call, Limit, OpSpec, Size


def _logits(inputs: Inputs) -> Tensor:
    return inputs.normal(*((3, 100, 128_256) if inputs.on_gpu else (3, 10, 9000)), std=2)


def _logits_of_calls(inputs: Inputs) -> Iterator[tuple[str, Tensor, bool]]:
    """A name, the logits, and whether they are wild. On Hopper, the widest takes a thread block cluster."""
    for rows, width, wild in ((4, 1027, False), (4, 9003, False), (23, 2101, False), (23, 2101, True)):
        yield f"{rows} x {width}", inputs.wild(rows, width) if wild else inputs.normal(rows, width, std=2), wild


def _select_cases(inputs: Inputs) -> Iterator[Case]:
    def ours(logits: Tensor) -> Results:
        pick = samebits.select(logits)
        return pick.max, pick.first, pick.second, pick.last, pick.nan

    def theirs(logits: Tensor) -> Results:
        return tuple(logits.max(-1))

    yield Case.of(ours, ["br"] * 5, {"logits": ("br-", _logits(inputs))}, torch_kernel=theirs)


def _select_example(inputs: Inputs, size: Size) -> Arguments:
    return {"logits": inputs.normal(size.batch, size.rows, 100)}


def _select_in_full(inputs: Inputs) -> Iterator[Arguments]:
    dtypes = (torch.float32, torch.float32, torch.int32, torch.int32, torch.bool)
    yield {"logits": inputs.normal(2, 9), "out": samebits.RowPick(*(inputs.blank(2, dtype=each) for each in dtypes))}


def _select_calls(inputs: Inputs, _: DeviceFacts) -> Iterator[Call]:
    return (Call(name, {"logits": logits}, wild=wild) for name, logits, wild in _logits_of_calls(inputs))


def _select_limits(inputs: Inputs) -> Iterator[Limit]:
    yield Limit("logits' width", 1 << 30, {"logits": inputs.blank(0, (1 << 30) + 1)})


def _sample_cases(inputs: Inputs) -> Iterator[Case]:
    def ours(logits: Tensor, seeds: Tensor, positions: Tensor) -> Results:
        return (
            samebits.sample(logits, seeds, positions),
            samebits.sample(logits, seeds, positions, temperature=0.8, top_p=0.9),
            samebits.sample(logits, seeds, positions, top_k=50, min_p=0.01),
        )

    logits = _logits(inputs)
    batch, rows, _ = logits.shape
    tensors = {
        "logits": ("br-", logits),
        "seeds": ("br", inputs.integers(0, 1 << 31, batch, rows) << 30),
        "positions": ("br", inputs.positions(batch, rows, 8192)),
    }
    yield Case.of(ours, ["br"] * 3, tensors)


def _noise(inputs: Inputs, *rows: int) -> Arguments:
    return {"seeds": inputs.integers(0, 1 << 31, *rows) << 30, "positions": inputs.integers(0, 999, *rows)}


def _sample_example(inputs: Inputs, size: Size) -> Arguments:
    options = {"temperature": inputs.fractions(size.batch, size.rows), "top_k": 40, "top_p": 0.9}
    return _select_example(inputs, size) | _noise(inputs, size.batch, size.rows) | options


def _sample_in_full(inputs: Inputs) -> Iterator[Arguments]:
    options = {name: inputs.fractions(2) / 2 + 0.25 for name in ("temperature", "top_p", "min_p")}
    options |= {"top_k": inputs.ints([0, 3]), "token_ids": inputs.ints(range(9))}
    yield {"logits": inputs.normal(2, 9), "out": inputs.ints([7, 7])} | _noise(inputs, 2) | options


def _sample_calls(inputs: Inputs, _: DeviceFacts) -> Iterator[Call]:
    for name, logits, wild in _logits_of_calls(inputs):
        rows, width = logits.shape
        common = {"logits": logits} | _noise(inputs, rows)
        if wild:
            arguments = common | {"temperature": 99.0, "token_ids": inputs.integers(0, 9999, width)}
            yield Call(name, arguments, across_sequences=("token_ids",), wild=True)
        elif rows == 4:
            options = {"temperature": inputs.fractions(4) + 0.5, "top_p": inputs.fractions(4) / 2 + 0.1}
            options["top_k"] = inputs.ints([40, 5, 0, 900])
            if width < 2000:
                options["token_ids"] = inputs.block_table(4, width)
            yield Call(f"{name}, options for each row", common | options)
        else:
            combined = {"temperature": 1.7, "top_k": 900, "top_p": 0.8, "min_p": 0.02}
            filters: list[Arguments] = [{}, {"top_k": 300}, {"top_p": 0.4}, combined]
            yield from (Call(", ".join([name, *each]), common | each) for each in filters)


def _sample_limits(inputs: Inputs) -> Iterator[Limit]:
    yield Limit("logits' width", 1 << 23, {"logits": inputs.blank(0, (1 << 23) + 1)} | _noise(inputs, 0))
    many = {"logits": inputs.repeated(MOST_ROWS + 1, 8), "out": inputs.ints([0])}
    yield Limit("logits' row count", MOST_ROWS, many | _noise(inputs, 1))


def _log_probs_cases(inputs: Inputs) -> Iterator[Case]:
    def theirs(logits: Tensor, ids: Tensor, **_: Tensor) -> Results:
        return (logits.log_softmax(-1, dtype=torch.float32).gather(-1, ids),)

    logits = _logits(inputs)
    batch, rows, vocab = logits.shape
    tensors = {
        "logits": ("br-", logits),
        "ids": ("br-", inputs.integers(0, vocab, batch, rows, 20)),
        "out": ("br-", inputs.blank(batch, rows, 20, dtype=torch.float32)),
    }
    yield Case.of(wrapper_kernel("log_probs"), ["br-"], tensors, torch_kernel=theirs)


def _log_probs_example(inputs: Inputs, size: Size) -> Arguments:
    return _select_example(inputs, size) | {"ids": inputs.integers(0, 100, size.batch, size.rows), "temperature": 0.7}


def _log_probs_in_full(inputs: Inputs) -> Iterator[Arguments]:
    arguments = {"logits": inputs.normal(2, 9), "ids": inputs.integers(0, 9, 2, 3)}
    yield arguments | {"temperature": inputs.fractions(2) + 0.5, "out": inputs.blank(2, 3, dtype=torch.float32)}


def _log_probs_calls(inputs: Inputs, _: DeviceFacts) -> Iterator[Call]:
    for name, logits, wild in _logits_of_calls(inputs):
        rows, width = logits.shape
        options = {"ids": inputs.integers(-1, width + 1, rows, 5), "temperature": inputs.fractions(rows) + 0.5}
        yield Call(name, {"logits": logits} | options, wild=wild)


def _log_probs_limits(inputs: Inputs) -> Iterator[Limit]:
    yield Limit("logits' width", 1 << 23, {"logits": inputs.blank(0, (1 << 23) + 1), "ids": inputs.ints([])})


def _top_tokens_cases(inputs: Inputs) -> Iterator[Case]:
    def ours(logits: Tensor) -> Results:
        return (samebits.top_tokens(logits, 20),)

    def theirs(logits: Tensor) -> Results:
        return (logits.argsort(descending=True, stable=True)[..., :20].int(),)

    yield Case.of(ours, ["br-"], {"logits": ("br-", _logits(inputs))}, torch_kernel=theirs)


def _top_tokens_example(inputs: Inputs, size: Size) -> Arguments:
    return _select_example(inputs, size) | {"count": 5}


def _top_tokens_in_full(inputs: Inputs) -> Iterator[Arguments]:
    yield {"logits": inputs.normal(2, 9), "count": 3, "out": inputs.blank(2, 3, dtype=torch.int32)}


def _top_tokens_calls(inputs: Inputs, _: DeviceFacts) -> Iterator[Call]:
    for (name, logits, wild), count in zip(_logits_of_calls(inputs), (256, 20, 1, 7), strict=True):
        yield Call(name, {"logits": logits, "count": count}, wild=wild)


def _top_tokens_limits(inputs: Inputs) -> Iterator[Limit]:
    yield Limit("logits' width", 1 << 23, {"logits": inputs.blank(0, (1 << 23) + 1), "count": 1})
    yield Limit("the count", 256, {"logits": inputs.blank(0, 300), "count": 257})


_BAD_TEMPERATURE = {"temperature": [-1.0, *NOT_FINITE]}
_BAD_FILTERS: Arguments = {"top_k": [-1], "top_p": [0.0, 1.5, math.nan], "min_p": [-0.5, 2.0, math.nan]}
_of_logits = partial(OpSpec, any_rank=("logits",), steering=("logits", "row_temperature", "row_top_p"))

SPECS = [
    _of_logits("select", _select_calls, _select_cases, _select_example, _select_in_full, _select_limits),
    _of_logits(
        "sample", _sample_calls, _sample_cases, _sample_example, _sample_in_full, _sample_limits,
        bad_options=_BAD_TEMPERATURE | _BAD_FILTERS,
    ),
    _of_logits(
        "log_probs", _log_probs_calls, _log_probs_cases, _log_probs_example, _log_probs_in_full, _log_probs_limits,
        bad_options=_BAD_TEMPERATURE,
    ),
    _of_logits(
        "top_tokens", _top_tokens_calls, _top_tokens_cases, _top_tokens_example, _top_tokens_in_full,
        _top_tokens_limits,
    ),
]  # fmt: skip
