import json

import pandas as pd
import pytest

from fedsim_des.analysis import folder as reading

JOB = ("contact", "client", "start", "download_end", "compute_end", "end", "outcome", "weight", "bytes_up", "energy")


@pytest.fixture
def worked(folder):
    """Two rounds on four clients. Client 2 dies while computing, and client 3 is never asked."""
    key = {"method": "a", "seed": 0}
    jobs = [
        (0, 0, 0, 1, 3, 4, "used", 0.25, 10, 4),
        (0, 1, 0, 1, 8, 10, "used", 0.75, 10, 10),
        (1, 0, 10, 11, 13, 14, "used", 1, 10, 4),
        (1, 2, 10, 11, None, 12, "dropped", 0, 0, 2),
    ]
    contacts = [(0, 0, 10, 1), (1, 10, 14, 0)]
    tables = {
        "runs": [{**key, "status": "budget"}],
        "jobs": [{**key, "round": job[0] + 1, "bytes_down": 10, **dict(zip(JOB, job, strict=True))} for job in jobs],
        "contacts": [
            {**key, "contact": n, "round": n + 1, "strategy": "random", "cost": 1, "start": s, "end": e, "slowest": c}
            for n, s, e, c in contacts
        ],
        "clients": [{"seed": 0, "client": i, "group": "xyyy"[i], "share": [0.4, 0.2, 0.2, 0.2][i]} for i in range(4)],
        "metrics": [{**key, "round": 1, "time": 10, "train_loss": 0.5}, {**key, "round": 2, "time": 14}],
    }
    return folder(tables)


def test_where_the_time_went(worked):
    assert worked.activity.time_breakdown().iloc[0].tolist() == ["a", 4 / 4, 12 / 4, 4 / 4, (6 + 2) / 4]


def test_wasted_work(worked):
    assert worked.activity.waste().iloc[0].tolist() == ["a", 0, 1 / 4, 0, 2 / 20, 10 / 70, 2 / 20]


def test_who_held_rounds_up(worked):
    held = worked.activity.stragglers()[["client", "group", "contacts", "seconds", "share"]]
    assert held.to_numpy().tolist() == [[1, "y", 1, 10, 10 / 14], [0, "x", 1, 4, 4 / 14]]


def test_participation_and_fairness_count_idle_clients(worked):
    taken = worked.activity.participation()[["jobs", "used", "weight"]]
    assert taken.to_numpy().tolist() == [[2, 2, 1.25], [1, 1, 0.75], [1, 0, 0], [0, 0, 0]]
    assert worked.activity.fairness().iloc[0].tolist() == ["a", 2 / 4, 3**2 / (4 * 5), 10 / 14]
    assert worked.activity.groups().iloc[0].tolist() == pytest.approx(["a", "x", 1 / 4, 0.4, 2 / 3, 1.25 / 2, 4 / 14])


def test_small_batches_give_the_same_sums(folder, toy, monkeypatch):
    whole, batched = (folder(toy(["a", "b"], 3)).activity for _ in range(2))
    names = ("time_breakdown", "waste", "stragglers", "participation", "fairness", "groups")
    expected = [getattr(whole, name)() for name in names]
    monkeypatch.setattr(reading, "_BATCH_ROWS", 1)
    for name, frame in zip(names, expected, strict=True):
        pd.testing.assert_frame_equal(getattr(batched, name)(), frame)


def test_a_chrome_trace_has_the_timeline_in_microseconds(worked, tmp_path):
    text = worked.chrome_trace(tmp_path / "trace.json", "a").read_text()
    events = json.loads(text, parse_constant=pytest.fail)["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    slices = [(names[e["tid"]], e["name"], e["ts"] / 1e6, e["dur"] / 1e6) for e in events if e["ph"] == "X"]
    assert len(slices) == 11
    assert slices[3:6] == [("client 1", "download", 0, 1), ("client 1", "compute", 1, 7), ("client 1", "upload", 8, 2)]
    assert slices[-1] == ("client 2", "compute (dropped)", 11, 1)
    others = [(e["ph"], e["ts"] / 1e6) for e in events if e["ph"] in "beC"]
    assert others == [("b", 0), ("e", 10), ("b", 10), ("e", 14), ("C", 10)]
