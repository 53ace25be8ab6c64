"""Losses with hand-written gradients. Outputs are (outputs, lanes, width), so that sums run along whole lanes."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from fedsim_des.engine.arrays import Array, Arrays
from fedsim_des.problems.criterion import Score


class Head:
    """The last stage of a fused network."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays, self.xp = arrays, arrays.xp

    def encode(self, y: Array) -> Array:
        return y

    def __call__(self, z: Array, targets: Array, weights: Array, losses: bool) -> Array:
        """Return the losses if asked, and, given weights, overwrite `z` with the gradient of their weighted sum."""
        raise NotImplementedError

    def correct(self, z: Array, y: Array, threshold: float) -> Array:
        if y.ndim == 3:  # Several labels to a row.
            return ((z > threshold) == self.xp.moveaxis(y, -1, 0)).sum(0)
        if len(z) == 1:
            return (z[0] > threshold) == y
        # The first of the largest outputs, as argmax finds it, which is slow along this axis.
        ranks = self.arrays.put(np.arange(len(z), 0, -1, dtype=np.uint8 if len(z) < 256 else np.int64))
        return self.xp.amax((z == self.xp.amax(z, 0)) * ranks[:, None, None], 0) == len(z) - y


class CrossEntropy(Head):
    """A target is the position of its class's output in the flattened outputs.

    Here and in `BinaryCrossEntropy`, a label of padding counts as class 0, and its sample has no weight.
    """

    def __init__(self, arrays: Arrays) -> None:
        super().__init__(arrays)
        self._count: Callable[[int], Array] = lru_cache(maxsize=32)(lambda size: arrays.put(np.arange(size)))
        self._max: Array = np.maximum.reduce if self.xp is np else self.xp.amax
        self._sum: Array = np.add.reduce if self.xp is np else self.xp.sum

    def encode(self, y: Array) -> Array:
        samples = y.shape[1] * y.shape[2]
        return y * (y > 0) * samples + self._count(samples).reshape(y.shape[1:])

    def __call__(self, z: Array, targets: Array, weights: Array, losses: bool) -> Array:
        z -= self._max(z, 0)
        flat = z.reshape(-1)
        right = flat[targets] if losses else None
        self.xp.exp(z, out=z)
        total = self._sum(z, 0)
        if weights is not None:
            z *= weights / total
            flat[targets] -= weights
        return self.xp.log(total) - right if losses else None


class BinaryCrossEntropy(Head):
    """On one output. A target is 1 for class 0 and -1 for class 1."""

    def encode(self, y: Array) -> Array:
        return self.xp.asarray(1 - 2 * (y > 0), dtype=self.arrays.empty(0).dtype)

    def __call__(self, z: Array, targets: Array, weights: Array, losses: bool) -> Array:
        xp, error = self.xp, z[0] * targets
        if weights is not None:
            xp.divide(weights * targets, 1 + xp.exp(-error), out=z[0])
        return error.clip(min=0) + xp.log1p(xp.exp(-abs(error))) if losses else None


class MultiLabel(BinaryCrossEntropy):
    """The mean over the outputs of each one's cross-entropy."""

    def encode(self, y: Array) -> Array:
        return self.xp.moveaxis(super().encode(y), -1, 1)

    def __call__(self, z: Array, targets: Array, weights: Array, losses: bool) -> Array:
        found = super().__call__(z[None], targets, None if weights is None else weights / len(z), losses)
        return found.mean(0) if losses else None


class SquaredError(Head):
    """The mean over the outputs of the squared error."""

    def encode(self, y: Array) -> Array:
        return self.xp.moveaxis(y.reshape(*y.shape[:3], -1), -1, 1)

    def __call__(self, z: Array, targets: Array, weights: Array, losses: bool) -> Array:
        z -= targets
        found = (z * z).mean(0) if losses else None
        if weights is not None:
            z *= weights * (2 / len(z))
        return found


class UserLoss(Head):
    """The user's loss, through autograd, on the samples of all lanes at once."""

    def __init__(self, arrays: Arrays, loss: Score) -> None:
        super().__init__(arrays)
        self.loss = loss

    def is_separable(self, y: Array, outputs: int) -> bool:
        """Whether a sample's loss is the same in any batch, without which lanes and padding would mix."""
        z = self.arrays.tensor(self.arrays.floats(np.sin(np.arange(len(y) * outputs)).reshape(len(y), outputs)))
        y = y.to(z.device)
        return bool(self.loss(z, y)[:5].allclose(self.loss(z[:5], y[:5]), rtol=1e-4, atol=1e-6))

    def __call__(self, z: Array, targets: Array, weights: Array, losses: bool) -> Array:
        import torch

        tensor = self.arrays.tensor
        outputs = tensor(z).flatten(1).T.clone(memory_format=torch.contiguous_format)
        found = self.loss(outputs.requires_grad_(weights is not None), tensor(targets).flatten(0, 1))
        if weights is not None:
            (gradient,) = torch.autograd.grad((found * tensor(weights).flatten()).sum(), outputs)
            tensor(z).copy_(gradient.T.reshape(z.shape))
        return self.arrays.from_tensor(found.detach().reshape(z.shape[1:])) if losses else None
