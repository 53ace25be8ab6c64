"""Columns of categories as one-hot features."""

import re
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.errors import InputError
from fedsim_des.problems.encode import distinct, positions
from fedsim_des.problems.memory import require_memory

FEW = 20
"""This many categories are never taken for ids, however small the table."""


class Categories(NamedTuple):
    """A column's features, and for each file the feature that each row sets to 1."""

    names: list[str]
    codes: list[NDArray[np.int64]]


def categories(column: str, cells: list[NDArray]) -> Categories:
    """From a column's text in each file. The order is sorted, so it depends on no row's position."""
    # A column of codes is written 1.0 in a file where it has a gap, and 1 in one where it has none.
    cells = [np.array([re.sub(r"^(-?\d+)\.0+$", r"\1", cell) for cell in own.tolist()]) for own in cells]
    levels = distinct(every := np.concatenate(cells))
    if len(levels) > max(FEW, len(every) / 2):
        found = f"'{column}' has {len(levels):,} different values in {len(every):,} rows"
        raise InputError(f"{found}, so it is an id and no category: list it in 'ignore'", ("categorical",))
    return Categories([f"{column}={level}" for level in levels], [positions(own, levels) for own in cells])


def with_categories(
    columns: list[str], numbers: list[NDArray], coded: dict[str, Categories]
) -> tuple[list[str], list[NDArray]]:
    """The features' names, and each file's inputs. `numbers` has each file's matrix of the columns not `coded`."""
    parts = [coded[column].names if column in coded else [column] for column in columns]
    names, rows = list(chain.from_iterable(parts)), sum(map(len, numbers))
    what, advice = f"{rows:,} rows of {len(names):,} features", "List columns with many categories in 'ignore'"
    require_memory(8 * rows * len(names), what, advice, ("categorical",))
    starts = list(zip(columns, accumulate(map(len, parts), initial=0), strict=False))
    inputs = [np.zeros((len(own), len(names))) for own in numbers]
    for file, x in enumerate(inputs):
        x[:, [start for column, start in starts if column not in coded]] = numbers[file]
        for column, start in starts:
            if column in coded:
                x[np.arange(len(x)), start + coded[column].codes[file]] = 1
    return names, inputs
