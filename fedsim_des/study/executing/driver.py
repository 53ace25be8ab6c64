"""Advances a group of runs together, and hands all their jobs to the engine at once."""

from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

import numpy as np

from fedsim_des.algorithms.algorithm import Algorithm
from fedsim_des.engine.arrays import DeviceError
from fedsim_des.federation.ledger import Rows
from fedsim_des.federation.records import Model
from fedsim_des.federation.requests import Request, Score
from fedsim_des.study.executing.run import Run
from fedsim_des.study.planning.setup import Setup

if TYPE_CHECKING:
    from fedsim_des.engine.engine import Engine


class Driver:
    def __init__(
        self,
        setup: Setup,
        method: Algorithm,
        seeds: tuple[int, ...],
        device: str = "cpu",
        threads: int = 1,
        engine: str = "auto",
    ) -> None:
        self.rows = Rows()
        drawn = {setup.instance_seed(seed): seed for seed in seeds}
        worlds = {
            key: (setup.fleet(seed), None if method.self_contained else setup.instance(seed))
            for key, seed in drawn.items()
        }
        self.engine: Engine | None = None
        _, instance = worlds[setup.instance_seed(seeds[0])]
        if setup.scenario.problem and instance and not setup.setting.timing_only:
            from fedsim_des.engine import engine as engines

            self.engine = engines.Engine(setup.scenario.problem, instance, device, threads, engine == "reference")
        self.runs = [
            Run(setup, method, seed, *worlds[setup.instance_seed(seed)], self._initial(seed), self.rows)
            for seed in seeds
        ]

    @property
    def finished(self) -> bool:
        return all(run.row for run in self.runs)

    @property
    def progress(self) -> float:
        """How many runs' worth of budget is spent."""
        return sum(min(run.progress, 1.0) for run in self.runs)

    def advance(self) -> None:
        """One round of every run that has not ended. Afterwards all are between rounds, where they can be saved."""
        waiting: dict[Coroutine, Any] = {run.advance(): None for run in self.runs if not run.row}
        while waiting:
            requests: dict[tuple[str, ...] | None, dict[Coroutine, Request]] = {}
            for coroutine, answer in waiting.items():
                try:
                    request = coroutine.throw(answer) if isinstance(answer, Exception) else coroutine.send(answer)
                except StopIteration:
                    continue
                requests.setdefault(request.metrics if isinstance(request, Score) else None, {})[coroutine] = request
            waiting = {}
            for metrics, alike in requests.items():
                waiting.update(zip(alike, self._answer(list(alike.values()), metrics), strict=True))

    def _answer(self, requests: list[Request], metrics: tuple[str, ...] | None) -> list[Any]:
        assert self.engine is not None
        items = [item for request in requests for item in request.items]
        try:
            answers = iter(self.engine.run(items) if metrics is None else self.engine.evaluate(items, metrics))
        except DeviceError:
            raise
        except Exception as error:
            # Asking again one by one finds whose fault it is, and lets the others go on.
            return [error] if len(requests) == 1 else [self._answer([each], metrics)[0] for each in requests]
        return [[next(answers) for _ in request.items] for request in requests]

    def _initial(self, seed: int) -> Model:
        return Model(*self.engine.initial(seed)) if self.engine else Model(np.empty(0, np.float32))
