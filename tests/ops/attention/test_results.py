"""attention's results: known answers, and agreement with float64."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import samebits
from attention_cases import FLOAT8, Case, check_accuracy, poison, random_case
from support import INF, NAN, assert_accurate, assert_same_bits, ints


def mean_of_values(values, dtype, lens, rows=1, head_dim=16, **options):
    """With q = 0, attention is the mean of the visible rows of V. Here V's row j is all `values[j]`."""
    v = torch.tensor(values, dtype=torch.float32)[:, None].repeat(len(lens), 1, 1, head_dim).to(dtype)
    q = torch.zeros(len(lens), 1, rows, head_dim, dtype=dtype)
    return Case(q, torch.ones_like(v), v, lens, options)


def check_against_torch(dtype, heads, head_dim, rows, length):
    case = random_case(dtype, [length], rows, heads, head_dim)
    mask = torch.ones(rows, length, dtype=torch.bool).tril(length - rows)

    def sdpa(dtype):
        k, v = (cache[:, :, :length].repeat_interleave(heads[0] // heads[1], 1).to(dtype) for cache in (case.k, case.v))
        return scaled_dot_product_attention(case.q.to(dtype), k, v, mask)

    assert_accurate(case.run()[0], sdpa(torch.float64), sdpa(dtype))
    torch.testing.assert_close(case.exact()[0], sdpa(torch.float64))


@pytest.mark.parametrize(("rows", "length"), [(1, 1), (1, 64), (3, 65), (8, 1100), (70, 70), (5, 4100)])
def test_matches_float64(device, dtype, rows, length):
    check_against_torch(dtype, (8, 2), 128, rows, length)


@pytest.mark.parametrize("head_dim", [1, 46, 64, 72, 80, 96, 112, 192, 256, 257, 512])
def test_head_sizes(device, dtype, head_dim):
    check_against_torch(dtype, (12, 2), head_dim, 7, 65)


def test_every_head_size_copies_every_column(device, dtype):
    values = torch.randn(1, 1, 1, 512).to(dtype)
    for head_dim in range(1, 513):
        v = values[..., :head_dim].contiguous()
        assert_same_bits(samebits.attention(v, v, v), v)


@pytest.mark.parametrize("heads", [(28, 4), (40, 8), (9, 3), (64, 4), (71, 1), (5, 5)])
def test_group_sizes(device, dtype, heads):
    q_heads, kv_heads = heads
    v = (torch.arange(kv_heads) + 1)[None, :, None, None].repeat(1, 1, 33, 64).to(dtype)
    out = samebits.attention(torch.zeros(1, q_heads, 1, 64, dtype=dtype), v, v)
    assert (out == (torch.arange(q_heads) // (q_heads // kv_heads) + 1)[:, None, None]).all()


@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize("float8", [False, True])
def test_dead_slots_are_not_used(device, dtype, length, float8):
    k, v = (poison(torch.empty(1, 2, 200, 64, dtype=FLOAT8 if float8 else dtype)) for _ in "kv")
    for cache in (k, v):
        cache[:, :, 100 : 100 + length] = 2
    q = torch.zeros(1, 4, 1, 64, dtype=dtype)
    assert (samebits.attention(q, k[:, :, 100:], v[:, :, 100:], ints([length])) == 2).all()
    assert (samebits.attention(q, k, v, ints([100 + length]), window=length) == 2).all()
    assert (samebits.attention(q, k, v, ints([100 + length]), key_starts=ints([100])) == 2).all()


def test_empty_rows(device, dtype):
    case = random_case(dtype, [5, 0, 700, 0])
    for schedule in case.schedules():
        out, lse = case.run(schedule=schedule)
        assert_same_bits(out[1::2], torch.zeros_like(out[1::2]))
        assert (lse[1::2] == -INF).all()
        for sequence in (0, 2):
            assert_same_bits(case.alone(sequence).run(), (out[None, sequence], lse[None, sequence]))


def test_fewer_keys_than_rows(device, dtype):
    out, _ = mean_of_values([2, 4], dtype, [2], rows=4).run()
    assert out[0, 0, :, 0].tolist() == [0, 0, 2, 3]


def test_lengths_clamp_to_the_capacity(device, dtype):
    case = mean_of_values([1, 2, 3], dtype, [0] * 4)
    out = samebits.attention(case.q, case.k, case.v, ints([4, 2**40 + 1, -1, -(2**40) + 1], torch.int64))
    assert out[:, 0, 0, 0].tolist() == [2, 2, 0, 0]


@pytest.mark.parametrize(("window", "mean"), [(4, 7.5), (1, 9), (10, 4.5), (11, 4.5), (2**40, 4.5)])
def test_window_edge(device, dtype, window, mean):
    assert (mean_of_values(range(10), dtype, [10], window=window).run()[0] == mean).all()


@pytest.mark.parametrize(
    ("options", "means"),
    [
        ({}, [4.5, 4.5, 4.5]),
        ({"window_right": 0}, [3.5, 4, 4.5]),
        ({"window_right": 1}, [4, 4.5, 4.5]),
        ({"window_right": 1, "window": 2}, [7, 8, 8.5]),
        ({"window": 1}, [8, 8.5, 9]),
    ],
)
def test_without_causality(device, dtype, options, means):
    out, _ = mean_of_values(range(10), dtype, [10], rows=3, causal=False, **options).run()
    assert out[0, 0, :, 0].tolist() == means


def test_a_sink_is_one_more_logit(device, dtype):
    case = mean_of_values([6, 6], dtype, [2, 0], sinks=torch.tensor([math.log(4)]), softcap=0.5, scale=3.0)
    out, lse = case.run()
    torch.testing.assert_close(out[:, 0, 0, 0], torch.tensor([2, 0], dtype=dtype))
    torch.testing.assert_close(lse[:, 0, 0], torch.tensor([math.log(6), math.log(4)]))


def test_alibi_favours_near_keys(device, dtype):
    out, _ = mean_of_values([0, 3], dtype, [2], alibi_slopes=torch.tensor([math.log(2)])).run()
    torch.testing.assert_close(out, torch.full_like(out, 2))


def test_float16_range(device):
    case = mean_of_values([1, 3], torch.float16, [2], head_dim=128)
    assert (replace(case, q=case.q + 300, k=case.k * 300).run()[0] == 2).all()
    assert (mean_of_values([60000] * 4096, torch.float16, [4096]).run()[0] == 60000).all()


def test_tiny_token_scales_do_not_underflow_in_float16(device):
    v = torch.full((1, 1, 3, 16), 448.0).to(FLOAT8)
    q = torch.zeros(1, 1, 1, 16, dtype=torch.float16)
    assert (samebits.attention(q, v, v, v_scale=torch.full((1, 1, 3), 2.0**-27)) == 448 * 2.0**-27).all()


def test_every_float8_value_widens_exactly(device, dtype):
    v = torch.arange(256, dtype=torch.uint8).view(FLOAT8).view(1, 1, 1, 256)
    out = samebits.attention(torch.zeros(1, 1, 1, 256, dtype=dtype), torch.zeros_like(v), v)
    torch.testing.assert_close(out, v.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_a_page_outside_the_pool_reads_as_zeros(device, dtype):
    pool = torch.full((2, 1, 4, 16), 8, dtype=dtype)
    table = ints([[0, -1, 2, 2**32 + 1]], torch.int64)
    assert (samebits.attention(torch.zeros(1, 1, 1, 16, dtype=dtype), pool, pool, block_table=table) == 2).all()


def test_rows_that_no_sequence_owns_give_zeros(device, dtype):
    case = random_case(dtype, [9, 4, 70], rows=[4, 0, 9]).with_options(row_offsets=ints([2, 4, 4, 10]))
    for schedule in case.schedules():
        out, lse = case.run(schedule=schedule, out=case.q + NAN, lse=torch.full(case.q.shape[:-1], NAN))
        assert (out[0, :, [0, 1, 10, 11, 12]] == 0).all()
        assert (lse[0, :, [0, 1, 10, 11, 12]] == -INF).all()
    check_accuracy(case)
    no_sequences = samebits.attention(case.q, case.k[:0], case.v[:0], row_offsets=ints([0]), out=case.q + NAN)
    assert (no_sequences == 0).all()


def test_no_sequences_no_rows_and_no_keys(device):
    v = torch.randn(2, 1, 1, 8).bfloat16()
    assert samebits.attention(v[:0], v[:0], v[:0], ints([])).shape == (0, 1, 1, 8)
    assert samebits.attention(v[:2, :, :0], v[:2], v[:2]).shape == (2, 1, 0, 8)
    assert (samebits.attention(v[:2], v[:2, :, :0], v[:2, :, :0]) == 0).all()


def test_64_bit_offsets(device):
    # On the CPU, only the two pages that are touched take real memory.
    k, v = (torch.empty(131073, 16, 8, 128, dtype=torch.bfloat16).transpose(1, 2) for _ in "kv")
    k[0] = v[0] = 1
    threes, table = torch.full((1, 8, 16, 128), 3, dtype=torch.bfloat16), ints([[131072]])
    samebits.kv_write(k, v, threes, threes, ints([0]), block_table=table)
    assert (samebits.attention(threes[:, :, :1], k, v, block_table=table) == 3).all()
    assert (k[0] == 1).all()
    assert (v[0] == 1).all()


def test_merge_joins_disjoint_keys(device, dtype):
    case = random_case(dtype, [300, 100], rows=2, head_dim=72, causal=False)
    sinks = torch.randn(8)
    parts = [
        replace(case, lens=[100, 100]).run(sinks=sinks),
        case.run(key_starts=ints([100, 100])),
        (case.q + NAN, torch.full(case.q.shape[:-1], -INF)),
    ]
    outs, lses = zip(*parts, strict=True)
    out, lse = samebits.merge_attention(outs, lses)
    exact, exact_lse = samebits.reference.merge_attention([part.double() for part in outs], lses)
    assert_accurate(out, exact, exact.to(dtype))
    torch.testing.assert_close(lse, exact_lse)
    torch.testing.assert_close(
        exact, case.with_options(sinks=sinks).exact()[0], atol=4 * torch.finfo(dtype).eps + 1e-5, rtol=0
    )
    assert_same_bits(samebits.merge_attention(torch.stack(outs), torch.stack(lses)), (out, lse))
    assert_same_bits(samebits.merge_attention(outs[2:], lses[2:]), (torch.zeros_like(out), lses[2]))
