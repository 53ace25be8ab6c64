"""Ways to deal the training rows to the clients. None retries, so each ends in time near-linear in its input."""

import warnings
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field, field_validator

from fedsim_des.core.errors import InputError, InputWarning
from fedsim_des.core.options import Component, Count
from fedsim_des.problems.counting import Ints, apportion, shuffled_by_group
from fedsim_des.problems.dataset import Dataset, Samples
from fedsim_des.problems.strata import in_proportion, strata

KEY = ("problem", "partition")
UNUSED = -1


class Partition(Component, family="partition"):
    """How the training rows are dealt to the clients."""

    skews_classes: ClassVar[bool] = True
    """Whether a client's mix of classes is more than chance, so that its held-out rows should have the same."""
    leaves_rows: ClassVar[bool] = False
    """Whether a row's owner may be `UNUSED`."""

    def owners(self, data: Dataset, rows: Ints, clients: int, rng: np.random.Generator) -> Ints:
        """The client of each of `rows`, which index `data.train` in file order."""
        raise NotImplementedError

    def held_out(
        self, data: Dataset, rows: Ints, owners: Ints, part: Samples, held: Ints, rng: np.random.Generator
    ) -> Ints:
        """The client of each of the `held` rows of `part`, given the `owners` of the training `rows`."""
        classes, wanted = (strata(data, rows, y) for y in (data.train.y[rows], part.y[held]))
        if classes is None or wanted is None or not self.skews_classes:
            classes, wanted = np.zeros_like(rows), np.zeros_like(held)
        return in_proportion(classes, owners, wanted, rng)

    def _classes(self, data: Dataset, rows: Ints) -> Ints:
        if (classes := strata(data, rows, data.train.y[rows])) is None:
            raise InputError(f"'{self.kind}' needs one class a row; for this data use iid, contiguous or natural", KEY)
        return np.unique(classes, return_inverse=True)[1]


class Contiguous(Partition, kind="contiguous"):
    """Consecutive rows in file order. Sizes differ by at most one, and the larger clients come first."""

    def owners(self, data: Dataset, rows: Ints, clients: int, rng: np.random.Generator) -> Ints:
        return _in_equal_blocks(len(rows), clients)

    def held_out(
        self, data: Dataset, rows: Ints, owners: Ints, part: Samples, held: Ints, rng: np.random.Generator
    ) -> Ints:
        if part is data.train:
            return owners[np.searchsorted(rows, held).clip(max=len(rows) - 1)]
        return owners[np.arange(len(held)) * len(rows) // len(held)]


class Iid(Partition, kind="iid"):
    """Rows at random. Sizes differ by at most one."""

    skews_classes = False

    def owners(self, data: Dataset, rows: Ints, clients: int, rng: np.random.Generator) -> Ints:
        return rng.permutation(_in_equal_blocks(len(rows), clients))


class Natural(Partition, kind="natural"):
    """The clients that the data itself names."""

    subset: bool = False
    """Allow `clients` to be fewer than the data names: each seed then draws that many, and leaves out the rest."""

    def members(self, data: Dataset, clients: int, rng: np.random.Generator) -> Ints:
        """Which of the data's clients take part, in their order."""
        if data.client_names is None:
            raise InputError("this data names no clients; use iid, dirichlet, classes or contiguous", KEY)
        named = len(data.client_names)
        if clients > named or (clients < named and not self.subset):
            way = "partition: iid" if clients > named else "partition: {kind: natural, subset: true}"
            raise InputError(
                f"the data names {named:,} clients, not {clients:,}. Leave out 'clients', or set '{way}'", ("clients",)
            )
        return np.sort(rng.choice(named, clients, replace=False))

    def owners(self, data: Dataset, rows: Ints, clients: int, rng: np.random.Generator) -> Ints:
        assert data.train.client is not None
        return np.searchsorted(self.members(data, clients, rng), data.train.client[rows])


class Dirichlet(Partition, kind="dirichlet"):
    """Each class is shared out in proportions drawn from a symmetric Dirichlet. Clients may be left empty."""

    alpha: Annotated[float, Field(gt=0)] = 0.5
    """The concentration: small values put each class on few clients, and large ones approach iid."""

    def owners(self, data: Dataset, rows: Ints, clients: int, rng: np.random.Generator) -> Ints:
        # Polya's urn has the same law, and needs no table of classes by clients: the row of rank j in its class goes
        # to a uniform client with chance N alpha / (N alpha + j), and otherwise follows a random earlier row.
        order, rank = shuffled_by_group(self._classes(data, rows), rng)
        follows = rng.random(len(rows)) < rank / (rank + clients * self.alpha)
        leader = np.arange(len(rows)) - follows * (1 + rng.integers(np.maximum(rank, 1)))
        while not np.array_equal(further := leader[leader], leader):
            leader = further
        owners = np.empty_like(rows)
        owners[order] = rng.integers(clients, size=len(rows))[leader]
        return owners


class Classes(Partition, kind="classes"):
    """Power-law sizes, and a few classes to each client."""

    per_client: tuple[Count, Count] = (1, 6)
    """The fewest and the most classes that a client holds, such as `[1, 6]`; or one number."""
    exponent: Annotated[float, Field(ge=0, le=10)] = 1.0
    """The k-th largest client aims at a size proportional to k^-exponent, as far as its classes allow. 0 is equal."""

    @field_validator("per_client", mode="before")
    @classmethod
    def _from_number(cls, value: Any) -> Any:
        return (value, value) if isinstance(value, int) else value

    @field_validator("per_client")
    @classmethod
    def _in_order(cls, value: tuple[int, int]) -> tuple[int, int]:
        if value[0] > value[1]:
            raise ValueError("give the fewest classes first, then the most")
        return value

    def owners(self, data: Dataset, rows: Ints, clients: int, rng: np.random.Generator) -> Ints:
        labels = self._classes(data, rows)
        supply = np.bincount(labels)
        wanted = rng.permutation(np.arange(1.0, clients + 1) ** -self.exponent)
        holder, held = self._holdings(len(supply), clients, rng)
        amounts = np.ones(len(holder))
        for _ in range(30):  # Sinkhorn scaling, between the sizes wanted and the rows that each class has.
            amounts *= (wanted / np.bincount(holder, amounts))[holder]
            amounts = np.maximum(amounts * (supply / np.bincount(held, amounts))[held], 1e-9)
        by_class = np.split(np.argsort(held, kind="stable"), np.cumsum(np.bincount(held))[:-1])
        owners = np.empty_like(rows)
        owners[shuffled_by_group(labels, rng)[0]] = np.concatenate(
            [np.repeat(holder[i], apportion(n, amounts[i], floor=1)) for n, i in zip(supply, by_class, strict=True)]
        )
        return owners

    def _holdings(self, classes: int, clients: int, rng: np.random.Generator) -> tuple[Ints, Ints]:
        """Distinct pairs of a client and a class, in which every client and every class appears."""
        fewest, most = (min(bound, classes) for bound in self.per_client)
        counts = rng.integers(fewest, most + 1, size=clients)
        if clients * most < classes:
            message = f"{clients} clients of {most} classes each cannot hold all {classes} classes, so some hold more"
            warnings.warn(message, InputWarning, stacklevel=2)
            counts = apportion(classes, np.ones(clients))
        elif counts.sum() < classes:
            counts += apportion(classes - counts.sum(), most - counts)
        held = np.concatenate([rng.choice(classes, count, replace=False) for count in counts])
        missing = np.setdiff1d(np.arange(classes), held)
        repeats = np.delete(np.arange(len(held)), np.unique(held, return_index=True)[1])
        held[rng.choice(repeats, len(missing), replace=False)] = missing
        return np.repeat(np.arange(clients), counts), held


def _in_equal_blocks(rows: int, clients: int) -> Ints:
    return np.repeat(np.arange(clients), rows // clients + (np.arange(clients) < rows % clients))
