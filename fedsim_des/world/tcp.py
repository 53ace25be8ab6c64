"""How long TCP takes: the rules of Linux's sender, as flows. Times are seconds, sizes bytes, and rates goodput.

A sender sends one window in each round trip, and doubles it until it fills the path. From then on it has the link's
rate. `Sender.burst` is that rule a round trip at a time, and `Sender.transfer` its closed form at a constant rate.
On a shared link, the queue that others build makes round trips longer, and can end CUBIC's doubling early.
Losses cost their mean time. Where the link's rate changes, the sender follows a fall soon, and a rise slowly.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, field_validator

from fedsim_des.core.options import Component
from fedsim_des.core.units import Size

SEGMENT = 1448
"""The data in a packet of 1,500 bytes."""
INITIAL_WINDOW = 10 * SEGMENT
HYSTART_WINDOW = 16 * SEGMENT
"""Slow start never ends of its own accord below this window."""
HYSTART_DELAY = 0.004, 0.016
"""It ends when a round trip grows by an eighth, within these bounds, which takes 8 acknowledgements to see."""
AVOIDANCE_GROWTH, AVOIDANCE_TRIPS = 1.05, 7
"""After that CUBIC's window grows by this factor each round trip. So many round trips are taken as one step."""
LEAST_TIMEOUT = 0.2
"""The retransmission timeout is a round trip and this."""
MARGIN_DECAY = 0.75
"""On a young connection it is three round trips, if that is more. So much of the excess outlasts each one in use."""
SYN_TIMEOUT = 1
"""A handshake that loses either of its two packets starts again after this."""
QUEUE = 0.1
"""The delay in a bottleneck's full queue."""
SMALL_WINDOW = 64 * SEGMENT
"""The fewer segments that a full path holds below this, the likelier a loss is to be seen only by a timer."""
SHORT_TRANSFER = 3 * SMALL_WINDOW
"""A lone sender has repaired the overshoot of its slow start once it has sent three such paths."""
LONG_TRIP = 2 * QUEUE
"""Slow start sends at twice the link's rate, so on a longer round trip it overflows the queue before the path fills."""
OVERFLOW_COST = 0.1
"""The share of the rate which that costs until CUBIC has regained its window."""
CUBIC_C, CUBIC_BETA = 0.4, 0.7
"""A loss cuts the window to this share, and it grows back as C times the cube of the seconds, in segments."""
RENO = 1.05
"""Reno's mean window times the root of the loss. It is 1.22 in theory, and less over Linux, which pauses to recover."""
FIRST_LOSS = 0.3
"""The share of the mean gap between losses after which one connection in four has had its first."""
SAWTOOTH = (1 + CUBIC_BETA) / 2
"""The mean window between two losses, as a share of the largest."""
SQUEEZED = CUBIC_BETA**2
"""What two losses leave of a flow's part of a crowded path and queue. The flows that end last have about that."""
PROBE_GAIN, PROBE_TRIPS, BBR_MEMORY = 1.25, 8, 10
"""BBR tries this much more once in so many round trips, and remembers its best rate for so many."""
STARTUP_TRIPS = 3
"""Its startup ends after so many without a gain."""
OVERFLOWS = 0.8, 2.5
"""A last burst of BBR's overflows the queue from the first of these multiples of path and queue. By the second, the
losses are repaired while it is still sending."""
PROBE_RTT, PROBE_RTT_EVERY = 0.2, 10
"""BBR falls silent for a round trip and this long, this often, to measure the path."""
STARTUP_GAIN = 2 / math.log(2)
"""BBR paces at this multiple of the rate that it has measured, which is half a window in a round trip."""


class Transport(Component, family="transport"):
    """How a transfer uses its link."""

    def sender(self) -> "Sender | None":
        return None


class Ideal(Transport, kind="ideal"):
    """A transfer has its link's whole rate from its first byte."""


class Tcp(Transport, kind="tcp"):
    """A flow model of Linux's TCP. The round trip is twice `latency`, and a link's rate is its goodput."""

    congestion: Literal["cubic", "bbr"] = "cubic"
    """The congestion control. CUBIC's window shrinks while a connection is idle, and BBR's does not."""
    connection: Literal["kept", "new"] = "kept"
    """One connection for each client, open from the start, or a `new` one for each transfer."""
    tls: bool = False
    """Whether a new connection also makes a TLS 1.3 handshake."""
    window: Annotated[Size, Field(ge=SEGMENT)] = "2.68MB"  # type: ignore[assignment]
    """The most bytes in flight, as the sockets' buffers allow."""
    loss: float = Field(0, ge=0, le=0.2)
    """The chance that a packet is lost, apart from congestion."""

    @field_validator("congestion", "connection", mode="before")
    @classmethod
    def _any_case(cls, name: object) -> object:
        return name.lower() if isinstance(name, str) else name

    def sender(self) -> "Sender":
        kept, bbr = self.connection == "kept", self.congestion == "bbr"
        return Sender(bbr, kept, 0 if kept else 1 + self.tls, float(self.window), self.loss, *(_BBR if bbr else _CUBIC))


_remembered = lru_cache(4096)
"""A client's jobs, and like clients', mostly ask the same again."""
_FORGOTTEN = 64
"""No window outlasts so many idle round trips of a long path."""
_CUBIC = math.inf, 2, 1.5
# BBR's window is twice the rate that it measures, and a short transfer is measured over its pacing and a round trip.
_BBR = STARTUP_GAIN / 2, 2 * (1 - 1 / STARTUP_GAIN), 2


def _regrowth(window: float) -> float:
    """The seconds in which CUBIC regains a window after a loss."""
    return math.cbrt((1 - CUBIC_BETA) * window / SEGMENT / CUBIC_C)


class Burst(NamedTuple):
    """What a sender does next."""

    size: float
    cap: float
    """The most bytes a second."""
    period: float
    """The least time from its start to that of the next burst."""
    window: float
    """The window after it."""
    path: float
    """The window that fills the path."""


@dataclass(frozen=True, slots=True, eq=False)
class Sender:
    """The rules. A connection's state is each direction's window, ceiling and time of last use."""

    bbr: bool
    kept: bool
    handshakes: int
    buffer: float
    loss: float
    pacing: float
    """The most windows a round trip at which a burst leaves."""
    growth: float
    """A transfer leaves a window of at most this many times its size: one that is not used does not grow."""
    overshoot: float
    """And of at most this many paths, where HyStart or BBR's gain stops it."""
    earlier: float = 0
    """The transfers that the connection has had, in each direction."""

    @_remembered
    def wait(self, size: float, rate: float, rtt: float) -> float:
        """The time for handshakes, and the mean time that losses add on a link of its own."""
        if not (rtt and rate and (self.loss or size > rate * QUEUE)):
            return rtt * self.handshakes
        path, full = rate * rtt, rate * (rtt + QUEUE)
        largest = self.largest(size, rtt)
        wait = rtt * (self.handshakes + 1 - (1 - self.loss) ** (min(size, path, largest) / SEGMENT))
        if self.handshakes:
            wait += 2 * self.loss * SYN_TIMEOUT
        if self.loss and not self.bbr and size * self.loss > SEGMENT:
            # The window swings about its mean, and the path cuts off the peaks, so the lesser limit is not reached.
            less, more = sorted((path, largest))
            wait += (size - SEGMENT / self.loss) * rtt / less * ((1 + (less / more) ** 4) ** 0.25 - 1)
        if size < 3 * full and not self.bbr:
            wait += self.timeout(size, rate, rtt) * (1 - size / (3 * full))
        if rtt > LONG_TRIP and size > 2 * path and not self.bbr and path < largest:
            # The cut leaves a window below the path. Just past `LONG_TRIP`, HyStart often comes first.
            chance = min(1, 4 * (rtt / LONG_TRIP - 1))
            wait += chance * OVERFLOW_COST * min((size - 2 * path) / rate, _regrowth(path))
        return wait

    def repair(self, window: float, size: float, rate: float, rtt: float) -> float:
        """The time in which BBR, which paces above its link's rate, repairs what its last burst loses from the queue.

        The fewer packets follow the first loss, the later it is seen.
        """
        least, most = OVERFLOWS
        paths = min(size, (size + window) / 2) / rate / (rtt + QUEUE) if self.bbr and rate else 0
        return (most - paths) * rtt if least < paths < most else 0.0

    def timeout(self, size: float, rate: float, rtt: float, flows: float = 1) -> float:
        """The mean wait for a timer, after a transfer's last packets were lost from a queue that `flows` fill.

        The queue drains meanwhile, so only the rest of the timeout is lost.
        """
        chance, excess = 1 - rate * (rtt + QUEUE) / SMALL_WINDOW, (size / rate - QUEUE) * flows
        rest = rtt + LEAST_TIMEOUT - QUEUE
        return chance * (excess if excess < rest else rest) if chance > 0 and excess > 0 else 0.0

    def memory(self, rtt: float, starting: bool = False) -> float:
        """The time in which the sender gives up a rate that its link no longer has, or its first search for more."""
        if starting:
            return STARTUP_TRIPS * (rtt + QUEUE) if self.bbr else 0.0
        return (BBR_MEMORY if self.bbr else 2) * (rtt + QUEUE)

    def settled(self, rate: float, rtt: float) -> float:
        """The most that a sender which has settled at `rate` can take at once, if its link gets faster."""
        headroom = PROBE_GAIN if self.bbr else SAWTOOTH * (rtt + QUEUE) / rtt
        return max(rate * headroom, rate, INITIAL_WINDOW / rtt)

    def probed(self, ceiling: float, seconds: float, rtt: float) -> float:
        """That ceiling after so many seconds without a loss. CUBIC follows its cubic, or Reno's line if higher."""
        if self.bbr:
            return ceiling * PROBE_GAIN ** min(seconds / rtt / PROBE_TRIPS, 1000)
        window = ceiling * rtt
        regrowth = _regrowth(window)
        cubic = CUBIC_C * ((seconds - regrowth / 2) ** 3 + (regrowth / 2) ** 3)
        reno = 3 * (1 - CUBIC_BETA) / (1 + CUBIC_BETA) * seconds / rtt
        return ceiling + (cubic if cubic > reno else reno) * SEGMENT / rtt

    def squeezed(self, size: float, share: float, rtt: float) -> float:
        """The most that CUBIC takes when others leave a link, on which it began a transfer with `share`."""
        # It is a mean over the transfer, whose window grows only in the part that follows the others.
        ceiling = self.probed(SQUEEZED * share * (rtt + QUEUE) / rtt, size / share / 4, rtt)
        return ceiling if ceiling > share else share

    def efficiency(self, rtt: float) -> float:
        """The share of a link's rate that is left after retransmissions and ProbeRTT."""
        silent = PROBE_RTT + rtt if self.bbr and rtt else 0
        return (1 - self.loss) * PROBE_RTT_EVERY / (PROBE_RTT_EVERY + silent)

    def largest(self, size: float, rtt: float) -> float:
        """The largest window in a transfer of `size`.

        Under random loss, CUBIC's mean window is its own or Reno's, whichever is more. A young connection has more:
        slow start went on until its first loss, and each later one cuts what is left of that.
        """
        if self.bbr or not self.loss:
            return self.buffer
        mean = max(1.054 * (rtt / self.loss) ** 0.75, RENO / math.sqrt(self.loss))
        losses = (self.earlier + 0.5) * size / SEGMENT * self.loss
        return min(self.buffer, SEGMENT * (mean + max(0, FIRST_LOSS / self.loss - mean) * CUBIC_BETA**losses))

    def restart(self, window: float, idle: float, rtt: float, size: float, earlier: int) -> float:
        """The window after `earlier` transfers of `size` and an idle spell: CUBIC halves it for each timeout."""
        if idle > 0 and not self.bbr:
            timeout = rtt + LEAST_TIMEOUT
            if timeout < 3 * rtt and idle < _FORGOTTEN * rtt:
                trips = earlier * math.log2(1 + size / INITIAL_WINDOW) if size > INITIAL_WINDOW else earlier
                timeout += (3 * rtt - timeout) * MARGIN_DECAY ** (trips - 1)
            if idle >= timeout:
                window = window * 0.5 ** (idle // timeout) // SEGMENT * SEGMENT
        return window if window > INITIAL_WINDOW else INITIAL_WINDOW

    def grown(self, window: float, size: float, path: float) -> float:
        """The window that a transfer leaves. Slow start adds a byte to it for each byte that is acknowledged."""
        # Conditionals cost a fraction of `min` and `max`, and every job comes here twice.
        grown, used, full = window + size, self.growth * size, self.overshoot * path
        grown = used if used < grown else grown
        if self.bbr and grown < 2 * INITIAL_WINDOW:  # Its pacing never falls below that of its first window.
            grown = 2 * INITIAL_WINDOW
        grown = window if window > grown else grown
        full = full if full > HYSTART_WINDOW else HYSTART_WINDOW
        grown = full if full < grown else grown
        return grown if grown < self.buffer else self.buffer

    def early_exit(self, window: float, queue: float, rtt: float, last: float) -> float | None:
        """The window with which slow start ends, if a burst of `window` that has met others' `queue` ends it.

        After an idle spell it goes on to at least three quarters of the window that the `last` transfer left.
        """
        least, most = HYSTART_DELAY
        ends = not self.bbr and window >= HYSTART_WINDOW and queue >= min(max(rtt / 8, least), most)
        threshold = max(window + 8 * SEGMENT, 0.75 * last)
        return threshold if ends and threshold <= 2 * window else None

    def burst(
        self,
        window: float,
        size: float,
        left: float,
        rate: float,
        rtt: float,
        share: float = math.inf,
        queue: float | None = None,
    ) -> Burst:
        """The next step of a transfer, whose link has `rate` now.

        `share` is its fair share of a crowded link. The delay in that link's `queue` is given after an early exit.
        """
        largest = self.largest(size, rtt)
        window, trip = min(window, largest), rtt + (SEGMENT / rate if rate else 0)
        path = min(rate * trip, share * (rtt + QUEUE)) or math.inf
        paced = self.pacing * window / rtt if window > INITIAL_WINDOW else math.inf  # The first is not paced.
        if left <= window:
            return Burst(left, paced, 0, window, path)
        if window >= path:
            return Burst(left, largest / rtt, 0, window, path)
        if window == largest:
            return Burst((math.ceil(left / window) - 1) * window, window / trip, 0, window, path)
        if queue is not None:
            mean = min(window * AVOIDANCE_GROWTH ** (AVOIDANCE_TRIPS / 2), largest)
            windows = min(AVOIDANCE_TRIPS * mean, left - window)
            after = window * AVOIDANCE_GROWTH ** (windows / mean)
            # The queue that it last met may last or drain.
            return Burst(math.ceil(windows), mean / (trip + queue / 2), 0, after, path)
        return Burst(window, paced, trip, 2 * window, path)

    @_remembered
    def transfer(self, window: float, size: float, rate: float, rtt: float) -> tuple[float, float]:
        """The time from a transfer's first byte to its last at a constant rate, and the window that it leaves."""
        largest, trip = self.largest(size, rtt) if self.loss else self.buffer, rtt + SEGMENT / rate
        path, trips = rate * trip, 0
        after, limit = self.grown(window, size, path), path if path < largest else largest
        if window < limit and window < size:
            # The window doubles until it reaches the limit, or holds all that is left.
            last = (size + window) / 2
            trips = math.ceil(math.log2((last if last < limit else limit) / window))
            size += window
            window *= 2**trips
            size -= window
        if window >= largest:
            window = largest
            if window < path and window < size:
                more = math.ceil(size / window) - 1
                trips, size = trips + more, size - more * window
        paced = self.pacing * window / rtt if window > INITIAL_WINDOW else rate
        return trips * trip + size / (paced if paced < rate else rate), after

    def typical(self, size: float, rate: float, rtt: float) -> float:
        """A transfer's time beyond its latency, for a client that has had many like it but has long been idle."""
        if not rate:
            return math.inf if size else 0.0
        sender = replace(self, earlier=math.inf) if self.loss and self.kept and size else self
        wait, whole, rate = sender.wait(size, rate, rtt), rate, rate * self.efficiency(rtt)
        if not rtt:
            return size / rate
        settled = self.grown(max(size, INITIAL_WINDOW), size, rate * rtt + SEGMENT)
        window = settled if self.kept and self.bbr else INITIAL_WINDOW
        return wait + self.repair(window, size, whole, rtt) + sender.transfer(window, size, rate, rtt)[0]
