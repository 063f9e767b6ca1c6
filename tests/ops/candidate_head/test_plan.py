"""The planner, for devices that need not be present, and everything that the op refuses."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
import torch

import samebits
from cards import GPUS, H100, changed
from head_support import FORMS, integer_head, ladder
from samebits import DeviceFacts, plan_candidate_head, reference
from support import misaligned

DEVICES = GPUS | {
    "few SMs": changed(GPUS["RTX 3090"], sm_count=28, l2_bytes=3 << 20),
    "many SMs": changed(GPUS["B200"], sm_count=300),
}
LLAMA = (4096, 128_256, 256, 64)


@pytest.mark.parametrize("shape", [LLAMA, (4096, 151_936, 512, 64), (2048, 151_936, 128, 32)])
def test_workspace_is_small_and_stops_growing_at_64_rows(shape):
    plans = [plan_candidate_head(rows, *shape, device=H100) for rows in [*range(66), 10**6]]
    for sizes in ([plan.workspace_bytes for plan in plans], [plan.min_workspace_bytes for plan in plans]):
        assert sizes == sorted(sizes)
        assert sizes[64] == sizes[-1] < 16e6
    assert [bucket.rows for bucket in plans[-1].buckets] == [8, 16, 32, 64]


@pytest.mark.parametrize("facts", DEVICES.values(), ids=list(DEVICES))
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [LLAMA, (16, 1, 16, 1), (8192, 1 << 20, None, 256), (576, 49_152, 144, 256)])
def test_every_plan_fits_its_device(facts, form, shape):
    _, vocab, _, candidates = shape
    for plan in ladder(partial(plan_candidate_head, 64, *shape, quantize=form, device=facts)):
        assert plan.rows_per_pass == plan.buckets[-1].rows
        assert plan.min_workspace_bytes <= plan.workspace_bytes <= plan.preferred_workspace_bytes
        for bucket in plan.buckets:
            assert max(bucket.shared_bytes, plan.rescore_shared_bytes) <= facts.shared_bytes
            assert (bucket.blocks - 1) * bucket.slab < vocab <= bucket.blocks * bucket.slab
            assert bucket.capacity > candidates or bucket.capacity == bucket.slab
            assert 1 <= bucket.leaders <= bucket.capacity
            assert bucket.pilot_tiles <= bucket.blocks <= facts.sm_count
            assert bucket.workspace_bytes <= plan.workspace_bytes
            assert bucket.cluster_blocks * bucket.clusters_per_wave <= plan.rescore_blocks_per_wave


def test_the_ladder_gives_up_the_pilot_then_buffer_room_then_blocks():
    buckets = [plan.buckets[-1] for plan in ladder(partial(plan_candidate_head, 64, *LLAMA, device=H100))]
    rungs = list(dict.fromkeys((bucket.pilot_tiles, bucket.capacity, bucket.blocks) for bucket in buckets))
    changes = [[old != new for old, new in zip(*pair, strict=True)] for pair in pairwise(rungs)]
    assert all(sum(changed) == 1 for changed in changes)
    order = [changed.index(True) for changed in changes]
    assert order == sorted(order)
    assert (order.count(0) >= 2, 1 in order, rungs[-1][0], rungs[-1][2]) == (True, True, 0, 1)


def test_a_limit_under_the_minimum_names_the_bytes_needed():
    least = plan_candidate_head(64, *LLAMA, device=H100).min_workspace_bytes
    assert plan_candidate_head(64, *LLAMA, workspace_limit=least, device=H100).workspace_bytes == least
    with pytest.raises(RuntimeError, match=f"workspace needs {least} bytes, got a limit of {least - 1}"):
        plan_candidate_head(64, *LLAMA, workspace_limit=least - 1, device=H100)


def test_l2_decides_the_pilot_and_the_eviction_policy():
    large, small = (plan_candidate_head(64, 4096, 128_256, rank, 64, device=H100) for rank in (256, 64))
    assert (large.evict_first, [bucket.pilot_tiles > 0 for bucket in large.buckets]) == (True, [False] + [True] * 3)
    assert (small.evict_first, [bucket.pilot_tiles > 0 for bucket in small.buckets]) == (False, [True] * 4)


@pytest.mark.parametrize(
    ("facts", "modern"), [(H100, True), (GPUS["A100"], False), (DeviceFacts(architectures="8.0+PTX"), False)]
)
def test_dependent_launch_and_clusters_need_sm90_code(facts, modern):
    plan = plan_candidate_head(64, *LLAMA, device=facts)
    assert [plan.dependent_launch] + [bucket.cluster_blocks > 1 for bucket in plan.buckets] == [modern] * 5
    assert plan.projection_splits == 8


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((1, *LLAMA), {"device": DeviceFacts(sm=75)}, "needs SM80 or later"),
        ((1, *LLAMA), {"device": DeviceFacts(architectures="10.0")}, "TORCH_CUDA_ARCH_LIST=9.0"),
        ((1, *LLAMA), {"device": DeviceFacts(shared_bytes=1000)}, "bytes of shared memory a block, got 132 with 1000"),
        ((1, *LLAMA), {"dtype": torch.float32}, "needs dtype float16 or bfloat16"),
        ((1, *LLAMA), {"quantize": "int2"}, "quantize needs to be int8 or int4"),
        ((-1, *LLAMA), {}, "max_rows needs to be 0 or more"),
        ((1, 4096, (1 << 20) + 1, 256, 64), {}, "vocabulary size needs to be from 1 to 1048576"),
        ((1, 4096, 1000, 256, 257), {}, "num_candidates needs to be from 1 to 256, got 257"),
    ],
)
def test_the_planner_refuses(arguments, options, message):
    with pytest.raises((RuntimeError, ValueError), match=f"plan_candidate_head: .*{message}"):
        plan_candidate_head(*arguments, **{"device": H100, **options})


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((36, 50, 16, 4), "the hidden size needs to be a multiple of 8"),
        ((40, 50, None, 4), "without down, the hidden size needs to be a multiple of 16, got 40"),
        ((32, 50, 24, 4), "the rank needs to be a multiple of 16 from 16 to the hidden size 32, got 24"),
        ((32, 50, 48, 4), "the rank needs .*, got 48"),
        ((32, 0, 16, 1), "the vocabulary size needs"),
        ((32, 50, 16, 51), "num_candidates needs to be from 1 to 50, got 51"),
        ((32, 500, 16, 257), "num_candidates needs to be from 1 to 256, got 257"),
        ((32, 50, 16, 0), "num_candidates needs"),
    ],
)
def test_sizes_outside_the_limits_are_refused(device, sizes, message):
    with pytest.raises(RuntimeError, match=f"candidate_head: {message}"):
        integer_head(2, *sizes).run()


@pytest.mark.parametrize(
    ("form", "name", "change", "message"),
    [
        *[(None, name, misaligned, "needs 16-byte alignment") for name in ("hidden", "down", "up", "lm_head")],
        *[(None, name, torch.Tensor.bfloat16, "needs dtype float16") for name in ("down", "up", "lm_head")],
        (None, "hidden", lambda t: t[None], r"needs shape \[R, H\]"),
        (None, "up", lambda t: t[1:], r"needs shape \[50, 80\], got \[49, 80\]"),
        (None, "up", lambda t: t.T.contiguous().T, "needs stride 1"),
        (None, "lm_head", lambda t: t[:, :80], r"needs shape \[any, 96\]"),
        (None, "lm_head", lambda t: t.requires_grad_(), "requires grad"),
        (None, "up_scale", lambda _: torch.ones(50).half(), "needs an up of dtype int8 or uint8"),
        ("int8", "up_scale", lambda _: None, "got none"),
        ("int8", "up_scale", lambda t: t[1:], r"needs shape \[50\]"),
        ("int8", "up_scale", torch.Tensor.float, "needs dtype float16"),
        ("int4", "up_scale", lambda t: t[:, :1], r"needs shape \[50, 2, 2\]"),
        ("int4", "up_scale", lambda t: t.repeat(1, 2, 1)[:, ::2], "needs stride 2"),
        ("int4", "up", misaligned, "needs 8-byte alignment"),
    ],
)
def test_a_bad_tensor_is_refused_and_nothing_is_written(device, form, name, change, message):
    head = integer_head(2, 96, 50, 80, 4, form=form)
    out = torch.full((2, 4), -7, dtype=torch.int32), torch.full((2, 4), -7.0)
    with pytest.raises(RuntimeError, match=f"candidate_head: .*{name},? {message}"):
        replace(head, **{name: change(getattr(head, name))}).run(out=out)
    assert all((part == -7).all() for part in out)


def test_bad_outputs_are_refused(device):
    head = integer_head(2, 32, 50, 16, 4)
    ids, log_probs = head.run()
    for out, message in [
        ((ids[:, :3], log_probs[:, :3]), r"ids needs shape \[R, 4\]"),
        ((ids.long(), log_probs), "ids needs dtype int32"),
        ((ids, log_probs[:1]), r"log_probs needs shape \[2, 4\]"),
        ((ids, ids.view(torch.float32)), "overlaps"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            head.run(out=out)


@pytest.mark.parametrize(("form", "steps"), [("int8", 254), ("int4", 15)])
def test_quantize_up_is_within_half_a_step(form, steps):
    up = torch.randn(5000, 80)
    up[0], up[1], up[2, 64:] = 0, 3, up[2, 64:] + 50
    errors = (reference.dequantize_up(*samebits.quantize_up(up, form)) - up).abs()
    for part, error in zip(up.split(64, 1), errors.split(64, 1), strict=True):
        span = 2 * up.abs().amax(1) if form == "int8" else part.amax(1) - part.amin(1)
        assert (error.amax(1) <= span / steps / 2 + 1e-5).all()
