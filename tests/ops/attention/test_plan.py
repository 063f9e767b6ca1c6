"""The planner, which needs no GPU."""

import itertools
import math

import pytest
import torch

from cards import CARDS, H100
from samebits import DeviceFacts, plan_attention


def plan(batch=1, rows=1, keys=8192, heads=(32, 8), head_dim=128, device=H100, **options):
    return plan_attention(batch, rows, *heads, head_dim, keys, device=device, **options)


@pytest.mark.parametrize(
    ("arguments", "kernel", "schedule"),
    [
        ({}, "mma", "split"),
        ({"batch": 64}, "wgmma", "mixed"),
        ({"batch": 16}, "mma", "balanced"),
        ({"batch": 16, "rows": 16, "ragged": True}, "wgmma", "mixed"),
        ({"batch": 4096}, "wgmma", "prefill"),
        ({"batch": 4096, "device": CARDS["A100"]}, "mma", "whole"),
        ({"batch": 64, "cache_dtype": torch.float8_e4m3fn}, "mma", "balanced"),
        ({"rows": 2048, "cache_dtype": torch.float8_e4m3fn, "head_dim": 256}, "wgmma", "mixed"),
        ({"rows": 2048, "head_dim": 192, "value_dim": 128}, "wgmma", "mixed"),
        ({"dtype": torch.float32}, "fma", "split"),
        ({"rows": 2048}, "wgmma", "mixed"),
        ({"rows": 2048, "device": CARDS["A100"]}, "mma", "balanced"),
        ({"rows": 2048, "device": DeviceFacts(architectures="8.0+PTX")}, "mma", "balanced"),
        ({"batch": 64, "device": "cpu"}, "cpu", "whole"),
    ],
)
def test_choices(arguments, kernel, schedule):
    chosen = plan(**arguments)
    assert (chosen.supported, chosen.reason, chosen.kernel, chosen.schedule) == (True, "", kernel, schedule)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"heads": (7, 2)}, "multiple of k_cache's 2, got 7"),
        ({"heads": (8, 0)}, "multiple of k_cache's 0"),
        ({"head_dim": 513}, "head size from 1 to 512"),
        ({"dtype": torch.float64}, "got float64"),
        ({"cache_dtype": torch.float16}, "k_cache needs dtype bfloat16 or float8_e4m3fn"),
        ({"rows": 65, "tree": True}, "at most 64 nodes"),
        ({"window": 0}, "window needs"),
        ({"value_dim": 0}, "v_cache needs a head size"),
        ({"batch": 1025, "schedule": "mixed"}, "at most 1024 sequences"),
        ({"batch": -1}, "rows times heads"),
        ({"batch": 2**40, "rows": 2**40}, "rows times heads"),
        ({"batch": 4096, "schedule": "split"}, "workspace limit"),
        (
            {"device": DeviceFacts(sm=75, name="T4", architectures="8.0 9.0")},
            "T4 is SM75, and this build is for 8.0 9.0",
        ),
        (
            {"device": DeviceFacts(name="H100", architectures="10.0+PTX")},
            "H100 is SM90, and this build is for 10.0+PTX",
        ),
        ({"device": DeviceFacts(name="H100", architectures="8.0 8.6")}, "TORCH_CUDA_ARCH_LIST=9.0"),
    ],
)
def test_an_unsupported_call_says_why_and_costs_infinity(arguments, reason):
    refused = plan(**arguments)
    assert not refused.supported
    assert reason in refused.reason
    assert refused.estimated_us == math.inf


def test_flops_and_bytes():
    assert plan().flops == 4 * 32 * 128 * 8192
    assert plan().bytes_moved == 2 * 2 * 128 * (8 * 8192 + 32)
    assert plan(rows=4, keys=10).flops == 4 * 32 * 128 * (7 + 8 + 9 + 10)
    assert plan(rows=4, keys=10, causal=False).flops == 4 * 32 * 128 * 40
    assert plan(rows=4, keys=10, causal=False, window=8, window_right=1).flops == 4 * 32 * 128 * (8 + 9 + 9 + 8)
    assert plan(value_dim=64).flops == 2 * 32 * (128 + 64) * 8192
    assert plan(window=100).bytes_moved == plan(keys=100).bytes_moved
    assert plan(cache_dtype=torch.float8_e4m3fn).bytes_moved == 2 * 128 * (8 * 8192 + 2 * 32)


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize(("heads", "head_dim"), [((32, 8), 128), ((9, 3), 64), ((71, 1), 512), ((4, 4), 256)])
def test_one_bounded_workspace_covers_every_smaller_call(card, ragged, heads, head_dim):
    sizes = [1, 2, 3, 5, 8, 9, 16, 17, 33, 64, 300, 1025]
    options = {"heads": heads, "head_dim": head_dim, "ragged": ragged, "device": CARDS[card]}
    plans = {size: plan(*size, **options) for size in itertools.product(sizes, sizes)}
    for (batch, rows), large in plans.items():
        assert large.supported
        assert large.workspace_bytes == plan(batch, rows, keys=4_000_000, **options).workspace_bytes
        smaller = max(small.workspace_bytes for (b, n), small in plans.items() if b <= batch and n <= rows)
        assert smaller <= large.max_workspace_bytes < 64_000_000
