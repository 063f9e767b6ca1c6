"""A gated delta layer: its short convolution, and its recurrence.

Both keep what they remember in pools, with a slot for each sequence, and go by position as a KV cache does.
"""

from torch import Tensor

from samebits.ops.gradients import delta as gradients
from samebits.ops.library import needs_gradients, ops, output_like, refuse_options


def causal_conv(
    x: Tensor,
    weight: Tensor,
    history: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    slots: Tensor | None = None,
    row_offsets: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """SiLU of each channel's convolution of `x [B, n, C]` with `weight [C, W]`, whose last tap is the row's own.

    Args:
        history: `[slots, L, C]`. It holds the row at position `p` in place `p % L`: earlier rows are read from it, and
            these are written to it. `L` is `W - 1` or more, plus as many rows as may be taken back.
        positions: `[B]`, that of each sequence's first row. Rows before position 0 are zeros.
        slots: `[B]`, each sequence's place in `history`. `None` is 0, 1, 2...
        row_offsets: `[B + 1]`, for ragged rows: `x` is then `[1, total rows, C]`.
    """
    if needs_gradients(x, weight, history, out):
        refuse_options("causal_conv", history=history, positions=positions, slots=slots, out=out)
        return gradients.causal_conv(x, weight, row_offsets)
    out = output_like(x, out)
    ops.causal_conv.default(out, x, weight, history, positions, slots, row_offsets)
    return out


def gated_delta(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    states: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    slots: Tensor | None = None,
    row_offsets: Tensor | None = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    recent: Tensor | None = None,
    held: Tensor | None = None,
    settled: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The gated delta rule, as `[B, Hv, n, Dv]`.

    Each token does `S *= exp(g); S += beta (v - S k) k^T`, and gives `S q`.

    Args:
        q, k: `[B, Hk, n, Dk]`. Each row is scaled to length 1, and `q` then by `1 / sqrt(Dk)`.
        v: `[B, Hv, n, Dv]`, where `Hv` is a multiple of `Hk`.
        g, beta: `[B, Hv, n]`, in `q`'s dtype or float32.
        states: float32 `[slots, Hv, Dv, Dk]`, which the call reads and updates. `None` starts from zeros.
        positions: `[B]`, that of each sequence's first row. At 0, its state starts from zeros.
        slots, row_offsets: as in `causal_conv`.
        a_log, dt_bias: `[Hv]`. With them, `g` stands for `-exp(a_log) * softplus(g + dt_bias)`, and `beta` for its
            sigmoid.
        recent: float32 `[slots, Hv, L, Dk + Dv + 2]`, for drafts: the tokens that a state does not hold yet. `L` is at
            least the distance from `held` to the end of the rows, in a call that leaves some out.
        held: `[B]`, how many tokens each state holds. Those from there up to `positions` are replayed from `recent`.
        settled: `[B]`, how many it is to hold afterwards. Later rows go to `recent`, and leave no trace in the state.
    """
    if needs_gradients(q, k, v, g, beta, states, a_log, dt_bias, recent, out):
        refuse_options(
            "gated_delta", states=states, positions=positions, slots=slots, recent=recent, held=held, settled=settled,
            out=out,
        )  # fmt: skip
        return gradients.gated_delta(q, k, v, g, beta, a_log, dt_bias, None, row_offsets)[0]
    out = output_like(v, out)
    ops.gated_delta.default(
        out, q, k, v, g, beta, states, positions, slots, row_offsets, a_log, dt_bias, recent, held, settled
    )
    return out
