"""Which of a run's models are evaluated, and whether they meet the target."""

import math
from dataclasses import dataclass, field

from fedsim_des.federation.budget import ROUNDING, Totals
from fedsim_des.federation.federation import Federation, Model
from fedsim_des.federation.records import RunEnded
from fedsim_des.federation.requests import Score
from fedsim_des.study.secants import SECANTS, Stepped, secants
from fedsim_des.study.setup import Setup

GRID_POINTS = {True: 50, False: 20}
"""The default grid over the budget, for light and for heavy models."""
GROWTH = 1.05
"""Under `at_target` the budget is only a cap, so the default also evaluates whenever the rounds grow by this factor."""
COSTLY = 1e8
"""The rows times parameters from which an evaluation takes long enough to be rationed."""
TRAINED_PER_SCORED, LONGEST_GAP = 4, 1 / 8
"""A point of the default grid then waits for this many samples trained to each row, or this much of the budget."""
BLOW_UP = 1e8
"""A loss or gradient norm this many times its first value, and above this, counts as diverged."""
_TOTAL_OF_UNIT = {"round": "rounds", "s": "time", "cost": "cost"}

Version = tuple[Totals, Model]


@dataclass
class Scores:
    """What a scorer remembers between rounds."""

    latest: Version
    scored_round: int = -1
    next_mark: float = 0.0
    affordable_from: tuple[int, float] = (0, 0.0)
    """The samples trained, or else the progress, at which the default grid may evaluate again."""
    first: dict[str, float] = field(default_factory=dict)
    skipped: list[Version] = field(default_factory=list)
    """Some of the models since the last evaluation, for finding where the target was crossed."""
    stride: int = 1
    streak: int = 0
    streak_start: Totals | None = None
    reached: Totals | None = None
    best: float = math.inf
    best_round: int = 0


class Scorer:
    def __init__(self, setup: Setup, fed: Federation) -> None:
        self.exchange = fed.exchange
        self.instance, self.seed, self.rows, self.metrics = fed.instance, fed.seed, fed.exchange.rows, setup.metrics
        self.of_model = tuple(name for name in self.metrics if name not in SECANTS)
        self.every, self.stop = setup.scenario.evaluate.every, setup.scenario.stop
        self.target = setup.scenario.target if self.metrics else None
        self.points = GRID_POINTS[setup.light]
        self.refines = bool(self.target and self.target.sustain == 1 and self.every is None and not self.stop.at_target)
        self.room = min(32, max(2, 2**22 // setup.setting.parameters))
        splits = [getattr(fed.instance, name, None) for name in ("train", "test", "validation")]
        rows = sum(len(split.rows) for split in splits if split)
        rationed = self.every is None and not self.stop.at_target and rows * setup.setting.parameters > COSTLY
        self.price = TRAINED_PER_SCORED * rows if rationed and self.metrics else 0
        self.scores = Scores((fed.exchange.totals(), fed.model))

    async def observe(self, totals: Totals, model: Model, progress: float) -> None:
        """Take the model that a round has made, and evaluate it if it is the first at or past a point of the grid."""
        scores = self.scores
        if self.of_model != self.metrics:
            model = Stepped(model.x, model.buffers, before=scores.latest[1].x)
        scores.latest = totals, model
        if self.every is None:
            mark = progress * self.points
            grown = self.stop.at_target and totals.rounds >= GROWTH * scores.scored_round
        else:
            mark, grown = getattr(totals, _TOTAL_OF_UNIT[self.every.unit]) / self.every, False
        due = grown or mark * ROUNDING >= scores.next_mark
        scores.next_mark = math.floor(mark * ROUNDING) + 1
        trained = self.exchange.books.ledger.samples_used
        if due and (trained >= scores.affordable_from[0] or progress >= scores.affordable_from[1]):
            scores.affordable_from = trained + self.price, progress + LONGEST_GAP
            await self.score_latest()
        elif self.refines and not scores.reached and totals.rounds % scores.stride == 0:
            scores.skipped.append(self._latest())
            if len(scores.skipped) > self.room:
                scores.stride *= 2
                scores.skipped = [version for version in scores.skipped if version[0].rounds % scores.stride == 0]

    async def score_latest(self) -> None:
        scores, (totals, _) = self.scores, self._latest()
        if totals.rounds == scores.scored_round:
            return
        scores.scored_round = totals.rounds
        values = await self._evaluate(scores.latest)
        scores.first = scores.first or values
        evaluated = [(totals, values)]
        if self.target and self.target.met(values[self.target.metric]):
            evaluated += await self._find_crossing()
        scores.skipped, scores.stride = [], 1
        for when, found in sorted(evaluated, key=lambda row: row[0].rounds):
            self.rows.standard["metrics"].append((self.seed, *when, *found.values()))
            self._check_divergence(found)
            self._track_target(when, found)

    def _latest(self) -> Version:
        """The latest model with all its totals. Summing over many jobs in flight is put off until a row needs it."""
        if math.isnan(self.scores.latest[0].bytes):
            self.scores.latest = self.exchange.totals(), self.scores.latest[1]
        return self.scores.latest

    async def _find_crossing(self) -> list[tuple[Totals, dict[str, float]]]:
        """Bisect the models since the last evaluation, so that the grid does not round the time to target up."""
        assert self.target is not None
        candidates, evaluated = self.scores.skipped, []
        while candidates:
            middle = len(candidates) // 2
            values = await self._evaluate(candidates[middle])
            evaluated.append((candidates[middle][0], values))
            candidates = (
                candidates[:middle] if self.target.met(values[self.target.metric]) else candidates[middle + 1 :]
            )
        return evaluated

    async def _evaluate(self, version: Version) -> dict[str, float]:
        if self.instance is None or not self.metrics:
            return {}
        (values,) = await Score([(self.instance, version[1].x, version[1].buffers)], self.of_model)
        if self.of_model != self.metrics:
            values |= await secants(self.instance, self.seed, version[1])
        return {name: values[name] for name in self.metrics}

    def _check_divergence(self, values: dict[str, float]) -> None:
        for name, value in values.items():
            watched = name.endswith("_loss") or name in ("objective", "grad_norm")
            if watched and not value <= BLOW_UP * max(1.0, abs(self.scores.first[name])):
                raise RunEnded("diverged", f"{name} reached {value:.3g}; try a smaller learning rate")

    def _track_target(self, totals: Totals, values: dict[str, float]) -> None:
        scores, target = self.scores, self.target
        if target is None or scores.reached:
            return
        value = values[target.metric]
        scores.streak = scores.streak + 1 if target.met(value) else 0
        if scores.streak == 1:
            scores.streak_start = totals
        if scores.streak >= target.sustain:
            scores.reached = scores.streak_start
            if self.stop.at_target:
                raise RunEnded("target", "target reached")
        elif not self.stop.budgets():
            self._check_plateau(totals.rounds, -value if target.rises else value)

    def _check_plateau(self, rounds: int, value: float) -> None:
        """With no budget, a target out of reach would keep the run going for ever."""
        scores = self.scores
        if value + 1e-3 * abs(value) < scores.best:
            scores.best, scores.best_round = value, rounds
        elif rounds > max(1000, 2 * scores.best_round):
            raise RunEnded("stalled", f"no nearer the target since round {scores.best_round}, and `stop` has no budget")
