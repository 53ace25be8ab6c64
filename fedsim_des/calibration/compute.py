"""Part each client's compute times into a fixed time, a time for each step or sample, and chance."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedsim_des.calibration.fitting import filled, line, varies


@dataclass(frozen=True)
class Compute:
    unit: str | None
    """`steps` or `samples`; None if the log has neither."""
    overhead: np.ndarray
    each: np.ndarray
    """The seconds for a unit of work, or for a job."""
    parted: np.ndarray
    """Whether a client's own jobs part the two."""
    misses: pd.Series
    """For the jobs that were fitted, the logarithm of logged over fitted time."""
    stragglers: dict[str, float] | None
    warm_up: float
    """The factor by which first jobs were slower, if they were left out for it."""


def fit_compute(jobs: pd.DataFrame, clients: int, overhead: np.ndarray) -> Compute:
    """Fit `compute_s`. `overhead` is known beforehand, where it is not NaN."""
    jobs = jobs.assign(first=~jobs.duplicated(["run", "client"])).dropna(subset="compute_s")
    units: list[str | None] = [unit for unit in ("steps", "samples") if jobs[unit].gt(0).any()]
    fits = [_fit(jobs.dropna(subset=unit) if unit else jobs, clients, unit, overhead) for unit in units or [None]]
    # Steps are preferred, as a scenario knows them without its data.
    errors = [np.mean(fit.misses**2) + 1e-4 if len(fit.misses) else 1 for fit in fits]
    return fits[-1] if errors[-1] < 0.8 * errors[0] else fits[0]


def _fit(jobs: pd.DataFrame, clients: int, unit: str | None, given: np.ndarray) -> Compute:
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
        if (slow == (slow := kept & (excess > max(0.4, 4 * _spread(excess[kept]))))).all():
            break
        found, lines = misses(kept & ~slow)
    stragglers = None
    if slow.any():
        stragglers = {"probability": slow.sum() / kept.sum(), "slowdown": float(np.exp(found[slow]).mean())}
    return Compute(unit, *lines, pd.Series(found, client)[kept & ~slow], stragglers, warm_up)  # type: ignore[arg-type]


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
