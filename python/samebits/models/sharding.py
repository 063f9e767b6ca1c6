"""Tensor parallelism with the bits of one device.

No sum crosses ranks. Attention is divided by heads and every matrix by outputs, the output and down projections too,
and the ranks all-gather what they computed. That is four gathers in a layer, in place of the usual two all-reduces.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.models.attention import Attention
from samebits.models.blocks import GatedMlp, Learned, Projection, Projections, Unquantized
from samebits.models.config import ModelConfig
from samebits.models.delta import DeltaRule
from samebits.models.stored import values_of
from samebits.models.transformer import Transformer
from samebits.ops.linear import LinearMode

Gather = Callable[[Tensor], Tensor]
"""From this rank's `[rows, n]` to all the ranks' side by side."""


class Rank(NamedTuple):
    number: int
    ranks: int
    gather: Gather
    device: torch.device


@dataclass(frozen=True)
class _Gathered(Projection):
    """Some outputs of a matrix. Shares are of one size, so the last may end in padding."""

    gather: Gather
    outputs: int
    gathers_input: bool

    def product(self, x: Tensor, mode: LinearMode, later: Projection | None, out: Tensor | None) -> Tensor:
        if self.gathers_input:
            x = self.gather(x)[:, : self.weight.shape[1]]
        whole = self.gather(super().product(x, mode, later, None))[:, : self.outputs]
        return whole if out is None else out.copy_(whole)


def share_of_heads(config: ModelConfig, ranks: int) -> ModelConfig:
    """One rank's. With fewer KV heads than ranks, several ranks hold each."""
    if config.latent is not None or config.layer_heads:
        raise ValueError("DeepSeek-V3 and Gemma 4 are not supported")
    if config.q_heads % ranks or (config.kv_heads % ranks and ranks % config.kv_heads):
        raise ValueError(
            f"{ranks} ranks cannot share {config.q_heads} query heads and {config.kv_heads} KV heads evenly"
        )
    return replace(config, q_heads=config.q_heads // ranks, kv_heads=max(config.kv_heads // ranks, 1))


def shard(whole: Transformer, rank: Rank) -> Transformer:
    """A copy of the rank's share, on its device. Every rank holds the embedding, norms, experts and states."""
    embedding = whole.embedding.to(rank.device, copy=True)
    if whole.lm_head is whole.embedding and rank.ranks == 1:
        output = Projection(embedding, None)
    else:
        output = _by_outputs(whole.output, rank, gathers_input=False)
    frequencies = {id(each): each.to(rank.device) for each in whole.inv_freqs}
    return replace(
        whole, config=share_of_heads(whole.config, rank.ranks), embedding=embedding,
        layers=_share(whole.layers, whole.config, rank),
        inv_freqs=tuple(frequencies[id(each)] for each in whole.inv_freqs),
        final_norm=_share(whole.final_norm, whole.config, rank), lm_head=values_of(output.weight), output=output,
        stored=(),
    )  # fmt: skip


class _Span(NamedTuple):
    """Outputs from `first` up to `end`, and zeros after them up to `size` in all."""

    first: int
    end: int
    size: int

    @classmethod
    def of(cls, start: int, width: int, number: int, count: int) -> "_Span":
        """Share `number` of `count`, of `width` outputs from `start`."""
        size = -(-width // count)
        return cls(start + min(number * size, width), start + min((number + 1) * size, width), size)


def _share(part: Any, config: ModelConfig, rank: Rank) -> Any:
    """Of any part of a model."""
    if isinstance(part, Tensor):
        return part.to(rank.device, copy=True)
    if isinstance(part, tuple):
        return tuple(_share(each, config, rank) for each in part)
    if not is_dataclass(part) or isinstance(part, type):
        return part
    divided: dict[str, Any] = {}
    if isinstance(part, Attention):
        divided = _heads(part, config, rank)
    elif isinstance(part, GatedMlp):
        inner = part.down.weight.shape[1]
        halves = [_Span.of(start, inner, rank.number, rank.ranks) for start in (0, inner)]
        divided = {"gate_up": (_rows(part.gate_up, halves, rank.device),), "down": _by_outputs(part.down, rank, True)}
    elif isinstance(part, DeltaRule):
        divided = {"inputs": (_by_outputs(part.inputs, rank, False),)}
    elif isinstance(part, Projection) and not isinstance(part, Unquantized):
        return _by_outputs(part, rank, gathers_input=False)
    others = (field.name for field in fields(part) if field.name not in divided)
    return replace(part, **divided, **{name: _share(getattr(part, name), config, rank) for name in others})


def _heads(attention: Attention, config: ModelConfig, rank: Rank) -> dict[str, Any]:
    q, kv = config.q_heads * config.head_dim * (1 + attention.is_gated), config.kv_heads * config.head_dim
    kv_count = min(rank.ranks, config.kv_heads)
    heads = [_Span.of(0, q, rank.number, rank.ranks)]
    heads += [_Span.of(start, kv, rank.number * kv_count // rank.ranks, kv_count) for start in (q, q + kv)]
    divided = {"qkv": (_rows(attention.qkv, heads, rank.device),), "out": _by_outputs(attention.out, rank, True)}
    if attention.sinks is None:
        return divided
    return divided | {"sinks": Learned(_share(attention.sinks.tensor.chunk(rank.ranks)[rank.number], config, rank))}


def _by_outputs(whole: Projection | Projections, rank: Rank, gathers_input: bool) -> Projection:
    parts = whole if isinstance(whole, tuple) else (whole,)
    outputs = sum(part.weight.shape[0] for part in parts)
    own = _rows(parts, [_Span.of(0, outputs, rank.number, rank.ranks)], rank.device)
    return own if rank.ranks == 1 else _Gathered(own.weight, own.bias, rank.gather, outputs, gathers_input)


def _rows(parts: Projections, spans: Sequence[_Span], device: torch.device) -> Projection:
    """Those outputs of the parts, joined. A part with no bias gets zeros, which change no bit."""
    weights = [values_of(part.weight) for part in parts]
    weight = weights[0].new_zeros((sum(span.size for span in spans), weights[0].shape[1]), device=device)
    bias = weight.new_zeros(len(weight)) if any(part.bias is not None for part in parts) else None
    for span, place in zip(spans, accumulate((span.size for span in spans), initial=0), strict=False):
        for part, values, start in zip(parts, weights, accumulate(map(len, weights), initial=0), strict=False):
            first, end = max(span.first, start), min(span.end, start + len(values))
            if first < end:
                target, source = (
                    slice(place + first - span.first, place + end - span.first),
                    slice(first - start, end - start),
                )
                weight[target] = values[source]
                if bias is not None and part.bias is not None:
                    bias[target] = part.bias[source]
    return Projection(weight, bias)
