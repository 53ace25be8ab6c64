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


def job_bits(task: Task, purpose: str, step: int = 0) -> np.random.Philox:
    """This job's random bits, until the next call.

    Building a generator costs as much as ten small steps, so one counter-based generator is keyed afresh instead.
    """
    _source.state["state"] = {"counter": (0, step, task.client, task.number), "key": _key(task.seed, purpose)}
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
    places, counts = job_positions(task, len(rows))
    return [rows[own[:count]] for _, own, count in zip(range(calls(task)), cycle(places), cycle(counts))]


def job_positions(task: Task, size: int) -> tuple[Indices, Indices]:
    """Positions among the client's `size` rows (steps or 1, batch), and how many are real, which repeats over steps."""
    batch, steps = min(task.work.batch_size or size, size), calls(task)
    if batch == size:
        return np.arange(size)[None], np.array([size])
    bits = job_bits(task, "minibatches")
    if getattr(task.work, "epochs", False):
        per_pass = -(-size // batch)
        passes = np.zeros((-(-steps // per_pass), per_pass * batch), np.int64)
        passes[:, :size] = np.random.Generator(bits).random((len(passes), size)).argsort(1)
        return passes.reshape(-1, batch)[:steps], np.minimum(batch, np.arange(size, 0, -batch))
    # 32 random bits times the size, shifted down, are uniform to one part in 2**32 / size.
    places = bits.random_raw((steps * batch + 1) // 2).view(np.uint32)[: steps * batch].astype(np.int64)
    places *= size
    places >>= 32
    return places.reshape(steps, batch), np.array([batch])


def positions(tasks: Sequence[Task], sizes: list[int]) -> tuple[Indices, Indices]:
    """Those of a block, longest job first: (steps or 1, lanes, width), and how many are real (steps or 1, lanes)."""
    drawn = [job_positions(task, size) for task, size in zip(tasks, sizes, strict=True)]
    whole = all(own.shape[1] == size for (own, _), size in zip(drawn, sizes, strict=True))
    steps, width = 1 if whole else max(1, calls(tasks[0])), max(1, *(own.shape[1] for own, _ in drawn))
    places = np.zeros((steps, len(tasks), width), np.int64)
    filled = np.zeros((steps if any(len(counts) > 1 for _, counts in drawn) else 1, len(tasks)), np.int64)
    for lane, (own, counts) in enumerate(drawn):
        places[: steps if len(own) == 1 else len(own), lane, : own.shape[1]] = own
        filled[:, lane] = counts if len(counts) == 1 else np.resize(counts, steps)
    return places, filled


def dropout_seed(task: Task) -> int:
    """What torch's generator is seeded with when this job begins."""
    return int(job_bits(task, "dropout").random_raw())
