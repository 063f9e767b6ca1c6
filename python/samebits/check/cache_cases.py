"""The calls of the ops that write a cache. Their results are the tokens that they leave there."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import samebits
from samebits.check.attention_cases import FLOAT8
from samebits.check.case import Case, Inputs, Results
from samebits.check.layouts import tokens_at

_FIELDS: dict[str, Any] = {
    "written": ("k_cache", "v_cache", "k_scale", "v_scale", "kv_cache", "out"),
    "lacks": frozenset({"padding"}),  # to a write, left padding is only another position
}


def _sizes(inputs: Inputs) -> tuple[int, int, int, int, int]:
    """The batch, KV heads, rows, capacity and head size."""
    return (9, 8, 70, 500, 128) if inputs.on_gpu else (3, 2, 10, 50, 40)


def _write_tensors(inputs: Inputs, cache_dtype: torch.dtype) -> dict[str, tuple[str, Tensor]]:
    batch, heads, rows, capacity, head_dim = _sizes(inputs)
    return {
        "k_cache": ("bhs-", inputs.blank(batch, heads, capacity, head_dim, dtype=cache_dtype)),
        "v_cache": ("bhs-", inputs.blank(batch, heads, capacity, head_dim, dtype=cache_dtype)),
        "k": ("bhr-", inputs.normal(batch, heads, rows, head_dim)),
        "v": ("bhr-", inputs.normal(batch, heads, rows, head_dim)),
        "positions": ("br", inputs.positions(batch, rows, capacity)),
    }


def _stored(arguments: dict[str, Any], *names: str) -> Results:
    return tuple(tokens_at(arguments[name], arguments["positions"], arguments.get("block_table")) for name in names)


def kv_write(inputs: Inputs) -> Iterator[Case]:
    def plain(**arguments: Any) -> Results:
        samebits.kv_write(**arguments)
        return _stored(arguments, "k_cache", "v_cache")

    def scaled(**arguments: Any) -> Results:
        caches = {name: arguments[name].view(FLOAT8) for name in ("k_cache", "v_cache")}
        scales = {name: arguments[name][..., 0] for name in ("k_scale", "v_scale")}
        samebits.kv_write(**(arguments | caches | scales))
        return _stored(arguments, *caches, *scales)

    yield Case.of(plain, ["bhr-"] * 2, _write_tensors(inputs, inputs.dtype), **_FIELDS)
    tensors = _write_tensors(inputs, torch.uint8)
    for name in ("k_scale", "v_scale"):  # with a last axis of 1, they are paged like the caches
        tensors[name] = ("bhs-", inputs.blank(*tensors["k_cache"][1].shape[:-1], 1, dtype=torch.float32))
    yield Case.of(scaled, ["bhr-"] * 4, tensors, **_FIELDS)


def rope_kv_write(inputs: Inputs) -> Iterator[Case]:
    def ours(**arguments: Any) -> Results:
        return samebits.rope_kv_write(**arguments), *_stored(arguments, "k_cache", "v_cache")

    batch, heads, rows, _, head_dim = _sizes(inputs)
    tensors = _write_tensors(inputs, inputs.dtype) | {
        "q": ("bhr-", inputs.normal(batch, 3 * heads, rows, head_dim)),
        "inv_freq": ("-", inputs.frequencies(head_dim)),
        "q_weight": ("-", inputs.normal(head_dim)),
        "k_weight": ("-", inputs.normal(head_dim)),
        "out": ("bhr-", inputs.blank(batch, 3 * heads, rows, head_dim)),
    }
    yield Case.of(ours, ["bhr-"] * 3, tensors, **_FIELDS)


def kv_accept(inputs: Inputs) -> Iterator[Case]:
    def ours(k_cache: Tensor, v_cache: Tensor, positions: Tensor, path: Tensor, **options: Any) -> Results:
        samebits.kv_accept(k_cache, v_cache, positions[:, 0], path, **options)
        return tuple(tokens_at(cache, positions, options.get("block_table")) for cache in (k_cache, v_cache))

    batch, heads, nodes, capacity, head_dim = _sizes(inputs)
    tensors = {
        "k_cache": ("bhs-", inputs.normal(batch, heads, capacity, head_dim)),
        "v_cache": ("bhs-", inputs.normal(batch, heads, capacity, head_dim)),
        "positions": ("b-", inputs.positions(batch, nodes, capacity)),
        "path": ("b-", inputs.integers(1, 3, batch, 4).cumsum(1)),
    }
    yield Case.of(ours, ["bh--"] * 2, tensors, **_FIELDS)


def mla_write(inputs: Inputs) -> Iterator[Case]:
    def ours(**arguments: Any) -> Results:
        samebits.mla_write(**arguments)
        return _stored(arguments, "kv_cache")

    batch, _, rows, capacity, _ = _sizes(inputs)
    for columns, dtype in ((576, inputs.dtype), (656, torch.uint8)):
        tensors = {
            "kv_cache": ("bs-", inputs.blank(batch, capacity, columns, dtype=dtype)),
            "content": ("br-", inputs.normal(batch, rows, 512)),
            "rotary": ("br-", inputs.normal(batch, rows, 64)),
            "positions": ("br", inputs.positions(batch, rows, capacity)),
        }
        yield Case.of(ours, ["br-"], tensors, **_FIELDS)
