"""What a Flower message holds: its bytes, its numbers, and the work that it stands for."""

import math
import re
from collections.abc import Mapping
from copy import copy
from functools import cache
from typing import Any, NamedTuple

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.app.message.message import make_message

from fedsim_des.flower.counting import Count

EXAMPLES, STEPS = "num_examples", "num_steps"
_NUMBER, _LOCAL = r"(?:.*\.)?(?:(?:num|nb|n)_)?", "(?:local|client|train|training|fit)_"
_SPELLINGS = {
    "local_epochs": re.compile(f"{_NUMBER}(?:{_LOCAL})?(?:num_)?epochs?(?:_per_round)?"),
    "local_steps": re.compile(f"{_NUMBER}{_LOCAL}(?:steps|iterations|iters)"),
    "batch_size": re.compile(f"{_NUMBER}(?:{_LOCAL})?(?:mini_?)?batch(?:_?size)?"),
}


class Effort(NamedTuple):
    """A job's gradient steps, and the samples that they read. None is what the app does not tell."""

    steps: int | None
    samples: int | None


def category(message: Message) -> str:
    """`train`, `evaluate` or `query`, without the action; or a legacy type such as `get_parameters`."""
    return message.metadata.message_type.partition(".")[0]


def size(message: Message) -> int:
    """The bytes of the keys and the serialised values of its records."""
    records = message.content.values() if message.has_content() else ()
    return sum(len(key) + _bytes(value) for record in records for key, value in record.items())


def arrays(content: RecordDict) -> dict[str, Array]:
    """Those of its first record of arrays."""
    return next((dict(record.items()) for record in content.values() if isinstance(record, ArrayRecord)), {})


def copied(content: RecordDict) -> RecordDict:
    """What a receiver gets. Only the arrays' bytes are shared, which cannot change."""
    records = {}
    for name, record in content.items():
        records[name] = record.copy()
        # Going through the record would check each value again, which takes most of the time.
        vars(records[name])["_data"] = {key: _copy(value) for key, value in record.items()}
    return RecordDict(records)


def delivered(message: Message) -> Message:
    """A copy that its sender can no longer change."""
    metadata = copy(message.metadata)
    return (
        make_message(metadata, copied(message.content))
        if message.has_content()
        else make_message(metadata, error=message.error)
    )


def numbers(values: Mapping[str, Any]) -> dict[str, float]:
    """The single numbers among these values, under keys in lower case and with underscores."""
    return {
        key.lower().replace("-", "_").replace(" ", "_"): float(value)
        for key, value in values.items()
        if isinstance(value, int | float) or getattr(value, "ndim", None) == 0
    }


def reported(reply: Message) -> dict[str, float]:
    """A reply's metrics. A legacy client's are in a record of configuration."""
    found: dict[str, float] = {}
    for name, record in reply.content.items() if reply.has_content() else ():
        if isinstance(record, MetricRecord) or name in ("fitres.metrics", "evaluateres.metrics"):
            found |= numbers(record)
    return found


def settings(message: Message, run_config: Mapping[str, Any]) -> dict[str, float]:
    """The numbers of the run's configuration, and over them the message's. Those of its work get their usual names."""
    found: dict[str, float] = {}
    for record in (run_config, *(each for each in message.content.values() if isinstance(each, ConfigRecord))):
        values = numbers(record)
        found |= {name: value for key, value in values.items() if (name := _usual_name(key))} | values
    return found


def effort(kind: str, config: Mapping[str, float], metrics: Mapping[str, float], count: Count | None = None) -> Effort:
    """A job's work: the steps that it reports, or else those that were counted, or else those of its settings."""
    told = _told(kind, config, metrics)
    if not (count and count.steps):
        return told
    if told.steps == count.steps or STEPS in metrics:
        # Settings that are borne out know the samples better: a batch's first axis may be another, such as time.
        return Effort(told.steps, count.samples if told.samples is None else told.samples)
    return Effort(count.steps, count.samples)


@cache
def _usual_name(key: str) -> str | None:
    return next((name for name, spellings in _SPELLINGS.items() if spellings.fullmatch(key)), None)


def _told(kind: str, config: Mapping[str, float], metrics: Mapping[str, float]) -> Effort:
    examples, steps, batch = metrics.get(EXAMPLES), metrics.get(STEPS), config.get("batch_size")
    if kind not in ("train", "evaluate") and examples is None and steps is None:
        return Effort(0, 0)
    if kind == "train" and steps is None:
        steps = config.get("local_steps")
        if steps is not None and not batch:
            return Effort(round(steps), None)
    elif kind == "train" and steps is not None and not batch and "local_epochs" not in config:
        return Effort(round(steps), None)
    samples = None
    if examples is not None and steps is not None and batch:
        # A whole number of passes may end each on a short batch.
        passes, rest = divmod(steps, math.ceil(examples / batch) or 1)
        samples = passes * examples + rest * batch
    elif examples is not None:
        epochs = config.get("local_epochs", 1) if kind == "train" else 1
        samples = examples * epochs
        if steps is None and batch:
            steps = epochs * math.ceil(examples / batch)
    if steps is None and kind != "train":
        steps = 1
    return Effort(*(None if count is None else max(0, round(count)) for count in (steps, samples)))


def _bytes(value: Any) -> int:
    """As Flower's `count_bytes`, which fails on an empty list."""
    if isinstance(value, Array):
        return len(value.data)
    if isinstance(value, list):
        return sum(map(_bytes, value))
    return len(value) if isinstance(value, str | bytes) else 1 if isinstance(value, bool) else 8


def _copy(value: Any) -> Any:
    if isinstance(value, Array):
        twin = object.__new__(type(value))
        vars(twin).update(vars(value))
        return twin
    return list(value) if isinstance(value, list) else value
