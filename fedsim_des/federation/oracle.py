"""What no real server could know. A method may ask only under an option that says so."""

from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.errors import InputError
from fedsim_des.core.streams import stream
from fedsim_des.core.work import Descend
from fedsim_des.federation.budget import Stop
from fedsim_des.federation.ledger import Rows
from fedsim_des.federation.records import SEALED, Ids, Reply
from fedsim_des.federation.requests import Score
from fedsim_des.federation.simulation import Simulation
from fedsim_des.world.groups import Group

Amount = Literal["seconds", "energy", "money"]


class Oracle:
    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation

    def group(self, client: int) -> Group:
        """What the scenario says about a client."""
        return self._simulation.fleet.part_of(client).group

    def job_sizes(self, example: Reply) -> tuple[Ids, Ids]:
        """Each client's steps and samples in a job like this one."""
        work = example.work
        rows, position = np.unique(np.maximum(self._simulation.samples, 1), return_inverse=True)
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
        values = nominal(*self.job_sizes(example), job.size_down, job.size_up, self._simulation.setting.payload)
        return values + job.handling * (amount == "seconds")

    async def train_loss(self) -> float:
        """That of the server's model, on all clients' rows."""
        self._refuse_under_privacy()
        instance, model = self._simulation.instance, self._simulation.model
        assert instance is not None
        (metrics,) = await Score([(instance, model.x, model.buffers)], ("train_loss",))
        return metrics["train_loss"]

    def rehearsal(self, purpose: str) -> Simulation:
        """A run on the same fleet from the present model, with draws of its own, no budget and no tables."""
        self._refuse_under_privacy()
        real = self._simulation
        setting, seed = replace(real.setting, stop=Stop.model_construct()), stream(real.seed, purpose).integers(2**62)
        return Simulation(setting, real.seams, real.fleet, real.instance, real.model, int(seed), Rows())

    def _refuse_under_privacy(self) -> None:
        if self._simulation.mechanism:
            raise InputError(SEALED)
