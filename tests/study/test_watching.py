"""What a study shows while it runs."""

import struct

import pytest

import fedsim_des as fd
from tests.study.support import STEADY

SHORT = STEADY | {"seeds": 1, "stop": {"rounds": 4}}


def test_a_log_gets_a_few_plain_lines_with_the_latest_metric(simulate, capsys):
    loss = simulate(SHORT, progress=True).metrics["train_loss"].iloc[-1]
    first, last, method = capsys.readouterr().err.splitlines()
    assert first == "study: 0% of 1 run"
    assert last.startswith("study: 100% of 1 run in ")
    assert method == f"  m: train_loss {loss:.4g}, round 4, 12 s simulated"


def test_tensorboard_gets_each_evaluation_once_against_simulated_time(simulate):
    event = pytest.importorskip("tensorboardX.proto.event_pb2").Event
    scenario = SHORT | {"methods": {"../m": STEADY["methods"]["m"]}}
    path = simulate(scenario, tensorboard=True).folder
    for _ in range(2):
        simulate(scenario, out=path, set={"stop.rounds": 6}, tensorboard=True)
        (file,) = (path / "tensorboard").glob("*/seed-0/*tfevents*")
        data, found = file.read_bytes(), []
        while data:
            (size,) = struct.unpack_from("<Q", data)
            record, data = event.FromString(data[12 : 12 + size]), data[16 + size :]
            values = {value.tag: value.simple_value for value in record.summary.value}
            found += [(record.step, values[tag]) for tag in values if tag == "by_simulated_ms/train_loss"]
        assert [step for step, _ in found] == list(range(0, 18001, 3000))
        assert [loss for _, loss in found] == pytest.approx(fd.load(path).metrics["train_loss"].tolist())
