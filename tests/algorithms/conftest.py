import numpy as np
import pytest

from fedsim_des.core.tables import COLUMNS
from fedsim_des.scenario.loading import load
from fedsim_des.scenario.methods import build_method
from fedsim_des.study.executing.driver import Driver
from fedsim_des.study.planning.setup import prepare

L2, ALPHA = 0.1, 0.02


class Course:
    """A run in memory on six clients of unequal size, with its iterates, and its gradients in plain NumPy."""

    def __init__(self, method, rounds=12, **scenario):
        problem = {
            "data": {"kind": "synthetic", "samples": 120, "features": 4, "classes": 3},
            "l2": L2,
            "penalty": {"kind": "nonconvex", "alpha": ALPHA},
            "dtype": "float64",
        }
        base = {"clients": 6, "problem": problem, "costs": {"arbitrary": 7, "random": 3, "capacity": 2}}
        (point,) = load(base | {"methods": {"m": method}, "stop": {"rounds": rounds}} | scenario)
        setup, self.method = prepare(point, False), build_method(point.methods["m"])
        setup.check_method(self.method)
        driver = Driver(setup, self.method, (0,))
        (run,) = driver.runs
        self.data, self.shares, self.iterates = run.simulation.instance, run.fed.shares, []
        while not driver.finished:
            self.state = run.state
            driver.advance()
            self.iterates.append(run.simulation.model.x)
        _, self.status, self.reason, _, self.time, self.cost, *_ = run.row
        assert self.status != "error", self.reason
        self.rows, self.zero = driver.rows, 0 * self.iterates[0]

    def contacts(self, round, strategy):
        """For each such contact of a round (from 1), the client and the gradient calls of each job that was used."""
        ids = [row[1] for row in self.rows.standard["contacts"] if row[2:4] == (round, strategy)]
        jobs = [dict(zip(["seed", *COLUMNS["jobs"]], row, strict=False)) for row in self.rows.standard["jobs"]]
        used = [job for job in jobs if job["outcome"] == "used"]
        return [{job["client"]: job["steps"] for job in used if job["contact"] == contact} for contact in ids]

    def local(self, client, x):
        rows = self.data.rows_of(client)
        features, labels = self.data.train.x[rows], self.data.train.y[rows]
        odds = np.exp(features @ x[:-3].reshape(3, -1).T + x[-3:])
        errors = (odds / odds.sum(1, keepdims=True) - np.eye(3)[labels]) / len(rows)
        return np.append(errors.T @ features, errors.sum(0)) + L2 * x + 2 * ALPHA * x / (1 + x * x) ** 2

    def full(self, x):
        return sum(share * self.local(client, x) for client, share in enumerate(self.shares))

    def sampled(self, clients, x):
        return np.mean([6 * self.shares[client] * self.local(client, x) for client in clients], axis=0)


@pytest.fixture
def course():
    return Course
