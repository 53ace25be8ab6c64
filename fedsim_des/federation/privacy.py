"""Client-level differential privacy: what is clipped, how much noise it gets, and what that spends."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from fedsim_des.core.errors import InputError
from fedsim_des.core.layout import Layout
from fedsim_des.core.options import Options
from fedsim_des.core.work import Buffers, Vector
from fedsim_des.federation.accounting import ORDERS, Draws, Exposure, Turns, least_noise
from fedsim_des.federation.records import RunEnded
from fedsim_des.federation.setting import Setting

COUNT_SHARE = 0.1
"""Under adaptive clipping, the share of each round's privacy that goes to the count of unclipped updates."""
CLIP_RATE = 0.2
"""The rate at which an adaptive clip moves, as in Andrew et al. 2021."""
MOST_TRACKED = 10_000
"""In a larger fleet a Poisson sample is charged to every client, online or not, which keeps accounting cheap."""
ONE_SUM_A_SAMPLE = (
    "under `privacy`, a method on Poisson samples must make exactly one `fed.aggregate` of each and no other, "
    "with the replies and weights that the round gave it"
)


class Privacy(Options):
    """Client-level differential privacy: each update is clipped, and the server adds Gaussian noise to their sum."""

    clip: Annotated[float, Field(gt=0)] | Literal["adaptive"] = 1.0
    """The largest norm of a client's update. `adaptive` follows a `quantile` of the norms, privately."""
    noise: float | None = Field(None, ge=0, le=1e6)
    """The deviation of the noise on the sum, as a multiple of `clip`. It is 1 unless this or `epsilon` is given."""
    epsilon: float | None = Field(None, ge=1e-3, le=1e6)
    """Use the least noise that keeps the whole run, until its budget in `stop` is spent, within this epsilon."""
    delta: float = Field(1e-5, ge=1e-100, lt=1)
    """The delta at which epsilon is stated."""
    quantile: float = Field(0.5, gt=0, lt=1)
    """The share of the updates that an adaptive clip leaves whole."""
    initial_clip: float = Field(0.1, gt=0)
    """Where an adaptive clip starts."""

    @model_validator(mode="before")
    @classmethod
    def _noise_by_default(cls, options: Any) -> Any:
        unset = isinstance(options, Mapping) and options.get("noise") is None and options.get("epsilon") is None
        return {**options, "noise": 1.0} if unset else options

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.noise is not None and self.epsilon is not None:
            raise InputError("give noise or epsilon, not both; `stop.epsilon` ends a run at a budget", ("epsilon",))
        if self.noise and self.noise < 1e-3:
            raise InputError("must be at least 0.001, or 0 to clip alone", ("noise",))
        for key in ("quantile", "initial_clip"):
            if self.clip != "adaptive" and getattr(self, key) != Privacy.model_fields[key].default:
                raise InputError("this only has a meaning with `clip: adaptive`", (key,))
        return self

    def check(self, setting: Setting, secret_sample: bool) -> None:
        if secret_sample and not find_spec("opacus"):
            message = "accounting for a Poisson sample needs Opacus: pip install 'fedsim-des[privacy]'"
            raise InputError(message, ("privacy",))
        if self.epsilon and not setting.stop.budgets().keys() - {"epsilon"}:
            message = "the noise depends on the run's length: give `stop` a budget such as `rounds` or `time`"
            raise InputError(message, ("privacy", "epsilon"))


@dataclass
class PrivacyState:
    clip: float
    noise: float | None
    """None until it has been chosen for an epsilon."""
    epsilon: float = 0.0
    turns: Turns = field(default_factory=Turns)
    draws: Draws | None = None
    sampled: bool = False
    """Whether the sums so far were over secret samples."""
    recorded_clip: float | None = None


class Mechanism:
    """One run's clipping, noise and account. With no noise chosen yet, it only notes what would be charged."""

    def __init__(self, options: Privacy, setting: Setting, always_online: bool) -> None:
        self.options = options
        self.state = PrivacyState(options.initial_clip if options.clip == "adaptive" else options.clip, options.noise)
        self.draw: tuple[float, NDArray[np.intp]] | None = None
        """The rate of the open round's secret sample, and the rows of the account that it is charged to."""
        self.tracked = 1 if always_online or setting.clients > MOST_TRACKED else setting.clients
        self._budget = min(setting.stop.epsilon or math.inf, options.epsilon or math.inf)
        self._exposure = Exposure()
        self._statistics = _entries(setting.layout, ("running_mean", "running_var"))
        self._variances = _entries(setting.layout, ("running_var",))

    def open_sample(self, rate: float, rows: NDArray[np.intp]) -> None:
        if self.draw:
            raise InputError(ONE_SUM_A_SAMPLE)
        self.draw = rate, rows

    def charge(self, clients: list[int]) -> None:
        """Account for a sum over these replies, or end the run if the budget does not allow it."""
        state, draw, self.draw = self.state, self.draw, None
        if not draw:
            state.turns.charge(clients)
        state.sampled |= bool(draw)
        if state.sampled and (not draw or state.turns.most or len(set(clients)) < len(clients)):
            raise InputError(ONE_SUM_A_SAMPLE)
        if state.noise is None:
            if draw:
                self._exposure.note(draw[1], draw[0], self.tracked)
            return
        if not state.noise:
            epsilon = math.inf
        elif draw:
            state.draws = state.draws or Draws(np.zeros((self.tracked, len(ORDERS))))
            state.draws.charge(draw[1], draw[0], state.noise)
            epsilon = state.draws.epsilon(self.options.delta)
        else:
            epsilon = state.turns.epsilon(state.noise, self.options.delta)
        if epsilon > self._budget:
            raise RunEnded("budget", "epsilon budget spent")
        state.epsilon = epsilon

    def news(self) -> dict[str, Any] | None:
        """A row of the `privacy` table, after the first sum and whenever the clip has moved."""
        state = self.state
        changed, state.recorded_clip = state.clip != state.recorded_clip, state.clip
        row = {"clip": state.clip, "noise": state.noise, "delta": self.options.delta, "amplified": state.sampled}
        return row if changed else None

    def noise_needed(self) -> float:
        """The least noise under which all that has been noted keeps to the option `epsilon`."""
        account = self._exposure if self._exposure.rounds else self.state.turns
        if not (self._exposure.rounds or self.state.turns.most):
            return 1.0
        # Just short of it, or the last round would count as a spent budget.
        epsilon = (self.options.epsilon or 0) * (1 - 1e-6)
        if (noise := least_noise(lambda noise: account.epsilon(noise, self.options.delta), epsilon)) is None:
            raise InputError("`privacy.epsilon` is too small for the accounting to certify: raise it, or `delta`")
        return noise

    def with_statistics(self, update: Vector, before: Buffers, after: Buffers) -> Vector:
        """All that leaves a client: its update, then the change of its running statistics. Other buffers stay."""
        if not len(self._statistics):
            return update
        change = (
            np.zeros(len(self._statistics)) if before is None or after is None else (after - before)[self._statistics]
        )
        return np.concatenate([update, change], dtype=update.dtype)

    def moved(self, buffers: NDArray[np.float64], change: Vector) -> NDArray[np.float64]:
        """The buffers after a noisy change. No variance falls by more than half, so none reaches zero."""
        moved = buffers.copy()
        moved[self._statistics] += change
        moved[self._variances] = np.maximum(moved[self._variances], buffers[self._variances] / 2)
        return moved

    def noise(self, like: Vector, weight: float, rng: np.random.Generator) -> Vector:
        """The noise for a sum in which no reply has more than this weight."""
        deviation = (self.state.noise or 0) * self.state.clip * weight
        if self.options.clip == "adaptive":
            deviation /= math.sqrt(1 - COUNT_SHARE)
        noise = rng.standard_normal(len(like) + len(self._statistics), like.dtype)
        noise *= deviation
        return noise

    def adapt(self, unclipped: int, replies: int, expected: float, rng: np.random.Generator) -> None:
        """Move the clip by a noisy count, in which a reply is a half if it was left whole, and else minus a half."""
        count = unclipped - replies / 2 + rng.normal(0, (self.state.noise or 0) / 2 / math.sqrt(COUNT_SHARE))
        share = min(max(0.5 + count / expected, -1.0), 2.0)
        self.state.clip *= math.exp(-CLIP_RATE * (share - self.options.quantile))


def _entries(layout: Layout, endings: tuple[str, ...]) -> NDArray[np.intp]:
    """Where the buffers with such names lie among all."""
    sizes = np.array([math.prod(shape) for shape in layout.buffers.values()], int)
    return np.flatnonzero(np.repeat([name.endswith(endings) for name in layout.buffers], sizes))
