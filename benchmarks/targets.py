"""Every other target for host time or memory."""

import json
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from benchmarks import workloads
from benchmarks.harness import Bench, Entrant, Found, SkippedError, figure, print_head
from benchmarks.workloads import ENDS_ONLY, FLEET

Rows = Iterator[list[str]]
COLUMNS = ["measurement", "figure", "target", "met", "detail"]


def below(label: str, value: float, limit: float, unit: str, detail: str = "") -> list[str]:
    return [label, figure(value) + unit, f"under {limit:,g}{unit}", "yes" if value < limit else "no", detail]


def above(label: str, value: float, limit: float, unit: str = "x", detail: str = "") -> list[str]:
    return [label, figure(value) + unit, f"at least {limit:,g}{unit}", "yes" if value >= limit else "no", detail]


def timing(clients: int, cohort: int, rounds: int = 1, **changes: Any) -> dict:
    methods = {"fedavg": {"cohort": cohort, "local_steps": 20}}
    study = {"clients": clients, "payload": "1MB", "fleet": FLEET, "methods": methods}
    return study | {"stop": {"rounds": rounds}} | changes


def training(clients: int, cohort: int, rounds: int, **changes: Any) -> dict:
    problem = {"data": {"kind": "synthetic", "samples": 20 * clients}, "model": "logistic"}
    methods = {"fedavg": {"cohort": cohort, "local_steps": 2, "batch_size": 8}}
    return timing(clients, cohort, rounds, problem=problem, methods=methods) | changes


def workload(bench: Bench, name: str, **changes: Any) -> dict:
    if not (bench.scratch / f"{name}.npz").exists():
        bench.once("workloads:write", name=name)
    return workloads.scenario(name, bench.scratch, **changes)


def ours(scenario: dict, **options: Any) -> Entrant:
    return Entrant("measure:train", {"scenario": scenario, **options})


def duel(bench: Bench, entrants: dict[str, Entrant], unit: str = "step", seconds: float = 0.5) -> tuple[float, str]:
    """The second entrant's time over the first's, and both times in words."""
    times = {name: found["microseconds"] for name, found in bench.race(entrants, seconds).items()}
    first, second = times.values()
    return second / first, f"µs a {unit}: " + ", ".join(f"{name} {figure(value)}" for name, value in times.items())


def command(bench: Bench, scenario: str | dict, *options: str, cores: int = 1) -> Found:
    """`fedsim-des run` in a new folder."""
    out = bench.scratch / f"study-{len(list(bench.scratch.iterdir()))}"
    if isinstance(scenario, dict):
        out.with_suffix(".yaml").write_text(json.dumps(scenario, default=str))
    source = out.with_suffix(".yaml") if isinstance(scenario, dict) else scenario
    return bench.once("measure:command", cores, arguments=["run", source, "--out", out, *options]) | {"folder": out}


def quickstart(bench: Bench) -> Rows:
    found = command(bench, "quickstart", *bench.size([], ["--set", "seeds=2"]), cores=2)
    yield below("quickstart with its report, on two cores", found["seconds"], 20, " s")
    yield below("quickstart, its largest process", found["megabytes"], 1000, " MB")


def start_up(bench: Bench) -> Rows:
    for arguments, limit in ((["--help"], 0.3), (["check", "quickstart"], 1.5)):
        found = bench.once("measure:command", arguments=arguments, repeats=bench.size(3, 1))
        yield below(f"`{' '.join(arguments)}`", found["seconds"], limit, " s")


def timing_only(bench: Bench) -> Rows:
    found = bench.once("measure:run", scenario=timing(1000, 100, bench.size(3000, 200)), timing_only=True)
    detail = f"{found['jobs']:,} jobs of three phases, tables included"
    yield above("timing-only jobs a second", found["jobs"] / found["seconds"], 50_000, "", detail)


def million(bench: Bench) -> Rows:
    clients, rounds = bench.size((10**6, 200), (10**5, 20))
    scenario = timing(clients, 1000, rounds, fleet=FLEET | {"availability": "diurnal"})
    found, label = command(bench, scenario, "--timing-only"), f"{clients:,} diurnal clients"
    yield below(label, found["seconds"], 30, " s", f"cohort 1,000, {rounds} rounds, timing-only, with the report")
    yield below(f"{label}, memory", found["megabytes"], 1500, " MB")


def fleet_size(bench: Bench) -> Rows:
    sizes = 10**3, bench.size(10**5, 10**4)
    for label, fleet in {"always online": FLEET, "diurnal": FLEET | {"availability": "diurnal"}}.items():
        runs = {
            f"{size:,} clients": ours(timing(size, 100, fleet=fleet), unit="contacts", timing_only=True)
            for size in sizes
        }
        ratio, detail = duel(bench, runs, "round of 100")
        yield below(f"a round's cost in {sizes[1] // sizes[0]} times the fleet, {label}", ratio, 2, "x", detail)


def shared_link(bench: Bench) -> Rows:
    def crowd(count: int) -> Entrant:
        # The same share for each at both sizes, so that some flows are held by the server and some by their own link.
        server = dict.fromkeys(("ingress", "egress"), f"{2 * count}Mbit/s")
        return ours(timing(count, count, server=server), unit="jobs", timing_only=True)

    ratio, detail = duel(bench, {f"{count:,} at once": crowd(count) for count in (100, 1000)}, "job")
    yield below("a job's cost on a link shared by ten times as many", ratio, 2, "x", f"{detail}; quadratic is 10x")


def fedbuff(bench: Bench) -> Rows:
    methods = {"fedbuff": {"algorithm": "fedbuff", "concurrency": 20, "buffer": 10}}
    both = {"FedBuff": workload(bench, "logistic-small", methods=methods), "FedAvg": workload(bench, "logistic-small")}
    ratio, detail = duel(bench, {name: ours(scenario) for name, scenario in both.items()})
    yield above("FedBuff's rate against the synchronous, logistic-small", ratio, 0.5, detail=detail)


def solver(bench: Bench) -> Rows:
    yield below("the exact solver, 100,000 clients", bench.once("measure:solver", clients=10**5)["seconds"], 0.2, " s")


def exact_study(problem: dict, clients: int, method: dict) -> dict:
    return {"clients": clients, "seeds": 10, "problem": problem, "methods": {"it": method}, "evaluate": ENDS_ONLY}


def exact(name: str, bench: Bench) -> Rows:
    clients, cohort, smoothness = 100, 10, 100
    problem: dict = {"data": "quadratic", "penalty": "log_sum"}
    if name == "mushrooms":
        if not (path := bench.data / "libsvm" / "mushrooms").exists():
            raise SkippedError("needs libsvm/mushrooms in --data")
        clients, cohort, smoothness = 10, 1, 5
        model = {"kind": "binary_logistic", "bias": False}
        problem = {"data": {"kind": "libsvm", "path": str(path)}, "model": model, "penalty": "nonconvex"}
        problem["partition"] = "contiguous"
    solves = {"cohort": cohort, "prox": smoothness / 4, "smoothness": smoothness, "beta": 0.1}
    methods = {
        "exact gradients": {"algorithm": "gd", "lr": 1 / smoothness},
        "geometric solves": {"algorithm": "icgm", "local_steps": {"kind": "geometric", "mean": 20}, **solves},
    }
    for label, method in methods.items():
        study = exact_study(problem, clients, method)
        plain = Entrant("trainers.plain:exact", {"scenario": study})
        ratio, detail = duel(bench, {"ours": ours(study), "plain": plain})
        yield above(f"{label} against an autograd loop, {name}, 10 seeds", ratio, 3, detail=detail)


def user_model(name: str, bench: Bench) -> Rows:
    plain = Entrant("trainers.plain:train", {"name": name})
    ratio, detail = duel(bench, {"ours": ours(workload(bench, name, own_model=True)), "plain": plain})
    yield above(f"a user's {name} model against a plain loop", ratio, 1, detail=detail)


def sequential(name: str, bench: Bench) -> Rows:
    both = {"the user's": workload(bench, name, own_model=True), "built in": workload(bench, name)}
    ratio, detail = duel(bench, {label: ours(scenario) for label, scenario in both.items()}, seconds=1.2)
    yield above(f"a user's Sequential against the built-in {name}", ratio, 0.95, detail=detail)


@cache
def long_run(bench: Bench, name: str, cores: int) -> Found:
    """Studies that several targets look into. They are evaluated as by default."""
    if name == "lenet":
        scenario = workload(bench, "mnist-sized", stop={"rounds": bench.size(180, 2)}, evaluate={})
        scenario["problem"]["test_fraction"] = 1 / 7
    else:
        scenario = workload(bench, "logistic-small", seeds=40, stop={"rounds": bench.size(1500, 10)}, evaluate={})
    return bench.once("measure:run", cores, scenario=scenario, inspect=True)


def two_cores(name: str, label: str, target: float, bench: Bench) -> Rows:
    two, one = long_run(bench, name, 2), long_run(bench, name, 1)
    detail = f"{figure(one['seconds'])} s against {figure(two['seconds'])} s"
    yield above(f"{label}, two cores against one", one["seconds"] / two["seconds"], target, detail=detail)
    same = one["digest"] == two["digest"]
    yield [f"{label}, results on both", "identical" if same else "different", "identical", "yes" if same else "no", ""]


def checkpoints(bench: Bench) -> Rows:
    methods = {"scaffold": {"algorithm": "scaffold", "cohort": 10}}
    heavy = workload(bench, "mlp", methods=methods, stop={"rounds": bench.size(800, 5)})
    for label, found in {
        "40 logistic runs": long_run(bench, "logistic", 1),
        "SCAFFOLD with an mlp for each client": bench.once("measure:run", scenario=heavy, inspect=True),
    }.items():
        detail = f"of {figure(found['seconds'])} s; all set-up and the writing of tables are counted in"
        yield below(f"checkpoints, {label}", found["checkpoints"], 3, "%", detail)


def evaluation(bench: Bench) -> Rows:
    wide = workload(bench, "mnist-sized", seeds=2, stop={"rounds": bench.size(200, 5)}, evaluate={})
    wide["problem"] |= {"model": "logistic", "test_fraction": 1 / 7}
    seeds = {"seeds": bench.size(10, 2)}
    for label, found in {
        "quickstart": bench.once("measure:run", scenario="quickstart", set=seeds, inspect=True),
        "logistic on data of MNIST's size, 200 rounds": bench.once("measure:run", scenario=wide, inspect=True),
        "lenet on data of MNIST's size, 180 rounds": long_run(bench, "lenet", 1),
    }.items():
        yield below(f"default evaluation, {label}", found["evaluation"], 25, "%", f"of {figure(found['seconds'])} s")


def short_runs(bench: Bench) -> Rows:
    for points, seeds in bench.size([(50, 20), (1000, 1)], [(5, 20), (50, 1)]):
        sweep = {"methods.fedavg.lr": [(index + 1) / 10_000 for index in range(points)]}
        found = bench.once("measure:run", scenario=training(10, 2, 1, seeds=seeds, sweep=sweep))
        label = f"each of {found['runs']:,} short runs, as {points:,} x {seeds} points and seeds"
        yield below(label, 1000 * found["seconds"] / found["runs"], 20, " ms", "its work included")


def large_study(bench: Bench) -> Rows:
    methods = {f"method {index}": {"cohort": 100, "lr": 0.05 * index} for index in range(1, 6)}
    scenario = training(1000, 100, bench.size(400, 20), seeds=2, methods=methods, target={"train_loss": 1.5})
    jobs = bench.once("measure:many_seeds", scenario=scenario, out="large", copies=bench.size(25, 2))["jobs"]
    summary = bench.once("measure:analysis", folder="large", call="results.summary()")
    yield below(
        f"the summary of {jobs:,} jobs", summary["seconds"], 5, " s", "two real seeds, repeated as further ones"
    )
    report = bench.once("measure:analysis", folder="large", call="write_report(results)")
    yield below("their report", report["seconds"], 30, " s", f"peak {figure(report['megabytes'])} MB")
    yield below("their report's size", report["bytes"] / 1e6, 10, " MB")


def many_clients(bench: Bench) -> Rows:
    clients, rounds = bench.size((10**5, 100), (10**4, 10))
    methods = {name: {"algorithm": name, "cohort": 100, "local_steps": 5} for name in ("fedavg", "scaffold")}
    found = bench.once("measure:run", scenario=training(clients, 100, rounds, methods=methods))
    detail = f"FedAvg and SCAFFOLD, 20 rows a client, {rounds} rounds of 100, in {figure(found['seconds'])} s"
    yield below(f"{clients:,} clients with training", found["megabytes"], 2000, " MB", detail)


def flat_memory(bench: Bench) -> Rows:
    lengths = bench.size((1500, 6000), (30, 120))
    short, long = (bench.once("measure:run", scenario=training(1000, 100, each))["megabytes"] for each in lengths)
    detail = f"{figure(short)} MB at {lengths[0]:,} rounds of 100, and {figure(long)} MB at {lengths[1]:,}"
    yield below("peak memory at four times the rounds", long / short, 1.1, "x", detail)


def cuda(name: str, bench: Bench) -> Rows:
    if not (gpu := bench.once("measure:gpu")["name"]):
        raise SkippedError("no GPU")
    plain = Entrant("trainers.plain:train", {"name": name, "device": "cuda"})
    ratio, detail = duel(
        bench, {"ours": ours(workload(bench, name, seeds=50), device="cuda"), "plain": plain}, seconds=3
    )
    yield above(f"{name}, 50 seeds, against a plain loop on one {gpu}", ratio, 20, detail=detail)


Measurements = dict[str, Callable[[Bench], Rows]]
TARGETS: Measurements = {
    "quickstart": quickstart,
    "start-up": start_up,
    "timing-only": timing_only,
    "million": million,
    "fleet-size": fleet_size,
    "shared-link": shared_link,
    "fedbuff": fedbuff,
    "solver": solver,
    **{f"exact-{name}": partial(exact, name) for name in ("quadratic", "mushrooms")},
    **{
        f"user-{name}": partial(user_model, name)
        for name in ("batchnorm", "dropout", "lstm", "transformer", "embedding")
    },
    **{f"sequential-{name}": partial(sequential, name) for name in ("mlp", "lenet")},
    "two-workers": partial(two_cores, "logistic", "40 logistic runs", 1.8),
    "two-cores": partial(two_cores, "lenet", "one lenet run", 1.7),
    "checkpoints": checkpoints,
    "evaluation": evaluation,
    "short-runs": short_runs,
    "large-study": large_study,
    "many-clients": many_clients,
    "flat-memory": flat_memory,
    **{f"cuda-{name}": partial(cuda, name) for name in ("logistic-small", "lenet")},
}


def run(bench: Bench, measurements: Measurements = TARGETS) -> None:
    print_head("On one core, unless it says two", COLUMNS)
    for name in filter(bench.wants, measurements):
        bench.rows(name, measurements[name](bench), len(COLUMNS))
