"""The ops that take each row by itself."""

import math

import torch
from torch import Tensor


def embed(table: Tensor, ids: Tensor, *, scale: float = 1.0) -> Tensor:
    out = table.new_zeros((*ids.shape, table.shape[1]))
    known = (ids >= 0) & (ids < len(table))
    out[known] = (table[ids[known]].double() * scale).to(table.dtype)
    return out


def rmsnorm(x: Tensor, weight: Tensor, eps: float = 1e-6, *, weight_offset: float = 0.0) -> Tensor:
    wide = x.double()
    return (wide / (wide.square().mean(-1, keepdim=True) + eps).sqrt() * (weight.double() + weight_offset)).to(x.dtype)


def add_rmsnorm(
    residual: Tensor, x: Tensor, weight: Tensor, eps: float = 1e-6, *, weight_offset: float = 0.0
) -> Tensor:
    return rmsnorm(residual.add_(x), weight, eps, weight_offset=weight_offset)


def gated_silu(gate: Tensor, up: Tensor) -> Tensor:
    return (torch.nn.functional.silu(gate.double()) * up.double()).to(gate.dtype)


def gated_gelu(gate: Tensor, up: Tensor) -> Tensor:
    x = gate.double()  # 1 + tanh(u) is 2 sigmoid(2u), which does not cancel below zero
    return (x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)) * up.double()).to(gate.dtype)


def gated_sigmoid(gate: Tensor, up: Tensor) -> Tensor:
    return (gate.double().sigmoid() * up.double()).to(gate.dtype)


def tanh(x: Tensor) -> Tensor:
    return x.double().tanh().to(x.dtype)


def rope(
    x: Tensor, positions: Tensor, inv_freq: Tensor, *, interleaved: bool = False, attention_factor: float = 1.0
) -> Tensor:
    if positions.ndim == 1:
        positions = positions[:, None] + torch.arange(x.shape[2], device=x.device)
    angles = positions[:, None, :, None].double() * inv_freq.double()
    cos, sin = angles.cos() * attention_factor, angles.sin() * attention_factor
    pairs = len(inv_freq)
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    a, b, out = x[..., first].double(), x[..., second].double(), x.clone()
    out[..., first], out[..., second] = a * cos - b * sin, b * cos + a * sin
    return out
