"""One run in the Trace Event format, which Perfetto and chrome://tracing open."""

import json
from collections.abc import Iterator
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsim_des.analysis.activity import BOTTLENECKS, IN_CELLS, PHASES, TIMES, phase_edges
from fedsim_des.analysis.backhaul import PARTS, visits
from fedsim_des.analysis.folder import Folder, WhichPoint

_SERVER, _CLIENTS = 1, 2
Events = Iterator[dict[str, Any]]


def chrome_trace(
    folder: Folder, path: str | Path, method: str, seed: int | None = None, point: WhichPoint = None
) -> Path:
    """Write a run's contacts, metrics and jobs to `path`, with a track for each client that had a job."""
    run = folder.run_index(method, seed, point)
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        for index, event in enumerate(chain(_server(folder, run), _edges(folder, run), _clients(folder, run))):
            file.write((",\n" if index else '{"traceEvents": [\n') + json.dumps(event))
        file.write("\n]}\n")
    return path


def _server(folder: Folder, run: int) -> Events:
    yield _name("process", f"server: {folder.runs['method'][run]}, seed {folder.runs['seed'][run]}", _SERVER)
    for contacts in folder.scan("contacts", ["contact", "round", "strategy", "start", "end", "cost"], run):
        spans = zip(_micros(contacts["start"]), _micros(contacts["end"].fillna(contacts["start"])), strict=True)
        for contact, (start, end) in zip(contacts.itertuples(), spans, strict=True):
            # Contacts may overlap, which only asynchronous events allow.
            event = {"name": contact.strategy, "cat": "contact", "id": contact.contact, "pid": _SERVER, "tid": 0}
            yield {**event, "ph": "b", "ts": start, "args": {"round": contact.round, "cost": contact.cost}}
            yield {**event, "ph": "e", "ts": end}
    metrics = folder.metrics[folder.runs_of(folder.metrics) == run]
    for metric in folder.metric_names:
        for time, value in zip(_micros(metrics["time"]), metrics[metric].tolist(), strict=True):
            if np.isfinite(value):
                yield {"name": metric, "ph": "C", "ts": time, "pid": _SERVER, "args": {"value": value}}


def _edges(folder: Folder, run: int) -> Events:
    cells: set[int] = set()
    for rows in visits(folder, run):
        for visit, *marks in zip(rows.itertuples(), *map(_micros, phase_edges(rows)), strict=True):
            cells.add(cell := int(visit.cell))
            track = {"pid": _SERVER, "tid": _track(cell), "args": {"round": visit.round, "outcome": visit.outcome}}
            for part, (start, end) in zip(PARTS, pairwise(marks), strict=True):
                if end > start:
                    yield {"name": part, "ph": "X", "ts": start, "dur": end - start, **track}
    for cell in sorted(cells):
        yield _name("thread", f"edge of cell {cell}", _SERVER, _track(cell))


def _clients(folder: Folder, run: int) -> Events:
    yield _name("process", "clients", _CLIENTS)
    cells: dict[int, float] = {}
    for jobs in folder.scan("jobs", [*TIMES, *IN_CELLS, "client", "round", "outcome"], run):
        cells.update(zip(jobs["client"].tolist(), jobs["cell"].tolist(), strict=True))
        for job, *edges in zip(jobs.itertuples(), *map(_micros, phase_edges(jobs)), strict=True):
            track, args = {"pid": _CLIENTS, "tid": _track(job.client)}, {"round": job.round, "outcome": job.outcome}
            suffix = "" if job.outcome == "used" else f" ({job.outcome})"
            for phase, (start, end) in zip(PHASES, pairwise(edges), strict=True):
                if end > start:
                    link = getattr(job, BOTTLENECKS[phase]) if phase in BOTTLENECKS else None
                    held = {"bottleneck": link} if isinstance(link, str) else {}
                    name = f"{phase}, held by {link}" if held and link != "client" else phase
                    span = {"ph": "X", "ts": start, "dur": end - start}
                    yield {"name": name + suffix, **span, **track, "args": args | held}
    for client, cell in sorted(cells.items()):
        name = f"client {client}" if pd.isna(cell) else f"cell {cell:.0f}, client {client}"
        yield _name("thread", name, _CLIENTS, _track(client))


def _track(client: int) -> int:
    """Viewers give a special meaning to thread 0, and to a thread with its process's number."""
    return client + _CLIENTS + 1


def _micros(seconds: pd.Series) -> list[int]:
    """Whole microseconds, so that no rounding makes a phase overlap the next."""
    return (seconds * 1e6).round().astype("int64").tolist()


def _name(kind: str, name: str, process: int, thread: int = 0) -> dict[str, Any]:
    return {"name": f"{kind}_name", "ph": "M", "pid": process, "tid": thread, "args": {"name": name}}
