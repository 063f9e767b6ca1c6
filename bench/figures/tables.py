"""The manual's tables of figures. Each function in `TABLES` gives the Markdown that stands between its markers."""

from collections.abc import Callable
from statistics import mean

from drawn import LINEAR_BANDS
from figures.cpu_tables import CPU_TABLES
from figures.headline import Group, groups
from figures.markdown import Cells, by_rows, by_seed, counts, grouped, mean_and_worst, source, table, versus
from figures.results import ATTENTION_PEERS, MLA_PEERS, Row, load

OPEN_ENDED = ("chat", "code", "maths")  # of the prompts of drafts.py
TABLES: dict[str, Callable[[], str]] = {function.__name__: function for function in CPU_TABLES}


def published(function: Callable[[], str]) -> Callable[[], str]:
    TABLES[function.__name__] = function
    return function


@published
def headline() -> str:
    def line(group: Group) -> Cells:
        ends = dict.fromkeys(f"{ratio:.2f}" for ratio in (min(group.ratios), max(group.ratios)))
        wins = f"{sum(ratio < 1 for ratio in group.ratios)} of {len(group.ratios)}"
        figures = {"Our time over theirs": " to ".join(ends), "Shapes won": wins}
        return {"Call": group.call, "Peer": group.peer, **figures, "Card": group.card}

    texts, decoder = load("divergence"), load("generate")
    [ours], [theirs] = texts.where(engine="samebits"), texts.where(engine="transformers")
    [step] = decoder.where(model="8b", case="step, batch 1")
    rates = {row["engine"]: float(row["tokens_per_s"]) for row in load("engine").rows}
    cpu = {row["pass"]: row.show("ratio", 2) for row in load("cpu_engines").rows}
    return table(
        map(line, groups()),
        f"- On an {step['card']}, a model of Llama-3.1-8B's shape decodes "
        f"{step.show('tokens_per_s', 0)} tokens/s at batch 1.\n"
        f"- On 256 mixed requests, the engine gives {rates['samebits'] / rates['vllm']:.2f} of vLLM's tokens/s, and "
        f"{rates['samebits'] / rates['vllm_invariant']:.2f} of its batch-invariant mode's. vLLM with\n"
        f"  our plugin gives {rates['vllm_plugin'] / rates['vllm']:.2f} and "
        f"{rates['vllm_plugin'] / rates['vllm_invariant']:.2f}.\n"
        f"- On [two CPU cores](docs/cpu.md#beside-llamacpp), SmolLM2-360M takes {cpu['step']} of llama.cpp's time for"
        f"\n  a step, and {cpu['prefill']} for a prefill.\n"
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
    results = load("attention")
    lines = [{"Calls": rows[0]["band"], **by_seed(rows, "ratio")} for rows in grouped(results.rows, "band")]
    if mixed := results.where(band="mixed"):
        lines.append({"Calls": "mixed, over two calls of ours", **by_seed(mixed, "over_two_calls")})
    return table(lines, source("attention.py", results))


@published
def attention_shapes() -> str:
    def line(row: Row) -> Cells:
        return {
            **counts(row, "batch", "rows"),
            "Keys": row.show("keys", 0) + (", skewed" if row["case"] == "skewed" else ""),
            "Heads, `D`": row["heads"].replace("x", ", "),
            "Ours": row.show("ours_us"),
            **{peer: row.show(column) for peer, column in peers.items()},
            "Ratio": row.show("ratio", 2),
            "Read share": "" if row["case"] == "prefill" else row.show("read_share", 0, 100, "%"),
        }

    results = load("attention_shapes")
    contests = results.where(plain_us="", floor_us="")
    peers = {peer: column for peer, column in ATTENTION_PEERS.items() if any(row[column] for row in contests)}
    return table(map(line, contests), source("attention_shapes.py", results))


@published
def attention_variants() -> str:
    results = load("attention_shapes")
    lines = (
        {"Variant": row["case"], **counts(row, "batch", "rows", "keys"), "`D`": row["heads"].partition("x")[2],
         "Ours": row.show("ours_us"), "Plain": row.show("plain_us"), "Ratio": row.show("ratio", 2)}
        for row in results.rows if row["plain_us"]
    )  # fmt: skip
    return table(lines, source("attention_shapes.py", results))


@published
def rope_kv_write() -> str:
    results = load("attention_shapes")
    lines = (
        {"Norms of `q` and `k`": "yes" if row["case"].endswith("with norms") else "no", **counts(row, "batch", "rows"),
         "Ours": row.show("ours_us"), "Floor": row.show("floor_us"), "Ratio": row.show("ratio", 2)}
        for row in results.rows if row["floor_us"]
    )  # fmt: skip
    return table(lines, source("attention_shapes.py", results))


@published
def mla() -> str:
    results = load("mla")
    lines = ({"Calls": rows[0]["band"], **by_seed(rows, "ratio")} for rows in grouped(results.rows, "band"))
    return table(lines, source("mla.py", results))


@published
def mla_dense() -> str:
    results = load("mla_shapes")
    lines = (
        {**counts(row, "batch", "rows", "heads"),
         "Keys": ("up to " if row["case"] == "ragged" else "") + row.show("keys", 0), "Ours": row.show("ours_us"),
         **{peer: row.show(column) for peer, column in MLA_PEERS.items()}, "Ratio": row.show("ratio", 2),
         "FlashMLA": row.show("flash_mla_dense_us"), "Ratio to FlashMLA": row.show("over_flash_mla", 2)}
        for row in results.where(case=("dense", "ragged"))
    )  # fmt: skip
    return table(lines, source("mla_shapes.py", results))


@published
def mla_sparse() -> str:
    results = load("mla_shapes")
    lines = (
        {**counts(row, "batch", "rows", "heads", "keys"), "Ours": row.show("ours_us"),
         "FlashMLA": row.show("flash_mla_us"), "Ratio": row.show("ratio", 2)}
        for row in results.where(case="sparse")
    )  # fmt: skip
    return table(lines, source("mla_shapes.py", results))


@published
def linear() -> str:
    def line(rows: list[Row]) -> Cells:
        low, high = LINEAR_BANDS[rows[0]["band"]]
        return {
            "Rows": f"{low} to {high:,}",
            **by_seed(rows, "ratio"),
            "All, with `constant_weight`": mean_and_worst(rows, "constant_ratio"),
        }

    results = load("linear")
    return table(map(line, grouped(results.rows, "band")), source("linear.py", results))


@published
def quantized() -> str:
    def line(rows: list[Row]) -> Cells:
        cells = dict(counts(rows[0], "rows"))
        for own in grouped(rows, "format"):
            cells[f"{own[0]['format']} over its peer"] = mean_and_worst(own, "ratio")
            cells[f"{own[0]['format']} over our bfloat16"] = mean_and_worst(own, "over_dense")
        return cells

    results = load("quantized")
    return table(map(line, grouped(results.rows, "rows")), source("quantized.py", results))


@published
def experts() -> str:
    results = load("experts")
    lines = (
        {"Model": row["model"], **counts(row, "rows"), "Ours": row.show("ours_us"), "Triton": row.show("triton_us"),
         "Ratio": row.show("ratio", 2), "Over the floor": row.show("over_floor", 2)}
        for row in results.rows
    )  # fmt: skip
    return table(lines, source("experts.py", results))


@published
def experts_step() -> str:
    results = load("experts_step")
    lines = (
        {"Shape": row["model"], "Step, ms": row.show("step_ms", 2), "Floor, ms": row.show("floor_ms", 2),
         "Ratio": row.show("ratio", 2)}
        for row in results.rows
    )  # fmt: skip
    return table(lines, source("experts_step.py", results))


@published
def delta() -> str:
    results = load("delta")
    lines = (
        {**counts(row, "heads", "batch", "rows"), "Ours": row.show("ours_us"), "Peer": row.show("fla_us"),
         "Ratio": row.show("ratio", 2)}
        for row in results.rows
    )  # fmt: skip
    return table(lines, source("delta.py", results))


@published
def generate() -> str:
    results = load("generate")
    lines = (
        {"Model": row["model"].upper(), "Case": row["case"], "Ours, ms": row.show("ours_us", 2, 1e-3),
         "Tokens/s": row.show("tokens_per_s", 0), "Compared with": row["peer"],
         "Its time, ms": row.show("peer_us", 2, 1e-3), "Ratio": row.show("ratio", 2)}
        for row in results.rows
    )  # fmt: skip
    return table(lines, source("generate.py", results))


@published
def engine() -> str:
    def cell(row: Row, column: str, digits: int) -> str:
        ratio = "" if row is peer else f" ({float(row[column]) / float(peer[column]):.2f})"
        return row.show(column, digits) + ratio

    results = load("engine")
    [peer] = results.where(engine="vllm")
    names = {
        "samebits": "samebits",
        "vllm": "vLLM",
        "vllm_invariant": "vLLM, batch-invariant",
        "vllm_plugin": "vLLM with our plugin",
    }
    lines = (
        {"Engine": names[row["engine"]],
         **{f"Step at batch {batch}, ms": cell(row, f"step_ms_batch_{batch}", 2) for batch in (1, 64)},
         "Mixed load, tokens/s": cell(row, "tokens_per_s", 0), "Its first call": cell(row, "first_tokens_per_s", 0)}
        for row in results.rows
    )  # fmt: skip
    return table(lines, source("engine.py", results))


@published
def engine_host() -> str:
    results = load("engine_host")
    lines = (
        {"Settings": row["settings"], "Seconds": row.show("seconds", 2), "GPU busy": row.show("busy", 1, 100, "%")}
        for row in results.rows
    )
    return table(lines, source("engine_host.py", results))


@published
def training() -> str:
    results = load("training")
    lines = (
        {"Call": row["call"], "Ours, ms": row.show("samebits_ms", 0), "transformers, ms": row.show("stock_ms", 0),
         "Ratio": f"{float(row['samebits_ms']) / float(row['stock_ms']):.2f}",
         "Ours, GB": row.show("samebits_gb"), "transformers, GB": row.show("stock_gb")}
        for row in results.rows
    )  # fmt: skip
    return table(lines, source("training.py", results))


@published
def engine_growth() -> str:
    results = load("engine_growth")
    lines = (
        {**counts(row, "prompts"), "Seconds": row.show("seconds", 2), "Memory, MB": row.show("python_mb"),
         "Pages in the cache": row.show("pages", 0)}
        for row in results.rows
    )  # fmt: skip
    return table(lines, source("engine_growth.py", results))


@published
def drafts() -> str:
    results = load("drafts")
    lines = (
        {"Prompts": rows[0]["prompts"], "Temperature": rows[0]["temperature"],
         **{row["draft"].capitalize(): f"{row.show('speedup', 2)}x ({row.show('tokens_per_pass')})" for row in rows}}
        for rows in grouped(results.rows, "prompts", "temperature")
    )  # fmt: skip
    return table(lines, source("drafts.py", results))


@published
def self_drafts() -> str:
    results, accepted = load("self_drafts"), load("drafts")

    def line(row: Row) -> Cells:
        shape, head = row["draft"].split(", ")
        passes = accepted.where(prompts=OPEN_ENDED, draft=f"self, {shape.replace(' of', 's of')}")
        cells = {
            "Draft": shape,
            "Its head": head,
            "Round, ms": row.show("ours_ms", 2),
            "In steps": row.show("ratio", 2),
        }
        if not passes or head != "int4":
            return cells
        tokens = mean(float(each["tokens_per_pass"]) for each in passes)
        return cells | {"Tokens a round": f"{tokens:.2f}", "Projected speed-up": f"{tokens / float(row['ratio']):.2f}x"}

    return table(map(line, results.where(case="round")), source("self_drafts.py", results))


@published
def adapting() -> str:
    results = load("self_drafts")
    lines = (
        {**counts(rows[0], "batch"), **{row["draft"].capitalize(): row.show("ratio", 3) for row in rows}}
        for rows in grouped(results.where(case="adapting"), "batch")
    )
    return table(lines, source("self_drafts.py", results))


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
        {"Case": rows[0]["case"], **by_rows(rows, lambda row: versus(row, "ours_us", "torch_us"))}
        for rows in grouped(results.rows, "case")
    )
    return table(lines, source("sampling.py", results))


@published
def host_time() -> str:
    results = load("host_time")
    lines = (
        {"Op": f"`{row['op']}`", "Wrapper": row.show("wrapper_us", 0),
         "Given `out` and `workspace`": row.show("given_buffers_us", 0), "torch's nearest op": row.show("torch_us", 0),
         "Wrapper's ratio": row.show("ratio", 2)}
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
            "Ratio": row.show("ratio", 2),
            "Full head": row.show("full_head_us", 0),
            "Ratio to full head": row.show("over_full_head", 2),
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


@published
def perplexity() -> str:
    results = load("perplexity")
    [plain] = results.where(layers="bfloat16")
    lines = (
        {"Layers": row["layers"].replace("_", " "), "LM head": row["head"], "Perplexity": row.show("perplexity", 2),
         "Change": f"{float(row['perplexity']) / float(plain['perplexity']) - 1:+.1%}",
         "In memory, MB": row.show("held_mb", 0), "Read in a step, MB": row.show("read_mb", 0)}
        for row in results.rows
    )  # fmt: skip
    return table(lines, source("perplexity.py", results))
