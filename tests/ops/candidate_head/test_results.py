import math
from dataclasses import replace

import pytest
import torch

import samebits
from head_support import FORMS, Head, integer_head, ladder, random_head, skip_float32_on_gpu
from samebits import reference
from support import INF, NAN, assert_same_bits, capture


def dirty_bytes(count):
    return torch.full((count,), 0xFF, dtype=torch.uint8)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rows", [1, 8, 9, 16, 17, 32, 33, 64, 65, 137])
def test_ids_at_the_edges_of_row_buckets(device, dtype, form, rows):
    skip_float32_on_gpu(device, dtype)
    integer_head(rows, 88, 2051 if device.type == "cpu" else 40_009, 80, 24, dtype, form).assert_matches_reference()


@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize(
    ("vocab", "candidates"),
    [(1, 1), (7, 7), (127, 8), (128, 9), (129, 129), (256, 256), (257, 256), (4099, 1), (16_897, 33), (50_257, 256)],
)
def test_ids_at_awkward_vocabularies(device, rows, vocab, candidates):
    integer_head(rows, 24, vocab, 16, candidates).assert_matches_reference()


@pytest.mark.parametrize("candidates", [64, 256])
def test_the_largest_vocabulary(device, candidates):
    integer_head(2, 16, 1 << 20, None, candidates).assert_matches_reference()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rows", [2, 20, 64])
@pytest.mark.parametrize(("width", "rank"), [(16, 16), (136, 48), (272, 272), (1040, None), (2336, None), (8200, 32)])
def test_ids_at_awkward_widths(device, form, rows, width, rank):
    vocab = 300 if device.type == "cpu" else 35_001
    integer_head(rows, width, vocab, rank, 20, torch.bfloat16, form).assert_matches_reference()


@pytest.mark.parametrize("form", FORMS[1:])
@pytest.mark.parametrize("rows", [12, 29, 64])
def test_ids_where_many_rows_find_their_floors_without_a_pilot(cuda, form, rows):
    head = integer_head(rows, 1296, 150_001, None, 40, torch.bfloat16, form)
    assert head.plan().buckets[-1].pilot_tiles == 0
    head.assert_matches_reference()


@pytest.mark.parametrize("width", [72, 2120, 8200])
def test_the_projection_has_linears_bits(cuda, width):
    head = random_head(20, width, 3001, 48, 256)
    head.up = head.up[:1].repeat(len(head.up), 1).where(torch.rand(head.up.shape) < 0.98, head.up)
    projected = Head(samebits.linear(head.hidden, head.down), None, head.up, head.up, 256)
    for rows in (slice(0, 1), slice(3, 11), slice(0, 20)):
        assert torch.equal(head.rows(rows).run()[0].sort()[0], projected.rows(rows).run()[0].sort()[0])


@pytest.mark.parametrize("form", FORMS)
def test_accuracy_on_random_inputs(device, dtype, form):
    skip_float32_on_gpu(device, dtype)
    head = random_head(11, 1096, 3001, 144, 64, dtype, form)
    head.hidden, head.down = (head.hidden * 16).round() / 16, (head.down * 256).round() / 256  # s rounds one way
    ids, log_probs = head.run()
    ids = ids.long()

    scores = reference.linear(head.hidden, head.down).double() @ reference.dequantize_up(head.up, head.up_scale).T
    assert (scores.gather(1, ids).amin(1) >= scores.scatter(1, ids, -INF).amax(1) - 1e-4).all()
    assert all(len(set(row)) == 64 for row in ids.tolist())
    exact = (head.hidden.double() @ head.lm_head.double().T).gather(1, ids).log_softmax(1)
    assert (log_probs - exact).abs().max() < 1e-5
    assert (log_probs.diff() <= 0).all()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_row_has_the_same_bits_alone_and_among_others(device, dtype, form):
    head = random_head(70, 520, 3001 if device.type == "cpu" else 60_013, 96, 64, dtype, form)
    # Rows of `up` that nearly tie, so that one changed bit of a score changes the shortlist.
    head.up = head.up[:1].repeat(len(head.up), 1).where(torch.rand(head.up.shape) < 0.98, head.up)
    head.hidden[5], head.hidden[6] = NAN, 0
    ids, log_probs = head.run()
    for rows in [slice(0, 1), slice(69, 70), slice(3, 11), slice(7, 16), slice(20, 52), slice(6, 70), slice(1, 70, 3)]:
        assert_same_bits(head.rows(rows).run(), (ids[rows], log_probs[rows]), f"in rows {rows}")


@pytest.mark.parametrize("rows", [5, 64])
@pytest.mark.parametrize("form", FORMS)
def test_every_rung_of_the_ladder_gives_the_same_bits(device, rows, form):
    head = random_head(rows, 64, 6007 if device.type == "cpu" else 70_001, 32, 40, form=form)
    want, plans = head.run(), ladder(head.plan)
    assert len(plans) >= 6
    for plan in plans:
        workspace = dirty_bytes(plan.workspace_bytes + 64)
        assert_same_bits(head.run(workspace=workspace[:-64]), want, f"under {plan}")
        assert (workspace[-64:] == 0xFF).all()


def test_one_byte_under_the_least_workspace_is_refused(device):
    head = integer_head(12, 32, 999, 16, 8)
    least = head.plan().min_workspace_bytes
    head.assert_matches_reference(workspace=dirty_bytes(least))
    with pytest.raises(RuntimeError, match=f"candidate_head: workspace needs {least} bytes, got {least - 1}"):
        head.run(workspace=dirty_bytes(least - 1))


def crowded_head(rows, dtype=torch.float16):
    """Token i scores 1 + i * 2^-20."""
    ids, up = torch.arange(20_000), torch.zeros(20_000, 16)
    up[:, 0], up[:, 1], up[:, 2] = 1, ids // 128 / 8, ids % 128 / 1024
    hidden = torch.tensor([1, 2**-10, 2**-10] + [0] * 13).repeat(rows, 1)
    return Head(hidden.to(dtype), torch.eye(16, dtype=dtype), up.to(dtype), up.to(dtype), 64)


@pytest.mark.parametrize("rows", [1, 9, 64])
def test_crowded_scores(device, dtype, rows):
    skip_float32_on_gpu(device, dtype)
    head = crowded_head(rows, dtype)
    assert head.run()[0].tolist() == [list(range(19_999, 19_935, -1))] * rows
    head.hidden.zero_()
    ids, log_probs = head.run()
    assert ids.tolist() == [list(range(64))] * rows
    torch.testing.assert_close(log_probs, torch.full((rows, 64), -math.log(64)))


@pytest.mark.parametrize("rows", [2, 34])
@pytest.mark.parametrize("order", ["ascending", "descending", "every 32nd", "clumps"])
def test_sorted_and_clumped_scores_on_every_rung(device, rows, order):
    head = crowded_head(rows)
    ids = torch.arange(20_000)
    places = {"ascending": ids, "descending": -ids, "every 32nd": -(ids % 32), "clumps": ids % 1500}[order]
    head.up = head.up[places.argsort(stable=True).argsort()]
    head.hidden[1::2] *= -1
    want = head.run(reference.candidate_head)[0]
    for plan in ladder(head.plan):
        assert torch.equal(head.run(workspace=dirty_bytes(plan.workspace_bytes))[0], want), plan


def test_zeros_of_both_signs_tie(device):
    head = integer_head(1, 16, 500, None, 10, form="int8")
    head.up.zero_()  # times scales of both signs
    head.lm_head.zero_()[::2] = -0.0
    assert head.run()[0].tolist() == [list(range(10))]


@pytest.mark.parametrize("rows", [1, 9])
def test_nan_scores_rank_below_minus_infinity(device, rows):
    up = torch.zeros(30_000, 16, dtype=torch.float16)
    up[:, 0] = NAN
    up[[29_999, 700, 12_345], 0] = torch.tensor([-INF, INF, -5], dtype=torch.float16)
    head = Head(torch.ones(rows, 16, dtype=torch.float16), None, up, torch.zeros_like(up), 5)
    assert head.run()[0].tolist() == [[0, 1, 700, 12_345, 29_999]] * rows
    assert replace(head, candidates=2).run()[0].tolist() == [[700, 12_345]] * rows
    head.assert_matches_reference()


def test_non_finite_logits_sort_last(device):
    lm_head = torch.zeros(6, 16, dtype=torch.float16)
    lm_head[:, 0] = torch.tensor([INF, 1, NAN, -INF, 1, -60_000])
    head = Head(torch.ones(2, 16, dtype=torch.float16), None, torch.zeros_like(lm_head), lm_head, 6)
    head.hidden[1] = NAN
    ids, log_probs = head.run()
    assert ids.tolist() == [[1, 4, 5, 0, 2, 3], [0, 1, 2, 3, 4, 5]]
    want = [[-math.log(2), -math.log(2), -60_001 - math.log(2)] + [-INF] * 3, [-INF] * 6]
    torch.testing.assert_close(log_probs, torch.tensor(want))


@pytest.mark.parametrize("form", FORMS)
def test_views_give_the_bits_of_contiguous_copies(device, form):
    def inside_poison(tensor):
        if tensor is None:
            return None
        buffer = tensor.new_empty(len(tensor), 3, *tensor.shape[1:])
        buffer.view(torch.uint8).fill_(0xFF)
        return buffer[:, 1].copy_(tensor)

    head = random_head(10, 104, 2500, 96, 17, form=form)
    views = {name: inside_poison(value) for name, value in vars(head).items() if name != "candidates"}
    ids, log_probs = torch.full((10, 20), -7, dtype=torch.int32), torch.full((10, 20), -7.0)
    replace(head, **views).run(out=(ids[:, 1:18], log_probs[:, 1:18]))
    assert_same_bits((ids[:, 1:18], log_probs[:, 1:18]), head.run())
    assert all((out[:, [0, 18, 19]] == -7).all() for out in (ids, log_probs))


@pytest.mark.parametrize("rows", [2, 20])
def test_one_row_of_up_may_stand_for_all(device, rows):
    """A stride of 0 is beyond tensor copies, so this is also the loader that GPUs before SM90 use."""
    head = integer_head(rows, 96, 40_000, 80, 12, form="int8")
    replace(
        head, up=head.up[:1].expand(40_000, -1), up_scale=torch.randint(-999, 999, (40_000,)).half() / 64
    ).assert_matches_reference()


def test_no_rows(device):
    ids, log_probs = integer_head(0, 32, 99, 16, 5).run()
    assert (ids.shape, ids.dtype, log_probs.shape, log_probs.dtype) == ((0, 5), torch.int32, (0, 5), torch.float32)


@pytest.mark.parametrize("form", FORMS)
def test_cpu_threads_and_instruction_sets_agree(monkeypatch, form):
    head = random_head(9, 1064, 700, 1040, 30, torch.bfloat16, form)
    want, threads = head.run(), torch.get_num_threads()
    monkeypatch.setenv("SAMEBITS_CPU_ISA", "portable")
    torch.set_num_threads(3)
    try:
        assert_same_bits(head.run(), want)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("rows", [1, 70])
def test_graph_replay_allocates_nothing_and_reads_fresh_inputs(cuda, rows):
    head = random_head(rows, 512, 50_000, 128, 64)
    out, workspace = head.run(), dirty_bytes(head.plan().workspace_bytes)
    source = head.hidden.clone()

    def step():
        samebits.rmsnorm(source, head.lm_head[0], out=head.hidden)  # still running when the head's kernels start
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        head.run(out=out, workspace=workspace)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before

    step()
    graph = capture(step)
    random_head(64, 512, 90_000, 256, 256).run()
    canaries = [dirty_bytes(1 << 20) for _ in range(32)]
    for _ in range(20):
        source.normal_()
        graph.replay()
        assert_same_bits(out, head.run())
    assert all((canary == 0xFF).all() for canary in canaries)
