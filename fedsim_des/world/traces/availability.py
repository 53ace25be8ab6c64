"""Measured availability."""

from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import model_validator

from fedsim_des.core.errors import InputError
from fedsim_des.core.streams import stream
from fedsim_des.core.units import NS, Duration, ticks
from fedsim_des.world.availability import Availability
from fedsim_des.world.curves import NEVER, to_ticks
from fedsim_des.world.draws import Site
from fedsim_des.world.presence import Calendars, Presence, Scheduled
from fedsim_des.world.profiles import Span
from fedsim_des.world.traces.files import YEAR, LeftOut, Lowered, in_id_order, numbers, read_devices
from fedsim_des.world.traces.flash import UNREADABLE, read_phone
from fedsim_des.world.traces.names import assign
from fedsim_des.world.traces.text import DAY, TimedReader


class DeviceLog(NamedTuple):
    name: Any
    sessions: np.ndarray
    """Rows of start and end, in seconds."""
    period: float | None = None
    dated: bool = False
    """Whether its times were dates, which have no time 0 of their own."""
    began: float = np.nan
    """When its log begins, if it is one of FLASH's."""


class TraceAvailability(TimedReader[list[DeviceLog]], Availability, kind="trace"):
    """Measured sessions online. The devices keep their common clock."""

    used_after_reading = ("offset", "merge_gaps", "period")
    lasting = True

    format: Annotated[Literal["flash", "intervals", "fedscale", "csv"], Lowered] = "flash"
    """`flash` or `intervals`: FLASH's `state_traces.json` or `cached_timers.json`, or `{id: [[start, end], ...]}`.
    `csv`: the columns `client`, `start` and `end`; the default for a `.csv` or `.tsv`."""
    offset: Duration | Literal["random"] = 0
    """The trace's time at the start of the run, for the whole group; `random` draws one for each instance."""
    merge_gaps: Duration = 0
    """Sessions that are at most this far apart count as one."""
    period: Span | None = None
    """Cut the trace at this time and repeat it. Without it, only FedScale's devices repeat, each at its own period."""

    @model_validator(mode="before")
    @classmethod
    def _format_by_name(cls, given: Any) -> Any:
        named = isinstance(given, dict) and {".csv", ".tsv"} & set(Path(str(given.get("path")).lower()).suffixes)
        return {"format": "csv", **given} if named else given

    @model_validator(mode="after")
    def _fits_format_and_clock(self) -> Self:
        self._refuse_options(self.format, () if self.format == "csv" else ("date_format", "time_unit", "client_column"))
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
        return Scheduled(calendars, assign(site, [device.name for device in self.devices()]), offset)

    def devices(self) -> list[DeviceLog]:
        return [device for file in self.contents() for device in file]

    def notes(self) -> list[str]:
        devices = self.devices()
        absent = sum(not len(device.sessions) for device in devices)
        never = [f"{self.path}: {absent:,} of its {len(devices):,} devices are never online"] if absent else []
        return super().notes() + never

    def _read(self, path: Path, left_out: LeftOut) -> list[DeviceLog]:
        if self.format == "csv":
            devices = self._from_csv(path, left_out)
        elif self.format == "fedscale":
            devices = [_from_fedscale(name, record, left_out) for name, record in read_devices(path).items()]
        else:
            devices = [_from_flash(name, record, left_out) for name, record in read_devices(path).items()]
            if left_out[UNREADABLE] and not any(len(device.sessions) for device in devices):
                raise left_out.nothing_left()
        return _possible(devices, left_out)

    def _could_be_days(self, times: np.ndarray) -> bool:
        lengths = np.diff(times)
        return bool((lengths > 0).any() and np.median(lengths[lengths > 0]) <= 31)

    def _from_csv(self, path: Path, left_out: LeftOut) -> list[DeviceLog]:
        table = self._named(path, ("start", "end", self._who))
        sessions, dated = self._times(table, ("start", "end"))
        clients = self._by_client(table, sessions, ~np.isnan(sessions).any(axis=1), left_out)
        return [DeviceLog(name, own, dated=dated) for name, own in in_id_order(clients).items()]


def _from_flash(name: Any, record: Any, left_out: LeftOut) -> DeviceLog:
    if not isinstance(record, dict):
        return DeviceLog(name, numbers(name, record, "a list of [start, end] in seconds", 2))
    name, sessions, began = read_phone(name, record, left_out)
    return DeviceLog(name, sessions, dated=True, began=began)


def _from_fedscale(name: Any, record: Any, left_out: LeftOut) -> DeviceLog:
    expected = "the lists 'active' and 'inactive' and a positive 'finish_time', in seconds"
    record = record if isinstance(record, dict) else {}
    starts, ends = (numbers(name, record.get(key), expected) for key in ("active", "inactive"))
    (period,) = numbers(name, [record.get("finish_time")], expected)
    if not 1e-6 <= period <= 30 * YEAR:
        left_out["of a device with an impossible period"] += len(starts)
        return DeviceLog(name, np.empty((0, 2)))
    left_out["with a missing value"] += abs(len(starts) - len(ends))
    return DeviceLog(name, np.column_stack([starts[: len(ends)], ends[: len(starts)]]), period)


def _possible(devices: list[DeviceLog], left_out: LeftOut) -> list[DeviceLog]:
    owners = np.repeat(np.arange(len(devices)), [len(device.sessions) for device in devices])
    rows = np.column_stack([np.concatenate([device.sessions for device in devices]), owners])
    rows = left_out.keep(rows, np.isfinite(rows[:, 0]) & ~np.isnan(rows[:, 1]), "with a missing value")
    rows = left_out.keep(rows, rows[:, 1] >= rows[:, 0], "that end before they start")
    rows = left_out.keep(rows, rows[:, 1] > rows[:, 0], "of zero length")
    rows = left_out.keep_plausible_clocks(rows)
    earliest = -np.inf if devices[0].dated else 0
    rows = left_out.keep(rows, rows[:, 1] > earliest, "that end before time 0")
    if len(rows) and rows[:, 0].min() > 100 * YEAR:
        raise ValueError("its first session begins after more than 100 years; the times must be in seconds")
    sessions = np.split(rows[:, :2].clip(min=earliest), rows[:, 2].searchsorted(np.arange(1, len(devices))))
    return [device._replace(sessions=own) for own, device in zip(sessions, devices, strict=True)]


def _origin(dated: list[DeviceLog]) -> float:
    """Time 0: the first session or, for logs, the midnight before a tenth have begun, since a few clocks are wrong."""
    if began := [device.began for device in dated if np.isfinite(device.began)]:
        return float(np.quantile(began, 0.1, method="lower") // DAY * DAY)
    return min((device.sessions.min() for device in dated), default=0)


@lru_cache(4)
def _calendars(trace: TraceAvailability, reading: object) -> tuple[Calendars, int, int]:
    """The calendars, and the first and last tick at which a run may begin."""
    devices = trace.devices()
    origin = _origin([device for device in devices if device.dated and len(device.sessions)])
    sessions = [to_ticks((device.sessions - origin * device.dated).clip(min=0)) for device in devices]
    periods = [ticks(period) if (period := trace.period or device.period) else NEVER for device in devices]
    starts = np.concatenate(sessions)[:, 0].tolist() or [0]
    first, last = (0, max(periods)) if max(periods) < NEVER else (min(starts), max(starts))
    return Calendars(sessions, periods, ticks(min(trace.merge_gaps, 30 * YEAR))), first, last
