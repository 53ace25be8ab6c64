"""Part each client's compute times into a fixed time, a time for each step or sample, and chance."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedsim_des.calibration.fitting import filled, line, varies


@dataclass(frozen=True)
class ComputeFit:
    unit: str | None
    """`steps` or `samples`; None if the log has neither."""
    overhead: np.ndarray
    each: np.ndarray
    """The seconds for a unit of work, or for a job."""
    parted: np.ndarray
    """Whether a client's own jobs part the two."""
    misses: pd.Series
    """For the jobs that were fitted, the logarithm of logged over fitted time."""
    steady_overhead: bool
    """Whether the jitter is in the work alone. Then `misses` leave the overhead out."""
    stragglers: dict[str, float] | None
    warm_up: float
    """The factor by which first jobs were slower, if they were left out for it."""


def fit_compute(jobs: pd.DataFrame, clients: int, overhead: np.ndarray) -> ComputeFit:
    """Fit `compute_s`. `overhead` is known beforehand, where it is not NaN."""
    jobs = jobs.assign(first=~jobs.duplicated(["run", "client"])).dropna(subset="compute_s")
    units: list[str | None] = [unit for unit in ("steps", "samples") if jobs[unit].gt(0).any()]
    fits = [_fit(jobs.dropna(subset=unit) if unit else jobs, clients, unit, overhead) for unit in units or [None]]
    # Steps are preferred, as a scenario knows them without its data.
    return fits[-1] if _error(fits[-1], jobs) < 0.9 * _error(fits[0], jobs) else fits[0]


def _error(fit: ComputeFit, jobs: pd.DataFrame) -> float:
    client, work = jobs["client"].to_numpy(), jobs[fit.unit] if fit.unit else 1
    fitted = fit.overhead[client] + fit.each[client] * work
    return float(np.log((jobs["compute_s"] + 1e-4) / (fitted + 1e-4)).abs().mean()) + 0.005


def _fit(jobs: pd.DataFrame, clients: int, unit: str | None, given: np.ndarray) -> ComputeFit:
    jobs = jobs.assign(work=jobs[unit] if unit else 1.0)
    client, seconds, first = (jobs[column].to_numpy() for column in ("client", "compute_s", "first"))

    def misses(kept: np.ndarray) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        lines = _lines(jobs[kept], clients, given)
        return np.log((seconds + 1e-4) / (lines[0][client] + lines[1][client] * jobs["work"].to_numpy() + 1e-4)), lines

    kept, warm_up = np.ones(len(jobs), bool), 1.0
    found, lines = misses(kept)
    if (repeated := first & np.isin(client, client[~first])).any():
        # A first job that is unlike the others in its work cannot be judged by them.
        alike = repeated & jobs.duplicated(["client", "work"], keep=False).to_numpy()
        later, _ = misses(~repeated)
        if alike.any() and np.median(later[alike]) > max(0.05, 4 * _spread(later[~first]) / np.sqrt(alike.sum())):
            kept, warm_up = ~repeated, float(np.exp(np.median(later[alike])))
            found, lines = misses(kept)
    slow = np.zeros(len(jobs), bool)
    for _ in range(3 * bool(len(jobs))):
        excess = found - pd.Series(found).where(kept).groupby(client).transform("median").to_numpy()
        if (slow == (slow := kept & (excess > max(0.15, 4 * _spread(excess[kept]))))).all():
            break
        found, lines = misses(kept & ~slow)
    fixed, working = lines[0][client], lines[1][client] * jobs["work"].to_numpy()
    extra, stragglers, usual = seconds - fixed - working, None, kept & ~slow
    if working[slow].any():
        # A straggler's factor spares the overhead.
        slowdown = 1 + max(0, extra[slow].sum() / working[slow].sum())
        stragglers = {"probability": slow.sum() / kept.sum(), "slowdown": float(slowdown)}
    steady = _explains(working[usual], extra[usual]) > _explains((fixed + working)[usual], extra[usual]) + 3
    if steady:
        found = np.log(np.maximum(1 + extra / np.maximum(working, 1e-12), 0.1))
    return ComputeFit(unit, lines[0], lines[1], lines[2], pd.Series(found, client)[usual], steady, stragglers, warm_up)


def _explains(scales: np.ndarray, deviations: np.ndarray) -> float:
    """The log-likelihood that deviations are normal, in proportion to these scales."""
    if not len(scales) or not scales.all():
        return -np.inf
    return float(-len(scales) / 2 * np.log(np.mean((deviations / scales) ** 2) + 1e-18) - np.log(scales).sum())


def _spread(values: np.ndarray) -> float:
    """A standard deviation that outliers do not move."""
    return float(1.4826 * np.median(np.abs(values - np.median(values))))


def _lines(jobs: pd.DataFrame, clients: int, given: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each client's fixed time, its time for a unit, and whether its jobs part them. The line keeps its mean time."""
    means = jobs.groupby("client")[["work", "compute_s"]].mean().reindex(range(clients))
    work, seconds = means.to_numpy().T
    fixed = given.copy()
    for client, own in jobs.groupby("client"):
        if np.isnan(fixed[client]) and varies(own["work"].to_numpy()):
            fixed[client] = line(own[["work"]].to_numpy(), own["compute_s"].to_numpy())[0]
    parted = ~np.isnan(fixed)
    borrowed = filled(fixed) if parted.any() else _common_overhead(work, seconds)
    fixed = np.fmin(np.where(parted, fixed, np.fmin(borrowed, 0.9 * seconds)), seconds)
    each = (seconds - fixed) / np.where(work > 0, work, np.nan)
    return fixed, filled(each), parted


def _common_overhead(work: np.ndarray, seconds: np.ndarray) -> float:
    """Clients that differ in their work, and whose times lie on one line, are devices of one kind."""
    work, seconds = work[~np.isnan(work)], seconds[~np.isnan(work)]
    if len(np.unique(work)) < 4 or not varies(work):
        return 0.0
    fixed, each = line(work[:, None], seconds)
    return fixed if np.std(seconds - fixed - each * work) < 0.15 * np.std(seconds) else 0.0
