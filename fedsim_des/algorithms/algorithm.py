"""The interface of an algorithm."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from inspect import iscoroutinefunction
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator

from fedsim_des.core.errors import InputError
from fedsim_des.core.options import Component
from fedsim_des.core.work import Vector
from fedsim_des.federation import compression as _compression  # noqa: F401  It registers the kinds of channel.
from fedsim_des.federation.channels import Channel
from fedsim_des.federation.combiners import Combiner, Sum
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.personal import FineTune
from fedsim_des.federation.pipeline import Seams
from fedsim_des.federation.privacy import Privacy
from fedsim_des.federation.secure import SecureAggregation
from fedsim_des.federation.setting import Setting


def _patterns(value: Any) -> Any:
    """One pattern needs no list, and a layer's number no quotes."""
    items = [value] if isinstance(value, str | int) else [] if value is None else value
    return [str(item) if type(item) is int else item for item in items] if isinstance(items, list | tuple) else items


Patterns = Annotated[tuple[str, ...], BeforeValidator(_patterns, json_schema_input_type=str | int | list | None)]


@dataclass
class State:
    """All that a run remembers between rounds. An algorithm that needs more than the model adds fields."""

    x: Vector


class Algorithm(Component, family="algorithm"):
    """A method. Its fields are its options, and `step` makes one round over an explicit state."""

    kind_key = "algorithm"
    applies_replies_alone: ClassVar[bool] = False
    """Whether one reply by itself moves the model, so that a combiner has no others to compare it with."""
    needs_each_reply: ClassVar[bool] = False
    """Whether it reads more of its replies than the sum of their updates, which `privacy` and `secure_aggregation`
    hide. Such a method is refused when it first does so; this has it refused at load."""
    sums_one_cohort: ClassVar[bool] = True
    """False if the replies of one update were sent at different times, and so share no masks."""
    self_contained: ClassVar[bool] = False
    """Whether it brings its own data and model, and ends by itself. It then needs no `problem`, its state holds the
    last round's `metrics` and an empty `x`, and a run of it is made alone and is not saved before it has ended."""
    corrects_every_parameter: ClassVar[bool] = False
    """Whether its clients descend along the global gradient, which `personal` parameters lack."""
    is_baseline: ClassVar[bool] = False
    """Whether it trains outside the fleet. It then has no time or cost, and takes no part in the race."""

    compression: Channel | None = None
    """Shrinks each upload, and so its time."""
    download_compression: Channel | None = None
    """Shrinks each download."""
    combine: Combiner | None = None
    """How weighted replies become one vector; by default their sum. The model's buffers go through it too."""
    privacy: Privacy | None = None
    """Clips each update and adds noise to their sum. It adds `epsilon` to the tables, and allows `stop.epsilon`."""
    secure_aggregation: SecureAggregation | None = None
    """Pays for hiding each update from the server: the exchanges, bytes, time and rounding. `{}` takes the defaults."""
    personal: Patterns = ()
    """Names of parameters, buffers or layers that stay on each client and never travel. `*` stands for any text."""
    fine_tune: FineTune | None = None
    """Each client adapts the model on its own rows before it is scored. `{}` takes the defaults."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # A user's method may have the name of a seam's key, and is then no option.
        for name in Algorithm.model_fields.keys() & vars(cls).keys() - cls.__annotations__.keys():
            cls.__annotations__[name] = ClassVar[Any]
        super().__init_subclass__(**kwargs)

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        for name in ("init", "step"):
            if not iscoroutinefunction(getattr(cls, name)):
                raise TypeError(f"{cls.__name__}.{name} must be defined with `async def`")

    async def init(self, fed: Federation) -> Any:
        """The state before the first round. It may contact clients."""
        return State(fed.model.x)

    async def step(self, state: Any, fed: Federation) -> Any:
        """The state after one more update of the model `x`. It never changes `x` in place."""
        raise NotImplementedError(f"{type(self).__name__} needs an `async def step` method")

    def finish(self, state: Any) -> dict[str, Vector] | None:
        """Let go of a run that has ended. A self-contained method gives its last model, as named arrays."""
        return None

    def seams(self) -> Seams:
        """The channels and the combiner that its options name."""
        combiner = self.combine if isinstance(self.combine, Combiner) else Sum()
        if combiner.compares_replies and self.applies_replies_alone:
            name = combiner.kind or type(combiner).__name__
            cause = f"{self.describe()['algorithm']} applies each reply alone, so {name} has none to compare it with"
            raise InputError(f"{cause}: use fedbuff or a synchronous method", ("combine",))
        for key in ("buffer", "cohort") if combiner.compares_replies else ():
            if getattr(self, key, None) in (1, 2):
                raise InputError("`combine` needs at least 3 replies, so that honest ones can outvote a liar", (key,))
        privacy = self.privacy if isinstance(self.privacy, Privacy) else None
        secure = self.secure_aggregation if isinstance(self.secure_aggregation, SecureAggregation) else None
        down, up = chain(self, "download_compression"), chain(self, "compression")
        seams = Seams(down, up, combiner, privacy, secure, self.weight_under_privacy())
        if seams.sealed:
            self._check_sealed(seams)
        return self._with_client_models(seams)

    def _with_client_models(self, seams: Seams) -> Seams:
        personal = self.personal if isinstance(self.personal, tuple) else ()
        fine_tune = self.fine_tune if isinstance(self.fine_tune, FineTune) else None
        for key in ["personal"] * bool(personal) + ["fine_tune"] * bool(fine_tune):
            if cause := self._cannot_take(key):
                raise InputError(f"{self.describe()['algorithm']} {cause}, so it cannot take `{key}`", (key,))
        return replace(seams, personal=personal, fine_tune=fine_tune)

    @classmethod
    def _cannot_take(cls, key: str) -> str | None:
        if key in ("personal", "fine_tune") and cls.self_contained:
            return "trains and scores its own model"
        needs_all = key == "personal" and cls.corrects_every_parameter
        return "needs the global gradient of every parameter" if needs_all else None

    def setting_for(self, study: Setting) -> Setting:
        """The study's setting, unless the method ends by a rule of its own."""
        return study

    def usual_job(self, rows: NDArray) -> tuple[NDArray, NDArray]:
        """The steps and samples of a job on clients with so many rows, by which the report sorts them by speed."""
        return np.ones_like(rows), rows

    def weight_under_privacy(self) -> float | None:
        """The largest weight of a reply under `privacy`, if that is fixed. Otherwise each sum's own largest counts."""
        return None

    def reader_of_replies(self) -> str | None:
        """The part of this method that needs each reply alone, if any."""
        return self.describe()["algorithm"] if self.needs_each_reply or self.applies_replies_alone else None

    def _check_sealed(self, seams: Seams) -> None:
        key, combiner = "privacy" if seams.privacy else "secure_aggregation", seams.combiner
        if reader := self.reader_of_replies():
            raise InputError(f"{reader} needs each reply alone, and `{key}` shows only the sum of updates", (key,))
        if seams.privacy and seams.privacy.epsilon and self.reads_numbers():
            cause = (
                "the noise for an epsilon comes from a timing-only run, which this method's `reads_numbers` rules out"
            )
            raise InputError(f"{cause}: give `noise`, and `stop.epsilon`", ("privacy", "epsilon"))
        if type(combiner) is not Sum:
            name = combiner.kind or type(combiner).__name__
            raise InputError(f"`combine: {name}` needs each reply alone, and `{key}` shows only their sum", (key,))
        if seams.secure and not self.sums_one_cohort:
            cause = f"{self.describe()['algorithm']} adds up replies that were asked for apart, and share no masks"
            raise InputError(f"{cause}: `secure_aggregation` needs rounds such as fedavg's", ("secure_aggregation",))
        if seams.secure and seams.up:
            cause = "`secure_aggregation` adds whole numbers on one grid, and what `compression` makes is decoded alone"
            raise InputError(f"{cause}: lower its `bits` instead", ("secure_aggregation",))

    def as_run(self) -> Any:
        """What a run calls `init` and `step` on: the method itself, unless something has to train before it."""
        return self

    def try_out(self, fed: Federation) -> None:
        """Raise `InputError` for a fault in the user's components that only using them shows. `fed` is thrown away."""

    def check(self, setting: Setting) -> None:
        """Raise `InputError` if this method cannot work in the study."""

    def caveats(self, setting: Setting) -> list[str]:
        """What a reader of its results should know, and would not expect from its options."""
        return []

    def reads_numbers(self) -> bool:
        """Whether its contacts depend on the replies' values; if so, it cannot run timing-only."""
        return True

    def contacts_everyone(self) -> bool:
        """Whether it ever asks all clients at once, so that its cost depends on `capacity`."""
        return False

    def vectors_held(self, setting: Setting) -> int:
        """About how many model-sized vectors a run holds for its clients at once, for the estimate of memory."""
        return 0

    def describe(self) -> dict[str, str | None]:
        """Its rules as the summary shows them."""
        return {"algorithm": self.kind or type(self).__name__, "sampler": None, "aggregation": None}

    @classmethod
    def inherits(cls, key: str, own: Mapping[str, Any], defaults: Mapping[str, Any]) -> bool:
        """Whether a key of `defaults` that this algorithm accepts applies to a method with these options of its own."""
        return not ((key == "combine" and cls.applies_replies_alone) or cls._cannot_take(key))


def chain(method: Algorithm, key: str) -> dict[str, Channel]:
    """The channel that an option names, if any."""
    return {key: channel} if isinstance(channel := getattr(method, key), Channel) else {}


def written_kind(key: str, own: Mapping[str, Any], defaults: Mapping[str, Any]) -> str:
    """The kind of the component that a method will have under `key`, read before its options are validated."""
    value = own.get(key, defaults.get(key))
    return str(value.get("kind") if isinstance(value, Mapping) else getattr(value, "kind", value)).lower()


def check_cohort(count: int, setting: Setting, key: str = "cohort", one_contact: bool = True) -> None:
    """Refuse a number of clients that the fleet does not have, or that one contact cannot reach."""
    if count > setting.clients:
        raise InputError(f"this takes {count} clients at once, but the fleet has {setting.clients}", (key,))
    if one_contact and count > setting.capacity:
        raise InputError(f"this takes {count} clients in one contact, but costs.capacity is {setting.capacity}", (key,))


def ever_contacted(cohort: int, setting: Setting) -> int:
    """The most clients that a run reaches if it takes `cohort` in each round."""
    return min(setting.clients, cohort * (setting.stop.rounds or setting.clients))


def minibatch(batch_size: int | Literal["full"]) -> int | None:
    """The option `batch_size` as a piece of work takes it."""
    return None if batch_size == "full" else batch_size
