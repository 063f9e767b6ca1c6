"""The planners' estimates, against the times that the benchmarks recorded on an H100."""

import csv
import re
from pathlib import Path

import pytest
import torch

from cards import H100
from samebits import plan_attention, plan_mla_attention


def recorded(name, *cases):
    card, *lines = (Path(__file__).parents[2] / "bench" / "results" / name).read_text().splitlines()
    assert "H100" in card
    rows = [row for row in csv.DictReader(lines) if row["case"] in cases]
    assert {row["case"] for row in rows} == set(cases)
    return [pytest.param(row, id="-".join(list(row.values())[:5])) for row in rows]


# The stored prefill time is that of order version 2's kernel, which the planner no longer describes.
@pytest.mark.parametrize("row", recorded("attention_shapes.csv", "decode", "verify", "heads", "float8"))
def test_attention(row):
    sizes = map(int, (row["batch"], row["rows"], *re.split("[/x]", row["heads"]), row["keys"]))
    plan = plan_attention(*sizes, cache_dtype=torch.float8_e4m3fn if row["case"] == "float8" else None, device=H100)
    assert plan.estimated_us == pytest.approx(float(row["ours_us"]), rel=0.25)


@pytest.mark.parametrize("row", recorded("mla.csv", "dense", "sparse"))
def test_mla(row):
    sizes = [int(row[name]) for name in ("batch", "rows", "heads", "keys")]
    options = {"topk": sizes[-1], "cache_dtype": torch.uint8} if row["case"] == "sparse" else {}
    for lanes, time in ((None, row["ours_us"]), (1, row["one_lane_us"])):
        if time:
            plan = plan_mla_attention(*sizes, lanes=lanes, device=H100, **options)
            assert plan.estimated_us == pytest.approx(float(time), rel=0.25)
