"""Scoring a run's models: rows of metrics on a grid, and the target at every round, whatever the grid."""

import math
from dataclasses import dataclass, field
from typing import Any

from fedsim_des.algorithms.algorithm import Algorithm
from fedsim_des.federation.budget import Totals
from fedsim_des.federation.records import Model, RunEnded
from fedsim_des.federation.requests import Score
from fedsim_des.federation.simulation import Simulation
from fedsim_des.study.planning.setup import SECANTS, Setup
from fedsim_des.study.scoring.clients import ClientScores
from fedsim_des.study.scoring.grid import Geometric, Position, Regular
from fedsim_des.study.scoring.screen import Screen, Subsample
from fedsim_des.study.scoring.secants import Stepped, secants

BLOW_UP = 1e8
"""A loss or gradient norm this many times its first value, and above this, counts as diverged."""


@dataclass
class Scores:
    """What a scorer remembers between rounds."""

    model: Model
    position: Position
    """That of `model`, the latest."""
    values: dict[str, Any] = field(default_factory=dict)
    """The metrics of it that are known so far."""
    last_row: Position | None = None
    first: dict[str, float] = field(default_factory=dict)
    sample: Subsample | None = None
    streak: int = 0
    streak_start: Totals | None = None
    reached: Totals | None = None
    best: float = math.inf
    best_round: int = 0
    clients_round: int = -1
    """The last round that has its rows of `client_metrics`."""


class Scorer:
    def __init__(self, setup: Setup, simulation: Simulation, method: Algorithm) -> None:
        self.simulation, self.is_baseline = simulation, method.is_baseline
        self.instance, self.seed, self.rows, self.metrics = (
            simulation.instance,
            simulation.seed,
            simulation.rows,
            setup.metrics,
        )
        self.needs_step = any(name in SECANTS for name in self.metrics)
        every, self.stop = setup.scenario.evaluate.every, simulation.setting.stop
        scored = self.instance if self.metrics else None
        self.grid = (
            Regular(every) if every else Geometric.of(scored, setup.setting.layout.size, not self.stop.at_target)
        )
        self.target = setup.scenario.target if self.metrics else None
        self.screen = None
        if self.target and scored and not simulation.seams.has_client_models:
            self.screen = Screen.of(self.target, scored, self.seed)
        self.clients = ClientScores(self.metrics, setup.known_metrics, simulation, method.usual_job)
        tabled = scored and scored.test and scored.task != "quadratic" and self.clients.columns
        self.client_rows = setup.scenario.evaluate.clients if tabled else "never"
        self.scores = Scores(simulation.model, Position(simulation.totals(), 0.0, 0))

    async def observe(self, totals: Totals, model: Model, progress: float) -> None:
        """Take the model that a round has made, or the first."""
        scores, grid = self.scores, self.grid
        position = Position(totals, progress, self.simulation.samples_used)
        due = scores.last_row is None or grid.due(scores.last_row, position)
        try:
            if due and scores.last_row and isinstance(grid, Geometric):
                # The model before is the last within reach of a row, and may have stood through a long wait.
                await self.write_row()
                due = grid.due(scores.last_row, position)
        finally:
            if self.needs_step and totals.rounds:
                model = Stepped(model.x, model.buffers, before=scores.model.x)
            scores.model, scores.position, scores.values = model, position, {}
            self.simulation.remember_totals()
        if due:
            await self.write_row()
        if self.target and not scores.reached:
            await self._track_target()

    async def write_row(self, last: bool = False) -> None:
        """Give the latest model its row of metrics, unless it has one. With `last`, the run has ended."""
        scores = self.scores
        if self.client_rows == "always" or (self.client_rows == "last" and (last or scores.position.progress >= 1)):
            await self._write_clients(keep=last or self.client_rows == "always")
        if scores.last_row and scores.last_row.totals.rounds == scores.position.totals.rounds:
            return
        scores.last_row = scores.position
        values = await self._evaluate(self.metrics)
        scores.first = scores.first or values
        self.rows.standard["metrics"].append((self.seed, *self.shown(self._totals()), *values.values()))
        self._check_divergence(values)
        self._watch_plateau(values)

    def shown(self, totals: Totals) -> tuple[Any, ...]:
        """A baseline spends nothing, and zeros would make it the quickest and the cheapest."""
        return (totals.rounds, *[None] * (len(totals) - 1)) if self.is_baseline else totals

    async def _write_clients(self, keep: bool) -> None:
        """Without `keep` they are only scored, in the same pass as the row that is likely to be the last."""
        scores, rounds = self.scores, self.scores.position.totals.rounds
        if scores.clients_round < rounds:
            found = await self._evaluate((*self.metrics, *self.clients.columns))
            if keep:
                scores.clients_round = rounds
                self.clients.write(rounds, self.shown(scores.position.totals)[1], found)

    def _watch_plateau(self, values: dict[str, float]) -> None:
        if self.target and not self.stop.budgets() and not self.target.met(value := values[self.target.metric]):
            self._check_plateau(self.scores.position.totals.rounds, -value if self.target.rises else value)

    def _totals(self) -> Totals:
        """The latest model's. Summing over many jobs in flight is put off until it is needed."""
        totals = self.scores.position.totals
        return self.simulation.remembered_totals() if math.isnan(totals.bytes) else totals

    async def _evaluate(self, metrics: tuple[str, ...]) -> dict[str, Any]:
        """These metrics of the latest model, on every row."""
        scores, model = self.scores, self.scores.model
        missing = [name for name in metrics if name not in scores.values]
        if self.instance is None or not missing:
            return {name: scores.values[name] for name in metrics}
        asked = [name for name in missing if name not in SECANTS]
        screen = self.screen if self.target and self.target.metric in asked and not scores.reached else None
        found: dict[str, Any] = {}
        if asked:
            round_before = scores.position.totals.rounds < self.simulation.rounds
            sources = dict.fromkeys([*map(self.clients.source, asked), *([screen.asked] if screen else [])])
            (found,) = await Score([self.simulation.scored(model, round_before)], tuple(sources))
            found |= {name: self.clients.value(name, found) for name in asked}
        if screen:
            scores.sample = screen.draw(found.pop(screen.asked), scores.position.totals.rounds)
        if len(asked) < len(missing):
            found |= await secants(self.instance, self.seed, model)
        scores.values |= found
        return {name: scores.values[name] for name in metrics}

    async def _meets_target(self) -> bool:
        scores, target = self.scores, self.target
        assert target is not None
        sample = None if scores.values else scores.sample
        if self.screen and sample and await self.screen.rules_out(scores.model, sample):
            return False
        return target.met((await self._evaluate((target.metric,)))[target.metric])

    async def _track_target(self) -> None:
        scores, target = self.scores, self.target
        assert target is not None
        scores.streak = scores.streak + 1 if await self._meets_target() else 0
        if scores.streak == 1:
            scores.streak_start = self._totals()
        if scores.streak and isinstance(self.grid, Geometric):
            await self.write_row()
        if scores.streak >= target.sustain:
            scores.reached, scores.sample = scores.streak_start, None
            if self.stop.at_target:
                raise RunEnded("target", "target reached")

    def _check_divergence(self, values: dict[str, float]) -> None:
        for name, value in values.items():
            watched = name.endswith("_loss") or name in ("objective", "grad_norm")
            if watched and not value <= BLOW_UP * max(1.0, abs(self.scores.first[name])):
                raise RunEnded("diverged", f"{name} reached {value:.3g}; try a smaller learning rate")

    def _check_plateau(self, rounds: int, value: float) -> None:
        """With no budget, a target out of reach would keep the run going for ever."""
        scores = self.scores
        if value + 1e-3 * abs(value) < scores.best:
            scores.best, scores.best_round = value, rounds
        elif rounds > max(1000, 2 * scores.best_round):
            raise RunEnded("stalled", f"no nearer the target since round {scores.best_round}, and `stop` has no budget")
