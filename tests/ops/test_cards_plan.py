"""The planners on each generation of GPU, with its own shared memory, and under each kind of build."""

import itertools
import math

import pytest
import torch

from cards import GPUS, H100, T4, changed
from samebits import DeviceFacts, linear_schedules, plan_attention, plan_candidate_head, plan_linear, plan_mla_attention

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
SIZES = [(1, 1), (1, 8), (3, 300), (64, 1), (64, 5), (4096, 1), (1, 4096)]  # batch and rows
LLAMA_HEAD = (4096, 128_256, 256, 64)

each_gpu = pytest.mark.parametrize("facts", GPUS.values(), ids=list(GPUS))
each_build = pytest.mark.parametrize("build", ["own", "8.0 9.0+PTX", "8.0+PTX"])


def built_for(facts, build):
    """The card under that build, and whether the kernels for Hopper alone may run."""
    return facts if build == "own" else changed(facts, architectures=build), facts.sm == 90 and build != "8.0+PTX"


def refusals(facts):
    plans = [plan_attention(1, 1, 32, 8, 128, 4096, device=facts), plan_mla_attention(1, 1, 16, 4096, device=facts)]
    assert [(plan.supported, plan.estimated_us) for plan in plans] == [(False, math.inf)] * 2
    reasons = [plan.reason for plan in plans]
    for planner, sizes in ((plan_candidate_head, LLAMA_HEAD), (plan_linear, (64, 64)), (linear_schedules, (64, 64))):
        with pytest.raises(RuntimeError, match=f"^{planner.__name__}: ") as refused:
            planner(1, *sizes, device=facts)
        reasons.append(str(refused.value))
    return reasons


def test_every_generation_has_a_card():
    assert [facts.sm for facts in (T4, *GPUS.values())] == [75, 80, 86, 89, 90, 100, 120]


@pytest.mark.parametrize(
    ("facts", "build", "advice"),
    [
        (T4, "7.5", "samebits needs SM80 or later"),
        (T4, "8.0 9.0+PTX", "samebits needs SM80 or later"),
        (H100, "10.0", "reinstall with TORCH_CUDA_ARCH_LIST=9.0"),
        (GPUS["A100"], "8.6+PTX", "reinstall with TORCH_CUDA_ARCH_LIST=8.0"),
        (GPUS["B200"], "8.0 9.0", "reinstall with TORCH_CUDA_ARCH_LIST=10.0"),
        (GPUS["RTX 5090"], "10.0", "reinstall with TORCH_CUDA_ARCH_LIST=12.0"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_wrong_architecture_names_the_device_and_the_build(facts, build, advice):
    for reason in refusals(changed(facts, architectures=build)):
        assert f"{facts.name} is SM{facts.sm}, and this build is for {build}; {advice}" in reason


def test_too_little_shared_memory_is_refused():
    for reason in refusals(changed(GPUS["L4"], shared_bytes=T4.shared_bytes)):
        assert f"bytes of shared memory a block, got 58 with {T4.shared_bytes}" in reason


def test_a_card_without_sms_is_refused():
    for reason in refusals(changed(H100, sm_count=0)):
        assert "the device needs 1 or more SMs" in reason


@pytest.mark.parametrize("name", ["sm", "sm_count", "shared_bytes", "l2_bytes", "bytes_per_second"])
def test_a_negative_fact_is_refused(name):
    with pytest.raises(ValueError, match=f"DeviceFacts: {name} needs to be from"):
        DeviceFacts(**{name: -1})


@pytest.mark.parametrize("rate", [0, math.nan, math.inf])
def test_the_memory_needs_a_finite_rate(rate):
    with pytest.raises(ValueError, match="DeviceFacts: bytes_per_second needs to be from"):
        DeviceFacts(bytes_per_second=rate)


@pytest.mark.parametrize("sm", [80, 90])
def test_the_extreme_cards_are_planned_for(sm):
    for sm_count, shared, l2, rows in itertools.product(
        (1, 3, 4096), (99 << 10, 227 << 10, 1 << 24), (0, 1 << 40), (1, 300)
    ):
        facts = DeviceFacts(sm=sm, sm_count=sm_count, shared_bytes=shared, l2_bytes=l2)
        products = [plan_linear(rows, 4096, 4096, quantize=form, device=facts) for form in (None, "int4", "float8")]
        assert all(plan.split <= sm_count for plan in products)
        attention = plan_attention(1, rows, 32, 8, 128, 4096, device=facts)
        latent = plan_mla_attention(1, rows, 16, 4096, device=facts)
        assert all(0 < plan.estimated_us < math.inf for plan in (*products, attention, latent)), facts
        assert plan_candidate_head(rows, *LLAMA_HEAD, device=facts).workspace_bytes > 0


@each_gpu
@each_build
def test_attention(facts, build):
    (facts, has_wgmma), kernels = built_for(facts, build), set()
    for size, head_dim, dtype, float8 in itertools.product(SIZES, (1, 64, 128, 256, 512), DTYPES, (False, True)):
        stored = torch.float8_e4m3fn if float8 else dtype
        plan = plan_attention(*size, 32, 8, head_dim, 8192, dtype=dtype, cache_dtype=stored, device=facts)
        assert plan.supported, plan.reason
        assert 0 < plan.estimated_us < math.inf
        if plan.schedule == "split":  # all at once, and two blocks share an SM only where both have their 99 KB
            assert plan.blocks <= facts.sm_count * (2 if facts.shared_bytes > 198 << 10 else 1)
        kernels.add(plan.kernel)
    assert kernels == {"mma", "fma"} | ({"wgmma"} if has_wgmma else set())
    assert plan_attention(1, 2048, 32, 8, 128, 8192, schedule="prefill", device=facts).supported == has_wgmma


@each_gpu
@each_build
def test_mla(facts, build):
    facts, has_wgmma = built_for(facts, build)
    columns, tiles = [(576, 512), (512, 512), (320, 256), (256, 256)], set()
    for size, heads, (head_dim, value_dim), topk in itertools.product(SIZES, (1, 16, 128), columns, (None, 2048)):
        plan = plan_mla_attention(*size, heads, 8192, head_dim=head_dim, value_dim=value_dim, topk=topk, device=facts)
        assert (plan.supported, plan.kernel) == (True, "wgmma" if has_wgmma else "mma"), plan.reason
        assert 2 * head_dim * (plan.row_tile + 64) <= facts.shared_bytes  # the queries, and one tile of keys
        assert 0 < plan.blocks <= facts.sm_count  # a block stays on its SM for the whole call
        tiles |= {plan.row_tile} if head_dim == 576 else set()
    assert max(tiles) == (64 if has_wgmma else 16 if facts.shared_bytes == 99 << 10 else 32)
    assert plan_mla_attention(1, 1, 16, 8192, dtype=torch.float32, device=facts).kernel == "fma"
    assert plan_mla_attention(1, 1, 16, 8192, kernel="wgmma", device=facts).supported == has_wgmma


@each_gpu
@each_build
def test_candidate_head(facts, build):
    plan = plan_candidate_head(64, *LLAMA_HEAD, device=built_for(facts, build)[0])
    has_clusters = facts.sm >= 90 and build != "8.0+PTX"
    assert plan.rows_per_pass == (32 if facts.shared_bytes == 99 << 10 else 64)
    assert plan.dependent_launch == has_clusters
    for bucket in plan.buckets:
        assert max(bucket.shared_bytes, plan.rescore_shared_bytes) <= facts.shared_bytes
        assert (bucket.cluster_blocks > 1) == has_clusters
