"""Several servers' rounds on the one clock. Each is a coroutine, which is resumed when what it waits for has come."""

import heapq
from collections import deque
from collections.abc import Coroutine, Generator, Iterable
from dataclasses import dataclass, field
from itertools import count

from fedsim_des.federation.exchange import Exchange
from fedsim_des.federation.records import Reply
from fedsim_des.world.job import Job


@dataclass(slots=True, eq=False)
class Wait:
    """Suspends one server until the tick `until`, the end of a `transfer`, or the close of a contact."""

    until: int | None = None
    transfer: Job | None = None
    replies: list[Reply] = field(default_factory=list)
    exchange: Exchange | None = None
    """The one that made the contact."""

    def __await__(self) -> Generator["Wait", None, None]:
        yield self


class Interleaving:
    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self.stood_still = False
        """Whether some wait was ended because nothing in flight could ever finish."""
        self._ready: deque[Coroutine] = deque()
        self._waiting: dict[Wait, Coroutine] = {}
        self._by_job: dict[int, Wait] = {}
        self._timers: list[tuple[int, int, Wait]] = []
        self._order = count()

    async def run(self, servers: Iterable[Coroutine], close: int | None) -> None:
        """Run them to their ends. Those that are not done at the tick `close`, or never could be, are left."""
        self._ready += servers
        try:
            while True:
                while self._ready:
                    await self._resume()
                if not (self._waiting and self._pass_time(close)):
                    return
        finally:
            for server in (*self._ready, *self._waiting.values()):
                server.close()

    async def _resume(self) -> None:
        server, answer = self._ready.popleft(), None
        try:
            while not isinstance(wait := server.send(answer), Wait):
                answer = await wait  # It asks for numbers, which takes no simulated time.
        except StopIteration:
            return
        self._waiting[wait] = server
        for job in [wait.transfer] if wait.transfer else (reply.job for reply in wait.replies):
            self._by_job[job.id] = wait
        if wait.until is not None:
            heapq.heappush(self._timers, (wait.until, next(self._order), wait))

    def _pass_time(self, close: int | None) -> bool:
        """Move on to the next thing that happens. False if no server can go on by `close`."""
        timers = self._timers
        while timers and timers[0][2] not in self._waiting:
            heapq.heappop(timers)
        until = timers[0][0] if timers and (close is None or timers[0][0] <= close) else close
        if self.exchange.advance(until, or_still=until is None):
            self._hear()
            return True
        if until is None:
            # Edges stop waiting for clients first, as they may then still have something to send.
            self.stood_still = True
            for wait in [wait for wait in self._waiting if wait.replies]:
                self._wake(wait)
        else:
            while timers and timers[0][0] == until:
                self._wake(heapq.heappop(timers)[2])
        return bool(self._ready)

    def _hear(self) -> None:
        state, heard = self.exchange.state, []
        while state.carried:
            self._wake(self._by_job.pop(state.carried.popleft().id))
        while state.inbox:
            heard.append(wait := self._by_job.pop(state.inbox[0].job.id))
            assert wait.exchange
            wait.exchange.take()
        for wait in heard:
            if (contact := wait.replies[0].contact).wanted <= 0 or not contact.waiting:
                self._wake(wait)

    def _wake(self, wait: Wait) -> None:
        if server := self._waiting.pop(wait, None):
            self._ready.append(server)
