"""The gated delta rule's backward pass, in float32 matrix products over chunks of tokens.

With a chunk's first state `S`, the decays `a` from its start and `e` to its end, and `D` between two of its tokens:

    U = (1 + tril(beta D K K^T, -1))^-1 beta (V - a K S^T)    the tokens' updates
    O = a Q S^T + (D Q K^T) U
    S' = a[-1] S + U^T (e K)
"""

import torch
from torch import Tensor
from torch.nn import functional

_CHUNK = 64


def _dots(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, owners: Tensor, state: Tensor,
    of_state: Tensor,
) -> list[Tensor]:  # fmt: skip
    """The gradients of `q`, `k`, `v`, `g`, `beta` and the first `state`, given those of the result and the last state.

    All have as many heads. The state starts from zeros wherever `owners [n]` changes.
    """
    rows = len(owners)
    chunks = rows // _CHUNK + 1

    def chunked(x: Tensor) -> Tensor:
        """`[chunks, B, H, 64, D]`. The zeros that fill it leave the state as it is."""
        return torch.unflatten(functional.pad(x, (0, 0, 0, chunks * _CHUNK - rows)), 2, (chunks, _CHUNK)).movedim(2, 0)

    # Below this a decay is 0 in float32 anyway, and the sums keep their digits.
    grad, q, k, v, g, beta = map(chunked, (grad, q, k, v, g.clamp(min=-128)[..., None], beta[..., None]))
    places = torch.arange(-1, chunks * _CHUNK, device=v.device).clamp(0, max(rows - 1, 0))
    owners = functional.pad(owners, (0, 1))[places]
    earlier, owners = owners[:-1:_CHUNK].view(chunks, 1, 1, 1, 1), owners[1:].view(chunks, 1, 1, _CHUNK, 1)
    logs = g.double().cumsum(3)
    between = (logs - logs.mT).float().exp().where(owners == owners.mT, 0).tril()
    from_start, to_end = logs.float().exp().where(owners == earlier, 0), between[..., -1:, :].mT
    whole, overlaps, asked = from_start[..., -1:, :], between * (k @ k.mT), between * (q @ k.mT)
    identity = torch.eye(_CHUNK, dtype=v.dtype, device=v.device)
    inverse = torch.linalg.solve_triangular((beta * overlaps).tril(-1), identity, upper=False, unitriangular=True)

    fading, recalling = to_end * k, inverse @ (beta * from_start * k)
    updates, states = inverse @ (beta * v), v.new_empty(chunks, *state.shape)
    for i in range(chunks):
        states[i] = state
        updates[i] -= recalling[i] @ state.mT
        state = whole[i] * state + updates[i].mT @ fading[i]
    of_updates, direct, of_states = asked.mT @ grad, grad.mT @ (from_start * q), torch.empty_like(states)
    for i in reversed(range(chunks)):
        of_states[i] = of_state
        of_updates[i] += fading[i] @ of_state.mT
        of_state = whole[i] * of_state + direct[i] - of_updates[i].mT @ recalling[i]

    of_right = inverse.mT @ of_updates
    of_left, of_asked = -(of_right @ updates.mT).tril(-1), grad @ updates.mT
    of_kk, of_qk = of_left * between * beta, of_asked * between
    q_from_state, k_from_state = from_start * (grad @ states), from_start * (of_right @ states)
    k_to_state = to_end * (updates @ of_states)
    of_q = of_qk @ k + q_from_state
    of_k = of_qk.mT @ q + (of_kk + of_kk.mT) @ k - beta * k_from_state + k_to_state
    of_beta = _dots(of_right, v) - _dots(k_from_state, k) + _dots(of_left, overlaps)
    # A token's decay is a factor of each term that passes over it: from an earlier token or the first state, to it or
    # a later token or the last state.
    pairs = (of_asked * asked + of_left * overlaps * beta).flip(3).cumsum(3).flip(3).tril(-1).sum(4, keepdim=True)
    arriving = (_dots(q_from_state, q) - beta * _dots(k_from_state, k)).flip(3).cumsum(3).flip(3)
    leaving = functional.pad(_dots(k_to_state, k), (0, 0, 1, 0))[..., :-1, :].cumsum(3)
    of_g = pairs + arriving + leaving + whole * (of_states * states).sum((3, 4), keepdim=True)
    results = [each.movedim(0, 2).flatten(2, 3)[:, :, :rows] for each in (of_q, of_k, beta * of_right, of_g, of_beta)]
    return [*results[:3], results[3][..., 0], results[4][..., 0], of_state]
