"""Whole apps, and what a study makes of them."""

import socket
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedsim_des as fd

pytest.importorskip("flwr")

FLEET = {"compute": "2ms/sample", "download": "1Mbit/s", "upload": "500kbit/s"}
FEDAVG = """
@server.main()
def main(grid, context):
    FedAvg(fraction_evaluate=0).start(grid, model(), 5)
"""


def study(app, **config):
    return {"clients": 4, "fleet": FLEET, "methods": {"flower": {"app": app, "config": config}}}


@pytest.mark.parametrize(
    ("legacy", "strategy"),
    [(legacy, name) for legacy in (False, True) for name in ("fedavg", "fedadam", "fedprox", "server-dp")]
    + [(False, "client-dp")],
)
def test_a_pytorch_app_learns_with_no_socket_and_no_sleep(simulate, digits, monkeypatch, legacy, strategy):
    forbidden = []
    monkeypatch.setattr(socket.socket, "__init__", lambda *_, **__: forbidden.append("socket"))
    monkeypatch.setattr(time, "sleep", forbidden.append)
    results = simulate(study(digits(legacy), strategy=strategy, **{"num-server-rounds": 4}))
    metrics = results.metrics.set_index("round")
    assert not forbidden
    assert results.runs.loc[0, ["reason", "rounds"]].tolist() == ["the app has ended", 4]
    assert metrics["test_loss"][4] < metrics["test_loss"][1]
    assert metrics["test_accuracy"][4] > 0.3
    # 2,410 float32 in four arrays, each with NumPy's header of 128 bytes; 360 rows to train on and 90 to test.
    sent = results.jobs.query("round == 2")
    payload = 2410 * (8 if strategy == "fedadam" else 4) + 512  # Flower's FedAdam turns them into float64.
    assert sent["bytes_down"].between(payload, payload + 200).all()
    training, testing = (sent[sent["contact"] == contact] for contact in sent["contact"].unique())
    assert testing["bytes_up"].max() < 200
    slowest = [
        jobs["bytes_down"].max() * 8e-6 + rows * 0.002 + jobs["bytes_up"].max() * 16e-6
        for jobs, rows in ((training, 360), (testing, 90))
    ]
    assert metrics["time"][2] - metrics["time"][1] == pytest.approx(sum(slowest))


def test_it_is_our_fedavg_on_exact_gradients(simulate, toy, tmp_path):
    rng = np.random.default_rng(0)
    x, y, owner = rng.normal(size=(30, 3)), rng.normal(size=30), np.repeat([0, 1, 2], [5, 10, 15])
    np.savez(tmp_path / "rows.npz", x=x, y=y, client=owner)
    app = toy(
        """
        @server.main()
        def main(grid, context):
            FedAvg(fraction_evaluate=0).start(grid, ArrayRecord([np.zeros(4)]), 6)
        """,
        f"""
        @client.train()
        def train(message, context):
            data = np.load({str(tmp_path / "rows.npz")!r})
            own = data["client"] == context.node_config["partition-id"]
            x, y = np.c_[data["x"][own], np.ones(own.sum())], data["y"][own]
            (w,) = message.content["arrays"].to_numpy_ndarrays()
            for _ in range(context.run_config["local-steps"]):
                w = w - 0.1 * 2 * x.T @ (x @ w - y) / len(y)
            return answer(message, ArrayRecord([w]), **{{"num-examples": len(y)}})
        """,
        "local-steps = 3",
    )
    problem = {"data": {"kind": "npz", "path": tmp_path / "rows.npz"}, "model": "linear", "dtype": "float64"}
    fleet = {"compute": {"kind": "exponential", "mean": "1s/step"}, "latency": [0.1, 0.2, 0.3]}
    ours = {"local_steps": 3, "lr": 0.1, "batch_size": "full"}
    results = simulate(
        {"problem": problem, "fleet": fleet, "methods": {"app": app, "ours": ours}, "stop": {"rounds": 6}}
    )
    model = results.model("ours")
    np.testing.assert_allclose(results.model("app")["0"], np.r_[model["weight"].ravel(), model["bias"]], rtol=1e-12)
    columns = ["round", "client", "start", "download_end", "compute_end", "end", "outcome", "steps"]
    theirs, own = (results.jobs.query(f"method == '{name}'")[columns].to_numpy().tolist() for name in ("app", "ours"))
    assert theirs == own
    assert results.clients["samples"].tolist() == [5, 10, 15]
    assert any("its own data" in note for note in results.manifest["notes"])


def test_seeds_sweeps_targets_and_the_report(simulate, digits):
    scenario = study(digits(), **{"fraction-train": 0.5, "num-server-rounds": 20}) | {
        "seeds": 2,
        "target": {"test_accuracy": 0.5},
        "stop": {"at_target": True},
        "sweep": {"methods.flower.config.local-epochs": [1, 2]},
    }
    results = simulate(scenario, report=True)
    assert (results.runs["status"] == "target").all()
    assert results.metrics.groupby(results.runs_of(results.metrics))["test_loss"].last().nunique() == 4
    first = results.jobs.query("contact == 0")
    seconds = (first["compute_end"] - first["download_end"]) / first["methods.flower.config.local-epochs"]
    assert seconds.between(0.717, 0.721).all()
    assert "test_accuracy" in (results.folder / "report.html").read_text()
    # A run is the same on its own, whatever ran before it.
    alone = simulate(scenario | {"seeds": [1], "sweep": {"methods.flower.config.local-epochs": [2]}})
    pd.testing.assert_series_equal(
        alone.metrics["test_loss"], results.metrics["test_loss"].tail(len(alone.metrics)), check_index=False
    )


def test_an_interrupted_study_keeps_its_finished_runs(simulate, toy, tmp_path):
    starts = tmp_path / "starts"
    app = toy(f"""
        @server.main()
        def main(grid, context):
            with open({str(starts)!r}, "a") as file:
                file.write("x")
                second = file.tell() == 2
            def evaluate(round, arrays):
                if second and round == 2:
                    raise KeyboardInterrupt
                return MetricRecord({{"loss": np.random.rand()}})
            FedAvg(fraction_evaluate=0).start(grid, model(), 3, evaluate_fn=evaluate)
    """)
    scenario, sleep, path = {"clients": 2, "seeds": 3, "methods": {"app": app}}, time.sleep, list(sys.path)
    with pytest.raises(KeyboardInterrupt):
        simulate(scenario, out=tmp_path / "out")
    assert (time.sleep, sys.path, "toy" in sys.modules) == (sleep, path, False)
    resumed = simulate(scenario, out=tmp_path / "out")
    assert starts.read_text() == "xxxx"
    pd.testing.assert_frame_equal(resumed.metrics, simulate(scenario).metrics)
    (app["app"] / "toy.py").write_text("")
    with pytest.raises(fd.InputError, match=r"toy\.py has changed"):
        simulate(scenario, out=tmp_path / "out")


def test_the_servers_evaluation_goes_first_and_may_skip_rounds(simulate, toy):
    app = toy(
        """
        @server.main()
        def main(grid, context):
            def evaluate(round, arrays):
                return None if round % 2 else MetricRecord({"accuracy": round / 10})
            FedAvg().start(grid, model(), 5, evaluate_fn=evaluate)
        """,
        """
        client.train()(lambda message, context: answer(message, loss=context.node_config["partition-id"]))
        client.evaluate()(lambda message, context: answer(message, eval_acc=1.0, f1=0.25))
        """,
    )
    scenario = {"clients": 2, "methods": {"app": app}, "target": {"test_accuracy": 0.2, "sustain": 2}}
    results = simulate(scenario)
    np.testing.assert_array_equal(results.metrics["test_accuracy"], [0, np.nan, 0.2, np.nan, 0.4, np.nan])
    np.testing.assert_array_equal(results.metrics["train_loss"], [np.nan, *[0.5] * 5])
    assert results.runs["rounds_to_target"][0] == 2
    assert results.table("app_metrics").query("metric == 'test_f1'")["round"].tolist() == [1, 2, 3, 4, 5]
    assert results.table("app_metrics").query("metric == 'test_accuracy_federated'")["value"].tolist() == [1] * 5
    missed = simulate(scenario | {"target": {"test_f2": 0.2, "above": True}}, crashes=True)
    assert "Did you mean 'test_f1'" in missed.runs["reason"][0]


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({}, {"timing_only": True}, "flower .* cannot run timing-only"),
        ({"defaults": {"compression": "cast"}}, {}, "`compression` cannot work"),
        ({"defaults": {"config": {"rate": 1}}}, {}, "Did you mean 'rates.lr'"),
        ({"defaults": {"config": {"rates": {"lr": [1]}}}}, {}, "only a number"),
        ({"fleet": {"upload": "2s"}}, {}, "give it as a rate"),
        ({"fleet": {"compute": "1s/step"}}, {}, "does not tell its steps"),
        ({"fleet": {"attack": "sign_flip"}}, {}, "`attack` cannot change"),
        ({"methods": {"flower": {"app": "."}}}, {}, r"needs serverapp|no pyproject\.toml"),
    ],
)
def test_what_cannot_work_is_refused_by_name(simulate, toy, changes, options, cause):
    with pytest.raises(fd.InputError, match=cause):
        simulate({"clients": 2, "methods": {"app": toy(FEDAVG, config="rates.lr = 0.1")}} | changes, **options)


@pytest.mark.parametrize(
    ("client", "status", "cause"),
    [
        ("1 / 0", "error", "raised on every 'train' message"),
        ("answer(message, **{str(context.node_id): 1})", "error", "InconsistentMessageReplies"),
        ("answer(message, loss=float('nan'))", "diverged", "train_loss reached nan"),
    ],
)
def test_an_apps_faults_are_told(simulate, toy, client, status, cause):
    app = toy(FEDAVG, f"client.train()(lambda message, context: {client})")
    (run,) = simulate({"clients": 2, "methods": {"app": app}}, crashes=True).runs.itertuples()
    assert run.status == status
    assert cause in run.reason


@pytest.mark.parametrize("fault", ["1 / 0", "Message(Error(0, 'ZeroDivisionError'), reply_to=message)"])
def test_clients_errors_are_noted_however_the_run_ends(simulate, toy, fault):
    client = f"""
        from flwr.app import Error
        @client.train()
        def train(message, context):
            return {fault} if message.content["config"]["server-round"] == 1 else answer(message)
    """
    results = simulate({"clients": 2, "methods": {"app": toy(FEDAVG, client)}, "stop": {"rounds": 3}}, report=True)
    assert results.runs["rounds"][0] == 3
    assert sorted(results.table("client_errors")["client"]) == [0, 1]
    assert "answered 2 jobs with an error, first ZeroDivisionError" in (results.folder / "report.html").read_text()


TORCH = """
import torch
from torch import nn

@client.train()
def train(message, context):
    net = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    optimizers = [torch.optim.SGD(layer.parameters(), 0.1) for layer in net]
    for _ in range(3):
        for batch in torch.ones(10, 2).split(4):
            net.train()(torch.stack([nn.Identity()(row) for row in batch])).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
        net.eval()(torch.ones(50, 2))
    return answer(message, **{"num-examples": 3})  # Many apps give their number of batches.
"""


@pytest.mark.parametrize("config", ["", "local-epochs = 1\nbatch-size = 4"])
def test_a_pytorch_clients_work_is_counted_whatever_its_settings_say(simulate, toy, config):
    app = toy(FEDAVG, TORCH, config)
    fleet = [{"count": 1, "compute": "1s/step"}, {"count": 1, "compute": "1s/sample"}]
    jobs = simulate({"fleet": fleet, "methods": {"app": app}, "stop": {"rounds": 1}}).jobs
    assert jobs.sort_values("client")["end"].tolist() == [9, 30]


def test_tuning_on_a_metric_that_the_app_lacks_is_refused(simulate, toy):
    app = toy(FEDAVG, config="lr = 0.1") | {"tune": {"config.lr": [0.1, 1]}}
    tune = {"criterion": "validation_loss", "seeds": 1}
    with pytest.raises(fd.InputError, match="no trial of 'app' has a value of validation_loss"):
        simulate({"clients": 2, "methods": {"app": app}, "tune": tune, "stop": {"rounds": 1}})


def test_numbered_arrays_keep_their_order_and_a_missing_metric_is_no_failure(simulate, toy):
    arrays = "ArrayRecord([np.full(1, i, 'f8' if i % 2 else 'f4') for i in range(12)])"
    quiet = toy(FEDAVG.replace("model()", arrays))
    telling = toy(FEDAVG, "client.train()(lambda message, context: answer(message, loss=1))")
    results = simulate({"clients": 2, "methods": {"quiet": quiet, "telling": telling}, "fleet": {"compute": 0}})
    assert [array.item() for array in results.model("quiet").values()] == list(range(12))
    figure = results.plot.curves()
    assert [text.get_text() for text in figure.legends[0].texts] == ["quiet (not measured)", "telling"]
    assert figure.axes[0].get_xlabel() == "rounds"


def test_the_guides_scenario_runs(command, digits):
    guide = (Path(__file__).parents[2] / "docs" / "flower.md").read_text()
    Path("flower.yaml").write_text(guide.split("```yaml\n")[1].split("```")[0])
    Path("my-app").symlink_to(digits())
    assert command("check", "flower.yaml")[0] == 0
    status, printed = command("run", "flower.yaml", "--set", "seeds=1", "--workers", 1, "--no-report")
    assert status == 0, printed
    assert fd.load("runs/flower").runs["status"].tolist() == ["target"] * 2
