"""Delimited text as people save it: any usual separator, decimal commas, a title above the header, blank rows.

Rows are numbered from 1, as a spreadsheet shows them. Errors carry no key: the caller knows its own.
"""

import csv
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice, product, zip_longest
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.errors import InputError, unknown
from fedsim_des.core.files import open_file

TEXT = np.dtypes.StringDType()
NO_NAME = re.compile(r"|nan|#?n/a|#[a-z/0]+[!?]", re.IGNORECASE)
"""A cell without a value, in a column of names. `NA`, `-` and `none` could be names."""
NO_CATEGORY = re.compile(rf"{NO_NAME.pattern}|na|<na>|null|\?", re.IGNORECASE)
"""The same, where the user has said that there are gaps."""
NO_NUMBER = re.compile(rf"{NO_CATEGORY.pattern}|-|none", re.IGNORECASE)
HEADER_WITHIN = 100
"""The most lines that are searched for the header."""

_SEPARATORS = ";\t,| "
_BLOCK = 128
"""Rows to hold as Python objects at once. More would keep the garbage collector busy."""
_SUMMARY = re.compile(r"(grand )?(total|sum|average|mean)s?:?", re.IGNORECASE)
_NUMBER = {
    mark: re.compile(rf"[-+]?((\d+|[1-9]\d{{0,2}}([{group} ']\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?")
    for mark, group in (".,", ",.")
}
"""A number, by its decimal mark. Thousands may be grouped by the other mark, a space or an apostrophe."""
NUMBER = re.compile("|".join(number.pattern for number in _NUMBER.values()))
_WORDS = {"true": 1.0, "false": 0.0, "inf": math.inf}


@dataclass(frozen=True, eq=False)
class Sheet:
    """The cells of a file. Columns are found whatever their letter case."""

    path: Path
    names: list[str]
    columns: list[NDArray]
    """Trimmed text. Columns from a typed file, such as Parquet, may hold numbers."""
    rows: NDArray[np.int64]
    """Each row's number in the file."""
    separator: str = ","
    decimal: str | None = None
    """The decimal mark, if it is known beforehand."""

    def has(self, column: str) -> bool:
        return _folded(column) in map(_folded, self.names)

    def find(self, column: str) -> str:
        """The file's own spelling of a column's name."""
        found = [column] * self.names.count(column) or [name for name in self.names if _folded(name) == _folded(column)]
        if len(found) > 1:
            raise InputError(f"{self.path}: the column '{column}' appears twice")
        if not found:
            raise _no_column(self.path, column, self.names)
        return found[0]

    def cells(self, column: str) -> NDArray:
        return self.columns[self.names.index(self.find(column))]

    def text(self, column: str) -> list[str]:
        """A column's cells, with each accent and digit in one Unicode form. An empty cell is ''."""
        cells = self.cells(column)
        if cells.dtype != TEXT:
            cells = np.where(np.isnan(cells), "", cells.astype(TEXT))
        return [unicodedata.normalize("NFKC", cell) for cell in cells.tolist()]

    def matches(self, column: str, pattern: re.Pattern[str]) -> NDArray[np.bool_]:
        return np.fromiter(map(bool, map(pattern.fullmatch, self.text(column))), bool)

    def numbers(self, column: str, gaps: bool = False) -> NDArray[np.float64]:
        """A column of finite numbers; true and false are 1 and 0. `gaps` lets missing values (NaN) and `inf` pass."""
        cells = self.cells(column)
        values = self._parse(column) if cells.dtype == TEXT else cells.astype(np.float64)
        if gaps:
            self.refuse_unread(values, column, "expected a number")
        else:
            self.refuse(~np.isfinite(values), column, "expected a finite number")
        return values

    def refuse_unread(self, values: NDArray[np.float64], column: str, cause: str) -> None:
        """Refuse a cell that was read as NaN, unless it stands for a missing value."""
        unread = self.only(np.isnan(values))
        unread.refuse(~unread.matches(column, NO_NUMBER), column, cause)

    def refuse(self, bad: NDArray[np.bool_], column: str, cause: str) -> None:
        """Raise an error that names the first cell marked `bad`, if there is one."""
        if bad.any():
            at = int(bad.argmax())
            found = repr(cell[:60]) if (cell := self.text(column)[at]) else "no value"
            raise InputError(f"{self.path}, row {self.rows[at]}, column '{self.find(column)}': found {found}; {cause}")

    def summaries(self) -> NDArray[np.bool_]:
        """Which rows close the table with a total or a mean. A word that other rows begin with too is data."""
        first, end = self.columns[0], len(self.rows)
        while end and _SUMMARY.fullmatch(str(first[end - 1])) and (first == first[end - 1]).sum() == 1:
            end -= 1
        return np.arange(len(self.rows)) >= end

    def only(self, kept: NDArray[np.bool_]) -> Self:
        """The table with just these rows."""
        return self if kept.all() else replace(self, columns=[c[kept] for c in self.columns], rows=self.rows[kept])

    def _parse(self, column: str) -> NDArray[np.float64]:
        cells = self.cells(column)
        mark = self.decimal or _decimal_mark(cells[:100]) or self._settled_mark(column)
        if not _holding(cells, "_." if mark == "," else "_").any():  # These would be misread, not refused.
            with suppress(ValueError):  # A clean column needs no look at each cell.
                return (np.strings.replace(cells, ",", ".") if mark == "," else cells).astype(np.float64)
        return np.array([_number(cell, mark) for cell in cells.tolist()])

    @cached_property
    def _file_mark(self) -> str | None:
        marks = set(map(_decimal_mark, self.columns)) - {None}
        return marks.pop() if len(marks) == 1 else None

    def _settled_mark(self, column: str) -> str:
        """What the whole column shows, or else the other columns. Failing that, a point, if it is beyond doubt."""
        cells = self.cells(column)
        if mark := (_decimal_mark(cells) or self._file_mark) if _holding(cells, ".,").any() else ".":
            return mark
        doubtful = re.compile(r"[-+]?\d+[.,]\d{3}" if self.separator == ";" else r"[-+]?\d+,\d{3}")
        cause = "nothing in the file tells a decimal mark from a thousands mark. Set 'decimal' to '.' or ','"
        self.refuse(self.matches(column, doubtful), column, cause)
        return "."


def _holding(cells: NDArray, signs: str) -> NDArray[np.bool_]:
    return np.logical_or.reduce([np.strings.find(cells, sign) >= 0 for sign in signs])


def _number(cell: str, mark: str) -> float:
    cell = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    if not _NUMBER[mark].fullmatch(cell):
        return _WORDS.get(cell.lower(), math.nan)
    return float(cell.replace("." if mark == "," else ",", "").replace(" ", "").replace("'", "").replace(",", "."))


def is_numeric(cell: str) -> bool:
    """Whether a cell is a number under either decimal mark."""
    return not all(math.isnan(_number(cell, mark)) for mark in ".,")


def _decimal_mark(cells: NDArray) -> str | None:
    """The majority among the first cells that are numbers under only one of the marks."""
    marked = cells[_holding(cells, ".,")]
    fitting = ([mark for mark in ".," if not math.isnan(_number(cell, mark))] for cell in marked)
    votes = Counter(islice((marks[0] for marks in fitting if len(marks) == 1), 9))
    return votes.most_common()[0][0] if votes else None


def read_table(
    path: Path, required: Sequence[str], decimal: str | None = None, encoding: str = "utf-8-sig", comments: bool = False
) -> Sheet:
    """Read the rows below the header, which is the line that names the `required` columns (one at least)."""
    opening, lines = _lines(path, encoding, comments)
    start, separator, header = _find_header(path, opening, required)
    records = _records(islice(lines, start, None), separator)
    next(records)
    table = _table(path, header, records, start + 2, separator, decimal)
    for place, (name, cells) in enumerate(zip(header, table.columns, strict=True)):
        # A first column without a name holds the row labels that pandas and R write.
        if place and not name and (filled := table.rows[cells != ""]).size:
            raise InputError(f"{path}, row {filled[0]}: a cell has no column name above it")
    named = [place for place, name in enumerate(header) if name]
    return replace(table, names=[header[place] for place in named], columns=[table.columns[place] for place in named])


def read_unnamed(path: Path, width: int, numeric: Sequence[str], expected: str, decimal: str | None = None) -> Sheet:
    """Read `width` columns, named from '1', of which those in `numeric` hold numbers. Text above them is skipped."""
    opening, lines = _lines(path, "utf-8-sig", comments=True)
    is_number = NUMBER.fullmatch
    for separator in (sign for sign in _SEPARATORS if width == 1 or sign in "".join(opening)):
        start = None
        for number, line in enumerate(opening):
            cells = _first_record([line], separator)
            # A title may hold numbers between its words, but does not begin with one.
            if start is None and any(map(is_number, cells[:1] if separator == " " else cells)):
                start = number
            if start is not None and len(cells) == width and all(is_number(cells[int(name) - 1]) for name in numeric):
                names, records = [str(n + 1) for n in range(width)], _records(islice(lines, start, None), separator)
                return _table(path, names, records, start + 1, separator, decimal)
    raise InputError(f"{path}: expected lines of {expected}")


def _lines(path: Path, encoding: str, comments: bool) -> tuple[list[str], Iterator[str]]:
    """The lines in which to look for the table's start, and all lines. With `comments`, those after '# ' are blank."""

    def every() -> Iterator[str]:
        with open_file(path, "rt", encoding=encoding, errors="backslashreplace") as file:
            yield from ("\n" if line.startswith("# ") else line for line in file) if comments else file

    opening = list(islice(lines := every(), HEADER_WITHIN))
    if not "".join(opening).strip():
        raise InputError(f"{path} is empty")
    if "\0" in opening[0]:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'")
    return opening, chain(opening, lines)


def _records(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    """Each row's cells. The last row is empty, unless a quotation mark is never closed."""
    if separator == " ":
        lines = (line.replace("\t", " ") for line in lines)
    return csv.reader(chain(lines, "\n"), delimiter=separator, skipinitialspace=True)


def _first_record(lines: list[str], separator: str) -> list[str]:
    """Its trimmed cells, without the empty ones at its end."""
    with suppress(csv.Error):
        return _trimmed(next(_records(lines, separator)))
    return []


def _trimmed(record: list[str]) -> list[str]:
    cells = [cell.strip() for cell in record]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _table(
    path: Path, names: list[str], records: Iterator[list[str]], first: int, separator: str, decimal: str | None
) -> Sheet:
    """The records from row `first` on, without the blank ones."""
    width, blocks, row, closed, commas = len(names), [], first, False, False
    try:
        while block := list(islice(records, _BLOCK)):
            for number, record in enumerate(block, row) if max(map(len, block)) > width else ():
                if (found := len(_trimmed(record))) > width:
                    raise InputError(f"{path}, row {number}: found {found} cells, but the table has {width} columns")
            columns = islice(zip_longest(names, *block, fillvalue=""), width)  # The names pad a block of short rows.
            cells = list(map(str.strip, chain.from_iterable(columns)))
            blocks.append(np.array(cells, TEXT).reshape(width, -1)[:, 1:])
            row, closed, commas = row + len(block), not block[-1], commas or "," in "".join(cells)
    except csv.Error:
        closed = False
    if not closed:
        raise InputError(f"{path} has a quotation mark that is never closed, or is not delimited text")
    grid = np.concatenate(blocks, axis=1)[:, :-1]  # Without the closing row, a clean table needs no further copy.
    if not (filled := (grid != "").any(axis=0)).any():
        raise InputError(f"{path} has no rows below its header")
    if separator != ";" and not commas:
        decimal = decimal or "."
    return Sheet(path, names, list(grid), np.arange(first, row - 1), separator, decimal).only(filled)


def _find_header(path: Path, lines: list[str], required: Sequence[str]) -> tuple[int, str, list[str]]:
    """The header's line from 0, separator and cells. It names the most `required` columns, then the most columns."""
    wanted = set(map(_folded, required))
    likely = [number for number, line in enumerate(map(_folded, lines)) if all(name in line for name in wanted)]

    def merit(reading: tuple[int, str, list[str]]) -> tuple[int, ...]:
        _, separator, cells = reading
        words = sum(bool(re.search(r"[^\W\d]", cell)) for cell in cells)
        # Spaces split any title into many words, so they come last, and there the fewest words win.
        return len(wanted & set(map(_folded, cells))), *((0, -words) if separator == " " else (1, words))

    candidates = product(likely or range(len(lines)), _SEPARATORS)
    best = max(((number, sign, _first_record(lines[number:], sign)) for number, sign in candidates), key=merit)
    for column in required:
        if _folded(column) not in map(_folded, best[2]):
            raise _no_column(path, column, best[2])
    return best


def _no_column(path: Path, column: str, names: list[str]) -> InputError:
    return InputError(f"{path}: {unknown('column', column, [name[:40] for name in names[:50]])}")


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())
