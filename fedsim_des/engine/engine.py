"""The engine: a pure function from many jobs to their replies."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.threads import limit_threads, one_thread
from fedsim_des.core.work import Buffers, Descend, Gradient, Result, Vector
from fedsim_des.engine.accelerators import ACCELERATORS
from fedsim_des.engine.arrays import Arrays, Tensors
from fedsim_des.engine.backend import Backend, Context, Scored, Scores, UnavailableError, UnsuitedError
from fedsim_des.engine.client_models import ClientModels
from fedsim_des.engine.task import Task
from fedsim_des.problems.instance import Instance
from fedsim_des.problems.models import trainable, travelling_buffers
from fedsim_des.problems.objective import Objective
from fedsim_des.problems.templates import frozen


class Engine:
    """Computes for one objective. `instance` only gives the shapes and the task; `reference` forces plain autograd."""

    def __init__(
        self, objective: Objective, instance: Instance, device: str = "cpu", threads: int = 1, reference: bool = False
    ) -> None:
        self.objective, self.instance, self.device, self.threads = objective, instance, device, threads
        self.arrays = Arrays(objective.dtype) if device == "cpu" else Tensors(objective.dtype, device)
        self.backends: dict[str, Backend] = {}
        """Each is offered the jobs that those before it left. The last takes all, and evaluates."""
        self.used: set[str] = set()
        self.notes: list[str] = []
        self._unchecked = device != "cpu"
        with one_thread():
            context = Context(objective, instance, self.arrays, objective.criterion(instance))
            if objective.loss and device != "cpu":
                from fedsim_des.engine.device import following_outputs

                context.criterion.wrap(following_outputs)
            self._choose(context, {} if reference else ACCELERATORS)
        *_, self._last = self.backends
        self.size = self.backends[self._last].size
        self._from_zero = instance.task == "quadratic" or objective.model.flat_input
        self._uses_torch = bool(self.backends[self._last].uses_torch or objective.loss or objective.own_metrics)

    def initial(self, seed: int) -> tuple[Vector, Buffers]:
        """The first model of a seed. Frozen parameters are not in it: they are seed 0's for every seed."""
        vector, buffers = np.zeros(self.size), None
        if not self._from_zero:
            from fedsim_des.engine.reference.modules import flat_buffers

            with self._one_thread(torch=True):
                module = self.objective.module(self.instance, seed)
            vector = np.concatenate([parameter.detach().numpy().ravel() for parameter in trainable(module).values()])
            buffers = flat_buffers(module)
        return vector.astype(self.objective.dtype), buffers

    def run(self, tasks: Sequence[Task]) -> list[Result]:
        """Each task's result, in order."""
        if self._unchecked and tasks:
            self._check_device(tasks)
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

    def evaluate(self, points: Sequence[Scored], metrics: Sequence[str]) -> list[Scores]:
        """The named metrics of each (instance, vector, buffers). See also `BY_ROW` and `BY_CLIENT`."""
        points = [(data, replace(x, run=self.run) if type(x) is ClientModels else x, rest) for data, x, rest in points]
        self.used.add(self._last)
        with self._one_thread(self._uses_torch):
            return self.backends[self._last].evaluate(points, metrics, self._share)

    def state_dict(self, vector: Vector, buffers: Buffers, base: bool = True) -> dict[str, NDArray]:
        """The arrays that the plain module loads, with or without its frozen `base`. A bare vector is `weight`."""
        vector = np.array(vector, self.objective.dtype)
        if self.instance.task == "quadratic":
            return {"weight": vector}
        if self._from_zero:
            ((_, inputs, units, bias),) = self.objective.model.layers(self.instance.input_shape, self.instance.outputs)
            weight = {"weight": vector[: units * inputs].reshape(units, inputs).copy()}
            return weight | ({"bias": vector[units * inputs :].copy()} if bias else {})
        import torch

        from fedsim_des.engine.reference.modules import set_buffers

        with self._one_thread(torch=True):
            module = self.objective.module(self.instance)
        torch.nn.utils.vector_to_parameters(torch.from_numpy(vector), trainable(module).values())
        if buffers is not None:
            set_buffers(module, list(travelling_buffers(module)), buffers)
        left_out = {} if base else frozen(module)
        state = {name: value for name, value in module.state_dict().items() if name not in left_out}
        return {name: value.numpy().copy() for name, value in state.items() if torch.is_tensor(value)}

    def _choose(self, context: Context, accelerators: dict[str, str]) -> None:
        for name, place in accelerators.items():
            try:
                self.backends[name] = context.once(resolve_name(f"fedsim_des.engine.accelerators.{place}"))
            except UnsuitedError:
                continue
            except Exception as error:
                self._fall_back(name, error)
                continue
            if self.backends[name].complete:
                return
        from fedsim_des.engine.reference.autograd import Reference

        self.backends["reference"] = Reference(context)

    def _fall_back(self, name: str, error: BaseException | None) -> None:
        self.backends.pop(name, None)
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        self.notes.append(f"the accelerator '{name}' could not load ({cause}), so slower code took its place")

    def _run(self, tasks: Sequence[Task]) -> list[Result]:
        results: list[Any] = [None] * len(tasks)
        left: Sequence[int] = range(len(tasks))
        for name, backend in list(self.backends.items()):
            if not left:
                break
            try:
                found = backend.run([tasks[index] for index in left], self._share)
            except UnavailableError as error:
                self._fall_back(name, error.__cause__)
                continue
            for index, result in zip(left, found, strict=True):
                results[index] = result
            if any(found):
                self.used.add(name)
                left = [index for index in left if results[index] is None]
        return results

    def _check_device(self, tasks: Sequence[Task]) -> None:
        from fedsim_des.engine.device import compare_with_cpu

        def on_device(tried: Sequence[Task]) -> list[Result]:
            with self._one_thread(torch=True):
                return self._run(tried)

        on_cpu = Engine(self.objective, self.instance, reference=True).run
        compare_with_cpu(tasks, on_device, on_cpu, self.device, self.backends[self._last].random)
        self._unchecked = False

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
                _enter_torch(restore, self.arrays)
            restore.enter_context(one_thread())
            yield


def _start_thread() -> None:
    np.seterr(all="ignore")
    limit_threads(ExitStack())  # The limits end with the thread.


def _enter_torch(restore: ExitStack, arrays: Arrays) -> None:
    import torch

    restore.enter_context(torch.enable_grad())
    if arrays.on_host:
        restore.callback(torch.set_rng_state, torch.get_rng_state())
    else:
        device = arrays.empty(0).device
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
