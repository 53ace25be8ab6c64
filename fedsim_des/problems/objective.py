"""What is minimised: a model, a loss for each sample, and regularisation."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, cast

import numpy as np
from pydantic import BeforeValidator, Field, PrivateAttr, field_validator, model_validator

from fedsim_des.core.errors import InputError, unknown
from fedsim_des.core.layout import Layout
from fedsim_des.core.options import Component, Options, UserCode, plain
from fedsim_des.core.streams import stream
from fedsim_des.core.usercode import Loading, current_loading, load_attribute
from fedsim_des.problems.augmentations import Augmentation
from fedsim_des.problems.calling import give_scores, take_fields
from fedsim_des.problems.criterion import Criterion, Score, check_broadcast, ignore_index, per_sample
from fedsim_des.problems.instance import Instance
from fedsim_des.problems.metrics import BUILT_IN, built_in_for, is_built_in
from fedsim_des.problems.models import Architecture, ModuleModel, UserModel, seeded, trainable, travelling_buffers
from fedsim_des.problems.outputs import check_outputs
from fedsim_des.problems.padding import PADDING, is_real
from fedsim_des.problems.templates import Template, copy_of

if TYPE_CHECKING:
    from torch import Tensor, nn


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


def _by_name(metrics: Any) -> Any:
    """A built-in metric stands under its own name."""
    items = [metrics] if isinstance(metrics, str) else metrics
    if not isinstance(items, list | tuple):
        return metrics
    for item in items:
        if not isinstance(item, dict) and not (isinstance(item, str) and is_built_in(item)):
            raise ValueError(unknown("metric", item, BUILT_IN) + ". Give your own a name: `{name: file.py:function}`")
    return {name: code for item in items for name, code in (item if isinstance(item, dict) else {item: item}).items()}


def _loaded(metric: Any) -> Any:
    return load_attribute(metric) if isinstance(metric, str) and not is_built_in(metric) else metric


Metrics = Annotated[
    dict[str, Annotated[Any, BeforeValidator(_loaded)]],
    BeforeValidator(_by_name, json_schema_input_type=str | list | dict),
]


class Objective(Options):
    """The model and what it is trained to minimise."""

    model: Architecture = cast(Architecture, "logistic")
    """The model. `quadratic` data needs none: its model is a bare vector that starts at zero."""
    l2: float = Field(0, ge=0)
    """Adds `l2`/2 times the squared norm of all trainable parameters."""
    penalty: Penalty | None = None
    """A further term on all trainable parameters."""
    dtype: Literal["float32", "float64"] = "float32"
    """The precision of data, parameters and arithmetic."""
    loss: UserCode = None
    """One of torch's losses, or a function of (outputs, targets) that gives each sample's loss or the batch's.
    By default cross-entropy, or squared error."""
    metrics: Metrics = {}  # noqa: RUF012
    """A list of `auroc`, `f1`, `balanced_accuracy`, `perplexity`, `mae` and `r2`; or, also within that list, a name to
    a function of (outputs, targets) that gives a number for each sample, or one for a whole split.
    They are reported as `train_<name>`, `test_<name>` and `validation_<name>`."""
    augment: Augmentation | None = None
    """`crop_flip`, or a function of a batch of inputs. It is drawn anew for each minibatch, in training only."""

    _loading: Loading = PrivateAttr(default_factory=Loading)

    @model_validator(mode="after")
    def _of_this_loading(self) -> Self:
        self._loading = Loading(f"{current_loading().name} {id(getattr(self.model, 'code', None))}")
        return self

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
            if not callable(metric) and not (is_built_in(name) and metric == name):
                raise InputError("must be a function of (outputs, targets), or a built-in under its own name", (name,))
        return metrics

    @property
    def own_metrics(self) -> dict[str, Score]:
        return {name: metric for name, metric in self.metrics.items() if callable(metric)}

    def metric_names(self, instance: Instance, unlisted: bool = False) -> list[str]:
        """What can be evaluated on this data; with `unlisted`, also the built-in metrics that `metrics` leaves out."""
        listed = dict.fromkeys([*self.metrics, *built_in_for(instance) * unlisted])
        scores = ["loss", *["accuracy"] * (instance.task == "classification"), *listed]
        splits = ["train", *(name for name in ("test", "validation") if _has_rows(getattr(instance, name)))]
        first, *rest = (f"{split}_{score}" for split in splits for score in scores)
        return [first, "objective", "grad_norm", *rest]

    def layout(self, instance: Instance) -> Layout:
        width = np.dtype(self.dtype).itemsize
        if instance.task == "quadratic":
            return Layout({"weight": instance.input_shape[-1:]}, width)
        if not isinstance(self.model, ModuleModel):
            return Layout(self.model.parameters(instance.input_shape, instance.outputs), width)
        module = self.module(instance)
        buffers = travelling_buffers(module)
        shapes = [{name: tuple(each.shape) for name, each in own.items()} for own in (trainable(module), buffers)]
        widths = {name: each.itemsize for name, each in buffers.items()}
        return Layout(shapes[0], width, shapes[1], sum(each.nbytes for each in buffers.values()), widths)

    def module(self, instance: Instance, seed: int = 0) -> "nn.Module":
        """A fresh module, as this seed initialises it. Its frozen parameters are seed 0's, and are shared."""
        build, template = partial(self._build, instance, seed), self.template(instance)
        return template.for_seed(seed, build) if template else build()

    def template(self, instance: Instance) -> Template | None:
        """None for a built-in model, which is quick to build and has no frozen part."""
        if not isinstance(self.model, ModuleModel):
            return None
        data = instance.input_shape, instance.outputs, instance.fields, self.dtype
        key = self._loading.name, repr(plain(self.model)), self._wants_scores, *data
        return Template.of(key, partial(self._build, instance, 0))

    def _build(self, instance: Instance, seed: int) -> "nn.Module":
        import torch

        fields, opaque = instance.fields, isinstance(self.model, ModuleModel)
        shape: Any = {field.name: field.shape for field in fields} if len(fields) > 1 else instance.input_shape
        with seeded(seed):
            module = self.model.build(shape, instance.outputs).to("cpu", getattr(torch, self.dtype))
            if fields and opaque:
                take_fields(module, fields)
            if any(map(torch.nn.parameter.is_lazy, module.parameters())):
                module.eval()(self.probe(instance)[0])
            if opaque and self._wants_scores and self._returns_several(module, instance):
                give_scores(module)
        return module

    @property
    def _wants_scores(self) -> bool:
        """A loss of the user's own gets all that the module returns."""
        from fedsim_des.problems.torch_losses import is_torchs

        loss = self.loss() if isinstance(self.loss, type) else self.loss
        return loss is None or is_torchs(loss) or cast(ModuleModel, self.model).only_scores

    def _returns_several(self, module: "nn.Module", instance: Instance) -> bool:
        with suppress(Exception):  # `check` says what is wrong with the model.
            return not hasattr(copy_of(module).train()(self.probe(instance)[0][:2]), "shape")
        return False

    @property
    def pools_rows(self) -> bool:
        """Whether training scores are those of all rows together, and not a mean of the clients' own."""
        return True

    def criterion(self, instance: Instance) -> Criterion:
        """The loss and the accuracy, for this model on such data."""
        criterion = Criterion(instance.task)
        if self.loss or isinstance(self.model, ModuleModel):
            import torch

            with seeded(0), torch.enable_grad():
                criterion.adopt(self.loss, *self._trial(instance))
        return criterion

    def ignored_label(self, instance: Instance) -> int:
        """The loss's `ignore_index`."""
        if self.loss and instance.task == "classification":
            with suppress(Exception), seeded(0):  # `check` says what is wrong with the model.
                return ignore_index(self.loss, *self._trial(instance))
        return PADDING

    def _trial(self, instance: Instance) -> "tuple[Any, Tensor]":
        """Outputs and targets of a small batch."""
        module, (x, y) = self.module(instance).train(), self.probe(instance)
        for parameter in module.parameters() if self.model.flat_input else ():
            parameter.data.normal_()  # At zero, different losses agree.
        return module(x), y

    def check(self, instance: Instance) -> None:
        """Raise InputError if the model, the loss or a metric does not fit the data."""
        if instance.task == "quadratic":
            for key in ("model", "loss", "metrics", "augment"):
                if getattr(self, key) != getattr(Objective.model_validate({}), key):
                    raise InputError(f"quadratic data defines its own model and loss: remove '{key}'", ("problem", key))
            return
        first = instance.class_names[0] if instance.class_names else 0
        if instance.train.y.ndim > 1 and instance.train.x.dtype.kind != "f" and isinstance(first, int) and first < 0:
            raise InputError(
                f"some tokens are labelled {first}. If that is padding, label it {PADDING} or make it the loss's "
                "`ignore_index`; if it is a class, number the classes from 0",
                ("problem", "data"),
            )
        name = f"model {self.model.kind or cast(UserModel, self.model).reference}"
        _attempt(f"{name} does not fit the data", ("model",), self._check_model, instance)
        for metric in sorted(
            self.metrics.keys() & BUILT_IN.keys() - self.own_metrics.keys() - {*built_in_for(instance)}
        ):
            message = f"{metric} is no metric of {instance.task}; if the data is for something else, set its `task`"
            raise InputError(message, ("problem", "metrics"))
        if self.augment:
            x = instance.train.x[instance.train.rows[:4]]
            _attempt("augment fails", ("augment",), self.augment.apply, x, instance.fields, stream(0, "augment"))
        if isinstance(self.model, ModuleModel) or self.loss or self.own_metrics:
            with seeded(0):
                self._check_code(instance, name)

    def _check_model(self, instance: Instance) -> None:
        if instance.task not in self.model.tasks:
            other = "linear" if instance.task == "regression" else "logistic"
            raise ValueError(f"the data is for {instance.task}; use '{other}'")
        if not isinstance(self.model, ModuleModel):
            if instance.is_sequential:
                raise ValueError("tokens and sequences of labels need a model of your own")
            if instance.multilabel and self.model.kind == "binary_logistic":
                raise ValueError("each row has several labels; use 'logistic'")
            self.model.layers(instance.input_shape, instance.outputs)
        elif not trainable(self.module(instance)):
            raise ValueError("it has no trainable parameters")

    def _check_code(self, instance: Instance, name: str) -> None:
        x, y = self.probe(instance)
        cause = f"{name} fails on a batch of shape {tuple(x.shape)}"
        if len(instance.fields) > 1:
            cause = f"{name} fails on a batch of {', '.join(field.name for field in instance.fields)}"
        module, template = self.module(instance), self.template(instance)
        base = template and template.base_name
        outputs = _attempt(cause, ("model",), module.train(), x.clone())
        if template and base and base != template.hash_base():
            message = f"{name} changes a frozen parameter as it runs, and all clients share those: make it a buffer"
            raise InputError(message, ("problem", "model"))
        if self.loss is None:
            cause = f"the outputs of {name} do not fit the targets"
            _attempt(cause, ("model",), check_outputs, outputs, y, instance)
            _attempt(cause, ("model",), lambda: check_outputs(module.eval()(x), y, instance))
        else:
            _attempt("the loss fails", ("loss",), self._check_loss, outputs, y, instance)
        outputs = outputs.detach() if hasattr(outputs, "detach") else outputs
        for key, metric in self.own_metrics.items():
            _attempt(f"metric {key} fails", ("metrics", key), own_metric, metric, outputs, y)
            _attempt(f"metric {key} fails", ("metrics", key), check_broadcast, metric(outputs, y), outputs, y)

    def _check_loss(self, outputs: Any, targets: "Tensor", instance: Instance) -> None:
        self.criterion(instance)(outputs, targets).sum().backward()

    def probe(self, instance: Instance) -> "tuple[Tensor, Tensor]":
        """A small batch, on which to try the model."""
        import torch

        y = instance.train.y
        count = Architecture.probe_rows if self.loss else self.model.probe_rows
        rows = instance.train.rows[np.linspace(0, len(instance.train.rows) - 1, count).astype(int)]
        if instance.task == "classification":  # With padding if there is any, and with the last class.
            rows[[1, -2]] = np.array([y.argmin(), y.argmax()]) // y[0].size
        x = torch.from_numpy(instance.train.x[rows])
        return x.flatten(1) if self.model.flat_input else x, torch.from_numpy(y[rows])


def _has_rows(split: Any) -> bool:
    return split is not None and len(split.rows) > 0


def _attempt(cause: str, key: tuple[str, ...], code: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return code(*arguments)
    except Exception as error:
        kind = "" if type(error) in (ValueError, InputError) else f"{type(error).__name__}: "
        raise InputError(f"{cause}: {kind}{error}", ("problem", *key)) from error


def own_metric(metric: Score, outputs: Any, targets: "Tensor", shares: Any = None, ignored: int = PADDING) -> float:
    """The user's metric of a whole split, or the weighted mean of its values for each sample or each real label."""
    import torch

    values, samples = torch.as_tensor(metric(outputs, targets), dtype=torch.float64), len(targets)
    if values.numel() == 1:
        return values.item()
    if targets.is_floating_point() or (real := is_real(targets, ignored).reshape(samples, -1)).all():
        return float(np.average(per_sample(values, samples), weights=shares))
    if values.numel() != targets.numel():
        values, real = per_sample(values, samples), real.any(1, keepdim=True)
    weights = (real.numpy() * (1.0 if shares is None else shares[:, None]))[real]
    return float(values.reshape(real.shape)[real].numpy() @ weights / weights.sum()) if len(weights) else np.nan
