"""The two ways of not federating. They run outside the fleet, so they have rounds and scores but no time or cost."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from fedsim_des.algorithms.algorithm import State
from fedsim_des.algorithms.shared.local import LocalTraining, descent_of
from fedsim_des.core.errors import InputError
from fedsim_des.core.options import Count
from fedsim_des.federation.budget import Stop
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.pipeline import Seams
from fedsim_des.federation.setting import Setting

_OF_MESSAGES = ("compression", "download_compression", "combine", "privacy", "secure_aggregation", "personal")
USUAL_ROUNDS = 100


class Baseline(LocalTraining):
    """A round is as much training as one job on every client."""

    is_baseline: ClassVar[bool] = True

    rounds: Count | None = None
    """How long it trains, whatever `stop` says. By default `stop.rounds`, or else 100."""

    @classmethod
    def inherits(cls, key: str, own: Mapping[str, Any], defaults: Mapping[str, Any]) -> bool:
        return key not in _OF_MESSAGES and super().inherits(key, own, defaults)

    def seams(self) -> Seams:
        for key in _OF_MESSAGES:
            if getattr(self, key):
                raise InputError(f"{self.kind} sends no messages, so `{key}` has no meaning for it", (key,))
        return super().seams()

    def setting_for(self, study: Setting) -> Setting:
        return replace(study, stop=Stop.model_validate({"rounds": self.rounds or study.stop.rounds or USUAL_ROUNDS}))

    def reads_numbers(self) -> bool:
        return False


class Centralised(Baseline, kind="centralised"):
    """One model on all clients' rows together. A round is `local_epochs` passes, or `local_steps` for each client."""

    async def step(self, state: State, fed: Federation) -> State:
        rows, holders = int(fed.samples.sum()), int((fed.samples > 0).sum())
        work = descent_of(self.descent(fed, state.x), int(fed.samples.argmax()))
        steps = self.local_epochs * -(-rows // (work.batch_size or rows)) if self.local_epochs else work.steps * holders
        return State(await fed.oracle.train_pooled(replace(work, steps=steps)))


class LocalOnly(Baseline, kind="local_only"):
    """Every client trains a model of its own on its own rows, from the same start, and is scored by that."""

    def seams(self) -> Seams:
        return replace(super().seams(), personal=("*",))

    async def step(self, state: State, fed: Federation) -> State:
        work = self.descent(fed, state.x)
        await fed.oracle.train_apart(lambda client: descent_of(work, client))
        return state
