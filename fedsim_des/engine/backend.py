"""The one interface that the reference and every accelerator stand behind."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedsim_des.core.work import Buffers, Result
from fedsim_des.engine.arrays import Arrays
from fedsim_des.engine.task import Task
from fedsim_des.problems.criterion import Criterion
from fedsim_des.problems.instance import Instance
from fedsim_des.problems.objective import Objective

Scored = tuple[Instance, Any, Buffers]
"""The model is a vector, or `ClientModels`."""
Scores = dict[str, Any]
Share = Callable[[Callable[[Any], Any], Sequence[Any], bool], list[Any]]
"""Maps a function over items, on several threads if the third argument says that they are heavy enough."""


class UnsuitedError(Exception):
    """The accelerator is not for this model, loss or device."""


class UnavailableError(Exception):
    """The accelerator cannot load something that it put off until its first job. The cause says what."""


@dataclass
class Context:
    """What a backend is built from. `instance` only gives the shapes, the task and some rows to try the model on."""

    objective: Objective
    instance: Instance
    arrays: Arrays
    criterion: Criterion
    _found: dict[Callable, Any] = field(default_factory=dict)

    def once(self, find: Callable[["Context"], Any]) -> Any:
        """`find(self)`, which several backends may ask for."""
        if find not in self._found:
            self._found[find] = find(self)
        return self._found[find]


class Backend:
    """One way to compute. Its constructor raises `UnsuitedError` unless it can serve the context."""

    size: int
    """The number of trainable parameters."""
    complete = True
    """Whether it takes every task and evaluates too, so that no backend is needed after it."""
    uses_torch = True
    random = False
    """Whether training draws from torch's generator."""

    def __init__(self, context: Context) -> None:
        self.objective, self.arrays, self.criterion = context.objective, context.arrays, context.criterion
        self.xp = self.arrays.xp

    def run(self, tasks: Sequence[Task], share: Share) -> list[Result | None]:
        """Each task's result, or None to leave it to the next backend. `recentre` is already in `shift`."""
        raise NotImplementedError

    def evaluate(self, points: Sequence[Scored], metrics: Sequence[str], share: Share) -> list[Scores]:
        raise NotImplementedError
