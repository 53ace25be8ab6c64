"""What a Byzantine client does: it trains on wrong labels, or sends something other than what it computed."""

from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedsim_des.core.options import Component
from fedsim_des.core.work import Vector
from fedsim_des.problems.instance import Instance
from fedsim_des.problems.padding import is_real

BUFFERS = "buffers"


@dataclass
class Cohort:
    """What attackers know of one kind of vector: how their cohort, themselves included, really computed it."""

    name: str
    """That of the vector in an upload, such as `update` or `gradient`, or `buffers` for the buffers' change."""
    vectors: list[Vector]
    attackers: int
    """How many of its replies are attackers'."""
    size: int
    """How many replies it has. Under `privacy`, `vectors` are only the attackers' own."""

    @cached_property
    def mean(self) -> Vector:
        return sum(self.vectors[1:], self.vectors[0]) / len(self.vectors)

    @cached_property
    def deviation(self) -> Vector:
        """Each coordinate's sample standard deviation; zero for a single vector."""
        return np.sqrt(sum((vector - self.mean) ** 2 for vector in self.vectors) / max(1, len(self.vectors) - 1))


class Attack(Component, family="attack"):
    """Changes the labels that a client trains on, or what it sends. It takes no time, and changes no bytes."""

    def relabel(self, labels: NDArray, data: Instance, rng: np.random.Generator) -> NDArray:
        """The labels that the group trains on, in place of the true `labels` of all its rows."""
        return labels

    def forge(self, vector: Vector, cohort: Cohort, rng: np.random.Generator) -> Vector:
        """What a client sends in place of a `vector` that it computed. Never change the one given."""
        return vector

    @property
    def relabels(self) -> bool:
        return type(self).relabel is not Attack.relabel

    def forges(self, name: str) -> bool:
        """Whether it changes the vector of this name."""
        return type(self).forge is not Attack.forge


class LabelFlip(Attack, kind="label_flip"):
    """Trains on class `C - 1 - y`, and leaves padding alone. A regression target is mirrored within its range."""

    def relabel(self, labels: NDArray, data: Instance, rng: np.random.Generator) -> NDArray:
        if data.task == "regression":
            targets = data.train.y[data.train.rows]
            return targets.min(0) + targets.max(0) - labels
        classes = np.flatnonzero(is_real(np.arange(data.classes), data.ignored))
        real, flipped = is_real(labels, data.ignored), labels.copy()
        flipped[real] = classes[::-1][np.searchsorted(classes, labels[real])]
        return flipped


class _Forgery(Attack):
    buffers: bool = True
    """Whether it also forges the change of the buffers, which can make a BatchNorm variance negative."""

    def forges(self, name: str) -> bool:
        return self.buffers or name != BUFFERS


class SignFlip(_Forgery, kind="sign_flip"):
    """Sends the opposite of what it computed."""

    scale: float = Field(1, ge=0)
    """A factor on its length."""

    def forge(self, vector: Vector, cohort: Cohort, rng: np.random.Generator) -> Vector:
        return -self.scale * vector


class Noise(_Forgery, kind="noise"):
    """Sends Gaussian noise in place of what it computed."""

    scale: float = Field(10, ge=0)
    """The standard deviation, as a multiple of the true vector's root mean square."""

    def forge(self, vector: Vector, cohort: Cohort, rng: np.random.Generator) -> Vector:
        return rng.normal(0, self.scale * np.sqrt(np.square(vector, dtype=float).mean()), vector.shape)


class LittleIsEnough(_Forgery, kind="little_is_enough"):
    """All send their cohort's mean less `z` standard deviations, in each coordinate (Baruch et al. 2019)."""

    z: float | None = None
    """By default the paper's: the largest that still wins a majority, given the attackers in the cohort."""

    def forge(self, vector: Vector, cohort: Cohort, rng: np.random.Generator) -> Vector:
        z = largest_z(cohort.size, cohort.attackers) if self.z is None else self.z
        return cohort.mean - z * cohort.deviation


def largest_z(cohort: int, attackers: int) -> float:
    """The normal quantile beyond which lie as many honest replies as the attackers lack for a majority."""
    honest, lacking = cohort - attackers, cohort // 2 + 1 - attackers
    # With a majority of their own the quantile would be infinite, so they go as far as the cohort's outermost reply.
    beyond = lacking / honest if lacking > 0 else 1 / cohort
    return NormalDist().inv_cdf(max(0.5, 1 - beyond))
