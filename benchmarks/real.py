"""The shipped scenarios on real data: what they reach, and how long they take."""

from collections.abc import Iterator

from benchmarks.harness import Bench, SkippedError, figure, print_head
from benchmarks.targets import command

PATHS = {
    "mnist-logistic": "mnist",
    "mnist-lenet": "mnist",
    "mushrooms": "libsvm/mushrooms",
    "femnist": "femnist",
    "fashion-mnist": "fashion-mnist",
}
COLUMNS = ["scenario", "runs", "rounds", "final test accuracy", "seconds", "peak MB"]


def run(bench: Bench) -> None:
    print_head("Real data, through the command line with the report, on two cores", COLUMNS)
    for name in filter(bench.wants, PATHS):
        bench.rows(name, _row(bench, name), len(COLUMNS))


def _row(bench: Bench, name: str) -> Iterator[list[str]]:
    if not (path := bench.data / PATHS[name]).exists():
        raise SkippedError(f"needs {PATHS[name]} in --data")
    shorter = bench.size([], ["--set", "stop.rounds=2"])
    found = command(bench, name, "--set", f"problem.data.path={path}", *shorter, cores=2)
    reached = bench.once("measure:accuracy", folder=found["folder"])
    accuracy = ", ".join(f"{method} {value:.1%}" for method, value in reached["accuracy"].items())
    yield [
        f"`{name}`",
        *(str(reached[key]) for key in ("runs", "rounds")),
        accuracy,
        figure(found["seconds"]),
        figure(found["megabytes"]),
    ]
