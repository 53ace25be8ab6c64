"""How long TCP takes: the rules of Linux's sender, as flows. Times are seconds, sizes bytes, and rates goodput.

A sender sends one window in each round trip, and doubles it until it fills the path. From then on it has the link's
rate. `Sender.burst` is that rule a round trip at a time, and `Sender.transfer` its closed form at a constant rate.
On a shared link, the queue that others build makes round trips longer, and can end CUBIC's doubling early.
"""

import math
from dataclasses import dataclass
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
QUEUE = 0.1
"""The delay in a bottleneck's full queue."""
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


_CUBIC = math.inf, 2, 1.5
# BBR's window is twice the rate that it measures, and a short transfer is measured over its pacing and a round trip.
_BBR = STARTUP_GAIN / 2, 2 * (1 - 1 / STARTUP_GAIN), 2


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


@dataclass(frozen=True, slots=True)
class Sender:
    """The rules. A connection's only state is each direction's window and the time of its last use."""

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

    def wait(self, size: float, rate: float, rtt: float) -> float:
        """The time for handshakes, and the mean time to repair a loss in the last window."""
        last = min(size, rate * rtt, self.largest(rtt)) / SEGMENT if rtt else 0
        return rtt * (self.handshakes + 1 - (1 - self.loss) ** last)

    def efficiency(self, rtt: float) -> float:
        """The share of a link's rate that is left after retransmissions and ProbeRTT."""
        silent = PROBE_RTT + rtt if self.bbr and rtt else 0
        return (1 - self.loss) * PROBE_RTT_EVERY / (PROBE_RTT_EVERY + silent)

    def largest(self, rtt: float) -> float:
        """The largest window. Under random loss, CUBIC's mean window is its own or Reno's, whichever is more."""
        if self.bbr or not self.loss:
            return self.buffer
        return min(self.buffer, SEGMENT * max(1.054 * (rtt / self.loss) ** 0.75, math.sqrt(1.5 / self.loss)))

    def restart(self, window: float, idle: float, rtt: float) -> float:
        """The window after an idle spell: CUBIC halves it for each timeout that has passed."""
        if idle > 0 and not self.bbr:
            window *= 0.5 ** (idle // (rtt + LEAST_TIMEOUT))
        return window if window > INITIAL_WINDOW else INITIAL_WINDOW

    def grown(self, window: float, size: float, path: float) -> float:
        """The window that a transfer leaves. Slow start adds a byte to it for each byte that is acknowledged."""
        # Conditionals cost a fraction of `min` and `max`, and every job comes here twice.
        grown, used, full = window + size, self.growth * size, self.overshoot * path
        grown = used if used < grown else grown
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
        self, window: float, left: float, rate: float, rtt: float, share: float = math.inf, queue: float | None = None
    ) -> Burst:
        """The next step of a transfer, whose link has `rate` now.

        `share` is its fair share of a crowded link. The delay in that link's `queue` is given after an early exit.
        """
        largest = self.largest(rtt)
        window, trip = min(window, largest), rtt + (SEGMENT / rate if rate else 0)
        path = min(rate * trip, share * (rtt + QUEUE)) or math.inf
        if left <= window:
            return Burst(left, self.pacing * window / rtt, 0, window, path)
        if window >= path:
            return Burst(left, largest / rtt, 0, window, path)
        if window == largest:
            return Burst((math.ceil(left / window) - 1) * window, window / trip, 0, window, path)
        if queue is not None:
            growth = AVOIDANCE_GROWTH**AVOIDANCE_TRIPS
            mean = min(window * math.sqrt(growth), largest)
            windows = min(AVOIDANCE_TRIPS * mean, left - window)
            return Burst(math.ceil(windows), mean / (trip + queue), 0, window * growth, path)
        return Burst(window, self.pacing * window / rtt, trip, 2 * window, path)

    def transfer(self, window: float, size: float, rate: float, rtt: float) -> tuple[float, float]:
        """The time from a transfer's first byte to its last at a constant rate, and the window that it leaves."""
        largest, trip = self.largest(rtt) if self.loss else self.buffer, rtt + SEGMENT / rate
        path, trips = rate * trip, 0
        after, limit = self.grown(window, size, path), path if path < largest else largest
        if window < limit and window < size:
            # The window doubles until it reaches the limit, or holds all that is left.
            last = (size + window) / 2
            trips = math.ceil(math.log2((last if last < limit else limit) / window))
            size, window = size - window * (2**trips - 1), window * 2**trips
        if window >= largest:
            window = largest
            if window < path and window < size:
                more = math.ceil(size / window) - 1
                trips, size = trips + more, size - more * window
        paced = self.pacing * window / rtt
        return trips * trip + size / (paced if paced < rate else rate), after

    def typical(self, size: float, rate: float, rtt: float) -> float:
        """A transfer's time beyond its latency, for a client that has had many like it but has long been idle."""
        if not rate:
            return math.inf if size else 0.0
        wait, rate = self.wait(size, rate, rtt), rate * self.efficiency(rtt)
        if not rtt:
            return size / rate
        settled = self.grown(max(size, INITIAL_WINDOW), size, rate * rtt + SEGMENT)
        window = settled if self.kept and self.bbr else INITIAL_WINDOW
        return wait + self.transfer(window, size, rate, rtt)[0]
