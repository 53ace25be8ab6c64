"""One method on one seed, a round at a time."""

import traceback
from typing import Any

import numpy as np

from fedsim_des.algorithms.algorithm import Algorithm
from fedsim_des.core.errors import InputError
from fedsim_des.core.options import own_components
from fedsim_des.core.usercode import reseed_globals
from fedsim_des.federation.budget import Totals
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.ledger import Rows
from fedsim_des.federation.records import Model, RunEnded
from fedsim_des.federation.simulation import Simulation
from fedsim_des.problems.instance import Instance
from fedsim_des.study.executing.rehearsal import noise_for_epsilon
from fedsim_des.study.planning.setup import Setup
from fedsim_des.study.scoring.reported import ReportedScorer
from fedsim_des.study.scoring.scorer import Scorer
from fedsim_des.world.fleet import Fleet


class Run:
    def __init__(
        self, setup: Setup, method: Algorithm, seed: int, fleet: Fleet, data: Instance | None, model: Model, rows: Rows
    ) -> None:
        self.method, self.seed = method.as_run(), seed
        self.simulation = Simulation(method.setting_for(setup.setting), method.seams(), fleet, data, model, seed, rows)
        self.fed = Federation(self.simulation)
        self.scorer = (
            ReportedScorer(setup, self.simulation, method, lambda: self.state.metrics if self.state else {})
            if method.self_contained
            else Scorer(setup, self.simulation, method)
        )
        self.options = method
        self.own_model: dict[str, np.ndarray] | None = None
        """A self-contained method's last model, once it has ended."""
        self.runs_own_code = any(map(own_components, (method, *setup.scenario.fleet)))
        self.started = False
        self.state: Any = None
        self.progress = 0.0
        self.row: tuple | None = None
        """Its row of the runs table, once it has ended."""

    async def advance(self) -> None:
        """Make one round, or the start. However the run ends, that is a result and disturbs no other run."""
        if self.runs_own_code:  # It may draw from a global generator, which must then be as repeatable as ours.
            reseed_globals(int(self.fed.rng("global generators").integers(2**32)))
        try:
            try:
                await (self._step() if self.started else self._start())
            except RunEnded as ending:
                self._finish(await self._score_last(ending))
        except InputError:
            raise
        except Exception:
            self._finish(RunEnded("error", traceback.format_exc()))

    def snapshot(self) -> tuple[Any, ...]:
        return self.started, self.state, self.progress, self.row, self.scorer.scores, self.simulation.snapshot()

    def restore(self, snapshot: tuple[Any, ...]) -> None:
        self.started, self.state, self.progress, self.row, self.scorer.scores, simulation = snapshot
        self.simulation.restore(simulation)

    async def _start(self) -> None:
        self.started = True
        if (mechanism := self.simulation.mechanism) and mechanism.state.noise is None:
            mechanism.state.noise = await noise_for_epsilon(self.method, self.simulation)
        if self.options.self_contained:  # Its first metrics come from its start.
            self.state = await self.method.init(self.fed)
            return await self.scorer.observe(self.simulation.totals(), self.fed.model, progress=0.0)
        await self.scorer.observe(self.simulation.totals(), self.fed.model, progress=0.0)
        self.state = await self.method.init(self.fed)

    async def _step(self) -> None:
        fed, simulation = self.fed, self.simulation
        self.state = await self.method.step(self.state, fed)
        if (x := getattr(self.state, "x", None)) is None:
            raise TypeError(f"step must return the next state, with the model as its `x`; it gave {self.state!r:.80}")
        if len(x):
            if x.shape != fed.model.x.shape:
                raise ValueError(f"step returned a model of shape {x.shape}, not {fed.model.x.shape}")
            # A copy, so that a method that updates x in place cannot change a model that awaits evaluation.
            x = x.astype(fed.model.x.dtype)
            if not np.isfinite(x).all():
                raise RunEnded(
                    "diverged", f"the model overflowed in round {fed.round + 1}; try a smaller learning rate"
                )
        simulation.close_round(x)
        totals = simulation.totals(quick=True)
        self.progress = simulation.progress(totals)
        await self.scorer.observe(totals, fed.model, self.progress)
        simulation.check_end(totals, self.progress)

    async def _score_last(self, ending: RunEnded) -> RunEnded:
        try:
            await self.scorer.write_row(last=True)
        except RunEnded as found:
            return found if found.status == "diverged" else ending
        return ending

    def _finish(self, ending: RunEnded) -> None:
        reached, (totals, concurrency) = self.scorer.scores.reached, self.simulation.close()
        status = "target" if reached and ending.status == "budget" else ending.status
        to_target = self.scorer.shown(reached) if reached else (None,) * len(Totals._fields)
        self.row = (self.seed, status, ending.reason, *self.scorer.shown(totals), *to_target, concurrency)
        if self.options.self_contained and self.state:
            self.own_model = self.options.finish(self.state)
        self.state, self.progress = None, 1.0
