"""A worker's unit of work: carry a group on for a while, and return all that came of it.

Workers touch no result file. The process that owns the folder commits what they return, so a worker can die at any
moment, or be on another machine.
"""

import gc
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import safetensors.numpy

from fedsim_des.algorithms.algorithm import Algorithm
from fedsim_des.core.errors import InputError, collected_notes
from fedsim_des.core.options import own_components
from fedsim_des.core.tables import COLUMNS
from fedsim_des.core.threads import one_thread
from fedsim_des.core.usercode import seeded_globals
from fedsim_des.study.driver import Driver
from fedsim_des.study.origins import origin_files
from fedsim_des.study.parts import Packer, encode_clients
from fedsim_des.study.plan import Group, Plan

MOST_ROWS = 250_000
"""A shift ends once it holds this many jobs' rows, which keeps memory flat."""


@dataclass
class Shift:
    group: Group
    snapshot: Any
    """Where the last shift left the runs; None at the start."""
    seconds: float
    threads: int = 1


@dataclass
class Yield:
    snapshot: Any
    """None once every run has ended."""
    progress: float
    parts: dict[str, bytes]
    models: dict[int, bytes] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0
    setup_seconds: float = 0.0
    """What it took to get going, which each further shift costs again."""
    runs: list[tuple] = field(default_factory=list)
    """The rows of `runs`, once all have ended. The folder encodes them, with the list of the group's files."""
    origins: dict[int, dict[str, bytes]] = field(default_factory=dict)
    """Once all have ended: the rows and the scaler of each seed that the group describes."""


def work(plan: Plan, shift: Shift, report: Callable[[float], None] | None = None) -> Yield:
    group, arm = shift.group, plan.arms[shift.group.arm]
    warm_up(plan)
    began = time.perf_counter()
    with collected_notes() as notes:
        try:
            driver = Driver(arm.setup, arm.method, group.seeds, plan.device, shift.threads)
        except InputError:
            raise
        except Exception:
            return crashed(group, traceback.format_exc())
    for run, snapshot in zip(driver.runs, shift.snapshot or (), strict=False):
        run.restore(snapshot)
    started, held = time.perf_counter(), _held(arm.method)
    packer = Packer(driver.rows, arm, plan)
    _drive(driver, packer, started + shift.seconds, report)
    if changed := [name for name, value in _held(arm.method).items() if value != held[name]]:
        advice = "all runs share that object and no checkpoint saves it: keep state in what `init` returns"
        return crashed(group, f"{changed[0]} changed an attribute of its own while it ran; {advice}")
    done = Yield(None, driver.progress, {}, {}, notes, time.perf_counter() - started, started - began)
    if driver.finished:
        done.runs = [run.row for run in driver.runs if run.row]
        done.models = _final_models(driver)
        encoded = cache(origin_files)  # Seeds may share an instance.
        done.origins = {
            run.seed: encoded(run.simulation.instance) for run in driver.runs if run.seed in group.describes
        }
    else:
        done.snapshot = [run.snapshot() for run in driver.runs]
    done.parts = packer.files()
    if shift.snapshot is None and group.describes:
        simulations = [run.simulation for run in driver.runs if run.seed in group.describes]
        done.parts["clients"] = encode_clients(simulations, arm, plan)
    return done


def warm_up(plan: Plan) -> None:
    """Pay for the slow imports, which would otherwise count as the cost of every shift."""
    setup = plan.setups[0]
    if setup.scenario.problem and not setup.setting.timing_only:
        import_module("fedsim_des.engine.engine")
        if not setup.scenario.problem.model.flat_input:
            import_module("torch")


def crashed(group: Group, reason: str) -> Yield:
    """The result of a group that could not be carried on at all."""
    runs = [(seed, "error", reason, *[None] * (len(COLUMNS["runs"]) - 2)) for seed in group.seeds]
    return Yield(None, len(group.seeds), {}, runs=runs)


def _held(method: Algorithm) -> dict[str, str]:
    """What the user's components hold, for seeing whether they keep state outside a run's own."""
    return {type(own).__name__: repr((own, own.__pydantic_private__)) for own in own_components(method)}


def _drive(driver: Driver, packer: Packer, until: float, report: Callable[[float], None] | None) -> None:
    reported = time.perf_counter()
    with _quiet_and_repeatable():
        while not driver.finished:
            driver.advance()
            now = time.perf_counter()
            if now >= until or packer.count_jobs() >= MOST_ROWS:
                break
            if report and now - reported > 0.1:
                report(driver.progress)
                reported = now


def _final_models(driver: Driver) -> dict[int, bytes]:
    if (engine := driver.engine) is None:
        return {}
    return {
        run.seed: safetensors.numpy.save(engine.state_dict(run.simulation.model.x, run.simulation.model.buffers))
        for run in driver.runs
    }


@contextmanager
def _quiet_and_repeatable() -> Iterator[None]:
    """One BLAS thread, so sums have one order. Overflow is a result, not a warning. Rows are not worth scanning."""
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000, *thresholds[1:])
    try:
        with one_thread(), np.errstate(over="ignore", invalid="ignore"), seeded_globals(0, "rounds"):
            yield
    finally:
        gc.set_threshold(*thresholds)
