"""The interface of a sampler."""

from inspect import isawaitable
from typing import Any, ClassVar, Literal, Self, get_args

import numpy as np
from pydantic import model_validator

from fedsim_des.core.errors import InputError, unknown
from fedsim_des.core.options import Component
from fedsim_des.core.work import Statistic
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Reply, Selection
from fedsim_des.federation.setting import Setting

Aggregation = Literal["unbiased", "normalised", "mean"]


class Sampler(Component, family="sampler"):
    """Chooses clients. Its fields are its options; what it learns goes in the memory that `init` returns."""

    needs: ClassVar[tuple[Statistic, ...]] = ("loss", "squared_loss", "grad_norm")
    """The statistics that replies must carry. A sampler that needs none can run timing-only."""
    default_aggregation: ClassVar[Aggregation] = "normalised"
    knows_expected: ClassVar[bool] = True
    """False if `select` never gives expected counts, so that `unbiased` is refused before anything runs."""

    @model_validator(mode="after")
    def _needs_known_statistics(self) -> Self:
        written, known = f"{type(self).__name__}.needs is {self.needs!r}", get_args(Statistic)
        if not isinstance(self.needs, tuple | list | set | frozenset):
            raise InputError(f'{written}, but must be a tuple: () for no statistic, or ("loss",) with its comma')
        if strange := [name for name in self.needs if name not in known]:
            raise InputError(f"{written}: {unknown('statistic', strange[0], known)}")
        return self

    def init(self, fed: Federation) -> Any:
        """A run's memory, which the other methods get back and may change."""
        return None

    def select(self, memory: Any, fed: Federation, count: int) -> Any:
        """About `count` of `fed.available()`, as ids or as a `Selection`. It may be `async`, to poll clients."""
        raise NotImplementedError(f"{type(self).__name__} needs a select method")

    def observe(self, memory: Any, reply: Reply) -> None:
        """Learn from a reply that has arrived."""

    def missed(self, memory: Any, reply: Reply) -> None:
        """Learn from a job that was lost or late. Only its `client` and how long the server waited are known."""

    def check(self, setting: Setting) -> None:
        """Raise `InputError` if this sampler cannot work in the study."""

    def check_rounds(self, cohort: int | None) -> None:
        """Raise `InputError` if it cannot serve rounds of `cohort` draws or, given None, an asynchronous method."""

    def around(self, method: Any) -> Any:
        """What a run steps in place of the method: the method itself, unless this sampler has to train before it."""
        return method

    async def choose(self, memory: Any, fed: Federation, count: int) -> Selection:
        """`select`, checked. It is empty if nobody is available."""
        if not fed.any_available():
            return Selection(np.empty(0, dtype=np.int64))
        chosen = self.select(memory, fed, count)
        if isawaitable(chosen):
            chosen = await chosen
        selection = chosen if isinstance(chosen, Selection) else Selection(chosen)
        clients, name = selection.clients, type(self).__name__
        if selection.strategy == "random":
            return selection
        if clients.ndim != 1 or ((clients < 0) | (clients >= fed.clients)).any():
            raise ValueError(f"{name}.select must return a flat list of ids from 0 to {fed.clients - 1}: {clients}")
        if not (free := fed.is_available(clients)).all():
            raise ValueError(f"{name}.select chose {clients[~free]}, which are not in fed.available()")
        if selection.expected is not None:
            selection.expected = np.asarray(selection.expected, dtype=float)
            if selection.expected.shape != clients.shape or not (selection.expected > 0).all():
                raise ValueError(f"{name}.select must give one positive expected count for each client it lists")
        return selection

    async def choose_or_wait(self, memory: Any, fed: Federation, count: int) -> Selection:
        """`choose`, after waiting until it finds someone."""
        while not len((selection := await self.choose(memory, fed, count)).clients):
            fed.count_failed_attempt("the sampler chooses nobody")
            fed.wait()
        return selection
