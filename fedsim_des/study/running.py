"""Running a study into a result folder."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any

import cloudpickle
import joblib
import pandas as pd
import psutil
import pyarrow as pa

from fedsim_des.analysis.results import Results
from fedsim_des.core.errors import InputError
from fedsim_des.core.stored import LONGER
from fedsim_des.engine.arrays import check_device
from fedsim_des.engine.task import check_engine
from fedsim_des.scenario import loading
from fedsim_des.scenario.loading import Overrides, Source
from fedsim_des.study.dispatcher import Dispatcher, Listener, runs_done
from fedsim_des.study.display import Status, showing
from fedsim_des.study.executing.cluster import cluster_workers
from fedsim_des.study.executing.workers import ProcessWorker, Worker
from fedsim_des.study.planning import tuning
from fedsim_des.study.planning.plan import Case, Plan
from fedsim_des.study.planning.study import Study
from fedsim_des.study.planning.tuning import Search
from fedsim_des.study.storing import continuing
from fedsim_des.study.storing.bases import keep_bases
from fedsim_des.study.storing.folder import (
    DifferentStudyError,
    FolderWriter,
    locked,
    read_manifest,
    read_part,
    write_atomically,
)
from fedsim_des.study.storing.parts import encode
from fedsim_des.study.tensorboard import Events, check_installed

Settings = Sequence[tuple[Search, Sequence[int]]]
"""Some candidates of each of some searches."""


def run(
    scenario: Source,
    out: str | PathLike | None = None,
    *,
    set: Overrides = (),
    workers: int | None = None,
    device: str = "cpu",
    engine: str = "auto",
    cluster: str | None = None,
    timing_only: bool = False,
    report: bool = True,
    progress: bool = True,
    tensorboard: bool = False,
) -> Results:
    """Run every method on every seed, or carry on from an earlier call on the same folder, also to a larger budget.

    `scenario` is a path, a packaged scenario's name, a dict or a `Scenario`. `set` maps dotted keys to new values.
    Without `out`, the folder is `runs/NAME`, or the first of `runs/NAME-2`, ... that holds no other study.
    `workers` is the number of cores to use, by default all. Bad input raises `InputError` before anything runs.
    `engine="reference"` computes every gradient by plain autograd on the module.
    With `tensorboard`, evaluations are also written to the folder's `tensorboard` as they come.
    """
    if workers is not None and workers < 1:
        raise InputError(f"workers must be at least 1, not {workers}")
    if tensorboard:
        check_installed()
    check_engine(engine)
    device, engine = ("cpu", "auto") if timing_only else (device, engine)
    study = Study.of(loading.load(scenario, set), timing_only, "cpu" if cluster else device)
    if device != "cpu":
        check_device(device, here=not cluster)
    runner = Runner(study, workers or joblib.cpu_count(), device, engine, cluster, progress)
    for path in [Path(out).expanduser()] if out is not None else _default_folders(study.scenario.name):
        try:
            with locked(path):
                runner.run(path, path / "tensorboard" if tensorboard else None)
                results = Results(path)
                if report:
                    from fedsim_des.analysis.report import write_report

                    write_report(results)
            return results
        except DifferentStudyError:
            if out is not None:
                raise
    raise AssertionError("the default folders never run out")


@dataclass(frozen=True)
class Runner:
    study: Study
    cores: int
    device: str
    engine: str
    cluster: str | None
    shows_progress: bool
    earlier: tuple[Path, ...] = ()
    """Folders that hold runs of this study under smaller budgets."""

    def run(self, path: Path, events: Path | None) -> None:
        continuing.finish_replacing(path)
        if read_manifest(path) or not self._tuned:
            name = continuing.longer_name(path, self._outline())
        else:  # It has not begun, or was stopped in its trials.
            name = continuing.longer_name(path / "trials", self._trials_plan(self._all_settings()))
        if name is None:
            self._fill(path, events)
            return
        (longer := path / LONGER / name).mkdir(parents=True, exist_ok=True)
        others = (folder for folder in longer.parent.iterdir() if folder != longer and folder.is_dir())
        replace(self, earlier=(path, *others))._fill(longer, events)
        continuing.replace_with(path, longer)

    @property
    def _tuned(self) -> dict[int, Search]:
        return {index: search for index, search in enumerate(self.study.searches) if search.grid}

    def _outline(self) -> Plan:
        """The study before tuning has chosen anything."""
        return self._plan([search.case(0) for search in self.study.searches], self.study.scenario.seeds)

    def _all_settings(self) -> Settings:
        return [(search, range(len(search.candidates))) for search in self._tuned.values()]

    def _fill(self, path: Path, events: Path | None) -> None:
        searches = self.study.searches
        verdicts = {}
        if self._tuned:
            # Opening the folder refuses a different study, which must happen before any trial is run in it.
            FolderWriter(path, self._outline())
            keep_bases(path, self._outline().setups)
            verdicts = self._tune(path)
        cases, notes = [], []
        for index, search in enumerate(searches):
            chosen = 0
            if rows := verdicts.get(index):
                chosen = [row["chosen"] for row in rows].index(True)
                notes += tuning.warnings_for(search, chosen, rows[chosen]["missed"])
            cases.append(search.case(chosen))
        folder = FolderWriter(path, self._plan(cases, self.study.scenario.seeds))
        folder.add_notes(notes)
        keep_bases(path, folder.plan.setups)
        self._complete(folder, self.study.scenario.name, "", events)
        for index, rows in verdicts.items():
            case = cases[index]
            part = encode(pa.Table.from_pylist(rows), {"method": case.name} | case.setup.values)
            write_atomically(path / "tuning" / f"{case.id}.parquet", part)

    def _tune(self, path: Path) -> dict[int, list[dict[str, Any]]]:
        """Run the trials as a study of their own, which resumes like any other, and judge them."""
        tuned, trials = self._tuned, self._run_trials(path, "trials", self._all_settings())
        lost: dict[int, dict[int, int]] = {index: {} for index in tuned}
        for attempt in count(1):
            verdicts, unchecked = {}, {}
            for index, search in tuned.items():
                runs, metrics = _rows_of(search, trials.runs), _rows_of(search, trials.metrics)
                verdicts[index] = rows = tuning.judge(search, runs, metrics, lost[index])
                best = [row["chosen"] for row in rows].index(True)
                arrived = not math.isnan(rows[best]["score"])
                if arrived and best not in lost[index] and tuning.goes_past_target(search.setup.scenario):
                    unchecked[index] = best
            if not unchecked:
                break
            # Only the best setting so far is run for the whole budget, to see whether it keeps the target.
            settings = [(tuned[index], [best]) for index, best in unchecked.items()]
            arrivals = self._run_trials(path, f"trials/whole-{attempt}", settings, whole=True).to_target()
            for index, best in unchecked.items():
                own = _rows_of(tuned[index], arrivals)
                name = tuned[index].trials(tuned[index].setup)[best].name
                lost[index][best] = int(own.loc[own["method"] == name, "lost"].sum())
        return verdicts

    def _run_trials(self, top: Path, within: str, settings: Settings, whole: bool = False) -> Results:
        """Run some settings of each search on the tuning seeds."""
        (path := top / within).mkdir(exist_ok=True)
        # Only some points need a further whole run, so a point that is added may be the first with its columns.
        self._complete(FolderWriter(path, self._trials_plan(settings, whole), same_columns=not whole), "tuning", within)
        return Results(path)

    def _trials_plan(self, settings: Settings, whole: bool = False) -> Plan:
        setups = {id(search.setup): search.setup for search, _ in settings}
        setups = {key: tuning.trial_setup(setup, whole) for key, setup in setups.items()}
        cases = []
        for search, indices in settings:
            every = search.trials(setups[id(search.setup)])
            cases += [every[index] for index in indices]
        return self._plan(cases, tuning.tuning_seeds(self.study.scenario))

    def _plan(self, cases: list[Case], seeds: tuple[int, ...]) -> Plan:
        return Plan({case.id: case for case in cases}, seeds, self.device, self.engine)

    def _complete(self, folder: FolderWriter, title: str, within: str, events: Path | None = None) -> None:
        """`within` is the folder's place in the study's."""
        sources = [earlier / within for earlier in self.earlier]
        plan, todo = folder.plan, folder.begin(self.study.text(), lambda folder: continuing.adopt(folder, sources))
        listeners = [_events_so_far(events, folder)] if events else []
        if todo:
            with ExitStack() as stack:
                status = Status(title, len(plan.cases) * len(plan.seeds), runs_done(folder, todo))
                if self.shows_progress:
                    stack.enter_context(showing(status))
                    listeners.append(status.evaluated)
                if self.cluster:
                    workers = stack.enter_context(cluster_workers(self.cluster, plan, len(todo)))
                    Dispatcher(folder, todo, 1, status.advance, listeners).run(None, workers)
                else:
                    Dispatcher(folder, todo, self.cores, status.advance, listeners).run(
                        Worker(plan), self._processes(plan, len(todo))
                    )
        folder.close()

    def _processes(self, plan: Plan, groups: int) -> list[Worker]:
        """The workers besides this process: no more than there are groups, or than memory holds. A GPU takes one."""
        fit = psutil.virtual_memory().available // self.study.worker_bytes
        extra = min(self.cores, groups, fit) - 1 if self.device == "cpu" else 0
        if extra < 1:
            return []
        try:
            packed = cloudpickle.dumps(plan)
        except Exception as error:
            raise InputError(f"your code or data cannot be sent to a worker ({error}); run with workers=1") from error
        return [ProcessWorker(packed) for _ in range(extra)]


def _events_so_far(path: Path, folder: FolderWriter) -> Listener:
    events = Events(path)
    for part in sorted((folder.path / "metrics").glob("[!._]*.parquet")):
        if (case := folder.plan.cases.get(part.name.partition("-")[0])) and (rows := read_part(part)):
            events.add(case, rows)
    return events.add


def _rows_of(search: Search, table: pd.DataFrame) -> pd.DataFrame:
    """The rows at a search's sweep point."""
    for key, value in search.setup.values.items():
        table = table[table[key] == value]
    return table


def _default_folders(name: str) -> Iterator[Path]:
    stem = re.sub(r"[^\w-]+", "-", name).strip("-")[:60] or "study"
    return (Path("runs") / (stem if number == 1 else f"{stem}-{number}") for number in count(1))
