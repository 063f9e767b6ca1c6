"""linear's planner, for devices that need not be present."""

import itertools
import random

import pytest
import torch

from cards import GPUS, H100, T4, changed
from samebits import linear, linear_schedules, plan_linear

HOPPER = changed(H100, architectures="9.0")
CARDS = {name: changed(facts, architectures="8.0;9.0+PTX") for name, facts in GPUS.items()}
each_format = pytest.mark.parametrize("form", [None, "int4", "float8"])


def drawn_matrices(count):
    generator = random.Random(0)
    return [(64 * round(2 ** generator.uniform(3, 9)), 64 * round(2 ** generator.uniform(3, 8))) for _ in range(count)]


@each_format
@pytest.mark.parametrize("card", CARDS)
def test_the_plan_is_the_cheapest_schedule(card, form):
    problem = {"quantize": form, "device": CARDS[card]}
    for rows, matrix in zip((1, 9, 17, 100, 3000), drawn_matrices(5), strict=True):
        names = linear_schedules(rows, *matrix, **problem)
        plans = [plan_linear(rows, *matrix, schedule=name, **problem) for name in names]
        assert [plan.schedule for plan in plans] == list(dict.fromkeys(names))
        assert plan_linear(rows, *matrix, **problem).schedule == min(plans, key=lambda plan: plan.estimated_us).schedule
        assert any(plan.kernel == "wgmma" for plan in plans) == (card == "H100")


@each_format
def test_more_rows_are_never_estimated_to_take_less(form):
    for matrix in drawn_matrices(8):
        longest = 0
        for rows in (*range(1, 301), *range(301, 4000, 37)):
            estimate = plan_linear(rows, *matrix, quantize=form, device=HOPPER).estimated_us
            assert estimate > longest / 1.05, (rows, matrix)
            longest = max(longest, estimate)


def test_few_outputs_are_split_to_fill_the_card():
    plan = plan_linear(48, 512, 16384, device=HOPPER)
    assert plan.split > 1
    assert plan.blocks > HOPPER.sm_count / 3


def test_prefill_takes_tall_tiles_on_every_sm():
    plan = plan_linear(8192, 8192, 8192, device=HOPPER)
    assert (plan.kernel, plan.tile_outputs, plan.split) == ("wgmma", 128, 1)
    assert plan.tile_rows > 128
    assert 0.9 * HOPPER.sm_count < plan.blocks <= HOPPER.sm_count
    assert (plan.flops, plan.bytes_moved) == (2 * 8192**3, 3 * 2 * 8192**2)


def test_a_decode_step_with_constant_weights_takes_the_resident_kernel():
    for rows, matrix in itertools.product((1, 16, 17), drawn_matrices(4)):
        assert (plan_linear(rows, *matrix, constant_weight=True, device=HOPPER).kernel == "resident") == (rows <= 16)


def test_a_draft_with_constant_int4_weights_takes_its_resident_kernel_if_x_fits():
    def kernel(rows, inputs):
        return plan_linear(rows, 4096, inputs, quantize="int4", constant_weight=True, device=HOPPER).kernel

    assert {kernel(1, 4096), kernel(3, 14336), kernel(1, 53248)} == {"resident_int4"}
    assert "resident_int4" not in {kernel(4, 4096), kernel(1, 4104), kernel(3, 53248)}


@pytest.mark.parametrize("facts", [CARDS["A100"], CARDS["L4"], HOPPER], ids=lambda facts: facts.name)
def test_unaligned_rows_take_the_portable_kernels(facts):
    assert plan_linear(4, 4096, 4096, aligned=False, device=facts).kernel == "few_rows"
    assert plan_linear(2048, 4096, 4099, device=facts).kernel == "many_rows"


@each_format
@pytest.mark.parametrize("card", CARDS)
def test_the_smallest_and_the_largest_sizes_have_a_plan(card, form):
    for sizes in itertools.product((0, 1, 8, 2**28), repeat=3):
        plan = plan_linear(*sizes, quantize=form, device=CARDS[card])
        assert 0 <= plan.estimated_us < float("inf"), sizes


def test_float32_and_the_cpu_have_one_schedule():
    assert linear_schedules(5, 64, 64, dtype=torch.float32, device=HOPPER) == ["float32"]
    assert linear_schedules(5, 64, 64, quantize="int4", device="cpu") == ["cpu"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rows": -1}, "rows needs to be from 0 to 268435456, got -1"),
        ({"inputs": 2**28 + 1}, "inputs needs to be from 0 to 268435456"),
        ({"quantize": "int8"}, "quantize needs to be int4 or float8, got int8"),
        ({"quantize": "int4", "dtype": torch.float32}, "dtype needs to be float16 or bfloat16, got float32"),
        (
            {"schedule": "resident"},
            'schedule needs to be one that linear_schedules gives for this call, got "resident"',
        ),
        ({"device": T4}, "T4"),
    ],
    ids=str,
)
def test_refusals(changes, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        plan_linear(**{"rows": 1, "outputs": 64, "inputs": 64, "device": HOPPER} | changes)


def test_a_schedule_of_other_sizes_is_refused(device):
    x, weight = torch.zeros(3, 64).half(), torch.zeros(64, 64).half()
    with pytest.raises(RuntimeError, match="linear: schedule needs to be one that linear_schedules gives"):
        linear(x, weight, schedule=plan_linear(5000, 4096, 4096, device=HOPPER).schedule)
