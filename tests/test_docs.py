"""The manual's examples run, its generated pages are current, and its links lead somewhere."""

import re
import runpy
import shlex
import sys
from pathlib import Path
from types import ModuleType

import pytest
from ruamel.yaml import YAML

from fedsim_des.scenario.loading import load

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = sorted(page.stem for page in DOCS.glob("*.md") if re.search("^```(yaml|python)", page.read_text(), re.M))
REST = {"clients": 20, "problem": {"data": "digits"}, "methods": {"m": {"cohort": 2}}}


def blocks(page):
    return re.findall(r"^```([^\n]*)\n(.*?)^```", (DOCS / f"{page}.md").read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES)
def test_a_page_runs_as_written(page, command, simulate, tmp_path, monkeypatch):
    """A block that opens with a file name is that file. Other Python is a notebook's cell, and `sh` is typed.

    Other YAML is completed to a scenario, which runs briefly or, if it names trace files, is only validated.
    """
    notebook = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    monkeypatch.syspath_prepend(tmp_path)
    for language, code in blocks(page):
        if named := re.match(r"# (\S+\.(?:py|yaml))\n", code):
            Path(named[1]).write_text(code)
        elif language == "yaml":
            scenario = REST | YAML(typ="safe").load(code) | {"seeds": 1, "stop": {"rounds": 2}}
            assert load(scenario) if "path:" in code else (simulate(scenario).runs["rounds"] == 2).all()
        elif language == "python":
            exec(code, vars(notebook))
        elif language == "sh":
            for line in code.splitlines():
                status, printed = command(*shlex.split(line)[1:])
                assert status == 0, printed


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
