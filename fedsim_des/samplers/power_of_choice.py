"""Power-of-choice (Cho, Wang and Joshi, AISTATS 2022)."""

import numpy as np

from fedsim_des.core.errors import InputError
from fedsim_des.core.options import Count
from fedsim_des.core.units import PositiveDuration
from fedsim_des.core.work import Loss
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Reply, Selection
from fedsim_des.federation.setting import Setting
from fedsim_des.samplers.draws import successive
from fedsim_des.samplers.sampler import Sampler


async def poll(fed: Federation, whom: Selection, batch_size: int | None, deadline: float | None) -> list[Reply]:
    """Ask clients for their loss on the server's model. Returns the replies that came in time."""
    jobs = await fed.gathered(whom, Loss(fed.model.x, batch_size), deadline=deadline)
    replies = [job for job in jobs if job.usable]
    await fed.use(replies)
    return replies


class PowerOfChoice(Sampler, kind="power_of_choice"):
    """Draws candidates by data share, polls them for their loss, and takes those with the highest.

    The poll is a contact of its own: it is priced, and the server waits for its slowest client.
    """

    needs = ("loss",)
    default_aggregation = "mean"
    knows_expected = False

    candidates: Count | None = None
    """How many are polled, the paper's d; by default twice the cohort."""
    batch_size: Count | None = None
    """Rows on which a candidate measures its loss; by default all of its own."""
    deadline: PositiveDuration | None = None
    """Close the poll after this long. If nobody has answered, new candidates are polled."""

    def check(self, setting: Setting) -> None:
        if self.candidates and self.candidates > setting.clients:
            raise InputError(f"the fleet has only {setting.clients} clients", ("candidates",))

    def check_rounds(self, cohort: int | None) -> None:
        if self.candidates and cohort and self.candidates < cohort:
            raise InputError(f"needs at least as many as the cohort, {cohort}", ("candidates",))

    async def select(self, memory: None, fed: Federation, count: int) -> list[int]:
        chosen: list[int] = []
        while not chosen and len(available := fed.available()):
            rng = fed.rng("sampling")
            polled = available[successive(rng, fed.shares[available], max(self.candidates or 2 * count, count))]
            replies = await poll(fed, Selection(polled), self.batch_size, self.deadline)
            if not replies:
                fed.count_failed_attempt("no candidate answers the poll in time")
            # Ties, as at a zero model, are broken at random.
            ranks = np.lexsort((rng.random(len(replies)), -np.array([reply.loss for reply in replies])))
            ranked = np.array([reply.client for reply in replies], np.int64)[ranks]
            chosen = ranked[fed.is_available(ranked)][:count].tolist()
        return chosen
