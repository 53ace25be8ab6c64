"""This checkout against an earlier one, on the main workloads and on users' models."""

from collections.abc import Callable, Iterator

from benchmarks.harness import Bench, Found, figure, print_head, slope
from benchmarks.targets import workload

MOST = 1.1
COLUMNS = ["workload", "now", "earlier", "ratio", f"within {MOST}x"]
BUILT_IN = {"logistic-small": 600, "logistic-wide": 300, "mlp": 15, "lenet": 3}
USERS = {"batchnorm": 6, "dropout": 12, "embedding": 20, "lstm": 5, "transformer": 3}
"""The rounds of a long run."""


def run(bench: Bench) -> None:
    if bench.earlier is None:
        print("\nSkipped: it needs --earlier.")
        return
    print_head("Microseconds for a local step, on one core, in turns", COLUMNS)
    package = bench.scratch / "earlier"
    package.mkdir()
    (package / "fedsim_des").symlink_to(bench.earlier / "fedsim_des")  # Alone, so that the benchmarks are today's.
    with bench.process() as now, bench.process(first_path=package) as earlier:
        for name in filter(bench.wants, BUILT_IN | USERS):
            bench.rows(name, _row(bench, name, (now, earlier)), len(COLUMNS))
        print(f"\nThe earlier one is {earlier('measure:machine')['text']}.")


def _row(bench: Bench, name: str, calls: tuple[Callable[..., Found], ...]) -> Iterator[list[str]]:
    scenario, rounds = workload(bench, name, own_model=name in USERS), bench.size((BUILT_IN | USERS)[name], 2)
    runs: list[tuple[list[Found], list[Found]]] = [([], []) for _ in calls]
    for _ in range(bench.size(4, 2)):  # The best of each counts, so the first takes the imports.
        for call, (short, long) in zip(calls, runs, strict=True):
            short.append(call("measure:train", scenario=scenario, rounds=1))
            long.append(call("measure:train", scenario=scenario, rounds=rounds))
    now, earlier = (slope(*each) for each in runs)
    yield [name, figure(now), figure(earlier), f"{now / earlier:.2f}x", "yes" if now <= MOST * earlier else "no"]
