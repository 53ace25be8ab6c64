"""Delimited text as people save it: any usual separator, decimal commas, a title above the header, blank rows.

Rows are numbered from 1, as a spreadsheet shows them. Errors carry no key: the caller knows its own.
"""

import bz2
import csv
import gzip
import io
import lzma
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.errors import InputError, unknown

if TYPE_CHECKING:
    import pandas as pd

COMPRESSIONS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
HEADER_WITHIN = 100
"""The most lines that are searched for the header."""

_NUMBER = {
    mark: rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    for mark, group in (".,", ",.")
}
"""A number, by its decimal mark. Thousands may be grouped by the other mark, a space or an apostrophe."""


@dataclass(frozen=True, eq=False)
class Table:
    """The cells of a file. Columns are found whatever their letter case."""

    path: Path
    cells: "pd.DataFrame"
    """Trimmed text, indexed by row number. Columns from a typed file, such as Parquet, may hold numbers."""
    separator: str = ","
    decimal: str | None = None
    """The decimal mark, if it is known beforehand."""

    def has(self, column: str) -> bool:
        return _folded(column) in map(_folded, self.cells)

    def find(self, column: str) -> str:
        """The file's own spelling of a column's name."""
        if column in self.cells:
            return column
        matches = [name for name in self.cells if _folded(name) == _folded(column)]
        if len(matches) != 1:
            raise InputError(f"{self.path}: {unknown('column', column, self.cells.columns[:50])}")
        return matches[0]

    def text(self, column: str) -> "pd.Series":
        """A column's cells, with each accent and digit in one Unicode form. An empty cell is ''."""
        cells = self.cells[self.find(column)].astype("string[pyarrow]").fillna("")
        return cells.str.normalize("NFKC").str.strip() if cells.str.contains(r"[^!-~]").any() else cells

    def numbers(self, column: str, missing: Sequence[str] = ()) -> NDArray[np.float64]:
        """A column of finite numbers; true and false are 1 and 0. A cell that reads as one of `missing` is NaN."""
        cells = self.cells[self.find(column)]
        absent = cells.isin(missing).to_numpy(bool) if missing else np.False_
        typed = cells.dtype.kind in "biuf"
        values = cells.to_numpy(np.float64, na_value=np.nan) if typed else self._parse(column)
        self.refuse(~np.isfinite(values) & ~absent, column, "expected a finite number")
        return np.where(absent, np.nan, values)

    def looks_numeric(self, column: str) -> NDArray[np.bool_]:
        """Which cells are numbers under either decimal mark."""
        return self.text(column).str.fullmatch(f"(?:{'|'.join(_NUMBER.values())})").to_numpy(bool)

    def refuse(self, bad: NDArray[np.bool_], column: str, cause: str) -> None:
        """Raise an error that names the first cell marked `bad`, if there is one."""
        if bad.any():
            name, at = self.find(column), int(bad.argmax())
            cell = self.text(name).iloc[at]
            found = repr(cell[:60]) if cell else "no value"
            raise InputError(f"{self.path}, row {self.cells.index[at]}, column '{name}': found {found}; {cause}")

    def _parse(self, column: str) -> NDArray[np.float64]:
        import pyarrow as pa

        if self.decimal == ".":
            with suppress(pa.ArrowException):  # A clean column needs none of the work below.
                return np.asarray(pa.array(self.cells[self.find(column)]).cast("float64"))
        cells = self.text(column)
        if not cells.str.fullmatch(r"-?\d+").all():
            cells = cells.str.replace("\N{MINUS SIGN}", "-").str.lower().replace({"true": "1", "false": "0"})
            mark = self.decimal or _decimal_mark(cells) or self._file_mark
            if mark is None:
                doubtful = cells.str.fullmatch(r"[-+]?\d+[.,]\d{3}" if self.separator == ";" else r"[-+]?\d+,\d{3}")
                cause = "nothing in the file tells a decimal mark from a thousands mark. Set 'decimal' to '.' or ','"
                self.refuse(doubtful.to_numpy(bool), column, cause)
            cells = cells.where(cells.str.fullmatch(_NUMBER[mark or "."]), "nan")
            cells = cells.str.replace("[. ']" if mark == "," else "[, ']", "", regex=True).str.replace(",", ".")
        return cells.astype("float64[pyarrow]").to_numpy(np.float64, na_value=np.nan)

    @cached_property
    def _file_mark(self) -> str | None:
        marks = {_decimal_mark(self.text(column)) for column in self.cells} - {None}
        return marks.pop() if len(marks) == 1 else None


def read_bytes(path: Path) -> bytes:
    """A file's content, decompressed if its name ends in .gz, .bz2 or .xz."""
    with COMPRESSIONS.get(path.suffix.lower(), open)(path, "rb") as file:
        return file.read()


def read_table(path: Path, required: Sequence[str], decimal: str | None = None, encoding: str = "utf-8-sig") -> Table:
    """Read the rows below the header, which is the line that names the `required` columns (one at least)."""
    import pandas as pd

    text = io.TextIOWrapper(io.BytesIO(read_bytes(path)), encoding, errors="backslashreplace")
    line, separator, width = _find_header(path, list(islice(text, HEADER_WITHIN)), required)
    text.seek(0)
    if separator != ";" and not re.search(r'"[^",\n]*\d,\d' if separator == "," else r",\d", text.read()):
        decimal = decimal or "."
    text.seek(0)
    for _ in range(line):
        text.readline()
    try:
        # The spare column takes a separator that ends the data rows but not the header.
        options = {"skipinitialspace": True, "skip_blank_lines": False, "na_filter": False, "index_col": False}
        cells = pd.read_csv(text, sep=separator, names=range(width + 1), dtype="string[pyarrow]", **options)
    except pd.errors.ParserError as error:
        if long := re.search(r"in line (\d+), saw (\d+)", str(error)):
            message = f"{path}, row {line + int(long[1])}: found {long[2]} cells, but the header has {width}"
            raise InputError(message) from None
        raise InputError(f"{path} has a quotation mark that is never closed, or is not delimited text") from error
    return Table(path, _named(path, cells, line + 1), separator, decimal)


def _named(path: Path, cells: "pd.DataFrame", header_row: int) -> "pd.DataFrame":
    """Trim the cells, take the names from the first row, and drop what is blank."""
    import pandas as pd
    import pyarrow as pa
    import pyarrow.compute as pc

    columns, used = {}, np.zeros(len(cells) - 1, dtype=bool)
    for place, (_, column) in enumerate(cells.items()):
        trimmed = pc.utf8_trim_whitespace(pa.array(column.array))
        name, filled = trimmed[0].as_py(), np.asarray(pc.binary_length(trimmed[1:])) > 0
        if name in columns:
            raise InputError(f"{path}: the column '{name}' appears twice")
        if name:
            columns[name] = trimmed[1:]
            used |= filled
        elif place and filled.any():  # A first column without a name holds the row labels that pandas and R write.
            raise InputError(f"{path}, row {header_row + 1 + filled.argmax()}: a cell has no column name above it")
    if not used.any():
        raise InputError(f"{path} has no rows below its header")
    named = pa.table(columns).filter(used).to_pandas(types_mapper=lambda _: pd.StringDtype("pyarrow"))
    return named.set_axis(header_row + 1 + np.flatnonzero(used))


def _find_header(path: Path, lines: list[str], required: Sequence[str]) -> tuple[int, str, int]:
    """The header's line from 0, separator and width. It names the most `required` columns, then the most columns."""
    if not "".join(lines).strip():
        raise InputError(f"{path} is empty")
    if "\0" in lines[0]:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'")
    wanted = set(map(_folded, required))
    readings = []
    likely = [number for number, line in enumerate(map(_folded, lines)) if all(name in line for name in wanted)]
    for number, separator in product(likely or range(len(lines)), ",;\t|"):
        try:
            cells = next(csv.reader(lines[number:], delimiter=separator, skipinitialspace=True))
        except csv.Error:
            continue
        words = [cell for cell in cells if re.search(r"[^\W\d]", cell)]
        found = wanted & set(map(_folded, cells))
        readings.append(((len(found), len(words), -number), number, separator, cells))
    _, number, separator, cells = max(readings, key=lambda reading: reading[0], default=((), 0, ",", []))
    for column in required:
        if _folded(column) not in map(_folded, cells):
            raise InputError(f"{path}: {unknown('column', column, [cell.strip()[:40] for cell in cells[:50]])}")
    return number, separator, len(cells)


def _decimal_mark(cells: "pd.Series") -> str | None:
    """The mark under which more cells are numbers, if either."""
    point, comma = (cells.str.fullmatch(_NUMBER[mark]).sum() for mark in ".,")
    return None if point == comma else "." if point > comma else ","


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()
