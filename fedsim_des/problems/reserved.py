"""A partition that ties classes to a group of the fleet. Name it as `fedsim_des.problems.reserved:Reserved`."""

import numpy as np

from fedsim_des.core.errors import InputError
from fedsim_des.core.options import Count
from fedsim_des.problems.counting import Ints
from fedsim_des.problems.dataset import Dataset
from fedsim_des.problems.partitions import KEY, Dirichlet


class Reserved(Dirichlet):
    """The last clients alone hold the last classes. Each side shares out its own classes as `dirichlet` does."""

    classes: Count
    """How many classes are reserved."""
    holders: Count
    """How many clients hold them."""

    def owners(self, data: Dataset, rows: Ints, clients: int, rng: np.random.Generator) -> Ints:
        labels = self._classes(data, rows)
        reserved, others = labels > labels.max() - self.classes, clients - self.holders
        if others < 1 or reserved.all():
            raise InputError("this leaves no clients, or no classes, that are not reserved", KEY)
        owners = np.empty_like(rows)
        owners[~reserved] = super().owners(data, rows[~reserved], others, rng)
        owners[reserved] = others + super().owners(data, rows[reserved], self.holders, rng)
        return owners
