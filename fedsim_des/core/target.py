"""A target, and which way a metric should move."""

import re
from collections.abc import Mapping
from typing import Any, Self

from pydantic import ConfigDict, model_validator

from fedsim_des.core.errors import InputError
from fedsim_des.core.options import Count, Options

_SHARES = ("accuracy", "balanced_accuracy", "auroc", "f1")
_RISES = dict.fromkeys((*_SHARES, "r2"), True) | dict.fromkeys(("loss", "perplexity", "mae"), False)


class Target(Options):
    """One metric and its threshold, such as `train_loss: 0.78`."""

    model_config = ConfigDict(json_schema_extra={"additionalProperties": {"type": "number"}})

    metric: str
    """The metric. `name: threshold` is short for this key and the next."""
    threshold: float
    """The value to reach."""
    above: bool | None = None
    """Whether higher is better. Built-in metrics know; a metric of your own needs it stated."""
    sustain: Count = 1
    """How many rounds in a row must meet it. The first of them counts as the time of arrival."""

    @classmethod
    def _from_value(cls, value: Any, handler: Any) -> Self:
        if not isinstance(value, cls) and not (isinstance(value, Mapping) and "metric" in value):
            metrics = [key for key in value if key not in cls.model_fields] if isinstance(value, Mapping) else []
            if len(metrics) != 1:
                raise ValueError("needs exactly one metric with its threshold, as in `{train_loss: 0.5, sustain: 2}`")
            rest = {key: item for key, item in value.items() if key != metrics[0]}
            value = {"metric": metrics[0], "threshold": value[metrics[0]], **rest}
        return super()._from_value(value, handler)

    @model_validator(mode="after")
    def _reachable(self) -> Self:
        name = "accuracy" if _whole(self.metric).endswith("_accuracy") else _score(self.metric)
        if self.threshold > 1 and name in _SHARES and (self.above is None or name == "accuracy"):
            raise InputError(f"{name} is a fraction between 0 and 1", (self.metric,))
        return self

    @property
    def rises(self) -> bool:
        return bool(should_rise(self.metric, self))

    def met(self, value: Any) -> Any:
        """Whether a value meets the threshold, or which of an array's values do."""
        return value >= self.threshold if self.rises else value <= self.threshold

    def __plain__(self) -> dict[str, Any]:
        direction = {} if self.above is None else {"above": self.above}
        return {str(self.metric): self.threshold, "sustain": self.sustain, **direction}

    def __str__(self) -> str:
        held = f" for {self.sustain} rounds" if self.sustain > 1 else ""
        return f"{self.metric} {'at least' if self.rises else 'at most'} {self.threshold:g}{held}"


def should_rise(metric: str, target: Target | None = None) -> bool | None:
    """Whether higher is better: as a target on it says, on any split, or else as its name does; else None."""
    if target and _score(target.metric) == _score(metric) and target.above is not None:
        return target.above
    metric = _whole(metric)
    if metric.endswith("_accuracy"):
        return True
    return False if metric.endswith(("_loss", "objective", "grad_norm")) else _RISES.get(_score(metric))


def split_percentile(metric: str) -> tuple[str, float] | None:
    """`test_accuracy_p10` is the 10th percentile over clients of `test_accuracy`."""
    found = re.fullmatch(r"(.+)_p([0-9]+(?:\.[0-9]+)?)", metric)
    return (found[1], float(found[2])) if found and float(found[2]) <= 100 else None


def _whole(metric: str) -> str:
    return (split_percentile(metric) or (metric,))[0]


def _score(metric: str) -> str:
    return re.sub(r"^(train|validation|test)_", "", _whole(metric))
