"""MLA's planner, which needs no GPU."""

import itertools
import math

import pytest
import torch

from cards import CARDS, H100
from samebits import DeviceFacts, plan_mla_attention


def plan(batch=1, rows=1, heads=16, keys=8192, device=H100, **options):
    return plan_mla_attention(batch, rows, heads, keys, device=device, **options)


@pytest.mark.parametrize(
    ("arguments", "kernel", "schedule", "row_tile"),
    [
        ({}, "wgmma", "split", 16),
        ({"batch": 128, "heads": 128}, "wgmma", "balanced", 64),
        ({"batch": 128, "heads": 20}, "wgmma", "balanced", 32),
        ({"batch": 4, "heads": 128}, "wgmma", "split", 64),
        ({"batch": 6, "heads": 128}, "wgmma", "balanced", 64),
        ({"batch": 2, "heads": 64}, "wgmma", "split", 16),
        ({"batch": 128, "heads": 64}, "wgmma", "balanced", 32),
        ({"batch": 128, "heads": 64, "cache_dtype": torch.uint8}, "wgmma", "balanced", 64),
        ({"rows": 4096, "heads": 128}, "wgmma", "whole", 64),
        ({"batch": 48, "topk": 64}, "wgmma", "whole", 16),
        ({"batch": 48, "topk": 2048}, "wgmma", "balanced", 16),
        ({"batch": 128, "rows": 2, "topk": 2048}, "wgmma", "whole", 16),
        ({"batch": 128, "heads": 128, "device": CARDS["B200"]}, "mma", "balanced", 32),
        ({"batch": 128, "heads": 128, "device": CARDS["RTX 5090"]}, "mma", "balanced", 16),
        ({"device": DeviceFacts(architectures="8.0+PTX")}, "mma", "split", 16),
        ({"dtype": torch.float32}, "fma", "whole", 1),
        ({"device": "cpu"}, "cpu", "split", 32),
    ],
)
def test_choices(arguments, kernel, schedule, row_tile):
    chosen = plan(**arguments)
    assert (chosen.supported, chosen.kernel, chosen.schedule, chosen.row_tile) == (True, kernel, schedule, row_tile)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"heads": 0}, "1 or more heads"),
        ({"head_dim": 192}, "head size of 512 or 576"),
        ({"value_dim": 128}, "value_dim needs"),
        ({"dtype": torch.float64}, "got float64"),
        ({"cache_dtype": torch.float16}, "kv_cache needs dtype"),
        ({"window": 0}, "window needs"),
        ({"topk": -1}, "indices needs"),
        ({"batch": 2**40, "rows": 2**40}, "rows times heads"),
        ({"schedule": "prefill"}, "schedule needs"),
        ({"batch": 4096, "schedule": "split", "device": "cpu"}, "workspace limit"),
        ({"kernel": "wgmma", "device": CARDS["B200"]}, "needs SM90"),
        ({"kernel": "mma", "device": "cpu"}, "needs a GPU"),
        ({"device": DeviceFacts(sm=75)}, "SM75"),
    ],
)
def test_an_unsupported_call_costs_infinity(arguments, reason):
    chosen = plan(**arguments)
    assert (chosen.supported, chosen.estimated_us) == (False, math.inf)
    assert reason in chosen.reason


def test_the_cost_counts_visible_pairs():
    dense, sparse = plan(2, 3, keys=100, window=50), plan(2, 3, keys=100, topk=128, cache_dtype=torch.uint8)
    assert (dense.flops, sparse.flops) == (2 * 2 * 16 * 1088 * 3 * 50, 2 * 2 * 16 * 1088 * 3 * 100)
    assert dense.bytes_moved == 2 * (52 * 1152 + 3 * 16 * 2176)
    assert sparse.bytes_moved == 2 * (300 * 656 + 3 * 16 * 2176)


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("options", [{}, {"topk": 2048}, {"ragged": True}], ids=str)
def test_the_workspace_is_bounded_and_one_size_covers_smaller_calls(card, options):
    sizes = list(itertools.product([0, 1, 2, 5, 16, 33, 70, 128, 600, 5000], [1, 2, 3, 16, 300]))
    for heads in (1, 16, 20, 128):
        plans = {size: plan(*size, heads, device=CARDS[card], **options) for size in sizes}
        for (batch, rows), largest in plans.items():
            assert largest.workspace_bytes == plan(batch, rows, heads, 1 << 22, CARDS[card], **options).workspace_bytes
            needed = max(each.workspace_bytes for (b, n), each in plans.items() if b <= batch and n <= rows)
            assert needed <= largest.max_workspace_bytes <= 128e6


@pytest.mark.parametrize("options", [{}, {"topk": 2048}, {"ragged": True}, {"schedule": "whole"}], ids=str)
def test_one_workspace_serves_every_format(options):
    for sizes in itertools.product([1, 4, 16, 128, 600], [1, 2, 300], [16, 20, 64, 128]):
        formats = (torch.bfloat16, torch.float8_e4m3fn, torch.uint8)
        assert len({plan(*sizes, cache_dtype=stored, **options).workspace_bytes for stored in formats}) == 1
