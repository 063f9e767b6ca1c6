"""Writes the manual's tables and the README's chart from bench/results. It leaves alone those that are current.

A table stands between `<!-- table: NAME -->` and `<!-- end -->`, where NAME is a function of figures/tables.py.
"""

import argparse
import re
import sys
from pathlib import Path

from figures.headline import chart_stamp, draw_chart
from figures.tables import TABLES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
CHART = ROOT / "docs" / "speed.svg"
MARKED = re.compile(r"^<!-- table: (\w+) -->\n.*?^<!-- end -->$", re.DOTALL | re.MULTILINE)


def with_current_tables(text: str) -> tuple[str, list[str]]:
    """The page, and the names of the tables that had to change."""
    stale = []

    def current(marked: re.Match[str]) -> str:
        new = f"<!-- table: {marked[1]} -->\n\n{TABLES[marked[1]]()}\n\n<!-- end -->"
        if new != marked[0]:
            stale.append(marked[1])
        return new

    return MARKED.sub(current, text), stale


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file is out of date")
    check = parser.parse_args().check

    texts = {page: page.read_text("utf-8") for page in PAGES}
    placed = {name for text in texts.values() for name in MARKED.findall(text)}
    problems = [f"no page has the table {name}" for name in TABLES if name not in placed]
    problems += [f"figures/tables.py has no table {name}" for name in placed if name not in TABLES]
    if problems:
        sys.exit("\n".join(problems))
    try:
        pages = {page: with_current_tables(text) for page, text in texts.items()}
    except FileNotFoundError as error:
        sys.exit(f"{error.filename} is missing: run its benchmark with --output")

    stale = [f"the table {name} in {page.relative_to(ROOT)}" for page, (_, names) in pages.items() for name in names]
    if not CHART.exists() or chart_stamp() not in CHART.read_text("utf-8"):
        stale.append(f"the chart {CHART.relative_to(ROOT)}")
        if not check:
            draw_chart(CHART)
    if check:
        for figure in stale:
            print(f"{figure} is out of date: run python bench/publish.py", file=sys.stderr)
        return 1 if stale else 0
    for page, (text, names) in pages.items():
        if names:
            page.write_text(text, "utf-8")
    for figure in stale:
        print(f"rewrote {figure}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
