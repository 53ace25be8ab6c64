"""The recommended method. docs/time-aware.md gives its sources, an ablation and a league."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from fedsim_des.algorithms.absentees import Absentees
from fedsim_des.algorithms.algorithm import State, check_cohort, ever_contacted
from fedsim_des.algorithms.local import LocalTraining
from fedsim_des.algorithms.table import Table, descent_of
from fedsim_des.algorithms.turns import Measures, Turns
from fedsim_des.core.options import Count
from fedsim_des.core.work import Descend, Statistic, Vector
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Reply
from fedsim_des.federation.setting import Setting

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
LATEST = 1e9
"""A job that would be given up later than this many seconds is never given up."""


@dataclass
class Sent:
    """A job in flight."""

    origin: Vector
    """The point from which its move is measured."""
    time: float
    replies: int
    """How many replies had been applied when it went out."""


@dataclass
class TimeAwareState(State):
    z: Vector
    """The iterate, which every reply moves. The model `x` is its average."""
    variates: Table
    turns: Turns
    absentees: Absentees
    sent: dict[int, Sent] = field(default_factory=dict)
    replies: int = 0


class TimeAware(LocalTraining, kind="time_aware"):
    """Asynchronous SCAFFOLD (Karimireddy et al. 2020) at FedAvg's traffic, with turns given by worth and speed.

    Client i keeps c_i, its mean gradient in its last job; the server keeps a copy, and c, their weighted mean
    over the clients that have replied or are online. There, an absent client's c_i fades as the model moves along it.
    A free place goes to a client drawn in proportion to `p_i G_i / sqrt(t_i)`. It is sent one vector,
    `s = z - (steps - 1) lr c`, repeats `y -= lr (grad f_i(y) - c_i)` from there, and returns y. With c as it was then,

        z += (y - s - steps lr c) / max(cohort, mean lag),      c_i -= (y - s) / (steps lr).

    Nothing moves only if each c_i is `grad f_i(z)` and c is 0: at a stationary point of the true objective, however
    uneven the turns. A round is `cohort` replies, and ends by folding z into the model, a running average.
    """

    cohort: Count
    """How many clients work at once, as far as they are online."""
    without: tuple[Part, ...] = ()
    """Parts of the method to leave out, for ablations."""

    def check(self, setting: Setting) -> None:
        super().check(setting)
        check_cohort(self.cohort, setting, one_contact=False)

    def reads_numbers(self) -> bool:
        return self._has("importance")

    def vectors_held(self, setting: Setting) -> int:
        return 8 * self.cohort + ever_contacted(self.cohort, setting)

    async def init(self, fed: Federation) -> TimeAwareState:
        x = fed.model.x
        absentees = Absentees(0 * x, asks_loss=self._has("fading") and not fed.all_available)
        return TimeAwareState(x, x, Table.filled(0 * x), Turns.blank(fed.clients), absentees)

    async def step(self, state: TimeAwareState, fed: Federation) -> TimeAwareState:
        state.turns.take_census(fed, state.sent)
        if self._has("fading") and len(state.z):
            state.absentees.review(fed, state.variates, state.turns, state.sent, state.z, REVIEWS * self.cohort)
        while state.replies < (fed.round + 1) * self.cohort:
            reply = self._next_reply(state, fed)
            await fed.use([reply], ahead=True)
            self._apply(state, fed, reply)
        newest = (RECENCY + 1) / (RECENCY + 1 + fed.round) if self._has("averaging") else 1
        return replace(state, x=state.x + newest * (state.z - state.x))

    def _assign(self, state: TimeAwareState, fed: Federation, client: int) -> Descend:
        absentees = state.absentees
        work = descent_of(self.descent(fed, state.z, statistics=LOSS if absentees.asks_loss else frozenset()), client)
        own, usual = state.variates[client], state.turns.typical
        # Counted as zeros, the clients that cannot be asked would shrink every step to the others' share.
        counted = max(state.turns.share_in_reach - absentees.share, float(fed.shares[client]))
        c = (state.variates.mean - absentees.excess) / counted
        # Corrections hold clients where their losses curve most, and there a rate that FedAvg bears can be too high.
        if usual.reach and self._has("capping"):
            work = replace(work, lr=min(work.lr, max(work.lr / 2, MOST_PULL * usual.reach / usual.pull)))
        # SCAFFOLD adds c at every step. Here the server adds it: for the last step afterwards, for the others before.
        folded = self._has("folding")
        origin = state.z + work.lr * c if folded else state.z
        state.sent[client] = Sent(origin, fed.now, state.replies)
        if not folded:
            return replace(work, shift=c - own)
        return replace(work, start=origin - work.steps * work.lr * c, shift=-own)

    def _apply(self, state: TimeAwareState, fed: Federation, reply: Reply) -> None:
        work, client, sent = reply.work, reply.client, state.sent.pop(reply.client)
        assert isinstance(work, Descend)
        assert work.shift is not None
        variates, turns, update = state.variates, state.turns, reply.update
        moved, importance = float(np.linalg.norm(update)), 0.0
        reach = turns.of(client).reach if client in variates.rows else moved
        # On a loss that is not convex, c_i can push its client uphill, grow from that, and push harder.
        if client in variates.rows and self._has("restarts") and not moved <= LEASH * max(reach, turns.typical.reach):
            state.absentees.renew(fed, variates, client, variates.blank, sent.origin, None)
            del variates.rows[client]
            reply.outcome = "late"
            return
        if h := work.steps * work.lr:
            gradient = -update / h - work.shift
            importance = float(np.linalg.norm(gradient - variates[client]))
            if self._has("correction"):
                state.absentees.renew(fed, variates, client, gradient, sent.origin, reply.numbers.loss)
        state.replies += 1
        lag, pull = state.replies - sent.replies, work.steps * float(np.linalg.norm(variates[client]))
        turns.note(fed, client, Measures(reply.duration, importance, lag, reach, pull))
        # A delayed correction overshoots unless z takes at most one whole step while the average share is out.
        reply.weight = 1 / max(self.cohort, turns.typical.lag * self._has("damping"))
        state.z = state.z + reply.weight * (reply.x - sent.origin)

    def _next_reply(self, state: TimeAwareState, fed: Federation) -> Reply:
        """Fill the free places, replace jobs that are lost or overdue, and wait for one that arrives."""
        while True:
            if not fed.news_waiting and (vacant := self.cohort - fed.in_flight) and fed.any_available():
                chosen = state.turns.draw(fed, vacant, self._has("times"), self._has("importance"))
                fed.send(chosen, lambda client: self._assign(state, fed, client), down=1 if self._has("folding") else 2)
            client, due = self._first_overdue(state)
            reply = fed.receive(or_online=fed.in_flight < self.cohort, until=due)
            if reply and reply.arrived:
                return reply
            if reply:
                client = reply.client
            elif due is not None and due <= fed.now + 1e-6:  # The clock rounds to nanoseconds.
                fed.cancel(client)
            else:
                continue
            state.turns.lost[client] += fed.now - state.sent.pop(client).time

    def _first_overdue(self, state: TimeAwareState) -> tuple[int, float | None]:
        """The client whose job is next to be given up, and when. The first few replies are no guide to that."""
        if not (state.sent and state.turns.heard >= self.cohort and self._has("cancelling")):
            return -1, None
        clients = np.array(list(state.sent))
        due = state.turns.patience(clients) + [sent.time for sent in state.sent.values()]
        return int(clients[due.argmin()]), float(due.min()) if due.min() < LATEST else None

    def _has(self, part: Part) -> bool:
        return part not in self.without
