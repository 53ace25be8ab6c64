"""Whom a server contacts, and what it hears back."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.errors import InputError
from fedsim_des.core.units import NS
from fedsim_des.core.work import Buffers, Descend, Result, Vector, Work
from fedsim_des.world.job import Job

Ids = NDArray[np.int64]
Strategy = Literal["arbitrary", "random", "delegate"]
Outcome = Literal["used", "late", "dropped", "unfinished"]
SEALED = (
    "under `privacy` and `secure_aggregation` a method sees only the sum of updates that "
    "`fed.aggregate(replies, weights)` gives, and this one reads something else of its clients"
)


@dataclass(frozen=True)
class Model:
    """The server's model. In a timing-only run `x` has length zero, so the same arithmetic costs nothing."""

    x: Vector
    buffers: Buffers = None


@dataclass(slots=True)
class Selection:
    """Chosen clients. One that is listed k times works once and counts k times."""

    clients: Ids
    expected: NDArray[np.float64] | None = None
    """For each entry, how often its client is listed on average. `unbiased` aggregation needs this."""
    strategy: Strategy = "arbitrary"
    """What the contact is charged as. Only `Federation.random` and `Federation.delegate` set another."""

    def __post_init__(self) -> None:
        clients = np.asarray(self.clients)
        if clients.size and clients.dtype.kind not in "iu":
            raise TypeError(f"clients are whole-number ids, not {clients.dtype}; for a mask, use np.flatnonzero(mask)")
        self.clients = clients.astype(np.int64, copy=False)

    def distinct(self) -> list[int]:
        """Each client once, in the order drawn."""
        return list(dict.fromkeys(self.clients.tolist()))


@dataclass(slots=True, eq=False)
class Contact:
    """One priced exchange with a set of clients."""

    id: int
    round: int
    strategy: Strategy
    start: int
    cost: float
    price_factor: float
    clients: int
    waiting: int
    """Jobs that the server still waits for."""
    wanted: int
    """Arrivals that it still has a use for. Any more are late."""
    booked_steps: int
    """The local cost charged when it was sent; partial work may lower it."""
    most_steps: int = 0


@dataclass(slots=True, eq=False)
class Download:
    """A job as its client decodes it, where there are channels."""

    work: Work
    buffers: Buffers
    vectors_up: int
    """How many of its result's vectors it is to send back."""
    versions: dict[str, int] = field(default_factory=dict)
    """The differences that it then has, by the name of their vector."""


@dataclass(slots=True, eq=False)
class Reply:
    """A job as the server knows it. Its numbers are there once it is used. A method only reads it, but for `weight`."""

    client: int
    work: Work
    job: Job
    contact: Contact
    buffers: Buffers
    download: Download | None = None
    heard: int | None = None
    """The tick at which the server stopped waiting for it."""
    outcome: Outcome = "unfinished"
    staleness: int | None = None
    weight: float = math.nan
    """Its factor in the update. `Federation.aggregate` sets this, for the jobs table, and so may a method."""
    effective_weight: float | None = None
    """What the combiner made of that weight, if it went through one."""
    result: Result | None = None
    sealed: Result | None = None
    """Holds the result where a method may only see sums."""

    @property
    def arrived(self) -> bool:
        return self.job.fate == "arrived"

    @property
    def usable(self) -> bool:
        """Whether it has arrived in time, and has yet to be used."""
        return self.outcome == "unfinished" and self.staleness is not None

    @property
    def round(self) -> int:
        """The round in which it was sent, from 1."""
        return self.contact.round

    @property
    def steps(self) -> int:
        """The gradient calls that it was given, or that partial work cut it to."""
        return self.job.steps

    @property
    def samples(self) -> int:
        return self.job.samples

    @property
    def energy(self) -> float | None:
        return self.job.energy

    @property
    def money(self) -> float | None:
        return self.job.money

    @property
    def duration(self) -> float:
        """Seconds from sending until the server stopped waiting: the job's time, if it arrived."""
        assert self.heard is not None
        return (self.heard - self.job.start) / NS

    @property
    def phases(self) -> tuple[float, float, float]:
        """The seconds that an arrived job spent downloading, computing and uploading."""
        job = self.job
        assert job.download_end is not None and job.compute_end is not None and job.end is not None  # noqa: PT018
        return (
            (job.download_end - job.start) / NS,
            (job.compute_end - job.download_end) / NS,
            (job.end - job.compute_end) / NS,
        )

    @property
    def numbers(self) -> Result:
        if self.result is None:
            if self.sealed:
                raise InputError(SEALED)
            raise RuntimeError("this reply has no numbers yet: `await fed.use([reply])` computes them")
        return self.result

    @property
    def x(self) -> Vector:
        """Where the client's descent ended."""
        result, work = self.numbers, cast(Descend, self.work)
        if result.patch is not None:
            return result.patch.applied(work.start)
        return self._asked("x") if result.update is None else work.start + result.update

    @property
    def update(self) -> Vector:
        """How far the client's descent moved."""
        update = self.numbers.update
        return self.x - cast(Descend, self.work).start if update is None else update

    @property
    def gradients(self) -> tuple[Vector, ...]:
        return self.numbers.gradients

    @property
    def loss(self) -> float:
        return self._asked("loss")

    @property
    def squared_loss(self) -> float:
        return self._asked("squared_loss")

    @property
    def grad_norm(self) -> float:
        return self._asked("grad_norm")

    def _asked(self, name: str) -> Any:
        value = getattr(self.numbers, name)
        if value is None:
            raise RuntimeError(f"this job was not asked for '{name}'; a sampler lists its statistics in `needs`")
        return value


@dataclass(slots=True, eq=False)
class Visit:
    """An edge server's part in one round of the server. Times are clock ticks."""

    cell: int | None
    start: int
    download_end: int | None = None
    compute_end: int | None = None
    end: int | None = None
    outcome: Literal["used", "empty", "late", "unfinished"] = "unfinished"
    edge_rounds: int = 0
    weight: float = 0.0
    effective_weight: float = 0.0
    transfers: list[Job] = field(default_factory=list)


class RunEnded(BaseException):
    """Unwinds an algorithm's step when its run is over. It is no `Exception`, so user code cannot swallow it."""

    def __init__(self, status: str, reason: str) -> None:
        super().__init__(status, reason)
        self.status, self.reason = status, reason
