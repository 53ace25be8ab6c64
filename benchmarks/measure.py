"""What is measured of fedsim-des itself. Each function runs in a measured process."""

import hashlib
import json
import operator
import os
import pkgutil
import platform
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import patch

import fedsim_des as fd

PARTS = {
    "evaluation": ["engine.engine:Engine.evaluate"],
    "checkpoints": [
        "study.executing.run:Run.snapshot",
        "study.storing.folder:FolderWriter.commit",
        "study.executing.driver:Driver.__init__",
        "study.executing.run:Run.restore",
    ],
}
"""Where the time of each part of a run goes. Checkpoints are charged with the first set-up and all files, too."""


def machine() -> dict:
    names = [line.partition(": ")[2] for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "numpy", "simpy", "pandas", "pyarrow"))
    hardware = f"{names[0] if names else platform.machine()}, {memory:.0f} GiB"
    return {"text": f"fedsim-des {fd.__version__}, Python {platform.python_version()}, {libraries}; {hardware}"}


def peak() -> dict:
    """The best rate of a large float32 matrix product, through NumPy or torch."""
    import numpy as np
    import torch

    side = 1536
    matrices = np.ones((side, side), np.float32), torch.ones(side, side)
    best = min(min(timeit.repeat(partial(operator.matmul, a, 2 * a), number=1, repeat=10)) for a in matrices)
    return {"gflops": 2 * side**3 / best / 1e9}


def gpu() -> dict:
    import torch

    return {"name": torch.cuda.get_device_name() if torch.cuda.is_available() else None}


def command(arguments: list[str], repeats: int = 1) -> dict:
    """The best wall time of the command line, and the peak of its largest process."""

    def call() -> None:
        subprocess.run([sys.executable, "-m", "fedsim_des", *map(str, arguments)], check=True, stdin=subprocess.DEVNULL)

    seconds = min(timeit.repeat(call, number=1, repeat=repeats))
    return {"seconds": seconds, "megabytes": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6}


def run(scenario: Any, inspect: bool = False, **options: Any) -> dict:
    """A whole `fd.run`. With `inspect`, also the share of each of `PARTS`, and a digest of the results."""
    spent: dict[str, list[float]] = {part: [] for part in PARTS}
    with ExitStack() as stack:
        for part, methods in PARTS.items() if inspect else ():
            for method in methods:
                stack.enter_context(_stopwatch(method, spent[part]))
        results, seconds = stack.enter_context(_timed(scenario, **options))
        found: dict = {"seconds": seconds, "runs": len(results.runs), "jobs": _count(results, "jobs")}
        if inspect:
            found |= {part: 100 * sum(times) / seconds for part, times in spent.items()} | {"digest": _digest(results)}
        return found


def train(scenario: dict, rounds: int, score: bool = False, unit: str = "steps", **options: Any) -> dict:
    """An entrant in a race. Its units are the local `steps` of used jobs, or rows of `jobs` or `contacts`."""
    with _timed(scenario | {"stop": {"rounds": rounds}}, **options) as (results, seconds):
        if unit != "steps":
            return {"seconds": seconds, "units": _count(results, unit)}
        jobs = results.jobs.query("outcome == 'used'")
        if any(method.get("algorithm") == "icgm" for method in scenario["methods"].values()):
            jobs = jobs.merge(results.contacts.query("strategy == 'delegate'")[["seed", "contact"]])
        found = {"seconds": seconds, "units": int(jobs["steps"].sum())}
        return found | ({"loss": results.metrics.query(f"round == {rounds}")["train_loss"].mean()} if score else {})


def solver(clients: int) -> dict:
    import numpy as np

    from fedsim_des.samplers.optimal import solve

    rng = np.random.default_rng(0)
    times, importance = rng.exponential(1, clients), rng.lognormal(0, 1, clients) / clients
    c = clients * float(importance @ importance) / 3
    return {"seconds": min(timeit.repeat(lambda: solve(times, importance, c), number=1, repeat=5))}


def analysis(folder: str, call: str) -> dict:
    """`call` is an expression in `results`, just opened. A figure is drawn into a file."""
    from fedsim_des.analysis.report import write_report

    began = time.perf_counter()
    answer = eval(call, {"results": fd.load(folder), "write_report": write_report})
    if hasattr(answer, "savefig"):
        answer.savefig("figure.png")
    seconds = time.perf_counter() - began
    return {"seconds": seconds} | ({"bytes": answer.stat().st_size} if isinstance(answer, Path) else {})


def accuracy(folder: str) -> dict:
    """Each method's final test accuracy, as the mean over its seeds."""
    last = fd.load(folder).metrics.groupby(["method", "seed"], sort=False).last()
    means = last.groupby("method", sort=False)["test_accuracy"].mean()
    return {"runs": len(last), "rounds": int(last["round"].max()), "accuracy": means.to_dict()}


def many_seeds(scenario: dict, out: str, copies: int) -> dict:
    """A large result folder made cheaply: a real study, whose rows are then repeated under further seeds."""
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    folder, seeds = fd.run(scenario, out, report=False).folder, scenario["seeds"]
    for part in list(folder.glob("*/*.parquet")):
        table = pq.read_table(part)
        for copy in range(1, copies):
            moved = table.set_column(table.column_names.index("seed"), "seed", pc.add(table["seed"], copy * seeds))
            pq.write_table(moved, part.with_stem(f"{part.stem}-{copy}"), compression="zstd")
    manifest = folder / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"seeds": list(range(copies * seeds))}))
    return {"jobs": _count(fd.load(folder), "jobs")}


@contextmanager
def _timed(scenario: Any, **options: Any) -> Iterator[tuple[Any, float]]:
    start = fd.run  # Its imports are not part of the time.
    with tempfile.TemporaryDirectory(dir=".") as out:
        began = time.perf_counter()
        results = start(scenario, out, report=False, progress=False, **options)
        seconds = time.perf_counter() - began
        if len(failed := results.runs.query("status not in ('budget', 'target')")):
            raise RuntimeError(f"a run ended as {failed['status'].iloc[0]}: {failed['reason'].iloc[0]}")
        yield results, seconds


def _stopwatch(method: str, times: list[float]) -> Any:
    original: Callable = pkgutil.resolve_name(f"fedsim_des.{method}")

    def timed(*arguments: Any, **options: Any) -> Any:
        began = time.perf_counter()
        answer = original(*arguments, **options)
        times.append(time.perf_counter() - began)
        return answer

    return patch(f"fedsim_des.{method.replace(':', '.')}", timed)


def _count(results: Any, table: str) -> int:
    import pyarrow.parquet as pq

    return sum(pq.read_metadata(part).num_rows for part in results.folder.glob(f"{table}/*.parquet"))


def _digest(results: Any) -> str:
    models = b"".join(path.read_bytes() for path in sorted(results.folder.rglob("*.safetensors")))
    return hashlib.sha256(models + (results.metrics.to_csv() + results.runs.to_csv()).encode()).hexdigest()
