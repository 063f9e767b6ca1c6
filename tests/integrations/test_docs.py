"""The manual's links, and the code of the pages that stand alone."""

import re
from pathlib import Path

import pytest

from tiny_models import REAL_MODEL

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))]
RUNNABLE = [
    "README.md",
    "docs/mla.md",
    "docs/sampling.md",
    "docs/integrations/flash.md",
    "docs/integrations/pytorch.md",
    pytest.param("docs/integrations/transformers.md", marks=pytest.mark.real_model),
]


@pytest.mark.parametrize("page", RUNNABLE)
def test_the_code_runs(page):
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE))
    assert "samebits" in code
    exec(compile(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(REAL_MODEL)), page, "exec"), {})


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    page = ROOT / page
    for link in re.findall(r"\]\((?!https://)([^)\s]+)\)", page.read_text()):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
