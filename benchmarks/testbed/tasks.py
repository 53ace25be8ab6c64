"""What the clients train: logistic regression from zero, by PyTorch's autograd."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

CLASSES = 10
BLOBS_LR = 0.02


@dataclass(frozen=True)
class Task:
    data: list[tuple[np.ndarray, np.ndarray]]
    lr: float
    decay: float = 0
    batches: Callable[[int, int, int], np.ndarray] | None = None
    """From a client, how many jobs it has had and the steps, each step's rows. Without it, gradients are exact."""
    l2: float = 0

    def start(self) -> np.ndarray:
        return np.zeros(CLASSES * (self.data[0][0].shape[1] + 1), np.float32)

    def update(self, client: int, model: np.ndarray, number: int, steps: int, earlier_jobs: int) -> np.ndarray:
        """What a job in round `number`, from 1, adds to the model."""
        x, y = map(torch.from_numpy, self.data[client])
        rate = self.lr / (1 + self.decay * (number - 1))
        w = torch.tensor(model, requires_grad=True)
        for rows in self.batches(client, earlier_jobs, steps) if self.batches else [slice(None)] * steps:
            (gradient,) = torch.autograd.grad(_cross_entropy(w, x[rows], y[rows]), w)
            with torch.no_grad():
                w -= rate * (gradient + self.l2 * w)
        return w.detach().numpy() - model

    def loss(self, model: np.ndarray) -> float:
        w = torch.from_numpy(model)
        total = sum(len(y) * _cross_entropy(w, torch.from_numpy(x), torch.from_numpy(y)) for x, y in self.data)
        return float(total / sum(len(y) for _, y in self.data))


def _cross_entropy(w: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(functional.linear(x, w[:-CLASSES].view(CLASSES, -1), w[-CLASSES:]), y)


def blobs(clients: int) -> Task:
    """Each client has its own mix of the classes. Gradients are exact, so the simulator can take the same steps."""
    rng = np.random.default_rng(0)
    centres = rng.normal(0, 0.6, (CLASSES, 20))
    labels = [rng.choice(CLASSES, 64, p=rng.dirichlet(np.ones(CLASSES))) for _ in range(clients)]
    return Task([(rng.normal(centres[y]).astype(np.float32), y) for y in labels], BLOBS_LR)
