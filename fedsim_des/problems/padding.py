"""Labels that mark padding, which is no class: -100, as in torch, and a loss's own `ignore_index`."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedsim_des.core.errors import InputError
from fedsim_des.problems.dataset import Dataset

PADDING = -100


def is_real(labels: Any, ignored: int) -> Any:
    """Which of an array's or a tensor's labels are not padding."""
    return (labels != PADDING) & (labels != ignored)


def with_padding(data: Dataset, ignored: int) -> Dataset:
    """The data with its padding labelled as it was written, where that was numbered as a class."""
    names = data.class_names
    if not names or isinstance(names[0], str) or not (ignored >= 0 or PADDING in names or ignored in names):
        return data
    labels = np.array(names, np.int64)
    if isinstance(names, range):  # Tokens, of which any may be absent.
        labels_met = np.unique(np.concatenate([part.y.ravel() for part in (data.train, data.test) if part]))
    else:
        labels_met = labels
    classes = labels_met[is_real(labels_met, ignored)]
    if not len(classes):
        raise InputError(f"every label is padding ({', '.join(map(str, labels_met))})")
    if classes[0] >= 0 and (ignored >= 0 or data.train.y.ndim > 1 or data.train.x.dtype.kind != "f"):
        # Tokens keep their numbers, and so must classes among which the loss names one. Padding may be the last token.
        names = range(int(classes[-1]) + 1 + int(ignored == classes[-1] + 1))
    elif ignored >= 0:
        raise InputError(f"the loss ignores the label {ignored}, so classes must count from 0, and one is {classes[0]}")
    else:
        names = classes.tolist()
        labels[is_real(labels, ignored)] = np.arange(len(classes))
    train, test = (part and replace(part, y=labels[part.y]) for part in (data.train, data.test))
    return replace(data, train=train or data.train, test=test, outputs=len(names), class_names=names)
