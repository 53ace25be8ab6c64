"""Fresh, pinned processes, and the ways of timing them. This side imports nothing large: a child inherits its peak."""

import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parent.parent
CORES = sorted(os.sched_getaffinity(0), reverse=True)
REPEATS = 7
Found = dict[str, Any]
T = TypeVar("T")


class SkippedError(Exception):
    """This machine lacks something that the measurement needs."""


class FailedError(Exception):
    """The measured process ended with an error."""


@dataclass
class Entrant:
    """A function of `rounds` that returns its `seconds`, and the `units` of work that it did in them."""

    function: str
    arguments: Found
    python: str | Path = sys.executable


@dataclass(eq=False)
class Bench:
    scratch: Path
    data: Path
    pythons: dict[str, Path]
    quick: bool = False
    only: list[str] = field(default_factory=list)
    earlier: Path | None = None
    failures: int = 0

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def wants(self, name: str) -> bool:
        return not self.only or any(part in name for part in self.only)

    @contextmanager
    def process(
        self, cores: int = 1, python: str | Path = sys.executable, first_path: Path | None = None
    ) -> Iterator[Callable[..., Found]]:
        """A new process, as a function that calls `module:function` there and adds the peak `megabytes` so far."""
        if cores > len(CORES):
            raise SkippedError(f"needs {cores} cores")
        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(cores))
        path = os.pathsep.join(filter(None, (first_path and str(first_path), str(ROOT), os.environ.get("PYTHONPATH"))))
        with (
            tempfile.TemporaryFile("w+") as log,
            subprocess.Popen(
                [python, "-m", "benchmarks.child"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=self.scratch,
                env=os.environ | threads | {"PYTHONPATH": path},
                preexec_fn=lambda: os.sched_setaffinity(0, CORES[:cores]),
            ) as child,
        ):

            def call(function: str, /, **arguments: Any) -> Found:
                assert child.stdin
                assert child.stdout
                print(json.dumps([function, arguments], default=str), file=child.stdin, flush=True)
                if answer := child.stdout.readline():
                    return json.loads(answer)
                status = child.wait()
                log.seek(0)
                raise FailedError(log.read().strip() or f"exit status {status}")

            yield call

    def once(self, function: str, /, cores: int = 1, **arguments: Any) -> Found:
        with self.process(cores) as call:
            return call(function, **arguments)

    def race(self, entrants: dict[str, Entrant], seconds: float = 0.7, first: Found | None = None) -> dict[str, Found]:
        """Each entrant's steady `microseconds` for a unit of work on one core, with what its first call returned.

        That call, with the arguments `first`, takes the imports and compilation. Then the entrants take turns at a run
        of one round and a run that is about `seconds` longer. The difference of their best times leaves out what a run
        costs to start and to end.
        """
        seconds = self.size(seconds, 0.2)
        with ExitStack() as stack:
            calls = {name: stack.enter_context(self.process(python=each.python)) for name, each in entrants.items()}

            def run(name: str, rounds: int = 1, **more: Any) -> Found:
                return calls[name](entrants[name].function, rounds=rounds, **entrants[name].arguments, **more)

            warm = {name: run(name, **(first or {})) for name in entrants}
            short = {name: [run(name)] for name in entrants}
            long, lengths = {}, {}
            for name in entrants:
                rounds, fixed = 2, short[name][0]["seconds"]
                wanted = max(seconds, min(fixed, 3 * seconds))
                while (extra := (found := run(name, rounds))["seconds"] - fixed) < 0.7 * wanted:
                    rounds = 1 + math.ceil((rounds - 1) * wanted / max(extra, wanted / 10))
                long[name], lengths[name] = [found], rounds
            for _ in range(self.size(REPEATS, 1) - 1):
                for name in entrants:
                    short[name].append(run(name))
                    long[name].append(run(name, lengths[name]))
        return {name: warm[name] | {"microseconds": slope(short[name], long[name])} for name in entrants}

    def rows(self, name: str, rows: Iterator[list[str]], columns: int) -> None:
        """Print a measurement's rows as they come, or a row that says why there are no more."""
        try:
            for cells in rows:
                print_row(cells)
        except (SkippedError, FailedError) as error:
            if failed := isinstance(error, FailedError):
                self.failures += 1
                print(error, file=sys.stderr)
            reason = f"{'failed' if failed else 'skipped'}: {str(error).splitlines()[-1][:200]}"
            print_row([name, reason, *[""] * (columns - 2)])


def slope(short: list[Found], long: list[Found]) -> float:
    start, end = (min(runs, key=lambda found: found["seconds"]) for runs in (short, long))
    return 1e6 * (end["seconds"] - start["seconds"]) / (end["units"] - start["units"])


def print_row(cells: list[str]) -> None:
    print("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |", flush=True)


def print_head(title: str, columns: list[str]) -> None:
    print(f"\n### {title}\n")
    print_row(columns)
    print("|" + "---|" * len(columns))


def figure(value: float) -> str:
    """Three significant digits, or a whole number."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"
