"""Guards for a torch device: a loss's own tensors follow the outputs there, and its numbers must match the CPU's."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedsim_des.core.work import Descend, Gradient, Loss, Result
from fedsim_des.engine.arrays import DeviceError
from fedsim_des.engine.task import Task
from fedsim_des.problems.criterion import Score
from fedsim_des.problems.outputs import map_outputs, parts_of

Run = Callable[[Sequence[Task]], list[Result]]
_COMPARED = 8
"""The most jobs that the CPU repeats."""
_TOLERANCE = 0.01
"""Of a step's length or a loss. Rounding can tip a ReLU or a pooling, so it is far above the last place."""


class _Following(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        if devices := [part.device for part in parts_of(given) if isinstance(part, Tensor) and not part.is_cpu]:
            given = map_outputs(lambda part: part.to(devices[0]) if isinstance(part, Tensor) else part, given)
        return func(*given[0], **given[1])


def following_outputs(loss: Score) -> Score:
    """The loss, with each tensor on the host moved when it meets one on a device, wherever the loss keeps it."""

    def followed(outputs: Any, targets: Tensor) -> Tensor:
        with _Following():
            return loss(outputs, targets)

    return followed


def compare_with_cpu(tasks: Sequence[Task], on_device: Run, on_cpu: Run, device: str, random: bool) -> None:
    """Raise DeviceError unless the first step of these jobs, and its loss, are the same on both.

    Later steps drift apart by rounding alone. A `random` module's masks differ by device, so only its loss counts.
    """
    starts = [(task, _start(task.work)) for task in tasks if getattr(task.work, "points", True)]
    losses = [replace(task, work=Loss(x, task.work.batch_size)) for task, x in starts]
    steps = [replace(task, work=Descend(x, 1, 1.0, task.work.batch_size)) for task, x in starts if not random]
    for name, tried in (("loss", losses), ("first step", steps)):
        chosen = slice(None, None, max(1, -(-len(tried) // _COMPARED)))
        results: Any = zip(tried[chosen], on_device(tried)[chosen], on_cpu(tried[chosen]), strict=True)
        for task, found, expected in results:
            start = task.work.start if tried is steps else 0.0
            theirs, ours = (np.float64(each.x if tried is steps else each.loss) for each in (found, expected))
            size, gap = np.linalg.norm(ours - start), np.linalg.norm(theirs - ours)
            if np.isfinite(size) and not gap <= _TOLERANCE * size + 1e-6 * (1 + np.linalg.norm(start)):
                raise DeviceError(
                    f"the device '{device}' does not compute what the CPU does: client {task.client}'s {name}, "
                    f"of size {size:.3g}, differs by {gap:.3g}. Try `--engine reference`, or else `--device cpu`"
                )


def _start(work: Any) -> Any:
    return work.start if type(work) is Descend else work.points[0] if type(work) is Gradient else work.point
