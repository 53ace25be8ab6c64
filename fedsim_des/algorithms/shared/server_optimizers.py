"""How the server applies a round's aggregated update (Reddi et al. 2021)."""

import numpy as np
from pydantic import Field

from fedsim_des.algorithms.shared.schedules import Schedule
from fedsim_des.core.options import Component
from fedsim_des.core.work import Decay, Vector

Moments = dict[str, Vector]


class ServerOptimizer(Component, family="server optimizer"):
    """Treats the aggregated update as a negative gradient."""

    lr: Schedule = 1.0  # type: ignore[assignment]
    """The server's rate: a number, or a schedule over rounds."""

    def apply(self, x: Vector, update: Vector, moments: Moments, round: int) -> Vector:
        return x + self.lr.at(round) * self.direction(update, moments)

    def direction(self, update: Vector, moments: Moments) -> Vector:
        """The step at rate 1. `moments` starts empty and is the optimiser's to fill."""
        raise NotImplementedError(f"{type(self).__name__} needs a `direction` method")


class ServerSGD(ServerOptimizer, kind="sgd"):
    """Adds `lr` times the update."""

    def direction(self, update: Vector, moments: Moments) -> Vector:
        return update


class Momentum(ServerOptimizer, kind="momentum"):
    """FedAvgM: `m = momentum m + update`."""

    momentum: Decay = 0.9
    """The share of the last direction that is kept."""

    def direction(self, update: Vector, moments: Moments) -> Vector:
        moments["first"] = self.momentum * moments.get("first", 0.0) + update
        return moments["first"]


class Nesterov(Momentum, kind="nesterov"):
    """Momentum that looks ahead, as in `torch.optim.SGD(nesterov=True)`: the step is `update + momentum m`."""

    def direction(self, update: Vector, moments: Moments) -> Vector:
        return update + self.momentum * super().direction(update, moments)


class ServerAdam(ServerOptimizer, kind="adam"):
    """FedAdam: `m / (sqrt(v) + eps)`, with v starting at `eps ** 2` and no bias correction."""

    lr: Schedule = 0.01  # type: ignore[assignment]
    """The server's rate: a number, or a schedule over rounds."""
    betas: tuple[Decay, Decay] = (0.9, 0.99)
    """The decay of the first and second moments."""
    eps: float = Field(1e-3, gt=0)
    """The degree of adaptivity, tau."""

    def direction(self, update: Vector, moments: Moments) -> Vector:
        first = moments["first"] = self.betas[0] * moments.get("first", 0.0) + (1 - self.betas[0]) * update
        second = moments.get("second", self.eps**2)
        second = moments["second"] = second - (1 - self.betas[1]) * self._decrease(second, update**2)
        return first / (self._scale(second, moments) ** 0.5 + self.eps)

    def _scale(self, second: Vector, moments: Moments) -> Vector:
        return second

    def _decrease(self, second: Vector | float, squared: Vector) -> Vector:
        return second - squared


class AmsGrad(ServerAdam, kind="amsgrad"):
    """FedAdam, dividing by each entry's largest v so far (Reddi et al. 2018). With `fedbuff`, the update of FADAS."""

    def _scale(self, second: Vector, moments: Moments) -> Vector:
        moments["largest"] = np.maximum(moments.get("largest", second), second)
        return moments["largest"]


class Yogi(ServerAdam, kind="yogi"):
    """FedYogi: FedAdam, with v changed by at most `(1 - beta) update ** 2`."""

    def _decrease(self, second: Vector | float, squared: Vector) -> Vector:
        return squared * np.sign(second - squared)
