"""A vector for each client, and their weighted mean."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from fedsim_des.core.work import Descend, Vector
from fedsim_des.federation.exchange import Assignment
from fedsim_des.federation.federation import Federation


@dataclass
class Table:
    """Only clients that were heard from have a row; the others stand at `blank`."""

    blank: Vector
    mean: Vector
    """The sum over all clients of share times row."""
    rows: dict[int, Vector] = field(default_factory=dict)

    @classmethod
    def filled(cls, blank: Vector) -> "Table":
        return cls(blank, blank)

    def __getitem__(self, client: int) -> Vector:
        return self.rows.get(client, self.blank)

    def put(self, fed: Federation, client: int, row: Vector) -> None:
        """Change a row and the mean together, so that a lost reply cannot part them."""
        self.mean = self.mean + float(fed.shares[client]) * (row - self[client])
        self.rows[client] = row


def descent_of(work: Assignment, client: int) -> Descend:
    descent = work(client) if callable(work) else work
    assert isinstance(descent, Descend)
    return descent


def shifted(work: Assignment, shift: Callable[[int], Vector | None]) -> Assignment:
    """The same descents, each with its client's own correction."""
    return lambda client: replace(descent_of(work, client), shift=shift(client))
