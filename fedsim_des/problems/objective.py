"""What is minimised: a model, a loss for each sample, and regularisation."""

import copy
import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
from pydantic import Field, field_validator

from fedsim_des.core.errors import InputError
from fedsim_des.core.options import Component, Options, UserCode
from fedsim_des.problems.instance import Instance, Task
from fedsim_des.problems.models import Model, UserModel, seeded, trainable, travelling_buffers

if TYPE_CHECKING:
    from torch import Tensor, nn

Score = Callable[["Tensor", "Tensor"], "Tensor"]


class Penalty(Component, family="penalty"):
    """A term added to every client's objective. Its methods take arrays, and their library as `xp`."""

    @property
    def kink(self) -> float:
        """Half the width of the subdifferential at zero."""
        return 0.0

    def terms(self, x: Any, xp: Any) -> Any:
        raise NotImplementedError

    def gradient(self, x: Any, xp: Any) -> Any:
        raise NotImplementedError


class Nonconvex(Penalty, kind="nonconvex"):
    """`alpha * sum(x^2 / (1 + x^2))`."""

    alpha: float = Field(0.1, ge=0)
    """The weight of the penalty."""

    def terms(self, x: Any, xp: Any) -> Any:
        return self.alpha * x * x / (1 + x * x)

    def gradient(self, x: Any, xp: Any) -> Any:
        return 2 * self.alpha * x / xp.square(1 + x * x)


class LogSum(Penalty, kind="log_sum"):
    """`sum(log(1 + alpha |x|))`. It has a kink at zero, so the metric `grad_norm` is the smallest subgradient's."""

    alpha: float = Field(10, gt=0)
    """The slope on either side of zero."""

    @property
    def kink(self) -> float:
        return self.alpha

    def terms(self, x: Any, xp: Any) -> Any:
        return xp.log1p(self.alpha * abs(x))

    def gradient(self, x: Any, xp: Any) -> Any:
        return xp.sign(x) / (abs(x) + 1 / self.alpha)


class Objective(Options):
    """The model and what it is trained to minimise."""

    model: Model = cast(Model, "logistic")
    """The model. `quadratic` data needs none: its model is a bare vector that starts at zero."""
    l2: float = Field(0, ge=0)
    """Adds `l2`/2 times the squared norm of all trainable parameters."""
    penalty: Penalty | None = None
    """A further term on all trainable parameters."""
    dtype: Literal["float32", "float64"] = "float32"
    """The precision of data, parameters and arithmetic."""
    loss: UserCode = None
    """A function of (outputs, targets) that gives each sample's loss. By default cross-entropy, or squared error."""
    metrics: dict[str, UserCode] = {}  # noqa: RUF012
    """Name to a function of (outputs, targets) that gives a number for each sample, or one for a whole split.
    They are reported as `train_<name>`, `test_<name>` and `validation_<name>`."""

    @field_validator("loss")
    @classmethod
    def _callable_loss(cls, loss: Any) -> Any:
        if loss is not None and not callable(loss):
            raise ValueError("must be a function of (outputs, targets), such as my_code.py:my_loss")
        return loss

    @field_validator("metrics")
    @classmethod
    def _named_metrics(cls, metrics: dict[str, Any]) -> dict[str, Any]:
        for name, metric in metrics.items():
            if name in ("loss", "accuracy") or not re.fullmatch(r"\w+", name):
                raise InputError("a metric's name is letters, digits and _, and is not 'loss' or 'accuracy'", (name,))
            if not callable(metric):
                raise InputError("must be a function of (outputs, targets)", (name,))
        return metrics

    def metric_names(self, instance: Instance) -> list[str]:
        """Everything that can be evaluated on this data."""
        scores = ["loss", *["accuracy"] * (instance.task == "classification"), *self.metrics]
        splits = ["train", *(name for name in ("test", "validation") if _has_rows(getattr(instance, name)))]
        first, *rest = (f"{split}_{score}" for split in splits for score in scores)
        return [first, "objective", "grad_norm", *rest]

    def sizes(self, instance: Instance) -> tuple[int, int, int]:
        """The number of trainable parameters, the number of values in buffers, and the bytes of both."""
        width = np.dtype(self.dtype).itemsize
        if instance.task == "quadratic":
            count = instance.input_shape[-1]
        elif isinstance(self.model, UserModel):
            module = self.module(instance)
            count = sum(parameter.numel() for parameter in trainable(module).values())
            buffers = travelling_buffers(module).values()
            return count, sum(b.numel() for b in buffers), count * width + sum(b.nbytes for b in buffers)
        else:
            count = self.model.parameters(instance.input_shape, instance.outputs)
        return count, 0, count * width

    def module(self, instance: Instance, seed: int = 0) -> "nn.Module":
        """A fresh module, as this seed initialises it."""
        import torch

        dtype = getattr(torch, self.dtype)
        with seeded(seed):
            module = self.model.build(instance.input_shape, instance.outputs).to("cpu", dtype)
            if any(map(torch.nn.parameter.is_lazy, module.parameters())):
                module.eval()(self.probe(instance)[0])
        return module

    def sample_losses(self, task: Task) -> Score:
        """The function from outputs and targets to one loss a sample. Positions and outputs are averaged."""
        loss = self._loss(task)
        return lambda outputs, targets: per_sample(loss(outputs, targets), len(targets))

    def _loss(self, task: Task) -> Score:
        loss = self.loss or (_cross_entropy if task == "classification" else _squared_error)
        loss = loss() if isinstance(loss, type) else loss
        if hasattr(loss, "reduction"):
            loss = copy.copy(loss)
            loss.reduction = "none"
        elif inspect.isfunction(loss) and "reduction" in inspect.signature(loss).parameters:
            loss = partial(loss, reduction="none")
        return loss

    def check(self, instance: Instance) -> None:
        """Raise InputError if the model, the loss or a metric does not fit the data."""
        if instance.task == "quadratic":
            for key in ("model", "loss", "metrics"):
                if getattr(self, key) != getattr(Objective.model_validate({}), key):
                    raise InputError(f"quadratic data defines its own model and loss: remove '{key}'", ("problem", key))
            return
        name = f"model {self.model.kind or cast(UserModel, self.model).reference}"
        _attempt(f"{name} does not fit the data", ("model",), self._check_model, instance)
        if isinstance(self.model, UserModel) or self.loss or self.metrics:
            with seeded(0):
                self._check_code(instance, name)

    def _check_model(self, instance: Instance) -> None:
        if instance.task not in self.model.tasks:
            other = "linear" if instance.task == "regression" else "logistic"
            raise ValueError(f"the data is for {instance.task}; use '{other}'")
        if not isinstance(self.model, UserModel):
            if instance.train.x.dtype.kind != "f" or (instance.task == "classification" and instance.train.y.ndim > 1):
                raise ValueError("tokens and sequences of labels need a model of your own")
            self.model.layers(instance.input_shape, instance.outputs)
        elif not trainable(self.module(instance)):
            raise ValueError("it has no trainable parameters")

    def _check_code(self, instance: Instance, name: str) -> None:
        x, y = self.probe(instance)
        cause = f"{name} fails on a batch of shape {tuple(x.shape)}"
        outputs = _attempt(cause, ("model",), self.module(instance).train(), x)
        if self.loss is None:
            cause = f"the outputs of {name} do not fit the targets"
            _attempt(cause, ("model",), _check_outputs, outputs, y, instance)
        else:
            _attempt("the loss fails", ("loss",), self._check_loss, outputs, y, instance.task)
        outputs = outputs.detach() if hasattr(outputs, "detach") else outputs
        for key, metric in self.metrics.items():
            _attempt(f"metric {key} fails", ("metrics", key), own_metric, metric, outputs, y)
            _attempt(f"metric {key} fails", ("metrics", key), _check_broadcast, metric(outputs, y), outputs, y)

    def _check_loss(self, outputs: Any, targets: "Tensor", task: Task) -> None:
        loss = self._loss(task)
        weighted = getattr(loss, "weight", None) is not None or getattr(loss, "ignore_index", -1) >= 0
        if weighted and hasattr(loss, "ignore_index") and self.loss.reduction == "mean":
            raise ValueError(
                "with `weight` or `ignore_index`, torch's mean divides by each batch's summed weights, which is no "
                "loss of a sample. Give it reduction='none' to divide by the number of samples instead"
            )
        values = loss(outputs, targets)
        _check_broadcast(values, outputs, targets)
        per_sample(values, len(targets)).sum().backward()

    def probe(self, instance: Instance) -> "tuple[Tensor, Tensor]":
        """A small batch, on which to try the model."""
        import torch

        rows = instance.train.rows[np.linspace(0, len(instance.train.rows) - 1, 37).astype(int)]
        x = torch.from_numpy(instance.train.x[rows])
        return x.flatten(1) if self.model.flat_input else x, torch.from_numpy(instance.train.y[rows])


def _has_rows(split: Any) -> bool:
    return split is not None and len(split.rows) > 0


def _attempt(cause: str, key: tuple[str, ...], code: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return code(*arguments)
    except Exception as error:
        kind = "" if type(error) is ValueError else f"{type(error).__name__}: "
        raise InputError(f"{cause}: {kind}{error}", ("problem", *key)) from error


def _check_broadcast(values: Any, outputs: Any, targets: "Tensor") -> None:
    """Shapes (n,) and (n, 1) combine into (n, n), whose mean looks like a loss and is none."""
    given = (*getattr(outputs, "shape", ())[1:], *targets.shape[1:])
    if len(targets) in getattr(values, "shape", ())[1:] and len(targets) not in given:
        shapes = f"the targets have shape {tuple(targets.shape)}, and it gave {tuple(values.shape)}"
        raise ValueError(f"it compares every sample with every other: {shapes}")


def _check_outputs(outputs: Any, targets: "Tensor", instance: Instance) -> None:
    if not hasattr(outputs, "shape"):
        raise ValueError(f"it returns a {type(outputs).__name__}; return one tensor, or give your own `loss`")
    if instance.task == "regression":
        fits = outputs.numel() == targets.numel()
    else:
        classes = outputs.numel() / targets.numel()
        fits = classes >= instance.outputs or (classes, instance.outputs) == (1, 2)
    if not fits:
        shapes = f"their shapes are {tuple(outputs.shape)} and {tuple(targets.shape)}"
        raise ValueError(f"{shapes}, and the data needs {instance.outputs} outputs")
    (_squared_error if instance.task == "regression" else _cross_entropy)(outputs, targets)


def per_sample(values: "Tensor", samples: int) -> "Tensor":
    if values.shape == (samples,):
        return values
    if values.ndim == 0 or len(values) % samples:
        raise ValueError(
            f"it must give a value for each sample (reduction='none'), and gave shape {tuple(values.shape)}"
        )
    return values.reshape(samples, -1).mean(1)


def own_metric(metric: Score, outputs: Any, targets: "Tensor", shares: Any = None) -> float:
    """The user's metric of a whole split, or the weighted mean of its values for each sample."""
    import torch

    values = torch.as_tensor(metric(outputs, targets), dtype=torch.float64)
    return values.item() if values.numel() == 1 else float(np.average(per_sample(values, len(targets)), weights=shares))


def _classes_last(outputs: "Tensor", targets: "Tensor") -> "Tensor":
    """Sequences may come as (samples, positions, classes) or, as torch's losses take them, with classes second."""
    if outputs.ndim == 2 and targets.ndim == 1:
        return outputs
    if outputs.shape[:-1] != targets.shape and (outputs.shape[0], *outputs.shape[2:]) == targets.shape:
        outputs = outputs.movedim(1, -1) if outputs.ndim > 1 else outputs
    return outputs.reshape(targets.numel(), -1)


def _cross_entropy(outputs: "Tensor", targets: "Tensor") -> "Tensor":
    import torch

    functional, logits, labels = torch.nn.functional, _classes_last(outputs, targets), targets.flatten()
    if logits.shape[1] == 1:
        return functional.binary_cross_entropy_with_logits(logits[:, 0], labels.to(logits.dtype), reduction="none")
    return functional.cross_entropy(logits, labels, reduction="none")


def _squared_error(outputs: "Tensor", targets: "Tensor") -> "Tensor":
    return (outputs.reshape(targets.shape) - targets).square()


def correct(outputs: "Tensor", targets: "Tensor") -> "Tensor":
    """Each sample's accuracy. A single output is the log-odds of class 1."""
    logits = _classes_last(outputs, targets)
    guesses = logits[:, 0] > 0 if logits.shape[1] == 1 else logits.argmax(1)
    return per_sample((guesses == targets.reshape(-1)).to(logits.dtype), len(targets))
