"""The pilots of the `adaptive` sampler: Algorithm 2 of Luo et al., around any synchronous method."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedsim_des.core.work import Vector
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Model, RunEnded, Selection
from fedsim_des.samplers import optimal
from fedsim_des.samplers.adaptive import guard
from fedsim_des.samplers.draws import ClientDistribution, Floats
from fedsim_des.samplers.power_of_choice import poll
from fedsim_des.samplers.sampler import Sampler
from fedsim_des.samplers.statistical import Knowledge

DEFAULT_ROUNDS = {"charged": 4, "free": 50}
ROUNDS_WITH_LOSSES = 200
RACED_LOSSES = 5


@dataclass
class Pilot:
    """One training run from the initial model, and the losses seen on its way."""

    state: Any
    model: Model
    losses: dict[int, float]
    """By the rounds made."""
    rounds: int = 0

    @property
    def loss(self) -> float:
        return self.losses.get(self.rounds, np.inf)

    def rounds_to(self, goals: Floats) -> Floats:
        """When it first reached each loss, interpolated between the measurements; NaN if that is not known."""
        rounds, losses = np.array(list(self.losses.items())).T
        found = np.full(len(goals), np.nan)
        for index, goal in enumerate(goals):
            if after := int(np.argmax(losses <= goal)):
                found[index] = np.interp(goal, losses[[after, after - 1]], rounds[[after, after - 1]])
        return found


@dataclass
class PilotedState:
    x: Vector
    knowledge: Knowledge
    start: Model
    pilots: list[Pilot] = field(default_factory=list)
    """The uniform one, then the weighted one."""
    panel: Selection | None = None
    inner: Any = None
    """The method's own state, once the pilots are over."""


class Briefed(Sampler):
    """Hands a method's new state what has been learnt so far."""

    knowledge: Any

    def init(self, fed: Federation) -> Knowledge:
        return self.knowledge


@dataclass
class Piloted:
    """Trains with uniform and then with weighted sampling, estimates c from their race, and goes on with the best q."""

    method: Any
    sampler: Any

    async def init(self, fed: Federation) -> PilotedState:
        state = PilotedState(fed.model.x, self.sampler.init(fed), fed.model)
        if self.sampler.pilots == "free":
            await self._rehearse(state, fed)
            self._conclude(state, fed)
            state.inner = await self._begin(state, fed)
        return state

    async def step(self, state: PilotedState, fed: Federation) -> PilotedState:
        if state.inner is None:
            if await self._pilot_round(state, fed):
                return state
            best = min(reversed(state.pilots), key=lambda pilot: pilot.loss)
            fed.rewind(best.model, best.rounds)
            self._conclude(state, fed)
            state.inner = best.state
        state.inner = await self.method.step(state.inner, fed)
        state.x = state.inner.x
        return state

    async def _begin(self, state: PilotedState, fed: Federation) -> Any:
        sampler = Briefed.model_construct(knowledge=state.knowledge)
        return await self.method.model_copy(update={"sampler": sampler}).init(fed)

    async def _rehearse(self, state: PilotedState, fed: Federation) -> None:
        """Run the pilots on a copy of the federation that has draws of its own, and whose tables are thrown away."""
        rehearsal = fed.oracle.rehearsal("pilots")
        scratch = Federation(rehearsal)
        try:
            while await self._pilot_round(state, scratch):
                rehearsal.close_round(state.x)
        except RunEnded:
            pass  # A fleet that stalls the pilots stalls the run too, which then reports it.
        state.x = fed.model.x

    async def _pilot_round(self, state: PilotedState, fed: Federation) -> bool:
        """Make the next round of the pilots, unless both are over."""
        pilots = state.pilots
        if not pilots or await self._is_over(pilots[-1], state, fed):
            if len(pilots) == 2:
                return False
            fed.rewind(state.start, 0)
            state.knowledge.piloting = True
            state.knowledge.distribution = ClientDistribution.of(fed, fed.shares if pilots else np.ones(fed.clients))
            initial = pilots[0].losses[0] if pilots else await self._loss(state, fed)
            pilots.append(Pilot(await self._begin(state, fed), fed.model, {0: initial}))
        pilot = pilots[-1]
        pilot.state, pilot.rounds = await self.method.step(pilot.state, fed), pilot.rounds + 1
        state.x = pilot.state.x
        return True

    async def _is_over(self, pilot: Pilot, state: PilotedState, fed: Federation) -> bool:
        """Take the model that the pilot's last round made, and measure its loss if that is due."""
        sampler, rounds, pilot.model = self.sampler, pilot.rounds, fed.model
        most = sampler.pilot_rounds or (ROUNDS_WITH_LOSSES if sampler.losses else DEFAULT_ROUNDS[sampler.pilots])
        # A poll can take as long as a round, so charged pilots have one only when their rounds have doubled.
        if sampler.pilots == "free" or rounds == most or (rounds > 1 and rounds.bit_count() == 1):
            pilot.losses[rounds] = await self._loss(state, fed)
        return rounds == most or (sampler.losses is not None and pilot.loss <= min(sampler.losses))

    async def _loss(self, state: PilotedState, fed: Federation) -> float:
        """The model's training loss; infinite if it cannot be had."""
        loss = await (fed.oracle.train_loss() if self.sampler.pilots == "free" else self._poll(state, fed))
        return float(loss) if np.isfinite(loss) else np.inf

    async def _poll(self, state: PilotedState, fed: Federation) -> float:
        """Estimate the training loss from one cohort, drawn by data share. Keeping it makes the polls comparable."""
        method = self.method
        if state.panel is None or not fed.is_available(state.panel.clients).any():
            state.panel = ClientDistribution.of(fed, fed.shares).draw(fed, method.cohort, replacement=False)
        # A poll reads no more rows than a job does, and waits no longer.
        rows = (
            None
            if method.local_epochs or method.batch_size == "full"
            else method.batch_size * (method.local_steps or 1)
        )
        deadline = method.deadline.seconds(fed.round, []) if getattr(method, "deadline", None) else None
        if state.panel.expected is None or not (replies := await poll(fed, state.panel, rows, deadline)):
            return np.nan
        clients = state.panel.clients
        weights = dict(zip(clients.tolist(), fed.shares[clients] / state.panel.expected, strict=True))
        return np.average([reply.loss for reply in replies], weights=[weights[reply.client] for reply in replies])

    def _conclude(self, state: PilotedState, fed: Federation) -> None:
        knowledge, held = state.knowledge, fed.shares > 0
        lowest = max((min(pilot.losses.values()) for pilot in state.pilots), default=np.inf)
        if len(state.pilots) == 2 and lowest < (initial := state.pilots[0].losses[0]) < np.inf:
            goals = np.array(self.sampler.losses or np.linspace((initial + lowest) / 2, lowest, RACED_LOSSES))
            uniform, weighted = (pilot.rounds_to(goals) for pilot in state.pilots)
            each = optimal.estimate_c(fed.shares[held], knowledge.record["grad_norm"].filled()[held], uniform, weighted)
            fed.record("pilots", loss=goals, uniform_rounds=uniform, weighted_rounds=weighted, c=each)
            knowledge.c = guard.pooled(each, self.sampler.guard)
        knowledge.piloting, knowledge.distribution, state.pilots = False, None, []
