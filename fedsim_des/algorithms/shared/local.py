"""The options that all methods with local SGD share."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from fedsim_des.algorithms.algorithm import Algorithm, minibatch
from fedsim_des.algorithms.shared.schedules import Schedule
from fedsim_des.core.errors import InputError
from fedsim_des.core.options import Count, Steps
from fedsim_des.core.work import Descend, LocalOptimizer, Vector
from fedsim_des.federation.exchange import Assignment
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.setting import Setting
from fedsim_des.samplers.sampler import Sampler


class LocalTraining(Algorithm):
    """A method whose clients take minibatch steps from the server's model."""

    local_steps: Steps | None = None
    """Steps in each job; 1 unless this or `local_epochs` is given."""
    local_epochs: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """Passes over the client's own rows in each job, so larger clients take more steps and more time."""
    batch_size: Count | Literal["full"] = 32
    """Rows in a minibatch; `full` is the exact gradient."""
    lr: Schedule = 0.1  # type: ignore[assignment]
    """The local learning rate: a number, or a schedule over rounds."""
    optimizer: LocalOptimizer | None = None
    """The local optimiser; plain SGD by default."""

    @model_validator(mode="after")
    def _steps_or_epochs(self) -> Self:
        if self.local_steps and self.local_epochs:
            raise InputError("give local_steps or local_epochs, not both", ("local_epochs",))
        return self

    @classmethod
    def inherits(cls, key: str, own: Mapping[str, Any], defaults: Mapping[str, Any]) -> bool:
        rival = {"local_steps": "local_epochs", "local_epochs": "local_steps"}.get(key)
        return rival not in own and super().inherits(key, own, defaults)

    def check(self, setting: Setting) -> None:
        if self.local_epochs and not setting.has_data:
            raise InputError("epochs need a `problem`, whose data sets their length", ("local_epochs",))

    def usual_job(self, rows: NDArray) -> tuple[NDArray, NDArray]:
        batch = np.minimum(minibatch(self.batch_size) or rows, rows)
        if self.local_epochs:
            return self.local_epochs * -(-rows // batch), self.local_epochs * rows
        return np.full_like(rows, self.local_steps or 1), (self.local_steps or 1) * batch

    def descent(self, fed: Federation, start: Vector, **options: Any) -> Assignment:
        """This round's local training; `options` are further fields of `Descend`."""
        batch = minibatch(self.batch_size)
        work = Descend(start, self.local_steps or 1, self.lr.at(fed.round), batch, optimizer=self.optimizer, **options)
        if (epochs := self.local_epochs) is None:
            return work

        def for_client(client: int) -> Descend:
            rows = int(fed.samples[client])
            return replace(work, steps=epochs * -(-rows // (batch or rows)), epochs=True)

        return for_client


class Sampled(LocalTraining):
    """Local training on the clients that a sampler chooses."""

    sampler: Sampler = "uniform"  # type: ignore[assignment]
    """Who takes part."""

    def check(self, setting: Setting) -> None:
        super().check(setting)
        try:
            self.sampler.check(setting)
            self.sampler.check_rounds(self.draws_per_round())
        except InputError as error:
            raise InputError(str(error), ("sampler", *error.key)) from None

    def draws_per_round(self) -> int | None:
        """None if the method has no rounds on a cohort."""
        return None

    def as_run(self) -> Any:
        return self.sampler.around(self)

    def reader_of_replies(self) -> str | None:
        sampler = f"sampler {self.describe()['sampler']}, which reads {', '.join(self.sampler.needs)},"
        return super().reader_of_replies() or (sampler if self.sampler.needs else None)

    def reads_numbers(self) -> bool:
        return bool(self.sampler.needs)

    def describe(self) -> dict[str, str | None]:
        return super().describe() | {"sampler": self.sampler.kind or type(self.sampler).__name__}

    def descent(self, fed: Federation, start: Vector, **options: Any) -> Assignment:
        return super().descent(fed, start, statistics=frozenset(self.sampler.needs), **options)


class Proximal(Algorithm):
    """A method whose clients may be held near the server's model."""

    prox: float = Field(0, ge=0)
    """FedProx's mu: adds `prox / 2` times the squared distance from the server's model to the local loss."""


def descent_of(work: Assignment, client: int) -> Descend:
    descent = work(client) if callable(work) else work
    assert isinstance(descent, Descend)
    return descent


def effective_steps(optimizer: LocalOptimizer | None, steps: int) -> float:
    """A job moves by its rate times this, times its mean gradient. See `check_move_shows_gradient`."""
    return optimizer.effective_steps(steps) or 0.0 if optimizer else steps


def move_shows_gradient(optimizer: Any) -> bool:
    """Whether a job's mean gradient can be read from its update, under an optimiser as it is written or as built."""
    try:
        return optimizer is None or LocalOptimizer.model_validate(optimizer).effective_steps(1) is not None
    except ValueError:
        return True  # Building the method reports what is wrong with it.


def check_move_shows_gradient(optimizer: LocalOptimizer | None, advice: str) -> None:
    if not move_shows_gradient(optimizer):
        cause = "this method reads a client's gradient from its update, which `adam` and `clip` hide"
        raise InputError(f"{cause}: {advice}", ("optimizer",))
