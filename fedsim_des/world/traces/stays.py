"""Measured availability."""

from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import model_validator

from fedsim_des.core.errors import InputError
from fedsim_des.core.streams import stream
from fedsim_des.core.tabular import Table
from fedsim_des.core.units import NS, Duration, ticks
from fedsim_des.world.availability import Availability
from fedsim_des.world.curves import NEVER, to_ticks
from fedsim_des.world.draws import Site
from fedsim_des.world.presence import Calendars, Presence, Scheduled
from fedsim_des.world.profiles import Span
from fedsim_des.world.traces.files import YEAR, LeftOut, Lowered, in_id_order, numbers, read_devices
from fedsim_des.world.traces.text import TextReader, rows_by_client

Device = tuple[np.ndarray, float | None]
"""A device's stays online, as rows of start and end in seconds, and its own period if it has one."""


class TraceAvailability(TextReader[list[Device]], Availability, kind="trace"):
    """Measured stays online. The devices are dealt to the clients, and keep their common clock."""

    used_after_reading = ("offset", "merge_gaps", "period")
    lasting = True

    format: Annotated[Literal["flash", "intervals", "fedscale", "csv"], Lowered] = "flash"
    """`flash` or `intervals`: `{id: [[start, end], ...]}`. `csv`: the columns `client`, `start` and `end`."""
    offset: Duration | Literal["random"] = 0
    """The trace's time at the start of the run, for the whole group; `random` draws one for each instance."""
    merge_gaps: Duration = 0
    """Stays that are at most this far apart count as one."""
    period: Span | None = None
    """Cut the trace at this time and repeat it. Without it, only FedScale's devices repeat, each at its own period."""

    @model_validator(mode="after")
    def _on_the_clock(self) -> Self:
        if self.offset != "random" and self.offset > 100 * YEAR:
            raise InputError("must be under 100 years", ("offset",))
        return self

    def presence(self, site: Site) -> Presence:
        calendars, first, last = _calendars(self, self._loaded())
        if self.offset == "random":
            offset = first + int(stream(site.instance_seed, site.purpose, site.first).random() * (last - first))
        else:
            offset = ticks(self.offset)
        if first - offset > ticks(YEAR):
            raise InputError(f"the trace begins at {first / NS:.0f} s; set the offset to a time within it", ("offset",))
        return Scheduled(calendars, site.deal(len(calendars.periods)), offset)

    def notes(self) -> list[str]:
        devices = [stays for file in self.contents() for stays, _ in file]
        absent = sum(not len(stays) for stays in devices)
        never = [f"{self.path}: {absent:,} of its {len(devices):,} devices are never online"] if absent else []
        return super().notes() + never

    def _read(self, path: Path, left_out: LeftOut) -> list[Device]:
        if self.format == "csv":
            devices = _from_csv(self._named(path, ("start", "end", "client")), left_out)
        elif self.format == "fedscale":
            devices = [_from_fedscale(name, record, left_out) for name, record in read_devices(path).items()]
        else:
            expected = "a list of [start, end] in seconds"
            devices = [(numbers(name, stays, expected, 2), None) for name, stays in read_devices(path).items()]
        return _possible(devices, left_out)


def _from_fedscale(name: Any, record: Any, left_out: LeftOut) -> Device:
    expected = "the lists 'active' and 'inactive' and a positive 'finish_time', in seconds"
    record = record if isinstance(record, dict) else {}
    starts, ends = (numbers(name, record.get(key), expected) for key in ("active", "inactive"))
    (period,) = numbers(name, [record.get("finish_time")], expected)
    if not 1e-6 <= period <= 30 * YEAR:
        left_out["of a device with an impossible period"] += len(starts)
        return np.empty((0, 2)), None
    left_out["with a missing value"] += abs(len(starts) - len(ends))
    return np.column_stack([starts[: len(ends)], ends[: len(starts)]]), period


def _from_csv(table: Table, left_out: LeftOut) -> list[Device]:
    stays = np.column_stack([table.numbers(column, gaps=True) for column in ("start", "end")])
    rows = rows_by_client(table.text("client"), ~np.isnan(stays).any(axis=1), left_out)
    return [(stays[own], None) for own in in_id_order(rows).values()]


def _possible(devices: list[Device], left_out: LeftOut) -> list[Device]:
    owners = np.repeat(np.arange(len(devices)), [len(stays) for stays, _ in devices])
    rows = np.column_stack([np.concatenate([stays for stays, _ in devices]), owners])
    rows = left_out.keep(rows, np.isfinite(rows[:, 0]) & ~np.isnan(rows[:, 1]), "with a missing value")
    rows = left_out.keep(rows, rows[:, 1] >= rows[:, 0], "that end before they start")
    rows = left_out.keep(rows, rows[:, 1] > rows[:, 0], "of zero length")
    rows = left_out.keep_plausible_clocks(rows)
    rows = left_out.keep(rows, rows[:, 1] > 0, "that end before time 0")
    if len(rows) and rows[:, 0].min() > 100 * YEAR:
        raise ValueError("its first stay begins after more than 100 years; the times must be in seconds")
    stays = np.split(rows[:, :2].clip(min=0), rows[:, 2].searchsorted(np.arange(1, len(devices))))
    return [(own, period) for own, (_, period) in zip(stays, devices, strict=True)]


@lru_cache(4)
def _calendars(trace: TraceAvailability, reading: object) -> tuple[Calendars, int, int]:
    """The calendars, and the first and last tick at which a run may begin."""
    devices = [device for file in trace.contents() for device in file]
    stays = [to_ticks(own) for own, _ in devices]
    periods = [ticks(period) if (period := trace.period or own) else NEVER for _, own in devices]
    starts = np.concatenate(stays)[:, 0].tolist() or [0]
    first, last = (0, max(periods)) if max(periods) < NEVER else (min(starts), max(starts))
    return Calendars(stays, periods, ticks(min(trace.merge_gaps, 30 * YEAR))), first, last
