"""Which of its client's rows a job reads at each step."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.streams import stream
from fedsim_des.core.work import Descend
from fedsim_des.engine.task import Task

Indices = NDArray[np.int64]


class _Source(threading.local):
    def __init__(self) -> None:
        self.bits = np.random.Philox(0)
        self.state: Any = {**self.bits.state, "buffer": (0, 0, 0, 0)}


_source = _Source()


def job_bits(task: Task, purpose: str) -> np.random.Philox:
    """This job's random bits, until the next call.

    Building a generator costs as much as ten small steps, so one counter-based generator is keyed afresh instead.
    """
    _source.state["state"] = {"counter": (0, 0, task.client, task.number), "key": _key(task.seed, purpose)}
    _source.bits.state = _source.state
    return _source.bits


@lru_cache(maxsize=1024)
def _key(seed: int, purpose: str) -> list[int]:
    return stream(seed, purpose).bit_generator.random_raw(2).tolist()


def calls(task: Task) -> int:
    """The number of batches that a job reads."""
    return task.work.steps + task.work.best if isinstance(task.work, Descend) else 1


def minibatches(task: Task) -> list[Indices]:
    """The rows of `instance.train.x` in each batch that this job reads."""
    rows = task.instance.rows_of(task.client)
    places, filled = positions([task], [len(rows)])
    steps = zip(range(calls(task)), cycle(places[:, 0]), cycle(filled[:, 0]))
    return [rows[own[:size]] for _, own, size in steps]


def positions(tasks: Sequence[Task], sizes: list[int]) -> tuple[Indices, Indices]:
    """Positions among each client's rows (steps or 1, lanes, width), and how many are real (steps or 1, lanes)."""
    batches = [min(task.work.batch_size or size, size) for task, size in zip(tasks, sizes, strict=True)]
    steps, width = 1 if batches == sizes else max(1, calls(tasks[0])), max(1, *batches)
    places = np.zeros((steps, len(tasks), width), np.int64)
    filled = np.array([batches])
    ordered = []
    for lane, (task, size, batch) in enumerate(zip(tasks, sizes, batches, strict=True)):
        count = calls(task)
        if batch == size:
            ordered.append((lane, np.arange(size)))
        elif getattr(task.work, "epochs", False):
            per_pass = -(-size // batch)
            passes = np.zeros((-(-count // per_pass), per_pass * batch), np.int64)
            passes[:, :size] = np.random.Generator(job_bits(task, "minibatches")).random((len(passes), size)).argsort(1)
            ordered.append((lane, passes.reshape(-1, batch)[:count]))
            filled = filled if len(filled) == steps else filled.repeat(steps, 0)
            filled[per_pass - 1 :: per_pass, lane] = size - (per_pass - 1) * batch
        else:
            bits = job_bits(task, "minibatches").random_raw((count * batch + 1) // 2).view(np.uint32)
            places[:count, lane, :batch] = bits[: count * batch].reshape(count, batch)
    # 32 random bits times the size, shifted down, are uniform to one part in 2**32 / size.
    places *= np.repeat(sizes, width).reshape(-1, width)
    places >>= 32
    for lane, order in ordered:
        places[: len(order) if order.ndim == 2 else steps, lane, : order.shape[-1]] = order
    return places, filled
