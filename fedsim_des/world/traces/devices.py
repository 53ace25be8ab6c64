"""Measured devices and job times, as distributions."""

from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from fedsim_des.world.distributions import Distribution, Drawn
from fedsim_des.world.draws import Site, fold, uniform
from fedsim_des.world.traces.files import LeftOut, Reader, Unit, in_id_order, is_number, one, read_devices
from fedsim_des.world.traces.names import assign
from fedsim_des.world.traces.text import TextReader

_FORWARD_PASSES = 3
_KILOBIT = 1024 / 8


class FedScale(Reader[tuple[list[Any], np.ndarray]], Distribution, kind="fedscale"):
    """FedScale's `client_device_capacity`, as a pickle or JSON. A client gets the same device for every key."""

    used_after_reading = ("column",)

    per: Literal["client"] = "client"
    """A client keeps its device."""
    column: Literal["computation", "communication"] | None = None
    """By default `computation` for `compute`, and `communication` for a link."""

    def fitted(self, units: tuple[str, ...]) -> Self:
        return self.model_copy(update={"column": self.column or ("communication" if "B/s" in units else "computation")})

    @property
    def dimension(self) -> str:
        return "B/s" if self.column == "communication" else "s/sample"

    def draw(self, site: Site, divides: bool) -> Drawn:
        names, devices = zip(*self.contents(), strict=True)
        milliseconds, kilobits = np.concatenate(devices)[assign(site, list(chain(*names)))].T
        return Drawn(kilobits * _KILOBIT if self.column == "communication" else milliseconds * _FORWARD_PASSES / 1000)

    def _read(self, path: Path, left_out: LeftOut) -> tuple[list[Any], np.ndarray]:
        values: list[float | None] = []  # Flat: an object for each device would keep the garbage collector busy.
        records = read_devices(path)
        for name, record in records.items():
            pair = (record.get("computation"), record.get("communication")) if isinstance(record, dict) else None
            if not (pair and all(map(is_number, pair))):
                raise ValueError(f"device {str(name)[:40]}: expected the numbers 'computation' and 'communication'")
            values += pair
        devices = np.array(values, float).reshape(-1, 2)
        usable = left_out.keep_usable(np.column_stack([devices, np.arange(len(devices))]), (devices > 0).all(axis=1))
        return np.array(list(records), object)[usable[:, 2].astype(int)].tolist(), usable[:, :2]


class JobTimes(TextReader[dict[str, list[float]]], Distribution, kind="job_times"):
    """A CSV of measured jobs. Each job replays one of its client's rows, or any row if no column names clients."""

    used_after_reading = ("per",)

    per: Literal["client", "job"] = "job"
    """Draw one of the client's rows for each `job`, or one for the `client` to keep."""
    column: str = "duration"
    """The column of the values."""
    unit: Unit = "s"
    """Their unit, such as `s`, `ms`, `ms/step` or `Mbit/s`."""

    @property
    def dimension(self) -> str:
        return one(self.unit).unit

    def draw(self, site: Site, divides: bool) -> Drawn:
        merged: dict[str, list[float]] = {}
        for client, values in (item for file in self.contents() for item in file.items()):
            merged.setdefault(client, []).extend(values)
        merged = in_id_order(merged)
        measured, dealt, first = list(merged.values()), assign(site, list(merged)), site.first
        # One key for all columns, so that a job's phases come from one row.
        site = replace(site, purpose="job times")
        if self.per == "client":
            rows = np.array([len(values) for values in measured])
            chosen = (np.cumsum(rows) - rows)[dealt] + (site.uniforms() * rows[dealt]).astype(int)
            return Drawn(np.concatenate(measured)[chosen])
        key = site.run_key()

        def replay(index: int, number: int) -> float:
            values = measured[dealt.item(index)]
            return values[int(uniform(fold(key, first + index), number) * len(values))]

        return Drawn(np.array([self.typical(np.array(values), divides) for values in measured])[dealt], replay)

    def _read(self, path: Path, left_out: LeftOut) -> dict[str, list[float]]:
        table = self._named(path, [self.column])
        values = table.numbers(self.column, gaps=True) * one(self.unit)
        impossible = values <= 0 if self.dimension == "B/s" else values < 0
        measured = self._by_client(table, values, np.isfinite(values), left_out, impossible)
        return {client: own.tolist() for client, own in measured.items()}
