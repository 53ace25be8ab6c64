"""Tables with a column of labels: delimited text and Parquet."""

import codecs
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, field_validator

from fedsim_des.core.errors import InputError, unknown
from fedsim_des.core.files import reading
from fedsim_des.core.options import ExistingPath
from fedsim_des.core.tabular import NO_CATEGORY, NO_NAME, NO_NUMBER, NUMBER, TEXT, Sheet, read_table
from fedsim_des.problems.dataset import Raw, Samples, whole_if_possible
from fedsim_des.problems.encode import FILL_GAPS
from fedsim_des.problems.sources.base import Stored
from fedsim_des.problems.sources.categories import categories, with_categories

Column = Annotated[str, Field(coerce_numbers_to_str=True)]
Columns = Annotated[
    tuple[Column, ...],
    BeforeValidator(lambda v: (v,) if isinstance(v, str | int) else v, json_schema_input_type=str | list[str | int]),
]


class Tabular(Stored):
    """A table with one sample to a row."""

    path: ExistingPath
    """The file."""
    label: Annotated[Columns, Field(min_length=1)] = ("label",)
    """The column to predict: numbers or text. A list of columns gives several targets, or several 0/1 labels."""
    positive: Columns = ()
    """Values of the label that become class 1, such as every grade of a disease. All others become class 0."""
    client: Column | None = None
    """The column that names each row's client."""
    features: Columns | None = None
    """The columns of inputs. By default, every other column."""
    categorical: Columns = ()
    """Inputs that hold categories, as text or codes. Each becomes a 0/1 feature for each of its values, sorted."""
    ignore: Columns = ()
    """Columns that are not inputs, such as an id or a date."""
    test_path: ExistingPath | None = None
    """A second file, of test rows, with the same columns in any order."""
    merge_spellings: bool | None = None
    """Whether labels, clients or categories such as `Yes`, `yes` and `yes.` are one. If unset, a mix is an error."""

    def table(self, path: Path) -> Sheet:
        raise NotImplementedError

    def paths(self) -> list[Path]:
        given = filter(None, (self.path, self.test_path))
        return [file for path in given for file in (sorted(path.rglob("*.parquet")) if path.is_dir() else [path])]

    def read(self) -> Raw:
        with reading(self.path, "a table"):
            tables = [self.table(self.path)]
        features = self._features(tables[0])
        categorical = [name for name in features if name in map(tables[0].find, self.categorical)]
        numeric = [name for name in features if name not in categorical]
        numbers = [_numbers(tables[0], numeric, self.impute is not None)]
        if self.test_path:
            with reading(self.test_path, "a table", "test_path"):
                tables.append(self.table(self.test_path))
                numbers.append(_numbers(tables[1], numeric, self.impute is not None))
                for name in categorical:
                    tables[1].find(name)
        coded = {name: categories(name, self.spelled(tables, name, gaps=True)) for name in categorical}
        names, inputs = with_categories(features, numbers, coded) if coded else (features, numbers)
        named = [table for table in tables if self.client and (table is tables[0] or table.has(self.client))]
        clients: list[Any] = self.spelled(named, self.client) if self.client else []
        raw = Raw.of(map(Samples, inputs, self._classes(self.labels(tables)), [*clients, None, None]))
        return replace(raw, feature_names=names, label_names=list(map(tables[0].find, self.label)))

    def _features(self, table: Sheet) -> list[str]:
        others = {table.find(name) for name in (*self.label, *self.ignore, *filter(None, [self.client]))}
        features = [table.find(name) for name in self.features or table.names]
        if self.features and (both := [name for name in features if name in map(table.find, self.label)]):
            raise InputError(f"'{both[0]}' is the label, so it cannot be a feature", ("features",))
        for name in map(table.find, self.categorical):
            if name in others:
                raise InputError(f"'{name}' is the label, the client or ignored, so it is no feature", ("categorical",))
            features += [name] * (name not in features)
        features = [name for name in features if name not in others]
        if not features:
            raise InputError(f"{table.path} has no columns left to use as features")
        return features

    def _classes(self, labels: list[NDArray]) -> list[NDArray]:
        if not self.positive:
            return labels
        if len(self.label) > 1:
            raise InputError("this needs a single column as the `label`", ("positive",))
        values = np.unique(labels[0]).tolist()
        known = {f"{value:g}" if isinstance(value, float) else str(value): value for value in values}
        for name in sorted(set(self.positive) - known.keys()):
            raise InputError(unknown("label", name, known), ("positive",))
        return [np.isin(own.ravel(), [known[name] for name in self.positive]).astype(np.int64) for own in labels]

    def labels(self, tables: list[Sheet]) -> list[NDArray]:
        numeric = tables[0].matches(self.label[0], NUMBER).mean()
        # A few words among numbers are mistakes, unless the user says that these are classes.
        if len(self.label) == 1 and (numeric < 1 if self.task == "classification" else numeric <= 0.5):
            return self.spelled(tables, self.label[0])
        labels = [np.column_stack([table.numbers(name) for name in self.label]) for table in tables]
        return whole_if_possible(labels) if len(self.label) == 1 else labels

    def spelled(self, tables: list[Sheet], column: str, gaps: bool = False) -> list[NDArray]:
        """A column of text from each table, under one spelling for each name. With `gaps`, a missing one is ''."""
        spelling: dict[str, str] = {}
        names = []
        for table in tables:
            missing = table.matches(column, NO_CATEGORY if gaps and self.impute is not None else NO_NAME)
            table.refuse(missing & (not gaps), column, "every row needs one")
            cells = ["" if gap else cell for cell, gap in zip(table.text(column), missing, strict=True)]
            merged = {name: spelling.setdefault(_plain_spelling(name), name) for name in dict.fromkeys(cells)}
            for name, other in merged.items() if self.merge_spellings is None else ():
                if name != other:
                    cause = f"another row has '{other}'. Set 'merge_spellings' to true or false"
                    table.refuse(np.array(cells) == name, column, cause)
            names.append(np.array([merged[name] for name in cells] if self.merge_spellings else cells))
        return names


def _numbers(table: Sheet, columns: list[str], gaps: bool) -> NDArray:
    """These columns as a matrix. If some hold text, the error names them all."""
    table.refuse(table.summaries(), table.names[0], "remove this row of totals")
    x, errors = np.empty((len(columns), len(table.rows))), {}
    for place, name in enumerate(columns):
        try:
            x[place] = table.numbers(name, gaps=True)
            table.refuse(np.isinf(x[place]), name, "expected a finite number")
            table.refuse(np.isnan(x[place]) & (not gaps), name, f"expected a finite number. {FILL_GAPS}")
        except InputError as error:
            errors[name] = str(error)
    if text := [name for name in errors if _holds_text(table, name)]:
        raise InputError(
            f"{errors[text[0]]}. Columns of text: {', '.join(text)}. "
            "List each in 'categorical' to one-hot encode it, or in 'ignore' if it is no feature"
        )
    for name, message in errors.items():
        raise InputError(
            message + ". If this column is no feature, list it in 'ignore'" * (not table.matches(name, NUMBER).any())
        )
    return x.T


def _holds_text(table: Sheet, column: str) -> bool:
    """A few words among numbers are mistakes instead."""
    numbers, gaps = (table.matches(column, pattern).sum() for pattern in (NUMBER, NO_NUMBER))
    return bool(len(table.rows) - gaps > 2 * numbers)


def _plain_spelling(name: str) -> str:
    return name.casefold().removesuffix(".") if len(name) > 1 else name  # Single letters are classes in both cases.


class Parquet(Tabular, kind="parquet"):
    """A Parquet file, or a folder of them."""

    def table(self, path: Path) -> Sheet:
        return _read_parquet(path)


class Csv(Tabular, kind="csv"):
    """Delimited text with a header, perhaps compressed. A file named `.parquet` is read as Parquet."""

    decimal: Literal[".", ","] | None = None
    """The decimal mark. It is needed only if nothing in the file shows whether 1,234 is a thousand or about one."""
    encoding: str = "utf-8-sig"
    """The text encoding, such as `cp1252` or `utf-16`."""

    @field_validator("encoding")
    @classmethod
    def _known(cls, name: str) -> str:
        try:
            "".encode(codecs.lookup(name).name)
        except LookupError:
            raise ValueError("unknown text encoding; try utf-8, cp1252 or utf-16") from None
        return name

    def table(self, path: Path) -> Sheet:
        if path.suffix.lower() == ".parquet":
            return _read_parquet(path)
        return read_table(path, self.label, self.decimal, self.encoding)


def _read_parquet(path: Path) -> Sheet:
    from pyarrow import parquet

    table = parquet.read_table(path)
    names = [name for name in table.column_names if not name.startswith("__index_level_")]
    if not table.num_rows or not names:
        raise InputError(f"{path} has no rows")
    columns = [_parquet_cells(table[name]) for name in names]
    return Sheet(path, names, columns, np.arange(table.num_rows) + 1, decimal=".")


def _parquet_cells(column: Any) -> NDArray:
    from pyarrow import types

    if types.is_nested(column.type) or "binary" in str(column.type):
        # Such a column can be ignored, and names its type if it is used.
        return np.full(len(column), f"<{column.type}>", TEXT)
    cells = column.to_numpy()
    if cells.dtype.kind in "biuf":
        return cells
    return np.array(["" if cell is None else str(cell).strip() for cell in column.to_pylist()], TEXT)
