"""An instance in words, for the `check` command."""

from collections.abc import Sequence

import numpy as np

from fedsim_des.problems.instance import Instance
from fedsim_des.problems.memory import in_units
from fedsim_des.problems.sparse import SparseRows


def describe(instance: Instance) -> list[str]:
    """Lines on the data's size, the clients' sizes and the skew of their labels."""
    sizes, train = instance.samples, instance.train
    splits = {"training": train, "validation": instance.validation, "test": instance.test}
    counts = ", ".join(f"{len(split.rows):,} {name}" for name, split in splits.items() if split)
    lines = [
        f"rows: {counts}{'' if instance.test else ', no test'}; {in_units(instance.nbytes)} in memory",
        f"task: {_task(instance)}",
        *([f"features: {_shortened(instance.feature_names)}"] if instance.feature_names else []),
        f"clients: {len(sizes):,}; rows each: {_spread(sizes)}",
    ]
    if empty := int((sizes == 0).sum()):
        lines.append(f"empty clients: {empty:,}")
    if instance.task == "classification" and train.y.ndim == 1:
        lines += _skew(instance)
    return lines


def _task(instance: Instance) -> str:
    if instance.task == "quadratic":
        return f"quadratic in {instance.input_shape[-1]:,} dimensions"
    kind = "features" if instance.train.x.dtype.kind == "f" else "tokens"
    kind = f"sparse {kind}" if type(instance.train.x) is SparseRows else kind
    inputs = f"{' x '.join(map(str, instance.input_shape))} {kind}"
    if len(instance.fields) > 1:
        inputs = ", ".join(f"{name} ({' x '.join(map(str, shape or (1,)))})" for name, shape, _ in instance.fields)
    if instance.task == "regression":
        return f"regression from {inputs} to {instance.outputs:,} output{'s' * (instance.outputs > 1)}"
    names = [str(name) for name in (instance.class_names or ())[:12]]
    renamed = names != [str(number) for number in range(len(names))]
    listed = f" ({', '.join(names)}{', ...' * (instance.outputs > len(names))})" if renamed else ""
    noun = "labels" if instance.multilabel else "classes"
    return f"classification from {inputs} to {instance.outputs:,} {noun}{listed}"


def _shortened(names: Sequence[str]) -> str:
    """On one line. Both ends are kept, as that is where an id usually stands."""
    shown = names if len(names) <= 24 else [*names[:14], f"... {len(names) - 20:,} more ...", *names[-6:]]
    return " ".join(", ".join(shown).split())


def _spread(values: np.ndarray) -> str:
    return f"min {values.min():,}, median {np.median(values):,.10g}, max {values.max():,}"


def _skew(instance: Instance) -> list[str]:
    sizes, labels = instance.samples, instance.train.y[instance.train.rows]
    owners = np.repeat(np.arange(len(sizes)), sizes)
    real = (labels >= 0) & (labels < instance.outputs)
    owners, labels = owners[real], labels[real]
    sizes = np.bincount(owners, minlength=len(sizes))
    pairs, counts = np.unique(owners * instance.outputs + labels, return_counts=True)
    holder, held = np.divmod(pairs, instance.outputs)
    overall = np.bincount(labels) / len(labels)
    # Total variation is the sum of the excesses, so classes that a client lacks need no entry.
    distance = np.maximum(counts - sizes[holder] * overall[held], 0).sum() / len(labels)
    return [
        f"classes each: {_spread(np.bincount(holder, minlength=len(sizes))[sizes > 0])}",
        f"label skew: {distance:.2f} (total variation from the overall mix, weighted by rows; 0 is none, 1 the most)",
    ]
