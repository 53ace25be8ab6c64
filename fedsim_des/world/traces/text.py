"""Traces that are tables of text, and the dates in them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import field_validator

from fedsim_des.core.errors import InputError
from fedsim_des.core.tabular import NO_NUMBER, Sheet, is_numeric, read_table, read_unnamed
from fedsim_des.core.units import parse_quantity
from fedsim_des.world.traces.dates import dates
from fedsim_des.world.traces.files import LeftOut, Reader, T
from fedsim_des.world.traces.names import UNNAMED

_WHOLE = re.compile(r"^(\d+)[.,]0$")
"""A client's number as pandas writes it from a column with gaps."""
DAY = 86400.0
_SERIAL_DAYS = (32_874, 73_051)
"""A spreadsheet's numbers for the days from 1990 to 2100."""
_SERIAL_START = 631_152_000
"""The first of them, in Unix time."""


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

    def _named(self, path: Path, required: Sequence[str]) -> Sheet:
        """The records below a header, without closing totals and the repeats of the header that joined files have."""
        table = read_table(path, [*required, *filter(None, [self.client_column])], self.decimal, comments=True)
        return table.only(~(table.summaries() | (table.cells(required[0]) == table.find(required[0]))))

    def _numbers(self, path: Path, width: int, columns: Sequence[str], expected: str) -> np.ndarray:
        table = read_unnamed(path, width, columns, expected, self.decimal)
        return np.column_stack([table.numbers(column, gaps=True) for column in columns])

    def _by_client(
        self, table: Sheet, records: np.ndarray, complete: Any, left_out: LeftOut, impossible: Any = None
    ) -> dict[str, np.ndarray]:
        """Each client's usable records, of which there is one for each row of the table."""
        clients = [_WHOLE.sub(r"\1", name) for name in table.text(self._who)] if table.has(self._who) else None
        numbers = np.arange(len(records))
        rows: dict[str, list[int]] = {}
        for row in (numbers if impossible is None else left_out.keep(numbers, ~impossible, "out of range")).tolist():
            if complete[row] and (clients is None or clients[row]):
                rows.setdefault(clients[row] if clients else UNNAMED, []).append(row)
            else:
                left_out["with a missing value"] += 1
        if not rows:
            raise left_out.nothing_left()
        return {client: records[own] for client, own in rows.items()}


class TimedReader(TextReader[T]):
    """A reader of tables whose times are numbers or dates."""

    time_unit: str | None = None
    """The unit of times that are numbers; by default `s`. With `day`, a spreadsheet's day numbers are dates."""
    date_format: str | None = None
    """For `csv`, the `strptime` format of the dates. It is needed only if they could be read in two ways."""

    @field_validator("time_unit")
    @classmethod
    def _is_a_time(cls, unit: str | None) -> str | None:
        try:
            _seconds(unit)
        except ValueError:
            raise ValueError("expected a unit of time such as s or ms") from None
        return unit

    def _times(self, table: Sheet, columns: Sequence[str]) -> tuple[np.ndarray, bool]:
        """These columns in seconds, and whether they were dates, which have no time 0 of their own."""
        first = next((cell for cell in table.cells(columns[0]) if not NO_NUMBER.fullmatch(cell)), "0")
        if self.date_format or not is_numeric(first):
            return dates(table, columns, self.date_format), True
        times, unit = (
            np.column_stack([table.numbers(column, gaps=True) for column in columns]),
            _seconds(self.time_unit),
        )
        known = times[np.isfinite(times).all(axis=1)]
        if not (len(known) and _SERIAL_DAYS[0] < np.median(known) < _SERIAL_DAYS[1]):
            return times * unit, False
        if not self.time_unit and self._could_be_days(known):
            raise ValueError("its times look like a spreadsheet's day numbers; set 'time_unit' to day, or else to s")
        if unit != DAY:
            return times * unit, False
        return ((times - _SERIAL_DAYS[0]) * DAY).round(3) + _SERIAL_START, True

    def _could_be_days(self, times: np.ndarray) -> bool:
        """Whether rows of times that are the size of day numbers are also spaced like them."""
        raise NotImplementedError


def _seconds(unit: str | None) -> float:
    return parse_quantity(f"1 {unit or 's'}", "s")
