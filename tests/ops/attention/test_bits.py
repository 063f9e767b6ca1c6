"""attention's promise: a row's bits depend on that row alone."""

import itertools
import os
import random
from dataclasses import replace

import pytest
import torch

import samebits
from attention_cases import Case, check_accuracy, check_promise, poison, random_case, random_parents
from support import INF, NAN, assert_same_bits, ints, misaligned

LENS, ROWS = [1100, 67, 3, 260], 6
OPTIONS = {
    "plain": dict,
    "scale": lambda: {"scale": -0.07},
    "not causal": lambda: {"causal": False},
    "window": lambda: {"window": 130},
    "narrow window": lambda: {"window": 2},
    "window right": lambda: {"causal": False, "window": 70, "window_right": 2},
    "softcap": lambda: {"softcap": 3.0},
    "wide softcap": lambda: {"softcap": 500.0},
    "sinks": lambda: {"sinks": 3 * torch.randn(8)},
    "alibi": lambda: {"alibi_slopes": 2.0 ** -torch.arange(1, 9)},
    "alibi by sequence": lambda: {"alibi_slopes": torch.rand(4, 8) / 8},
    "key starts": lambda: {"key_starts": ints([333, 64, 5, -100])},
    "narrower values": lambda: {"head_dim": 192, "value_dim": 128},
    "wider values": lambda: {"value_dim": 144},
    "wide heads": lambda: {"head_dim": 256},
    "ragged": lambda: {"rows": [1, 40, 0, 5]},
    "ragged tree": lambda: {"rows": [3, 0, 0, 4], "parents": ints([[-1, 0, 0, -1, -1, 1, 0]])},
    "tree": lambda: {"parents": ints([[-1, 0, 0, 2, 1, 3]] * 4)},
    **{f"float8 {scales}": lambda scales=scales: {"float8": scales} for scales in ("none", "tensor", "head", "token")},
}


@pytest.mark.parametrize("option", OPTIONS)
def test_each_option(device, dtype, option):
    case = random_case(dtype, LENS, **{"rows": ROWS, **OPTIONS[option]()})
    check_accuracy(case)
    check_promise(case)


def draw_case(rng):
    dtype = rng.choice([torch.float16, torch.bfloat16, torch.float32])
    kv_heads, group, batch = rng.choice([1, 2, 3]), rng.choice([1, 2, 3, 4, 8, 11]), rng.randint(1, 4)
    lens = [rng.choice([0, rng.randint(1, 70), rng.randint(60, 300), rng.randint(1000, 2200)]) for _ in range(batch)]
    counts = [rng.choice([1, 2, rng.randint(1, 16), rng.randint(17, 64)]) for _ in range(batch)]
    ragged = rng.random() < 0.3
    if ragged and batch > 1:
        counts[rng.randrange(batch)] *= rng.randint(0, 1)
    candidates = {
        "causal": False,
        "window": rng.choice([1, 5, 64, 200, 1030]),
        "softcap": rng.choice([2.0, 50.0]),
        "sinks": torch.randn(kv_heads * group).to(rng.choice([dtype, torch.float32])),
        "alibi_slopes": torch.rand(kv_heads * group) / 50,
        "key_starts": ints([rng.randint(-200, 100) for _ in range(batch)]),
        "value_dim": rng.choice([16, 50, 128, 256]),
        "float8": rng.choice(["none", "tensor", "head", "token"]),
    }
    options = {name: value for name, value in candidates.items() if rng.random() < 0.3}
    if "causal" in options:
        options["window_right"] = rng.choice([None, 0, 3])
    elif rng.random() < 0.35:
        trees = [random_parents(rng, count if ragged else counts[0]) for count in counts]
        options["parents"] = ints([[parent for tree in trees for parent in tree]] if ragged else trees)
    head_dim = rng.choice([24, 46, 64, 80, 128, 128, 192, 256, 400])
    return random_case(dtype, lens, counts if ragged else counts[0], (kv_heads * group, kv_heads), head_dim, **options)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SAMEBITS_TEST_DRAWS", "60"))))
def test_drawn_combinations_of_options(device, seed):
    case = draw_case(random.Random(seed))
    check_accuracy(case)
    check_promise(case, steps=3)


@pytest.mark.parametrize("position", [60, 250, 1020, 4090])
def test_verify_rows_across_tile_edges(device, dtype, position):
    longest = random_case(dtype, [position + 16], 16, head_dim=128)
    steps = torch.cat([longest.decode_step(row).run()[0] for row in range(16)], 2)
    for rows in range(1, 17):
        verify = replace(longest, q=longest.q[:, :, :rows], lens=[position + rows])
        assert_same_bits(verify.run()[0], steps[:, :, :rows])


@pytest.mark.parametrize("head_dim", [40, 64, 128, 256])
@pytest.mark.parametrize("options", [{}, {"window": 200, "softcap": 20.0}, {"float8": "token"}, {"causal": False}])
@pytest.mark.slow
def test_prefill(device, dtype, head_dim, options):
    case = random_case(dtype, [1200, 300], 300, (6, 2), head_dim, **options)
    check_accuracy(case)
    check_promise(case)


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("window", [None, 700, 5000])
@pytest.mark.slow
def test_long_contexts_whose_runs_have_grown(device, head_dim, window):
    case = random_case(torch.bfloat16, [66_000, 16_390, 4_100], 9, (4, 1), head_dim, window=window)
    check_accuracy(case)
    check_promise(case, steps=2)


@pytest.mark.parametrize("rise", [0.002, 0.1, 3.0])
def test_scores_that_keep_rising(device, dtype, rise):
    """By less than moves a run's base, by more, and to sizes at which the base's rounding shows. Half the rows fall."""
    case = random_case(dtype, [1500], 40, head_dim=128, scale=1.0)
    case.q.mul_(0.05)[..., 0] = torch.tensor([1, -1]).repeat(20)
    case.k[:, :, :1500, 0] = torch.arange(1500) * rise
    out, lse = case.run()
    exact, exact_lse = case.exact()
    torch.testing.assert_close(lse.double(), exact_lse, atol=2e-5, rtol=2e-6)
    # A float32 score is itself only good to 1e-7 of its size.
    torch.testing.assert_close(out.double(), exact, atol=4 * torch.finfo(dtype).eps + 1e-2 * rise, rtol=0)
    check_promise(case, steps=4)


def test_a_window_that_hides_nothing_changes_no_bit(device, dtype):
    for length in (1024, 1025, 4097):
        case = random_case(dtype, [length], 2)
        assert_same_bits(case.run(window=length), case.run())


SERVED = {
    "decode rows and prompts": ([(1, 3000), (1, 70), (700, 700), (1, 9000), (300, 5000), (0, 40), (5, 1200)], (16, 4)),
    "a chunk that is cut": ([(346, 2726)], (24, 8)),
    "verify passes": ([(13, 7000), (13, 900), (13, 13), (13, 2500)], (32, 4)),
    "many sequences": ([(1 + i % 3, 3 + i * 37 % 500) for i in range(1000)] + [(1, 4000)], (4, 1)),
    "more sequences than the plan holds": ([(1, 1 + i * 37 % 300) for i in range(1100)] + [(200, 300)], (4, 2)),
    "more cuts than the plan holds": ([(1, 3000)] * 200, (2, 1)),
    "more partials than the pool holds": ([(32, 60_000), (32, 50_000)], (32, 8)),
}


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("bad_value", [False, True])
@pytest.mark.parametrize("name", SERVED)
def test_a_servers_call_has_the_bits_of_the_plainest_schedule(cuda, name, bad_value, head_dim):
    (rows, lens), heads = map(list, zip(*SERVED[name][0], strict=True)), SERVED[name][1]
    case = random_case(torch.bfloat16, lens, rows, heads, head_dim)
    if bad_value:
        case.v[torch.arange(len(lens)), 0, ints(lens) - 1, 3] = NAN
    want, paged = case.run(schedule="whole"), case.paged(16, tokens_first=True)
    for schedule in (None, *case.schedules()):
        assert_same_bits(paged.run(schedule=schedule), want, f"with schedule {schedule}")


def test_a_full_tree_across_a_tile_edge(device, dtype):
    case = random_case(dtype, [1024 + 40], 64, parents=ints([random_parents(random.Random(0), 64)]), window=500)
    check_accuracy(case)
    check_promise(case, steps=64)


def test_a_long_ragged_sequence_beside_a_tree_is_a_chain(device, dtype):
    case = random_case(dtype, [200, 90], [100, 4], parents=ints([[*range(-1, 99), -1, 0, 0, 1]]))
    check_accuracy(case)


@pytest.mark.parametrize("heads", [(1, 1), (8, 2)])
def test_ragged_rows_are_found_in_even_and_uneven_batches(device, heads):
    """The kernels look first where an even batch would have a row, and search only if it is not there."""
    for counts in [*itertools.product((0, 1, 9), repeat=3), (1,) * 20, (5,) * 7, (1,) * 9 + (0,) + (1,) * 9]:
        case = random_case(torch.bfloat16, [20] * len(counts), list(counts), heads, 16)
        out, _ = case.run()
        for sequence in range(len(counts)):
            assert_same_bits(out[case.rows_of(sequence)], case.alone(sequence).run()[0], f"with {counts}")


def test_one_long_sequence_among_many_short_ones(device):
    lens = [70] * 50 + [9000] + [1, 200] * 10 + [5000]
    case = random_case(torch.bfloat16, lens, 2)
    result = case.run()
    assert_same_bits(case.run(schedule="whole"), result)
    for sequence in (0, 50, 71):
        assert_same_bits(case.alone(sequence).run(), [part[None, sequence] for part in result])


@pytest.mark.parametrize("page_size", [1, 16, 24, 256])
@pytest.mark.parametrize("tokens_first", [False, True])
def test_page_sizes(device, dtype, page_size, tokens_first):
    case = random_case(dtype, [page_size - 1, page_size, page_size + 1, 3 * page_size + 70], 2)
    assert_same_bits(case.paged(page_size, tokens_first).run(), case.run())


@pytest.mark.parametrize("bad", [NAN, INF, 60000.0])
@pytest.mark.parametrize("length", [4, 66, 1090])
@pytest.mark.parametrize("tree", [False, True])
def test_a_later_draft_row_never_reaches_an_earlier_one(device, dtype, bad, length, tree):
    case = random_case(dtype, [length], 4, **({"parents": ints([[-1, 0, 0, 1]])} if tree else {}))
    case.v[:, :, length - 1, ::2] = bad
    case.k[:, 1, length - 1] = bad
    check_promise(case)
    out, _ = case.run()
    assert out[:, :, :3].isfinite().all()
    assert out[:, :4, 3, 1::2].isfinite().all()
    assert bool(out[:, :, 3, ::2].isfinite().any()) == (bad == 60000)


def test_a_key_behind_one_rows_window_does_not_reach_it(device, dtype):
    case = random_case(dtype, [150], 40, window=20)
    poison(case.v[:, :, 100])
    check_promise(case)
    assert case.run()[0].isnan().flatten(3).any(3)[0, 0].tolist() == [True] * 10 + [False] * 30


def test_a_rolling_cache_has_the_full_caches_bits(device, dtype):
    case = random_case(dtype, [1500], 3, window=300, alibi_slopes=torch.rand(8) / 100)
    rolled = replace(case.map_tokens(lambda cache: cache[:, :, 1111:]), lens=[1500 - 1111])
    assert_same_bits(rolled.run(key_starts=ints([-1111])), case.run())


def test_sharding_by_head_changes_nothing(device, dtype):
    case = random_case(dtype, [1300, 90], 3, (16, 4))
    shard = Case(case.q[:, 5:7], case.k[:, 1:2], case.v[:, 1:2], case.lens)
    assert_same_bits(shard.run(), [part[:, 5:7] for part in case.run()])


@pytest.mark.parametrize("float8", [None, "token"])
def test_strides_and_alignment_change_nothing(device, dtype, float8):
    case = random_case(dtype, [300], 4, (32, 8), 128, float8)
    want = case.run()
    fused = torch.randn(4, 6144).to(dtype)
    q = fused[None, :, :4096].unflatten(2, (32, 128)).transpose(1, 2).copy_(case.q)
    transposed = case.map_tokens(lambda cache: cache.transpose(1, 2).contiguous().transpose(1, 2))
    lens = ints([300, 7], torch.int64)[::2]
    assert_same_bits(
        samebits.attention(q, transposed.k, transposed.v, lens, return_lse=True, **transposed.options), want
    )
    odd = replace(case.map_tokens(misaligned), q=misaligned(case.q))
    assert_same_bits(odd.run(out=misaligned(want[0] + NAN), lse=misaligned(want[1] + NAN)), want)
    shared = replace(
        case.map_tokens(lambda cache: cache.expand(3, *cache.shape[1:])), q=q.expand(3, -1, -1, -1), lens=[300] * 3
    )
    assert_same_bits([part[2:] for part in shared.run()], want)


def test_zeros_have_one_sign(device, dtype):
    case = random_case(dtype, [1, 70], 2)
    case.v[:, :, :70] = -0.0
    for schedule in case.schedules():
        assert_same_bits(case.run(schedule=schedule)[0], torch.zeros_like(case.q))


def test_subnormal_and_wide_ranging_values(device, dtype):
    case = random_case(dtype, [400], 70, head_dim=128)
    info = torch.finfo(dtype)
    case.v.mul_(torch.tensor([info.tiny / 4, info.tiny * 8, 1, 1000]).repeat(32))
    case.k.mul_(torch.tensor([info.tiny / 4, 1e-3, 1, 4]).repeat(32))
    check_promise(case)
