"""The loop of methods whose clients work without waiting for each other."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fedsim_des.algorithms.algorithm import State, check_cohort
from fedsim_des.algorithms.shared.local import Proximal, Sampled
from fedsim_des.algorithms.shared.server_optimizers import Moments
from fedsim_des.algorithms.shared.staleness import Staleness
from fedsim_des.core.errors import InputError
from fedsim_des.core.options import Count
from fedsim_des.federation.exchange import Assignment
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Reply, Selection
from fedsim_des.federation.setting import Setting


async def next_reply(
    fed: Federation,
    concurrency: int,
    work: Assignment,
    choose: Callable[[int], Awaitable[Selection]] | None = None,
    lost: Callable[[Reply], None] | None = None,
    overdue: Callable[[], tuple[int, float] | None] | None = None,
) -> Reply:
    """Keep `concurrency` clients busy with `work` until a reply arrives. It has no numbers until `fed.use`.

    `await choose(count)` fills free places, by default uniformly. `lost(reply)` hears of each job that never came.
    `overdue()` names the client whose job is next to be given up, and the time for that.
    """
    while True:
        while (vacant := concurrency - fed.in_flight) > 0 and not fed.news_waiting and fed.any_available():
            selection = await choose(vacant) if choose else fed.random(vacant)
            if not len(selection.clients):
                break
            fed.send(selection, work)
        due = overdue() if overdue else None
        reply = fed.receive(or_online=fed.in_flight < concurrency, until=due[1] if due else None)
        if reply and reply.arrived:
            return reply
        if not reply and due and due[1] <= fed.now + 1e-6:  # The clock rounds to nanoseconds.
            reply = fed.cancel(due[0])
        if reply and lost:
            lost(reply)


@dataclass
class AsyncState(State):
    sampler: Any
    moments: Moments = field(default_factory=dict)


class Asynchronous(Proximal, Sampled):
    """Keeps clients busy. Each refill is a contact, and a lost job is simply replaced."""

    sums_one_cohort = False

    concurrency: Count
    """How many clients work at once, as far as they are online."""
    staleness: Staleness = "polynomial"  # type: ignore[assignment]
    """The discount on old replies."""

    def check(self, setting: Setting) -> None:
        super().check(setting)
        check_cohort(self.concurrency, setting, "concurrency", one_contact=False)
        if self.concurrency > setting.timed_clients and list(setting.stop.budgets()) == ["time"]:
            instant = setting.clients - setting.timed_clients
            raise InputError(f"{instant} clients have no delays, so they would reply for ever without the clock moving")
        if self.sampler.kind == "full" and self.concurrency != setting.clients:
            raise InputError("the full sampler keeps every client busy; use `uniform`", ("sampler",))

    def vectors_held(self, setting: Setting) -> int:
        return 2 * self.concurrency

    async def init(self, fed: Federation) -> AsyncState:
        return AsyncState(fed.model.x, self.sampler.init(fed))

    async def collect(self, state: AsyncState, fed: Federation, count: int) -> list[Reply]:
        """The next `count` replies to arrive. Meanwhile, each free place is filled with a job on the current model."""
        work, replies = self.descent(fed, state.x, prox=self.prox), []
        choose, lost = partial(self.sampler.choose, state.sampler, fed), partial(self.sampler.missed, state.sampler)
        for _ in range(count):
            reply = await next_reply(fed, self.concurrency, work, choose, lost)
            if self.sampler.needs:
                await fed.use([reply], ahead=True)
            self.sampler.observe(state.sampler, reply)
            replies.append(reply)
        return replies

    def discount(self, reply: Reply) -> float:
        return self.staleness.factor(reply.staleness or 0)
