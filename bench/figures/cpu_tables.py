"""The tables of docs/cpu.md."""

from collections.abc import Callable, Mapping

from figures.markdown import Cells, grouped, source, table, versus
from figures.results import LLAMA_CPP_FORMS, PROCESSORS, Row, load


def on_each_processor(mode: str, cells: Callable[[list[Row]], Mapping[str, str]]) -> str:
    """`cells` gives one processor's cell for each case, from the rows of its file."""
    runs = {name: load(f"cpu_{mode}{suffix}") for name, suffix in PROCESSORS.items()}
    lines: dict[str, dict[str, str]] = {}
    for name, results in runs.items():
        for case, cell in cells(results.rows).items():
            lines.setdefault(case, {"Case": case})[name] = cell
    machines = "\n".join(f"- {name}: {results.machine}" for name, results in runs.items())
    return table(lines.values(), f"From `python bench/cpu.py {mode}`:", machines)


def cpu_kernels() -> str:
    return on_each_processor("kernels", lambda rows: {row["case"]: versus(row, "ours_ms", "torch_ms") for row in rows})


def cpu_model() -> str:
    def cells(rows: list[Row]) -> Cells:
        best = min((row["transformers_ms"] for row in rows), key=float)
        steps = {row["dtype"]: versus(Row(row.values | {"best_ms": best}), "step_ms", "best_ms") for row in rows}
        return {
            **{f"Step in {dtype}": cell for dtype, cell in steps.items()},
            **{f"Verify pass in {row['dtype']}": versus(row, "verify_ms", "step_ms") for row in rows},
        }

    return on_each_processor("model", cells)


def cpu_quantized() -> str:
    results = load("cpu_quantized")
    lines = (
        {"Rows": row["rows"], **{form: versus(row, f"{form}_ms", "bfloat16_ms", 2) for form in ("int4", "float8")}}
        for row in results.rows
    )
    return table(lines, source("cpu.py quantized", results))


def cpu_engines() -> str:
    results = load("cpu_engines")

    def cells(row: Row) -> Cells:
        best = Row(row.values | {"best_ms": min((row[form] for form in LLAMA_CPP_FORMS), key=float)})
        return {
            "Pass": row["pass"].capitalize(),
            "llama.cpp": versus(best, "ours_ms", "best_ms"),
            "transformers": versus(row, "ours_ms", "transformers_ms"),
        }

    return table(map(cells, results.rows), source("cpu.py engines", results))


def cpu_isa() -> str:
    results = load("cpu_isa")
    names = {"Portable": "portable_ms", "AVX2": "avx2_ms", "AVX-512": "avx512_ms", "With the unit": "avx512_bf16_ms"}
    names = {name: column for name, column in names.items() if results.rows[0][column]}
    lines = ({"Case": row["case"], **{name: row.show(isa) for name, isa in names.items()}} for row in results.rows)
    return table(lines, source("cpu.py isa", results))


def cpu_scaling() -> str:
    results = load("cpu_scaling")
    lines = (
        {"Threads": rows[0]["case"], **{row["threads"]: versus(row, "ours_ms", "torch_ms", 2) for row in rows}}
        for rows in grouped(results.rows, "case")
    )
    return table(lines, source("cpu.py scaling", results))


CPU_TABLES = [cpu_kernels, cpu_quantized, cpu_engines, cpu_model, cpu_isa, cpu_scaling]
