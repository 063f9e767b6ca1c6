"""The planners' estimates, against the times that the benchmarks recorded, each for the card that it ran on."""

import csv
import re
from pathlib import Path

import pytest
import torch

from cards import H100, H200
from samebits import plan_attention, plan_mla_attention


def recorded(name, *cases):
    machine, *lines = (Path(__file__).parents[2] / "bench" / "results" / name).read_text().splitlines()
    [card] = (card for card in (H100, H200) if card.name in machine)
    rows = [row for row in csv.DictReader(lines) if row["case"] in cases]
    assert {row["case"] for row in rows} == set(cases)
    return [pytest.param(card, row, id="-".join(list(row.values())[:5])) for row in rows]


@pytest.mark.parametrize(
    ("card", "row"), recorded("attention_shapes.csv", "decode", "verify", "heads", "float8", "prefill")
)
def test_attention(card, row):
    sizes = map(int, (row["batch"], row["rows"], *re.split("[/x]", row["heads"]), row["keys"]))
    plan = plan_attention(*sizes, cache_dtype=torch.float8_e4m3fn if row["case"] == "float8" else None, device=card)
    assert plan.estimated_us == pytest.approx(float(row["ours_us"]), rel=0.25)


@pytest.mark.parametrize(("card", "row"), recorded("mla_shapes.csv", "dense", "sparse"))
def test_mla(card, row):
    sizes = [int(row[name]) for name in ("batch", "rows", "heads", "keys")]
    options = {"topk": sizes[-1], "cache_dtype": torch.uint8} if row["case"] == "sparse" else {}
    plan = plan_mla_attention(*sizes, device=card, **options)
    assert plan.estimated_us == pytest.approx(float(row["ours_us"]), rel=0.25)
