"""A model for each client, made one after another as they are scored or saved."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from fedsim_des.core.work import Buffers, Result, Vector
from fedsim_des.engine.task import Task

MOST_VALUES = 2**22
"""Clients are adapted in groups whose models have about this many entries."""


@dataclass(frozen=True)
class ClientModels:
    """Stands in the place of a vector in an evaluation: each row then meets its own client's model."""

    x: Vector
    buffers: Buffers
    """The model of all but `clients`."""
    clients: Sequence[int]
    """In ascending order."""
    own: Callable[[int], tuple[Vector, Buffers]]
    adapt: Callable[[int, Vector, Buffers], Task] | None = None
    """The descent that a client takes from its own model first."""
    run: Callable[[Sequence[Task]], list[Result]] | None = None
    """Computes those. The engine sets it."""

    def __iter__(self) -> Iterator[tuple[int, Vector, Buffers]]:
        size = min(1024, max(1, MOST_VALUES // len(self.x)))
        for first in range(0, len(self.clients), size):
            group = self.clients[first : first + size]
            models = ((client, *self.own(client)) for client in group)
            if self.adapt is None:
                yield from models
                continue
            assert self.run
            for client, result in zip(group, self.run([self.adapt(*model) for model in models]), strict=True):
                assert result.x is not None
                yield client, result.x, result.buffers
