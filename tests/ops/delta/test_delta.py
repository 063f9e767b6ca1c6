import random
from itertools import accumulate

import pytest
import torch

import samebits
from samebits import reference
from support import NAN, assert_same_bits, ints

TOLERANCE = {torch.float32: 1e-5, torch.float16: 5e-4, torch.bfloat16: 4e-3}  # in 16 bits, one rounding


def tokens(batch, rows, dtype, key_heads=2, heads=4, key_dim=128, value_dim=72):
    shapes = [(key_heads, rows, key_dim)] * 2 + [(heads, rows, value_dim), (heads, rows), (heads, rows)]
    return [torch.randn(batch, *shape).to(dtype) for shape in shapes]


def raw_gates(dtype, heads=4):
    return {"a_log": (torch.randn(heads) - 2).to(dtype), "dt_bias": torch.randn(heads).to(dtype)}


def assert_near(got, exact, tolerance):
    assert (got - exact).norm() <= tolerance * exact.norm()


def drawn_sequences(rng):
    """With rows that nobody owns, a sequence that has none, and one with no slot."""
    counts = [rng.choice([1, 2, 5, 16, 17, 50]) for _ in range(4)] + [0]
    rng.shuffle(counts)
    offsets = list(accumulate(counts, initial=2))
    positions, slots = [rng.choice([0, 1, 2, 77]) for _ in counts], rng.sample(range(-1, 5), 5)
    return offsets[-1] + 3, {"positions": ints(positions), "slots": ints(slots), "row_offsets": ints(offsets)}


@pytest.mark.parametrize("seed", range(6))
def test_drawn_recurrences_match_float64(device, dtype, seed):
    rng = random.Random(seed)
    (rows, places), key_dim, value_dim = drawn_sequences(rng), rng.choice([7, 64, 128]), rng.choice([3, 32, 130])
    key_dim, value_dim = (128, 192) if seed < 2 else (key_dim, value_dim)
    inputs, gates = tokens(1, rows, dtype, key_dim=key_dim, value_dim=value_dim), raw_gates(dtype)
    if seed % 2:
        inputs[3:], gates = (-inputs[3].float().abs() / 9, inputs[4].float().sigmoid()), {}
    exact_states = (states := torch.randn(5, 4, value_dim, key_dim)).double()
    exact = reference.gated_delta(*(each.double() for each in inputs), exact_states, **places, **gates)
    assert_near(samebits.gated_delta(*inputs, states, **places, **gates), exact, TOLERANCE[dtype])
    assert_near(states, exact_states, 1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_drawn_convolutions_match_float64(device, dtype, seed):
    rng = random.Random(seed)
    (rows, places), width, taps = drawn_sequences(rng), rng.choice([5, 256, 1100]), rng.choice([1, 2, 4, 4])
    x, weight, history = (
        torch.randn(shape).to(dtype) for shape in ((1, rows, width), (width, taps), (5, 3 + seed, width))
    )
    exact_history = history.double()
    exact = reference.causal_conv(x.double(), weight, exact_history, **places)
    assert_near(samebits.causal_conv(x, weight, history, **places), exact, TOLERANCE[dtype])
    assert torch.equal(history.double(), exact_history)


def test_a_long_prompt_stays_accurate(device):
    inputs, gates = tokens(1, 1500, torch.float32, 1, 1), {"a_log": torch.tensor([-7.0]), "dt_bias": torch.zeros(1)}
    exact = reference.gated_delta(*(each.double() for each in inputs), **gates)
    assert_near(samebits.gated_delta(*inputs, **gates), exact, 1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_rejected_drafts_leave_no_trace(device, dtype, seed):
    """Rounds draft one token at a time, then verify four, of which some were wrong. Wrong ones are NaN."""
    size = 128 if seed % 2 else 72
    rng, inputs, gates = random.Random(seed), tokens(1, 60, dtype, value_dim=size), raw_gates(dtype)
    x, weight = torch.randn(1, 60, 72).to(dtype), torch.randn(72, 4).to(dtype)
    whole_states = torch.full((1, 4, size, 128), NAN)
    want = samebits.gated_delta(*inputs, whole_states, ints([0]), **gates), samebits.causal_conv(x, weight).mT
    states, recent = torch.full_like(whole_states, NAN), torch.full((1, 4, 9, size + 130), NAN)
    history, held = torch.full((1, 3 + 4, 72), NAN, dtype=dtype), 0

    def run(first, right, end, settled):
        rows = [each[:, :, first:end].clone() for each in (*inputs, x.mT)]
        for each in rows:
            each[:, :, max(right - first, 0) :] = NAN
        drafts = {"recent": recent, "held": ints([held]), "settled": ints([settled])}
        got = (
            samebits.gated_delta(*rows[:5], states, ints([first]), **gates, **drafts),
            samebits.causal_conv(rows[5].mT.contiguous(), weight, history, ints([first])).mT,
        )
        for one, other in zip(got, want, strict=True):
            assert_same_bits(one[:, :, : max(right - first, 0)], other[:, :, first : min(right, end)])

    first, known = 0, rng.randint(1, 20)
    while known < 55:
        right = known + rng.randint(0, 4)
        for position in range(first, known + 3) if first else ():
            run(position, right, position + 1, held)
        run(first, right, known + 4, known)
        held, first, known = known, right, right + 1
    run(first, 60, 60, 60)
    assert_same_bits(states, whole_states)


def test_calls_that_would_guess_are_refused():
    inputs, states = tokens(2, 1, torch.float16), torch.zeros(2, 4, 72, 128)
    refusals = {
        "positions needs to be given": {"states": states},
        "slots needs to be given": {"states": states[:1], "positions": ints([0, 0])},
        "held and settled need recent": {"states": states, "positions": ints([0, 0]), "held": ints([0, 0])},
        "a_log and dt_bias need to be given together": {"a_log": torch.zeros(4).half()},
    }
    for words, options in refusals.items():
        with pytest.raises(RuntimeError, match=words):
            samebits.gated_delta(*inputs, **options)
    with pytest.raises(RuntimeError, match="history needs room for 3"):
        samebits.causal_conv(torch.ones(1, 1, 8), torch.ones(8, 4), torch.ones(1, 2, 8), ints([0]))
