"""The manual: its code runs, its commands exist and its links lead somewhere.

A page's Python blocks run in order, as one program.
"""

import os
import re
import shlex
import textwrap
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from samebits import Decoder
from samebits.check.specs import PUBLIC_SPECS
from samebits.cli import _parser, main
from tiny_models import REAL_MODEL, factors_of

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
SHELLS, NOT_RUN = ("sh", "console"), ("text", "json", "cmake")
MODEL, HEAD_FILE = re.compile(r'"HuggingFaceTB/SmolLM2-\w+-Instruct"'), '"head.safetensors"'
SEES_A_GPU = "torch.cuda.is_available()"


class Block(NamedTuple):
    language: str
    code: str
    lines_before: int

    @property
    def needs_gpu(self):
        return "cuda" in self.code and SEES_A_GPU not in self.code


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def blocks_of(page, *languages):
    text = text_of(page)
    blocks = [Block(m[1], textwrap.dedent(m[2]), text.count("\n", 0, m.start(2))) for m in FENCED.finditer(text)]
    return [block for block in blocks if not languages or block.language in languages]


def programs():
    """For each page and device: the blocks that come before the real model is loaded, and then all of them."""
    for page in PAGES:
        for device in ("cpu", "cuda"):
            blocks = [block for block in blocks_of(page, "python") if device == "cuda" or not block.needs_gpu]
            plain = next((place for place, block in enumerate(blocks) if MODEL.search(block.code)), len(blocks))
            if plain > 0:
                yield pytest.param(page, blocks[:plain], device, id=f"{page}-{device}")
            if plain < len(blocks):
                yield pytest.param(page, blocks, device, id=f"{page}-model-{device}", marks=pytest.mark.real_model)


@pytest.fixture(scope="module")
def head_file(tmp_path_factory):
    """Stands for the file that `samebits factorize` writes, which takes minutes on a CPU."""
    path = tmp_path_factory.mktemp("docs") / "head.safetensors"
    factors_of(Decoder.from_pretrained(REAL_MODEL, "cpu").lm_head).save(path)
    return path


@pytest.mark.parametrize(("page", "blocks", "device"), list(programs()))
def test_the_code_runs(page, blocks, device, request):
    program = "".join(block.code for block in blocks)
    assert "samebits" in program
    head = os.fspath(request.getfixturevalue("head_file")) if HEAD_FILE in program else ""
    picks_its_device = "cuda" in program or MODEL.search(program)
    names = {"__name__": "manual"}
    with nullcontext() if picks_its_device else torch.device(device):
        for block in blocks:
            code = MODEL.sub(lambda _: repr(REAL_MODEL), block.code).replace(HEAD_FILE, repr(head))
            code = code.replace(SEES_A_GPU, repr(device == "cuda"))
            exec(compile("\n" * block.lines_before + code, ROOT / page, "exec"), names)


@pytest.mark.parametrize("page", PAGES)
def test_no_block_escapes_the_tests(page):
    assert 2 * len(blocks_of(page)) == text_of(page).count("```")
    assert {block.language for block in blocks_of(page)} <= {"python", *SHELLS, *NOT_RUN}


def commands(program, pages=PAGES):
    """The arguments of each use of a program in a shell block. In a `console` block, commands follow a `$`."""
    for page in pages:
        for block in blocks_of(page, *SHELLS):
            lines = block.code.replace("\\\n", " ").splitlines()
            if block.language == "console":
                lines = [line[2:] for line in lines if line.startswith("$ ")]
            for command in (part for line in lines for part in re.split(r" (?:&&|\|\||\||;|>) ", line)):
                words = shlex.split(command, comments=True)
                while words and re.match(r"\w+=", words[0]):
                    del words[0]
                if words[:1] == [program]:
                    yield words[1:]


@pytest.mark.parametrize("arguments", list(commands("samebits")), ids=" ".join)
def test_samebits_commands_parse(arguments):
    assert _parser().parse_args(arguments).command == arguments[0]


@pytest.mark.real_model
def test_the_readmes_demo_is_answered_and_gains_from_drafts(device, capsys):
    [demo] = (words for words in commands("samebits", ["README.md"]) if "--check" in words)
    assert f'"{demo[-1]}"' in text_of("Makefile")
    # Adapting follows the clock, which a test must not.
    assert main(["generate", REAL_MODEL, *demo[2:], "--no-adapt", "--device", device.type]) == 0
    text, _, check, figures = capsys.readouterr().out.splitlines()
    assert text.startswith("There are eight planets in the solar system: Mercury, Venus,")
    assert check.startswith("check passed")
    assert float(re.search(r"([\d.]+) tokens per pass", figures)[1]) > 2.5


@pytest.mark.real_model
def test_the_readmes_run_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    [block] = blocks_of("README.md", "console")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    for line in block.code.splitlines():
        if line.startswith("$ "):
            assert main(shlex.split(line.replace("HuggingFaceTB/SmolLM2-135M-Instruct", REAL_MODEL))[2:]) == 0
            printed = capsys.readouterr().out
        else:
            assert line in printed


def mentions(pattern):
    found = {name for page in PAGES for name in re.findall(pattern, text_of(page), re.MULTILINE)}
    assert found
    return found


def test_make_targets_exist():
    used = {word for words in commands("make") for word in words if re.fullmatch(r"\w[\w-]*", word)}
    assert used | mentions(r"`make (\w[\w-]*)") <= set(re.findall(r"^([\w-]+):", text_of("Makefile"), re.MULTILINE))


def test_scripts_exist():
    assert [script for script in mentions(r"\bpython ([\w/]+\.py)") if not (ROOT / script).exists()] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\((?!https://)([^)\s]+)\)", FENCED.sub("", text_of(page)))


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md", "CONTRIBUTING.md"])
def test_links_lead_somewhere(page):
    page = ROOT / page
    for link in links(page):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= set(links("README.md"))


def test_numerics_has_every_op():
    orders = text_of("docs/numerics.md").partition("## Orders of sums")[2]
    headings_and_first_cells = " ".join(re.findall(r"^(?:### .*|\| `[^|]*)", orders, re.MULTILINE))
    assert set(PUBLIC_SPECS) <= set(re.findall(r"\w+", headings_and_first_cells))
