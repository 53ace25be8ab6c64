"""Time real training steps on this machine, and describe it as a `device`."""

from time import perf_counter

import numpy as np
import torch
from torch import nn

from fedsim_des.calibration.keys import Fitted
from fedsim_des.calibration.rates import device_keys, digits, fit_costs
from fedsim_des.core.errors import InputError
from fedsim_des.engine.arrays import check_device
from fedsim_des.problems.models import seeded
from fedsim_des.problems.operations import Batch, MeanLoss, count_module, train_step, trial
from fedsim_des.scenario.loading import Overrides, Source, load
from fedsim_des.study.planning.study import Study

_START = np.array([1e-11, 2e-11, 2e-10, 1e-9, 1e-5])
"""Where the search for the costs begins."""


def profile(scenario: Source, *, set: Overrides = (), device: str = "cpu", seconds: float = 5.0) -> Fitted:
    """The `fleet` keys under which a step of the scenario's model takes as long as it does here.

    The steps are plain PyTorch, at the batch size of the first method. About `seconds` go to timing them.
    """
    if not 0 < seconds <= 3600:
        raise InputError("'seconds' must be above 0 and at most 3600")
    check_device(device)
    place = torch.device(device)
    points = load(scenario, set)[:1]
    problem = points[0].scenario.problem
    if problem is None:
        raise InputError("there is no model to time: the scenario has no `problem`")
    search = Study.of(points, False).searches[0]
    instance = search.setup.instance(search.setup.scenario.seeds[0])
    assert instance
    rows, asked = (
        int(np.median(instance.samples[instance.samples > 0])),
        getattr(search.candidates[0][1], "batch_size", 0),
    )
    size = min(asked, rows) if asked and isinstance(asked, int) else rows
    # Other sizes part the time of a step from that of a sample, and plain stacks of layers part the kinds.
    sizes = list(dict.fromkeys([size, max(2, size // 4), size * 2 if size <= 64 else size // 2]))
    with seeded(0), torch.enable_grad():
        steps = _measure(*trial(problem, instance), sizes, place, 0.7 * seconds)
        for module, shape in _stacks():
            batch = torch.randn(8, *shape), torch.zeros(8)
            steps += _measure(module, lambda module, batch: module(batch[0]).mean(), batch, [8], place, 0.06 * seconds)
    counts, times = (np.array(column) for column in zip(*steps, strict=True))
    costs = fit_costs(counts, times, _START, doubt=3)
    # The model's own steps have the last word: on calls against arithmetic, and then on the whole.
    own = counts[: len(sizes)] * costs
    arithmetic, calls = fit_costs(np.c_[own[:, :-1].sum(axis=1), own[:, -1]], times[: len(sizes)], [1, 1], doubt=3)
    costs *= [*[arithmetic] * (len(costs) - 1), calls]
    costs *= times[0] / (counts[0] @ costs)
    where = f"the CPU with {torch.get_num_threads()} thread(s)" if place.type == "cpu" else str(place)
    notes = [f"A step of {size} samples took {digits(times[0] * 1e3)} ms on {where}, and takes that under these keys."]
    for other, count, time in list(zip(sizes, counts, times, strict=False))[1:]:
        notes.append(f"One of {other} took {digits(time * 1e3)} ms; they give {count @ costs / time - 1:+.0%}.")
    notes.append("For another model they are an estimate. They leave out a job's `overhead`, which `calibrate` finds.")
    return Fitted({"fleet": {"device": device_keys(costs)}}, {"batch_size": size, "step_s": float(times[0])}, notes)


def _stacks() -> list[tuple[nn.Module, tuple[int, ...]]]:
    """For each kind of operation, a model that is mostly that kind, and the shape of its samples."""
    layers = [
        (lambda: nn.Linear(256, 256), (64, 256)),
        (lambda: nn.Conv2d(32, 32, 3, padding=1), (32, 16, 16)),
        (lambda: nn.Conv2d(32, 32, 3, padding=1, groups=32), (32, 32, 32)),
        (lambda: nn.Sequential(nn.BatchNorm2d(32), nn.ReLU()), (32, 32, 32)),
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU()), (4,)),
    ]
    return [(nn.Sequential(layer(), layer(), layer()), shape) for layer, shape in layers]


def _measure(
    module: nn.Module, loss: MeanLoss, samples: Batch, sizes: list[int], place: torch.device, seconds: float
) -> list[tuple[np.ndarray, float]]:
    """For each size of batch, a step's operations and its seconds."""
    per_step, per_sample = map(np.array, count_module(module, loss, samples).training)
    module.train().to(place)
    x, y = (tensor.to(place) for tensor in samples)

    def time(size: int, steps: int) -> float:
        start = perf_counter()
        for _ in range(steps):
            rows = torch.randint(len(x), (size,), device=place)
            train_step(module, loss, (x[rows], y[rows]))
        if place.type != "cpu":
            torch.accelerator.synchronize(place)
        return (perf_counter() - start) / steps

    for size in sizes:
        time(size, 1)  # The first step allocates.
    lengths = [max(1, int(seconds / len(sizes) / 5 / min(time(size, 1), time(size, 1)))) for size in sizes]
    # Five spells for each size, in turn, so that neither an interruption nor a drift favours one.
    typical = np.median([list(map(time, sizes, lengths)) for _ in range(5)], axis=0)
    return [(per_step + size * per_sample, float(each)) for size, each in zip(sizes, typical, strict=True)]
