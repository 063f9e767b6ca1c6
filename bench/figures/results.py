"""Reads the results files, and holds each figure against its target in targets.csv."""

import csv
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path

BENCH = Path(__file__).parents[1]
ATTENTION_PEERS = {"cuDNN": "cudnn_us", "flash": "flash_us", "FlashInfer": "flashinfer_us", "XQA": "xqa_us"}
MLA_PEERS = ("fa2_us", "fa3_us", "flash_mla_us")
PROCESSORS = {"A": "", "B": "_avx2", "C": "_intel"}  # a letter in the CPU's tables, and the suffix of its files

# For each file: a ratio, the time above it, and the times whose least is below it. The files' own ratios are rounded,
# which could hide a miss.
RATIOS = {
    "attention": [("ratio", "ours_us", (*ATTENTION_PEERS.values(), "plain_us"))],
    "mla": [
        ("ours_ratio", "ours_us", MLA_PEERS),
        ("one_lane_ratio", "one_lane_us", MLA_PEERS),
        ("ours_over_flash_mla", "ours_us", ("flash_mla_dense_us",)),
        ("one_lane_over_flash_mla", "one_lane_us", ("flash_mla_dense_us",)),
    ],
    "linear": [("ratio", "ours_us", ("cublas_us",)), ("default_ratio", "default_us", ("cublas_us",))],
    "candidate_head": [("ratio", "samebits_us", ("torch_ops_us",))],
    "generate": [("ratio", "ours_us", ("peer_us",))],
    "cpu_kernels": [("ratio", "ours_ms", ("torch_ms",))],
    "cpu_model": [("ratio", "step_ms", ("best_transformers_ms",)), ("verify_ratio", "verify_ms", ("step_ms",))],
}
QUANTISED_ALLOWANCE_US = 10  # a quantised candidate head's target is a multiple of its read, plus this


@dataclass(frozen=True)
class Target:
    name: str
    where: str
    figure: str
    target: str

    @property
    def bound(self) -> str:
        return self.target[2:]

    def covers(self, row: "Row") -> bool:
        wanted = (pair.split("=") for pair in self.where.split(";") if pair)
        return all(row[column] == value for column, value in wanted) and row.number(self.figure) is not None

    def is_met_by(self, value: float) -> bool:
        return {"<=": value <= float(self.bound), ">=": value >= float(self.bound)}[self.target[:2]]


@dataclass
class Row:
    """One line of a results file. A column that it lacks reads as empty."""

    values: dict[str, str]
    targets: dict[str, Target] = field(default_factory=dict)

    def __getitem__(self, column: str) -> str:
        return self.values.get(column) or ""

    def number(self, column: str) -> float | None:
        return float(self[column]) if self[column] else None

    def misses(self, column: str) -> bool:
        return column in self.targets and not self.targets[column].is_met_by(float(self[column]))

    def target(self, column: str) -> str:
        return self.targets[column].bound if column in self.targets else ""

    def show(self, column: str, digits: int = 1, scale: float = 1, unit: str = "") -> str:
        """A miss is bold, and has as many digits as it takes to look like one."""
        if (value := self.number(column)) is None:
            return ""
        if not self.misses(column):
            return f"{value * scale:,.{digits}f}{unit}"
        while digits < 9 and self.targets[column].is_met_by(round(value * scale, digits) / scale):
            digits += 1
        return f"**{value * scale:,.{digits}f}{unit}**"


@dataclass
class Results:
    machine: str
    """The file's first line: the device and the versions."""
    rows: list[Row]

    def where(self, **wanted: str | tuple[str, ...]) -> list[Row]:
        """The rows that have, in each column, the value or one of the values."""
        allowed = {column: (value,) if isinstance(value, str) else value for column, value in wanted.items()}
        return [row for row in self.rows if all(row[column] in values for column, values in allowed.items())]


def _read(path: Path) -> tuple[str, list[dict[str, str]]]:
    comment, *lines = path.read_text("utf-8").splitlines()
    return comment.removeprefix("# "), list(csv.DictReader(lines))


def all_targets() -> list[Target]:
    return [Target(**line) for line in _read(BENCH / "targets.csv")[1]]


def _derive(kind: str, row: Row, rows: list[Row]) -> None:
    if kind == "cpu_model":
        row.values["best_transformers_ms"] = min((each["transformers_ms"] for each in rows), key=float)
    if kind == "candidate_head" and row["up"] in ("int8", "int4"):
        row.values["over_read"] = str(
            (float(row["samebits_us"]) - QUANTISED_ALLOWANCE_US) / float(row["read_floor_us"])
        )
    for ratio, ours, peers in RATIOS.get(kind, []):
        times = [float(row[peer]) for peer in peers if row[peer]]
        row.values[ratio] = str(float(row[ours]) / min(times)) if row[ours] and times else ""


def load(name: str) -> Results:
    """results/NAME.csv. With a suffix of PROCESSORS, it is the same benchmark, and has the same targets."""
    machine, lines = _read(BENCH / "results" / f"{name}.csv")
    kind, rows = reduce(str.removesuffix, PROCESSORS.values(), name), [Row(line) for line in lines]
    targets = [target for target in all_targets() if target.name == kind]
    for row in rows:
        _derive(kind, row, rows)
        row.targets = {target.figure: target for target in targets if target.covers(row)}
    return Results(machine, rows)


def unmeasured_targets() -> list[Target]:
    """The targets that judge no row, as after a case is renamed or left out."""
    targets = all_targets()
    rows = [row for name in {target.name for target in targets} for row in load(name).rows]
    judging = {target for row in rows for target in row.targets.values()}
    return [target for target in targets if target not in judging]
