"""From what a reader found to arrays that a model can take: one set of rules for every format."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.errors import InputError, unknown
from fedsim_des.problems.dataset import Dataset, Needs, Raw, Samples, check_fields
from fedsim_des.problems.fields import are_pixels
from fedsim_des.problems.instance import InputEncoding, Task
from fedsim_des.problems.memory import require_memory
from fedsim_des.problems.sparse import SparseRows, as_csr, is_sparse, stays_sparse

MOST_TOKENS = 10**7
FILL_GAPS = "To fill in missing values, set 'impute' to median, mean or a number"


def encode(raw: Raw, needs: Needs, classes: Sequence[Any] | None, shape: tuple[int, ...] | None) -> Dataset:
    """Check `raw`, keep the given `classes`, and number the labels and clients from 0."""
    found = {"training": raw.train} | ({"test": raw.test} if raw.test is not None and raw.test.y.size else {})
    _check_named(list(found.values()), needs, shape)
    parts = [_checked(rows, name, raw.train, needs.gaps) for name, rows in found.items()]
    client_names = raw.client_names
    if client_names is None and raw.train.client is not None:
        client_names = distinct(raw.train.client)
        parts = [p if p.client is None else replace(p, client=positions(p.client, client_names)) for p in parts]
    kept = dict(zip(("train", "test"), _among(classes, parts), strict=False)) if classes else None
    if kept:
        parts = [part[np.flatnonzero(mask)] for part, mask in zip(parts, kept.values(), strict=True) if mask.any()]
    task = needs.task or _guess_task(parts[0].y)
    tokens = raw.vocabulary is not None or (needs.tokens and _are_tokens(parts[0].x))
    class_names: Sequence[Any] | None
    if multilabel := task == "multilabel" or (task == "classification" and _could_be_labels(parts[0].y, needs)):
        labels, class_names = [_flags(part.y) for part in parts], raw.label_names or range(parts[0].y.shape[1])
    elif task == "regression":
        labels, class_names = [_targets(part.y, needs.dtype) for part in parts], None
    else:
        labels, class_names = _classes([part.y for part in parts], tokens, raw.vocabulary)
        if raw.class_names and min(class_names) >= 0:
            class_names = [raw.class_names[label] for label in class_names]
    layout = _layout(parts[0].x, shape, needs.images)
    # Centring and filling work on a dense array.
    sparse = stays_sparse(parts[0].x) and len(layout.shape) == 1 and not (needs.unrounded or needs.gaps)
    inputs = (_inputs(part.x, "int64" if tokens else _precision(part.x, needs), sparse) for part in parts)
    train, *test = (
        replace(part, x=x if sparse else layout.arrange(x), y=y)
        for x, y, part in zip(inputs, labels, parts, strict=True)
    )
    outputs = labels[0].shape[1] if class_names is None else len(class_names)
    names = client_names, class_names, raw.feature_names
    kind: Task = "classification" if task == "multilabel" else task
    return Dataset(train, kind, outputs, test[0] if test else None, None, *names, layout, kept, multilabel)


def _check_named(parts: list[Samples], needs: Needs, shape: tuple[int, ...] | None) -> None:
    check_fields(parts)
    if len(fields := parts[0].fields) > 1 and (not needs.tokens or needs.unrounded or needs.gaps or shape):
        cause = "do not go with 'standardize', 'impute' or 'shape'" if needs.tokens else "need a model that takes them"
        raise InputError(f"a sample has several inputs ({', '.join(field.name for field in fields)}), which {cause}")


def _checked(rows: Samples, name: str, train: Samples, gaps: bool) -> Samples:
    x, y = rows.x, rows.y
    if not x.ndim or not y.ndim or not x.shape[0] or 0 in x.shape[1:]:
        raise InputError(f"the {name} data has no rows, or no features: x has shape {x.shape} and y {y.shape}")
    if x.dtype.kind not in "biuf" or y.dtype.kind not in "biufUS":
        raise InputError(f"x must hold real numbers, and y numbers or text; the {name} data has {x.dtype}, {y.dtype}")
    if x.shape[0] != len(y):
        raise InputError(f"the {name} data has {x.shape[0]:,} rows of x but {len(y):,} of y")
    if x.shape[1:] != train.x.shape[1:] or y.shape[1:] != train.y.shape[1:]:
        raise InputError(
            f"a test row has x {x.shape[1:]} and y {y.shape[1:]}, "
            f"but a training row has x {train.x.shape[1:]} and y {train.y.shape[1:]}"
        )
    if rows.client is not None and rows.client.shape != y.shape[:1]:
        raise InputError(f"the {name} data has {len(y):,} rows, but its clients have shape {rows.client.shape}")
    for array, values in {"x": x, "y": y, "client": rows.client}.items():
        if values is not None and values.dtype.kind == "f" and (bad := _first_bad(values, gaps and array == "x")):
            (row, *column), value = bad, values[bad]
            at = f"row {row}" + (f", column {', '.join(map(str, column))}" if column else "")
            advice = f". {FILL_GAPS}" if array == "x" and np.isnan(value) else ""
            raise InputError(f"the {name} {array} has {value} at {at} (counted from 0){advice}")
    return replace(rows, y=y[:, 0] if y.shape[1:] == (1,) else y)


def _first_bad(values: Any, gaps: bool) -> tuple[int, ...]:
    """The place of the first infinity or, unless `gaps` are allowed, NaN."""
    dense = isinstance(values, np.ndarray)
    stored = values if dense else values.data
    if not (bad := np.isinf(stored) if gaps else ~np.isfinite(stored)).any():
        return ()
    if dense:
        return tuple(np.argwhere(bad)[0])
    return int(values.indptr.searchsorted(bad.argmax(), "right")) - 1, values.indices[bad.argmax()]


def distinct(values: NDArray) -> list[Any]:
    """In the order that people expect: numbers by value, and 'site 2' before 'site 10'."""
    names = np.unique(values).tolist() if values.dtype.kind != "S" else np.unique(values).astype(str).tolist()
    if values.dtype.kind in "US":
        names.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    return names


def positions(values: NDArray, names: Sequence[Any]) -> NDArray[np.int64]:
    """The place of each value in `names`, or -1."""
    found, inverse = np.unique(values, return_inverse=True)
    position = {name: i for i, name in enumerate(names)}
    found = found.astype(str) if found.dtype.kind == "S" else found
    return np.array([position.get(name, -1) for name in found.tolist()], dtype=np.int64)[inverse]


def _among(classes: Sequence[Any], parts: list[Samples]) -> list[NDArray[np.bool_]]:
    if parts[0].y.ndim > 1:
        raise InputError("classes can be chosen only where each row has one label", ("classes",))
    present = distinct(parts[0].y)
    wanted = [str(name) for name in classes] if isinstance(present[0], str) else classes
    if absent := [name for name in wanted if name not in present]:
        raise InputError(unknown("class", absent[0], map(str, present[:200])), ("classes",))
    return [positions(part.y, wanted) >= 0 for part in parts]


def _guess_task(y: NDArray) -> Task:
    if y.dtype.kind == "f":
        return "regression"
    if y.ndim == 1 and y.dtype.kind in "iu" and (count := len(np.unique(y))) > max(100, len(y) / 2):
        raise InputError(
            f"the labels are whole numbers, with {count:,} different values in {len(y):,} rows. "
            "Say which they are with 'task: regression' or 'task: classification'"
        )
    return "classification"


def _could_be_labels(y: NDArray, needs: Needs) -> bool:
    """A model of the user's may take such a matrix as sequences of two classes."""
    if needs.tokens or y.ndim != 2 or y.dtype.kind in "US" or not np.isin(y, (0, 1)).all():
        return False
    if (y.sum(1) == 1).all():
        raise InputError("the labels are one-hot. Give each row's class as one number, or set 'task: multilabel'")
    return True


def _flags(y: NDArray) -> NDArray[np.int64]:
    if y.ndim != 2:
        raise InputError(f"multilabel needs a 0/1 column for each of two labels or more; y is {y.shape}", ("task",))
    for row, column in np.argwhere(~np.isin(y, (0, 1)))[:1]:
        raise InputError(f"labels must be 0 or 1; row {row}, label {column} (counted from 0) is {y[row, column]}")
    return np.ascontiguousarray(y, np.int64)


def _are_tokens(x: Any) -> bool:
    return x.dtype.kind in "iu" and x.dtype != np.uint8 and not is_sparse(x)


def _targets(y: NDArray, dtype: str) -> NDArray:
    if y.dtype.kind in "US":
        raise InputError(f"regression needs numbers as labels, but these are text, such as '{y.flat[0]}'")
    return np.ascontiguousarray(y.reshape(len(y), -1), dtype=dtype)


def _classes(labels: list[NDArray], tokens: bool, vocabulary: Sequence[str] | None) -> tuple[list[NDArray], Sequence]:
    """Class numbers for each array of labels, and the label that each number stands for."""
    if len({y.dtype.kind in "US" for y in labels}) > 1:
        raise InputError("the training and the test labels must both be text, or both be numbers")
    every = np.concatenate(labels)
    if every.dtype.kind == "f":
        if len(fractional := every[every % 1 != 0]):
            raise InputError(
                f"classes must be whole numbers or text, but one label is {fractional[0]:g}. "
                "For regression, use the model linear, or mlp"
            )
        every = every.astype(np.int64)
    if (tokens or every.ndim > 1) and every.dtype.kind in "iu" and every.min() >= 0:
        # Labels that are tokens must keep the numbers that they have as inputs.
        if every.max() >= MOST_TOKENS:
            raise InputError(f"a label is {every.max():,}; tokens must be below {MOST_TOKENS:,}")
        return [y.astype(np.int64) for y in labels], vocabulary or range(int(every.max()) + 1)
    names = distinct(every)
    if len(names) < 2:
        raise InputError(f"every label is {names[0]!r}; classification needs two classes or more")
    return [positions(y, names) for y in labels], names


def _precision(x: Any, needs: Needs) -> str:
    return "float64" if needs.unrounded and x.dtype.itemsize == 8 else needs.dtype


def _inputs(x: Any, dtype: str, sparse: bool) -> Any:
    size = math.prod(x.shape)
    what = f"{x.shape[0]:,} rows of {size // x.shape[0]:,} {dtype} features"
    advice = "Use fewer rows, 'classes' or features, or 'dtype: float32'"
    if stays_sparse(x):
        advice = "It would stay sparse without 'standardize', 'impute', 'shape' and a model for images"
    require_memory(0 if sparse else size * np.dtype(dtype).itemsize, what, advice)
    if are_pixels(x):
        return np.divide(x, 255, dtype=dtype, order="C")
    with np.errstate(over="raise"):
        try:
            if sparse:
                return SparseRows(as_csr(x).astype(dtype, copy=False))
            return np.ascontiguousarray(x, dtype) if isinstance(x, np.ndarray) else x.astype(dtype).toarray(order="C")
        except FloatingPointError:
            raise InputError(f"a feature is too large for {dtype}; set 'dtype: float64'") from None


def _layout(x: Any, shape: tuple[int, ...] | None, images: bool) -> InputEncoding:
    own = x.shape[1:]
    if shape and math.prod(shape) != math.prod(own):
        raise InputError(f"a sample has {math.prod(own):,} values, which do not fill {list(shape)}", ("shape",))
    if images and not shape:
        if len(own) == 3 and own[2] in (1, 3) and own[0] > 4:
            return InputEncoding((own[2], *own[:2]), are_pixels(x), channels_last=True)
        side = math.isqrt(math.prod(own))
        shape = (1, *own) if len(own) == 2 else (1, side, side) if own == (side * side,) else None
    return InputEncoding(shape or own or (1,), are_pixels(x))
