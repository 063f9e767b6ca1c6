"""The calls of the ops that take each row by itself, from `embed` to `sample`."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

import samebits
from samebits.check.case import Case, Inputs, Kernel, Results, Setting, Tensors


def _rows(inputs: Inputs) -> tuple[int, int]:
    """The batch and each sequence's rows."""
    return (3, 300) if inputs.on_gpu else (3, 70)


def _width(inputs: Inputs) -> int:
    return 4096 if inputs.on_gpu else 1100


def _wrapper(op: str) -> Kernel:
    """For an op that takes a case's tensors as they are, and has one result."""
    return lambda **tensors: (getattr(samebits, op)(**tensors),)


def linear(inputs: Inputs) -> Iterator[Case]:
    def theirs(x: Tensor, weight: Tensor, bias: Tensor, **_: Tensor) -> Results:
        return (functional.linear(x, weight, bias),)

    for width, outputs in ((4096, 6144), (1027, 257)) if inputs.on_gpu else ((2100, 257),):
        tensors = {
            "x": ("br-", inputs.normal(*_rows(inputs), width)),
            "weight": ("h-", inputs.normal(outputs, width, std=width**-0.5)),
            "bias": ("h", inputs.normal(outputs)),
            "out": ("brh", inputs.blank(*_rows(inputs), outputs)),
        }
        yield Case.of(_wrapper("linear"), ["brh"], tensors, torch_kernel=theirs)


def embed(inputs: Inputs) -> Iterator[Case]:
    def theirs(table: Tensor, ids: Tensor, **_: Tensor) -> Results:
        return (functional.embedding(ids, table),)

    tensors = {
        "table": ("-h", inputs.normal(100, _width(inputs))),
        "ids": ("br", inputs.integers(0, 100, *_rows(inputs))),
        "out": ("brh", inputs.blank(*_rows(inputs), _width(inputs))),
    }
    yield Case.of(_wrapper("embed"), ["brh"], tensors, torch_kernel=theirs)


def _norm_tensors(inputs: Inputs) -> dict[str, tuple[str, Tensor]]:
    shape = (*_rows(inputs), _width(inputs))
    return {
        "x": ("br-", inputs.normal(*shape)),
        "weight": ("-", inputs.normal(shape[-1])),
        "out": ("br-", inputs.blank(*shape)),
    }


def _torch_rmsnorm(x: Tensor, weight: Tensor, **_: Tensor) -> Results:
    return (functional.rms_norm(x, list(weight.shape), weight, 1e-6),)


def rmsnorm(inputs: Inputs) -> Iterator[Case]:
    yield Case.of(_wrapper("rmsnorm"), ["br-"], _norm_tensors(inputs), torch_kernel=_torch_rmsnorm)


def add_rmsnorm(inputs: Inputs) -> Iterator[Case]:
    def ours(residual: Tensor, x: Tensor, weight: Tensor, out: Tensor) -> Results:
        return samebits.add_rmsnorm(residual, x, weight, out=out), residual

    def theirs(residual: Tensor, x: Tensor, weight: Tensor, **_: Tensor) -> Results:
        return *_torch_rmsnorm(residual.add_(x), weight), residual

    tensors = _norm_tensors(inputs) | {"residual": ("br-", inputs.normal(*_rows(inputs), _width(inputs)))}
    yield Case.of(ours, ["br-"] * 2, tensors, written=("out", "residual"), torch_kernel=theirs)


def gated_silu(inputs: Inputs) -> Iterator[Case]:
    def theirs(gate: Tensor, up: Tensor, **_: Tensor) -> Results:
        return (functional.silu(gate) * up,)

    shape = (*_rows(inputs), _width(inputs))
    tensors = {
        "gate": ("brh", inputs.normal(*shape)),
        "up": ("brh", inputs.normal(*shape)),
        "out": ("brh", inputs.blank(*shape)),
    }
    yield Case.of(_wrapper("gated_silu"), ["brh"], tensors, torch_kernel=theirs)


def rope(inputs: Inputs) -> Iterator[Case]:
    def theirs(x: Tensor, positions: Tensor, inv_freq: Tensor, **_: Tensor) -> Results:
        angles = positions[:, None, :, None] * inv_freq
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        first, second = x.chunk(2, -1)
        return (torch.cat([first * cos - second * sin, second * cos + first * sin], -1),)

    batch, rows = _rows(inputs)
    shape = (batch, 32, rows, 128) if inputs.on_gpu else (batch, 4, rows, 72)
    tensors = {
        "x": ("bhr-", inputs.normal(*shape)),
        "positions": ("br", inputs.positions(batch, rows, 8192)),
        "inv_freq": ("-", inputs.frequencies(shape[-1])),
        "out": ("bhr-", inputs.blank(*shape)),
    }
    yield Case.of(_wrapper("rope"), ["bhr-"], tensors, torch_kernel=theirs)


def _logits(inputs: Inputs) -> Tensor:
    return inputs.normal(*((3, 100, 128_256) if inputs.on_gpu else (3, 10, 9000)), std=2)


def select(inputs: Inputs) -> Iterator[Case]:
    def ours(logits: Tensor) -> Results:
        pick = samebits.select(logits)
        return pick.max, pick.first, pick.second, pick.last, pick.nan

    def theirs(logits: Tensor) -> Results:
        return tuple(logits.max(-1))

    yield Case.of(ours, ["br"] * 5, {"logits": ("br-", _logits(inputs))}, torch_kernel=theirs)


def sample(inputs: Inputs) -> Iterator[Case]:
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
        "seeds": ("br", inputs.integers(0, 1 << 62, batch, rows)),
        "positions": ("br", inputs.positions(batch, rows, 8192)),
    }
    yield Case.of(ours, ["br"] * 3, tensors)


def log_probs(inputs: Inputs) -> Iterator[Case]:
    def theirs(logits: Tensor, ids: Tensor, **_: Tensor) -> Results:
        return (logits.log_softmax(-1, dtype=torch.float32).gather(-1, ids),)

    logits = _logits(inputs)
    batch, rows, vocab = logits.shape
    tensors = {
        "logits": ("br-", logits),
        "ids": ("br-", inputs.integers(0, vocab, batch, rows, 20)),
        "out": ("br-", inputs.blank(batch, rows, 20, dtype=torch.float32)),
    }
    yield Case.of(_wrapper("log_probs"), ["br-"], tensors, torch_kernel=theirs)


def candidate_head(inputs: Inputs) -> Iterator[Case]:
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
