"""A setting of the test bed as a scenario, and what the simulator makes of it."""

import tempfile
from typing import Any

import pandas as pd

import fedsim_des as fd
from benchmarks.testbed.setting import Setting
from benchmarks.testbed.tasks import blobs

CLOCKS = ("tcp", "ideal", "simgrid")


class Replay(fd.Sampler):
    """Takes the clients that the real run took."""

    needs = ()
    cohorts: list[list[int]]

    def select(self, memory, fed, count):
        return self.cohorts[fed.round]


def scenario(setting: Setting, clock: str = "tcp") -> dict[str, Any]:
    """SimGrid's LV08 is `13.01 latency + size / (0.97 rate)`, where the rate is that of the wire."""
    (payload,), (steps,) = setting.payload, setting.steps
    rate, latency = (0.97 * 1500 / 1448, 13.01) if clock == "simgrid" else (1, 1)

    def link(rates: list[float]) -> Any:
        base, period = [f"{rate * value}Mbit/s" for value in rates], setting.period
        points = [[0, 1], [period / 2, setting.factor]]
        return {"kind": "steps", "points": points, "period": period, "base": base} if period else base

    tcp = {"kind": "tcp", "congestion": setting.congestion, "connection": setting.connection}
    fleet = {
        "compute": [f"{fixed + steps * step}s" for fixed, step in zip(setting.overhead, setting.step, strict=True)],
        "download": link(setting.down),
        "upload": link(setting.up),
        "latency": [f"{latency * value}ms" for value in setting.latency],
        "transport": tcp | {"loss": setting.loss, "tls": False} if clock == "tcp" else "ideal",
    }
    if setting.cells:
        *rates, delays = zip(*setting.cells, strict=True)
        egress, ingress, down, up = ([f"{rate * value}Mbit/s" for value in own] for own in rates)
        backhaul = {"download": down, "upload": up, "latency": [f"{latency * value}ms" for value in delays]}
        fleet["cell"] = {"clients": setting.cell_size, "egress": egress, "ingress": ingress, "backhaul": backhaul}
    shared = {"egress": setting.egress, "ingress": setting.ingress}
    method: dict[str, Any] = {"algorithm": "fedavg", "aggregation": "mean"}
    if setting.deadline:
        method |= {"deadline": setting.deadline, "lost": "rescale"}
    if setting.draws:
        cohorts = [[client for client, _ in draw] for draw in setting.draws]
        method |= {"sampler": Replay(cohorts=cohorts), "cohort": max(map(len, cohorts))}
    if setting.buffer:
        method = {"algorithm": "fedbuff", "buffer": setting.buffer, "concurrency": setting.clients}
    task = blobs(setting.clients)
    return {
        "clients": setting.clients,
        "problem": {"data": lambda: task.data},
        "payload": payload,
        "fleet": fleet,
        "server": {key: f"{rate * value}Mbit/s" for key, value in shared.items() if value},
        "methods": {"real": method | {"local_steps": steps, "batch_size": "full", "lr": task.lr}},
        "evaluate": {"every": 1},
        "stop": {"rounds": setting.rounds},
    }


def simulate(source: Any, **options: Any) -> dict[str, pd.DataFrame]:
    with tempfile.TemporaryDirectory() as folder:
        results = fd.run(source, folder, workers=1, report=False, progress=False, **options)
        if len(errors := results.runs.query("status == 'error'")["reason"]):
            raise RuntimeError(errors.iloc[0])
        return {name: results.table(name) for name in ("runs", "metrics", "jobs", "clients")}


def total_time(source: dict[str, Any]) -> float:
    timed = {key: value for key, value in source.items() if key not in ("problem", "evaluate")}
    return float(simulate(timed, timing_only=True)["runs"]["time"].iloc[0])
