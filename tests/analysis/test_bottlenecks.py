"""Cells and bottlenecks in the tables, the timeline, the trace and the report."""

import json

import pytest

import fedsim_des as fd

# Cell 0's two uploads take 2 s, held by the cell; cell 1's take 3 s, held by the backhaul; the last takes 10 s.
CELL = {"clients": 2, "ingress": ["1MB/s", "9MB/s"], "backhaul": {"upload": ["9MB/s", f"{2 / 3}MB/s"]}}
FLEET = [{"count": 4, "cell": CELL}, {"count": 1, "upload": "0.1MB/s"}]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    methods = {"m": {"algorithm": "fedavg", "cohort": 5}}
    scenario = {"payload": "1MB", "fleet": FLEET, "methods": methods, "stop": {"rounds": 1}}
    return fd.run(scenario, tmp_path_factory.mktemp("cells"), timing_only=True, workers=1, progress=False)


def test_the_tables_have_each_cell_and_bottleneck(results):
    assert results.clients["cell"].fillna(-1).tolist() == results.jobs["cell"].fillna(-1).tolist() == [0, 0, 1, 1, -1]
    assert results.jobs["upload_bottleneck"].tolist() == ["cell", "cell", "backhaul", "backhaul", "client"]
    assert results.jobs["download_bottleneck"].isna().all()
    (row,) = results.activity.bottlenecks().itertuples()
    assert (row.transfer, row.client, row.cell, row.backhaul, row.server) == pytest.approx(("upload", 0.5, 0.2, 0.3, 0))


def test_the_timeline_the_trace_and_the_report_show_them(results, tmp_path):
    figure = results.plot.timeline("m")
    assert {"held by cell", "held by backhaul"} < {text.get_text() for text in figure.legends[0].texts}
    assert [text.get_text() for text in figure.axes[0].child_axes[0].get_yticklabels()] == ["cell 0", "cell 1"]
    events = json.loads(results.chrome_trace(tmp_path / "trace.json", "m").read_text())["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    held = {names[event["tid"]]: event["args"]["bottleneck"] for event in events if event["ph"] == "X"}
    assert (held["cell 0, client 1"], held["cell 1, client 2"], held["client 4"]) == ("cell", "backhaul", "client")
    assert "The bottlenecks" in (results.folder / "report.html").read_text()
