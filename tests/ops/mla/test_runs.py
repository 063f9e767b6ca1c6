"""MLA's promise where one run of tiles ends and the next begins.

On a GPU, dense runs hold 256 keys up to key 2,048, then 512 up to 16,384, then 1,024. Sparse ones hold 256, and the
extra cache starts its own. The CPU's runs end at all those places too, and its lanes wrap round at 8,192 keys.
"""

import pytest
import torch

from mla_cases import check_accuracy, check_promise, dense_case, sparse_case
from support import assert_same_bits, ints


def long_case(dtype, lens, rows, heads, form="plain", **options):
    """Long sequences, which all draw their pages from a small pool."""
    case = dense_case(dtype, [64] * 23, 1, 1, form).map_tokens(lambda tokens: tokens[:, :64])
    q = torch.randn(len(lens), heads, rows, case["q"].shape[3]).to(dtype)
    table = torch.randint(23, (len(lens), max(lens) // 64 + 1)).int()
    return case.changed(q=q, seq_lens=ints(lens), block_table=table, **options)


@pytest.mark.parametrize("edge", [256, 2048, 2560, 8192, 16384, 17408])
def test_verify_rows_across_the_end_of_a_run(device, dtype, edge):
    case = long_case(dtype, [edge + 2], 4, 5)
    check_accuracy(case)
    check_promise(case, steps=4)


@pytest.mark.parametrize("form", ["plain", "584 bytes"])
def test_a_skewed_batch(device, form):
    heads = 70 if device.type == "cuda" else 3
    case = long_case(torch.bfloat16, [3, 17409, 0, 257, 2049, 64, 8193, 2048], 2, heads, form)
    check_accuracy(case)
    check_promise(case)


@pytest.mark.parametrize("heads", [16, 24, 128])
def test_a_large_batch_has_the_bits_of_its_sequences_alone(cuda, heads):
    """On Hopper, the batch and a sequence alone have other row tiles, and with 128 heads other kernels."""
    lens = [17409, 2049, *torch.randint(1, 5000, (138,)).tolist()]
    case = long_case(torch.bfloat16, lens, 1, heads)
    result = case.run()
    for way in case.ways():
        assert_same_bits(case.run(**way), result, f"with {way}")
    for sequence in range(0, len(lens), 23):
        alone = case.alone(sequence)
        check_accuracy(alone)
        assert_same_bits(alone.run(), [part[sequence : sequence + 1] for part in result], f"for sequence {sequence}")


def test_a_pool_too_small_for_every_partial_changes_no_bit(cuda):
    case = long_case(torch.bfloat16, [70000, 66000], 8, 128)
    assert case.plan().workspace_bytes > 127e6
    for way in case.ways():
        assert_same_bits(case.run(**way), case.run(), f"with {way}")


@pytest.mark.parametrize("window", [1, 2, 1026, 2050, 7170])
def test_a_window_that_leaves_the_first_runs_empty(device, window):
    case = long_case(torch.bfloat16, [8194, 1026], 3, 5, window=window)
    check_accuracy(case)
    check_promise(case)


def as_sparse(case):
    """The keys of one contiguous sequence, in their order, with the last 300 in the extra cache."""
    slots = torch.arange(int(case["seq_lens"])).expand(1, case["q"].shape[2], -1)
    return case.changed(indices=slots[..., :-300], extra_cache=case["kv_cache"], extra_indices=slots[..., -300:])


def check_dense_and_sparse(case):
    for each in (case, as_sparse(case)):
        check_accuracy(each)
        check_promise(each, steps=1)


# For each 256 keys, how many steps their scores lie below the highest.
SLOPES = {"rising": [6, 5, 4, 3, 2, 1, 0], "falling": [0, 1, 2, 3, 4, 5, 6], "up and down": [1, 4, 0, 3, 1, 0, 2]}


@pytest.mark.parametrize("slope", SLOPES)
@pytest.mark.parametrize("step", [30, 100], ids=["2^43", "2^144"])
def test_weights_far_apart_between_runs(device, dtype, slope, step):
    case = dense_case(dtype, [1700], 2, 4, scale=1 / 16)
    case["q"][..., -1] = 16
    case["kv_cache"][0, :, -1] = -step * ints(SLOPES[slope]).repeat_interleave(256)[:1705]
    check_dense_and_sparse(case)


@pytest.mark.parametrize("place", [3, 700, 1690], ids=["first run", "middle run", "last run"])
@pytest.mark.parametrize("sign", [1, -1], ids=["one high key", "a low run"])
def test_scores_of_two_to_the_fortieth(device, dtype, place, sign):
    case = dense_case(dtype, [1700], 2, 4, scale=2.0**10)
    case["q"].mul_(2**-14)[..., -1] = 2**15
    case["kv_cache"][..., -1] = 0
    keys = place if sign > 0 else slice(place // 512 * 512, place // 512 * 512 + 512)
    case["kv_cache"][0, keys, -1] = sign * 2**15
    check_dense_and_sparse(case)


def test_weighted_sums_that_are_subnormal(device, dtype):
    case, tiny = dense_case(dtype, [1700], 2, 4, scale=0.2), torch.finfo(dtype).tiny
    case["kv_cache"][..., :512] *= tiny
    for each in (case, as_sparse(case)):
        assert 0 < each.run()[0].double().abs().median() < tiny
        check_promise(each, steps=1)


@pytest.mark.parametrize("form", ["plain", "656 bytes", "584 bytes"])
def test_counts_and_gaps_that_leave_whole_runs_empty(device, form):
    case = sparse_case(torch.bfloat16, 6, 1600, 1, 5, form, extra=(form, 600))
    case["indices"][0, :, 512:1024] = case["indices"][1, :, :512] = case["extra_indices"][2, :, :512] = -1
    counts, extra_counts = [1600, 513, 0, 256, 257, 0], [600, 0, 513, 1, 512, 0]
    case = case.changed(index_counts=ints(counts), extra_index_counts=ints(extra_counts))
    check_accuracy(case)
    check_promise(case)
    for sequence, widths in enumerate(zip(counts, extra_counts, strict=True)):
        alone = case.alone(sequence)
        cut = {name: alone[name][..., :width] for name, width in zip(("indices", "extra_indices"), widths, strict=True)}
        unpadded = alone.changed(**cut, index_counts=None, extra_index_counts=None)
        for way in unpadded.ways():
            assert_same_bits(unpadded.run(**way), alone.run(), f"for {widths} indices, with {way}")


@pytest.mark.parametrize("width", [512, 513, 2048, 8200])
def test_the_width_of_the_indices_changes_no_bit(device, width):
    case = sparse_case(torch.bfloat16, 1, 500, 1, 5, "584 bytes", extra=("584 bytes", 300))
    for name in ("indices", "extra_indices"):
        wider = case.changed(**{name: torch.nn.functional.pad(case[name], (0, width - case[name].shape[2]), value=-1)})
        for way in wider.ways():
            assert_same_bits(wider.run(**way), case.run(), f"with wider {name} and {way}")
