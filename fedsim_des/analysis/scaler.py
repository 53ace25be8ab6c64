"""`Scaler`: from rows as the user's data has them to the inputs of a saved model."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from safetensors import safe_open

from fedsim_des.core.errors import InputError, unknown
from fedsim_des.core.tabular import NO_CATEGORY, NO_NUMBER
from fedsim_des.problems.instance import InputEncoding, Moments
from fedsim_des.problems.scaling import apply
from fedsim_des.problems.sources.arrays import as_array


class Scaler(dict[str, NDArray]):
    """`mean` and `scale`, as keys and as attributes. Without `standardize` they are 0 and 1. See also `fill`."""

    def __init__(self, path: Path) -> None:
        with safe_open(path, "np") as file:
            inputs = json.loads(file.metadata()["inputs"])
            self._layout, self._dtype, self._features = (
                InputEncoding(**inputs["layout"]),
                inputs["dtype"],
                inputs["features"],
            )
            width = self._layout.shape[-1] if len(self._layout.shape) == 1 else 1
            super().__init__(mean=np.zeros(width), scale=np.ones(width))
            self.update((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118

    @property
    def mean(self) -> NDArray:
        return self["mean"]

    @property
    def scale(self) -> NDArray:
        return self["scale"]

    @property
    def fill(self) -> NDArray | None:
        """What `impute` put in each feature's gaps, in the data's own units."""
        return self.get("fill")

    def transform(self, rows: Any) -> NDArray:
        """The model's inputs for an array of raw samples, or for a `DataFrame` with the table's columns."""
        if isinstance(rows, pd.DataFrame) and self._features:
            rows = _features(rows.rename(columns=lambda name: str(name).strip()), self._features)
        x, layout = as_array(rows), self._layout
        own = (*layout.shape[1:], layout.shape[0]) if layout.channels_last else tuple(layout.shape)
        fits = x.shape[1:] == own if layout.channels_last else math.prod(x.shape[1:]) == math.prod(own)
        if not (x.ndim and fits and x.dtype.kind in "biuf"):
            raise InputError(f"expected numbers, in rows of shape {own}; these are {x.dtype}, of shape {x.shape}")
        x = layout.arrange(x / 255 if layout.pixels else x)
        return x.astype("int64") if self._dtype == "int64" else apply(Moments(**self), x, self._dtype)


def _features(table: pd.DataFrame, names: list[str]) -> NDArray:
    """The named columns, where `column=value` is 1 in the rows of that category."""
    coded = [column for column in table if any(name.startswith(f"{column}=") and name not in table for name in names)]
    columns: dict[str, Any] = dict(table.items())
    for column in coded:
        levels = [name for name in names if name.startswith(f"{column}=") and name not in table]
        cells = np.array([_category(column, cell, levels) for cell in table[column]])
        for stranger in np.setdiff1d(cells, levels):
            raise InputError(unknown("category", stranger, levels))
        columns |= {level: cells == level for level in levels}
    x = np.empty((len(table), len(names)))
    for place, name in enumerate(names):
        if name not in columns:
            raise InputError(f"the table has no column for the feature '{name}'")
        try:
            x[:, place] = _numbers(columns[name])
        except (ValueError, TypeError) as error:
            raise InputError(f"the column '{name}' must hold numbers: {error}") from None
    return x


def _numbers(cells: Any) -> Any:
    """Pandas reads a column as text if it has a gap such as `?`."""
    if cells.dtype.kind in "biuf" and isinstance(cells.dtype, np.dtype):
        return cells
    return [np.nan if pd.isna(cell) or NO_NUMBER.fullmatch(str(cell).strip()) else float(cell) for cell in cells]


def _category(column: str, cell: Any, levels: list[str]) -> str:
    text = "" if pd.isna(cell) else str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()
    return f"{column}=" if NO_CATEGORY.fullmatch(text) and f"{column}={text}" not in levels else f"{column}={text}"
