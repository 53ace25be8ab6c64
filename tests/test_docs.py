"""The manual's examples run, its generated pages are current, and its links lead somewhere."""

import re
import runpy
import shlex
import sys
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
GUIDES = ["tutorial", "scenarios", "studies", "own-model", "own-sampler", "own-algorithm"]


def blocks(page):
    return re.findall(r"^```([^\n]*)\n(.*?)^```", (DOCS / f"{page}.md").read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", GUIDES)
def test_a_guide_runs_as_written(page, command, tmp_path, monkeypatch):
    """A block that opens with a file name is that file; other Python is a notebook's cell; `sh` is typed."""
    notebook = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    monkeypatch.syspath_prepend(tmp_path)
    for language, code in blocks(page):
        if named := re.match(r"# (\S+\.(?:py|yaml))\n", code):
            Path(named[1]).write_text(code)
        elif language == "python":
            exec(code, vars(notebook))
        elif language == "sh":
            for line in code.splitlines():
                status, printed = command(*shlex.split(line)[1:])
                assert status == 0, printed
    assert any(tmp_path.iterdir())


@pytest.mark.parametrize(("page", "limit"), [("own-sampler", 20), ("own-algorithm", 40)])
def test_extensions_are_short(page, limit):
    assert len(blocks(page)[0][1].splitlines()[1:]) < limit


def test_the_generated_pages_are_current():
    for page, write in runpy.run_path(DOCS / "reference.py")["PAGES"].items():
        assert (DOCS / page).read_text() == write(), "run `python docs/reference.py`"


def test_links_lead_to_files():
    for page in [ROOT / "README.md", *DOCS.glob("*.md")]:
        for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name}: {link}"
