"""What a server can ask a client to compute. These records are all that algorithms and the engine share.

Below, f_i is client i's mean loss plus the problem's `l2` and penalty, and a vector is the model's trainable
parameters, flattened. Nobody changes a vector in place once it has been sent or returned.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedsim_des.core.options import Component

Vector = NDArray[np.floating]
Buffers = NDArray[np.float64] | None
"""A model's buffers, flattened; None if it has none."""
Statistic = Literal["loss", "squared_loss", "grad_norm"]
Decay = Annotated[float, Field(ge=0, lt=1)]


class LocalOptimizer(Component, family="local optimizer"):
    """How a client turns a gradient into a step. Its state starts afresh with each job."""

    weight_decay: float = Field(0, ge=0)
    """Adds this multiple of the parameters to each gradient, after clipping."""
    clip: float | None = Field(None, gt=0)
    """The largest norm of a gradient; longer ones are scaled down."""

    def effective_steps(self, steps: int) -> float | None:
        """How far `steps` move along a steady gradient, in plain steps; None if that depends on the gradient."""
        return None


class SGD(LocalOptimizer, kind="sgd"):
    """Stochastic gradient descent, as in `torch.optim.SGD`."""

    momentum: Decay = 0
    """The share of the last step's direction that is kept."""

    def effective_steps(self, steps: int) -> float | None:
        kept = self.momentum
        return None if self.clip else (steps - kept * (1 - kept**steps) / (1 - kept)) / (1 - kept)


PLAIN = (None, SGD.model_validate({}))
"""The optimizers whose step is the gradient itself."""


class Adam(LocalOptimizer, kind="adam"):
    """Adam, as in `torch.optim.Adam`."""

    betas: tuple[Decay, Decay] = (0.9, 0.999)
    """The decay of the first and second moments."""
    eps: float = Field(1e-8, gt=0)
    """Added to the denominator."""


@dataclass(slots=True)
class Descend:
    """From y = start, repeat `y -= lr * (grad f_i(y) + shift + own_shift + prox * (y - anchor))`.

    A minibatch is `batch_size` of the client's rows, drawn with replacement. With `batch_size=None`, or a client
    with no more rows than that, every step uses all its rows.
    """

    start: Vector
    steps: int
    lr: float
    batch_size: int | None = None
    epochs: bool = False
    """Walk through reshuffled passes over the rows instead; the last batch of a pass may be short."""
    prox: float = 0.0
    anchor: Vector | None = None
    """The centre of the proximal term; `start` if None."""
    shift: Vector | None = None
    own_shift: Vector | None = None
    """A further shift that the client already holds, so it does not travel."""
    recentre: Vector | None = None
    """A global gradient g: adds `g - grad f_i(start)` to the shift, at the price of one more exact gradient."""
    damping: float = 1.0
    """A factor on what `recentre` adds."""
    optimizer: LocalOptimizer | None = None
    """Takes the bracket above as its gradient. None is plain SGD."""
    best: bool = False
    """Return the iterate after step 1..steps at which the bracket is shortest, at the price of one more gradient."""
    gradient_at_start: bool = False
    """Also return the exact `grad f_i(start)`."""
    statistics: frozenset[Statistic] = frozenset()

    def passes(self, rows: int) -> tuple[int, int]:
        """The gradient calls that this takes on a client with `rows` rows, and the samples that they read."""
        batch = min(self.batch_size or rows, rows)
        calls = self.steps + self.best
        samples = calls * batch
        if self.epochs and batch:
            whole, rest = divmod(calls, -(-rows // batch))
            samples = whole * rows + rest * batch
        exact = self.recentre is not None or self.gradient_at_start
        return calls + exact, samples + exact * rows


@dataclass(slots=True)
class Gradient:
    """`grad f_i` at each of `points`, all on one minibatch, or exact if `batch_size` is None."""

    points: tuple[Vector, ...]
    batch_size: int | None = None
    statistics: frozenset[Statistic] = frozenset()
    """Taken at the first point."""
    mix: tuple[float, ...] | None = None
    """The client adds up its gradients with these factors, and replies with that one vector."""
    lossless: bool = False
    """It passes by the channels, and is billed whole: for a measurement that compression would ruin."""

    def passes(self, rows: int) -> tuple[int, int]:
        return len(self.points), len(self.points) * min(self.batch_size or rows, rows)


@dataclass(slots=True)
class Loss:
    """The client's mean loss at `point`, without `l2` or penalty. It is timed and charged as one gradient call."""

    point: Vector
    batch_size: int | None = None

    def passes(self, rows: int) -> tuple[int, int]:
        return 1, min(self.batch_size or rows, rows)


@dataclass(slots=True)
class Fetch:
    """The client sends a vector that it holds from an earlier job, and computes nothing. It is in `gradients`."""

    vector: Vector

    def passes(self, rows: int) -> tuple[int, int]:
        return 0, 0


@dataclass(slots=True)
class Declared:
    """Work that a self-contained method does itself. It only says how large that is, and fills in its reply."""

    steps: int
    samples: int
    bytes_down: float
    bytes_up: float
    forward: bool = False
    """Whether its steps are forward passes alone."""

    def passes(self, rows: int) -> tuple[int, int]:
        return self.steps, self.samples


Computation = Descend | Gradient | Loss
Work = Computation | Fetch | Declared


@dataclass(slots=True)
class Patch:
    """A vector that is `scale` times another in all but a few entries."""

    scale: np.floating
    indices: NDArray[np.integer]
    values: Vector

    def applied(self, base: Vector) -> Vector:
        vector = base * self.scale
        vector[self.indices] = self.values
        return vector


@dataclass(slots=True)
class Result:
    """The numbers that a piece of work produced. What was not asked for is None."""

    x: Vector | None = None
    """Where a descent ended."""
    gradients: tuple[Vector, ...] = ()
    """One for each point of a `Gradient`, or the one of `gradient_at_start`."""
    loss: float | None = None
    """The mean per-sample loss over all samples read, without `l2` or penalty."""
    squared_loss: float | None = None
    """The mean squared per-sample loss over all samples read."""
    grad_norm: float | None = None
    """The root mean square, over the steps, of the norm of the minibatch gradient of f_i."""
    buffers: Buffers = None
    """The model's buffers after a descent or at a gradient's first point, flattened; None if it has none."""
    update: Vector | None = None
    """What channels made of `x - start`. It then stands in the place of `x`."""
    patch: Patch | None = None
    """On sparse data, `x` as a patch on `start`, which stands in its place and takes far less memory."""
