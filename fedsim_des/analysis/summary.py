"""Comparisons of methods over seeds."""

from typing import Any

import numpy as np
import pandas as pd

from fedsim_des.analysis.curves import final_values
from fedsim_des.analysis.folder import FAILED, Folder, remembered
from fedsim_des.analysis.intervals import Sample, at_least, ratio, typical
from fedsim_des.analysis.prices import STRATEGIES, cost_by_strategy
from fedsim_des.analysis.targets import MEASURES, Wanted, check_measure, has_target, per_round, to_target
from fedsim_des.core.errors import InputError, unknown


@remembered
def summary(folder: Folder, target: Wanted = None) -> pd.DataFrame:
    """A row per method and sweep point: amounts to the target with 95% intervals, whole-run totals, last metrics."""
    cases, runs = folder.cases, folder.runs
    failed = runs["status"].isin(FAILED).to_numpy()
    columns: dict[str, Any] = {"seeds": [len(case.runs) for case in cases]}
    if has_target(folder, target):
        arrivals = to_target(folder, target)
        reached = arrivals["reached"].to_numpy()
        columns["missed"] = [int((~reached[case.runs]).sum()) for case in cases]
        for measure in MEASURES:
            if measure in ("time", "cost", "rounds") or runs[measure].notna().any():
                columns |= _estimates(folder, arrivals, measure, f"{measure}_to_target")
    columns["failed"] = [int(failed[case.runs].sum()) for case in cases]
    rounds = per_round(folder)
    for measure in ("time", "cost"):
        columns |= _estimates(folder, rounds, measure, f"{measure}_per_round")
    totals = pd.concat([runs[list(MEASURES)], cost_by_strategy(folder)[list(STRATEGIES)].add_prefix("cost_")], axis=1)
    # A run that failed early spent little, and would make its method look cheap.
    means = totals.astype(float).mask(pd.Series(failed), axis=0).groupby(case_numbers(folder)).mean()
    columns |= {name: values.to_numpy() for name, values in means.items()}
    columns |= {f"final_{metric}": final_values(folder, metric) for metric in folder.metric_names}
    for option in ("algorithm", "sampler", "aggregation"):
        columns[option] = [folder.points[case.point]["methods"][case.method].get(option) for case in cases]
    return folder.by_case(pd.DataFrame(columns))


def speedup(folder: Folder, baseline: str, measure: str = "time", target: Wanted = None) -> pd.DataFrame:
    """How many times less each method needs than `baseline`, paired by seed, with a 95% interval.

    `wins` counts the seeds on which it surely needed less. Without any target, rounds are compared instead.
    """
    if baseline not in folder.methods:
        raise InputError(unknown("method", baseline, folder.methods))
    check_measure(folder, measure)
    amounts = to_target(folder, target) if has_target(folder, target) else per_round(folder)
    bases = {case.point: case.runs for case in folder.cases if case.method == baseline}
    rows = [paired(amounts, measure, bases.get(case.point, case.runs[:0]), case.runs) for case in folder.cases]
    return folder.by_case(rows)


def paired(amounts: pd.DataFrame, measure: str, base_runs: np.ndarray, runs: np.ndarray) -> dict[str, Any]:
    """One row of `speedup`, on the seeds that both sets of runs have."""
    seeds = amounts["seed"].to_numpy()
    shared, in_base, in_own = np.intersect1d(seeds[base_runs], seeds[runs], return_indices=True)
    base, own = _sample(amounts, measure, base_runs[in_base]), _sample(amounts, measure, runs[in_own])
    estimate, low, high = ratio(base, own)
    wins = own.reached & np.where(base.reached, own.amounts < base.amounts, own.amounts <= base.amounts)
    return {"speedup": estimate, "low": low, "high": high, "wins": int(wins.sum()), "seeds": len(shared)}


def case_numbers(folder: Folder) -> np.ndarray:
    """For each run, the position of its case, to group by."""
    return np.repeat(np.arange(len(folder.cases)), [len(case.runs) for case in folder.cases]).astype(int)


def _sample(amounts: pd.DataFrame, measure: str, runs: np.ndarray) -> Sample:
    return Sample(amounts[measure].to_numpy(float)[runs], amounts["reached"].to_numpy()[runs])


def _estimates(folder: Folder, amounts: pd.DataFrame, measure: str, name: str) -> dict[str, np.ndarray]:
    names = [name + suffix for suffix in ("", "_low", "_high", "_at_least")]
    samples = (_sample(amounts, measure, case.runs) for case in folder.cases)
    rows = [(*typical(sample), at_least(sample)) for sample in samples]
    return dict(zip(names, np.reshape(rows, (-1, len(names))).T, strict=True))
