"""Scores and models for each client, against plain PyTorch loops and scikit-learn."""

import copy
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn.functional import cross_entropy

import fedsim_des as fd
from fedsim_des.algorithms.algorithm import State
from fedsim_des.analysis.comparison import comparisons
from fedsim_des.analysis.report import write_report
from fedsim_des.analysis.sections import Picture, each_client
from fedsim_des.analysis.verdict import verdict
from fedsim_des.calibration.log import read_log
from fedsim_des.core.errors import InputError
from fedsim_des.core.work import Gradient
from fedsim_des.scenario.editing import merge
from fedsim_des.scenario.loading import load
from fedsim_des.study.executing.driver import Driver
from fedsim_des.study.planning.setup import prepare
from fedsim_des.study.planning.study import Study
from fedsim_des.testing import STUDY, check_algorithm

CLIENTS, ROUNDS, STEPS, LR = 6, 3, 2, 0.1


def network():
    return nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))


def hits(outputs, targets):
    return (outputs.argmax(1) == targets).double()


def error_rate(outputs, targets):
    return 1 - hits(outputs, targets).mean()


SMALL = {
    "clients": CLIENTS,
    "problem": {
        "data": {"kind": "synthetic", "samples": 240, "features": 5, "classes": 2},
        "model": network,
        "dtype": "float64",
        "metrics": ["auroc", "loss_p90", {"hits": hits, "error_rate": error_rate}],
    },
    "fleet": {"compute": "10ms/step", "upload": "1kB/s"},
    "defaults": {"cohort": 2, "local_steps": STEPS, "batch_size": "full", "lr": LR},
    "methods": {
        "fedavg": {"aggregation": "mean"},
        "fedper": {"aggregation": "mean", "personal": 3},
        "fedbn": {"aggregation": "mean", "personal": ["1.*"]},
        "tuned": {
            "aggregation": "mean",
            "personal": "3.bias",
            "fine_tune": {"steps": 3, "lr": 0.2, "batch_size": "full"},
        },
        "local_only": {},
        "centralised": {},
    },
    "stop": {"rounds": ROUNDS},
    "target": {"test_accuracy_p10": 0.99},
    "evaluate": {"clients": "always"},
}
PERSONAL = {"fedavg": (), "fedper": ("3.",), "fedbn": ("1.",), "tuned": ("3.bias",), "local_only": ("",)}


def run(scenario, folder):
    return fd.run(scenario, out=folder, workers=1, progress=False)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run(SMALL, tmp_path_factory.mktemp("clients"))


@pytest.fixture(scope="module")
def setup():
    return prepare(load(SMALL)[0], False)


def rows_of(instance, split, client=None):
    own = getattr(instance, split)
    rows = own.rows if client is None else own.rows[instance.owners(split) == client]
    return torch.from_numpy(own.x[rows]), torch.from_numpy(own.y[rows])


def trained(state, x, y, steps, lr):
    model = network().double()
    model.load_state_dict(state)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for _ in range(steps):
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        optimizer.step()
    return copy.deepcopy(model.state_dict())


def plain_loop(results, setup, method):
    """Each client's final state."""
    instance = setup.instance(0)
    server = setup.scenario.problem.module(instance).state_dict()
    if method == "centralised":
        return [trained(server, *rows_of(instance, "train"), ROUNDS * STEPS * CLIENTS, LR)] * CLIENTS
    names = [name for name in server if name.startswith(PERSONAL[method])]
    own, buffers = [{} for _ in range(CLIENTS)], dict(network().named_buffers())
    for round in range(1, ROUNDS + 1):
        jobs = results.jobs.query(f"method == @method and round == {round}")
        cohort = list(range(CLIENTS)) if method == "local_only" else jobs["client"].tolist()
        ends = [trained(server | own[i], *rows_of(instance, "train", i), STEPS, LR) for i in cohort]
        for client, end in zip(cohort, ends, strict=True):
            own[client] = {name: end[name] for name in names}
        for name in server.keys() - names:
            weights = instance.shares[cohort] if name in buffers else np.ones(len(cohort))
            mean = sum(end[name].double() * weight for end, weight in zip(ends, weights / weights.sum(), strict=True))
            server[name] = mean if server[name].is_floating_point() else mean.round().long()
    states = [server | each for each in own]
    if method == "tuned":
        return [trained(state, *rows_of(instance, "train", i), 3, 0.2) for i, state in enumerate(states)]
    return states


@pytest.mark.parametrize("method", SMALL["methods"])
def test_models_and_scores_are_those_of_a_plain_loop(results, setup, method):
    instance, model, expected, pooled = setup.instance(0), network().double().eval(), [], []
    for client, state in enumerate(plain_loop(results, setup, method)):
        torch.testing.assert_close(results.model(method, client=client), dict(state))
        model.load_state_dict(state)
        x, y = rows_of(instance, "test", client)
        if len(y):
            pooled.append((outputs := model(x).detach(), y))
            area = roc_auc_score(y, outputs[:, 1] - outputs[:, 0]) if len(y.unique()) == 2 else np.nan
            right = hits(outputs, y).mean().item()
            expected.append((client, len(y), cross_entropy(outputs, y).item(), right, area, right, 1 - right))
    scores = ["test_loss", "test_accuracy", "test_auroc", "test_hits", "test_error_rate"]
    expected = pd.DataFrame(expected, columns=["client", "test_rows", *scores])
    rows = results.client_metrics.query("method == @method and round == @ROUNDS").reset_index(drop=True)
    pd.testing.assert_frame_equal(rows[expected.columns], expected)
    last, (outputs, y) = results.metrics.query("method == @method").iloc[-1], map(torch.cat, zip(*pooled, strict=True))
    assert last["test_loss"] == pytest.approx(cross_entropy(outputs, y).item())
    assert last["test_auroc"] == pytest.approx(roc_auc_score(y, outputs[:, 1] - outputs[:, 0]))
    assert last["test_accuracy_p10"] == pytest.approx(np.percentile(expected["test_accuracy"], 10))
    assert last["test_loss_p90"] == pytest.approx(np.percentile(expected["test_loss"], 90))


def test_only_what_travels_takes_bytes_and_time(results):
    jobs = results.jobs.groupby("method").first()
    whole = 8 * (24 + 8 + 10) + 8 * 8 + 8
    sizes = {"fedavg": whole, "fedper": whole - 80, "fedbn": 8 * (24 + 10), "tuned": whole - 16}
    assert jobs["bytes_up"].to_dict() == jobs["bytes_down"].to_dict() == sizes
    np.testing.assert_allclose(jobs["end"] - jobs["compute_end"], jobs["bytes_up"] / 1000)


def test_a_duration_for_the_whole_model_shrinks_with_what_travels(tmp_path):
    methods = {"all": {}, "part": {"personal": "0"}}
    study = SMALL | {"fleet": {"upload": "1s"}, "payload": "408kB", "methods": methods}
    jobs = fd.run(study, out=tmp_path, workers=1, progress=False, timing_only=True).jobs.groupby("method").first()
    np.testing.assert_allclose(jobs["bytes_up"], [408e3, 216e3])
    np.testing.assert_allclose(jobs["end"] - jobs["compute_end"], [1, 216 / 408])


def test_baselines_have_no_time_and_win_no_race(results):
    outside = results.runs["method"].isin(["centralised", "local_only"])
    assert results.runs.loc[outside, ["time", "cost", "bytes"]].isna().all(axis=None)
    easy = {"test_loss": float(results.metrics.query("round > 0")["test_loss"].max()) + 1e-9}
    summary = results.summary(easy).set_index("method")
    assert summary["time_to_target"].isna().tolist() == outside.tolist()
    assert not summary["missed"].any()
    (comparison,) = comparisons(results)
    assert {row["method"] for row in comparison.ranked("time")} == set(results.runs["method"][~outside])
    assert "for centralised" in verdict(comparison)[-1]
    with pytest.raises(InputError, match="outside the fleet"):
        results.speedup("centralised")
    with pytest.raises(InputError, match="no shared model"):
        results.model("local_only")
    with pytest.raises(InputError, match="numbered from 0 to 5"):
        results.model("fedper", client=6)


def test_a_row_written_a_round_late_is_of_that_rounds_personal_tensors(tmp_path):
    study = merge(STUDY, {"methods": {"m": {"cohort": 4, "personal": "*.bias"}}, "stop": {"rounds": 70}})
    every, sparse = (
        run(study | {"evaluate": evaluate}, tmp_path / str(len(evaluate))).metrics.set_index("round")["test_loss"]
        for evaluate in ({"every": 1}, {})
    )
    assert len(sparse) < len(every)
    pd.testing.assert_series_equal(sparse, every[sparse.index])


def test_a_method_that_wins_by_ignoring_slow_clients_is_seen_to(tmp_path):
    rng = np.random.default_rng(0)
    site = np.arange(16).repeat(40)
    label = np.where(site < 12, rng.integers(2, size=len(site)), 2)
    table = pd.DataFrame(np.eye(3)[label] + rng.normal(0, 0.1, (len(site), 3)), columns=list("abc"))
    table.assign(site=site, label=label).to_csv(tmp_path / "sites.csv", index=False)
    data = {"kind": "csv", "path": str(tmp_path / "sites.csv"), "label": "label", "client": "site"}
    study = {
        "problem": {"data": data, "test_fraction": 0.25},
        "fleet": [{"name": "fast", "count": 12, "compute": "10ms"}, {"name": "slow", "count": 4, "compute": "1s"}],
        "defaults": {"lr": 2, "local_steps": 2},
        "methods": {"patient": {}, "hasty": {"deadline": "100ms"}},
        "stop": {"rounds": 8},
        "target": {"test_accuracy": 0.7},
    }
    results = run(study, tmp_path / "out")
    assert set(results.client_metrics["round"]) == {8}
    for by, slow in (("group", "slow"), ("speed", "slowest quarter")):
        rows = results.spread(by=by)
        assert rows[rows[by] == slow].set_index("method")["mean"].to_dict() == {"patient": 1, "hasty": 0}
    assert "hasty leaves slow clients behind" in " ".join(verdict(comparisons(results)[0]))
    assert "slowest quarter" in write_report(results).read_text()


def test_a_few_clients_in_cells_of_which_most_are_equally_slow(tmp_path):
    study = {
        "clients": 6,
        "seeds": 2,
        "problem": {"data": SMALL["problem"]["data"], "partition": "iid"},
        "fleet": [{"count": 2, "compute": "1s"}, {"count": 4, "compute": "9s", "cell": {"clients": 2}}],
        "methods": {"fedavg": {}, "centralised": {}},
        "stop": {"rounds": 1},
    }
    results = fd.run(study, out=tmp_path, workers=1, progress=False, report=False)
    counts = {by: results.spread(by=by).query("method == 'fedavg'").set_index(by)["count"] for by in ("speed", "cell")}
    assert counts["speed"].to_dict() == {"fastest quarter": 2, "slowest quarter": 4}
    assert counts["cell"].to_dict() == {0: 2, 1: 2}
    # Each seed deals other rows to a number, so the report does not follow one.
    names = [block.name for block in each_client(results, comparisons(results)[0]) if isinstance(block, Picture)]
    assert names == ["clients", "clients-by-group", "clients-by-speed"]
    assert results.summary()["cost_arbitrary"].isna().tolist() == [False, True]
    assert any("Cells and backhauls are not fitted" in note for note in read_log([results]).notes)


@pytest.mark.parametrize("algorithm", ["fedbuff"])
def test_every_promise_holds_with_models_for_each_client(algorithm):
    check_algorithm(algorithm, personal="*.bias", fine_tune={"steps": 1}, scenario={"stop": {"rounds": 5}})


def test_a_larger_budget_carries_every_clients_model_on_bit_for_bit(results, tmp_path, monkeypatch):
    monkeypatch.setattr("fedsim_des.study.executing.time_slice.MOST_ROWS", 0)  # A checkpoint after every round.
    monkeypatch.setattr("fedsim_des.study.storing.folder.KEPT_BYTES_A_SECOND", np.inf)
    study = SMALL | {"methods": {name: SMALL["methods"][name] for name in ("fedbn", "local_only")}}
    run(study | {"stop": {"rounds": 2}}, tmp_path)
    longer = run(study, tmp_path)
    expected = results.client_metrics.query("method in @longer.methods").reset_index(drop=True)
    pd.testing.assert_frame_equal(longer.client_metrics, expected, check_exact=True)
    for method, client in product(longer.methods, range(CLIENTS)):
        torch.testing.assert_close(*(each.model(method, client=client) for each in (longer, results)), rtol=0, atol=0)


def test_only_clients_with_a_used_job_hold_state_and_the_estimate_covers_it():
    wide = {"data": {"kind": "synthetic", "samples": 4000}, "model": {"kind": "mlp", "hidden": [64]}}
    study = {"clients": 400, "problem": wide | {"partition": "iid"}, "stop": {"rounds": 20}, "evaluate": {"every": 99}}
    methods = {"plain": {"cohort": 20}, "own": {"cohort": 20, "personal": "1"}}
    plain, own = (search.case(0) for search in Study.of(load(study | {"methods": methods})).searches)
    driver = Driver(own.setup, own.method, (0,))
    while not driver.finished:
        driver.advance()
    kept = driver.runs[0].simulation.personal.state.kept
    assert set(kept) == {job[3] for job in driver.rows.standard["jobs"]} != set(range(400))
    assert own.state_bytes - plain.state_bytes == pytest.approx(2 * sum(x.nbytes for x, _ in kept.values()), rel=0.1)


def tied():
    layers = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 2))
    layers[1].weight = layers[0].weight
    return layers


def test_a_tied_weight_is_the_clients_own_under_both_names(tmp_path):
    study = merge(SMALL, {"problem": {"model": tied}}) | {"methods": {"m": {"personal": "0.weight"}}}
    results = run(study, tmp_path)
    own = results.model("m", client=int(results.jobs["client"][0]))
    assert own["1.weight"].equal(own["0.weight"])
    assert not own["1.weight"].equal(results.model("m")["1.weight"])


def test_the_hospitals_scenario_runs_on_a_generated_table_of_the_real_ones_shape(tmp_path):
    rng, rows = np.random.default_rng(0), 400
    table = pd.DataFrame(rng.normal(size=(rows, 3)), columns=["id", "age", "chol"])
    table["num"] = np.where(table["age"] + rng.normal(0, 0.3, rows) > 0, rng.integers(1, 5, rows), 0)
    for name in ("sex", "cp", "fbs", "restecg", "exang", "slope", "thal"):
        table[name] = rng.choice(["some", "other", ""], rows)
    table.assign(dataset=rng.choice(list("ABCD"), rows), chol=table["chol"].mask(table["id"] > 1)).to_csv(
        path := tmp_path / "heart.csv", index=False
    )
    changes = {"problem.data.path": path, "seeds": 1, "stop.rounds": 4, "defaults.tune.lr": [0.1], "tune.seeds": 1}
    results = fd.run("hospitals", set=changes, out=tmp_path / "out", workers=1, progress=False)
    sites = results.spread(by="client")
    assert sites["client"].tolist() == list("ABCD") * 4
    assert sites["mean"].min() > 0.6
    assert results.class_names() in (None, [0, 1])
    with pytest.raises(InputError, match="unknown label '7'"):
        Study.of(load("hospitals", changes | {"problem.data.positive": [7]}))


class GradientsOnly(fd.Algorithm):
    async def step(self, state, fed):
        (reply,) = await fed.ask(fed.random(1), Gradient((state.x,)))
        return State(state.x - 0.1 * reply.gradients[0])


def test_a_method_that_never_descends_is_refused(tmp_path):
    with pytest.raises(InputError, match="only for gradients"):
        run(STUDY | {"methods": {"m": {"algorithm": GradientsOnly, "personal": "*.bias"}}}, tmp_path)


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        ({"personal": "head"}, {}, "'head' matches no .* 0.weight, 0.bias, 1.weight, .* 1.running_mean"),
        ({"personal": "*"}, {}, "local_only"),
        ({"algorithm": "saber", "personal": "3"}, {}, "saber needs the global gradient"),
        ({"algorithm": "icgm", "personal": "3"}, {}, "icgm needs the global gradient"),
        ({"algorithm": "centralised", "compression": "top_k"}, {}, "centralised sends no messages"),
        ({"fine_tune": {}}, {"evaluate": {"metrics": ["grad_norm"]}}, "grad_norm is a metric of one model"),
        ({}, {"target": {"test_accuracy_p101": 0.5, "above": True}}, "unknown metric"),
        ({}, {"target": {"test_accuracy_p10": 50}}, "between 0 and 1"),
    ],
)
def test_refusals(method, changes, message):
    with pytest.raises(InputError, match=message):
        Study.of(load(SMALL | changes | {"methods": {"other": {}, "m": method}}))
