"""All that a log, and what the user knows, tell of a deployment."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, field_validator

from fedsim_des.calibration.compute import ComputeFit, fit_compute
from fedsim_des.calibration.fitting import filled, line, varies
from fedsim_des.calibration.log import Log
from fedsim_des.calibration.network import SHARED, SIZES, NetworkFit, Transfers, fit_network, unhindered
from fedsim_des.core.errors import InputError
from fedsim_des.core.options import Options
from fedsim_des.core.units import Duration, Positive, Rate, Size
from fedsim_des.world.tcp import Transport

Durations = Annotated[tuple[Duration, ...], BeforeValidator(lambda value: value if np.ndim(value) else [value])]


class Known(Options):
    """What the user knows beforehand."""

    latency: Durations | None = None
    overhead: Durations | None = None
    payload: Annotated[Size, Positive] | None = None
    egress: Annotated[Rate, Positive] | None = None
    ingress: Annotated[Rate, Positive] | None = None
    transport: Any = None
    """As it was written, so that an option left out can still be fitted."""

    @field_validator("transport")
    @classmethod
    def _valid(cls, transport: Any) -> Any:
        if transport is None:
            return None
        if isinstance(transport, dict):
            transport = {"kind": "tcp"} | transport
        checked = Transport.model_validate(transport)
        return checked.kind if not checked.model_fields_set else {"kind": checked.kind} | dict(transport)

    def transports(self, transfers: Transfers) -> list[Any]:
        """Those that may have carried the transfers, the likeliest first. At one size, any can pass for `ideal`."""
        given = {"kind": "tcp"} if self.transport in (None, "tcp") else self.transport
        if given == "ideal" or "congestion" in given:
            return [given]
        return [given, given | {"congestion": "bbr"}, *["ideal"] * (self.transport is None and transfers.sizes_vary)]


@dataclass(frozen=True)
class Deployment:
    jobs: pd.DataFrame
    """The log's. Where it has no sizes, each transfer's is 1."""
    names: list[str]
    known: Known
    transfers: Transfers
    network: NetworkFit
    latency_known: bool
    """Whether it was given, or the transfers show it."""
    compute: ComputeFit


def fit_deployment(log: Log, known: Known) -> Deployment:
    jobs, clients = log.jobs.copy(), len(log.names)
    sized = tuple(bool(known.payload or jobs[size].gt(0).any()) for size in SIZES)
    for size, has in zip(SIZES, sized, strict=True):
        usual = known.payload or jobs[size].median()
        jobs[size] = jobs[size].fillna(usual) if has else 1.0
    latency = _each(known.latency, "latency", clients)
    if known.latency is None:
        latency = jobs.groupby("client")["latency_s"].median().reindex(range(clients)).to_numpy()
    shared = {key: float(rate) for key in SHARED if (rate := getattr(known, key))}
    for key, size, has in zip(SHARED, SIZES, sized, strict=True):
        if key in shared and not has:
            raise InputError(f"'{key}' needs the sizes of the transfers: a column {size}, or a 'payload'")
    transfers = Transfers(jobs, clients, sized)
    sample = _sample(jobs, clients)
    searched = transfers if len(sample) == len(jobs) else Transfers(sample, clients, sized)
    network, shown = fit_network(searched, latency, known.transports(transfers), shared)
    network = unhindered(transfers, *transfers.solve(network))
    if jobs["compute_s"].isna().all():
        network, jobs["compute_s"] = _part_totals(jobs, transfers, network)
    elif (untimed := jobs["compute_s"].isna() & (jobs["outcome"] == "used")).any():
        moving = np.where(transfers.known & ~np.bool_(transfers.summed), transfers.seen, transfers.times(network))
        # A total that was added up from the other phases leaves nothing.
        rest = jobs["total_s"] - moving.sum(axis=0)
        jobs.loc[untimed, "compute_s"] = rest.where(rest > 1e-6)
    compute = fit_compute(jobs, clients, _each(known.overhead, "overhead", clients))
    late = jobs[jobs["outcome"] == "late"]["client"].unique()
    network, compute = _slowest(late, transfers, network, compute)
    return Deployment(jobs, log.names, known, transfers, network, shown or not np.isnan(latency).all(), compute)


def _sample(jobs: pd.DataFrame, clients: int) -> pd.DataFrame:
    """The search for latencies and shared links plays its jobs hundreds of times, so a long log gives it only some.

    They are the whole rounds that follow the start of each run, and each new size of transfer or of cohort.
    """
    most = np.clip(10 * clients, 300, 2000)
    if len(jobs) <= most:
        return jobs
    rounds = jobs.groupby(["run", "round"]).ngroup().to_numpy()
    scales = jobs[list(SIZES)].assign(cohort=np.bincount(rounds)[rounds]).groupby(rounds).transform("max")
    starts = np.flatnonzero(~np.log2(1 + scales).round().assign(run=jobs["run"]).duplicated())[:6]
    return jobs[np.isin(rounds, np.concatenate([rounds[start : start + most // len(starts)] for start in starts]))]


def _each(values: tuple[float, ...] | None, key: str, clients: int) -> np.ndarray:
    if values is not None and len(values) not in (1, clients):
        raise InputError(f"'{key}' has {len(values)} values: give one, or one for each of the log's {clients} clients")
    return np.full(clients, np.nan if values is None else values, float)


def _part_totals(jobs: pd.DataFrame, transfers: Transfers, network: NetworkFit) -> tuple[NetworkFit, pd.Series]:
    """Where the log does not time compute, it is what the transfers leave. Their rates show only if sizes vary."""
    hidden, used = ~transfers.measured, jobs["outcome"] == "used"
    rest = (jobs["total_s"] - jobs[["download_s", "upload_s"]].sum(axis=1)).where(used)
    jobs = jobs.assign(rest=rest, size=transfers.sizes[hidden].sum(axis=0), work=jobs["steps"].fillna(jobs["samples"]))

    def slopes(seconds: pd.Series) -> np.ndarray:
        found = np.full(len(network.latency), np.nan)
        for client, own in jobs[used].groupby("client"):
            work, size = own["work"].fillna(0).to_numpy(), own["size"].to_numpy()
            tied = varies(work) and varies(size) and abs(np.corrcoef(work, size)[0, 1]) > 0.98
            if varies(size) and not tied:
                found[client] = line(np.c_[work * varies(work), size], seconds[own.index].to_numpy())[2]
        return filled(found)

    wanted = pace = slopes(rest)
    for _ in range(4):
        network = replace(network, pace=np.where(hidden[:, None], pace, network.pace))
        moving = pd.Series(transfers.times(network)[hidden].sum(axis=0), jobs.index)
        pace = np.maximum(pace + wanted - slopes(moving), pace / 4)  # Slow start, too, grows with the size.
    return network, (rest - moving).clip(lower=0)


def _slowest(
    late: np.ndarray, transfers: Transfers, network: NetworkFit, compute: ComputeFit
) -> tuple[NetworkFit, ComputeFit]:
    """A client that was always cut off is no typical one: it takes the slowest figure for the phases that it missed."""
    pace, each = network.pace.copy(), compute.each.copy()
    for row, count in zip(pace, transfers.by_client(transfers.known), strict=True):
        row[late[count[late] == 0]] = row.max()
    each[np.setdiff1d(late, compute.misses.index)] = each.max()
    return replace(network, pace=pace), replace(compute, each=each)
