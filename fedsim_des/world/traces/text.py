"""Traces that are tables of text, and the dates in them."""

import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fedsim_des.core.errors import InputError
from fedsim_des.core.tabular import NO_NUMBER, Table, is_numeric, read_table, read_unnamed
from fedsim_des.world.traces.files import LeftOut, Reader, T
from fedsim_des.world.traces.names import UNNAMED

_YEAR_FIRST = re.compile(r"(\d{4})[./-](\d\d?)[./-](\d\d?)[_ T](\d\d?)[.:](\d\d)[.:](\d\d)")


class TextReader(Reader[T]):
    """A reader of delimited text. Missing values are NaN."""

    decimal: Literal[".", ","] | None = None
    """The decimal mark. It is needed only if nothing in the file shows whether 1,234 is a thousand or about one."""
    client_column: str | None = None
    """For a table with a header, the column that names each row's client; by default `client`."""

    @property
    def _who(self) -> str:
        return self.client_column or "client"

    def _refuse_options(self, format: str, keys: Sequence[str]) -> None:
        for key in keys:
            if getattr(self, key) is not None:
                raise InputError(f"the format '{format}' does not take this option", (key,))

    def _named(self, path: Path, required: Sequence[str]) -> Table:
        """The records below a header, without closing totals and the repeats of the header that joined files have."""
        table = read_table(path, [*required, *filter(None, [self.client_column])], self.decimal, comments=True)
        return table.only(~(table.summaries() | (table.cells(required[0]) == table.find(required[0]))))

    def _numbers(self, path: Path, width: int, columns: Sequence[str], expected: str) -> np.ndarray:
        table = read_unnamed(path, width, columns, expected, self.decimal)
        return np.column_stack([table.numbers(column, gaps=True) for column in columns])

    def _by_client(
        self, table: Table, records: np.ndarray, complete: Any, left_out: LeftOut, impossible: Any = None
    ) -> dict[str, np.ndarray]:
        """Each client's usable records, of which there is one for each row of the table."""
        clients = table.text(self._who) if table.has(self._who) else None
        numbers = np.arange(len(records))
        rows: dict[str, list[int]] = {}
        for row in (numbers if impossible is None else left_out.keep(numbers, ~impossible, "out of range")).tolist():
            if complete[row] and (clients is None or clients[row]):
                rows.setdefault(clients[row] if clients else UNNAMED, []).append(row)
            else:
                left_out["with a missing value"] += 1
        if not rows:
            raise ValueError("it has no usable record")
        return {client: records[own] for client, own in rows.items()}


def holds_dates(table: Table, column: str, date_format: str | None) -> bool:
    first = next((cell for cell in table.cells(column) if not NO_NUMBER.fullmatch(cell)), "0")
    return bool(date_format) or not is_numeric(first)


def dates(table: Table, column: str, date_format: str | None) -> np.ndarray:
    """A column of dates, in Unix time."""
    times = np.array([_date(cell, date_format) for cell in table.text(column)])
    form = f"like {date_format}" if date_format else "that begins with its year; set 'date_format'"
    table.refuse_unread(times, column, f"expected a date {form}")
    return times


def seconds(table: Table, column: str, date_format: str | None, unit: float | None) -> np.ndarray:
    """A column of dates, or of numbers of `unit` seconds, which is 1 unless stated."""
    if holds_dates(table, column, date_format):
        return dates(table, column, date_format)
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
