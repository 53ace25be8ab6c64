"""Sorting jobs into blocks. Only the jobs decide, so the number of threads changes no result."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from fedsim_des.core.work import Descend, Gradient, Loss, Work
from fedsim_des.engine.blockwise.primitives import Primitives
from fedsim_des.engine.draws import calls
from fedsim_des.engine.task import Task

_INDICES = 2**22
"""The most minibatch rows that a block draws ahead."""
_FREE_PADDING = 32
"""This many rows of padding cost less than a further block."""


class Block(NamedTuple):
    members: list[int]
    """Positions in the list of tasks, longest job first."""
    width: int


def blocks(backend: Primitives, tasks: Sequence[Task]) -> Iterator[Block]:
    """Jobs share a block if they take the same route and read about as many rows at a step."""
    groups: dict[Hashable, list[tuple[int, ...]]] = defaultdict(list)
    for index, task in enumerate(tasks):
        work, offsets = task.work, task.instance.offsets
        rows = offsets.item(task.client + 1) - offsets.item(task.client)
        # A client's jobs lie together, as seeds that share its rows can share one copy of them.
        groups[_route(work)].append((-min(work.batch_size or rows, rows), -calls(task), task.client, index))
    for group in groups.values():
        group.sort()
        start = 0
        while start < len(group):
            width = max(1, -group[start][0])
            narrowest = 0.75 * width - (0 if backend.heavy(width) else _FREE_PADDING)
            end = next((i for i in range(start + 1, len(group)) if -group[i][0] < narrowest), len(group))
            yield from _split(backend, sorted(entry[1:] for entry in group[start:end]), width)
            start = end


def _split(backend: Primitives, jobs: list[tuple[int, ...]], width: int) -> Iterator[Block]:
    """Equal blocks of a size that suits the backend; an even number of them if they are worth a thread each."""
    most = max(1, min(backend.lanes(width), _INDICES // (width * max(1, -jobs[0][0]))))
    count = -(-len(jobs) // most) if len(jobs) >= backend.least_lanes else len(jobs)
    if backend.heavy(width):
        count = min(count + count % 2, len(jobs))
    size, larger = divmod(len(jobs), count)
    for start, end in pairwise(part * size + min(part, larger) for part in range(count + 1)):
        yield Block([job[-1] for job in jobs[start:end]], width)


def _route(work: Work) -> Hashable:
    if isinstance(work, Descend):
        return Descend, work.optimizer, work.best, work.statistics
    return (Gradient, len(work.points), work.statistics) if isinstance(work, Gradient) else Loss
