"""A loss in the one form that every backend of the engine computes, and the accuracy that goes with it.

Each sample has a value, and a mass that its labels alone decide. A batch's loss is the sum of its values over the sum
of its masses. That is torch's mean under padding and class weights, and it lets batches be stacked and cut up.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from math import log
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedsim_des.problems.instance import Task
from fedsim_des.problems.outputs import (
    by_position,
    cross_entropy,
    ends_in,
    of_rows,
    parts_of,
    scores_in,
    squared_error,
    with_scores,
)
from fedsim_des.problems.padding import PADDING, is_real

if TYPE_CHECKING:
    from torch import Tensor

    from fedsim_des.problems.torch_losses import Call

Score = Callable[["Tensor", "Tensor"], "Tensor"]


class Criterion:
    """The default loss, until `adopt` gives it the user's."""

    ignored = PADDING
    """The loss's `ignore_index`."""
    positional = True
    """Whether the loss gives a value for each label, and not only for each sample."""
    class_weights: NDArray | None = None
    """Each class's part in the divisor of the mean."""
    adds_positions = False
    """Whether a sample's value is the sum over its positions and outputs, and not their mean."""
    adds_samples = False
    """Whether a batch's loss is the sum of its values, with no divisor."""
    whole = False
    """Whether the loss exists only for a batch as a whole. Each sample then has the batch's loss as its value."""
    by_sample = True
    """Whether each of the model's outputs has a row for each sample, so that those of several batches can be joined."""
    threshold = 0.0
    """A single output above this means class 1."""
    classes_second = False
    """Whether sequences that could be read either way have their classes second."""

    def __init__(self, task: Task) -> None:
        self.classifies = task == "classification"
        self._loss: Score = cross_entropy if self.classifies else squared_error
        if task == "quadratic":  # Its model gives the losses.
            self._loss = lambda outputs, _: outputs
        self._knows_padding = False
        self.met_padding = False
        """Masking takes time and changes nothing on other data, so it starts when `masses` has met some padding."""
        self._known: dict[tuple[int, bool], tuple[NDArray, NDArray | None]] = {}

    def __call__(self, outputs: Any, targets: "Tensor") -> "Tensor":
        """Each sample's value. `masses` must have seen the data."""
        samples = len(targets)
        if self._knows_padding or not self.met_padding:
            values = self._loss(outputs, targets)
            return values.reshape(1).expand(samples) if self.whole else per_sample(values, samples, self.adds_positions)
        real = is_real(targets, self.ignored)
        if self.positional:
            values = self._loss(outputs, targets * real).reshape(*targets.shape, -1).where(real[..., None], 0)
            return per_sample(values, samples, self.adds_positions)
        real = real.reshape(samples, -1).any(1)
        if not self.whole:
            return per_sample(self._loss(outputs, targets), samples, self.adds_positions).where(real, 0)
        if real.any():
            return self._loss(outputs, targets).reshape(1) * real
        return scores_in(outputs).flatten()[:0].sum().expand(samples)

    def wrap(self, wrapper: Callable[[Score], Score]) -> None:
        self._loss = wrapper(self._loss)

    def masses(self, y: NDArray) -> NDArray | None:
        """The mass of each row of a data set, or None if all are 1."""
        return self._remembered(y, True) if self.classifies else None

    def real_labels(self, y: NDArray) -> NDArray | None:
        """How many labels of each row are not padding, or None if each has just one."""
        return self._remembered(y, False)

    def _remembered(self, y: NDArray, mass: bool) -> NDArray | None:
        if (known := self._known.get((id(y), mass))) is None:
            found = self._masses(y) if mass else is_real(y, self.ignored).reshape(len(y), -1).sum(1)
            known = self._known[id(y), mass] = y, None if (found == 1).all() else found
        return known[1]

    def _masses(self, y: NDArray) -> NDArray:
        real = is_real(y, self.ignored)
        self.met_padding |= not real.all()
        parts = (real if self.class_weights is None else self.class_weights[y * real] * real).reshape(len(y), -1)
        return parts.mean(1) if self.positional and not self.adds_positions else parts.any(1).astype(np.float64)

    def correct(self, outputs: Any, targets: "Tensor") -> "Tensor":
        """How many of each sample's labels the model gets right."""
        scores, labels = by_position(scores_in(outputs), targets, self.classes_second), targets.reshape(-1)
        guesses = scores[:, 0] > self.threshold if scores.shape[1] == 1 else scores.argmax(1)
        return ((guesses == labels) & is_real(labels, self.ignored)).reshape(len(targets), -1).sum(1)

    def adopt(self, loss: Any, outputs: Any, targets: "Tensor") -> None:
        """Learn the form of the loss, or of the default one, from a batch on which the model has run."""
        self.ignored = ignore_index(loss, outputs, targets) if loss else PADDING
        self.met_padding = self.classifies and not is_real(targets, self.ignored).all()
        if loss is None:  # Torch's cross-entropy knows padding; its binary form does not.
            self._knows_padding = outputs.numel() > targets.numel()
            return
        from fedsim_des.problems.torch_losses import adjusted, is_torchs

        loss = loss() if isinstance(loss, type) else loss
        self.by_sample = all(getattr(part, "shape", ())[:1] == targets.shape[:1] for part in parts_of(outputs))
        # Torch's losses of values cannot take padding, so they are tried without it.
        given = targets.where(targets != PADDING, 0) if self.classifies else targets
        written, calls = _watch(loss, outputs, given)
        if not (is_torchs(loss) or (calls and not any(call.of_classes for call in calls))):
            written, calls = _watch(loss, outputs, given := targets)
        check_broadcast(written, outputs, targets)
        as_written = partial(adjusted, loss, True)
        if written.numel() > 1:
            self._take(loss if _runs(loss, outputs, given, written) else as_written, written, targets)
            if is_torchs(loss) and calls:
                self._loss = calls[0].unreduced()
        elif not self._take_apart(loss, calls, written, outputs, given):
            self._loss, self.whole, self.positional, self.class_weights = as_written, True, False, None
            self.adds_positions = self.adds_samples = False
        if self.classifies:
            self._read_outputs(calls, outputs, targets)

    def _take(self, loss: Score, values: "Tensor", targets: "Tensor") -> None:
        self._loss = loss
        self.positional = values.shape[: targets.ndim] == targets.shape or values.shape == (targets.numel(),)

    def _take_apart(self, loss: Any, calls: "list[Call]", written: "Tensor", outputs: Any, targets: "Tensor") -> bool:
        """Find values and masses that give a loss that reduces, if there are any."""
        from fedsim_des.problems.torch_losses import adjusted

        for unreduced, reduction, weights in _unreduced(loss, calls, written, targets):
            self.class_weights = weights
            self.adds_positions, self.adds_samples = reduction != "mean", reduction == "sum"
            with suppress(Exception):  # The user's code may fail in any way without its reduction.
                self._take(unreduced, unreduced(outputs, targets), targets)
                values = self(outputs, targets).detach().numpy()
                masses = self._masses(targets.numpy()) if self.classifies else np.ones(len(targets))
                for rows in (slice(None), slice(0, 5), slice(-7, None)):
                    found = values[rows].sum() / (1 if self.adds_samples else masses[rows].sum() or np.nan)
                    expected = adjusted(loss, True, of_rows(outputs, rows, len(targets)), targets[rows]).item()
                    if np.isfinite(expected) and not np.isclose(found, expected, 2e-5, 0):
                        break
                else:
                    return True
        return False

    def _read_outputs(self, calls: "list[Call]", outputs: Any, targets: "Tensor") -> None:
        scores = scores_in(outputs)
        self.classes_second = any(call.input.shape == scores.shape and call.input.equal(scores) for call in calls)
        if scores.numel() != targets.numel():
            return
        if (last := ends_in(scores)) == "logsigmoid":
            self.threshold = log(0.5)
        elif last in ("sigmoid", "hardsigmoid") or self._aims_at_labels(outputs, targets):
            self.threshold = 0.5

    def _aims_at_labels(self, outputs: Any, targets: "Tensor") -> bool:
        """Whether the loss likes an output of 0 best for class 0. One of log-odds likes any lower one better."""
        scores, labels = scores_in(outputs), targets.where(is_real(targets, self.ignored), 0)

        def at(value: float) -> float:
            guesses = labels.to(scores).where(labels > 0, value).reshape(scores.shape)
            return self._loss(with_scores(outputs, guesses), labels).sum().item()

        try:
            return not at(-0.5) < at(0.0)
        except RuntimeError:  # Torch refuses a probability below 0.
            return True


def ignore_index(loss: Any, outputs: Any, targets: "Tensor") -> int:
    """The label that the loss leaves out, also where it says so only inside a function."""
    from fedsim_des.problems.torch_losses import Adjusted

    loss = loss() if isinstance(loss, type) else loss
    with suppress(Exception), Adjusted(reduces=True) as mode:  # Labels may not yet be what it expects.
        loss(outputs, targets)
    named: list[Any] = [getattr(loss, "ignore_index", None), *(call.options.get("ignore_index") for call in mode.calls)]
    tags = targets.ndim > 1 and not targets.is_floating_point() and scores_in(outputs).numel() > targets.numel()
    if tags and all(c.options.get("weight") is None for c in mode.calls):
        with suppress(Exception):
            named += _masked_labels(loss, outputs, targets)
    return next((index for index in named if index not in (None, PADDING)), PADDING)


def _masked_labels(loss: Any, outputs: Any, targets: "Tensor") -> list[int]:
    """The first or last label, if the loss masks it by hand: then just its positions get no gradient."""
    import torch

    scores = torch.full_like(scores_in(outputs), 0.3, requires_grad=True)
    (gradient,) = torch.autograd.grad(loss(with_scores(outputs, scores), targets).sum(), scores)
    unused = (by_position(gradient, targets) == 0).all(1).reshape(targets.shape)
    ends = int(targets.min()), int(targets.max())
    return [label for label in ends if unused.equal(~is_real(targets, label))]


def _watch(loss: Any, outputs: Any, targets: "Tensor") -> "tuple[Tensor, list[Call]]":
    from fedsim_des.problems.torch_losses import Watched

    with Watched(len(targets)) as mode:
        written = loss(outputs, targets)
    if not getattr(written, "requires_grad", False):
        raise ValueError("it must return a tensor that autograd can follow back to the outputs")
    return written, mode.calls


def _runs(loss: Any, outputs: Any, targets: "Tensor", expected: "Tensor") -> bool:
    """Whether it needs no adjusting, which takes time."""
    with suppress(Exception):
        return bool(loss(outputs, targets).equal(expected))
    return False


def _unreduced(
    loss: Any, calls: "list[Call]", written: "Tensor", targets: "Tensor"
) -> Iterator[tuple[Score, str, NDArray | None]]:
    """Ways to switch off its reduction, each with that reduction and its class weights."""
    from fedsim_des.problems.torch_losses import adjusted, is_torchs

    for call in calls:
        labels_as_given = call.target.flatten().double().equal(targets.flatten().double())
        if call.result is written and len(calls) == 1 and (labels_as_given or not call.of_classes):
            reduction, weights = call.options["reduction"], call.options.get("weight")
            divides = call.of_classes and "ignore_index" in call.options and reduction == "mean"
            unreduced = call.unreduced() if is_torchs(loss) else partial(adjusted, loss, False)
            yield unreduced, reduction, weights.detach().double().numpy() if divides and weights is not None else None
    if hasattr(loss, "reduction"):
        switched = copy.copy(loss)
        switched.reduction = "none"
        yield partial(adjusted, switched, True), loss.reduction, None
    elif inspect.isfunction(loss) and (parameter := inspect.signature(loss).parameters.get("reduction")):
        yield partial(adjusted, partial(loss, reduction="none"), True), parameter.default, None


def check_broadcast(values: Any, outputs: Any, targets: "Tensor") -> None:
    """Shapes (n,) and (n, 1) combine into (n, n), whose mean looks like a loss and is none."""
    given = (*getattr(outputs, "shape", ())[1:], *targets.shape[1:])
    if len(targets) in getattr(values, "shape", ())[1:] and len(targets) not in given:
        shapes = f"the targets have shape {tuple(targets.shape)}, and it gave {tuple(values.shape)}"
        raise ValueError(f"it compares every sample with every other: {shapes}")


def per_sample(values: "Tensor", samples: int, add: bool = False) -> "Tensor":
    if values.shape == (samples,):
        return values
    if values.ndim == 0 or len(values) % samples:
        raise ValueError(f"it must give one number, or a value for each sample, and gave shape {tuple(values.shape)}")
    return values.reshape(samples, -1).sum(1) if add else values.reshape(samples, -1).mean(1)
