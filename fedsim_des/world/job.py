"""The record of one client's part in a contact."""

from dataclasses import dataclass
from typing import Literal

Fate = Literal["arrived", "dropped", "cancelled"]
Route = Literal["server", "edge", "backhaul"]


@dataclass(slots=True, eq=False)
class Job:
    """A job's declared size, which alone sets its duration, and how far it has come. Times are clock ticks."""

    id: int
    client: int
    steps: int
    """Gradient calls. Partial work lowers it."""
    samples: int
    """Samples read, over all steps."""
    size_down: float
    size_up: float
    """Bytes to move."""
    finish_by: int | None = None
    """For partial work: the client does only the whole steps that it expects to deliver by then, and at least one."""
    forward: bool = False
    """Whether its steps are forward passes alone."""
    handling: float = 0.0
    """The seconds that its messages take on the client. They count as overhead."""
    protocol: bool = False
    """Whether it only exchanges keys around a training job, which bears the start-up and the chance of a dropout."""
    route: Route = "server"
    """Whom a client's job comes from: the `server` or its cell's `edge` server. A `backhaul` job is an edge server's
    own, from the server: its `client` is the cell, and a direction without bytes takes no time."""

    number: int = 0
    """How many jobs this client had before; it keys the job's random draws."""
    start: int = 0
    download_end: int | None = None
    compute_end: int | None = None
    end: int | None = None
    fate: Fate | None = None
    bytes_down: float = 0.0
    bytes_up: float = 0.0
    """Bytes really moved; final once the job has a fate."""
    energy: float | None = None
    money: float | None = None
    cell: int | None = None
    bottlenecks: tuple[str | None, str | None] = (None, None)
    """In a fleet with cells: the link that held the download back for longest, and that of the upload."""
