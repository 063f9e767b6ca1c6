"""Writes the manual's tables and the README's chart from bench/results and bench/targets.csv.

A table stands between `<!-- table: NAME -->` and `<!-- end -->`, where NAME is a function of figures/tables.py.
"""

import argparse
import re
import sys
from pathlib import Path

from figures.headline import chart_stamp, draw_chart
from figures.results import unmeasured_targets
from figures.tables import TABLES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
CHART = ROOT / "docs" / "speed.svg"
MARKED = re.compile(r"^<!-- table: (\w+) -->\n.*?^<!-- end -->$", re.DOTALL | re.MULTILINE)


def with_current_tables(text: str) -> str:
    def current(marked: re.Match[str]) -> str:
        try:
            table = TABLES[marked[1]]()
        except FileNotFoundError as error:
            table = f"No run is recorded in `bench/results/{Path(error.filename).name}`."
        return f"<!-- table: {marked[1]} -->\n\n{table}\n\n<!-- end -->"

    return MARKED.sub(current, text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file is out of date")
    check = parser.parse_args().check

    texts = {page: page.read_text("utf-8") for page in PAGES}
    placed = {name for text in texts.values() for name in MARKED.findall(text)}
    problems = [f"no page has the table {name}" for name in TABLES if name not in placed]
    problems += [f"no result for {target}" for target in unmeasured_targets()]
    stale = {page: new for page, text in texts.items() if (new := with_current_tables(text)) != text}
    if check:
        chart_is_stale = not CHART.exists() or chart_stamp() not in CHART.read_text("utf-8")
        files = [*stale, *([CHART] if chart_is_stale else [])]
        problems += [f"{file.relative_to(ROOT)} is out of date: run python bench/publish.py" for file in files]
    else:
        for page, text in stale.items():
            page.write_text(text, "utf-8")
        draw_chart(CHART)
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
