"""What no real server could know. A method may ask only under an option that says so."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.errors import InputError
from fedsim_des.core.streams import stream
from fedsim_des.core.work import Descend, Vector
from fedsim_des.engine.client_models import MOST_VALUES
from fedsim_des.engine.task import Task
from fedsim_des.federation.budget import Stop
from fedsim_des.federation.ledger import Rows
from fedsim_des.federation.records import SEALED, Ids, Reply
from fedsim_des.federation.requests import Compute, Score
from fedsim_des.federation.simulation import Simulation
from fedsim_des.problems.instance import Instance
from fedsim_des.world.groups import Group

Amount = Literal["seconds", "energy", "money"]


class Oracle:
    def __init__(self, simulation: Simulation) -> None:
        self._simulation, self._samples = simulation, simulation.samples

    def group(self, client: int) -> Group:
        """What the scenario says about a client."""
        return self._simulation.fleet.part_of(client).group

    def job_sizes(self, example: Reply) -> tuple[Ids, Ids]:
        """Each client's steps and samples in a job like this one."""
        work = example.work
        rows, position = np.unique(np.maximum(self._samples, 1), return_inverse=True)
        works = [work] * len(rows)
        if isinstance(work, Descend) and work.epochs:
            batches = -(-rows // (work.batch_size or rows))
            works = [replace(work, steps=each) for each in batches * (work.steps // batches[position[example.client]])]
        steps, samples = np.array([own.passes(size) for own, size in zip(works, rows, strict=True)])[position].T
        return steps, samples

    def mean(self, amount: Amount, example: Reply) -> NDArray[np.float64]:
        """What a job like this one takes on each client, on average."""
        fleet, job = self._simulation.fleet, example.job
        nominal = getattr(fleet, "nominal_times" if amount == "seconds" else f"nominal_{amount}")
        values = nominal(*self.job_sizes(example), job.size_down, job.size_up, self._simulation.whole_setting.payload)
        return values + job.handling * (amount == "seconds")

    async def train_loss(self) -> float:
        """That of the server's model, on all clients' rows."""
        self._refuse_under_privacy()
        (metrics,) = await Score([self._simulation.scored(self._simulation.model, adapted=False)], ("train_loss",))
        return metrics["train_loss"]

    async def train_pooled(self, work: Descend) -> Vector:
        """Where a descent on all clients' rows together ends. It takes no time, and moves the model's buffers."""
        self._refuse_under_privacy()
        simulation, model = self._simulation, self._simulation.model
        if simulation.setting.timing_only:
            return work.start
        number = simulation.rounds
        (result,) = await Compute([Task(self._pooled, simulation.seed, 0, number, work, model.buffers)])
        assert result.x is not None
        simulation.state.model = replace(model, buffers=result.buffers)
        return result.x

    async def train_apart(self, work: Callable[[int], Descend]) -> None:
        """Have every client with rows train its personal tensors. It takes no time, and nothing is sent."""
        simulation = self._simulation
        if not (simulation.personal and (instance := simulation.instance)):
            return
        clients, number = np.flatnonzero(instance.samples).tolist(), simulation.rounds
        size = max(1, MOST_VALUES // simulation.whole_setting.layout.size)
        for first in range(0, len(clients), size):
            group = clients[first : first + size]
            await simulation.personal.compute([Task(instance, simulation.seed, i, number, work(i)) for i in group])

    @cached_property
    def _pooled(self) -> Instance:
        instance = self._simulation.instance
        assert instance
        return replace(instance, offsets=instance.offsets[[0, -1]], shares=np.ones(1))

    def rehearsal(self, purpose: str) -> Simulation:
        """A run on the same fleet from the present model, with draws of its own, no budget and no tables."""
        self._refuse_under_privacy()
        real = self._simulation
        setting = replace(real.whole_setting, stop=Stop.model_construct())
        seed = stream(real.seed, purpose).integers(2**62)
        return Simulation(setting, real.seams, real.fleet, real.instance, real.whole_model, int(seed), Rows())

    def _refuse_under_privacy(self) -> None:
        if self._simulation.mechanism:
            raise InputError(SEALED)
