"""What each of the engine's accelerators gains, on the workloads where it should gain most."""

import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any, NamedTuple
from unittest.mock import patch

from benchmarks import targets
from benchmarks.harness import Bench, Found, figure, print_head

LEAST_GAIN = 1.3
COLUMNS = ["accelerator", "workload", "with, ms a round", "without", "gain", "quartiles", "pays", "in its place"]


class Case(NamedTuple):
    accelerator: str
    workload: str
    own_model: bool = False
    off: tuple[str, ...] = ()
    """Accelerators that would take its jobs, and so are off on both sides."""
    steps: int = 50
    seeds: int = 1


CASES = [
    Case("quadratic", "quadratic"),
    Case("dual", "logistic-wide"),
    Case("dual", "mlp"),
    Case("compiled", "logistic-small", off=("dual",)),
    Case("fused", "logistic-small", off=("dual", "compiled")),
    Case("small_convolutions", "lenet", steps=20),
    Case("grouped_convolutions", "lenet", off=("small_convolutions",), steps=10),
    Case("grouped_convolutions", "cnn", steps=5),
    Case("mapped", "embedding", own_model=True),
    Case("mapped", "embedding", own_model=True, steps=20, seeds=5),
    Case("shortcuts", "dropout", own_model=True),
    Case("shortcuts", "lstm", own_model=True),
]


def run(bench: Bench) -> None:
    print_head("CPU time of whole rounds, with and without an accelerator in turn, in one process on one core", COLUMNS)
    with bench.process() as call:
        for case in CASES:
            if bench.wants(case.accelerator):
                bench.rows(case.accelerator, _row(bench, call, case), len(COLUMNS))
    print(f"\nAn accelerator pays if it gains {LEAST_GAIN}x on any workload. The gain is the median over the turns.")


def _row(bench: Bench, call: Callable[..., Found], case: Case) -> Iterator[list[str]]:
    if case.workload == "quadratic":
        scenario = targets.exact_study(
            {"data": "quadratic", "penalty": "log_sum"}, 100, {"algorithm": "gd", "lr": 0.01}
        )
    else:
        scenario = targets.workload(bench, case.workload, own_model=case.own_model, seeds=case.seeds)
        scenario["defaults"]["local_steps"] = case.steps
    found = call("accelerators:duel", scenario=scenario, name=case.accelerator, off=case.off, seconds=bench.size(5, 0))
    label = case.workload + f", {case.seeds} seeds" * (case.seeds > 1)
    label += f", without {' or '.join(case.off)}" if case.off else ""
    if case.accelerator not in found["used"][0]:
        yield [case.accelerator, label, "did not run here", *[""] * (len(COLUMNS) - 3)]
        return
    gains = sorted(slow / fast for fast, slow in zip(*found["rounds"], strict=True))
    times = [figure(1000 * median(side)) for side in found["rounds"]]
    spread = f"{gains[len(gains) // 4]:.2f} to {gains[-1 - len(gains) // 4]:.2f}"
    pays = "yes" if median(gains) >= LEAST_GAIN else "no"
    yield [case.accelerator, label, *times, f"{median(gains):.2f}x", spread, pays, ", ".join(found["used"][1])]


def duel(scenario: dict, name: str, off: list[str], seconds: float) -> Found:
    """The CPU seconds of a round at each turn, and the backends that ran, with the accelerator and without it."""
    from fedsim_des.core.threads import one_thread
    from fedsim_des.engine.accelerators import ACCELERATORS
    from fedsim_des.scenario.loading import load
    from fedsim_des.study.executing.driver import Driver
    from fedsim_des.study.planning.study import Study

    study = Study.of(load(scenario | {"stop": {"rounds": 10**6}}))
    case, drivers = study.searches[0].case(0), []
    for left_out in (off, [*off, name]):
        kept = {key: place for key, place in ACCELERATORS.items() if key not in left_out}
        with patch.dict(ACCELERATORS, kept, clear=True):
            drivers.append(Driver(case.setup, case.method, study.scenario.seeds))

    def turn(driver: Any, least: float) -> float:
        began, count = time.process_time(), 0
        while not count or time.process_time() - began < least:
            driver.advance()
            count += 1
        if driver.finished:
            raise RuntimeError(f"the run ended: {driver.runs[0].row}")
        return (time.process_time() - began) / count

    rounds: tuple[list[float], ...] = ([], [])
    with one_thread():
        for driver in (*drivers, *drivers):  # The first model is scored, and code is compiled.
            turn(driver, 0)
            driver.engine.used.clear()
        until = time.process_time() + seconds
        while not rounds[0] or time.process_time() < until:
            for driver, side in zip(drivers, rounds, strict=True):
                side.append(turn(driver, seconds / 50))
    return {"rounds": rounds, "used": [sorted(driver.engine.used) for driver in drivers]}
