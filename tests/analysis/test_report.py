import re
import sys
from base64 import b64decode
from html.parser import HTMLParser
from io import StringIO
from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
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
        ({"a": [1e4, None], "b": [20, 30]}, "a > 100000 > 3 1/2"),
        ({"a": [None, None]}, "not reached not reached 2/2"),
    ],
)
def test_the_verdict_says_who_won_by_how_much_and_how_surely(folder, times, expected):
    assert expected in sentences(folder({"runs": arrivals(**times)}))


def test_long_names_and_large_numbers_fit_80_columns_unbroken(folder):
    runs = arrivals(**{"a long name for a method with options": [123456] * 2, "b": [200000, 210000, 220000]})
    text = printed(folder({"runs": runs}))
    assert max(map(len, text.splitlines())) <= 80
    assert re.search(r"\(h\).*58\.3\s.*\[5\d\.\d, 6\d\.\d\]", text, re.DOTALL)


def test_failures_gaps_and_differing_rules_are_pointed_out(folder, toy):
    tables = toy(["a", "b"], 2, diverging="b")
    tables["runs"].append({"method": "c", "seed": 0, "status": "error", "reason": "Traceback\n  x\nKeyError: 3\n"})
    results = folder(tables, notes=["Two clients are empty."])
    for text in (sentences(results), Page(results).text):
        assert "b diverged on seeds 0, 1: the loss is not finite" in text
        assert "c crashed on seed 0: KeyError: 3" in text
        assert "Only 5 of 6 runs have finished; some or all of c are missing" in text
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


def test_a_heading_breaks_only_between_words(folder, toy):
    tables = toy(["a", "b"], 2)
    tables["metrics"] = pd.DataFrame(tables["metrics"]).rename(columns={"train_loss": "validation_accuracy"})
    text = printed(folder(tables, target=None))
    assert re.search(r"^method .* validation_accuracy$", text, re.MULTILINE)


@pytest.mark.parametrize("times", [[300, 420, None], [300, 900], [2e4, 3e4, 9e4], [100, 4000, 20000]])
def test_tick_labels_do_not_touch_however_wide_an_interval_is(folder, times):
    runs = [run | {"time": 1800} for run in arrivals(adaptive=times)]
    figure = folder({"runs": runs}).plot.comparison()
    figure.draw_without_rendering()
    (axes,) = figure.axes
    low, high = axes.get_xlim()
    boxes = [label.get_window_extent() for label in axes.get_xticklabels() if low <= label.get_position()[0] <= high]
    assert len(boxes) > 1
    assert all(left.x1 + 2 < right.x0 for left, right in pairwise(boxes))


def test_a_sweep_sets_methods_side_by_side_and_marks_misses(folder):
    points = [{"defaults.lr": lr} for lr in (0.1, 1)]
    runs = [{**points[0], **run} for run in arrivals(a=[10, 10], b=[10, 10])]
    runs += [{**points[1], **run} for run in arrivals(a=[50, 50], b=[100, None])]
    a, b, bound = folder({"runs": runs}, points=points).plot.sweep().axes[0].lines
    assert a.get_xdata()[0] < 0 < b.get_xdata()[0] < 0.5
    assert bound.get_marker() == "^"
    np.testing.assert_allclose(bound.get_ydata(), [np.nan, (100 * 1e6) ** 0.5])


STUDY = {"clients": 4, "seeds": 2, "problem": {"data": "digits"}, "fleet": {"compute": 1}, "stop": {"time": 5}}
ONLINE = [{"count": 3, "compute": 1}, {"count": 1, "availability": {"kind": "windows", "online": [[50, 60]]}}]


@pytest.mark.parametrize(
    ("method", "changes", "words"),
    [
        ({"deadline": 0.1}, {}, "m used no reply on seeds 0, 1. No reply came in time: raise its `deadline`"),
        ({"algorithm": "icgm"}, {"fleet": ONLINE}, "m ended no round on seeds 0, 1. It starts by hearing from every"),
        ({}, {"fleet": {"compute": 9}}, "m ended no round on seeds 0, 1. The budget ran out"),
        ({}, {"fleet": {"compute": 1, "dropout": {"probability": 1}}}, "Its jobs died"),
        ({}, {"fleet": ONLINE[1] | {"count": 4, "compute": 1}}, "It sent no job"),
    ],
)
def test_a_method_that_never_trained_is_explained_and_not_best(simulate, method, changes, words):
    results = simulate(STUDY | {"methods": {"m": method}} | changes)
    for text in (sentences(results), Page(results).text):
        assert words in text
        assert "No method trained" in text
        assert "the best" not in text


def test_rounds_that_use_no_reply_do_not_win_by_being_quick(simulate):
    results = simulate(STUDY | {"methods": {"hasty": {"deadline": 0.1}, "steady": {}}}, timing_only=True)
    assert "steady takes 1 s a round. Note: hasty used no reply" in sentences(results)


def test_the_datas_names_reach_the_results_as_text(simulate, tmp_path):
    (tmp_path / "visits.csv").write_text("site,dose,label\n<b>z</b>,1,well\n=1+1,2,ill\n=1+1,3,well\n")
    problem = {"data": {"kind": "csv", "path": tmp_path / "visits.csv", "client": "site"}}
    sweep = {"problem.partition": ["contiguous", "natural"]}
    study = STUDY | {"clients": 2, "seeds": 1, "problem": problem, "methods": {"m": {}}, "sweep": sweep}
    results = simulate(study)
    named = pd.read_parquet(results.folder / "clients").dropna(subset="name")
    assert named[[*sweep, "name", "samples"]].to_numpy().tolist() == [
        ["natural", "<b>z</b>", 1],
        ["natural", "=1+1", 2],
    ]
    assert (results.class_names(), results.feature_names()) == (["ill", "well"], ["dose"])
    assert {"<b>z</b>", "=1+1"} & set(Page(results).texts)
    assert "name" not in simulate(STUDY | {"methods": {"m": {}}}).clients
