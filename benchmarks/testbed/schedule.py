"""Makes many runs at once, as far as the CPU allows, and keeps each as it ends."""

import os
import shutil
import time
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil
import torch

from benchmarks.testbed import hosts
from benchmarks.testbed.network import compile_forwarder, die_with_parent
from benchmarks.testbed.setting import Measured, Setting
from benchmarks.testbed.tasks import Task

ATTEMPTS = 3
MOST_AT_ONCE = 30
CPU_PER_MB, CPU_PER_STEP = 0.03, 0.0003


@dataclass(eq=False)
class Run:
    setting: Setting
    task: Task
    table: Path
    attempts: int = 0
    process: BaseProcess | None = None
    limit: float = 0

    def __post_init__(self) -> None:
        setting = self.setting
        jobs = setting.buffer or (len(setting.draws[0]) if setting.draws else setting.clients)
        cpu = jobs * (2e-6 * max(setting.payload) * CPU_PER_MB + max(setting.steps) * CPU_PER_STEP)
        self.cores = cpu / setting.round_time()
        self.seconds = 2 + setting.rounds * setting.round_time()


def measure(runs: list[Run], scratch: Path, cores: float, close: float) -> list[Run]:
    """Ends by the time `close`, and returns the runs that it has no undisturbed result for."""
    torch.set_num_threads(1)
    scratch.mkdir(parents=True, exist_ok=True)
    forwarder = compile_forwarder(scratch)
    waiting, running, failed = sorted(runs, key=lambda run: -run.seconds), [], []
    while waiting or running:
        busy = psutil.cpu_percent(0.4) / 100 * psutil.cpu_count()
        for run in [run for run in running if not run.process.is_alive() or time.monotonic() > run.limit]:
            running.remove(run)
            if not _keep(run, scratch):
                (waiting if run.attempts < ATTEMPTS else failed).append(run)
        failed += [run for run in waiting if time.monotonic() + run.seconds > close]
        waiting = [run for run in waiting if run not in failed]
        # Traffic comes in bursts, so its mean may take only part of what is allowed.
        room = min(0.7 * cores - sum(run.cores for run in running), cores - busy)
        fitting = [run for run in waiting if run.cores <= room or not running]
        if fitting and len(running) < MOST_AT_ONCE:
            waiting.remove(run := fitting[0])
            running.append(run)
            run.attempts += 1
            run.limit = min(close, time.monotonic() + 20 + 3 * run.seconds)
            run.process = hosts.FORK.Process(target=_serve, args=(run, forwarder, _folder(run, scratch)))
            run.process.start()
    return failed


def _folder(run: Run, scratch: Path) -> Path:
    return scratch / run.table.stem / run.setting.name


def _serve(run: Run, forwarder: Path, folder: Path) -> None:
    die_with_parent()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    measured = hosts.run(run.setting, run.task, forwarder, folder)
    (folder / "result.json").write_text(measured.line())
    os._exit(0)


def _keep(run: Run, scratch: Path) -> bool:
    run.process.kill()
    run.process.join()
    folder, name = _folder(run, scratch), f"{run.table.stem} {run.setting.name}"
    if run.process.exitcode:
        print(f"{name}: failed, or ran out of time", flush=True)
        return False
    measured = Measured.of((folder / "result.json").read_text())
    print(f"{name}: {measured.ends[-1]:.1f} s, {'DISTURBED, ' * measured.disturbed}{measured.lateness}", flush=True)
    if measured.disturbed:
        return False
    run.table.parent.mkdir(parents=True, exist_ok=True)
    if run.setting.name == "base":
        shutil.copy(folder / "jobs.csv", run.table.with_name("calibration-log.csv"))
    with run.table.open("a") as table:
        table.write(measured.line())
    return True
