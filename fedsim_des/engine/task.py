"""What the engine is asked to compute."""

from dataclasses import dataclass

from fedsim_des.core.errors import InputError, unknown
from fedsim_des.core.work import Buffers, Computation
from fedsim_des.problems.instance import Instance

ENGINES = ("auto", "reference")
BY_ROW = "[rows]"
"""After a metric's name, asks for (values, weights) of the split's rows; None if it is not their mean."""
BY_CLIENT = "[clients]"
"""After a metric's name, asks for its value on each client's rows; NaN where it has none."""


@dataclass(slots=True)
class Task:
    """One client's piece of work. `(seed, client, number)` key its minibatches and its Dropout."""

    instance: Instance
    seed: int
    client: int
    number: int
    """How many jobs the client has had before this one."""
    work: Computation
    buffers: Buffers = None
    """The model's buffers as sent, flattened."""
    augmented: bool = True
    """False for a gradient that is taken for a metric, and so on the rows as they are."""
    takes_patch: bool = False
    """Whether its result may have a `patch` in the place of `x`."""


def check_engine(engine: str) -> None:
    if engine not in ENGINES:
        raise InputError(unknown("engine", engine, ENGINES))
