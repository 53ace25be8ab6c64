"""Scoring a method that measures its own model, in whichever rounds it likes."""

from collections.abc import Callable, Mapping
from typing import Any

from fedsim_des.algorithms.algorithm import Algorithm
from fedsim_des.core.errors import unknown
from fedsim_des.federation.budget import Totals
from fedsim_des.federation.records import Model
from fedsim_des.federation.simulation import Simulation
from fedsim_des.study.planning.setup import Setup
from fedsim_des.study.scoring.grid import Position
from fedsim_des.study.scoring.scorer import Scorer


class _EveryRound:
    def due(self, last: Position, now: Position) -> bool:
        return True


class ReportedScorer(Scorer):
    """`reported` gives the metrics of the latest round. One that it lacks is missing from that round's row."""

    def __init__(
        self, setup: Setup, simulation: Simulation, method: Algorithm, reported: Callable[[], Mapping[str, float]]
    ) -> None:
        super().__init__(setup, simulation, method)
        self.reported, self._seen = reported, set[str]()
        if not setup.scenario.evaluate.every:
            self.grid = _EveryRound()  # type: ignore[assignment]

    async def observe(self, totals: Totals, model: Model, progress: float) -> None:
        self._seen |= self.reported().keys()
        await super().observe(totals, model, progress)

    async def write_row(self, last: bool = False) -> None:
        """The run's last row is also the moment to tell a target that was missed from one that was never measured."""
        await super().write_row(last)
        unmeasured = self.target and self.target.metric not in self._seen and self.target.metric
        if last and unmeasured and self.scores.position.totals.rounds:
            raise LookupError(
                f"the method never reported the target's metric: {unknown('metric', unmeasured, self._seen)}"
            )

    async def _evaluate(self, metrics: tuple[str, ...]) -> dict[str, Any]:
        return {name: self.reported().get(name) for name in metrics}

    async def _track_target(self) -> None:
        """A round without the metric neither adds to a streak nor breaks it."""
        if self.target and self.target.metric in self.reported():
            await super()._track_target()

    def _check_divergence(self, values: dict[str, Any]) -> None:
        known = {name: value for name, value in values.items() if value is not None}
        self.scores.first = known | {name: value for name, value in self.scores.first.items() if value is not None}
        super()._check_divergence(known)

    def _watch_plateau(self, values: dict[str, Any]) -> None:
        """Such a method ends by itself."""
