"""The options that all methods with local SGD share."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fedsim_des.algorithms.algorithm import Algorithm, check_cohort, minibatch, written_kind
from fedsim_des.algorithms.pilots import Piloted
from fedsim_des.algorithms.schedules import Schedule
from fedsim_des.core.errors import InputError
from fedsim_des.core.options import Count, Steps
from fedsim_des.core.work import Descend, LocalOptimizer, Vector
from fedsim_des.federation.exchange import Assignment
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.setting import Setting
from fedsim_des.samplers.adaptive import Adaptive
from fedsim_des.samplers.basic import Full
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

    @model_validator(mode="after")
    def _steps_or_epochs(self) -> Self:
        if self.local_steps and self.local_epochs:
            raise InputError("give local_steps or local_epochs, not both", ("local_epochs",))
        return self

    @classmethod
    def inherits(cls, key: str, own: Mapping[str, Any], defaults: Mapping[str, Any]) -> bool:
        return {"local_steps": "local_epochs", "local_epochs": "local_steps"}.get(key) not in own

    def check(self, setting: Setting) -> None:
        if self.local_epochs and not setting.has_data:
            raise InputError("epochs need a `problem`, whose data sets their length", ("local_epochs",))

    def descent(self, fed: Federation, start: Vector, **options: Any) -> Assignment:
        """This round's local training; `options` are further fields of `Descend`."""
        batch = minibatch(self.batch_size)
        work = Descend(start, self.local_steps or 1, self.lr.at(fed.round), batch, **options)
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
            self.sampler.check_rounds((self.cohort or 1) if isinstance(self, Synchronous) else None)
        except InputError as error:
            raise InputError(str(error), ("sampler", *error.key)) from None

    def as_run(self) -> Algorithm:
        if isinstance(self.sampler, Adaptive) and self.sampler.pilots != "none":
            return Piloted.model_construct(method=self, sampler=self.sampler)
        return self

    def reads_numbers(self) -> bool:
        return bool(self.sampler.needs)

    def describe(self) -> dict[str, str | None]:
        return super().describe() | {"sampler": self.sampler.kind or type(self.sampler).__name__}

    def descent(self, fed: Federation, start: Vector, **options: Any) -> Assignment:
        return super().descent(fed, start, statistics=frozenset(self.sampler.needs), **options)


class Synchronous(Sampled):
    """Rounds on a cohort."""

    cohort: Count | None = None
    """Draws in each round. With neither this nor a sampler, every client takes part."""

    @model_validator(mode="before")
    @classmethod
    def _everyone_by_default(cls, options: Any) -> Any:
        unsampled = isinstance(options, Mapping) and "cohort" not in options and "sampler" not in options
        return {**options, "sampler": "full"} if unsampled else options

    @classmethod
    def inherits(cls, key: str, own: Mapping[str, Any], defaults: Mapping[str, Any]) -> bool:
        if key in ("cohort", "over_selection") and written_kind("sampler", own, defaults) == "full":
            return False
        return super().inherits(key, own, defaults)

    def check(self, setting: Setting) -> None:
        super().check(setting)
        if self.contacts_everyone_each_round:
            if self.cohort not in (None, setting.clients):
                raise InputError("the full sampler takes every client, so it has no use for a cohort", ("cohort",))
        elif self.cohort is None:
            raise InputError("needs a `cohort`: how many clients the sampler draws in each round")
        else:
            check_cohort(self.cohort, setting)

    @property
    def contacts_everyone_each_round(self) -> bool:
        return isinstance(self.sampler, Full)

    def vectors_held(self, setting: Setting) -> int:
        return self.cohort or setting.clients

    def contacts_everyone(self) -> bool:
        return self.contacts_everyone_each_round


class ClientOptions(Algorithm):
    """Changes to the clients' plain SGD."""

    optimizer: LocalOptimizer | None = None
    """The local optimiser; plain SGD by default."""
    prox: float = Field(0, ge=0)
    """FedProx's mu: adds `prox / 2` times the squared distance from the server's model to the local loss."""
