"""Tables, and the kinds of cell that several of them share."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence

from figures.results import Results, Row

Cells = Mapping[str, str]
"""One line of a table, by column heading."""


def table(lines: Iterable[Cells], *sources: str) -> str:
    lines = list(lines)
    headings = list(dict.fromkeys(heading for line in lines for heading in line))
    grid = [headings, ["---"] * len(headings), *([line.get(heading, "") for heading in headings] for line in lines)]
    text = "\n".join("|" + "".join(f" {cell} |" if cell else " |" for cell in cells) for cells in grid)
    return "\n\n".join([text, *sources])


def source(command: str, results: Results) -> str:
    return f"From `python bench/{command}`: {results.machine}."


def grouped(rows: Iterable[Row], *columns: str) -> list[list[Row]]:
    """The rows that agree in these columns, in the order in which they first come."""
    found: dict[tuple[str, ...], list[Row]] = {}
    for row in rows:
        found.setdefault(tuple(row[column] for column in columns), []).append(row)
    return list(found.values())


def counts(row: Row, *columns: str) -> Cells:
    return {column.capitalize(): row.show(column, 0) for column in columns}


def by_rows(rows: Sequence[Row], cell: Callable[[Row], str], note: str = "") -> Cells:
    """A column for each row count, in ascending order."""
    rows = sorted(rows, key=lambda row: int(row["rows"]))
    return {("1 row" if row["rows"] == "1" else f"{row.show('rows', 0)} rows") + note: cell(row) for row in rows}


def mean_and_worst(rows: Sequence[Row], column: str) -> str:
    """Of a column of ratios. The mean is geometric."""
    ratios = [float(row[column]) for row in rows if row[column]]
    return f"{statistics.geometric_mean(ratios):.2f} ({max(ratios):.2f})" if ratios else ""


def by_seed(rows: Sequence[Row], column: str) -> Cells:
    return {f"Seed {own[0]['seed']}": mean_and_worst(own, column) for own in grouped(rows, "seed")}


def versus(row: Row, ours: str, theirs: str, digits: int = 1) -> str:
    """Our time, the peer's and their ratio, in one cell."""
    return f"{row.show(ours, digits)} / {row.show(theirs, digits)} = {float(row[ours]) / float(row[theirs]):.2f}"
