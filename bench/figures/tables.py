"""The manual's tables of figures. Each function in `TABLES` gives the Markdown that stands between its markers."""

from collections.abc import Callable, Mapping

from figures.headline import Group, groups
from figures.markdown import Cells, beside, by_rows, counts, grouped, judged, source, table
from figures.results import ATTENTION_PEERS, PROCESSORS, Row, load

TABLES: dict[str, Callable[[], str]] = {}


def published(function: Callable[[], str]) -> Callable[[], str]:
    TABLES[function.__name__] = function
    return function


@published
def headline() -> str:
    def line(group: Group) -> Cells:
        ends = dict.fromkeys(f"{ratio:.2f}" for ratio in (min(group.ratios), max(group.ratios)))
        wins = f"{sum(ratio < 1 for ratio in group.ratios)} of {len(group.ratios)}"
        return {"Call": group.call, "Peer": group.peer, "Our time over theirs": " to ".join(ends), "Shapes won": wins}

    texts, decoder = load("divergence"), load("generate")
    [ours], [theirs] = texts.where(engine="samebits"), texts.where(engine="transformers")
    [step] = decoder.where(model="8b", case="step, batch 1")
    return table(
        map(line, groups()),
        f"- The card is an {decoder.machine.partition(';')[0]}. On it, a model of Llama-3.1-8B's shape decodes "
        f"{step.show('tokens_per_s', 0)} tokens/s at batch 1.\n"
        f"- Of {ours['prompts']} greedy texts, batching changes {ours['changed_by_batching']} and drafting "
        f"{ours['changed_by_drafting']}. With transformers, they change {theirs['changed_by_batching']} and "
        f"{theirs['changed_by_drafting']}.",
    )


@published
def divergence() -> str:
    results = load("divergence")
    lines = (
        {"Engine": row["engine"], **counts(row, "prompts"), "Changed in a batch": row.show("changed_by_batching", 0),
         "Changed by n-gram drafts": row.show("changed_by_drafting", 0)}
        for row in results.rows
    )  # fmt: skip
    return table(lines, source("divergence.py", results))


@published
def attention() -> str:
    def line(row: Row) -> Cells:
        return {
            **counts(row, "batch", "rows"),
            "Keys": row.show("keys", 0) + (", skewed" if row["case"] == "skewed" else ""),
            "Heads, `D`": row["heads"].replace("x", ", "),
            "Ours": row.show("ours_us"),
            **{peer: row.show(column) for peer, column in ATTENTION_PEERS.items()},
            "Ratio": judged(row),
            "Read share": "" if row["case"] == "prefill" else row.show("read_share", 0, 100, "%"),
        }

    results = load("attention")
    return table(map(line, results.where(plain_us="")), source("attention.py", results))


@published
def attention_variants() -> str:
    return table(
        {"Variant": row["case"], **counts(row, "batch", "rows", "keys"), "Ours": row.show("ours_us"),
         "Plain": row.show("plain_us"), "Ratio": judged(row)}
        for row in load("attention").rows if row["plain_us"]
    )  # fmt: skip


def mla_line(row: Row, **peers: str) -> Cells:
    return {
        **counts(row, "batch", "rows", "heads"),
        "Keys": ("up to " if row["case"] == "ragged" else "") + row.show("keys", 0),
        "Ours": row.show("ours_us"),
        "`lanes=1`": row.show("one_lane_us"),
        **{peer: row.show(column) for peer, column in peers.items()},
        "Ratio": judged(row, "ours_ratio"),
        "With `lanes=1`": judged(row, "one_lane_ratio"),
    }


@published
def mla() -> str:
    results = load("mla")
    lines = (mla_line(row, fa2="fa2_us", fa3="fa3_us") for row in results.where(case=("dense", "ragged")))
    return table(lines, source("mla.py", results))


@published
def mla_over_flash_mla() -> str:
    return table(
        {**counts(row, "batch", "rows", "heads", "keys"), "FlashMLA": row.show("flash_mla_dense_us"),
         "Ratio": judged(row, "ours_over_flash_mla"), "With `lanes=1`": judged(row, "one_lane_over_flash_mla")}
        for row in load("mla").rows if row["flash_mla_dense_us"]
    )  # fmt: skip


@published
def mla_sparse() -> str:
    return table(mla_line(row, FlashMLA="flash_mla_us") for row in load("mla").where(case="sparse"))


@published
def linear() -> str:
    results = load("linear")
    lines = (
        {**counts(rows[0], "outputs", "inputs"), **by_rows(rows[:1], lambda row: row.show("ours_us"), ", µs"),
         **by_rows(rows, judged), **by_rows(rows[:1], lambda row: row.show("default_ratio", 2), ", no flag")}
        for rows in grouped(results.rows, "outputs", "inputs")
    )  # fmt: skip
    return table(lines, source("linear.py", results))


@published
def generate() -> str:
    results = load("generate")
    lines = (
        {"Model": row["model"].upper(), "Case": row["case"], "Ours, ms": row.show("ours_us", 2, 1e-3),
         "Tokens/s": row.show("tokens_per_s", 0), "Over": row["peer"], "Ratio": judged(row)}
        for row in results.rows
    )  # fmt: skip
    return table(lines, source("generate.py", results))


@published
def drafts() -> str:
    def cell(row: Row) -> str:
        speed = row.show("tokens_per_s", 0)
        return speed if row["draft"] == "none" else f"{speed} ({row.show('speedup', 2)}; {row.show('tokens_per_pass')})"

    results = load("drafts")
    lines = (
        {"Prompts": rows[0]["prompts"], "Temperature": rows[0]["temperature"],
         **{row["draft"].capitalize(): cell(row) for row in rows}}
        for rows in grouped(results.rows, "prompts", "temperature")
    )  # fmt: skip
    return table(lines, source("drafts.py", results))


@published
def memory() -> str:
    results = load("memory")
    lines = (
        {**counts(row, "batch"), "Prompt tokens": row.show("prompt_tokens", 0),
         "Weights, MB": row.show("weights_mb", 0), "Cache, MB": row.show("cache_mb", 0),
         "More allocated": row.show("allocated_over", 1, 100, "%"),
         "More reserved": row.show("reserved_over", 1, 100, "%")}
        for row in results.rows
    )  # fmt: skip
    return table(lines, source("memory.py", results))


@published
def sampling() -> str:
    results = load("sampling")
    lines = (
        {"Case": rows[0]["case"], **by_rows(rows, lambda row: beside(row, "ours_us", "torch_us"))}
        for rows in grouped(results.rows, "case")
    )
    return table(lines, source("sampling.py", results))


@published
def host_time() -> str:
    results = load("host_time")
    lines = (
        {"Op": f"`{row['op']}`", "Wrapper": row.show("wrapper_us", 0),
         "Given `out` and `workspace`": row.show("given_buffers_us", 0), "torch's nearest op": row.show("torch_us", 0)}
        for row in results.rows
    )  # fmt: skip
    return table(lines, source("host_time.py", results))


@published
def scaling() -> str:
    results = load("scaling")
    lines = (
        {"Op": f"`{row['op']}`", "Grown": row["grown"], **counts(row, "batch", "keys", "vocabulary"),
         "Time": row.show("us"), "Time's growth": row.show("time_ratio"),
         "Memory, kB": row.show("extra_kb", 2), "Memory's growth": row.show("memory_ratio")}
        for row in results.rows
    )  # fmt: skip
    return table(lines, source("scaling.py", results))


@published
def candidate_head() -> str:
    def line(row: Row) -> Cells:
        return {
            "`H`": row.show("hidden", 0),
            "`V`": row.show("vocab", 0),
            "`r`": "none" if row["rank"] == "none" else row.show("rank", 0),
            "`up`": row["up"],
            "`Kc`": row["candidates"],
            **counts(row, "rows"),
            "Ours": row.show("samebits_us"),
            "Read": row.show("read_floor_us", 0),
            "torch ops": row.show("torch_ops_us", 0),
            "Full head": row.show("full_head_us", 0),
            "Ratio": judged(row),
            "Over read": judged(row, "over_read"),
            "Workspace, MB": row.show("workspace_mb"),
        }

    results = load("candidate_head")
    return table(map(line, results.rows), source("candidate_head.py", results))


@published
def recall() -> str:
    results = load("recall")
    lines = (
        {"Fit": rows[0]["fit"], "`r`": rows[0]["rank"], "`up`": rows[0]["up"], "`Kc`": rows[0]["candidates"],
         **{f"{row['text'].title()}, {row.show('positions', 0)} positions": row.show("recall_percent", unit="%")
            for row in rows}}
        for rows in grouped(results.rows, "fit", "rank", "up", "candidates")
    )  # fmt: skip
    return table(lines, source("recall.py", results))


def on_each_processor(mode: str, cases: Callable[[Row], Mapping[str, tuple[str, str]]]) -> str:
    """`cases` gives the time and the ratio of each case that a row holds."""
    runs = {letter: load(f"cpu_{mode}{suffix}") for letter, suffix in PROCESSORS.items()}
    lines: dict[str, dict[str, str]] = {}
    for letter, results in runs.items():
        for case, (time, ratio) in (item for row in results.rows for item in cases(row).items()):
            lines.setdefault(case, {"Case": case}).update({f"{letter}, ms": time, f"{letter}, ratio": ratio})
    machines = "\n".join(f"- {letter}: {results.machine}" for letter, results in runs.items())
    return table(lines.values(), f"From `python bench/cpu.py {mode}`:", machines)


@published
def cpu_kernels() -> str:
    return on_each_processor("kernels", lambda row: {row["case"]: (beside(row, "ours_ms", "read_ms"), judged(row))})


@published
def cpu_model() -> str:
    return on_each_processor(
        "model",
        lambda row: {
            f"A step in {row['dtype']}": (beside(row, "step_ms", "read_ms"), judged(row)),
            f"A verify pass in {row['dtype']}": (row.show("verify_ms"), judged(row, "verify_ratio")),
        },
    )


@published
def cpu_isa() -> str:
    results, names = load("cpu_isa"), {"Portable": "portable_ms", "AVX2": "avx2_ms", "AVX-512": "avx512_ms"}
    lines = ({"Case": row["case"], **{name: row.show(isa) for name, isa in names.items()}} for row in results.rows)
    return table(lines, source("cpu.py isa", results))


@published
def cpu_scaling() -> str:
    results = load("cpu_scaling")
    lines = (
        {"Threads": rows[0]["case"], **{row["threads"]: beside(row, "ours_ms", "torch_ms", 2) for row in rows}}
        for rows in grouped(results.rows, "case")
    )
    return table(lines, source("cpu.py scaling", results))
