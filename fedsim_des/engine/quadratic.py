"""The path for `quadratic` data, where a row is a diagonal a and a centre b, and its loss is sum(a (w - b)^2) / 2."""

from fedsim_des.engine.arrays import Array, Arrays
from fedsim_des.engine.path import Batch, Path, Stack
from fedsim_des.problems.objective import Objective


class Quadratic(Path):
    def __init__(self, objective: Objective, arrays: Arrays, size: int) -> None:
        super().__init__(objective, arrays)
        self.size = size
        self.room = (2**21 if arrays.on_host else 2**30) // arrays.dtype.itemsize
        self.piece = max(16, self.room // size)

    def lanes(self, width: int) -> int:
        return max(1, self.room // ((2 * width + 4) * self.size))

    def add_gradient(
        self, at: Stack, batch: Batch, into: Stack, keep: Array = None, losses: bool = False, train: bool = True
    ) -> Array:
        found = self.outputs(at, batch.x) if losses else None
        slopes = batch.x[:, :, 0] * (at.flat[:, None] - batch.x[:, :, 1])
        flat = into.flat
        if keep is not None:
            flat *= keep
        flat += (batch.weights[:, None] @ slopes)[:, 0]
        return found

    def outputs(self, at: Stack, x: Array) -> Array:
        return (x[:, :, 0] * self.xp.square(at.flat[:, None] - x[:, :, 1])).sum(-1) / 2

    def losses(self, outputs: Array, y: Array) -> Array:
        return outputs
