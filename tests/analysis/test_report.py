import re
import sys
from base64 import b64decode
from html.parser import HTMLParser
from io import StringIO
from xml.etree import ElementTree

import pandas as pd
import pytest
from rich.console import Console

from fedsim_des.analysis.console import print_summary
from fedsim_des.analysis.report import write_report

NAMES = ["<b>x</b>", "=1+1", "a/b", "$x_", "../x", "$a^b^c$", "[red]x", "_x"]
GROUPS = ("<b>y</b>", "$y_")


class Page(HTMLParser):
    def __init__(self, results):
        super().__init__()
        self.tags, self.texts, self.sources = set(), [], []
        self.feed(write_report(results).read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self.texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def printed(results):
    console = Console(file=StringIO(), width=80)
    print_summary(results, console)
    return console.file.getvalue()


def sentences(results):
    return " ".join(printed(results).split())


def arrivals(**times):
    return [
        {"method": method, "seed": seed, "status": "budget", "rounds": 9, "time": 1e6, "cost": 9}
        | ({"time_to_target": time, "cost_to_target": 1e4 / time} if time else {})
        for method, own in times.items()
        for seed, time in enumerate(own)
    ]


def test_names_stay_text_in_the_terminal_the_report_and_its_figures(folder, toy):
    results = folder(toy(NAMES, 2, groups=GROUPS), name="<script>x</script>")
    page, lines = Page(results), printed(results).splitlines()
    assert not page.tags & {"b", "script"}
    assert {*NAMES, *GROUPS, "<script>x</script>"} <= set(page.texts)
    assert set(NAMES) <= {line.split()[0] for line in lines if line.strip()}
    assert all(source.startswith("data:image/svg+xml;base64,") for source in page.sources)
    for source in page.sources[:-1]:  # The last is the timeline of one method.
        assert set(NAMES) <= set(ElementTree.fromstring(b64decode(source.partition(",")[2])).itertext())
    assert (results.folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert "matplotlib.pyplot" not in sys.modules or not sys.modules["matplotlib.pyplot"].get_fignums()


def test_names_stay_text_in_exports(folder, toy, tmp_path):
    point = {"name": "-2+../$"}
    files = folder(toy(NAMES, 2, point), points=[point]).export(tmp_path / "paper")
    assert sorted(files) == sorted((tmp_path / "paper").iterdir())
    rows = pd.read_csv(files[0])
    assert rows["method"].tolist() == [name.replace("=", "'=") for name in NAMES]
    assert set(rows["name"]) == {"'-2+../$"}
    assert rows["time_to_target"].dtype == float
    latex = files[1].read_text()
    for cell in (r"{\textless{}b\textgreater{}x\textless{}/b\textgreater{}}", r"{\$x\_}", "{[red]x}", r"95\%"):
        assert cell in latex
    assert not re.search(r"(?<!\\)[$_^]", latex)
    assert {f"point-0-grad_norm-{x}.pdf" for x in ("cost", "local_cost", "time")} < {file.name for file in files}
    assert all(file.read_bytes().startswith(b"%PDF") for file in files[2:-1])
    assert files[-1].name == "trace.json"


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ({"a": [20, 40, 80], "b": [10, 20, 40]}, "b reaches the target in 20 s. That is 2.00 times faster"),
        (
            {"a": [20, 40, 80], "b": [10, 21, 39]},
            "ahead on 3 of 3 seeds). The lead is unlikely to be chance. By cost, a leads",
        ),
        ({"a": [20, 40, 80], "b": [25, 20, 70]}, "The lead may be chance"),
        ({"a": [20], "b": [10]}, "One seed gives no interval"),
        ({"a": [20, 30], "b": [20, 30]}, "It ties with b"),
        ({"a": [20, 30, 25], "b": [1, None, None]}, "a reaches the target in 24.7 s. It is the only method"),
        ({"a": [None, None]}, "not reached not reached 2/2"),
    ],
)
def test_the_verdict_says_who_won_by_how_much_and_how_surely(folder, times, expected):
    assert expected in sentences(folder({"runs": arrivals(**times)}))


def test_long_names_and_large_numbers_fit_80_columns_unbroken(folder):
    runs = arrivals(**{"a long name for a method with options": [123456] * 2, "b": [200000, 210000, 220000]})
    text = printed(folder({"runs": runs}))
    assert max(map(len, text.splitlines())) <= 80
    assert re.search(r"209841\s.*\[\d{6}, \d{6}\]", text, re.DOTALL)


def test_failures_gaps_and_differing_rules_are_pointed_out(folder, toy):
    tables = toy(["a", "b"], 2, diverging="b")
    tables["runs"].append({"method": "c", "seed": 0, "status": "error", "reason": "Traceback\n  x\nKeyError: 3\n"})
    results = folder(tables, notes=["Two clients are empty."])
    for text in (sentences(results), Page(results).text):
        assert "b diverged on seeds 0, 1: the loss is not finite" in text
        assert "c crashed on seed 0: KeyError: 3" in text
        assert "Only 5 of 6 runs have finished" in text
        assert "Two clients are empty." in text
        assert "differ in aggregation (normalised, unbiased)" in text


def test_studies_without_a_target_or_without_training_still_get_an_answer(folder, toy):
    tables = toy(["a", "b"], 2)
    assert "b ends with the best train_loss" in sentences(folder(tables, target=None))
    tables["metrics"] = pd.DataFrame(tables["metrics"]).drop(columns=["train_loss", "grad_norm"])
    assert re.search(r"takes [\d.]+ s a round", Page(folder(tables, timing_only=True)).text)


@pytest.mark.parametrize("runs", [[], [{"method": "a", "seed": 0, "status": "error", "reason": "boom"}]])
def test_a_study_with_nothing_to_show_says_so(folder, runs):
    results = folder({"runs": runs} if runs else {})
    for text in (sentences(results), Page(results).text):
        assert ("a crashed on seed 0: boom" if runs else "Only 0 of 1 runs") in text


def test_a_sweep_gets_an_overview_and_a_verdict_for_each_point(folder):
    points = [{"defaults.lr": lr} for lr in (0.1, 1)]
    runs = [{**points[0], **run} for run in arrivals(a=[10, 10], b=[30, 30])]
    runs += [{**points[1], **run} for run in arrivals(a=[50, 50], b=[20, 20])]
    results = folder({"runs": runs}, points=points)
    text = Page(results).text
    assert "a leads at 1, b at 1 of 2 sweep points." in text
    assert "defaults.lr = 0.1 : a reaches the target in 10 s" in text
    assert "defaults.lr = 1 : b reaches the target in 20 s" in text
    assert [line.get_ydata().tolist() for line in results.plot.sweep().axes[0].lines] == [[10, 50], [30, 20]]
