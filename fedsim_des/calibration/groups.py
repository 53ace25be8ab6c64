"""A fitted deployment as a scenario's keys."""

import math
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import chi2

from fedsim_des.calibration.deployment import Deployment
from fedsim_des.calibration.network import FASTEST, LINKS
from fedsim_des.calibration.rates import digits
from fedsim_des.problems.counting import apportion

_STEADY = 0.01
"""Jitter below this is left out."""


def fleet_keys(deployment: Deployment, clients: int | None = None) -> dict[str, Any]:
    """A group for each logged client, with `clients` shared evenly between them."""
    names, network, transfers = deployment.names, deployment.network, deployment.transfers
    counts = apportion(clients or len(names), np.ones(len(names)))
    misses = transfers.misses(network)
    jitters = [
        _jitter(pd.Series(row, transfers.client)[kept], len(names))
        for row, kept in zip(misses, transfers.typical, strict=True)
    ]
    groups = []
    for client, (compute, dropout) in enumerate(zip(_compute(deployment), _dropouts(deployment), strict=True)):
        group = {"name": names[client], "count": int(counts[client])} | compute
        for link, paces, sized, jitter in zip(LINKS, network.pace, transfers.sized, jitters, strict=True):
            if (pace := paces[client]) > FASTEST * (not network.latency[client]):
                group[link] = (
                    _value(8e-6 / pace, "Mbit/s", jitter[client], rate=True)
                    if sized
                    else _value(pace, "s", jitter[client])
                )
        if latency := network.latency[client]:
            group["latency"] = _value(latency * 1e3, "ms")
        if network.transport != {"kind": "tcp"}:
            group["transport"] = network.transport
        groups.append(group | ({"dropout": {"probability": float(digits(dropout))}} if dropout else {}))
    server = {key: _value(rate * 8e-6, "Mbit/s") for key, rate in network.shared.items()}
    return {"fleet": groups} | ({"server": server} if server else {})


def _value(typical: float, unit: str, sigma: float = 0, rate: bool = False) -> Any:
    """A constant, or a draw for each job that gives the same mean time."""
    if sigma < _STEADY:
        return digits(typical) + unit
    median = digits(typical * math.exp(sigma**2 / (2 if rate else -2)))
    return {
        "kind": "lognormal",
        "median": median + unit if unit else float(median),
        "sigma": round(sigma, 3),
        "per": "job",
    }


def _jitter(misses: pd.Series, clients: int) -> list[float]:
    """Each client's standard deviation. A client with few jobs leans on that of all."""
    groups = misses.groupby(level=0)
    squares = (groups.var(ddof=0) * groups.size()).reindex(range(clients)).fillna(0)
    free = (groups.size() - 1).reindex(range(clients)).fillna(0)
    pooled = squares.sum() / max(free.sum(), 1)
    return np.sqrt((squares + 5 * pooled) / (free + 5)).clip(upper=5).tolist()


def _compute(deployment: Deployment) -> list[dict[str, Any]]:
    compute, jobs, clients = deployment.compute, deployment.jobs, len(deployment.names)
    work = jobs[compute.unit].mean() if compute.unit else 1
    unit = {"steps": "ms/step", "samples": "ms/sample", None: "ms"}[compute.unit]
    found = []
    for fixed, each, sigma in zip(compute.overhead, compute.each, _jitter(compute.misses, clients), strict=True):
        keys, total = {}, fixed + each * work
        if total and not compute.steady_overhead:
            # The two parts draw apart, so each must stray further for their sum to stray as the log's times do.
            sigma = float(sigma * total / math.hypot(fixed, each * work))
        if each * work > 1e-4 * total:
            keys["compute"] = _value(each * 1e3, unit)
            if sigma >= _STEADY:
                keys["speed"] = _value(1, "", sigma, rate=True)
            if slow := compute.stragglers:
                keys["stragglers"] = {key: float(digits(value)) for key, value in slow.items()}
        if fixed > 1e-4 * total:
            keys["overhead"] = _value(fixed * 1e3, "ms", 0 if compute.steady_overhead else sigma)
        found.append(keys)
    return found


def _dropouts(deployment: Deployment) -> np.ndarray:
    """One chance for all, unless the clients differ by more than luck would have them."""
    jobs = deployment.jobs[deployment.jobs["outcome"] != "unfinished"]
    sent, dropped = (
        np.bincount(jobs["client"], weights, len(deployment.names)) for weights in (None, jobs["outcome"] == "dropped")
    )
    chance = dropped.sum() / max(sent.sum(), 1)
    if 0 < chance < 1:
        spread = ((dropped - chance * sent) ** 2 / (chance * (1 - chance) * np.maximum(sent, 1))).sum()
        if chi2.sf(spread, len(sent) - 1) < 0.01:
            return np.where(sent > 0, dropped / np.maximum(sent, 1), chance)
    return np.full(len(sent), chance)
