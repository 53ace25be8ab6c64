"""The settings to measure."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.testbed.scenarios import simulate
from benchmarks.testbed.setting import Setting
from benchmarks.testbed.tasks import Task, blobs
from fedsim_des.core.work import Descend
from fedsim_des.engine.draws import job_positions
from fedsim_des.engine.task import Task as Job
from fedsim_des.scenario import loading

RANDOM = {"fit": {1: 90, 2: 60, 3: 60}, "held-out": {4: 60}}
"""Each named set's seeds, and how many settings each gives."""
CELLS = {"cells": 3, "cells-held-out": 5}
"""The seed of each set with cells."""
CELL_SETTINGS, NARROWEST = 16, ("cell", "backhaul", "server", "any")
LONGEST_RUN, LONGEST_CELL_RUN = 55, 14
MUCH_TRAFFIC = 150_000_000
"""A run that would move more bytes has fewer rounds."""
FASTEST_FLEET = 300
"""The Mbit/s that one forwarder carries punctually."""
TIME_SCALE, PROTOTYPE_SEEDS = 0.2, 3
SAMPLERS = ("uniform", "adaptive")


def random_set(seed: int, count: int) -> list[Setting]:
    rng = np.random.default_rng(seed)
    # Evenly spread, or the bound on a run's time would leave few large ones.
    payloads = rng.permutation(np.geomspace(1e4, 2e7, count))
    return [_feasible(f"{seed}-{index}", int(round(size, -3)), index, rng) for index, size in enumerate(payloads)]


def _feasible(name: str, payload: int, index: int, rng: np.random.Generator) -> Setting:
    kind = {
        "congestion": ("cubic", "bbr")[index % 2],
        "connection": "new" if index % 7 == 3 else "kept",
        "loss": float(rng.choice([0.001, 0.003, 0.01])) if index % 11 == 5 else 0,
    }
    changes = payload > 1e5 and index % 3 == 0
    for _ in range(100_000):
        setting = replace(_drawn(name, payload, rng), **kind)
        setting = _changing(setting, rng) if changes else setting
        links = (setting.down, setting.egress), (setting.up, setting.ingress)
        peak = max(min(sum(rates) * max(setting.factor, 1), shared or np.inf) for rates, shared in links)
        most = min(setting.rounds, max(3, MUCH_TRAFFIC // (2 * payload * setting.clients)))
        rounds = min(most, int(LONGEST_RUN / setting.round_time()))
        if rounds >= 3 and peak <= FASTEST_FLEET:
            return replace(setting, rounds=rounds)
    raise RuntimeError(f"no setting with a payload of {payload} bytes is short enough")


def _drawn(name: str, payload: int, rng: np.random.Generator) -> Setting:
    clients = int(rng.choice([1, 1, 2, 3, 4, 6, 8, 12, 16]))
    unlike = rng.choice([0, 0.4, 1])

    def spread(low: float, high: float) -> list[float]:
        """Log-uniform. Clients lie between a common value and values of their own."""
        logs = rng.uniform(np.log(low), np.log(high), clients + 1)
        return [_short(np.exp((1 - unlike) * logs[0] + unlike * own)) for own in logs[1:]]

    down, up = spread(1, 100), spread(1, 100)
    shared = {}
    if clients > 1 and rng.random() < 0.6:
        for key, rates in (("egress", down), ("ingress", up)):
            shared[key] = _short(np.clip(sum(rates) * rng.uniform(0.15, 0.8), 1, 100))
    compute, rounds = spread(0.05, 3), int(rng.integers(3, 7))
    return Setting(name, down, up, spread(2, 150), compute, [0] * clients, [payload], [2], rounds, **shared)


def _changing(setting: Setting, rng: np.random.Generator) -> Setting:
    """Each rate holds for less time than the slowest transfer takes, so it changes in mid-transfer."""
    rates = setting.down + setting.up
    factors = [factor for factor in (0.25, 0.5, 2, 4) if factor * min(rates) >= 1 and factor * max(rates) <= 100]
    factor = float(rng.choice(factors or [0.5]))
    slowest = 8e-6 * setting.payload[0] / min(rates) / max(factor, 1)
    return replace(setting, period=_short(2 * slowest * rng.uniform(0.4, 0.9)), factor=factor)


def _short(value: float) -> float:
    return float(f"{value:.3g}")


def cell_set(seed: int) -> list[Setting]:
    """In turn the cell, the backhaul, the server or any of them is the narrowest, under each congestion control."""
    rng, settings = np.random.default_rng(seed), []
    while (index := len(settings)) < CELL_SETTINGS:
        setting = _in_cells(NARROWEST[index % 4], index, rng)
        if (rounds := min(5, int(LONGEST_CELL_RUN / setting.round_time()))) >= 3:
            settings.append(replace(setting, rounds=rounds))
    return settings


def _in_cells(narrowest: str, index: int, rng: np.random.Generator) -> Setting:
    cells, size = int(rng.integers(2, 5)), int(rng.integers(2, 5))
    clients = cells * size

    def spread(low: float, high: float, count: int) -> list[float]:
        return [_short(value) for value in np.exp(rng.uniform(np.log(low), np.log(high), count))]

    def shared(link: str, count: int, behind: int) -> list[float]:
        """For each client behind it, a narrow link has less than the slowest client's own rate."""
        low, high = (2, 12) if narrowest == "any" else (2, 5) if link == narrowest else (8, 16)
        return spread(low * behind, high * behind, count)

    links = [shared(link, cells, size) for link in ("cell", "cell", "backhaul", "backhaul")]
    egress, ingress = shared("server", 2, clients)
    own = spread(6, 40, clients), spread(6, 40, clients), spread(2, 30, clients), spread(0.05, 0.5, clients)
    return Setting(
        f"{narrowest}-{index}",
        *own,
        [0] * clients,
        [int(round(spread(1e5, 2e6, 1)[0], -3))],
        [2],
        rounds=3,
        congestion=("cubic", "bbr")[index // 4 % 2],
        egress=egress,
        ingress=ingress,
        cell_size=size,
        cells=[list(cell) for cell in zip(*links, spread(1, 40, cells), strict=True)],
    )


def calibration_set() -> list[Setting]:
    """The log of `base` is fitted. It varies its steps and payloads, as only that tells fixed times from rates."""
    base = Setting(
        "base",
        down=[80, 50, 30, 20, 40, 12, 25, 15],
        up=[40, 20, 10, 8, 15, 5, 10, 6],
        latency=[5, 12, 25, 40, 70, 20, 30, 50],
        overhead=[0.05, 0.1, 0.15, 0.2, 0.1, 0.25, 0.6, 0.8],
        step=[0.01, 0.02, 0.03, 0.025, 0.04, 0.03, 0.2, 0.28],
        payload=[100_000, 400_000, 1_000_000],
        steps=[2, 5, 10, 4],
        rounds=24,
    )
    plain = replace(base, payload=[400_000], steps=[10], rounds=20)
    rng = np.random.default_rng(0)

    def cohorts(size: int, rounds: int) -> dict:
        draws = [[(int(c), 1 / size) for c in rng.choice(base.clients, size, replace=False)] for _ in range(rounds)]
        return {"draws": draws, "rounds": rounds}

    return [
        base,
        replace(plain, name="cohort-2", **cohorts(2, 20)),
        replace(plain, name="steps-30", steps=[30], rounds=6),
        replace(plain, name="payload-3MB", payload=[3_000_000], rounds=6),
        replace(plain, name="payload-30kB", payload=[30_000], steps=[2], rounds=10),
        replace(plain, name="all-three", payload=[2_000_000], steps=[15], **cohorts(4, 10)),
        replace(plain, name="race-fedavg"),
        replace(plain, name="race-deadline", deadline=2.5, rounds=30),
        replace(plain, name="race-fedbuff", buffer=4, rounds=50),
    ]


def prototype_runs(mnist: Path, seed: int) -> list[tuple[Setting, Task]]:
    """The simulator runs the packaged scenario first, and the real run then follows its clients, weights and rows."""
    changes = {
        "problem.data": {"kind": "mnist", "samples": 33036, "path": str(mnist.resolve())},
        "seeds": [seed],
        "evaluate": {"every": 1, "metrics": ["train_loss"]},
    }
    (point,) = loading.load("adaptive-prototype", changes)
    scenario = point.scenario
    changes |= {f"methods.{name}": None for name in scenario.methods if name not in SAMPLERS}
    # It runs on past the target, in case the real run needs more rounds.
    results = simulate("adaptive-prototype", set=changes | {"target.sustain": 5})
    data, goal = scenario.problem.instance(scenario.clients, seed), scenario.target.threshold
    rows = map(data.rows_of, range(scenario.clients))
    shards = [(data.train.x[own].reshape(len(own), -1), data.train.y[own]) for own in rows]

    def batches(client: int, earlier_jobs: int, steps: int) -> np.ndarray:
        job = Job(data, seed, client, earlier_jobs, Descend(np.zeros(0), steps, lr=0, batch_size=24))
        places, _ = job_positions(job, len(data.rows_of(client)))
        return np.resize(places, (steps, places.shape[1]))

    task = Task(shards, lr=0.1, decay=1, batches=batches, l2=scenario.problem.l2)
    delays = [_short(TIME_SCALE * delay) for delay in results["clients"].drop_duplicates("client")["compute"]]
    links = [[value] * scenario.clients for value in (100, 100, 1)]
    made = []
    for name in SAMPLERS:
        jobs, metrics = (table[table["method"] == name] for table in (results["jobs"], results["metrics"]))
        used = jobs[jobs["outcome"] == "used"].groupby("round")
        draws = [[(int(job.client), round(job.weight, 4)) for job in sent.itertuples()] for _, sent in used]
        reached = metrics["round"][metrics["train_loss"] <= goal]
        target = (goal, int(reached.min())) if len(reached) else None
        setting = Setting(f"{name}-{seed}", *links, delays, [0] * scenario.clients, [31_500], [50], len(draws))
        made.append((replace(setting, draws=draws, target=target), task))
    return made


def settings_of(name: str, count: int = 0) -> list[Setting]:
    """Those of a named set, or `count` from a seed."""
    if name == "calibration":
        return calibration_set()
    if name in CELLS:
        return cell_set(CELLS[name])
    return [setting for part in RANDOM.get(name, {}).items() or [(int(name), count)] for setting in random_set(*part)]


def missing(name: str, done: set[str], count: int, data: Path) -> list[tuple[Setting, Task]]:
    """The runs of a set, given by its name or its seed, that are not yet done."""
    if name == "prototype":
        seeds = [seed for seed in range(PROTOTYPE_SEEDS) if {f"{sampler}-{seed}" for sampler in SAMPLERS} - done]
        runs = [run for seed in seeds for run in prototype_runs(data / "mnist", seed)]
    else:
        runs = [(setting, blobs(setting.clients)) for setting in settings_of(name, count)]
    return [(setting, task) for setting, task in runs if setting.name not in done]
