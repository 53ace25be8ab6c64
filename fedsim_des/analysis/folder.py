"""Reading a result folder: its manifest, its tables whole, and its large tables batch by batch."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, wraps
from math import isclose
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from fedsim_des.core.errors import InputError, unknown
from fedsim_des.core.stored import (
    BASES,
    INSTANCES,
    MANIFEST,
    REPLACING,
    SPARE_MANIFEST,
    UNREADABLE,
    Receipt,
    naming_damage,
    require_whole,
)
from fedsim_des.core.tables import COLUMNS, FORMAT_VERSION, point_id, swept_value
from fedsim_des.core.units import parse_quantity

WhichPoint = Mapping[str, Any] | int | None
"""A sweep point: enough of its values to single it out, or its position. None will do if there is only one."""

FAILED = ("diverged", "stalled", "error")
_BATCH_ROWS = 500_000
_PARQUET = ds.ParquetFileFormat(default_fragment_scan_options={"page_checksum_verification": True})


_Arguments = ParamSpec("_Arguments")


def remembered(analysis: Callable[_Arguments, pd.DataFrame]) -> Callable[_Arguments, pd.DataFrame]:
    """Keep an analysis's answers on its first argument, since a report asks again for each figure and sweep point."""

    @wraps(analysis)
    def recall(*args: _Arguments.args, **options: _Arguments.kwargs) -> pd.DataFrame:
        answers, question = vars(args[0]).setdefault("_answers", {}), repr((analysis.__name__, args[1:], options))
        if question not in answers:
            answers[question] = analysis(*args, **options)
        return answers[question].copy()

    return recall


class CaseRuns(NamedTuple):
    """One method at one sweep point, and the positions of its runs in the `runs` table."""

    point: int
    method: str
    runs: np.ndarray


class Folder:
    """The tables of a result folder. Analyses know a run by its position in `runs`."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self.manifest = _read_manifest(self.folder)
        self.sweep: list[str] = self.manifest["sweep"]
        self.points: list[dict[str, Any]] = self.manifest["points"]
        self.methods = list(dict.fromkeys(name for point in self.points for name in point["methods"]))
        self.keys = [*self.sweep, "method"]
        self._datasets: dict[str, ds.Dataset] = {}

    @cached_property
    def runs(self) -> pd.DataFrame:
        """A row per run."""
        return self.table("runs")

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """A row per evaluation."""
        return self.table("metrics")

    @cached_property
    def contacts(self) -> pd.DataFrame:
        """A row per contact."""
        return self.table("contacts")

    @cached_property
    def jobs(self) -> pd.DataFrame:
        """A row per job."""
        return self.table("jobs")

    @cached_property
    def clients(self) -> pd.DataFrame:
        """A row per client and seed."""
        return self.table("clients")

    @cached_property
    def client_metrics(self) -> pd.DataFrame:
        """A row per client that has test rows, at each run's last evaluation or at all."""
        return self.table("client_metrics")

    def is_baseline(self, rows: pd.DataFrame) -> np.ndarray:
        """Which rows are of a method that trains outside the fleet, and so has no time or cost."""
        flags = [[bool(at["methods"].get(name, {}).get("baseline")) for name in self.methods] for at in self.points]
        return np.array(flags)[self.points_of(rows), pd.Index(self.methods).get_indexer(pd.Index(rows["method"]))]

    @property
    def tables(self) -> list[str]:
        """The names that `table` takes: the standard ones, then any that methods added."""
        found = {part.parent.name for part in self.folder.glob("*/*.parquet")}
        return [
            *COLUMNS,
            *sorted({*found, *self._written} - {*COLUMNS, "models", "checkpoints", "trials", BASES, INSTANCES}),
        ]

    def table(self, name: str) -> pd.DataFrame:
        """Read a whole table, in the order of sweep point, method and seed."""
        with self._reading(name):
            rows = self._dataset(name).to_table()
        return rows.take(np.argsort(self._codes(rows), kind="stable")).to_pandas()

    @cached_property
    def cases(self) -> list[CaseRuns]:
        """Each method at each sweep point that has a run, in the scenario's order."""
        found, starts = np.unique(self._run_codes // len(self._seeds), return_index=True)
        runs = np.split(np.arange(len(self.runs)), starts[1:])
        width = len(self.methods)
        return [CaseRuns(int(code) // width, self.methods[code % width], runs[i]) for i, code in enumerate(found)]

    @property
    def metric_names(self) -> list[str]:
        """The metrics that were evaluated."""
        names = [name for name in self.metrics if name not in {*self.keys, "seed", *COLUMNS["metrics"]}]
        # A method that reports its own metrics may leave one out altogether; so may runs that all failed at once.
        failed = self.runs["status"].isin(FAILED).all()
        return [name for name in names if failed or self.metrics[name].notna().any()]

    @property
    def unfinished(self) -> str | None:
        """For a study that was interrupted or is still running, a sentence on what is missing."""
        seeds, done = len(self.manifest["seeds"]), self.runs["method"].value_counts()
        planned = Counter(name for point in self.points for name in point["methods"])
        short = [name for name, points in planned.items() if done.get(name, 0) < points * seeds]
        count = f"Only {len(self.runs)} of {planned.total() * seeds} runs have finished"
        return (
            f"{count}; some or all of {', '.join(short)} are missing. Run the study again to resume it."
            if short
            else None
        )

    def point_index(self, point: WhichPoint) -> int:
        """The position of a sweep point."""
        if isinstance(point, int | np.integer):
            matches = [int(point)] if 0 <= point < len(self.points) else []
        else:
            for key in (point or {}).keys() - set(self.sweep):
                raise InputError(unknown("swept key", key, self.sweep))
            matches = self._fitting(point or {}, _same) or self._fitting(point or {}, _same_amount)
        if len(matches) != 1:
            choices = ", ".join(str(candidate["values"]) for candidate in self.points[:8])
            raise InputError(f"point={point} fits {len(matches)} sweep points. Give one such as: {choices}")
        return matches[0]

    def case(self, method: str, point: WhichPoint = None) -> CaseRuns:
        """The runs of one method at one sweep point."""
        index = self.point_index(point)
        if method not in self.points[index]["methods"]:
            raise InputError(unknown("method", method, self.points[index]["methods"]))
        for case in self.cases:
            if (case.point, case.method) == (index, method):
                return case
        raise InputError(f"'{method}' has no finished run in {self.folder}")

    def run_index(self, method: str, seed: int | None = None, point: WhichPoint = None) -> int:
        """The position of a run in `runs`; of the method's first, if `seed` is None."""
        runs = self.case(method, point).runs
        seeds = self.runs["seed"].iloc[runs].tolist()
        if seed is not None and seed not in seeds:
            raise InputError(f"'{method}' has no run with seed {seed}. It has: {', '.join(map(str, seeds))}")
        return int(runs[0 if seed is None else seeds.index(seed)])

    def points_of(self, frame: pd.DataFrame) -> np.ndarray:
        """The sweep point of each row of a frame that has the swept columns."""
        return self._codes(self._key_table(frame)) // (len(self.methods) * len(self._seeds))

    def rows_at(self, frame: pd.DataFrame, point: WhichPoint) -> pd.DataFrame:
        """Those rows of a frame with the swept columns that belong to one sweep point."""
        return frame[self.points_of(frame) == self.point_index(point)]

    def runs_of(self, frame: pd.DataFrame) -> np.ndarray:
        """The run of each row of a table; -1 where that run has not finished."""
        return self._runs_of(self._key_table(frame))

    def by_case(self, rows: list[dict[str, Any]] | pd.DataFrame) -> pd.DataFrame:
        """A frame from a row for each of `cases`, led by the swept keys and the method."""
        keys = self.runs[self.keys].iloc[[case.runs[0] for case in self.cases]]
        return pd.concat([keys.reset_index(drop=True), pd.DataFrame(rows).reset_index(drop=True)], axis=1)

    def scan(self, name: str, columns: list[str], run: int | None = None) -> Iterator[pd.DataFrame]:
        """Some columns of a table, and `run`, in batches, so that memory stays flat. Unfinished runs are left out."""
        only = None
        if run is not None:
            only = (ds.field("method") == self.runs["method"][run]) & (ds.field("seed") == self.runs["seed"][run])
        table = self._dataset(name)
        read = [*self._key_columns(table.schema.names), *columns]
        for rows in self._batches(name, table.scanner(read, only, use_threads=False, fragment_readahead=1)):
            runs = self._runs_of(rows)
            wanted = runs >= 0 if run is None else runs == run
            rows = rows.select(columns).append_column("run", pa.array(runs))
            labels = [field.name for field in rows.schema if field.type in (pa.string(), pa.large_string())]
            yield (rows if wanted.all() else rows.filter(wanted)).to_pandas(categories=labels)

    def sums(
        self, name: str, columns: list[str], derive: Callable[[pd.DataFrame], dict[str, Any]], by: str | None = None
    ) -> pd.DataFrame:
        """Sum what `derive` makes of each batch: a row for every run, or for each run and value of `by` that occur."""
        levels = ["run", by] if by else ["run"]
        parts = [
            pd.DataFrame(derive(batch), dtype=float).groupby([batch[level] for level in levels]).sum(min_count=1)
            for batch in self.scan(name, columns)
        ]
        totals = pd.concat(parts).groupby(level=levels).sum(min_count=1)
        return totals if by else totals.reindex(range(len(self.runs)))

    def _fitting(self, wanted: Mapping[str, Any], same: Callable[[Any, Any], bool]) -> list[int]:
        values = (point["values"] for point in self.points)
        return [index for index, own in enumerate(values) if all(same(own[key], wanted[key]) for key in wanted)]

    def _batches(self, name: str, scanner: ds.Scanner) -> Iterator[pa.Table]:
        with self._reading(name):
            yield from _gathered(scanner)

    def _parts(self, name: str) -> list[Path]:
        return sorted((self.folder / name).glob("[!._]*.parquet"))

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        """A scan does not say which part it failed on, so they are then read one by one."""
        try:
            yield
        except UNREADABLE:
            for part in self._parts(name):
                with naming_damage(part), pq.ParquetFile(part, page_checksum_verification=True) as file:
                    file.read()
            raise

    @cached_property
    def _receipts(self) -> dict[str, Receipt]:
        """By the name of each part of `runs`."""
        parts = self._dataset("runs").get_fragments()
        return {Path(part.path).stem: Receipt.of(part.physical_schema) for part in parts}

    @cached_property
    def _written(self) -> dict[str, set[str]]:
        """The files that the finished runs must have, by the folder that they are in."""
        written: dict[str, set[str]] = {}
        for file in (file for receipt in self._receipts.values() for file in receipt.files):
            table, _, name = file.partition("/")
            written.setdefault(table, set()).add(name)
        methods = [(point["values"], *method) for point in self.points for method in point["methods"].items()]
        tuned = {f"{point_id(values, name)}.parquet" for values, name, method in methods if method.get("tuning")}
        return written | ({"tuning": tuned} if tuned and not self.unfinished else {})

    def _dataset(self, name: str) -> ds.Dataset:
        if name not in self._datasets:
            if name not in COLUMNS and name not in self.tables:
                raise InputError(unknown("table", name, self.tables))
            # The parts of runs are what vouches for the others; `unfinished` tells of any that it lacks itself.
            written = set() if name == "runs" else self._written.get(name, set())
            found = self._parts(name)
            for lost in sorted(written - {part.name for part in found}):
                require_whole(self.folder / name / lost)
            parts = list(map(str, found))
            with self._reading(name):
                # Parts may differ in their columns, as when only one sweep point has test metrics.
                schemas = [part.physical_schema for part in ds.dataset(parts, format=_PARQUET).get_fragments()]
            schema = pa.unify_schemas([*schemas, self._least_schema(name)], promote_options="permissive")
            self._datasets[name] = ds.dataset(parts, schema, format=_PARQUET)
        return self._datasets[name]

    def _least_schema(self, name: str) -> pa.Schema:
        """The columns that a table has even when no part was written."""
        if name not in COLUMNS:
            return pa.schema([])
        swept = {key: pa.array([point["values"][key] for point in self.points]).type for key in self.sweep}
        own = {column: kind for column, (kind, _) in COLUMNS[name].items() if column not in swept}
        method = {} if name == "clients" else {"method": "string"}
        return pa.schema({**swept, **method, "seed": "int64", **own})

    @cached_property
    def _seeds(self) -> list[int]:
        with self._reading("runs"):
            return sorted({*self.manifest["seeds"], *self._dataset("runs").to_table(["seed"])["seed"].to_pylist()})

    @cached_property
    def _run_codes(self) -> np.ndarray:
        return self._codes(self._key_table(self.runs))

    def _key_columns(self, names: Collection[str]) -> list[str]:
        """Those of a table's columns that tell its runs apart."""
        return [name for name in (*self.keys, "seed") if name in names]

    def _key_table(self, frame: pd.DataFrame) -> pa.Table:
        return pa.Table.from_pandas(frame[self._key_columns(frame.columns)], preserve_index=False, nthreads=1)

    def _runs_of(self, rows: pa.Table) -> np.ndarray:
        return pd.Index(self._run_codes).get_indexer(self._codes(rows))

    def _codes(self, rows: pa.Table) -> np.ndarray:
        """A number for each row's run that sorts by point, method and seed; negative if the manifest lacks the run."""
        combination, of_points = np.zeros(len(rows), np.int64), np.zeros(len(self.points), np.int64)
        for key in self.sweep:
            values = [point["values"][key] for point in self.points]
            levels = list(dict.fromkeys(values))
            combination = combination * (len(levels) + 1) + _positions(rows, key, levels)
            of_points = of_points * (len(levels) + 1) + np.array([levels.index(value) for value in values], int)
        point = pd.Index(of_points).get_indexer(combination)
        method, seed = _positions(rows, "method", self.methods), _positions(rows, "seed", self._seeds)
        codes = (point * len(self.methods) + method) * len(self._seeds) + seed
        return np.where((point < 0) | (method < 0) | (seed < 0), -1, codes)


def _positions(rows: pa.Table, column: str, values: list[Any]) -> np.ndarray:
    if column not in rows.column_names or pa.types.is_null(rows[column].type):
        return np.zeros(len(rows), np.int64)
    return pc.index_in(rows[column], pa.array(values).cast(rows[column].type)).fill_null(-1).to_numpy()


def _gathered(scanner: ds.Scanner) -> Iterator[pa.Table]:
    """Large batches from parts of any size. There is always a last one, so an empty table still has columns."""
    batches, count = [], 0
    for batch in scanner.to_batches():
        batches.append(batch)
        count += len(batch)
        if count >= _BATCH_ROWS:
            yield pa.Table.from_batches(batches)
            batches, count = [], 0
    yield pa.Table.from_batches(batches, scanner.projected_schema)


def _same(stored: Any, given: Any) -> bool:
    return given in (stored, swept_value(stored))


def _same_amount(stored: Any, given: Any) -> bool:
    """As in a scenario, 2 is also `2s` or `2000ms`."""
    for unit in ("s", "B", "J", "B/s", "W"):
        with suppress(ValueError):
            return isclose(*(parse_quantity(value, unit, bare=unit) for value in (stored, given)))
    return _same(stored, given)


def _read_manifest(folder: Path) -> dict[str, Any]:
    if (folder / REPLACING / MANIFEST).is_file():
        raise InputError(f"the results of a larger budget are only partly in place in {folder}. Run the study again")
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError) as error:
        if (folder / SPARE_MANIFEST).is_file():
            advice = f"Copy {SPARE_MANIFEST} over it, or run the study again"
            raise InputError(f"{folder / MANIFEST} is damaged or missing. {advice}") from None
        cause = "it has no readable manifest.json" if folder.is_dir() else "there is no such folder"
        cause = cause if isinstance(error, OSError) else f"its manifest.json is not JSON ({error})"
        raise InputError(f"{folder} is not a result folder: {cause}") from None
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{folder} has result format {version}, and this fedsim-des reads up to {FORMAT_VERSION}. Upgrade it"
        )
    if not isinstance(version, int) or not {"name", "timing_only", "seeds", "sweep", "points"} <= manifest.keys():
        raise InputError(f"{folder} is not a result folder: its manifest.json was not written by fedsim-des")
    return manifest
