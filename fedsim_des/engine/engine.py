"""The engine: a pure function from many jobs to their replies."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.threads import limit_threads, one_thread
from fedsim_des.core.work import Descend, Gradient, Loss, Result, Vector
from fedsim_des.engine import descent
from fedsim_des.engine.arrays import Arrays, Tensors
from fedsim_des.engine.blocks import Block, blocks
from fedsim_des.engine.compiled import Compiled
from fedsim_des.engine.evaluation import ModelEvaluator, QuadraticEvaluator, Scored
from fedsim_des.engine.fused import Fused
from fedsim_des.engine.layers import Unfusable
from fedsim_des.engine.path import Path
from fedsim_des.engine.quadratic import Quadratic
from fedsim_des.engine.task import Task
from fedsim_des.problems.instance import Instance
from fedsim_des.problems.models import UserModel, seeded, trainable, travelling_buffers
from fedsim_des.problems.objective import Objective

Buffers = NDArray[np.float64] | None
_KINDS = {Descend: descent.descents, Gradient: descent.gradients, Loss: descent.losses}


class Engine:
    """Computes for one objective. `instance` only gives the shapes and the task; `reference` forces plain autograd.

    With `resident`, the vectors that it gives stay on a torch device; otherwise they are NumPy arrays.
    """

    def __init__(
        self,
        objective: Objective,
        instance: Instance,
        device: str = "cpu",
        threads: int = 1,
        reference: bool = False,
        resident: bool = False,
    ) -> None:
        self.objective, self.instance, self.threads = objective, instance, threads
        arrays = Arrays(objective.dtype) if device == "cpu" else Tensors(objective.dtype, device, resident)
        with one_thread():
            self.path = _choose_path(objective, instance, arrays, reference)
        self._compiled = Compiled.of(self.path)
        self._evaluator = (QuadraticEvaluator if instance.task == "quadratic" else ModelEvaluator)(self.path.alone())
        self._from_zero = instance.task == "quadratic" or objective.model.flat_input
        self._uses_torch = bool(self.path.uses_torch or objective.loss or objective.metrics)

    def initial(self, seed: int) -> tuple[Vector, Buffers]:
        """The first model of a seed. Frozen parameters are not in it: they are seed 0's for every seed."""
        arrays, vector, buffers = self.path.arrays, np.zeros(self.path.size), None
        if not self._from_zero:
            from fedsim_des.engine.autograd import flat_buffers

            with self._one_thread(torch=True):
                module = self.objective.module(self.instance, seed)
            vector = np.concatenate([parameter.detach().numpy().ravel() for parameter in trainable(module).values()])
            buffers = flat_buffers(module)
        return arrays.vectors(arrays.floats([vector]))[0], buffers

    def run(self, tasks: Sequence[Task]) -> list[Result]:
        """Each task's result, in order."""
        with self._one_thread(self._uses_torch):
            exact = [index for index, task in enumerate(tasks) if _needs_exact(task.work)]
            if not exact:
                return self._run(tasks)
            works: list[Any] = [task.work for task in tasks]
            tasks = list(tasks)
            starts = self._run([replace(tasks[i], work=Gradient((works[i].start,))) for i in exact])
            for index, start in zip(exact, starts, strict=True):
                tasks[index] = replace(tasks[index], work=_recentred(works[index], start.gradients[0]))
            results = self._run(tasks)
            for index, start in zip(exact, starts, strict=True):
                results[index].gradients = start.gradients if works[index].gradient_at_start else ()
            return results

    def evaluate(self, points: Sequence[Scored], metrics: Sequence[str]) -> list[dict[str, Any]]:
        """The named metrics of each (instance, vector, buffers). See also `BY_ROW`."""
        with self._one_thread(self._uses_torch):
            return self._evaluator.evaluate(points, metrics, self._share)

    def state_dict(self, vector: Vector, buffers: Buffers) -> dict[str, NDArray]:
        """The arrays that the plain module loads. A bare vector is named `weight`."""
        vector = np.array(vector, self.objective.dtype)
        if self.instance.task == "quadratic":
            return {"weight": vector}
        if self._from_zero:
            ((_, inputs, units, bias),) = self.objective.model.layers(self.instance.input_shape, self.instance.outputs)
            weight = {"weight": vector[: units * inputs].reshape(units, inputs).copy()}
            return weight | ({"bias": vector[units * inputs :].copy()} if bias else {})
        import torch

        from fedsim_des.engine.autograd import set_buffers

        with self._one_thread(torch=True):
            module = self.objective.module(self.instance)
        torch.nn.utils.vector_to_parameters(torch.from_numpy(vector), trainable(module).values())
        if buffers is not None:
            set_buffers(module, list(travelling_buffers(module)), buffers)
        return {name: value.numpy().copy() for name, value in module.state_dict().items() if torch.is_tensor(value)}

    def _run(self, tasks: Sequence[Task]) -> list[Result]:
        if not (compiled := self._compiled):
            return self._in_blocks(tasks)
        taken = list(map(compiled.takes, tasks))
        if not any(taken):
            return self._in_blocks(tasks)
        own = list(compress(tasks, taken))
        results = self._share(compiled.run, own, compiled.heavy(own))
        if all(taken):
            return results
        others = [task for task, took in zip(tasks, taken, strict=True) if not took]
        from_loop, from_blocks = iter(results), iter(self._in_blocks(others))
        return [next(from_loop if took else from_blocks) for took in taken]

    def _in_blocks(self, tasks: Sequence[Task]) -> list[Result]:
        def compute(block: Block) -> list[Result]:
            members = [tasks[index] for index in block.members]
            return _KINDS[type(members[0].work)](self.path if len(members) > 1 else self.path.alone(), members)

        tasks = self.path.simplify(tasks)
        planned = list(blocks(self.path, tasks))
        heavy = any(self.path.heavy(block.width) for block in planned)
        results: list[Any] = [None] * len(tasks)
        for block, found in zip(planned, self._share(compute, planned, heavy), strict=True):
            for index, result in zip(block.members, found, strict=True):
                results[index] = result
        return results

    def _share(self, function: Callable[[Any], Any], items: Sequence[Any], heavy: bool) -> list[Any]:
        if not (heavy and self.threads > 1 and len(items) > 1):
            return list(map(function, items))
        with ThreadPoolExecutor(self.threads, initializer=_start_thread) as pool:
            return list(pool.map(function, items))

    @contextmanager
    def _one_thread(self, torch: bool) -> Iterator[None]:
        """Overflow is a result here, not a warning."""
        with np.errstate(all="ignore"), ExitStack() as restore:
            if torch:  # First, so that it is imported when the limits are set.
                _enter_torch(restore, self.path)
            restore.enter_context(one_thread())
            yield


def _start_thread() -> None:
    np.seterr(all="ignore")
    limit_threads(ExitStack())  # The limits end with the thread.


def _enter_torch(restore: ExitStack, path: Path) -> None:
    import torch

    restore.enter_context(torch.enable_grad())
    if path.arrays.on_host:
        restore.callback(torch.set_rng_state, torch.get_rng_state())
    else:
        device = path.arrays.empty(0).device
        restore.enter_context(torch.random.fork_rng([device], device_type=device.type))
        # By default cuDNN rounds float32 to ten bits, and may sum in another order each time.
        restore.enter_context(torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False))


def _needs_exact(work: Any) -> bool:
    return type(work) is Descend and (work.recentre is not None or work.gradient_at_start)


def _recentred(work: Any, gradient: Vector) -> Descend:
    if work.recentre is None:
        return work
    shift = work.damping * (work.recentre - gradient)
    return replace(work, shift=shift if work.shift is None else shift + work.shift)


def _choose_path(objective: Objective, instance: Instance, arrays: Arrays, reference: bool) -> Path:
    criterion = objective.criterion(instance, arrays.on_host)
    if instance.task == "quadratic":
        return Quadratic(objective, arrays, criterion, instance.input_shape[-1])
    try:
        if not reference:
            return Fused(objective, arrays, criterion, instance, _chain(objective, instance))
    except Unfusable:
        pass
    from fedsim_des.engine.autograd import Looped
    from fedsim_des.engine.mapped import Mapped

    # MKL's last bits depend on the alignment of the weights, so it must not be left to chance.
    looped = Looped(
        objective, Arrays(objective.dtype, align_from=0) if arrays.xp is np else arrays, criterion, instance
    )
    if reference:
        return looped
    looped.prefer_channels_last(instance)
    return Mapped.around(looped, instance)


def _chain(objective: Objective, instance: Instance) -> list:
    if not isinstance(objective.model, UserModel):
        return objective.model.layers(instance.input_shape, instance.outputs)
    from fedsim_des.engine.structure import chain_of

    with seeded(0):
        return chain_of(objective.module(instance), objective.probe(instance)[0])
