"""Edge servers: hand-worked timelines, and the numbers against FedAvg and against plain NumPy."""

import json

import numpy as np
import pytest
import torch

import fedsim_des as fd
from fedsim_des.analysis.backhaul import PARTS, mean_visits
from fedsim_des.core.errors import InputError
from fedsim_des.engine.engine import Engine
from fedsim_des.testing import check_algorithm

BACKHAUL = {"download": "2MB/s", "upload": "0.5MB/s"}
"""The model of 1 MB takes 0.5 s down and 2 s up."""
DEAD = {"kind": "steps", "points": [[0, "0MB/s"]]}
PHASES = ["start", "download_end", "compute_end", "end"]


def cell(compute, backhaul=BACKHAUL, **keys):
    return {"count": len(compute), "compute": compute, "cell": {"backhaul": backhaul, **keys.pop("cell", {})}, **keys}


def method(**options):
    return {"algorithm": "hierarchical", **options}


def rows(results, *columns):
    return results.table("backhaul")[list(columns)].to_numpy().tolist()


def test_each_edge_keeps_its_own_pace(timeline):
    fleet = [cell(["1s", "2s"], cell={"aggregation_time": "0.25s"}), cell(["3s", "5s"], upload="1MB/s")]
    results = timeline(fleet, {"rounds": 2}, method(), server={"aggregation_time": "1s"}, costs={"capacity": 2})
    first = results.jobs.query("round == 1").sort_values(["client", "start"])
    assert first["start"].tolist() == [0.5, 2.75] * 2 + [0.5, 6.5] * 2
    assert first["end"].tolist() == [1.5, 3.75, 2.5, 4.75, 4.5, 10.5, 6.5, 12.5]
    assert first["weight"].tolist() == [0.25] * 8
    assert rows(results, "round", "cell", *PHASES) == [
        [1, 0, 0, 0.5, 5, 7],
        [1, 1, 0, 0.5, 12.5, 14.5],
        [2, 0, 15.5, 16, 20.5, 22.5],
        [2, 1, 15.5, 16, 28, 30],
    ]
    assert (
        rows(results, "outcome", "edge_rounds", "weight", "bytes_down", "bytes_up") == [["used", 2, 0.5, 1e6, 1e6]] * 4
    )
    # 8 contacts, with 16 jobs and 4 visits of 2 MB each.
    assert results.runs[["time", "cost", "bytes"]].to_numpy().tolist() == [[31, 8, 40e6]]


def test_edges_share_the_servers_link_and_clients_their_cells(timeline):
    fleet = {"compute": "1s", "cell": {"clients": 2, "ingress": "4MB/s", "backhaul": {"upload": "8MB/s"}}}
    results = timeline(fleet, {"rounds": 1}, method(edge_rounds=3), clients=6, server={"ingress": "1MB/s"})
    assert rows(results, *PHASES) == [[0, 0, 4.5, 7.5]] * 3


def test_each_edge_has_its_own_deadline_and_over_selection(timeline):
    fleet = [cell(["1s", "2s", "9s"]), cell(["1s", "1s", "1s"])]
    results = timeline(fleet, {"rounds": 1}, method(deadline="2s"))
    assert rows(results, "compute_end") == [[4.5], [2.5]]
    assert results.jobs.query("outcome == 'late'")[["client", "end"]].to_numpy().tolist() == [[2, 2.5], [2, 4.5]]
    results = timeline(fleet, {"rounds": 1}, method(cohort=1, over_selection=3))
    assert rows(results, "compute_end") == [[2.5], [2.5]]
    assert (results.jobs["outcome"] == "used").sum() == 4


def test_the_tiers_have_their_own_channels(timeline):
    fleet, problem = [cell(["1s"], upload="1MB/s")], {"data": "synthetic"}
    results = timeline(fleet, {"rounds": 1}, method(backhaul_compression="cast"), problem=problem)
    assert rows(results, *PHASES, "bytes_up") == [[0, 0.5, 4.5, 5.5, 0.5e6]]
    options = method(compression="cast", backhaul_download_compression="cast")
    assert rows(timeline(fleet, {"rounds": 1}, options, problem=problem), *PHASES) == [[0, 0.25, 3.25, 5.25]]


def test_the_server_goes_on_at_its_deadline(timeline):
    fleet = [cell(["1s"]), cell(["2s"]), cell(["4s"])]
    results = timeline(fleet, {"rounds": 1}, method(server_deadline="5s"))
    assert rows(results, "outcome", "end", "weight", "bytes_up") == [
        ["used", 4.5, 1, 1e6],
        ["late", 5, 0, 0.25e6],
        ["late", 5, 0, 0],
    ]
    assert results.jobs.query("outcome == 'used'")["client"].tolist() == [0, 0]


@pytest.mark.parametrize("stop", [{"rounds": 3}, {"rounds": 3, "time": "1h"}])
@pytest.mark.parametrize(
    ("other", "outcomes"),
    [
        (cell(["1s"], {"download": DEAD}), ["late"]),
        (cell(["1s"], {"upload": DEAD}), ["late"]),
        (cell(["1s"], cell={"ingress": DEAD}), ["empty"]),
        (cell(["1s"], availability={"kind": "windows", "online": [["1d", "2d"]]}), []),
    ],
)
def test_a_cell_that_is_cut_off_or_offline_holds_nobody_up(timeline, stop, other, outcomes):
    results = timeline([cell(["1s"]), other], stop, method())
    assert results.table("backhaul")["outcome"].tolist() == ["used", *outcomes] * 3
    assert results.runs["time"].item() == pytest.approx(13.5, abs=3.1 * (outcomes == ["empty"]))


def test_an_edge_sends_what_it_has_when_its_clients_have_left(timeline):
    fleet = [cell(["1s"], availability={"kind": "windows", "online": [[0, "2s"]]})]
    results = timeline(fleet, {"rounds": 2}, method(edge_rounds=5))
    assert rows(results, "edge_rounds", *PHASES) == [[1, 0, 0.5, 2, 4]]
    assert results.runs["status"].item() == "stalled"


def test_a_run_whose_only_backhaul_is_dead_stalls(timeline):
    runs = timeline([cell(["1s"], {"upload": DEAD})], {"time": "1h"}, method()).runs
    assert runs[["status", "time"]].to_numpy().tolist() == [["stalled", 2]]


def test_the_server_runs_the_rounds_of_a_group_without_cells(timeline):
    results = timeline([cell(["1s"]), {"count": 3, "compute": "2s"}], {"rounds": 1}, method())
    assert rows(results, *PHASES, "weight", "bytes_up")[1] == [0, 0, 4, 4, 0.75, 0]


def test_a_round_that_the_end_of_the_run_cuts_short_adds_up(timeline):
    results = timeline([cell(["1s"])], {"time": "3.5s"}, method())
    assert rows(results, "outcome", "end", "bytes_up") == [["unfinished", 3.5, 0.5e6]]
    assert results.jobs["outcome"].tolist() == ["unfinished"] * 2
    assert results.runs["bytes"].item() == 5.5e6


CELLS = [{"count": 4, "compute": ["1s", "2s", "3s", "1s"], "cell": {"clients": 2}}, {"count": 2, "compute": "7s"}]
EXACT = {"local_steps": 2, "lr": 0.2, "batch_size": "full"}


def test_one_edge_round_with_everyone_is_fedavg(course):
    shared = {"local_steps": 3, "batch_size": 4, "prox": 0.1, "server_optimizer": "adam"}
    flat, tiered = (course(own | shared, fleet=CELLS).iterates for own in ({}, method(edge_rounds=1)))
    np.testing.assert_allclose(tiered, flat, atol=1e-13)


@pytest.mark.parametrize("combine", ["sum", "median"])
def test_edge_rounds_against_numpy(course, combine):
    optimizers = {
        "edge_optimizer": {"kind": "momentum", "momentum": 0.5},
        "server_optimizer": {"kind": "sgd", "lr": 0.7},
    }
    run = course(method(edge_rounds=3, server_combine=combine, **EXACT, **optimizers), rounds=4, fleet=CELLS)
    x, cells, momenta = run.zero, np.arange(6).reshape(3, 2), [0, 0, 0]

    def trained(client, y):
        for _ in range(2):
            y = y - 0.2 * run.local(client, y)
        return y

    for iterate in run.iterates[1:]:
        edges = []
        for number, members in enumerate(cells):
            y = x
            for _ in range(3):
                mean = np.average([trained(client, y) for client in members], axis=0, weights=run.shares[members])
                momenta[number] = 0.5 * momenta[number] + mean - y
                y = y + momenta[number]
            edges.append(y)
        centre = run.shares[cells].sum(axis=1) @ edges if combine == "sum" else np.median(edges, axis=0)
        x = x + 0.7 * (centre - x)
        np.testing.assert_allclose(iterate, x, atol=1e-13)


def test_edges_at_different_paces_are_computed_in_bulk(course, monkeypatch):
    batches, run = [], Engine.run
    monkeypatch.setattr(Engine, "run", lambda self, tasks: batches.append(len(tasks)) or run(self, tasks))
    fleet = {"compute": [f"{10 + client}s" for client in range(6)], "cell": {"clients": 1}}
    course(method(edge_rounds=3, **EXACT), rounds=2, fleet=fleet)
    assert batches == [6] * 6


@pytest.mark.parametrize("personal", [[], ["0.bias", "1.running_var"]])
def test_buffers_go_through_both_tiers_and_personal_tensors_through_neither(simulate, personal):
    def model():
        return torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))

    data = {"kind": "synthetic", "samples": 120, "features": 4, "classes": 3}
    methods = {"flat": EXACT, "edges": method(edge_rounds=1, **EXACT)}
    scenario = {"problem": {"data": data, "model": model}, "fleet": CELLS, "methods": methods, "stop": {"rounds": 3}}
    results = simulate(scenario | {"defaults": {"personal": personal}})
    flat, edges = (results.model(name, client=1 if personal else None) for name in methods)
    assert flat["1.running_mean"].any()
    torch.testing.assert_close(edges, flat)


def test_the_clients_of_a_late_edge_keep_nothing_personal(simulate):
    data = {"kind": "synthetic", "samples": 60, "features": 4, "classes": 3}
    methods = {"edges": method(personal="*bias", server_deadline="3s")}
    fleet = [cell(["1s"], {}), cell(["2s"], {})]
    results = simulate(
        {"clients": 2, "problem": {"data": data}, "fleet": fleet, "methods": methods, "stop": {"rounds": 2}}
    )
    assert set(results.jobs.query("client == 1")["outcome"]) == {"late"}
    new, used, late = (results.model("edges", client=client) for client in (None, 0, 1))
    torch.testing.assert_close(late, new, rtol=0, atol=0)
    assert any((used[name] != new[name]).any() for name in new)


def test_a_cell_of_attackers_is_outvoted_at_the_server(course):
    honest = {"count": 4, "cell": {"clients": 2}}
    fleet = [honest, {"count": 2, "cell": {}, "attack": {"kind": "sign_flip", "scale": 20}}]
    summed, robust = (course(method(combine=combine, **EXACT), fleet=fleet) for combine in ("sum", "median"))
    assert np.abs(summed.iterates[-1]).max() > 100 * np.abs(robust.iterates[-1]).max()


@pytest.mark.parametrize(
    "options",
    [
        {"deadline": "0.2s", "late": "finish", "compression": "quantize", "download_compression": "top_k"}
        | {"backhaul_compression": "quantize", "backhaul_download_compression": "top_k", "combine": "centered_clip"},
        {"sampler": "power_of_choice", "cohort": 1, "deadline": "0.15s", "partial_work": True, "server_deadline": "1s"},
        {"sampler": {"kind": "oort", "times": "measured"}},
    ],
)
def test_the_contract_holds_on_cells(options):
    cells = {"clients": 5, "ingress": "20kB/s", "aggregation_time": "5ms", "backhaul": {"upload": "5kB/s"}}
    check_algorithm("hierarchical", scenario={"fleet": {"cell": cells}, "stop": {"rounds": 5}}, **options)


class Blocking(fd.Sampler):
    needs = ()

    def select(self, memory, fed, count):
        return [reply.client for reply in fed.gather(fed.everyone(), fd.Loss(fed.model.x))]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"privacy": {"clip": 1, "noise": 1}}, "`privacy` covers one sum"),
        ({"secure_aggregation": {}}, "`secure_aggregation` covers one sum"),
        ({"sampler": "adaptive", "cohort": 1}, "adaptive plans for the whole fleet"),
        ({"sampler": "oort", "cohort": 1}, "use `measured`"),
        ({"sampler": Blocking, "cohort": 1}, "await fed.ask"),
    ],
)
def test_refusals(timeline, options, message):
    with pytest.raises(InputError, match=message):
        timeline([cell(["1s", "1s"])], {"rounds": 1}, method(**options))


def test_the_timeline_the_trace_and_the_report_show_the_backhaul(timeline, tmp_path):
    results = timeline([cell(["1s"]), {"count": 1, "compute": "1s"}], {"rounds": 1}, method())
    events = json.loads(results.chrome_trace(tmp_path / "trace.json", "m").read_text())["traceEvents"]
    spans = [(event["name"], event["ts"], event["dur"]) for event in events if event["pid"] == 1 and "dur" in event]
    assert spans == [("from server", 0, 0.5e6), ("edge rounds", 0.5e6, 2e6), ("to server", 2.5e6, 2e6)]
    assert "edge to server" in [text.get_text() for text in results.plot.timeline("m").legends[0].texts]
    assert mean_visits(results)[[*PARTS, "used"]].to_numpy().tolist() == [[0.5, 2, 2, 1]]


def test_losing_every_job_of_many_cells_at_once_does_not_end_the_run(timeline, monkeypatch):
    monkeypatch.setattr("fedsim_des.federation.exchange.PATIENCE", 3)
    online = {"kind": "windows", "online": [[0, "0.5s"], ["2s", "9s"]]}
    fleet = {"compute": "1s", "availability": online, "cell": {"clients": 1}}
    results = timeline(fleet, {"rounds": 2}, method(), clients=4)
    assert rows(results, "outcome", "end") == [["empty", 0.5]] * 4 + [["used", 4]] * 4
