"""What one run's evaluations tell of a target: between which rounds it was reached, and whether it was lost again."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fedsim_des.core.target import Target

_NEARBY = 4
"""The evaluations on each side from which a curve's noise is read."""
_LEAST_SLACK, _MOST_SLACK = 0.03, 0.25
"""How far short of the target noise may leave a run, as shares of all the progress that it made."""


class Crossing(NamedTuple):
    """Positions among a run's evaluations; -1 where there is none."""

    seen: int
    """Where the evaluations first show the target reached."""
    sure: int
    """Where it was reached at the latest. With `sustain`, skipped rounds may have broken an earlier streak."""
    possible: int
    """Where it was reached at the earliest: here or, if `skipped`, in the next round, which was not evaluated."""
    skipped: bool


def crossing(rounds: np.ndarray, values: np.ndarray, target: Target) -> Crossing:
    """Bracket the first of `sustain` rounds in a row that meet the target."""
    margins = np.nan_to_num(values - target.threshold if target.rises else target.threshold - values, nan=-np.inf)
    margins = margins.clip(-1e300, 1e300)
    met, noise = margins >= 0, _setbacks(margins)
    worse, better = np.minimum(margins[:-1], margins[1:]), np.maximum(margins[:-1], margins[1:])
    # Evaluations alternate with the gaps between them, each with its number of rounds.
    lengths = _woven(np.ones(len(rounds), int), np.diff(rounds) - 1)
    seen, sure, possible = (
        _first_streak(_woven(met, gaps), lengths, target.sustain)
        for gaps in (worse >= 0, worse >= noise, better >= -noise)
    )
    return Crossing(seen // 2, sure // 2, possible // 2, possible > 0 and possible % 2 == 1)


def lost(rounds: np.ndarray, values: np.ndarray, target: Target, arrival: float) -> bool:
    """Whether a run that reached the target in round `arrival` ends further from it than its noise explains."""
    since = rounds >= arrival
    if not since.any() or target.met(values[-1]):
        return False
    if not np.isfinite(values[-1]):
        return True
    rounds, since, values = (each[np.isfinite(values)] for each in (rounds, since, values))
    if target.rises or min(values.min(), target.threshold) <= 0:
        short = (target.threshold - values) * (1 if target.rises else -1)
    else:  # Losses fall by factors.
        short = np.log(values / target.threshold)
    progress, after = short[0] - min(short.min(), 0), short[since]
    ending = max(3, int((rounds >= 0.9 * rounds[-1]).sum()))
    # Second differences leave a steady decline out of the noise. For white noise their median is 1.65 deviations.
    bends = np.abs(np.diff(after[-max(ending, 4 * _NEARBY) :], 2))
    noise = np.median(bends) if len(bends) else 0.0
    slack = np.clip(1.5 * noise, _LEAST_SLACK * progress, _MOST_SLACK * progress)
    return bool(np.median(after[-ending:]) > slack or after[-1] > max(4 * noise, _MOST_SLACK * progress))


def _setbacks(margins: np.ndarray) -> np.ndarray:
    """For each gap, the metric's worst setback between two evaluations nearby: none on a smooth curve."""
    falls = np.maximum(-np.diff(margins), 0)
    return sliding_window_view(np.pad(falls, _NEARBY), 2 * _NEARBY + 1).max(axis=1) if len(falls) else falls


def _woven(evaluations: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    both = np.empty(len(evaluations) + len(gaps), evaluations.dtype)
    both[::2], both[1::2] = evaluations, gaps
    return both


def _first_streak(met: np.ndarray, lengths: np.ndarray, sustain: int) -> int:
    """The first of the stretches in a row that are all `met` and last `sustain` rounds together, or -1."""
    (kept,) = np.nonzero(lengths > 0)
    edges = np.flatnonzero(np.diff(met[kept], prepend=False, append=False))
    before = np.append(0, lengths[kept].cumsum())
    starts = edges[::2][before[edges[1::2]] - before[edges[::2]] >= sustain]
    return int(kept[starts[0]]) if len(starts) else -1
