"""The runner's side of a run: what makes, closes, measures and saves it. An algorithm sees only its `Federation`."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedsim_des.core.errors import InputError
from fedsim_des.core.stored import BASES, INSTANCES
from fedsim_des.core.streams import stream
from fedsim_des.core.tables import BACKHAUL, COLUMNS
from fedsim_des.core.units import NS, ticks
from fedsim_des.core.work import Buffers, Declared, Descend, Fetch, Gradient, Loss, Result, Vector
from fedsim_des.engine.client_models import ClientModels
from fedsim_des.engine.task import Task
from fedsim_des.federation import messages
from fedsim_des.federation.attackers import Attackers, AttackState
from fedsim_des.federation.budget import Totals
from fedsim_des.federation.combiners import Sum, Weighed, weighted_sum
from fedsim_des.federation.exchange import Exchange
from fedsim_des.federation.ledger import Rows
from fedsim_des.federation.personal import Personal, travelling
from fedsim_des.federation.pipeline import Pipeline, PipelineState, Seams
from fedsim_des.federation.records import Ids, Model, Reply
from fedsim_des.federation.requests import Compute
from fedsim_des.federation.sealed import SealedSums
from fedsim_des.federation.setting import Setting
from fedsim_des.problems.instance import Instance
from fedsim_des.world.fleet import Fleet
from fedsim_des.world.world import World

UNKNOWN_ROWS = 10**9
"""A client's sample count when there is no data, so that every minibatch is whole."""
_FOLDERS = ("models", "checkpoints", "trials", "tuning", "export", INSTANCES, BASES)


@dataclass
class ServerState:
    model: Model
    rewound: int = 0
    """Rounds whose updates the model does not descend from."""
    streams: dict[str, np.random.Generator] = field(default_factory=dict)
    combiner: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Its state for each quantity that has been combined."""
    attack: AttackState = field(default_factory=AttackState)
    buffer_mixing: float = 1.0
    """How far the open round moves the buffers towards its replies'."""
    next_buffers: Buffers = None
    """The buffers after the open round, where they do not follow from its replies alone."""
    edges: dict[int, tuple["ServerState", PipelineState]] = field(default_factory=dict)
    """What each edge server remembers."""


class Simulation:
    def __init__(
        self,
        setting: Setting,
        seams: Seams,
        fleet: Fleet,
        instance: Instance | None,
        model: Model,
        seed: int,
        rows: Rows,
    ) -> None:
        self.whole_setting, setting = setting, travelling(setting, seams.personal)
        """With the personal tensors, which `setting` and `model` lack."""
        self.personal: Personal | None = None
        if seams.personal and len(model.x):
            self.personal = Personal(seams.personal, self.whole_setting.layout, model)
            model = self.personal.shared
        self.setting, self.seams, self.fleet, self.instance = setting, seams, fleet, instance
        self.seed, self.rows, self.state = seed, rows, ServerState(model)
        clients = setting.clients
        self.samples: Ids = instance.samples if instance else np.full(clients, UNKNOWN_ROWS)
        self.shares: NDArray[np.float64] = instance.shares if instance else np.full(clients, 1 / clients)
        self._attackers = Attackers(fleet, None if setting.timing_only else instance, seed, seams)
        self._world = World(fleet, setting.server, seed, self.whole_setting.payload)
        self._pipeline = Pipeline(seams, setting, seed)
        self.exchange = Exchange(setting, self._world, self._pipeline, self.samples, self.shares, seed, rows)
        self.sums = SealedSums(seams, setting, self._world.always_online, self.rng) if seams.sealed else None
        self.mechanism = self.sums.mechanism if self.sums else None

    @property
    def model(self) -> Model:
        return self.state.model

    @property
    def whole_model(self) -> Model:
        """That of a client which has not trained."""
        return Model(*self.personal.joined(self.model)) if self.personal else self.model

    def scored(self, model: Model, round_before: bool = False, adapted: bool = True) -> tuple[Instance, Any, Buffers]:
        """What to evaluate for the server's model of the last round, or the one before: each client's own, if any."""
        assert self.instance
        models = self.personal.models(model, round_before) if self.personal else None
        if adapted and (fine_tune := self.seams.fine_tune):
            models = models or ClientModels(model.x, model.buffers, (), lambda _: (model.x, model.buffers))
            models = fine_tune.applied(models, self.instance, self.seed)
        return (self.instance, model.x, model.buffers) if models is None else (self.instance, models, None)

    @property
    def rounds(self) -> int:
        """Those that have closed, whether or not the model descends from them."""
        return self.exchange.state.round

    @property
    def samples_used(self) -> int:
        return self.exchange.state.ledger.samples_used

    def branch(self, seams: Seams, state: ServerState, channels: PipelineState | None = None) -> "Simulation":
        """The same run, with one clock and one ledger, for a server with these seams and this memory."""
        branch, pipeline = copy(self), Pipeline(replace(seams, backhaul=None), self.setting, self.seed)
        pipeline.state = channels or self._pipeline.state
        branch.seams, branch.state, branch.exchange = seams, state, copy(self.exchange)
        branch._pipeline = branch.exchange.pipeline = pipeline
        return branch

    def rng(self, purpose: str) -> np.random.Generator:
        streams = self.state.streams
        if purpose not in streams:
            streams[purpose] = stream(self.seed, "server " + purpose, self.rounds)
        return streams[purpose]

    def record(self, table: str, columns: dict[str, ArrayLike]) -> None:
        if not (table.isascii() and table.isidentifier()) or table.lower() in (*COLUMNS, BACKHAUL, *_FOLDERS):
            raise ValueError(f"'{table}' cannot name a table: use letters, digits and _, and not a built-in name")
        block = {"seed": self.seed, "round": self.rounds, "time": self._world.now / NS}
        self.rows.extra[table].append(block | {name: np.array(value) for name, value in columns.items()})

    async def use(self, replies: list[Reply], ahead: Iterable[Reply] = ()) -> None:
        """If any numbers are missing, those of the jobs `ahead` are computed in the same batch."""
        fresh = self.exchange.mark_used(replies)
        if todo := [reply for reply in fresh if reply.result is None]:
            # With personal tensors, a job in flight may have to wait for its client's last one to be used.
            if not (self.setting.timing_only or self.sums or self.personal):
                todo += [reply for reply in ahead if reply.result is None]
            await self._compute(todo)
        if self._attackers.forges:
            self._attackers.forge(fresh, self.state.attack)
        if self._pipeline.has_channels:
            for reply in fresh:
                reply.result = self._pipeline.upload(reply)
        if self.sums:
            for reply in fresh:
                reply.sealed, reply.result = reply.result, None

    def sealed_sum(self, replies: Sequence[Reply], weights: list[float]) -> Vector:
        assert self.sums
        total = self.sums.total(replies, weights, self.model)
        if mechanism := self.mechanism:
            self.exchange.state.ledger.epsilon = mechanism.state.epsilon
            if row := mechanism.news():
                self.record("privacy", row)
        return total

    def combine(self, vectors: Iterable[Vector], weights: Sequence[float], name: str) -> Weighed:
        state, combiner = self.state.combiner.setdefault(name, {}), self.seams.combiner
        if not (len(weights) and len(self.model.x)):
            # Without numbers, only a sum's effective weights are known.
            known = weights if isinstance(combiner, Sum) else [np.nan] * len(weights)
            return Weighed(np.zeros_like(self.model.x), known)
        return (combiner.for_buffers() if name == "buffers" else combiner).weigh(vectors, weights, state)

    def close_round(self, x: Vector) -> None:
        """Make `x` the server's model."""
        state, pipeline = self.state, self._pipeline.state
        used = [reply for reply in self.exchange.state.settled if reply.outcome == "used"]
        if not state.combiner and not isinstance(self.seams.combiner, Sum):
            _refuse_if_combined_apart(used)
        if seconds := self.setting.server.aggregation_time * bool(used) + pipeline.server_seconds:
            self.exchange.sleep(self._world.now + ticks(seconds))
        buffers = self.model.buffers if self.mechanism else self.next_buffers(used)
        if self.personal and not self.personal.state.descended and used and not np.array_equal(x, self.model.x):
            self.personal.check_trained()
        state.model = Model(x, self.sums.close_round(buffers, state.buffer_mixing) if self.sums else buffers)
        if self.personal:
            self.personal.close_round()
        self.exchange.close_round()
        state.streams.clear()
        state.buffer_mixing, state.next_buffers, pipeline.server_seconds = 1.0, None, 0.0

    def rewind(self, model: Model, round: int) -> None:
        self.state.model, self.state.rewound = model, self.rounds - round
        # What the channels still owe belongs to the models that are given up.
        self._pipeline.state = PipelineState()

    def totals(self, quick: bool = False) -> Totals:
        return self.exchange.totals(quick)

    def remember_totals(self) -> None:
        self.exchange.remember_totals()

    def remembered_totals(self) -> Totals:
        return self.exchange.remembered_totals()

    def progress(self, totals: Totals) -> float:
        return self.exchange.progress(totals)

    def check_end(self, totals: Totals, progress: float) -> None:
        """Raise `RunEnded` if a budget is spent, or never will be. Replies that came as time ran out still count."""
        self.exchange.check_budgets(totals, ignore="time" if self.exchange.news_waiting else "")
        self.exchange.check_progress(progress)

    def close(self) -> tuple[Totals, float | None]:
        """End the run. Gives its totals, and the time average of the number of busy clients."""
        self.exchange.close_run()
        totals = self.totals()
        return totals, self.exchange.state.ledger.busy_ticks / NS / totals.time if totals.time else None

    def snapshot(self) -> tuple[Any, ...]:
        """All that `restore` needs. It is only valid between rounds."""
        privacy, personal = (part and part.state for part in (self.mechanism, self.personal))
        return self.state, self._pipeline.state, self.exchange.snapshot(), privacy, personal

    def restore(self, snapshot: tuple[Any, ...]) -> None:
        self.state, self._pipeline.state, exchange, privacy, personal = snapshot
        if self.personal:
            self.personal.state = personal
        if self.mechanism:
            self.mechanism.state = privacy
        self.exchange.restore(exchange)

    def next_buffers(self, used: list[Reply]) -> Buffers:
        """Running statistics get convex weights, outside any importance weight or server optimiser."""
        buffers, state = self.model.buffers, self.state
        if buffers is None or state.next_buffers is not None:
            return state.next_buffers
        trained = [(r.client, own) for r in used if (own := (r.sealed or r.numbers).buffers) is not None]
        if not trained:
            return buffers
        shares = self.shares[[client for client, _ in trained]]
        theirs: Any = self.combine([own for _, own in trained], (shares / shares.sum()).tolist(), "buffers").vector
        return theirs if state.buffer_mixing == 1 else buffers + state.buffer_mixing * (theirs - buffers)

    async def _compute(self, replies: list[Reply]) -> None:
        if self.setting.timing_only:
            nothing = self.model.x.copy()
            for reply in replies:
                reply.result = Result(nothing, (nothing,) * messages.counts(reply.work)[1])
            return
        for reply in replies:
            if type(reply.work) is Fetch:
                reply.result = Result(gradients=(reply.work.vector,))
        if replies := [reply for reply in replies if reply.result is None]:
            if self.personal:  # A client's later job starts from what its earlier one left.
                replies.sort(key=lambda reply: reply.job.id)
            compute: Any = self.personal.compute if self.personal else Compute
            for reply, result in zip(replies, await compute([self._task(reply) for reply in replies]), strict=True):
                if type(reply.work) is Gradient and reply.work.mix:
                    result.gradients = (weighted_sum(result.gradients, reply.work.mix),)
                reply.result = result

    def _task(self, reply: Reply) -> Task:
        assert self._attackers.training is not None
        work, buffers = (reply.download.work, reply.download.buffers) if reply.download else (reply.work, reply.buffers)
        job = reply.job
        if isinstance(work, Descend):
            if work.own_shift is not None:
                shift = work.own_shift if work.shift is None else work.shift + work.own_shift
                work = replace(work, shift=shift, own_shift=None)
            if job.finish_by is not None:
                other_calls = work.passes(self.samples[job.client])[0] - work.steps
                work = replace(work, steps=max(0, int(job.steps - other_calls)))
        assert not isinstance(work, Fetch | Declared)
        # Only `Reply` itself can read a patch.
        patch = not (self._pipeline.has_channels or self._attackers.forges or self.sums or self.personal)
        return Task(self._attackers.training, self.seed, job.client, job.number, work, buffers, takes_patch=patch)


def _refuse_if_combined_apart(used: list[Reply]) -> None:
    if any(not isinstance(reply.work, Loss) for reply in used):
        raise InputError(
            "`combine` would have no effect, as this method adds up its replies itself: "
            "have it call `fed.aggregate(replies, weights)`, or leave the key out"
        )
