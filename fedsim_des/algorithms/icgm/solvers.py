"""How many steps a delegate takes on its subproblem, and which iterate it returns."""

from typing import Any, ClassVar

from pydantic import Field

from fedsim_des.core.options import MOST_STEPS, Component, Steps
from fedsim_des.federation.federation import Federation


class LocalSolver(Component, family="local solver"):
    """The length of a local solve. A bare number is `constant`."""

    returns_best: ClassVar[bool] = False

    @classmethod
    def expand(cls, value: Any) -> Any:
        number = isinstance(value, int | float) or (isinstance(value, str) and value.isdigit())
        return {"kind": "constant", "steps": value} if number else value

    def draw(self, fed: Federation, suggested: float) -> int:
        """This round's steps, where the method's other parameters suggest so many on average."""
        raise NotImplementedError(f"{type(self).__name__} needs a `draw` method")


class ConstantSolver(LocalSolver, kind="constant"):
    """A fixed number of steps. It returns the iterate with the smallest gradient of the subproblem."""

    returns_best = True

    steps: Steps
    """The number of steps."""

    def draw(self, fed: Federation, suggested: float) -> int:
        return self.steps

    def __plain__(self) -> int:
        return self.steps


class GeometricSolver(LocalSolver, kind="geometric"):
    """A geometric number of steps, from 1 up. It returns the last iterate."""

    mean: float | None = Field(None, ge=1, le=MOST_STEPS)
    """1 / p. By default it follows from the method's other parameters."""

    def draw(self, fed: Federation, suggested: float) -> int:
        return int(fed.rng("local steps").geometric(1 / (self.mean or suggested)))
