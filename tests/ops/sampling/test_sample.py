"""sample: its tokens, its distribution, and what they do not depend on."""

import math

import pytest
import torch
import transformers

import samebits
from samebits import reference
from samebits.reference._sampling import _splitmix64
from support import INF, NAN, assert_same_bits, capture, ints, misaligned

FILTERS = [
    {"temperature": 0.0},
    {},
    {"temperature": 0.6, "top_k": 5},
    {"temperature": 3.0, "top_k": 700},
    {"top_p": 0.3},
    {"temperature": 2.0, "min_p": 0.2},
    {"temperature": 1.5, "top_k": 50, "top_p": 0.7, "min_p": 0.05},
]


def keys(*shape):
    return torch.randint(-(2**63), 2**63 - 1, shape), torch.randint(0, 100_000, shape, dtype=torch.int32)


def drawn(logits, draws=2000, **options):
    """The tokens that one row gives over many positions."""
    seeds = ints(3).expand(draws)
    return set(samebits.sample(logits.expand(draws, -1), seeds, torch.arange(draws), **options).tolist())


@pytest.mark.parametrize("width", [1, 2, 31, 1000, 8193, 40_000, 128_256])
@pytest.mark.parametrize("ties", [False, True])
def test_matches_the_reference(device, dtype, width, ties):
    shape = (2, 12) if width < 10_000 else (3,)
    logits = (torch.randint(-9, 3, (*shape, width)) if ties else 2 * torch.randn(*shape, width)).to(dtype)
    seeds, positions = keys(*shape)
    for options in FILTERS:
        want = reference.sample(logits, seeds, positions, **options)
        assert_same_bits(samebits.sample(logits, seeds, positions, **options), want, f"with {options}")


@pytest.mark.parametrize("rows", [2, 70])
@pytest.mark.parametrize("kind", ["sorted", "one block", "masked", "flat"])
def test_top_k_of_logits_that_are_not_spread_out(device, kind, rows):
    """A GPU bounds top-k's edge by its threads' maxima, and gathers what passes. These make that bound useless."""
    logits = torch.randn(20_000)
    if kind == "sorted":
        logits = logits.sort().values
    elif kind == "one block":
        logits[:3000] += 9
    elif kind == "masked":
        logits[torch.rand(len(logits)) > 0.003] = -INF
    else:
        logits = logits.clamp(max=0.5)
    logits, (seeds, positions) = logits.bfloat16().expand(rows, -1), keys(rows)
    for top_k in (1, 40, 600, 5000):
        options = {"temperature": 2.0, "top_k": top_k, "top_p": 0.95}
        want = reference.sample(logits[:2], seeds[:2], positions[:2], **options)
        assert_same_bits(samebits.sample(logits, seeds, positions, **options)[:2], want, f"with {options}")


def test_the_generator_is_splitmix64():
    assert _splitmix64(torch.tensor(0), torch.arange(2)).tolist() == [0xE220A8397B1DCDAF - 2**64, 0x6E789E6AA1B965F4]


@pytest.mark.parametrize("varied", ["seeds", "positions"])
@pytest.mark.parametrize("options", FILTERS[1:], ids=str)
def test_chi_square_against_transformers_filters(device, varied, options):
    draws, logits = 50_000, 1.5 * torch.randn(1, 100, device="cpu").to(device) * torch.linspace(1, 0.2, 100)
    scores = logits.double() / options.get("temperature", 1.0)
    for name, warper in (("top_k", "TopK"), ("top_p", "TopP"), ("min_p", "MinP")):
        if name in options:
            scores = getattr(transformers, f"{warper}LogitsWarper")(options[name])(None, scores)
    expected = draws * scores.softmax(-1)[0]
    counters = {"seeds": ints(7).expand(draws), "positions": ints(7).expand(draws), varied: torch.arange(draws)}
    counts = samebits.sample(logits.expand(draws, -1), **counters, **options).bincount(minlength=100)
    kept = expected > 0
    assert expected[kept].min() > 5
    assert kept.sum() > 1
    assert counts[~kept].sum() == 0
    statistic = ((counts - expected)[kept].square() / expected[kept]).sum()
    assert torch.special.gammaincc((kept.sum().double() - 1) / 2, statistic / 2) > 1e-4


def test_neighbouring_seeds_and_positions_are_independent(device):
    side = 200
    grid = torch.arange(side).expand(side, side)
    tokens = samebits.sample(torch.zeros(4).expand(side, side, 4), grid.T, grid)
    for one, other in (
        (tokens[::2], tokens[1::2]),
        (tokens.T[::2], tokens.T[1::2]),
        (tokens[:100, 100:], tokens[100:, :100].T),
    ):
        counts = (4 * one + other).flatten().bincount(minlength=16).double()
        assert (counts - counts.mean()).square().sum() / counts.mean() < 44.3  # 15 degrees of freedom, p = 1e-4


def test_the_lower_id_wins_at_a_filters_edge(device, dtype):
    logits = torch.full((9000,), -INF, dtype=dtype)
    logits[[8999, 4100, 4099, 17]], logits[5000] = ints([0.0, -0.0, 0.0, -0.0], dtype), 1
    assert drawn(logits, 300, top_k=3) == {5000, 17, 4099}
    assert drawn(logits, 300, top_p=(math.e + 2.5) / (math.e + 4)) == {5000, 17, 4099, 4100}
    assert drawn(logits, 300, top_k=3, top_p=(math.e + 0.5) / (math.e + 2)) == {5000, 17}
    assert drawn(logits, 300, top_k=8000) == drawn(logits, 300, top_k=2**40) == {5000, 17, 4099, 4100, 8999}
    flat = torch.zeros(4, dtype=dtype)
    assert drawn(flat, top_p=0.5) == {0, 1}
    assert drawn(flat, min_p=1.0) == drawn(flat, temperature=1e-60) == {0, 1, 2, 3}
    assert drawn(flat, top_p=1e-60) == drawn(flat, top_k=1) == drawn(flat, temperature=0) == {0}


@pytest.mark.parametrize("op", [samebits.sample, reference.sample])
@pytest.mark.parametrize("options", [FILTERS[0], FILTERS[-1] | {"min_p": 0.5}], ids=["greedy", "filtered"])
def test_bad_logits(device, dtype, op, options):
    logits, (seeds, positions) = torch.randn(7, 8193).to(dtype), keys(7)
    logits[0], logits[1], logits[2], logits[5] = NAN, -INF, -5, INF
    logits[2, -1], logits[4, 77], logits[6, [70, 8000]] = -1, NAN, INF
    alone = op(logits[3], seeds[3], positions[3], **options).item()
    assert 0 <= alone < 8193
    assert op(logits, seeds, positions, **options).tolist() == [-1, -1, 8192, alone, -1, -1, 70]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [0.5, -1, NAN, INF]),
        ("top_k", [3, -1]),
        ("top_p", [0.5, 0, 1.5, NAN]),
        ("min_p", [0.5, -0.1, 1.5, NAN]),
    ],
)
def test_a_bad_option_spoils_only_its_row(device, name, values):
    arguments = torch.randn(len(values), 50), *keys(len(values))
    good = samebits.sample(*arguments, **{name: values[0]})[0].item()
    for op in (samebits.sample, reference.sample):
        assert op(*arguments, **{name: torch.tensor(values)}).tolist() == [good] + [-1] * (len(values) - 1)


def options_by_row(rows):
    neutral = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    chosen = [FILTERS[row % len(FILTERS)] for row in range(rows)]
    return chosen, {name: torch.tensor([one.get(name, value) for one in chosen]) for name, value in neutral.items()}


def test_a_row_is_the_same_in_any_batch_and_layout(device, dtype):
    """On a GPU, these batch sizes give a row 8, 4, 2 and 1 blocks."""
    rows = 140
    logits, (seeds, positions) = torch.randn(rows, 33_003).to(dtype), keys(rows)
    chosen, tensors = options_by_row(rows)
    alone = torch.stack([samebits.sample(logits[i], seeds[i], positions[i], **chosen[i]) for i in range(rows)])
    for count in (3, 20, 50, rows):
        some = torch.randperm(rows)[:count]
        options = {name: tensor[some].repeat_interleave(2)[::2] for name, tensor in tensors.items()}
        out = torch.full((count, 2), -7, dtype=torch.int32)
        samebits.sample(misaligned(logits[some]), seeds[some], positions[some].long(), **options, out=out[:, 0])
        assert_same_bits(out[:, 0], alone[some])
        assert (out[:, 1] == -7).all()


@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_a_shortlist_draws_the_full_vocabularys_token(device, dtype, options):
    rows, (seeds, positions) = 40, keys(40)
    ids = torch.rand(rows, 5000).argsort()[:, :64]
    listed = (2 * torch.randn(rows, 64)).round().to(dtype)
    full = torch.full((rows, 5000), -INF, dtype=dtype).scatter(1, ids, listed)
    want = samebits.sample(full, seeds, positions, **options)
    padded = torch.cat([listed, listed.new_tensor([NAN, 99]).expand(rows, 2)], 1)
    padded_ids = torch.cat([ids, ids.new_tensor([-1, -5]).expand(rows, 2)], 1).T.contiguous().T
    for op in (samebits.sample, reference.sample):
        assert_same_bits(op(padded, seeds, positions, token_ids=padded_ids, **options), want)
    order = torch.randperm(5000).int()
    assert_same_bits(samebits.sample(full[:, order], seeds, positions, token_ids=order, **options), want)


def test_top_k_past_a_shortlists_live_columns(device):
    assert drawn(torch.zeros(6), top_k=5, token_ids=ints([9, -1, 2**31 - 1, -1, 4, -1])) == {4, 9, 2**31 - 1}
    assert drawn(torch.zeros(2), token_ids=ints([-1, -1])) == {-1}


def test_no_rows(device):
    assert samebits.sample(torch.zeros(0, 5), *keys(0)).shape == (0,)


def test_one_graph_serves_every_option(cuda):
    rows = len(FILTERS)
    logits, (seeds, positions), (_, options) = torch.randn(rows, 128_256).bfloat16(), keys(rows), options_by_row(rows)
    out = samebits.sample(logits, seeds, positions, **options)
    graph = capture(lambda: samebits.sample(logits, seeds, positions, **options, out=out))
    for _ in range(rows):
        for tensor in (positions, *options.values()):
            tensor.copy_(tensor.roll(1))
        graph.replay()
        assert_same_bits(out, reference.sample(logits, seeds, positions, **options))
