"""Reads the results files, and works out the ratios that the tables show."""

from dataclasses import dataclass
from pathlib import Path

from harness import read_results

FOLDER = Path(__file__).parents[1] / "results"
DRAWN_ATTENTION_PEERS = ("flash3_us", "flashinfer_fa2_us", "flashinfer_fa3_us")
ATTENTION_PEERS = {
    "cuDNN": "cudnn_us", "flash": "flash_us", "FA3": "flash3_us", "FlashInfer": "flashinfer_us", "XQA": "xqa_us",
}  # fmt: skip
MLA_PEERS = {"fa2": "flashinfer_fa2_us", "fa3": "flashinfer_fa3_us"}
LLAMA_CPP_FORMS = ("llama_cpp_ms", "llama_cpp_flash_ms")
PROCESSORS = {"A": "", "B": "_avx2", "C": "_intel"}  # a column of the CPU's tables, and the suffix of its files

# For each file: a ratio, the time above it, and the times whose least is below it. The files' own ratios are rounded,
# and would be rounded twice.
RATIOS: dict[str, list[tuple[str, str, tuple[str, ...]]]] = {
    "attention": [("ratio", "ours_us", DRAWN_ATTENTION_PEERS), ("over_two_calls", "ours_us", ("two_calls_us",))],
    "attention_shapes": [("ratio", "ours_us", (*ATTENTION_PEERS.values(), "plain_us", "floor_us"))],
    "mla": [("ratio", "ours_us", tuple(MLA_PEERS.values()))],
    "mla_shapes": [
        ("ratio", "ours_us", (*MLA_PEERS.values(), "flash_mla_us")),
        ("over_flash_mla", "ours_us", ("flash_mla_dense_us",)),
    ],
    "linear": [("ratio", "ours_us", ("cublas_us",)), ("constant_ratio", "constant_us", ("cublas_us",))],
    "quantized": [
        ("ratio", "ours_us", ("marlin_us", "machete_us", "cutlass_us")),
        ("over_dense", "ours_us", ("dense_us",)),
    ],
    "candidate_head": [
        ("ratio", "samebits_us", ("torch_ops_us",)),
        ("over_full_head", "samebits_us", ("full_head_us",)),
    ],
    "experts": [("ratio", "ours_us", ("triton_us",)), ("over_floor", "ours_us", ("floor_us",))],
    "experts_step": [("ratio", "step_ms", ("floor_ms",))],
    "delta": [("ratio", "ours_us", ("fla_us",))],
    "generate": [("ratio", "ours_us", ("peer_us",))],
    "cpu_engines": [("ratio", "ours_ms", LLAMA_CPP_FORMS)],
    "host_time": [("ratio", "wrapper_us", ("torch_us",))],
}


@dataclass
class Row:
    """One line of a results file. A column that it lacks reads as empty."""

    values: dict[str, str]

    def __getitem__(self, column: str) -> str:
        return self.values.get(column) or ""

    def show(self, column: str, digits: int = 1, scale: float = 1, unit: str = "") -> str:
        return f"{float(self[column]) * scale:,.{digits}f}{unit}" if self[column] else ""


@dataclass
class Results:
    machine: str
    """The file's first line: the device and the versions."""
    rows: list[Row]

    def where(self, **wanted: str | tuple[str, ...]) -> list[Row]:
        """The rows that have, in each column, the value or one of the values."""
        allowed = {column: (value,) if isinstance(value, str) else value for column, value in wanted.items()}
        return [row for row in self.rows if all(row[column] in values for column, values in allowed.items())]


def load(name: str) -> Results:
    """results/NAME.csv. Each row gains its ratios, and the short name of its `card`."""
    machine, lines = read_results(FOLDER / f"{name}.csv")
    rows = [Row(line) for line in lines]
    for row in rows:
        row.values["card"] = machine.partition(";")[0].removeprefix("NVIDIA ").removesuffix(" 80GB HBM3")
        for ratio, ours, peers in RATIOS.get(name, []):
            times = [float(row[peer]) for peer in peers if row[peer]]
            row.values[ratio] = str(float(row[ours]) / min(times)) if row[ours] and times else ""
    return Results(machine, rows)
