"""Comparisons of methods over seeds."""

from math import inf, nan
from typing import Any

import numpy as np
import pandas as pd

from fedsim_des.analysis.curves import final_values
from fedsim_des.analysis.folder import FAILED, Folder, remembered
from fedsim_des.analysis.intervals import Sample, at_least, ratio, typical
from fedsim_des.analysis.pace import pace, per_reply, per_round, replies_per_round
from fedsim_des.analysis.prices import STRATEGIES, cost_by_strategy
from fedsim_des.analysis.targets import MEASURES, Wanted, at_start, check_measure, has_target, to_target
from fedsim_des.analysis.treatment import tuned_settings
from fedsim_des.core.errors import InputError, unknown


@remembered
def summary(folder: Folder, target: Wanted = None) -> pd.DataFrame:
    """A row per method and sweep point: amounts to the target with 95% intervals, whole-run totals, last metrics."""
    cases, runs = folder.cases, folder.runs
    failed = runs["status"].isin(FAILED).to_numpy()
    columns: dict[str, Any] = {"seeds": [len(case.runs) for case in cases]}
    if has_target(folder, target):
        arrivals = compared_amounts(folder, target)
        counted = {"missed": ~arrivals["reached"], "lost": arrivals["lost"], "at_start": at_start(folder, arrivals)}
        for name, flags in counted.items():
            columns[name] = [int(np.asarray(flags)[case.runs].sum()) for case in cases]
        for measure in MEASURES:
            if measure in ("time", "cost", "rounds") or runs[measure].notna().any():
                columns |= _estimates(folder, arrivals, measure, f"{measure}_to_target")
    columns["failed"] = [int(failed[case.runs].sum()) for case in cases]
    rounds = per_round(folder)
    for measure in ("time", "cost"):
        columns |= _estimates(folder, rounds, measure, f"{measure}_per_round")
    if not all(point["target"] for point in folder.points) or folder.manifest["timing_only"]:
        replies = per_reply(folder)
        for measure in ("time", "cost"):
            columns |= _estimates(folder, replies, measure, f"{measure}_per_reply")
        columns["replies_per_round"] = replies_per_round(folder).groupby(case_numbers(folder)).mean().to_numpy()
    totals = pd.concat([runs[list(MEASURES)], cost_by_strategy(folder)[list(STRATEGIES)].add_prefix("cost_")], axis=1)
    # A run that failed early spent little, and would make its method look cheap.
    means = totals.astype(float).mask(pd.Series(failed), axis=0).groupby(case_numbers(folder)).mean()
    columns |= {name: values.to_numpy() for name, values in means.items()}
    if "epsilon" in columns:  # A guarantee holds for the worst run, and a run that failed has spent privacy too.
        columns["epsilon"] = runs["epsilon"].astype(float).groupby(case_numbers(folder)).max().to_numpy()
    for metric in folder.metric_names:
        names = [f"final_{metric}{end}" for end in ("", "_low", "_high")]
        columns |= dict(zip(names, np.reshape(final_values(folder, metric), (-1, 3)).T, strict=True))
    for option in ("algorithm", "sampler", "aggregation"):
        columns[option] = [folder.points[case.point]["methods"][case.method].get(option) for case in cases]
    columns["tuned"] = tuned_settings(folder)
    return folder.by_case(pd.DataFrame(columns))


def speedup(folder: Folder, baseline: str, measure: str = "time", target: Wanted = None) -> pd.DataFrame:
    """How many times less each method needs than `baseline`, paired by seed, with a 95% interval.

    `wins` counts the seeds on which it surely needed less, and kept the target. The speed-up is NaN where a budget
    cut one of the two off before the other arrived. Without any target, rounds are compared instead, or used
    replies if the methods' rounds differ in size.
    """
    if baseline not in folder.methods:
        raise InputError(unknown("method", baseline, folder.methods))
    check_measure(folder, measure)
    amounts = compared_amounts(folder, target) if has_target(folder, target) else pace(folder)
    bases = {case.point: case.runs for case in folder.cases if case.method == baseline}
    rows = [paired(amounts, measure, bases.get(case.point, case.runs[:0]), case.runs) for case in folder.cases]
    found = folder.by_case(rows)
    outside = folder.is_baseline(found)
    if outside[found["method"] == baseline].any():
        raise InputError(f"'{baseline}' trains outside the fleet, so only its scores compare with a method's")
    return found[~outside].reset_index(drop=True)


def compared_amounts(folder: Folder, target: Wanted = None) -> pd.DataFrame:
    """`to_target`, with the seeds that start at the target marked as `left_out`, unless there are no others."""
    arrivals = to_target(folder, target)
    started = pd.Series(at_start(folder, arrivals))
    return arrivals.assign(left_out=started & ~started.groupby(case_numbers(folder)).transform("all"))


def paired(amounts: pd.DataFrame, measure: str, base_runs: np.ndarray, runs: np.ndarray) -> dict[str, Any]:
    """One row of `speedup`, on the seeds that both sets of runs have."""
    base_runs, runs = _pairs(amounts, base_runs, runs)
    base, own = sample_of(amounts, measure, base_runs), sample_of(amounts, measure, runs)
    if np.array_equal(base_runs, runs):  # A method ties with itself, however wide its brackets.
        base = own = Sample(own.amounts, own.reached)
    estimate, low, high = ratio(base, own)
    if estimate == inf and not low > 1 and cut_off(amounts, measure, base_runs, runs):
        estimate = nan
    if estimate == 0 and not high < 1 and cut_off(amounts, measure, runs, base_runs):
        estimate = nan
    early, late = base.ends[0], own.ends[1]
    wins = late.reached & np.where(early.reached, late.amounts < early.amounts, late.amounts <= early.amounts)
    row = {"speedup": estimate, "low": low, "high": high, "wins": int(wins.sum()), "seeds": len(runs)}
    if "lost" in amounts:
        lost = amounts["lost"].to_numpy()[runs]
        row |= {"wins": int((wins & ~lost).sum()), "lost": int(lost.sum())}
    return row


def cut_off(amounts: pd.DataFrame, measure: str, runs: np.ndarray, other_runs: np.ndarray) -> int:
    """On how many seeds a budget stopped `runs` with less spent than `other_runs` needed for the target."""
    runs, other_runs = _pairs(amounts, runs, other_runs)
    spent, reached = amounts[measure].to_numpy(float), amounts["reached"].to_numpy()
    stopped = ~reached[runs] & ~amounts["status"].iloc[runs].isin(FAILED).to_numpy()
    return int((stopped & reached[other_runs] & (spent[runs] < spent[other_runs])).sum())


def brackets_overlap(amounts: pd.DataFrame, measure: str, base_runs: np.ndarray, runs: np.ndarray) -> bool:
    """Whether the rounds that were not evaluated could undo the lead of `runs` on these very seeds."""
    base, own = (sample_of(amounts, measure, each) for each in _pairs(amounts, base_runs, runs))
    return (base.bracketed or own.bracketed) and not at_least(base) > typical(own.ends[1]).estimate


def case_numbers(folder: Folder) -> np.ndarray:
    """For each run, the position of its case, to group by."""
    return np.repeat(np.arange(len(folder.cases)), [len(case.runs) for case in folder.cases]).astype(int)


def _compared(amounts: pd.DataFrame, runs: np.ndarray) -> np.ndarray:
    return runs[~amounts["left_out"].to_numpy(bool)[runs]] if "left_out" in amounts else runs


def _pairs(amounts: pd.DataFrame, first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    first, second, seeds = _compared(amounts, first), _compared(amounts, second), amounts["seed"].to_numpy()
    _, in_first, in_second = np.intersect1d(seeds[first], seeds[second], return_indices=True)
    return first[in_first], second[in_second]


def sample_of(amounts: pd.DataFrame, measure: str, runs: np.ndarray) -> Sample:
    """Some rows of `to_target`, with their brackets."""
    ends = [
        amounts[name].to_numpy(float)[runs] for end in ("_earliest", "_latest") if (name := measure + end) in amounts
    ]
    return Sample(amounts[measure].to_numpy(float)[runs], amounts["reached"].to_numpy()[runs], *ends)


def _estimates(folder: Folder, amounts: pd.DataFrame, measure: str, name: str) -> dict[str, np.ndarray]:
    names = [name + suffix for suffix in ("", "_low", "_high", "_at_least")]
    samples = (sample_of(amounts, measure, _compared(amounts, case.runs)) for case in folder.cases)
    rows = np.reshape([(*typical(sample), at_least(sample)) for sample in samples], (-1, len(names))).astype(float)
    rows[folder.is_baseline(folder.by_case([])) & (measure != "rounds")] = nan
    return dict(zip(names, rows.T, strict=True))
