"""Tables of text, as loggers write them and as spreadsheets save them."""

import csv
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

import numpy as np

from fedsim_des.core.errors import unknown

Row = tuple[int, list[str]]
_SEPARATORS = ";\t,| "
_TITLE_LINES = 50
_MISSING = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none"}
_SUMMARIES = {"total", "totals", "grand total", "sum", "average", "mean"}
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_YEAR_FIRST = re.compile(r"(\d{4})[./-](\d\d?)[./-](\d\d?)[_ T](\d\d?)[.:](\d\d)[.:](\d\d)")


@dataclass(frozen=True)
class Column:
    """A column's cells, and the line of each."""

    lines: list[int]
    cells: list[str]

    def numbers(self) -> np.ndarray:
        """NaN where a value is missing. A comma is a decimal comma if some cell shows that it can be nothing else."""
        commas = [cell for cell in self.cells if "," in cell]
        if not all(map(_THOUSANDS.fullmatch, commas)) and not any("." in cell for cell in self.cells):
            return self._parse(lambda cell: float(cell.replace(",", ".")), "a number")
        return self._parse(float, "a number; write it with a decimal point, and no unit or separator of thousands")

    def times(self, date_format: str | None, unit: float | None) -> np.ndarray:
        """Seconds, from dates or from numbers of `unit` seconds, which is 1 unless stated."""
        given = (cell for cell in self.cells if cell.lower() not in _MISSING)
        if date_format is None and _NUMBER.fullmatch(next(given, "0")):
            return self.numbers() * unit if unit else self._seconds_not_days()
        expected = (
            f"a date like {date_format}" if date_format else "a date that begins with its year; set 'date_format'"
        )
        return self._parse(lambda cell: _seconds(cell, date_format), expected)

    def _seconds_not_days(self) -> np.ndarray:
        times = self.numbers()
        known = np.unique(times[np.isfinite(times)])
        if len(known) > 1 and 36_526 < known[0] < known[-1] < 73_051 and np.median(np.diff(known)) < 0.05:
            raise ValueError("its times look like a spreadsheet's day numbers; set 'time_unit' to day, or else to s")
        return times

    def _parse(self, parse: Callable[[str], float], expected: str) -> np.ndarray:
        values = []
        for line, cell in zip(self.lines, self.cells, strict=True):
            try:
                values.append(math.nan if cell.lower() in _MISSING else parse(cell))
            except ValueError:
                raise ValueError(f"line {line}: '{cell[:40]}' is not {expected}") from None
        return np.array(values, float)


def _seconds(cell: str, date_format: str | None) -> float:
    if date_format:
        date = datetime.strptime(cell, date_format)
    else:
        date = datetime.fromisoformat(
            _YEAR_FIRST.sub(lambda found: "{}-{:0>2}-{:0>2}T{:0>2}:{}:{}".format(*found.groups()), cell)
        )
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp()


def _rows(lines: list[str], separator: str) -> Iterator[Row]:
    """The rows that hold anything, without the empty cells at their ends."""
    if separator == " ":
        lines = [" ".join(line.split()) + "\n" for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not cells[0].startswith("# "):
                yield reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}") from None


def _openings(lines: list[str]) -> Iterator[tuple[str, int, list[str]]]:
    """The first rows under each separator, with their places."""
    for separator in _SEPARATORS:
        for place, (_, cells) in enumerate(_rows(lines[:_TITLE_LINES], separator)):
            yield separator, place, cells


def _lines(path: Path) -> list[str]:
    with path.open(encoding="utf-8-sig") as file:
        return file.readlines()


def _columns(rows: list[Row], width: int, places: Sequence[int]) -> list[Column]:
    for line, cells in rows:
        if len(cells) > width:
            raise ValueError(f"line {line} has {len(cells)} columns, not {width}")
    lines = [line for line, _ in rows]
    return [Column(lines, [cells[place] if place < len(cells) else "" for _, cells in rows]) for place in places]


def read_numbers(path: Path, width: int, places: Sequence[int], expected: str) -> np.ndarray:
    """Some columns of a table of `width` columns, in which lines of text may stand above the numbers."""
    lines = _lines(path)
    for separator, _, cells in _openings(lines):
        if len(cells) == width and all(_NUMBER.fullmatch(cells[place]) for place in places):
            rows = list(_rows(lines, separator))
            # A title may hold numbers between its words, but does not begin with one.
            cells_of = (row[:1] if separator == " " else row for _, row in rows)
            first = next((place for place, row in enumerate(cells_of) if any(map(_NUMBER.fullmatch, row))), 0)
            return np.column_stack([column.numbers() for column in _columns(rows[first:], width, places)])
    raise ValueError(f"expected lines of {expected}")


def _spelling(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.lower())


def read_columns(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, Column]:
    """Columns by their names in the header, in any letter case. A title may stand above the header."""
    lines, wanted = _lines(path), set(map(_spelling, required))
    openings = list(_openings(lines))
    if not openings:
        raise ValueError("the file is empty")
    # The row that has the most of these names, and then the one that splits into the most words.
    separator, place, header = max(
        openings,
        key=lambda row: (len(wanted & set(map(_spelling, row[2]))), sum(cell[:1].isalpha() for cell in row[2])),
    )
    names = list(map(_spelling, header))
    found = [name for name in (*required, *optional) if name in required or _spelling(name) in names]
    for name in found:
        if _spelling(name) not in names:
            raise ValueError(unknown("column", name, [cell[:40] for cell in header[:50]]))
        if names.count(_spelling(name)) > 1:
            raise ValueError(f"two columns are named '{name}'")
    rows = list(islice(_rows(lines, separator), place + 1, None))
    rows = [row for row in rows if row[1] != header]  # Joined files repeat it.
    while rows and rows[-1][1][0].lower() in _SUMMARIES:
        rows.pop()
    return dict(zip(found, _columns(rows, len(names), [names.index(_spelling(name)) for name in found]), strict=True))
