"""What every benchmark shares: its command line, the choice of its cases, and the file that stores their results.

A results file is CSV under one comment line, which says how every row in it was measured: the device, the versions,
and any setting that was not the default. Nothing here imports torch.
"""

import argparse
import csv
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

Row = Mapping[str, object]


class Case(NamedTuple):
    """One row of a results file."""

    key: Row
    """The columns that tell this row from the others. All the cases of a benchmark have the same ones."""
    measure: Callable[[], Row]
    """Gives the other columns. Inputs are made in here, so that a case which is not chosen costs nothing."""

    @property
    def name(self) -> str:
        return describe(self.key)

    def matches(self, words: str) -> bool:
        """Words match whole, so `batch=1` does not choose a batch of 16."""
        return all(re.search(rf"(?<![\w.]){re.escape(word)}(?![\w.])", self.name) for word in words.split())


def describe(row: Row) -> str:
    return " ".join(f"{column}={value}" for column, value in row.items())


def read_results(path: Path) -> tuple[str, list[dict[str, str]]]:
    """How the rows were measured, and the rows."""
    comment, _, table = path.read_text("utf-8-sig").strip().partition("\n")
    if not comment.startswith("# "):
        raise ValueError("its first line is not a comment that names the device")
    return comment.removeprefix("# "), list(csv.DictReader(table.strip().splitlines()))


def write_results(path: Path, machine: str, rows: Sequence[Row]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list({column: None for row in rows for column in row}), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    path.write_text(f"# {machine}\n{text.getvalue()}", "utf-8")


class Benchmark(argparse.ArgumentParser):
    """A benchmark's command line. Add its own options, parse them, and hand its cases to `run`."""

    def __init__(self, description: str | None) -> None:
        super().__init__(description=description)
        self._settings: list[argparse.Action] = []
        self.add_argument(
            "-k", dest="filters", action="append", metavar="WORDS",
            help="run only the cases whose names hold all these words; repeat it to choose more cases",
        )  # fmt: skip
        self.add_argument("--list", action="store_true", help="print the names of the chosen cases, and run nothing")
        self.add_argument("-o", "--output", type=Path, help="a CSV file to merge the rows into")

    def add_setting(self, *names: str, **options: Any) -> None:
        """Adds an option that changes what a row means, so that rows measured with another value are kept apart."""
        self._settings.append(self.add_argument(*names, **options))

    def run(self, cases: Iterable[Case], arguments: argparse.Namespace, machine: Callable[[], str]) -> list[Row]:
        """Measures the chosen cases, and prints and returns their rows. `machine` names the device and the versions."""
        chosen = [case for case in cases if any(map(case.matches, arguments.filters or [""]))]
        for words in arguments.filters or []:
            if not any(case.matches(words) for case in chosen):
                self.error(f"no case matches {words!r}; --list prints their names")
        if arguments.list:
            print(*(case.name for case in chosen), sep="\n")
            return []

        settings = {setting: getattr(arguments, setting.dest) for setting in self._settings}
        changed = [f"{setting.dest}={value}" for setting, value in settings.items() if value != setting.default]
        header = "; ".join([machine(), *changed])
        rows = self._rows_to_merge_with(arguments.output, header, chosen) if arguments.output else {}
        kept = len(rows.keys() - {case.name for case in chosen})
        print(f"# {header}", flush=True)
        for case in chosen:
            figures = {column: round(x, 3) if isinstance(x, float) else x for column, x in case.measure().items()}
            rows[case.name] = {**case.key, **figures}
            print(describe(rows[case.name]), flush=True)
        if arguments.output:
            write_results(arguments.output, header, list(rows.values()))
            print(f"# {arguments.output}: {len(rows) - kept} measured, {kept} kept from before")
        return [rows[case.name] for case in chosen]

    def _rows_to_merge_with(self, path: Path, header: str, chosen: Sequence[Case]) -> dict[str, Row]:
        """The stored rows by case name, or none if all will be replaced. It refuses before anything is measured."""
        if not path.parent.is_dir():
            self.error(f"there is no folder {path.parent}")
        if not path.exists() or path.stat().st_size == 0:
            return {}
        try:
            stored_header, stored = read_results(path)
            rows: dict[str, Row] = {describe({column: row[column] for column in chosen[0].key}): row for row in stored}
        except KeyError as column:
            self.error(f"{path} holds another benchmark's results: it has no column {column}")
        except (OSError, ValueError) as error:
            self.error(f"cannot read results from {path}: {error}")
        if len(rows) < len(stored):
            self.error(f"{path} has several rows for one case, so it does not hold this benchmark's results")
        if rows.keys() <= {case.name for case in chosen}:
            return {}
        if stored_header != header:
            self.error(
                f"{path} would mix rows that were measured differently.\n"
                f"  stored: {stored_header}\n  now:    {header}\n"
                "Measure all of its cases, write to another file, or delete it first."
            )
        return rows
