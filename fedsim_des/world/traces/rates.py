"""Measured link rates, as a profile."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BeforeValidator, model_validator

from fedsim_des.core import tabular
from fedsim_des.core.errors import InputError
from fedsim_des.core.files import read_bytes
from fedsim_des.core.units import NS, Duration, ticks
from fedsim_des.world.curves import Shifted, StepCurve, to_ticks
from fedsim_des.world.draws import Site
from fedsim_des.world.profiles import Curves, Per, Profile, Span
from fedsim_des.world.traces.files import YEAR, LeftOut, Lowered, Unit, in_id_order, is_number, one
from fedsim_des.world.traces.names import UNNAMED, assign
from fedsim_des.world.traces.text import TimedReader

PACKET = 1500
MOST_STEPS = 10_000_000
Log = tuple[np.ndarray, np.ndarray]
"""The edges of a log's steps in seconds from 0, and the value within each step."""
_IRISH_RATE = "DL_bitrate"


def _offset(value: object) -> object:
    return None if value == "random" else value


class Trace(TimedReader[dict[str, StepCurve]], Profile, kind="trace"):
    """Measured rates. Each file is a trace, or holds one for each client that it names. A trace loops."""

    used_after_reading = ("base", "per", "offset")

    format: Annotated[Literal["hsdpa", "belgium", "mahimahi", "two_column", "fcc", "csv", "ireland", "sabre"], Lowered]
    """`belgium` is the same as `hsdpa`, `fcc` as `two_column`, and `ireland` as `csv`."""
    per: Per = "client"
    """A trace and an offset for each `client`, or one of each for the whole `group`."""
    offset: Annotated[Duration | None, BeforeValidator(_offset)] = None
    """Where in its trace a client is at time 0; by default a random point."""
    resolution: Span | None = None
    """Average the values over steps of this length. Each change of rate is an event on a shared server link."""
    unit: Unit | None = None
    """The unit of the values: by default Mbit/s for `two_column`, kbit/s for `DL_bitrate`, and else `factor`."""
    column: str | None = None
    """For `csv`, the column of the values; by default `DL_bitrate`."""
    time_column: str | None = None
    """For `csv`, the column of the times, which are numbers or dates; by default `Timestamp`."""

    @model_validator(mode="after")
    def _fits_format(self) -> Self:
        refused = [] if self._has_header else ["column", "time_column", "date_format", "client_column"]
        if self.format in ("hsdpa", "belgium", "mahimahi", "sabre"):
            refused += ["unit", "time_unit"]
        self._refuse_options(self.format, refused)
        if self.dimension not in ("", "B/s"):
            raise InputError("expected a rate's unit such as Mbit/s, or 'factor'", ("unit",))
        return self

    @property
    def _has_header(self) -> bool:
        return self.format in ("csv", "ireland")

    def _unit(self) -> str:
        if self._has_header:
            return self.unit or ("kbit/s" if (self.column or _IRISH_RATE).lower() == _IRISH_RATE.lower() else "factor")
        return self.unit or ("Mbit/s" if self.format in ("two_column", "fcc") else "B/s")

    def _could_be_days(self, times: np.ndarray) -> bool:
        steps = np.diff(np.unique(times))
        return bool(len(steps) and np.median(steps) < 1)

    @property
    def dimension(self) -> str:
        return one(self._unit()).unit

    def notes(self) -> list[str]:
        unread = f"{self.path}: latency_ms is not read. It is a round trip, so give half of it as the group's `latency`"
        return super().notes() + [unread] * (self.format == "sabre")

    def curves(self, site: Site) -> Curves:
        tables, dealt = self._deal(site)
        own = self.per == "client"
        if self.offset is None:
            # One key for all of a client's traces, so that the two directions of a link stay in step.
            periods = np.array([table.period or 0 for table in tables])
            offsets = (replace(site, purpose="trace offset").uniforms() * periods[dealt]).astype(np.int64)
        else:
            offsets = np.array([ticks(self.offset) % (table.period or 1) for table in tables])[dealt]
        return lambda index: Shifted(tables[dealt.item(index * own)], offsets.item(index * own))

    def means(self, site: Site) -> np.ndarray | float:
        tables, dealt = self._deal(site)
        means = np.array([table.mean for table in tables])[dealt]
        return means if self.per == "client" else float(means[0])

    def _deal(self, site: Site) -> tuple[list[StepCurve], np.ndarray]:
        names = [name for file in self.contents() for name in file]
        tables = [table for file in self.contents() for table in file.values()]
        return tables, assign(site, names) if self.per == "client" else site.deal(len(tables))

    def _read(self, path: Path, left_out: LeftOut) -> dict[str, StepCurve]:
        if self._has_header:
            clients = in_id_order(self._from_csv(path, left_out))
            return {client: self._looping(*_samples(rows, left_out)) for client, rows in clients.items()}
        if self.format in ("hsdpa", "belgium"):
            rows = self._numbers(path, 6, ("5", "6"), "six columns, the last two being bytes and milliseconds")
            log = _byte_counts(rows, left_out)
        elif self.format == "sabre":
            log = _byte_counts(_sabre_periods(path), left_out)
        elif self.format == "mahimahi":
            log = _packets(self._numbers(path, 1, ("1",), "one whole number of milliseconds"), left_out)
        else:
            table = tabular.read_unnamed(path, 2, ("1", "2"), "a time and a rate", self.decimal)
            table.numbers("1", gaps=True)  # Text in this column is an error, and no date.
            log = _samples(self._times_and_values(table, "1", "2"), left_out)
        return {UNNAMED: self._looping(*log)}

    def _looping(self, edges: np.ndarray, values: np.ndarray) -> StepCurve:
        if not 1 / NS <= edges[-1] <= 30 * YEAR:
            raise ValueError(f"it lasts {edges[-1]:g} s, which cannot be true; check the unit of its times")
        if self.resolution:
            edges, values = _average(edges, values, self.resolution)
        return StepCurve(to_ticks(edges[:-1]), values * one(self._unit()), ticks(edges[-1]))

    def _times_and_values(self, table: tabular.Sheet, time: str, value: str) -> np.ndarray:
        return np.column_stack([self._times(table, [time])[0], table.numbers(value, gaps=True)])

    def _from_csv(self, path: Path, left_out: LeftOut) -> dict[str, np.ndarray]:
        columns = self.time_column or "Timestamp", self.column or _IRISH_RATE
        table = self._named(path, columns)
        rows = self._times_and_values(table, *columns)
        return self._by_client(table, rows, np.isfinite(rows).all(axis=1), left_out, rows[:, 1] < 0)


def _byte_counts(rows: np.ndarray, left_out: LeftOut) -> Log:
    moved, milliseconds = left_out.keep_usable(rows, (rows[:, 0] >= 0) & (rows[:, 1] > 0)).T
    return np.append(0, np.cumsum(milliseconds)) / 1000, moved / milliseconds * 1000


def _sabre_periods(path: Path) -> np.ndarray:
    """Rows of bytes and milliseconds."""
    try:
        periods, keys = json.loads(read_bytes(path)), ("bandwidth_kbps", "duration_ms")
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    if not isinstance(periods, list) or not periods:
        raise ValueError("expected a list of periods, each with 'duration_ms' and 'bandwidth_kbps'")
    for number, period in enumerate(periods, 1):
        for key in keys:
            if not (isinstance(period, dict) and is_number(period.get(key, ""))):
                raise ValueError(f"period {number}: expected a number as '{key}'")
    kilobits, milliseconds = np.array([[period[key] for period in periods] for key in keys], float)
    return np.column_stack([kilobits * milliseconds / 8, milliseconds])


def _packets(rows: np.ndarray, left_out: LeftOut) -> Log:
    """A packet stamped t crosses during the millisecond that ends at t, and the last stamp is the period."""
    stamps = left_out.keep_usable(rows, rows[:, 0] >= 0)[:, 0]
    if (stamps % 1).any() or not stamps.max():
        raise ValueError("expected whole numbers of milliseconds, the last of them above 0")
    starts, packets = np.unique((stamps - 1) % stamps.max(), return_counts=True)
    edges = np.unique(np.concatenate([[0], starts, starts + 1]))
    values = np.zeros(len(edges) - 1)
    values[edges.searchsorted(starts)] = packets * PACKET * 1000
    return edges / 1000, values


def _samples(rows: np.ndarray, left_out: LeftOut) -> Log:
    """A value holds until the next time, and the last for the median step. Values at one time are averaged."""
    rows = left_out.keep_plausible_clocks(left_out.keep_usable(rows, rows[:, 1] >= 0))
    times, which = np.unique(rows[:, 0], return_inverse=True)
    times -= times[0]
    last = np.median(np.diff(times)) if len(times) > 1 else 1
    return np.append(times, times[-1] + last), np.bincount(which, rows[:, 1]) / np.bincount(which)


def _average(edges: np.ndarray, values: np.ndarray, step: float) -> Log:
    if edges[-1] / step > MOST_STEPS:
        raise ValueError(f"this resolution cuts it into more than {MOST_STEPS:,} steps")
    coarse = np.append(np.arange(0, ticks(edges[-1]), ticks(step)) / NS, edges[-1])
    done = np.interp(coarse, edges, np.append(0, np.cumsum(values * np.diff(edges))))
    return coarse, np.maximum(np.diff(done), 0) / np.diff(coarse)
