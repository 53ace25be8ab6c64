"""Traces that are tables of text, and the dates in them."""

import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fedsim_des.core.tabular import NO_NUMBER, NUMBER, Table, read_table, read_unnamed
from fedsim_des.world.traces.files import LeftOut, Reader, T

_YEAR_FIRST = re.compile(r"(\d{4})[./-](\d\d?)[./-](\d\d?)[_ T](\d\d?)[.:](\d\d)[.:](\d\d)")


class TextReader(Reader[T]):
    """A reader of delimited text. Missing values are NaN."""

    decimal: Literal[".", ","] | None = None
    """The decimal mark. It is needed only if nothing in the file shows whether 1,234 is a thousand or about one."""

    def _named(self, path: Path, required: Sequence[str]) -> Table:
        """The records below a header, without closing totals and the repeats of the header that joined files have."""
        table = read_table(path, required, self.decimal, comments=True)
        return table.only(~(table.summaries() | (table.cells(required[0]) == table.find(required[0]))))

    def _numbers(self, path: Path, width: int, columns: Sequence[str], expected: str) -> np.ndarray:
        table = read_unnamed(path, width, columns, expected, self.decimal)
        return np.column_stack([table.numbers(column, gaps=True) for column in columns])


def rows_by_client(clients: list[str], complete: Any, left_out: LeftOut) -> dict[str, list[int]]:
    """Where each client's complete records are."""
    rows: dict[str, list[int]] = {}
    for row, client in enumerate(clients):
        rows.setdefault(client if complete[row] else "", []).append(row)
    left_out["with a missing value"] += len(rows.pop("", ()))
    if not rows:
        raise ValueError("it has no usable record")
    return rows


def seconds(table: Table, column: str, date_format: str | None, unit: float | None) -> np.ndarray:
    """A column of dates, or of numbers of `unit` seconds, which is 1 unless stated."""
    first = next((cell for cell in table.cells(column) if not NO_NUMBER.fullmatch(cell)), "0")
    if date_format or not NUMBER.fullmatch(first):
        times = np.array([_date(cell, date_format) for cell in table.text(column)])
        form = f"like {date_format}" if date_format else "that begins with its year; set 'date_format'"
        table.refuse_unread(times, column, f"expected a date {form}")
        return times
    times = table.numbers(column, gaps=True)
    known = np.unique(times[np.isfinite(times)])
    if not unit and len(known) > 1 and 36_526 < known[0] < known[-1] < 73_051 and np.median(np.diff(known)) < 0.05:
        raise ValueError("its times look like a spreadsheet's day numbers; set 'time_unit' to day, or else to s")
    return times * (unit or 1)


def _date(cell: str, date_format: str | None) -> float:
    iso = _YEAR_FIRST.sub(lambda found: "{}-{:0>2}-{:0>2}T{:0>2}:{}:{}".format(*found.groups()), cell)
    try:
        date = datetime.strptime(cell, date_format) if date_format else datetime.fromisoformat(iso)
    except ValueError:
        return math.nan
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
