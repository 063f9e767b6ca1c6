"""What the specs of several families share."""

from typing import Any

import torch
from torch import Tensor

import samebits
from samebits.check.case import Kernel, Results
from samebits.check.inputs import FLOAT8, Inputs
from samebits.check.layouts import tokens_at
from samebits.check.spec import MOST, NOT_FINITE, Arguments, Call, Limit

WRITE_FIELDS: dict[str, Any] = {
    "written": ("k_cache", "v_cache", "k_scale", "v_scale", "kv_cache", "out"),
    "lacks": frozenset({"padding"}),  # to a write, left padding is only another position
}
BAD_NORM_OPTIONS = {"eps": [-1.0, *NOT_FINITE], "weight_offset": NOT_FINITE}
BAD_QUERY_OPTIONS: dict[str, list[Any]] = {"scale": NOT_FINITE, "schedule": ["fast", ""], "window": [0, -1]}


def batch_and_rows(inputs: Inputs) -> tuple[int, int]:
    """The batch and each sequence's rows."""
    return (3, 300) if inputs.on_gpu else (3, 70)


def row_width(inputs: Inputs) -> int:
    return 4096 if inputs.on_gpu else 1100


def wrapper_kernel(op: str) -> Kernel:
    """For an op that takes a case's tensors as they are, and has one result."""
    return lambda **tensors: (getattr(samebits, op)(**tensors),)


def key_counts(positions: Tensor, key_starts: Tensor | None) -> Tensor:
    return positions[:, -1] + (1 if key_starts is None else 1 + key_starts)


def visible_keys(positions: Tensor, capacity: int, key_starts: Tensor | None) -> Tensor:
    """The mask `[B, 1, n, capacity]` that torch needs for the same keys."""
    keys = torch.arange(capacity, device=positions.device) - (0 if key_starts is None else key_starts[:, None, None])
    return ((keys >= 0) & (keys <= positions[..., None]))[:, None]


def sdpa_lacks(inputs: Inputs) -> frozenset[str]:
    """Its fused GPU kernels need aligned rows."""
    return frozenset({"pages", "alignment"} if inputs.on_gpu else {"pages"})


def write_sizes(inputs: Inputs) -> tuple[int, int, int, int, int]:
    """The batch, KV heads, rows, capacity and head size."""
    return (9, 8, 70, 500, 128) if inputs.on_gpu else (3, 2, 10, 50, 40)


def stored_tokens(arguments: dict[str, Any], *names: str) -> Results:
    return tuple(tokens_at(arguments[name], arguments["positions"], arguments.get("block_table")) for name in names)


def planned(name: str, arguments: Arguments, plan: samebits.AttentionPlan) -> Call:
    """A call of either attention op, with a workspace of just the planned size that is full of NaN."""
    if plan.workspace_bytes:
        arguments = arguments | {"workspace": torch.full((plan.workspace_bytes,), 0xFF, dtype=torch.uint8)}
    if "row_offsets" not in arguments:
        return Call(name, arguments)
    counts = arguments["row_offsets"].diff()
    even = torch.arange(len(counts)).repeat_interleave(counts) % 2 == 0
    return Call(name, arguments, of_even_sequences=lambda result: result[:, :, even])


def placements(inputs: Inputs) -> dict[str, tuple[tuple[int, int], Arguments]]:
    """Ways to write 12 rows into 12 pages of 8, with their batch and row count. Even sequences own the even pages."""
    table = {"positions": inputs.ints([6, 0, 21, 3]), "block_table": inputs.ints(range(12)).view(3, 4).T.contiguous()}
    return {
        "paged": ((4, 3), table),
        "slots": ((4, 3), {"slots": 8 * inputs.ints(range(4))[:, None] + inputs.ints([5, 0, 7])}),
        "ragged": ((1, 12), table | {"row_offsets": inputs.ints([0, 4, 7, 10, 12])}),
    }


def ragged_places(inputs: Inputs) -> list[Arguments]:
    """Both ways to place three ragged rows in four pages of 8."""
    common = {"row_offsets": inputs.ints([0, 1, 3]), "block_table": inputs.ints([[0, 1], [2, 3]])}
    return [common | {"positions": inputs.ints([0, 4])}, common | {"slots": inputs.ints([[0, 9, 10]])}]


def float8_pages(inputs: Inputs, *shape: int) -> Arguments:
    """A key and value cache with a scale for each token."""
    caches = {name: inputs.normal(*shape, dtype=FLOAT8) for name in ("k_cache", "v_cache")}
    return caches | {name: inputs.fractions(*shape[:-1]) + 0.5 for name in ("k_scale", "v_scale")}


def every_query_argument(inputs: Inputs, key_dim: int, value_dim: int) -> Arguments:
    """What both attention ops take for three ragged rows."""
    return {
        "q": inputs.normal(1, 4, 3, key_dim),
        "seq_lens": inputs.ints([9, 5]),
        "row_offsets": inputs.ints([0, 1, 3]),
        "sinks": inputs.normal(4),
        "return_lse": True,
        "out": inputs.blank(1, 4, 3, value_dim),
        "lse": inputs.blank(1, 4, 3, dtype=torch.float32),
        "workspace": inputs.blank(1 << 18, dtype=torch.uint8),
    }


def long_table(inputs: Inputs, arguments: Arguments) -> Limit:
    """For a call of one sequence, on pages of 8."""
    table = inputs.repeated(1, MOST // 8 + 1, dtype=torch.int32)
    return Limit("block_table spans", MOST, arguments | {"block_table": table})


def many_sequences(inputs: Inputs, arguments: Arguments) -> Limit:
    """The call's few rows, and so a small output, are shared out among more sequences than it may have."""
    return Limit("the batch size", MOST, arguments | {"row_offsets": inputs.repeated(MOST + 2, dtype=torch.int32)})
