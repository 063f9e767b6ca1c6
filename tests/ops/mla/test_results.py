"""mla_attention's results, and its promise under each feature."""

import math
import random

import pytest
import torch

import samebits
from attention_cases import FLOAT8
from mla_cases import (
    COLUMNS,
    FORMATS,
    TOKEN_ARGUMENTS,
    MlaCase,
    check_accuracy,
    check_promise,
    columns_of,
    dense_case,
    empty_cache,
    formats_of,
    relaid,
    sparse_case,
)
from support import INF, NAN, assert_same_bits, bits, ints, misaligned


def check(case):
    check_accuracy(case)
    check_promise(case)


def with_float8_queries(case, scale_shape):
    return case.changed(q=case["q"].to(FLOAT8), q_scale=torch.rand(scale_shape) + 0.5)


def with_positions(case):
    names = [name for name in ("indices", "extra_indices") if name in case.arguments]
    return case.changed(
        **{n.replace("indices", "index_positions"): torch.randint(-3, 210, case[n].shape) for n in names}
    )


@pytest.mark.parametrize("heads", [1, 8, 16, 20, 128])
def test_any_head_count(device, dtype, heads):
    check(dense_case(dtype, [70], heads=heads))
    check(sparse_case(dtype, 1, 70, heads=heads))


@pytest.mark.parametrize("columns", COLUMNS, ids=str)
def test_key_sizes(device, dtype, columns):
    check(dense_case(dtype, [900, 65], 2, 20, columns=columns))


@pytest.mark.parametrize("form", FORMATS)
def test_cache_formats(device, dtype, form):
    check(dense_case(dtype, [900, 64], 2, 12, form))
    check(sparse_case(dtype, 2, 600, 2, 12, form))


DENSE_OPTIONS = {
    "full": lambda: {"causal": False},
    "window": lambda: {"window": 500},
    "short window": lambda: {"window": 3},
    "window over several runs": lambda: {"window": 900},
    "sinks": lambda: {"sinks": torch.randn(6) + 5},
    "key starts": lambda: {"key_starts": ints([70, 3, 0, 0])},
    "rolling": lambda: {"key_starts": ints([-1000, -3, 0, 0])},
}


@pytest.mark.parametrize("name", DENSE_OPTIONS)
@pytest.mark.slow
def test_dense_options(device, dtype, name):
    check(dense_case(dtype, [2000, 386, 2, 0], 4, 6, **DENSE_OPTIONS[name]()))


def test_lengths_may_leave_the_new_rows_out(device, dtype):
    case = dense_case(dtype, [700, 65, 9], [3, 0, 9])
    shorter = case.changed(seq_lens=ints([697, 65, 0]), lens_include_rows=False)
    assert_same_bits(shorter.run(), case.run())
    check(shorter)


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_ragged_rows(device, dtype, sparse):
    rows = [1, 0, 23, 4]
    case = (
        with_positions(sparse_case(dtype, 4, 300, rows, 5)) if sparse else dense_case(dtype, [500, 9, 400, 2], rows, 5)
    )
    check(case)
    unowned = case.changed(row_offsets=ints([2, 3, 3, 20, 22]), sinks=torch.randn(5))
    check(unowned)
    assert (unowned.run()[0][:, :, [0, 1, 22, 27]] == 0).all()


@pytest.mark.parametrize("scale_shape", [(1,), (2, 3), (2, 20, 3)], ids=["shared", "token", "head"])
def test_float8_queries(device, dtype, scale_shape):
    check(with_float8_queries(dense_case(dtype, [500, 64], 3, 20, "token scales"), scale_shape))


def test_float8_queries_take_the_caches_type(device, dtype):
    for form, want in (("plain", dtype), ("token scales", dtype), ("656 bytes", torch.bfloat16)):
        assert (
            samebits.mla_attention(**with_float8_queries(dense_case(dtype, [5], form=form), ()).arguments).dtype == want
        )


SPARSE_OPTIONS = {
    "counts": lambda case: case.changed(index_counts=ints([257, 0]), extra_index_counts=ints([1, 300])),
    "row counts": lambda case: case.changed(index_counts=ints([[64, 600, 0], [5, 9999, -2]])),
    "positions": with_positions,
    "window": lambda case: with_positions(case).changed(window=90, seq_lens=ints([200, 2])),
    "full": lambda case: with_positions(case).changed(causal=False, seq_lens=ints([100, 0])),
    "sinks": lambda case: case.changed(sinks=torch.randn(20) + 5),
    "int64": lambda case: case.changed(indices=case["indices"].long().where(case["indices"] != 3, 2**32 + 3)),
}


@pytest.mark.parametrize("name", SPARSE_OPTIONS)
def test_sparse_options_over_two_caches(device, dtype, name):
    check(SPARSE_OPTIONS[name](sparse_case(dtype, 2, 600, 3, 20, "656 bytes", extra=("plain", 300))))


@pytest.mark.parametrize(
    ("form", "extra"), [("584 bytes", "584 bytes"), ("584 bytes", "token scales"), ("plain", "584 bytes")]
)
def test_either_cache_may_have_584_byte_tokens(device, dtype, form, extra):
    case = sparse_case(dtype, 2, 200, 2, 20, form, (512, 0), (extra, 130), sinks=torch.randn(20) + 5)
    check(case.changed(index_counts=ints([130, 0]), extra_index_counts=ints([65, 128])))


def statistics_case(dtype, sparse):
    """With a row that has no keys, and rows that no sequence owns. Some sinks are above every score."""
    rows, options = [2, 1, 3], {"sinks": torch.tensor([-INF, -3, 2, 9, 40, 1e30])}
    if sparse:
        case = sparse_case(dtype, 3, 1100, rows, 6, "584 bytes", extra=("plain", 70), **options)
        case = case.changed(index_counts=ints([1100, 0, 3]), extra_index_counts=ints([70, 0, 64]))
    else:
        case = dense_case(dtype, [1100, 0, 70], rows, 6, **options)
    return case.changed(row_offsets=ints([1, 2, 3, 5]))


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_max_logits(device, dtype, sparse):
    case = statistics_case(dtype, sparse)
    got, exact = torch.full((1, 6, 6), NAN), torch.full((1, 6, 6), NAN, dtype=torch.float64)
    assert_same_bits(case.run(max_logits=got), case.run())
    case.exact(round_cache=got.is_cuda, max_logits=exact)
    torch.testing.assert_close(got.double(), exact, atol=2e-5, rtol=1e-6)
    assert (got[0] == -INF).all(0).tolist() == [True, False, True, False, False, True]
    for way in case.ways():
        strided = torch.full((1, 6, 6), NAN).transpose(1, 2)
        case.run(max_logits=strided, **way)
        assert_same_bits(strided, got, f"with {way}")
    alone = torch.full((1, 3, 1), NAN)
    case.alone(0).part(heads=slice(3, 6)).run(max_logits=alone)
    assert_same_bits(alone, got[:, 3:, 1:2])


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_the_lse_may_omit_the_sink(device, dtype, sparse):
    case = statistics_case(dtype, sparse)
    want = case.run()[0], case.changed(sinks=None).run()[1]
    for way in case.ways():
        assert_same_bits(case.run(lse_omits_sink=True, **way), want, f"with {way}")
    check_accuracy(case.changed(lse_omits_sink=True))


def test_padding_the_indices_changes_no_bit(device, dtype):
    case = sparse_case(dtype, 2, 300, extra=("float8", 100))
    wider = {name: torch.nn.functional.pad(case[name], (0, 900), value=-1) for name in ("indices", "extra_indices")}
    assert_same_bits(case.changed(**wider).run(), case.run())


@pytest.mark.parametrize("seed", range(16))
def test_drawn_combinations(device, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype, form = rng.choice([torch.float16, torch.bfloat16, torch.bfloat16, torch.float32]), rng.choice(FORMATS)
    columns = rng.choice(columns_of(form))
    heads, batch = rng.choice([1, 3, 16, 33, 70]), rng.randint(1, 3)
    rows = rng.choice([1, 2, 5, [rng.randint(1, 4) for _ in range(batch)]])
    if seed % 2:
        extra = rng.choice([None, (rng.choice(formats_of(columns)), rng.randint(1, 400))])
        case = with_positions(sparse_case(dtype, batch, rng.randint(1, 700), rows, heads, form, columns, extra))
    else:
        case = dense_case(dtype, [rng.randint(0, 1500) for _ in range(batch)], rows, heads, form, columns)
    options = {"window": rng.randint(1, 900), "sinks": torch.randn(heads), "causal": False}
    case = case.changed(**{name: value for name, value in options.items() if rng.random() < 0.35})
    check(with_float8_queries(case, case["q"].shape[:-1]) if rng.random() < 0.3 else case)


@pytest.mark.parametrize(
    ("lens", "heads"),
    [([9000, 40, 700], 16), ([13000], 70), ([1300] * 70, 128), ([3000] + [100, 400, 0] * 60, 4)],
    ids=["long", "many runs", "last wave", "skewed"],
)
def test_more_work_than_blocks(cuda, lens, heads):
    case = dense_case(torch.bfloat16, lens, 1, heads)
    result = case.run()
    for way in case.ways():
        assert_same_bits(case.run(**way), result, f"with {way}")
    for sequence in (0, len(lens) // 2, len(lens) - 1):
        check_accuracy(case.alone(sequence))
        assert_same_bits(case.alone(sequence).run(), [part[sequence : sequence + 1] for part in result])


def mean_of_rows(dtype, values, rows=1, **options):
    """With q = 0 a row's result is the mean of the keys that it sees. Key j is all values[j]."""
    cache = torch.tensor(values, dtype=dtype)[None, :, None].repeat(1, 1, 576)
    q = torch.zeros(1, 4, rows, 576, dtype=dtype)
    arguments = {"q": q, "kv_cache": cache, "scale": 1.0, "value_dim": 512, "seq_lens": ints([len(values)])}
    return MlaCase(dtype, arguments | options)


@pytest.mark.parametrize(
    ("indices", "mean", "count"),
    [([2, -1, 6, -1], 4, 2), ([-1] * 4, 0, 0), ([2, 2, 8, -1], 4, 3), ([2, 10, 6, -1], 4, 2)],
)
def test_skipped_and_repeated_indices(device, dtype, indices, mean, count):
    out, lse = mean_of_rows(dtype, list(range(10)), indices=ints([[indices]])).run()
    assert (out == mean).all()
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(count) if count else -INF))


@pytest.mark.parametrize(("window", "mean"), [(4, 7.5), (1, 9), (10, 4.5), (11, 4.5)])
def test_window_edges(device, dtype, window, mean):
    assert (mean_of_rows(dtype, list(range(10)), window=window).run()[0] == mean).all()


def test_float16_range(device):
    assert (mean_of_rows(torch.float16, [60000] * 4096).run()[0] == 60000).all()
    case = mean_of_rows(torch.float16, [299, 300])
    assert (case.changed(q=case["q"] + 300).run()[0] == 300).all()


@pytest.mark.parametrize("length", [4, 64, 130, 387])
@pytest.mark.parametrize("value", [NAN, INF, -INF, "largest"])
def test_a_later_rows_key_never_reaches_an_earlier_row(device, dtype, length, value):
    case = dense_case(dtype, [length], 4, 20)
    case["kv_cache"][0, length - 2, 5:200:64] = torch.finfo(dtype).max if value == "largest" else value
    for way in case.ways():
        out, lse = case.run(**way)
        assert out[:, :, :2].isfinite().all()
        assert value == "largest" or out[:, :, 2:].isfinite().all(-1).logical_not().all()
        for row in range(4):
            assert_same_bits(case.decode_step(row).run(), (out[:, :, row : row + 1], lse[:, :, row : row + 1]), way)


def test_one_heads_nan_stays_in_that_head(device, dtype):
    for case in (dense_case(dtype, [500], 2, 20), sparse_case(dtype, 1, 300, 2, 20)):
        want = case.run()[0]
        case["q"][0, 3, 1, 7] = want[0, 3, 1] = NAN
        torch.testing.assert_close(case.run()[0], want, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("form", FORMATS)
def test_strides_and_alignment_change_no_bit(device, dtype, form):
    for case in (dense_case(dtype, [450, 64], 2, 5, form), sparse_case(dtype, 2, 100, 2, 5, form)):
        want = case.run()
        cache = {name: case[name] for name in TOKEN_ARGUMENTS if name in case.arguments and case[name].ndim > 1}
        moved = case.changed(**relaid(cache, lambda parts: {name: misaligned(part) for name, part in parts.items()}))
        moved = moved.changed(q=misaligned(case["q"]), seq_lens=case["seq_lens"].repeat(2, 1).T.contiguous()[:, 0])
        if "indices" in case.arguments:
            moved = moved.changed(indices=case["indices"].permute(2, 1, 0).contiguous().permute(2, 1, 0))
        assert_same_bits(moved.run(out=misaligned(want[0]).fill_(NAN)), want)
        tokens_first = case["q"].transpose(1, 2).contiguous().transpose(1, 2)
        assert_same_bits(case.run(q=tokens_first), want)


def test_a_page_outside_the_pool_reads_as_zeros(device, dtype):
    case = dense_case(dtype, [200]).paged(64)
    case["block_table"][0, 1::2] = ints([-1, 999])
    check_accuracy(case)


def test_no_sequences_no_rows_and_no_keys(device, dtype):
    for batch, rows, capacity, topk in [(0, 1, 8, None), (2, 0, 8, None), (2, 1, 0, None), (2, 1, 8, 0), (2, 1, 0, 3)]:
        indices = None if topk is None else torch.zeros(batch, rows, topk, dtype=torch.int32)
        q, cache = torch.ones(batch, 4, rows, 576, dtype=dtype), torch.ones(batch, capacity, 576, dtype=dtype)
        out, lse = samebits.mla_attention(q, cache, scale=1.0, indices=indices, return_lse=True)
        assert out.shape == (batch, 4, rows, 512)
        assert (bits(out) == 0).all()
        assert (lse == -INF).all()


def test_offsets_past_32_bits(device):
    pages = 2**32 // (64 * 576) + 2
    cache = torch.empty(pages, 64, 576, dtype=FLOAT8)
    cache[0] = empty_cache("float8", None, 1, 64)["kv_cache"]
    token, table = torch.full((1, 1, 576), 3.0).bfloat16(), ints([[pages - 1]])
    samebits.mla_write(cache, *token.split(512, -1), ints([0]), block_table=table)
    q = torch.zeros(1, 2, 1, 576).bfloat16()
    assert (samebits.mla_attention(q, cache, ints([1]), scale=1.0, block_table=table) == 3).all()
    assert (samebits.mla_attention(q, cache, scale=1.0, indices=table[None] * 64) == 3).all()
    assert (bits(cache[0]) == 0x7F).all()
