"""Scores for each client: their percentiles, and their table."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.target import split_percentile
from fedsim_des.engine.task import BY_CLIENT
from fedsim_des.federation.simulation import Simulation

SPLITS = ("train_", "validation_", "test_")
JobSizes = Callable[[NDArray], tuple[NDArray, NDArray]]


class ClientScores:
    def __init__(self, metrics: Sequence[str], known: Sequence[str], simulation: Simulation, sizes: JobSizes) -> None:
        self.simulation, self.sizes = simulation, sizes
        # A metric of the user's may itself have a name like a percentile's.
        self.percentiles = {name: found for name in metrics if (found := split_percentile(name)) and found[0] in known}
        names = (self.percentiles[name][0] if name in self.percentiles else name for name in metrics)
        self.columns = tuple(dict.fromkeys(name + BY_CLIENT for name in names if name.startswith(SPLITS)))
        """What the engine is asked for the table."""
        self._described: dict[str, NDArray] = {}

    def source(self, metric: str) -> str:
        """What the engine is asked for a metric."""
        return self.percentiles[metric][0] + BY_CLIENT if metric in self.percentiles else metric

    def value(self, metric: str, found: Mapping[str, Any]) -> Any:
        """A percentile counts each client once, and passes over those whose score is undefined."""
        if metric not in self.percentiles:
            return found[metric]
        scores = found[self.source(metric)]
        scores = scores[~np.isnan(scores)]
        return float(np.percentile(scores, self.percentiles[metric][1])) if len(scores) else np.nan

    def write(self, round: int, time: float | None, found: Mapping[str, NDArray]) -> None:
        self._described = described = self._described or self._describe()
        scores = {name.removesuffix(BY_CLIENT): found[name][described["client"]] for name in self.columns}
        when = {"seed": self.simulation.seed, "round": round, "time": np.nan if time is None else time}
        self.simulation.rows.extra["client_metrics"].append(when | described | scores)

    def _describe(self) -> dict[str, NDArray]:
        simulation, setting = self.simulation, self.simulation.whole_setting
        assert simulation.instance
        rows = np.bincount(simulation.instance.owners("test") + 1, minlength=setting.clients + 1)[1:]
        sizes, clients = self.sizes(np.maximum(simulation.samples, 1)), np.flatnonzero(rows)
        seconds = simulation.fleet.nominal_times(*sizes, setting.payload, setting.payload, setting.payload)
        return {"client": clients, "test_rows": rows[clients], "job_time": seconds[clients]}
