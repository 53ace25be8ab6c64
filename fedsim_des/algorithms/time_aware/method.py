"""The method: its options, and what it does with each reply."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np
from pydantic import model_validator

from fedsim_des.algorithms.algorithm import State, check_cohort, ever_contacted
from fedsim_des.algorithms.shared import local
from fedsim_des.algorithms.shared.asynchronous import next_reply
from fedsim_des.algorithms.shared.variates import Variates, without_second_feedback
from fedsim_des.algorithms.time_aware.absentees import Absentees
from fedsim_des.algorithms.time_aware.scheduler import Measures, Scheduler, Sent
from fedsim_des.core.errors import InputError
from fedsim_des.core.options import Count
from fedsim_des.core.work import Descend, Statistic, Vector
from fedsim_des.federation.combiners import Sum
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Reply
from fedsim_des.federation.setting import Setting
from fedsim_des.samplers.record import ClientRecord

Part = Literal[
    "correction",
    "fading",
    "folding",
    "restarts",
    "capping",
    "times",
    "importance",
    "damping",
    "cancelling",
    "averaging",
]
RECENCY = 8
"""The model is a mean of the iterates, with round r weighted by about r to this power."""
LEASH = 1.5
"""A corrected job that moves this many times as far as a plain one is discarded, and its client starts afresh."""
MOST_PULL = 2
"""The rate is cut, by half at most, if the typical correction would move a client further than this many plain jobs."""
REVIEWS = 4
"""The stored gradients that are weighed anew for each reply."""
LOSS: frozenset[Statistic] = frozenset({"loss"})


@dataclass
class TimeAwareState(State):
    z: Vector
    """The iterate, which every reply moves. The model `x` is its average."""
    variates: Variates
    scheduler: Scheduler
    absentees: Absentees
    replies: int = 0


class TimeAware(local.LocalTraining, kind="time_aware"):
    """Asynchronous SCAFFOLD (Karimireddy et al. 2020) at FedAvg's traffic, with turns given by worth and speed.

    Client i keeps c_i, its mean gradient in its last job; the server keeps a copy, and c, their weighted mean
    over the clients that have replied or are online. There, an absent client's c_i fades as the model moves along it.
    A free place goes to a client drawn in proportion to `p_i G_i / sqrt(t_i)`. It is sent one vector,
    `s = z - (steps - 1) lr c`, repeats `y -= lr (grad f_i(y) - c_i)` from there, and returns y. With c as it was then,

        z += (y - s - steps lr c) / max(cohort, mean lag),      c_i -= (y - s) / (steps lr).

    Nothing moves only if each c_i is `grad f_i(z)` and c is 0: at a stationary point of the true objective, however
    uneven the turns. A round is `cohort` replies, and ends by folding z into the model, a running average.
    """

    applies_replies_alone = True

    cohort: Count
    """How many clients work at once, as far as they are online."""
    without: tuple[Part, ...] = ()
    """Parts of the method to leave out, for ablations."""

    def check(self, setting: Setting) -> None:
        super().check(setting)
        check_cohort(self.cohort, setting, one_contact=False)
        local.check_move_shows_gradient(self.optimizer, "use `sgd` without `clip`")
        if not isinstance(self.seams().combiner, Sum):
            raise InputError("time_aware keeps a running sum of its replies, so it takes no other", ("combine",))

    @model_validator(mode="after")
    def _one_feedback(self) -> Self:
        return without_second_feedback(self) if self._has("correction") else self

    @classmethod
    def inherits(cls, key: str, own: Mapping[str, Any], defaults: Mapping[str, Any]) -> bool:
        return local.move_shows_gradient(defaults[key]) if key == "optimizer" else super().inherits(key, own, defaults)

    def reads_numbers(self) -> bool:
        return self._has("importance") or (self._has("restarts") and self.compression is not None)

    def vectors_held(self, setting: Setting) -> int:
        return 8 * self.cohort + ever_contacted(self.cohort, setting)

    async def init(self, fed: Federation) -> TimeAwareState:
        x = fed.model.x
        absentees = Absentees(0 * x, asks_loss=self._has("fading") and not fed.all_available)
        return TimeAwareState(x, x, Variates.filled(0 * x), Scheduler(ClientRecord(fed.clients)), absentees)

    async def step(self, state: TimeAwareState, fed: Federation) -> TimeAwareState:
        scheduler = state.scheduler
        scheduler.take_census(fed)
        if self._has("fading") and len(state.z):
            state.absentees.review(fed, state.variates, scheduler, state.z, REVIEWS * self.cohort)
        job, lost = partial(self._job, state, fed), partial(scheduler.note_lost, fed)
        choose = partial(scheduler.draw, fed, self._has("times"), self._has("importance"))
        overdue = partial(scheduler.first_overdue, self.cohort) if self._has("cancelling") else None
        while state.replies < (fed.round + 1) * self.cohort:
            reply = await next_reply(fed, self.cohort, job, choose, lost, overdue)
            await fed.use([reply], ahead=True)
            self._apply(state, fed, reply, scheduler.sent.pop(reply.client))
        newest = (RECENCY + 1) / (RECENCY + 1 + fed.round) if self._has("averaging") else 1
        return replace(state, x=state.x + newest * (state.z - state.x))

    def _job(self, state: TimeAwareState, fed: Federation, client: int) -> Descend:
        work, c = self._descent(state, fed, client), self._mean_variate(state, fed, client)
        # SCAFFOLD adds c at every step. Here the server adds it: for the last step afterwards, for the others before.
        if self._has("folding"):
            origin = state.z + work.lr * c
            work.start = origin - local.effective_steps(self.optimizer, work.steps) * work.lr * c
        else:
            origin, work.shift = state.z, c
        work.own_shift = -state.variates[client]
        state.scheduler.sent[client] = Sent(origin, fed.now, state.replies)
        return work

    def _apply(self, state: TimeAwareState, fed: Federation, reply: Reply, sent: Sent) -> None:
        reach = self._plain_reach(state, reply)
        if reach is None:
            state.absentees.renew(fed, state.variates, reply.client, state.variates.blank, sent.origin, None)
            del state.variates.rows[reply.client]
            fed.discard(reply)
            return
        importance, pull = self._renew_variate(state, fed, reply, sent)
        state.replies += 1
        measures = Measures(reply.duration, importance, state.replies - sent.replies, reach, pull)
        state.scheduler.note(fed, reply.client, measures)
        # A delayed correction overshoots unless z takes at most one whole step while the average share is out.
        weight = 1 / max(self.cohort, state.scheduler.typical.lag * self._has("damping"))
        state.z = state.z + fed.aggregate([reply], [weight], [reply.x - sent.origin])

    def _descent(self, state: TimeAwareState, fed: Federation, client: int) -> Descend:
        statistics, usual = LOSS if state.absentees.asks_loss else frozenset(), state.scheduler.typical
        work = local.descent_of(self.descent(fed, state.z, statistics=statistics), client)
        # Corrections hold clients where their losses curve most, and there a rate that FedAvg bears can be too high.
        if usual.reach and self._has("capping"):
            work.lr = min(work.lr, max(work.lr / 2, MOST_PULL * usual.reach / usual.pull))
        return work

    def _mean_variate(self, state: TimeAwareState, fed: Federation, client: int) -> Vector:
        """c. Counted as zeros, the clients that cannot be asked would shrink every step to the others' share."""
        counted = max(state.scheduler.share_in_reach - state.absentees.share, float(fed.shares[client]))
        return (state.variates.mean - state.absentees.excess) / counted

    def _plain_reach(self, state: TimeAwareState, reply: Reply) -> float | None:
        """How far this client moves without a correction. None if its correction has thrown it much further: on a
        loss that is not convex, c_i can push its client uphill, grow from that, and push harder."""
        moved = float(np.linalg.norm(reply.update))
        if reply.client not in state.variates.rows:
            return moved
        reach = state.scheduler.of("reach").item(reply.client)
        held = moved <= LEASH * max(reach, state.scheduler.typical.reach)
        return reach if held or not self._has("restarts") else None

    def _renew_variate(self, state: TimeAwareState, fed: Federation, reply: Reply, sent: Sent) -> tuple[float, float]:
        """Make c_i the job's mean gradient. Gives the client's importance and pull."""
        work, old, importance = reply.work, state.variates[reply.client], 0.0
        assert isinstance(work, Descend)
        steps = local.effective_steps(self.optimizer, work.steps)
        if work.lr:
            gradient = -reply.update / (steps * work.lr) + (old if work.shift is None else old - work.shift)
            importance = float(np.linalg.norm(gradient - old))
            if self._has("correction"):
                state.absentees.renew(fed, state.variates, reply.client, gradient, sent.origin, reply.numbers.loss)
        return importance, steps * float(np.linalg.norm(state.variates[reply.client]))

    def _has(self, part: Part) -> bool:
        return part not in self.without
