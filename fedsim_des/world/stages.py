"""From a job's declared size to the work of its stages. Jobs and estimates both use this one formula."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedsim_des.core.operations import Operations
from fedsim_des.core.units import NS
from fedsim_des.world.groups import Group

DOWNLOAD, OVERHEAD, COMPUTE, UPLOAD, STAGES = 1, 2, 3, 5, 6
"""The stage before each transfer is its latency."""
DELAYS = ("latency", "download", "overhead", "compute", "speed", "upload")


def quotient(work: float, rate: float) -> float:
    """No work takes no time, even at a rate of zero."""
    if rate:
        return work / rate
    return math.inf if work else 0.0


def quotients(work: Any, rate: Any) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(work == 0, 0.0, np.divide(work, rate))


class Stages:
    """How one group's keys are read. `operations` is needed if its compute follows the model."""

    def __init__(self, group: Group, operations: Operations | None) -> None:
        self._down_is_rate, self._up_is_rate = group.is_rate("download"), group.is_rate("upload")
        self._compute_is_rate = group.is_rate("compute")
        self.units = [_units(group, operations, forward) for forward in (False, True)]
        """For training, and for forward passes alone: the units of `compute` in a job, a step and a sample."""

    def work(
        self,
        delays: Sequence[Any],
        steps: Any,
        samples: Any,
        forward: bool,
        size_down: Any,
        size_up: Any,
        payload: Any,
        slowdown: float,
        divide: Callable[[Any, Any], Any] = quotient,
    ) -> list[Any]:
        """Each stage's ticks at its full rate, from the values of `DELAYS`. For arrays, `divide` is `quotients`."""
        latency, down, overhead, compute, speed, up = delays
        per_job, per_step, per_sample = self.units[forward]
        units = steps > 0 if per_job else per_step * steps + per_sample * samples
        if self._compute_is_rate:
            compute = divide(units * slowdown, compute * speed)
        else:
            compute = divide(compute * units * slowdown, speed)
        return [
            latency * NS,
            (divide(size_down, down) if self._down_is_rate else size_down / payload * down) * NS,
            overhead * NS,
            compute * NS,
            latency * NS,
            (divide(size_up, up) if self._up_is_rate else size_up / payload * up) * NS,
        ]


def _units(group: Group, operations: Operations | None, forward: bool) -> tuple[float, float, float]:
    if not group.follows_model:
        return group.compute_unit in ("", "s"), group.compute_unit == "s/step", group.compute_unit == "s/sample"
    assert operations
    if group.device and group.compute is None:
        return 0, *group.device.seconds(operations, forward)
    return 0, 0, operations.flops(forward)
