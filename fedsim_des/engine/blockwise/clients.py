"""Scoring each client by the user's own code, which cannot be done for all in one pass."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim_des.engine.blockwise.splits import SplitReader
from fedsim_des.problems.objective import own_metric
from fedsim_des.problems.outputs import of_rows
from fedsim_des.problems.padding import is_real


def one_by_one(score: Callable[[NDArray], float], reader: SplitReader) -> NDArray:
    """`score` of each client's places in the split. It is NaN where that fails, as a ranking may on one class."""
    found, (order, edges) = np.full(reader.clients, np.nan), reader.by_client
    with warnings.catch_warnings(action="ignore"):
        for client in np.flatnonzero(np.diff(edges)):
            with suppress(Exception):
                found[client] = score(order[edges[client] : edges[client + 1]])
    return found


def own_metric_by_client(metric: Any, outputs: Any, targets: Any, reader: SplitReader) -> NDArray:
    import torch

    ignored, rows = reader.criterion.ignored, len(targets)
    values = torch.as_tensor(metric(outputs, targets), dtype=torch.float64)
    if values.shape[:1] == (rows,) and (targets.is_floating_point() or is_real(targets, ignored).all()):
        means, bins = values.reshape(rows, -1).mean(1).numpy(), reader.owners + 1
        sums, counts = (np.bincount(bins, weights, reader.clients + 1)[1:] for weights in (means, None))
        return sums / np.where(counts > 0, counts, np.nan)
    return one_by_one(lambda own: own_metric(metric, of_rows(outputs, own, rows), targets[own], None, ignored), reader)
