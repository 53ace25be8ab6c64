"""A worker's unit of work: carry a group on for a while, and return all that came of it.

Workers touch no result file. The process that owns the folder commits what they return, so a worker can die at any
moment, or be on another machine.
"""

import gc
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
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
from fedsim_des.study.executing.driver import Driver
from fedsim_des.study.executing.nearing import Approach, untouched
from fedsim_des.study.planning.plan import Plan, SeedGroup
from fedsim_des.study.storing.client_models import encode_client_models
from fedsim_des.study.storing.origins import origin_files
from fedsim_des.study.storing.parts import Packer, SliceResult, encode_clients

MOST_ROWS = 250_000
"""A time slice ends once it holds this many jobs' rows, which keeps memory flat."""


@dataclass
class TimeSlice:
    group: SeedGroup
    snapshot: Any
    """Where the last time slice left the runs; None at the start."""
    seconds: float
    threads: int = 1


def work(plan: Plan, time_slice: TimeSlice, report: Callable[[float], None] | None = None) -> SliceResult:
    group, case = time_slice.group, plan.cases[time_slice.group.case]
    warm_up(plan)
    began = time.perf_counter()
    with collected_notes() as notes:
        try:
            driver = Driver(case.setup, case.method, group.seeds, plan.device, time_slice.threads, plan.engine)
        except InputError:
            raise
        except Exception:
            return crashed(group, traceback.format_exc())
    for run, snapshot in zip(driver.runs, time_slice.snapshot or (), strict=False):
        run.restore(snapshot)
    started, held = time.perf_counter(), _held(case.method)
    packer = Packer(driver.rows, case, plan)
    until = None if case.method.self_contained else started + time_slice.seconds
    _drive(driver, packer, until, Approach(driver.runs, started - began), report)
    if changed := [name for name, value in _held(case.method).items() if value != held[name]]:
        advice = "all runs share that object and no checkpoint saves it: keep state in what `init` returns"
        return crashed(group, f"{changed[0]} changed an attribute of its own while it ran; {advice}")
    done = SliceResult(None, driver.progress, {}, {}, notes, time.perf_counter() - started, started - began)
    if driver.engine:
        done.notes, done.computed_by = notes + driver.engine.notes, sorted(driver.engine.used)
    if driver.finished:
        done.runs = [run.row for run in driver.runs if run.row]
        done.models = _final_models(driver, case.setup.base_name)
        for run in driver.runs:
            if driver.engine and run.row and run.row[1] != "error":
                data = encode_client_models(run.simulation, driver.engine)
                done.client_models |= {run.seed: data} if data else {}
        encoded = cache(origin_files)  # Seeds may share an instance.
        done.origins = {
            run.seed: encoded(run.simulation.instance) for run in driver.runs if run.seed in group.describes
        }
    else:
        done.snapshot = [run.snapshot() for run in driver.runs]
        done.untouched = untouched(driver.runs)
    done.parts = packer.files()
    if time_slice.snapshot is None and group.describes:
        simulations = [run.simulation for run in driver.runs if run.seed in group.describes]
        done.parts["clients"] = encode_clients(simulations, case, plan)
    return done


def warm_up(plan: Plan) -> None:
    """Pay for the slow imports, which would otherwise count as the cost of every time slice."""
    setup = plan.setups[0]
    if setup.scenario.problem and not setup.setting.timing_only:
        import_module("fedsim_des.engine.engine")
        if plan.engine == "reference" or not setup.scenario.problem.model.flat_input:
            import_module("torch")


def crashed(group: SeedGroup, reason: str) -> SliceResult:
    """The result of a group that could not be carried on at all."""
    runs = [(seed, "error", reason, *[None] * (len(COLUMNS["runs"]) - 2)) for seed in group.seeds]
    return SliceResult(None, len(group.seeds), {}, runs=runs)


def _held(method: Algorithm) -> dict[str, str]:
    """What the user's components hold, for seeing whether they keep state outside a run's own."""
    return {type(own).__name__: repr((own, own.__pydantic_private__)) for own in own_components(method)}


def _drive(
    driver: Driver, packer: Packer, until: float | None, approach: Approach, report: Callable[[float], None] | None
) -> None:
    """With no `until`, to the end."""
    reported = time.perf_counter()
    with _quiet_and_repeatable():
        while not driver.finished:
            driver.advance()
            now = time.perf_counter()
            full = packer.count_jobs() >= MOST_ROWS
            if until is not None and (now >= until or approach.pauses(now) or full):
                break
            if report and now - reported > 0.1:
                report(driver.progress)
                reported = now


def _final_models(driver: Driver, base: str | None) -> dict[int, bytes]:
    if (engine := driver.engine) is None:
        return {run.seed: safetensors.numpy.save(run.own_model) for run in driver.runs if run.own_model}
    # On another kind of machine, a random base may differ in its last bits from the one that the folder holds.
    template = engine.objective.template(engine.instance)
    about = {"base": base} if base and template and template.base_name == base else None
    models = {run.seed: run.simulation.whole_model for run in driver.runs}
    return {
        seed: safetensors.numpy.save(engine.state_dict(model.x, model.buffers, base=not about), about)
        for seed, model in models.items()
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
