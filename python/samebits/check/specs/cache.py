"""The ops that write a key and value cache. A case's results are the tokens that they leave there."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import samebits
from samebits import DeviceFacts
from samebits.check.case import Case, Results
from samebits.check.inputs import FLOAT8, Inputs
from samebits.check.layouts import tokens_at
from samebits.check.shared import (
    BAD_NORM_OPTIONS,
    WRITE_FIELDS,
    float8_pages,
    long_table,
    many_sequences,
    placements,
    ragged_places,
    stored_tokens,
    write_sizes,
)
from samebits.check.spec import MOST, NOT_FINITE, Arguments, Call, Limit, OpSpec, Size


def _write_tensors(inputs: Inputs, cache_dtype: torch.dtype) -> dict[str, tuple[str, Tensor]]:
    batch, heads, rows, capacity, head_dim = write_sizes(inputs)
    return {
        "k_cache": ("bhs-", inputs.blank(batch, heads, capacity, head_dim, dtype=cache_dtype)),
        "v_cache": ("bhs-", inputs.blank(batch, heads, capacity, head_dim, dtype=cache_dtype)),
        "k": ("bhr-", inputs.normal(batch, heads, rows, head_dim)),
        "v": ("bhr-", inputs.normal(batch, heads, rows, head_dim)),
        "positions": ("br", inputs.positions(batch, rows, capacity)),
    }


def _pages(inputs: Inputs, float8: bool, heads: int = 2, head_dim: int = 46) -> Arguments:
    """The cache that `placements` writes to."""
    shape = (12, heads, 8, head_dim)
    return float8_pages(inputs, *shape) if float8 else {name: inputs.normal(*shape) for name in ("k_cache", "v_cache")}


def _kv_write_cases(inputs: Inputs) -> Iterator[Case]:
    def plain(**arguments: Any) -> Results:
        samebits.kv_write(**arguments)
        return stored_tokens(arguments, "k_cache", "v_cache")

    def scaled(**arguments: Any) -> Results:
        caches = {name: arguments[name].view(FLOAT8) for name in ("k_cache", "v_cache")}
        scales = {name: arguments[name][..., 0] for name in ("k_scale", "v_scale")}
        samebits.kv_write(**(arguments | caches | scales))
        return stored_tokens(arguments, *caches, *scales)

    yield Case.of(plain, ["bhr-"] * 2, _write_tensors(inputs, inputs.dtype), **WRITE_FIELDS)
    tensors = _write_tensors(inputs, torch.uint8)
    for name in ("k_scale", "v_scale"):  # with a last axis of 1, they are paged like the caches
        tensors[name] = ("bhs-", inputs.blank(*tensors["k_cache"][1].shape[:-1], 1, dtype=torch.float32))
    yield Case.of(scaled, ["bhr-"] * 4, tensors, **WRITE_FIELDS)


def _write_example(inputs: Inputs, size: Size) -> Arguments:
    return {
        **{name: inputs.normal(size.batch, 2, size.keys, 16) for name in ("k_cache", "v_cache")},
        **{name: inputs.normal(size.batch, 2, size.rows, 16) for name in "kv"},
        "positions": inputs.integers(0, size.keys - size.rows + 1, size.batch),
    }


def _write_in_full(inputs: Inputs) -> Iterator[Arguments]:
    for place in ragged_places(inputs):
        yield float8_pages(inputs, 4, 2, 8, 16) | {name: inputs.normal(1, 2, 3, 16) for name in "kv"} | place


def _write_calls(inputs: Inputs, _: DeviceFacts) -> Iterator[Call]:
    for wild, values in inputs.tame_and_wild():
        heads, head_dim = (40, 200) if wild else (2, 46)  # the larger has work for several threads
        for kind, ((batch, rows), place) in placements(inputs).items():
            arguments = _pages(inputs, kind != "paged", heads, head_dim) | place
            if kind == "slots":
                arguments["v_scale"] = inputs.fractions(heads) + 0.5
            yield Call(kind, arguments | {name: values(batch, heads, rows, head_dim) for name in "kv"}, wild=wild)


def _write_limits(inputs: Inputs) -> Iterator[Limit]:
    call = _write_example(inputs, Size(1, 8, 8))
    yield long_table(inputs, call)
    yield many_sequences(inputs, call)
    yield Limit("k's row count", MOST, call | dict.fromkeys("kv", inputs.repeated(1, 2, MOST + 1, 16)))


def _rope_kv_write_cases(inputs: Inputs) -> Iterator[Case]:
    def ours(**arguments: Any) -> Results:
        return samebits.rope_kv_write(**arguments), *stored_tokens(arguments, "k_cache", "v_cache")

    batch, heads, rows, _, head_dim = write_sizes(inputs)
    tensors = _write_tensors(inputs, inputs.dtype) | {
        "q": ("bhr-", inputs.normal(batch, 3 * heads, rows, head_dim)),
        "inv_freq": ("-", inputs.frequencies(head_dim)),
        "q_weight": ("-", inputs.normal(head_dim)),
        "k_weight": ("-", inputs.normal(head_dim)),
        "out": ("bhr-", inputs.blank(batch, 3 * heads, rows, head_dim)),
    }
    yield Case.of(ours, ["bhr-"] * 3, tensors, **WRITE_FIELDS)


def _rope_write_example(inputs: Inputs, size: Size) -> Arguments:
    turn = {"inv_freq": inputs.fractions(8), "k_weight": inputs.normal(16)}
    return _write_example(inputs, size) | {"q": inputs.normal(size.batch, 4, size.rows, 16)} | turn


def _rope_write_in_full(inputs: Inputs) -> Iterator[Arguments]:
    *_, by_slots = _write_in_full(inputs)
    turn = {"positions": inputs.ints([[0, 4, 5]]), "inv_freq": inputs.fractions(8)}
    norms = {name: inputs.normal(16) for name in ("q_weight", "k_weight")}
    yield by_slots | turn | norms | {"q": inputs.normal(1, 4, 3, 16), "out": inputs.blank(1, 4, 3, 16)}


def _rope_write_calls(inputs: Inputs, _: DeviceFacts) -> Iterator[Call]:
    for (wild, values), kind in itertools.product(inputs.tame_and_wild(), ("paged", "slots")):
        heads, head_dim = (40, 200) if wild else (2, 46)
        arguments = {name: values(4, heads, 3, head_dim) for name in "qkv"} | _pages(inputs, False, heads, head_dim)
        arguments |= {"positions": inputs.ints([6, 0, 21, 3]), "inv_freq": inputs.fractions(20)}
        arguments |= {name: inputs.normal(head_dim) for name in ("k_weight", "q_weight")[: 1 + wild]}
        yield Call(kind, arguments | placements(inputs)[kind][1], wild=wild)
    yield from _many_row_calls(inputs)


def _many_row_calls(inputs: Inputs) -> Iterator[Call]:
    """72 rows, which have a GPU kernel of their own, into 12 pages of 16. Even sequences own the even pages."""

    def call(kind: str, place: Arguments, q_heads: int, head_dim: int, value_dim: int, pairs: int) -> Call:
        wild = kind == "ragged"  # its float8 keys are not those of another backend
        values, (batch, rows) = (inputs.wild, (1, 72)) if wild else (inputs.normal, (4, 18))
        arguments = {"q": values(batch, q_heads, rows, head_dim), "inv_freq": inputs.fractions(pairs)} | place
        for side, width in (("k", head_dim), ("v", value_dim)):
            arguments[side] = values(batch, 3, rows, width)
            arguments[f"{side}_cache"] = inputs.normal(12, 3, 16, width, dtype=FLOAT8 if wild else None)
        return Call(f"many rows, {kind}", arguments, wild=wild)

    paged = placements(inputs)["paged"][1]
    yield call("paged", paged | {name: inputs.normal(128) for name in ("q_weight", "k_weight")}, 21, 128, 128, 64)

    steps = inputs.ints(range(18))
    slots = 16 * (inputs.ints(range(4))[:, None] + steps // 16 * 4) + steps % 16
    yield call("slots", {"positions": paged["positions"], "slots": slots, "interleaved": True}, 5, 80, 256, 12)

    ragged = {
        "positions": inputs.ints([[*range(3, 43), 7, *range(31)]]),
        "row_offsets": inputs.ints([0, 40, 41, 41, 72]),
    }
    scales = {"k_scale": inputs.fractions(12, 3, 16), "v_scale": inputs.fractions(3) + 0.5}
    yield call("ragged", paged | ragged | scales | {"k_weight": inputs.normal(64)}, 6, 64, 24, 16)


def _rope_write_limits(inputs: Inputs) -> Iterator[Limit]:
    yield long_table(inputs, _rope_write_example(inputs, Size(1, 8, 8)))


def _kv_accept_cases(inputs: Inputs) -> Iterator[Case]:
    def ours(k_cache: Tensor, v_cache: Tensor, positions: Tensor, path: Tensor, **options: Any) -> Results:
        samebits.kv_accept(k_cache, v_cache, positions[:, 0], path, **options)
        return tuple(tokens_at(cache, positions, options.get("block_table")) for cache in (k_cache, v_cache))

    batch, heads, nodes, capacity, head_dim = write_sizes(inputs)
    tensors = {
        "k_cache": ("bhs-", inputs.normal(batch, heads, capacity, head_dim)),
        "v_cache": ("bhs-", inputs.normal(batch, heads, capacity, head_dim)),
        "positions": ("b-", inputs.positions(batch, nodes, capacity)),
        "path": ("b-", inputs.integers(1, 3, batch, 4).cumsum(1)),
    }
    yield Case.of(ours, ["bh--"] * 2, tensors, **WRITE_FIELDS)


def _accept_example(inputs: Inputs, size: Size) -> Arguments:
    return {
        **{name: inputs.normal(size.batch, 2, size.keys, 16) for name in ("k_cache", "v_cache")},
        "starts": inputs.integers(0, size.keys - size.rows, size.batch),
        "path": inputs.ints([range(1, size.rows + 1)] * size.batch),
    }


def _accept_in_full(inputs: Inputs) -> Iterator[Arguments]:
    lists = {"starts": [0, 4], "path": [[0, 2], [1, -1]], "block_table": [[0, 1], [2, 3]]}
    yield float8_pages(inputs, 4, 2, 8, 16) | {name: inputs.ints(values) for name, values in lists.items()}


def _accept_calls(inputs: Inputs, _: DeviceFacts) -> Iterator[Call]:
    place = placements(inputs)["paged"][1]
    moves = {"starts": place.pop("positions"), "path": inputs.ints([[0, 2, 5], [1, 2, -1]] * 2)} | place
    yield Call("float8", _pages(inputs, True) | moves)
    yield Call("many heads", _pages(inputs, False, 40, 201) | moves)


def _accept_limits(inputs: Inputs) -> Iterator[Limit]:
    yield long_table(inputs, _accept_example(inputs, Size(1, 1, 8)))


SPECS = [
    OpSpec("kv_write", _write_calls, _kv_write_cases, _write_example, _write_in_full, _write_limits),
    OpSpec(
        "rope_kv_write", _rope_write_calls, _rope_kv_write_cases, _rope_write_example, _rope_write_in_full,
        _rope_write_limits, bad_options=BAD_NORM_OPTIONS | {"attention_factor": NOT_FINITE},
    ),
    OpSpec("kv_accept", _accept_calls, _kv_accept_cases, _accept_example, _accept_in_full, _accept_limits),
]  # fmt: skip
