"""The log of a real deployment, and predictions from it."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pandas as pd
import pytest

import fedsim_des as fd

pytest.importorskip("flwr")

from flwr.app import ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.server.superlink.linkstate import InMemoryLinkState
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid.inmemory_grid import InMemoryGrid

from benchmarks.testbed import flower as testbed
from fedsim_des.flower import joblog
from fedsim_des.flower.messages import effort, settings
from fedsim_des.flower.metrics import our_name


@pytest.mark.parametrize(
    ("kind", "config", "metrics", "expected"),
    [
        ("train", {}, {"num_examples": 100}, (None, 100)),
        ("train", {"local_epochs": 2, "batch_size": 32}, {"num_examples": 100}, (8, 200)),
        ("train", {"local_steps": 6, "batch_size": 32}, {"num_examples": 100}, (6, 164)),
        ("train", {"local_steps": 6}, {"num_examples": 100}, (6, None)),
        ("train", {"local_steps": 6}, {"num_steps": 4}, (4, None)),
        ("train", {}, {"num_steps": 4, "num_examples": 100}, (4, None)),
        ("evaluate", {"local_epochs": 2, "local_steps": 6, "batch_size": 32}, {"num_examples": 100}, (4, 100)),
        ("query", {"local_epochs": 2}, {}, (0, 0)),
    ],
)
def test_a_jobs_work(kind, config, metrics, expected):
    assert effort(kind, config, metrics) == expected


@pytest.mark.parametrize("key", ["epochs", "num-epochs", "local_epoch", "num-local-epochs", "train.n_epochs"])
def test_a_messages_epochs_go_before_the_runs_under_any_usual_name(key):
    message = SimpleNamespace(content=RecordDict({"config": ConfigRecord({key: 3, "warmup-epochs": 9})}))
    assert effort("train", settings(message, {"local-epochs": 1, "batch": 32}), {"num_examples": 100}) == (12, 300)


@pytest.mark.parametrize("name", ["eval_acc", "federated_evaluate_accuracy", "centralised_accuracy", "global_test_acc"])
def test_an_accuracys_usual_names(name):
    assert our_name("evaluate", name) == "test_accuracy"


class Deployment:
    """A grid on a clock of its own. Node i takes i/10 s a step and 1 s on the network, and node 9 is down."""

    def __init__(self):
        self.now, self.due = 0.0, {}

    def sleep(self, seconds):
        self.now += seconds

    def push_messages(self, messages):
        for message in messages:
            node, began = message.metadata.dst_node_id, self.now
            id = vars(message.metadata)["_message_id"] = f"{node} at {began}"
            context = Context(1, node, {"partition-id": node}, RecordDict(), {})
            reply = Message(Error(5), reply_to=message) if node == 9 else joblog.time_jobs(message, context, self.train)
            self.due[id], self.now = (self.now + 0.999, reply), began
            yield id

    def train(self, message, context):
        self.sleep(message.content["config"]["local-steps"] * context.node_id / 10)
        return Message(RecordDict({"metrics": MetricRecord({"num-examples": 5})}), reply_to=message)

    def pull_messages(self, ids):
        return [self.due[id][1] for id in ids if self.due[id][0] <= self.now]


def test_calibrate_reads_the_log(tmp_path, monkeypatch):
    real, path = Deployment(), tmp_path / "log.csv"
    monkeypatch.setattr(joblog, "time", SimpleNamespace(perf_counter=lambda: real.now, sleep=real.sleep))
    for name in ("_run_id", "_task_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)
    grid = joblog.logged_grid(real, path)

    def train(steps, *nodes):
        content = RecordDict({"config": ConfigRecord({"local-steps": steps})})
        return grid.send_and_receive(Message(content, node, "train") for node in nodes)

    for steps in (10, 30, 10, 30):
        assert [list(reply.content) for reply in train(steps, 2, 3)] == [["metrics"]] * 2
    assert [group["compute"] for group in fd.calibrate(path).keys["fleet"]] == ["200ms/step", "300ms/step"]
    train(10, 9)
    log = pd.read_csv(path)
    assert log["total_s"].tolist() == pytest.approx([3, 4, 7, 10] * 2 + [float("nan")], nan_ok=True)
    with pytest.raises(FileExistsError):
        joblog.logged_grid(real, path)


def test_the_log_follows_flowers_own_grid(tmp_path, monkeypatch):
    state = InMemoryLinkState(MagicMock(filter_nodes=lambda nodes, _: nodes), MagicMock())
    state.activate_node(node := state.create_node("owner", "owner", b"key", 300), 300)
    (run,) = state.get_run_info(run_ids=[state.create_run("a/b", "1", "", {}, "f", None, "owner", "flwr-serverapp")])
    (real := InMemoryGrid(SimpleNamespace(state=lambda: state))).set_run(run)
    for name, value in {"_run_id": run.run_id, "_task_id": run.primary_task_id, "_node_id": 1}.items():
        monkeypatch.setattr(TaskIdentity, name, value)

    def train(message, context):
        return Message(RecordDict({"metrics": MetricRecord({"num-examples": 5})}), reply_to=message)

    def work(seconds):
        (message,) = state.get_message_ins(node, None)
        TaskIdentity.node_id = node
        reply = joblog.time_jobs(message, Context(1, node, {"partition-id": 7}, RecordDict(), {"epochs": 2}), train)
        vars(reply.metadata)["_message_id"] = "reply"
        state.store_message_res(reply)

    monkeypatch.setattr(joblog, "time", SimpleNamespace(perf_counter=lambda: 0.0, sleep=work))
    grid = joblog.logged_grid(real, tmp_path / "log.csv")
    (reply,) = grid.send_and_receive([Message(RecordDict(), node, "train")])
    assert list(reply.content) == ["metrics"]
    assert pd.read_csv(tmp_path / "log.csv")[["client", "round", "samples"]].to_numpy().tolist() == [[7, 1, 10]]


def test_the_test_beds_real_runs_are_predicted():
    if not (testbed.MEASUREMENTS / testbed.TABLE).exists():
        pytest.skip("not measured: sudo python -m benchmarks.testbed.flower measure")
    found = testbed.predictions()
    assert len(found) == len(testbed.SETTINGS)
    for measured, predicted in found.values():
        assert predicted == pytest.approx(measured, rel=0.1)
