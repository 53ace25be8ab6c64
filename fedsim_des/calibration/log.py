"""A deployment's job log, or a result folder's `jobs` table, as one table of jobs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
from pyarrow import ArrowInvalid

from fedsim_des.analysis.folder import Folder
from fedsim_des.core.errors import InputError
from fedsim_des.core.tables import COLUMNS
from fedsim_des.core.tabular import NO_NAME, TEXT, Sheet, read_table

PHASES = ["download_s", "compute_s", "upload_s"]
_MARKS = ["start", "download_end", "compute_end", "end"]
_NUMBERS = ["steps", "samples", "bytes_down", "bytes_up", *PHASES, "total_s", "start_s", "latency_s"]
_OUTCOMES = re.compile(r"used|late|dropped|unfinished|", re.IGNORECASE)
LogSource: TypeAlias = str | PathLike | pd.DataFrame | Folder


@dataclass(frozen=True)
class Log:
    jobs: pd.DataFrame
    """By `run` and `start_s`. Clients are numbered from 0, and what is not known is NaN."""
    names: list[str]
    """What the log calls each client."""
    notes: list[str]


def read_log(sources: Sequence[LogSource], decimal: str | None = None) -> Log:
    """Each source holds one or more runs of the same clients."""
    notes: list[str] = []
    runs = [run for source in sources for run in _runs(_table(source, decimal, notes), notes)]
    jobs = pd.concat([_with_starts(run).assign(run=number) for number, run in enumerate(runs)])
    names = sorted(set(jobs["client"]), key=_natural)
    jobs["client"] = pd.Index(names).get_indexer(jobs["client"])
    return Log(jobs.sort_values(["run", "start_s", "client"], ignore_index=True), names, notes)


def _natural(name: str) -> tuple[list[str | int], str]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d{1,99})", name))], name


def _table(source: LogSource, decimal: str | None, notes: list[str]) -> Sheet:
    if isinstance(source, pd.DataFrame):
        return _typed(source, Path("the table"))
    if not isinstance(source, Folder):
        path = Path(source)
        if not path.is_dir():
            return _file(path, decimal)
        source = Folder(path.parent if path.name == "jobs" and not (path / "manifest.json").exists() else path)
    jobs = source.jobs
    swept = jobs.columns.difference(["method", "seed", *COLUMNS["jobs"]]).tolist()
    if swept and (points := jobs.groupby(swept, sort=False, dropna=False, observed=True).ngroup()).any():
        notes.append("Only the first point of the sweep was read.")
        jobs = jobs[points == 0]
    return _typed(jobs, source.folder)


def _file(path: Path, decimal: str | None) -> Sheet:
    try:
        if path.suffix.lower() == ".parquet":
            return _typed(pd.read_parquet(path), path)
        table = read_table(path, ["client", "round"], decimal, comments=True)
    except (OSError, EOFError, ArrowInvalid) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    return table.only(~table.summaries())


def _typed(frame: pd.DataFrame, path: Path) -> Sheet:
    if frame.empty:
        raise InputError(f"{path} has no jobs")
    columns = [np.array(cells.astype("string").fillna("").tolist(), TEXT) for _, cells in frame.items()]
    return Sheet(path, list(map(str, frame.columns)), columns, np.arange(1, len(frame) + 1), decimal=".")


def _runs(table: Sheet, notes: list[str]) -> list[pd.DataFrame]:
    if table.has("seed") and len(set(seeds := table.text("seed"))) > 1:
        notes.append(f"Only seed {seeds[0]} was read, as each seed may draw other clients.")
        table = table.only(np.array(seeds) == seeds[0])
    if table.has("cell") and any(table.text("cell")):
        notes.append(
            "Cells and backhauls are not fitted. Waiting for them counts as the clients' own links, "
            "so the fit is right only for the logged cohorts."
        )
    jobs = _jobs(table)
    keys = [np.array(table.text(column)) for column in ("method", "run") if table.has(column)]
    runs = [run for _, run in jobs.groupby(keys, sort=False)] if keys else [jobs]
    return [part for run in runs for part in _split(run, table.path)]


def _jobs(table: Sheet) -> pd.DataFrame:
    def numbers(column: str) -> np.ndarray:
        if not table.has(column):
            return np.full(len(table.rows), np.nan)
        values = table.numbers(column, gaps=True)
        limit = 1e8 if column in (*PHASES, "total_s", "latency_s") else 1e15
        table.refuse((values < 0) | (values > limit), column, f"expected a number from 0 to {limit:.0e}")
        return values

    table.refuse(table.matches("client", NO_NAME), "client", "each job needs its client")
    jobs = pd.DataFrame({"client": table.text("client"), "round": table.numbers("round")})
    jobs = jobs.assign(**{column: numbers(column) for column in _NUMBERS})
    if table.has("outcome"):
        table.refuse(~table.matches("outcome", _OUTCOMES), "outcome", "expected used, late, dropped or unfinished")
        jobs["outcome"] = [outcome.lower() or "used" for outcome in table.text("outcome")]
    if all(map(table.has, _MARKS)):
        marks = np.array([numbers(mark) for mark in _MARKS]).T
        table.refuse(
            (np.diff(marks) < 0).any(axis=1) | (marks[:, 3] < marks[:, 0]), "end", "its times are not in order"
        )
        jobs[PHASES], jobs["start_s"], jobs["total_s"] = np.diff(marks), marks[:, 0], marks[:, 3] - marks[:, 0]
    given = [column for column in (*PHASES, "total_s") if jobs[column].notna().any()]
    if not jobs[given].gt(0).any(axis=None):
        found = ", ".join(name[:40] for name in table.names[:50])
        raise InputError(f"{table.path} has no times: it needs one of {', '.join(PHASES)} or total_s, and has {found}")
    if "outcome" not in jobs:
        ended = jobs["total_s"].notna() | jobs[[column for column in given if column in PHASES][-1:]].notna().any(
            axis=1
        )
        jobs["outcome"] = np.where(ended, "used", "dropped")
    used, known = jobs["outcome"] == "used", jobs[PHASES].sum(axis=1)
    table.refuse((known > 1.05 * jobs["total_s"] + 0.02).to_numpy(), "total_s", "the job's phases add up to more")
    jobs.loc[~used, "upload_s"] = np.nan
    missing = jobs[PHASES].isna()
    for phase in PHASES:
        alone = used & missing[phase] & (missing.sum(axis=1) == 1)
        jobs.loc[alone, phase] = (jobs["total_s"] - known).clip(lower=0)
    # Time that no phase accounts for, such as serialising, still holds up the round.
    spare = (jobs["total_s"] - known).where(used & ~missing.any(axis=1))
    if spare.sum() > 0.005 * known.sum():
        jobs["compute_s"] += spare.clip(lower=0).fillna(0)
    jobs["total_s"] = jobs["total_s"].fillna(known)
    return jobs


def _split(run: pd.DataFrame, path: Path) -> list[pd.DataFrame]:
    """Logs that were pasted one below another repeat their rounds."""
    if run["start_s"].notna().all():
        ordered = run.sort_values("start_s")
        before = (ordered["start_s"] + 0.9 * ordered["total_s"]).groupby(ordered["client"]).shift()
        if len(clash := ordered[ordered["start_s"] < before - 0.02]):
            raise InputError(
                f"{path}: client {clash['client'].iloc[0]} has two jobs at once, in round {clash['round'].iloc[0]:g}. "
                "If the log holds several runs, tell them apart in a column 'run'"
            )
        return [run]
    if _without_pause(run) is not None:
        return [run]
    return [part for _, part in run.groupby(run.groupby(["client", "round"]).cumcount())]


def _with_starts(run: pd.DataFrame) -> pd.DataFrame:
    """Unless the log says otherwise, a round's jobs start together, as the last round's slowest ends."""
    starts = run["start_s"]
    if starts.isna().any() and (starts := _without_pause(run)) is None:
        lengths = run.groupby("round")["total_s"].max()
        starts = run["round"].map(lengths.cumsum() - lengths)
    return run.assign(start_s=starts - starts.min())


def _without_pause(run: pd.DataFrame) -> pd.Series | None:
    """The starts of an asynchronous run, in which no client waits. None if they contradict the rounds."""
    ordered = run.sort_values("round", kind="stable")
    clients = ordered.groupby("client")
    members = ordered.groupby("round")["client"]
    # Everyone starts at once, and each later round sends only as many jobs as have come back.
    if members.nunique().iloc[0] < clients.ngroups or members.size().iloc[0] <= members.size().iloc[1:].max():
        return None
    starts = clients["total_s"].cumsum() - ordered["total_s"]
    rounds = starts.groupby(ordered["round"]).agg(["min", "max"])
    in_order = rounds["max"].cummax().shift(fill_value=0) <= 1.01 * rounds["min"] + 0.1 * ordered["total_s"].median()
    everyone_busy = (clients["total_s"].sum() + 2 * clients["total_s"].max() >= starts.max()).all()
    return starts if in_order.all() and everyone_busy else None
