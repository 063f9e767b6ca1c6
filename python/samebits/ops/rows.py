"""Ops that treat each row on its own."""

from torch import Tensor

from samebits.ops.gradients import rows as gradients
from samebits.ops.library import needs_gradients, ops, output_like, refuse_gradients, refuse_options


def embed(table: Tensor, ids: Tensor, *, scale: float = 1.0, out: Tensor | None = None) -> Tensor:
    """Rows of `table [V, H]` at `ids [...]`, as `[..., H]`. An id outside the table gives zeros.

    `scale` multiplies them, in float32 and rounded once.
    """
    if needs_gradients(table, out):
        refuse_options("embed", out=out)
        return gradients.embed(table, ids, scale)
    if out is None:
        out = table.new_empty(size=(*ids.shape, *table.shape[-1:]))
    ops.embed.default(out, table, ids, scale)
    return out


def rmsnorm(
    x: Tensor, weight: Tensor, eps: float = 1e-6, *, weight_offset: float = 0.0, out: Tensor | None = None
) -> Tensor:
    """`x / sqrt(mean(x^2) + eps) * (weight + weight_offset)` for `x [..., H]` and `weight [H]`.

    It is float32 throughout and rounded once. `out` may be `x`.
    """
    if needs_gradients(x, weight, out):
        refuse_options("rmsnorm", out=out)
        return gradients.rmsnorm(x, weight, eps, weight_offset)
    out = output_like(x, out)
    ops.rmsnorm.default(out, x, weight, eps, weight_offset)
    return out


def add_rmsnorm(
    residual: Tensor,
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    out: Tensor | None = None,
) -> Tensor:
    """Adds `x [..., H]` to `residual [..., H]` in place, and returns the `rmsnorm` of the new residual.

    It has the bits of the two steps done apart. `out` may be `x`.
    """
    if needs_gradients(residual, x, weight, out):
        refuse_options("add_rmsnorm", out=out)
        out, total = gradients.add_rmsnorm(residual, x, weight, eps, weight_offset)
        residual.copy_(total)
        return out
    out = output_like(x, out)
    ops.add_rmsnorm.default(out, residual, x, weight, eps, weight_offset)
    return out


def gated_silu(gate: Tensor, up: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`silu(gate) * up` for two tensors `[..., F]`, in float32 and rounded once. `out` may be either input."""
    if needs_gradients(gate, up, out):
        refuse_options("gated_silu", out=out)
        return gradients.gated_silu(gate, up)
    out = output_like(gate, out)
    ops.gated_silu.default(out, gate, up)
    return out


def gated_gelu(gate: Tensor, up: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`gelu(gate, approximate="tanh") * up` for two tensors `[..., F]`, and otherwise as `gated_silu`."""
    if needs_gradients(gate, up, out):
        refuse_options("gated_gelu", out=out)
        return gradients.gated_gelu(gate, up)
    out = output_like(gate, out)
    ops.gated_gelu.default(out, gate, up)
    return out


def gated_sigmoid(gate: Tensor, up: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`sigmoid(gate) * up`, and otherwise as `gated_silu`. A `gate [..., 1]` serves all of its row."""
    if needs_gradients(gate, up, out):
        refuse_options("gated_sigmoid", out=out)
        return gradients.gated_sigmoid(gate, up)
    out = output_like(up, out)
    ops.gated_sigmoid.default(out, gate, up)
    return out


def tanh(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Of `x [..., F]`, in float32 and rounded once. `out` may be `x`."""
    if needs_gradients(x, out):
        refuse_options("tanh", out=out)
        return gradients.tanh(x)
    out = output_like(x, out)
    ops.tanh.default(out, x)
    return out


def rope(
    x: Tensor,
    positions: Tensor,
    inv_freq: Tensor,
    *,
    interleaved: bool = False,
    attention_factor: float = 1.0,
    out: Tensor | None = None,
) -> Tensor:
    """Rotary embedding of `x [B, heads, n, D]`.

    Args:
        positions: `[B]`, the position of each sequence's row 0, or `[B, n]`.
        inv_freq: float32 `[rotary_dim / 2]`. Columns past `rotary_dim` pass through.
        interleaved: pair adjacent columns, instead of column `i` with `i + rotary_dim / 2`.
        attention_factor: multiplies the rotated columns, as YaRN does.
        out: may be `x`.
    """
    if needs_gradients(x, inv_freq, out):
        refuse_gradients("rope", inv_freq=inv_freq)
        refuse_options("rope", out=out)
        return gradients.rope(x, positions, inv_freq, interleaved, attention_factor)
    out = output_like(x, out)
    ops.rope.default(out, x, positions, inv_freq, interleaved, attention_factor)
    return out
