"""What stays on each client. The method, its channels and its combiner see a model that lacks those tensors."""

import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedsim_des.core.errors import InputError
from fedsim_des.core.layout import Layout, Shapes
from fedsim_des.core.options import Count, Options, Steps
from fedsim_des.core.work import Buffers, Computation, Descend, Gradient, Result, Vector
from fedsim_des.engine.client_models import ClientModels
from fedsim_des.engine.task import Task
from fedsim_des.federation.records import Model
from fedsim_des.federation.requests import Compute
from fedsim_des.federation.setting import Setting
from fedsim_des.problems.instance import Instance

Own = tuple[Vector, Buffers]
"""One client's entries of the vector and of the buffers."""
_NO_JOB = 2**31 - 1
"""Keys the minibatches of fine-tuning, which are the same at every evaluation."""
_LISTED = 40


class FineTune(Options):
    """Before it is scored, each client takes SGD steps on its training rows. The result is not kept or sent."""

    steps: Steps = 10
    """Steps on the whole model, personal parameters included. Like all evaluation they take no simulated time."""
    lr: float = Field(0.01, ge=0)
    """Their learning rate."""
    batch_size: Count | Literal["full"] = 32
    """Rows in a minibatch."""

    def applied(self, models: ClientModels, instance: Instance, seed: int) -> ClientModels:
        batch = None if self.batch_size == "full" else self.batch_size

        def adapt(client: int, x: Vector, buffers: Buffers) -> Task:
            return Task(instance, seed, client, _NO_JOB, Descend(x, self.steps, self.lr, batch), buffers)

        return replace(models, clients=np.flatnonzero(instance.samples).tolist(), adapt=adapt)


def personal_names(patterns: Sequence[str], layout: Layout) -> set[str]:
    """A pattern is a tensor's name or a layer's, and may hold `*`, `?` and `[...]`."""
    names, found = [*layout.parameters, *layout.buffers], set()
    for pattern in patterns:
        if not (own := {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}):
            if len(names) > _LISTED:
                names[_LISTED // 2 : -_LISTED // 2] = [f"({len(names) - _LISTED} more)"]
            cause = f"'{pattern}' matches no trainable parameter and no buffer. The model has: {', '.join(names)}"
            raise InputError(cause, ("personal",))
        found |= own
    return found


def travelling(setting: Setting, patterns: Sequence[str]) -> Setting:
    """The setting as a method sees it. A `payload` shrinks in the same proportion as the model."""
    if not patterns:
        return setting
    shared = setting.layout.without(personal_names(patterns, setting.layout))
    return replace(setting, layout=shared, payload=setting.payload * shared.bytes / setting.layout.bytes)


@dataclass
class PersonalState:
    """A client has an entry from its first used job on."""

    kept: dict[int, Own] = field(default_factory=dict)
    """As of the last closed round."""
    open: dict[int, Own] = field(default_factory=dict)
    """What the open round has changed."""
    replaced: dict[int, Own] = field(default_factory=dict)
    """What the last round overwrote, since the model before it may still be scored."""
    descended: bool = False


class Personal:
    """Puts a client's own entries into its work, and takes them out of its result."""

    def __init__(self, patterns: Sequence[str], layout: Layout, first: Model) -> None:
        self.names = personal_names(patterns, layout)
        self._in_x, self._in_buffers = _mask(layout.parameters, self.names), _mask(layout.buffers, self.names)
        self.shared, self._first = self._parted(first.x, first.buffers)
        """The server's first model, and what every client starts with."""
        self.state = PersonalState()

    async def compute(self, tasks: Sequence[Task]) -> list[Result]:
        """The results as they leave the clients. Two jobs of one client are taken in the order given."""
        results: list[Any] = [None] * len(tasks)
        left = list(range(len(tasks)))
        while left:
            wave = sorted({tasks[index].client: index for index in reversed(left)}.values())
            for index, result in zip(wave, await Compute([self._whole(tasks[index]) for index in wave]), strict=True):
                results[index] = self._keep(tasks[index].client, result)
            left = [index for index in left if results[index] is None]
        return results

    def undo(self, client: int) -> None:
        """Drop what the client has trained in the open round."""
        self.state.open.pop(client, None)

    def close_round(self) -> None:
        state = self.state
        state.replaced = {client: state.kept.get(client, self._first) for client in state.open}
        state.kept |= state.open
        state.open = {}

    def check_trained(self) -> None:
        """For a round that moved the server's model before any client descended."""
        if self._in_x.any():
            cause = "this method asks its clients only for gradients, so `personal` parameters would never be trained"
            raise InputError(f"{cause}: send them a `Descend`, or leave the key out")

    def joined(self, model: Model, own: Own | None = None) -> Own:
        """The whole model of a client; by default, of one that has not trained."""
        x, buffers = own or self._first
        return _joined(self._in_x, model.x, x), self._joined_buffers(model.buffers, buffers)

    def models(self, model: Model, round_before: bool) -> ClientModels:
        state = self.state
        kept: Mapping[int, Own] = ChainMap(state.replaced, state.kept) if round_before else state.kept
        return ClientModels(*self.joined(model), sorted(kept), lambda client: self.joined(model, kept.get(client)))

    def _latest(self, client: int) -> Own:
        return self.state.open.get(client) or self.state.kept.get(client, self._first)

    def _whole(self, task: Task) -> Task:
        x, buffers = self._latest(task.client)
        return replace(task, work=self._whole_work(task.work, x), buffers=self._joined_buffers(task.buffers, buffers))

    def _whole_work(self, work: Computation, own: Vector) -> Computation:
        def whole(vector: Vector | None, rest: Any = own) -> Any:
            return None if vector is None else _joined(self._in_x, vector, rest)

        if isinstance(work, Gradient):
            return replace(work, points=tuple(map(whole, work.points)))
        if not isinstance(work, Descend):
            return replace(work, point=whole(work.point))
        if work.recentre is not None:
            raise InputError("`recentre` needs the global gradient of every parameter, and `personal` ones have none")
        return replace(work, start=whole(work.start), anchor=whole(work.anchor), shift=whole(work.shift, 0))

    def _keep(self, client: int, result: Result) -> Result:
        x, buffers = self._latest(client)
        gradients = tuple(gradient[~self._in_x] for gradient in result.gradients)
        if result.x is None and result.buffers is None:
            return replace(result, gradients=gradients)
        shared, own = self._parted(result.x, result.buffers)
        self.state.open[client] = x if result.x is None else own[0], buffers if result.buffers is None else own[1]
        self.state.descended |= result.x is not None
        return replace(result, x=shared.x, buffers=shared.buffers, gradients=gradients)

    def _parted(self, x: Any, buffers: Buffers) -> tuple[Model, Own]:
        xs: Any = (None, None) if x is None else (x[~self._in_x], x[self._in_x])
        masks = ~self._in_buffers, self._in_buffers
        shared, own = (buffers[mask] if buffers is not None and mask.any() else None for mask in masks)
        return Model(xs[0], shared), (xs[1], own)

    def _joined_buffers(self, shared: Buffers, own: Buffers) -> Buffers:
        return shared if own is None else own if shared is None else _joined(self._in_buffers, shared, own)


def _mask(shapes: Shapes, names: set[str]) -> NDArray[np.bool_]:
    sizes = np.array([math.prod(shape) for shape in shapes.values()], int)
    return np.array([name in names for name in shapes], bool).repeat(sizes)


def _joined(mask: NDArray[np.bool_], shared: NDArray, own: Any) -> NDArray:
    whole = np.empty(len(mask), shared.dtype)
    whole[~mask], whole[mask] = shared, own
    return whole
