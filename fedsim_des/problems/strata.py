"""One class for each row, whatever the task: what partitions skew, and what held-out rows follow."""

import numpy as np
from numpy.typing import NDArray

from fedsim_des.problems.counting import Ints, shuffled_by_group
from fedsim_des.problems.dataset import Dataset

BINS = 10


def strata(data: Dataset, rows: Ints, y: NDArray) -> Ints | None:
    """The class of each row of `y`, by a rule that the training `rows` decide. Sequences and quadratics have none.

    A regression target's is its tenth of the first target's values. A row with several labels has its rarest.
    """
    if data.task == "regression":
        return np.searchsorted(np.quantile(data.train.y[rows, 0], np.arange(1, BINS) / BINS), y[:, 0])
    if data.multilabel:
        present = y[:, np.argsort((data.train.y[rows] == 1).sum(0), kind="stable")] == 1
        return np.where(present.any(1), present.argmax(1), y.shape[1])
    return None if data.classes is None else y


def in_proportion(classes: Ints, owners: Ints, held: Ints, rng: np.random.Generator) -> Ints:
    """An owner for each `held` row, so that each client's share of a class is its share of it in `classes`.

    Rows of a class that nobody trains on go by the clients' sizes.
    """
    names, codes = np.unique(classes, return_inverse=True)
    places = np.searchsorted(names, held).clip(max=len(names) - 1)
    wanted = np.where(names[places] == held, places, len(names))
    # Clients line up in a random order, and each class's held rows are laid evenly along its training rows.
    line = rng.permutation(clients := int(owners.max()) + 1)
    queue = np.sort(codes * clients + line[owners]) % clients
    sizes = np.append(np.bincount(codes), len(codes))
    if (wanted == len(names)).any():
        queue = np.append(queue, np.sort(queue))
    order, rank = shuffled_by_group(wanted, rng)
    own = wanted[order]
    along = ((rank + rng.random(len(sizes))[own]) / np.bincount(wanted)[own] * sizes[own]).astype(np.int64)
    dealt = np.empty(len(held), np.int64)
    dealt[order] = np.argsort(line)[queue[(np.cumsum(sizes) - sizes)[own] + np.minimum(along, sizes[own] - 1)]]
    return dealt
