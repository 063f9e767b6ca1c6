"""candidate_head, which takes float32 on the CPU alone."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import samebits
from samebits import DeviceFacts
from samebits.check.case import Case, Results, Setting, Tensors
from samebits.check.inputs import Inputs
from samebits.check.spec import Arguments, Call, Limit, OpSpec, Size


def _candidate_head_cases(inputs: Inputs) -> Iterator[Case]:
    if inputs.on_gpu and inputs.dtype == torch.float32:
        return
    rows, vocab, width, rank = (70, 65_000, 1024, 256) if inputs.on_gpu else (10, 3000, 128, 32)

    def ours(hidden: Tensor, down: Tensor, up: Tensor, lm_head: Tensor, workspace: Tensor | None = None) -> Results:
        results = samebits.candidate_head(hidden.flatten(0, 1), down, up, lm_head, 64, workspace=workspace)
        return tuple(result.unflatten(0, hidden.shape[:2]) for result in results)

    def settings(tensors: Tensors) -> list[Setting]:
        plan = samebits.plan_candidate_head(
            len(tensors["hidden"]) * rows, width, vocab, rank, 64, dtype=inputs.dtype, device=inputs.device
        )
        return [Setting(plan.min_workspace_bytes, {}), Setting(plan.workspace_bytes, {})]

    tensors = {
        "hidden": ("br-", inputs.normal(3, rows, width)),
        "down": ("--", inputs.normal(rank, width, std=width**-0.5)),
        "up": ("--", inputs.normal(vocab, rank)),
        "lm_head": ("--", inputs.normal(vocab, width, std=width**-0.5)),
    }
    yield Case.of(ours, ["br-"] * 2, tensors, settings=settings, lacks=frozenset({"alignment"}))


def _head(
    inputs: Inputs, rows: int, width: int, vocab: int, rank: int | None, form: Any = None, exact: bool = False
) -> Arguments:
    """With `exact`, values are small integers: every sum is exact in any order, and ties are everywhere."""

    def draw(*shape: int) -> Tensor:
        return inputs.integers(-1, 2, *shape, dtype=inputs.dtype) if exact else inputs.normal(*shape, std=0.25)

    columns, up_scale = rank or width, None
    if form == "int8":
        up, up_scale = inputs.integers(-128, 128, vocab, columns, dtype=torch.int8), draw(vocab)
    elif form == "int4":
        up = inputs.integers(0, 256, vocab, columns // 2, dtype=torch.uint8)
        up_scale = draw(vocab, -(-columns // 64), 2)
    else:
        up = draw(vocab, columns)
    down = None if rank is None else draw(rank, width)
    return {"hidden": draw(rows, width), "down": down, "up": up, "lm_head": draw(vocab, width), "up_scale": up_scale}


def _example(inputs: Inputs, size: Size) -> Arguments:
    return _head(inputs, size.batch * size.rows, 64, 100, 32, exact=True) | {"num_candidates": 8}


def _in_full(inputs: Inputs) -> Iterator[Arguments]:
    out = inputs.blank(3, 8, dtype=torch.int32), inputs.blank(3, 8, dtype=torch.float32)
    buffers = {"out": out, "workspace": inputs.blank(1 << 18, dtype=torch.uint8)}
    yield _head(inputs, 3, 64, 50, 32, "int8", exact=True) | {"num_candidates": 8} | buffers


def _calls(inputs: Inputs, facts: DeviceFacts) -> Iterator[Call]:
    def call(
        rows: int, width: int, vocab: int, rank: int | None, candidates: int, form: Any = None, exact: bool = True
    ) -> Call:
        plan = samebits.plan_candidate_head(
            rows, width, vocab, rank, candidates, dtype=inputs.dtype, quantize=form, device=facts
        )
        arguments = _head(inputs, rows, width, vocab, rank, form, exact) | {"num_candidates": candidates}
        arguments["workspace"] = torch.full((plan.workspace_bytes,), 0xFF, dtype=torch.uint8)
        # Where scores are rounded, two backends may rank tokens differently.
        return Call(f"{rows} x {vocab} x {width}, {form or 'plain'}", arguments, wild=not exact)

    if facts.sm and inputs.dtype == torch.float32:
        return
    for form in (None, "int8", "int4"):
        yield from (call(rows, 520, 301, 80, 20, form) for rows in (3, 12, 20, 35))  # each bucket of rows
        if facts.sm:  # slabs that are long enough for wgmma
            yield from (call(rows, 32, 17_500, 16, 4, form) for rows in (20, 35))
        yield call(7, 1104, 1003, 80, 37, form, exact=False)
    yield call(3, 16, 17_500, None, 20)  # a pilot, and no projection
    yield call(66, 24, 17_500, 16, 4, "int8")  # a pilot, and two passes
    if facts.sm:
        yield call(35, 1040, 17_500, None, 4, "int8")  # the projected rows pass through a ring
    one_row = call(3, 96, 301, 80, 256)
    one_row.arguments["up"] = one_row.arguments["up"][:1].expand(301, -1)  # which TMA cannot read
    yield one_row


def _limits(inputs: Inputs) -> Iterator[Limit]:
    def call(vocab: int, candidates: int) -> Arguments:
        head = dict.fromkeys(("up", "lm_head"), inputs.repeated(vocab, 16))
        return {"hidden": inputs.blank(1, 16), "down": None, "num_candidates": candidates} | head

    yield Limit("the vocabulary size", 1 << 20, call((1 << 20) + 1, 8))
    yield Limit("num_candidates", 256, call(300, 257))


SPECS = [
    OpSpec(
        "candidate_head", _calls, _candidate_head_cases, _example, _in_full, _limits, steering=("hidden",),
        needs_alignment=True,
    )
]  # fmt: skip
