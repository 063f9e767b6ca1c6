"""bench/publish.py, which writes the manual's figures."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def check(root):
    result = subprocess.run([sys.executable, root / "bench" / "publish.py", "--check"], capture_output=True, text=True)
    return result.returncode, result.stderr


def table(root, name):
    program = f"from figures.tables import TABLES; print(TABLES[{name!r}]())"
    return subprocess.check_output([sys.executable, "-X", "utf8", "-c", program], cwd=root / "bench", encoding="utf-8")


@pytest.fixture
def copy(tmp_path):
    for folder in ("bench", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "README.md", tmp_path)
    return tmp_path


def record(root, name, *lines):
    (root / "bench" / "results" / f"{name}.csv").write_text("\n".join(["# a card", *lines]))


def test_the_manual_shows_the_recorded_results():
    assert check(ROOT) == (0, "")


def test_a_miss_is_judged_before_rounding_and_looks_like_one(copy):
    record(
        copy, "linear", "outputs,inputs,rows,ours_us,default_us,cublas_us,ratio",
        "3072,2048,1,79.004,90,100,0.79", "3072,2048,16,86,90,100,0.86", "3072,2048,8,200,200,100,2.0",
    )  # fmt: skip
    assert "| 3,072 | 2,048 | 79.0 | **0.79004** (0.79) | 0.86 (0.86) | 2.00 | 0.90 |" in table(copy, "linear")

    status, problems = check(copy)
    assert status == 1
    for file in ("README.md", "docs/benchmarks.md", "docs/speed.svg"):
        assert f"{file} is out of date" in problems
    assert "no result for Target(name='linear', where='outputs=2048;inputs=2048;rows=1'" in problems


def test_drafters_stand_side_by_side(copy):
    record(
        copy, "drafts", "prompts,temperature,draft,tokens,tokens_per_pass,tokens_per_s,speedup",
        "open,0.7,none,192,1.0,500,1.0", "open,0.7,ngram,192,1.12,450,0.9",
    )  # fmt: skip
    assert "| open | 0.7 | 500 | 450 (0.90; 1.1) |" in table(copy, "drafts")
