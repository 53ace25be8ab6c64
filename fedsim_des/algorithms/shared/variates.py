"""A vector for each client, such as its control variate, and their weighted mean."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from fedsim_des.algorithms.algorithm import Algorithm
from fedsim_des.algorithms.shared.local import descent_of
from fedsim_des.core.work import Vector
from fedsim_des.federation.compression import TopK
from fedsim_des.federation.exchange import Assignment
from fedsim_des.federation.federation import Federation

Method = TypeVar("Method", bound=Algorithm)


@dataclass
class Variates:
    """Only clients that were heard from have a row; the others stand at `blank`."""

    blank: Vector
    mean: Vector
    """The sum over all clients of share times row, or what the method's `combine` makes of that."""
    rows: dict[int, Vector] = field(default_factory=dict)

    @classmethod
    def filled(cls, blank: Vector) -> "Variates":
        return cls(blank, blank)

    def __getitem__(self, client: int) -> Vector:
        return self.rows.get(client, self.blank)

    def put(self, fed: Federation, rows: dict[int, Vector]) -> None:
        """Change rows and the mean together, so that a lost reply cannot part them."""
        if fed.combines_by_sum:
            for client, row in rows.items():
                self.mean = self.mean + float(fed.shares[client]) * (row - self[client])
        self.rows |= rows
        if not fed.combines_by_sum:
            # Combining only the changes would keep each round's bias for ever.
            shares = fed.shares[list(self.rows)].tolist()
            self.mean = (1 - sum(shares)) * self.blank + fed.combine(self.rows.values(), shares, "variates")


def with_own_shifts(work: Assignment, shift: Callable[[int], Vector | None]) -> Assignment:
    """The same descents, each with the correction that its client holds."""
    return lambda client: replace(descent_of(work, client), own_shift=shift(client))


def without_second_feedback(method: Method) -> Method:
    """Turn off `top_k`'s error feedback, unless it was asked for, in a method that reads variates from updates.

    The variates already make up for what an upload lacked. Doing so twice, many rounds late, diverges.
    """
    channel = method.compression
    if isinstance(channel, TopK) and "error_feedback" not in channel.model_fields_set:
        vars(method)["compression"] = channel.model_copy(update={"error_feedback": False})
    return method
