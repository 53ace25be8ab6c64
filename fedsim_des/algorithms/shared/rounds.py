"""One synchronous round: choose a cohort, wait under a policy, and weigh the replies."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from fedsim_des.algorithms.algorithm import check_cohort, written_kind
from fedsim_des.algorithms.shared.attendance import Attendance
from fedsim_des.algorithms.shared.deadlines import Deadline, FixedDeadline, History, ScheduledDeadline
from fedsim_des.algorithms.shared.local import Sampled
from fedsim_des.algorithms.shared.weights import LostRule, Weigher, planned_weights
from fedsim_des.core.errors import InputError
from fedsim_des.core.options import Count, own_components
from fedsim_des.federation.exchange import Assignment
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.pipeline import Seams
from fedsim_des.federation.records import Reply
from fedsim_des.federation.setting import Setting
from fedsim_des.samplers.basic import Full, Poisson
from fedsim_des.samplers.sampler import Aggregation


@dataclass
class RoundMemory:
    """What the server has learnt about its clients."""

    sampler: Any
    weigher: Weigher
    times: History = field(default_factory=list)


class _NoReplies(list):
    """A round with no reply that counts as having some, so that it gets its noise and looks like any other."""

    def __bool__(self) -> bool:
        return True


class Rounds(Sampled):
    """A synchronous method with a round policy. By default a round closes on its slowest client."""

    cohort: Count | None = None
    """Draws in each round. With neither this nor a sampler, every client takes part."""
    aggregation: Aggregation | None = None
    """`unbiased` (inverse probabilities), `normalised` (those, scaled to sum to 1) or `mean`.
    By default, what the sampler's own paper uses."""
    deadline: Deadline | None = None
    """Close the round after this long: a duration, a list with one for each round, or a `quantile` of job times."""
    over_selection: float = Field(1, ge=1, le=1000)
    """Contact this many times the cohort, rounded up, and close on the first `cohort` replies."""
    quorum: Count = 1
    """With fewer replies than this, the round keeps the model and its work is wasted."""
    late: Literal["cancel", "finish"] = "cancel"
    """A job that misses the close is cancelled, or runs on and keeps its client busy. It is never used."""
    partial_work: bool = False
    """A client that would miss the deadline does only the steps that it expects to fit."""
    lost: LostRule | None = None
    """What lost and late replies do to the others' weights. `reweight` divides each by its client's estimated chance
    of arriving and keeps the step's size; `rescale` only keeps the size; `ignore` lets the step shrink. By default
    `reweight`, but `rescale`, their published rule, with `over_selection`, `oort` or `power_of_choice`."""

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

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.partial_work and self.deadline is None:
            raise InputError("partial work needs a `deadline`", ("partial_work",))
        if self.rule == "unbiased" and not self.sampler.knows_expected:
            message = f"sampler {self.sampler.kind} does not know its probabilities; use `normalised` or `mean`"
            raise InputError(message, ("aggregation",))
        for key, allowed in (("aggregation", "mean"), ("lost", "ignore")):
            if self.privacy and getattr(self, key) not in (None, allowed):
                raise InputError(f"under `privacy` every reply weighs 1 / cohort: leave `{key}` out", (key,))
        return self

    @property
    def rule(self) -> Aggregation:
        return "mean" if self.privacy else self.aggregation or self.sampler.default_aggregation

    def weight_under_privacy(self) -> float | None:
        return 1 / self.cohort if self.cohort else None

    def seams(self) -> Seams:
        return replace(super().seams(), secret_sample=self._is_amplified)

    @property
    def _is_amplified(self) -> bool:
        """Amplification needs a Poisson sample in which one client's coin decides nothing about the others."""
        if not self.privacy or type(self.sampler) is not Poisson or self.secure_aggregation:
            return False
        timed_apart = self.deadline is None or isinstance(self.deadline, FixedDeadline | ScheduledDeadline)
        return self.over_selection == 1 and self.quorum == 1 and self.late == "cancel" and timed_apart

    @property
    def lost_rule(self) -> LostRule:
        biased_by_design = self.over_selection > 1 or not self.sampler.knows_expected
        return self.lost or ("rescale" if biased_by_design else "reweight")

    def describe(self) -> dict[str, str | None]:
        return super().describe() | {"aggregation": self.rule}

    def caveats(self, setting: Setting) -> list[str]:
        if self.privacy and isinstance(self.sampler, Poisson) and (self._crowds_out(setting) or not self._is_amplified):
            cause = "one client's being drawn can decide whether another's update counts (see docs/privacy.md)"
            return [f"epsilon counts turns and gains nothing from `poisson`, as {cause}"]
        return []

    def check(self, setting: Setting) -> None:
        super().check(setting)
        if self.contacts_everyone_each_round:
            if self.cohort not in (None, setting.clients):
                raise InputError("the full sampler takes every client, so it has no use for a cohort", ("cohort",))
        elif self.cohort is None:
            raise InputError("needs a `cohort`: how many clients the sampler draws in each round")
        else:
            check_cohort(self.cohort, setting)
        if self.over_selection > 1:
            if self.contacts_everyone_each_round:
                raise InputError("the full sampler leaves nobody more to select", ("over_selection",))
            check_cohort(self._draws(setting.clients), setting, "over_selection")
        if self.quorum > (most := self.cohort or setting.clients):
            raise InputError(f"a round has at most {most} replies, so this quorum can never be met", ("quorum",))
        if secure := self.secure_aggregation:
            most, asked = min(most, setting.capacity), min(self._draws(setting.clients), setting.capacity)
            if secure.needed(asked) > most:
                cause = f"a round waits for {most} replies, and the threshold is {secure.needed(asked)}"
                raise InputError(f"{cause}, so no sum could be unmasked", ("secure_aggregation", "threshold"))

    @property
    def contacts_everyone_each_round(self) -> bool:
        return isinstance(self.sampler, Full)

    def vectors_held(self, setting: Setting) -> int:
        return self.cohort or setting.clients

    def contacts_everyone(self) -> bool:
        return self.contacts_everyone_each_round

    def draws_per_round(self) -> int:
        return self.cohort or 1

    def try_out(self, fed: Federation) -> None:
        """Only a draw shows whether the user's sampler gives the expected counts that `unbiased` needs."""
        if self.rule == "unbiased" and own_components(self.sampler):
            try:
                self.sampler.choose_or_wait(self.sampler.init(fed), fed, self.cohort or fed.clients).send(None)
            except StopIteration as drawn:
                planned_weights(drawn.value, fed, "unbiased")

    def start_rounds(self, fed: Federation) -> RoundMemory:
        return RoundMemory(self.sampler.init(fed), Weigher(Attendance(fed.group_starts)))

    async def run_round(
        self, memory: RoundMemory, fed: Federation, work: Assignment, up: float | None = None
    ) -> tuple[list[Reply], list[float]]:
        """The replies to use, in client order, and their weights. There are none if the quorum was missed."""
        selection = await self.sampler.choose_or_wait(memory.sampler, fed, self._draws(fed.clients))
        if amplified := self._is_amplified and not self._crowds_out(fed.setting):
            fed.charge_sample(self.sampler.rate(fed, self._draws(fed.clients)))  # type: ignore[attr-defined]
        planned = planned_weights(selection, fed, self.rule)
        first = None
        if self.cohort and self.over_selection > 1 and planned:
            first = math.ceil(len(planned) * self.cohort / len(selection.clients))
        deadline = self.deadline.seconds(fed.round, memory.times) if self.deadline else None
        jobs = await fed.gathered(
            selection, work, up=up, deadline=deadline, first=first, late=self.late, partial=self.partial_work
        )
        if self.deadline:
            self.deadline.remember(memory.times, jobs)
        in_time = [job for job in jobs if job.usable]
        if self.privacy:  # The divisor must not depend on who replies, and a client drawn twice counts once.
            weights = [1 / (self.cohort or len(selection.clients))] * len(in_time)
        else:
            weights = memory.weigher.weights(planned, [reply.client for reply in in_time], self.rule, self.lost_rule)
        replies = in_time if len(in_time) >= min(self.quorum, fed.clients) else []
        await fed.use(replies)
        for job in jobs:
            (self.sampler.observe if job.outcome == "used" else self.sampler.missed)(memory.sampler, job)
        return (replies, weights) if replies else (_NoReplies() if amplified else [], [])

    def _crowds_out(self, setting: Setting) -> bool:
        """Whether one client's job can delay another's until that misses the deadline, or its client is gone."""
        shared = setting.shares_links or setting.capacity < setting.clients
        return bool(shared and (self.deadline or setting.loses_slow_jobs))

    def _draws(self, clients: int) -> int:
        return math.ceil(round(self.over_selection * (self.cohort or clients), 9))
