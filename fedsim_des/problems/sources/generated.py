"""Data sets that are drawn from a seed."""

from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from fedsim_des.core.options import Count, Probability
from fedsim_des.core.streams import stream
from fedsim_des.problems.counting import Ints, apportion
from fedsim_des.problems.dataset import Dataset, Samples
from fedsim_des.problems.memory import require_memory
from fedsim_des.problems.sources.base import Generated

Spread = Annotated[float, Field(ge=0, le=1e6)]
_PIECE = 2**16


class Synthetic(Generated, kind="synthetic"):
    """Synthetic(alpha, beta) of Li et al., "Federated Optimization in Heterogeneous Networks" (2020).

    Client k has u ~ N(0, alpha), entries of W and b ~ N(u, 1), B ~ N(0, beta) and entries of v ~ N(B, 1). Its rows
    are x ~ N(v, diag(j^-1.2)) and y = argmax(xW + b). Sizes are lognormal(4, 2) + 50.
    """

    default_test_fraction: ClassVar[float] = 0.2

    alpha: Spread = 1.0
    """The standard deviation of u. It shifts all of a client's logits alike, so it has no effect on the data."""
    beta: Spread = 1.0
    """The standard deviation of B: how far the clients' features differ."""
    samples: Count | None = None
    """Rescale the sizes to this many training rows in all. Otherwise a client has about 450 on average."""
    features: Annotated[int, Field(ge=1, le=10**5)] = 60
    """The length of x."""
    classes: Annotated[int, Field(ge=2, le=10**3)] = 10
    """The number of classes."""

    def generate(self, clients: int, seed: int, dtype: str, test: float, validation: float) -> Dataset:
        natural = stream(seed, "synthetic sizes").lognormal(4, 2, clients).astype(np.int64) + 50
        total = self.samples or int(natural.sum())
        row_bytes = self.features * np.dtype(dtype).itemsize + 32
        require_memory(total * (1 + test + validation) * row_bytes, f"{total:,} rows", "Set a lower 'samples'")
        sizes = _split_sizes(apportion(total, natural, floor=1) if self.samples else natural, test, validation)
        deviation = np.arange(1, self.features + 1, dtype=np.float32) ** -0.6
        splits = {}
        for name, size in sizes.items():
            # Drawn in float32 whatever the dtype, so that both precisions see the same problem.
            x = stream(seed, f"synthetic {name}").standard_normal((size.sum(), self.features), dtype=np.float32)
            x *= deviation
            splits[name] = Samples(x, np.empty(len(x), dtype=np.int64), np.repeat(np.arange(clients), size))
        self._label([(splits[name], [0, *np.cumsum(size).tolist()]) for name, size in sizes.items()], clients, seed)
        cast = {name: Samples(rows.x.astype(dtype, copy=False), rows.y, rows.client) for name, rows in splits.items()}
        return Dataset(
            cast["train"], "classification", self.classes, cast.get("test"), cast.get("validation"), range(clients)
        )

    def _label(self, splits: list[tuple[Samples, list[int]]], clients: int, seed: int) -> None:
        """Move each client's rows to its own mean, and label them by its own model."""
        rng = stream(seed, "synthetic clients")
        for client, centre in enumerate(rng.normal(0, self.beta, clients).astype(np.float32)):
            draws = rng.standard_normal((self.features + 1, self.classes + 1), dtype=np.float32)
            weights, bias, mean = draws[1:, 1:], draws[0, 1:], draws[1:, 0] + centre
            for rows, edges in splits:
                if (start := edges[client]) < (end := edges[client + 1]):
                    rows.x[start:end] += mean
                    rows.y[start:end] = (rows.x[start:end] @ weights + bias).argmax(axis=1)


class Quadratic(Generated, kind="quadratic"):
    """The similar quadratics of Jiang, Rodomanov and Stich (2026): f_i(w) = mean_j (w - b_ij)' A_ij (w - b_ij) / 2.

    Entries of b are U(0, 10). Each A is diagonal: a shared U(0, 110), plus noise of its own, clipped to [1, 100].
    """

    dimension: Count = 1000
    """The number of parameters."""
    terms: Count = 5
    """Terms, and so rows, to a client."""
    noise: Spread = 18.0
    """Each entry of each A adds its own U(0, noise). At 0, all clients have the same curvature."""
    flat: Probability = 0
    """The share of coordinates whose curvature is 1e-6 for every client, which makes the problem ill-conditioned."""

    def generate(self, clients: int, seed: int, dtype: str, test: float, validation: float) -> Dataset:
        total = clients * self.terms
        nbytes = total * (1 + test + validation) * 2 * self.dimension * 8
        require_memory(nbytes, f"{total:,} terms", "Lower 'dimension', 'terms' or 'clients'")
        rng = stream(seed, "quadratic")
        shared = rng.uniform(0, 110, self.dimension)
        flat = rng.choice(self.dimension, round(self.flat * self.dimension), replace=False)
        splits = {}
        for name, size in _split_sizes(np.full(clients, self.terms), test, validation).items():
            x, draws = np.empty((size.sum(), 2, self.dimension), dtype), stream(seed, f"quadratic {name}")
            # Drawn in float64 whatever the dtype, a piece at a time so that no second copy is held.
            for piece in np.array_split(x, min(len(x), x.size // _PIECE + 1)):
                curvature, centre = draws.random(piece.shape).swapaxes(0, 1)
                piece[:, 0], piece[:, 1] = np.clip(shared + self.noise * curvature, 1, 100), 10 * centre
                piece[:, 0, flat] = 1e-6
            splits[name] = Samples(x, np.zeros((len(x), 1), dtype=dtype), np.repeat(np.arange(clients), size))
        return Dataset(splits["train"], "quadratic", 1, splits.get("test"), splits.get("validation"), range(clients))


def _split_sizes(train: Ints, test: float, validation: float) -> dict[str, Ints]:
    """Each client's rows in each split that is asked for."""
    ratios = {"test": test, "validation": validation}
    return {"train": train} | {
        name: apportion(max(1, round(ratio * train.sum())), train) for name, ratio in ratios.items() if ratio
    }
