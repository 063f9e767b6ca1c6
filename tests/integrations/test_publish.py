"""How the benchmarks choose and store their cases, and how bench/publish.py writes the manual's figures.

Nothing here is timed.
"""

import csv
import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HARNESS = runpy.run_path(str(ROOT / "bench" / "harness.py"))
STORED = "# a card\nop,batch,us,peer_us\nnorm,1,1.0,\nnorm,16,2.50,3\nrope,1,4.0,5\n"


@pytest.fixture
def results(tmp_path):
    path = tmp_path / "results.csv"
    path.write_text(STORED)
    return path


@pytest.fixture
def measured():
    return []


@pytest.fixture
def bench(measured):
    """Runs a benchmark whose cases are those of STORED, each of which takes 7 µs."""

    def run(*words, card="a card", keys=(("norm", 1), ("norm", 16), ("rope", 1)), us=lambda: 7.0):
        def case(op, batch):
            return HARNESS["Case"]({"op": op, "batch": batch}, lambda: measured.append(f"{op} {batch}") or {"us": us()})

        benchmark = HARNESS["Benchmark"]("A benchmark.")
        benchmark.add_setting("--kernel")
        benchmark.run([case(*key) for key in keys], benchmark.parse_args(list(map(str, words))), lambda: card)

    return run


@pytest.mark.parametrize(
    ("words", "chosen"),
    [
        ([], ["norm 1", "norm 16", "rope 1"]),
        (["-k", "norm"], ["norm 1", "norm 16"]),
        (["-k", "batch=1"], ["norm 1", "rope 1"]),
        (["-k", "1 norm"], ["norm 1"]),
        (["-k", "rope", "-k", "16"], ["norm 16", "rope 1"]),
        (["--list"], []),
    ],
)
def test_only_the_chosen_cases_run(bench, measured, words, chosen):
    bench(*words)
    assert measured == chosen


@pytest.mark.parametrize("saved", [STORED, "\ufeff" + STORED.replace("\n", "\r\n\r\n")], ids=["clean", "edited"])
def test_a_measured_row_takes_its_place_among_the_others(bench, results, saved):
    results.write_bytes(saved.encode())
    bench("-k", "batch=16", "-o", results)
    assert results.read_text() == STORED.replace("norm,16,2.50,3", "norm,16,7.0,")


def test_rows_that_a_run_does_not_know_are_kept(bench, results):
    bench("-o", results, keys=[("embed", 2)])
    assert results.read_text() == STORED + "embed,2,7.0,\n"


def test_another_card_may_replace_every_row(bench, results):
    bench("-o", results, card="another card")
    assert results.read_text() == "# another card\nop,batch,us\nnorm,1,7.0\nnorm,16,7.0\nrope,1,7.0\n"


@pytest.mark.parametrize(
    ("stored", "words", "card", "message"),
    [
        (STORED, ["-k", "norm"], "another card", "stored: a card\n  now:    another card\n"),
        (STORED, ["-k", "norm", "--kernel", "mma"], "a card", "now:    a card; kernel=mma\n"),
        (STORED + "embed,1,1.0,\n", [], "another card", "would mix rows"),
        (STORED, ["-k", "norm", "-k", "nrom"], "a card", "no case matches 'nrom'"),
        (STORED.replace("op,", "case,"), [], "a card", "another benchmark's results"),
        (STORED + "rope,1,6.0,\n", ["-k", "norm"], "a card", "several rows for one case"),
        ("My notes\n", [], "a card", "first line"),
    ],
)
def test_a_refused_run_measures_and_changes_nothing(bench, measured, results, capsys, stored, words, card, message):
    results.write_text(stored)
    with pytest.raises(SystemExit, match="2"):
        bench(*words, "-o", results, card=card)
    assert message in capsys.readouterr().err
    assert (measured, results.read_text()) == ([], stored)


def test_a_case_that_fails_leaves_the_file_alone(bench, results):
    with pytest.raises(IndexError):
        bench("-o", results, us=[7.0].pop)
    assert results.read_text() == STORED


LIST_CASES = """
import contextlib, io, json, os, runpy, sys
os.sched_getaffinity = lambda _: range(16)
names = {}
for name, command in json.loads(sys.argv[1]).items():
    sys.argv = [*command.split(), "--list"]
    with contextlib.redirect_stdout(io.StringIO()) as listed:
        runpy.run_path(sys.argv[0], run_name="__main__")
    names[name] = listed.getvalue().splitlines()
print(json.dumps(names))
"""


def command_of(file):
    if file.stem.startswith("cpu_"):
        return f"cpu.py {file.stem.split('_')[1]}"
    return f"{file.stem}.py"


@pytest.mark.slow
@pytest.mark.parametrize("loads_model", [False, pytest.param(True, marks=pytest.mark.real_model)])
def test_each_stored_row_is_one_case_of_its_benchmark(loads_model):
    """Otherwise a filtered run would add a row beside the one that it should replace."""
    pytest.importorskip("transformers")
    files = [file for file in (ROOT / "bench" / "results").glob("*.csv") if (file.stem == "recall") == loads_model]
    commands = json.dumps({str(file): command_of(file) for file in files})
    listed = json.loads(subprocess.check_output([sys.executable, "-c", LIST_CASES, commands], cwd=ROOT / "bench"))
    assert len(listed) == len(files) > 0
    for file, names in listed.items():
        columns = [word.partition("=")[0] for word in names[0].split() if "=" in word]
        rows = csv.DictReader(Path(file).read_text().splitlines()[1:])
        stored = [" ".join(f"{column}={row[column]}" for column in columns) for row in rows]
        assert len(set(names)) == len(names), file
        assert sorted(stored) == sorted(names), file


def publish(root, *words):
    result = subprocess.run([sys.executable, root / "bench" / "publish.py", *words], capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


@pytest.fixture
def copy(tmp_path):
    for folder in ("bench", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "README.md", tmp_path)
    for file in manual(tmp_path):
        os.utime(file, (0, 0))
    return tmp_path


def manual(root):
    return [root / "README.md", *root.glob("docs/**/*.*")]


def written(root):
    return {str(file.relative_to(root)) for file in manual(root) if file.stat().st_mtime}


def record(root, name, *lines):
    (root / "bench" / "results" / f"{name}.csv").write_text("\n".join(["# a card", *lines]))


def test_the_manual_shows_the_recorded_results(copy):
    assert publish(copy, "--check") == publish(copy) == (0, "")
    assert written(copy) == set()


def test_only_a_table_whose_results_changed_is_rewritten(copy):
    page = copy / "docs" / "benchmarks.md"
    before, _, rest = page.read_text("utf-8").partition("<!-- table: drafts -->")
    record(
        copy, "drafts", "prompts,temperature,draft,tokens,tokens_per_pass,plain_tokens_per_s,speedup",
        "open,0.7,self,192,3.0,500,1.2", "open,0.7,ngram,192,1.12,500,0.9",
    )  # fmt: skip
    tables = ("drafts", "self_drafts")  # the second projects from the first's tokens a pass
    assert publish(copy) == (0, "".join(f"rewrote the table {name} in docs/benchmarks.md\n" for name in tables))
    assert written(copy) == {"docs/benchmarks.md"}
    text = page.read_text("utf-8")
    assert text.startswith(before)
    _, between, after = rest.split("<!-- end -->", 2)
    assert between.partition("<!-- table: self_drafts -->")[0] in text
    assert text.endswith(after)
    assert "| open | 0.7 | 1.20x (3.0) | 0.90x (1.1) |" in text


@pytest.mark.slow
def test_a_loss_reaches_the_table_the_readme_and_the_chart(copy):
    record(
        copy, "linear", "seed,call,band,outputs,inputs,rows,ours_us,cublas_us,constant_us",
        "0,0,few rows,64,32,1,8,10,7", "0,1,batch,64,32,20,40,20,20", "0,2,batch,64,32,90,10,20,20",
        "0,3,prefill,64,32,300,9,10,9",
    )  # fmt: skip
    status, problems = publish(copy, "--check")
    assert (status, written(copy)) == (1, set())
    changed = {"README.md", "docs/benchmarks.md", "docs/speed.svg"}
    assert all(f"{file} is out of date" in problems for file in changed)

    assert publish(copy)[0] == 0
    assert written(copy) == changed
    assert publish(copy, "--check") == (0, "")
    assert "| 17 to 256 | 1.00 (2.00) | 1.00 (1.00) |" in (copy / "docs" / "benchmarks.md").read_text("utf-8")
    summary = "| linear, 17 to 256 rows | cuBLAS, on drawn calls | 0.50 to 2.00 | 1 of 2 |"
    assert summary in (copy / "README.md").read_text("utf-8")


@pytest.mark.slow
def test_attention_is_set_against_its_fastest_peer_its_two_calls_and_its_floor(copy):
    record(
        copy, "attention", "seed,call,band,ours_us,flash3_us,flashinfer_fa2_us,flashinfer_fa3_us,two_calls_us",
        "0,0,decode,10,20,25,90,", "0,1,decode,40,30,20,,", "0,2,mixed,30,50,60,40,25", "1,0,decode,9,,10,11,",
    )  # fmt: skip
    record(
        copy, "attention_shapes", "case,batch,rows,keys,heads,ours_us,cudnn_us,flash3_us,plain_us,floor_us",
        "decode,1,1,64,8/2x64,5,10,,,", "verify,1,8,64,8/2x64,6,,4,,", "prefill,1,64,64,8/2x64,8,20,10,,",
        "prefill head size,1,64,64,8/2x192/128,12,,,8,", "rope_kv_write with norms,1,64,64,8/2x64,3,,,,2",
    )  # fmt: skip
    assert publish(copy)[0] == 0
    assert {
        "| decode | 1.00 (2.00) | 0.90 (0.90) |",
        "| mixed | 0.75 (0.75) | |",
        "| mixed, over two calls of ours | 1.20 (1.20) | |",
        "| 1 | 64 | 64 | 8/2, 64 | 8.0 | 20.0 | 10.0 | 0.80 | |",
        "| prefill head size | 1 | 64 | 64 | 192/128 | 12.0 | 8.0 | 1.50 |",
        "| yes | 1 | 64 | 3.0 | 2.0 | 1.50 |",
    } <= set((copy / "docs" / "benchmarks.md").read_text("utf-8").splitlines())
    readme = (copy / "README.md").read_text("utf-8")
    assert "on drawn calls | 0.50 to 2.00 | 2 of 3 |" in readme
    assert "| attention, prefill | The faster of cuDNN and FA3 | 0.80 | 1 of 1 | a card |" in readme


@pytest.mark.slow
def test_drawn_mla_calls_are_set_against_the_faster_backend(copy):
    record(
        copy, "mla", "seed,call,band,ours_us,flashinfer_fa2_us,flashinfer_fa3_us",
        "0,0,few heads,10,20,25", "0,1,few heads,40,30,20", "0,2,many heads,30,,40", "1,0,few heads,9,10,11",
    )  # fmt: skip
    assert publish(copy)[0] == 0
    lines = (copy / "docs" / "benchmarks.md").read_text("utf-8").splitlines()
    assert {"| few heads | 1.00 (2.00) | 0.90 (0.90) |", "| many heads | 0.75 (0.75) | |"} <= set(lines)
    summary = "| MLA, few heads | FlashInfer, on drawn calls | 0.50 to 2.00 | 2 of 3 | a card |"
    assert summary in (copy / "README.md").read_text("utf-8")


def test_a_missing_results_file_changes_no_page(copy):
    (copy / "bench" / "results" / "memory.csv").unlink()
    status, problems = publish(copy)
    assert (status, written(copy)) == (1, set())
    assert "memory.csv is missing" in problems
