"""Smoothness and similarity along a run's iterates, as metrics. They take no simulated time and cost nothing."""

import math
from dataclasses import dataclass

import numpy as np

from fedsim_des.core.work import Gradient, Vector
from fedsim_des.engine.task import Task
from fedsim_des.federation.records import Model
from fedsim_des.federation.requests import Compute
from fedsim_des.problems.instance import Instance
from fedsim_des.study.planning.setup import SECANTS

MOST_VALUES = 2**22
"""Clients are taken in groups whose gradients have about this many entries."""


@dataclass(frozen=True, kw_only=True)
class Stepped(Model):
    """A model, with the one of the round before."""

    before: Vector


async def secants(instance: Instance, seed: int, model: Model) -> dict[str, float]:
    """How much `grad f_1`, `grad (f - f_1)` and, in the root mean square, `grad (f - n p_i f_i)` changed over the
    last round's step, for each unit of its length. They are NaN where the model did not move."""
    if not isinstance(model, Stepped) or not (length := float(np.linalg.norm(model.x - model.before))):
        return dict.fromkeys(SECANTS, math.nan)
    members, work = np.flatnonzero(instance.shares), Gradient((model.before, model.x))
    first, mean, squares = np.empty(0), np.zeros(len(model.x)), 0.0
    for group in np.array_split(members, min(len(members), math.ceil(len(members) * len(mean) / MOST_VALUES))):
        tasks = [Task(instance, seed, client, 0, work, model.buffers, augmented=False) for client in group.tolist()]
        results = await Compute(tasks)
        changes = np.array([result.gradients[1] - result.gradients[0] for result in results], float) / length
        first = first if len(first) else changes[0]
        mean += instance.shares[group] @ changes
        squares += len(members) * instance.shares[group] ** 2 @ (changes**2).sum(1)
    values = np.linalg.norm(first), np.linalg.norm(mean - first), np.sqrt(np.maximum(squares - mean @ mean, 0))
    return dict(zip(SECANTS, map(float, values), strict=True))
