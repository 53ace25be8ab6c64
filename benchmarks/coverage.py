"""Every component, reader and analysis at three sizes, to find whatever grows faster than its job."""

import json
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from benchmarks.harness import Bench, Found, figure, print_head
from benchmarks.workloads import FLEET

COLUMNS = ["case", "ten times the", "small, s", "usual, s", "ten times, s", "growth", "peak MB: usual, ten times"]
ROUNDS = 50
Call = tuple[str, Found]
"""A function in a measured process, and its arguments."""
Case = Callable[[float], Call]
"""It takes a size, where the usual one is 1."""

TRACES = {
    **{
        f"link {name}": ("upload", {"kind": "trace", "format": name})
        for name in ("hsdpa", "mahimahi", "two_column", "csv")
    },
    **{
        f"availability {name}": ("availability", {"kind": "trace", "format": name})
        for name in ("flash", "fedscale", "csv")
    },
    "devices fedscale": ("compute", {"kind": "fedscale"}),
    "devices job_times": ("compute", {"kind": "job_times", "column": "time"}),
}
"""One for each reader. The other formats are other names for these."""
MODELS = {
    "logistic": "logistic",
    "binary_logistic": "binary_logistic",
    "mlp": {"kind": "mlp", "hidden": [96, 33]},
    "cnn": {"kind": "cnn", "channels": [7, 12], "hidden": 50},
}
ANALYSES = [
    *("jobs", "summary()", "speedup('a')", "to_target()", "curves()", "cost_by_strategy()", "model('a')"),
    *("reprice(arbitrary=9).summary()", "crossover('a', 'b')", "chrome_trace('trace.json', 'a')", "export('export')"),
    *(
        f"activity.{name}()"
        for name in ("time_breakdown", "stragglers", "waste", "participation", "fairness", "groups")
    ),
    *(f"plot.{name}()" for name in ("curves", "comparison", "time_breakdown", "progress", "loss")),
    "plot.timeline('a')",
]


def study(size: float, methods: Found, rounds: int = ROUNDS, **changes: Any) -> Found:
    clients = round(170 * size)
    data = {"kind": "synthetic", "features": 37, "classes": 7, "samples": 45 * clients}
    problem = {"data": data, "model": "logistic", "l2": 1e-3}
    return {
        "clients": clients,
        "problem": problem,
        "fleet": FLEET,
        "methods": methods,
        "stop": {"rounds": rounds},
    } | changes


def method(size: float, algorithm: str = "fedavg", accepted: list[str] | None = None, **changes: Any) -> Found:
    cohort = max(2, round(17 * size))
    options = {"cohort": cohort, "local_steps": 7, "batch_size": 19, "lr": 0.03}
    options |= {"concurrency": cohort, "buffer": cohort} if accepted else {}
    return {"algorithm": algorithm} | {key: options[key] for key in options if key in (accepted or options)} | changes


def from_python(scenario: Found, **options: Any) -> Call:
    return "measure:run", {"scenario": scenario, **options}


def algorithm(kind: str, accepted: list[str], size: float) -> Call:
    rounds = round(17 * ROUNDS * size) if kind == "fedasync" else ROUNDS  # Its round is one job.
    return from_python(study(size, {kind: method(size, kind, accepted)}, rounds))


def sampled(kind: str, size: float) -> Found:
    own = {"probabilities": list(range(1, 1 + round(170 * size)))} if kind == "fixed" else {}
    accepted = ["local_steps", "batch_size", "lr"] if kind == "full" else None
    return method(size, accepted=accepted, sampler={"kind": kind} | own)


def sampler(kind: str, size: float) -> Call:
    return from_python(study(size, {kind: sampled(kind, size)}))


def model(kind: str, size: float) -> Call:
    scenario = study(size, {kind: method(size)}, 1 if kind in ("lenet5", "cnn") else 30)
    data = {"kind": "benchmarks.coverage:random_data", "rows": round(2000 * size), "model": kind}
    return from_python(scenario | {"problem": {"data": data, "model": MODELS.get(kind, kind)}})


def random_data(rows: int, model: str) -> tuple:
    import numpy as np

    shape = (2, 20, 24) if model in ("lenet5", "cnn") else (211,)
    x = np.random.default_rng(0).standard_normal((rows, *shape), np.float32) / 4
    return x, x[:, 0] if model == "linear" else np.arange(rows) % (2 if model == "binary_logistic" else 7)


def data(write: Callable[..., Found], kind: str, size: float) -> Call:
    """A run of one step, so nearly all of it is reading, dealing and scoring the data."""
    rows = round(size * (6_000 if "mnist" in kind or kind in ("idx", "cifar10") else 15_000))
    generated = {"synthetic": {"samples": rows}, "quadratic": {"terms": max(1, rows // 100)}, "digits": {}}
    options = generated[kind] if kind in generated else {"path": write(name=f"data {kind}", count=rows)["path"]}
    problem = {"data": {"kind": kind} | options} | ({} if kind == "quadratic" else {"model": "logistic"})
    return from_python(study(1, {kind: {"cohort": 2}}, 1, clients=13, problem=problem))


def trace(write: Callable[..., Found], name: str, size: float) -> Call:
    key, options = TRACES[name]
    fleet = FLEET | {key: options | {"path": write(name=name, count=round(30_000 * size))["path"]}}
    return from_python(study(1, {name: method(1)}, 10, fleet=fleet), timing_only=True)


def analysis(folder: Callable[[float], str], call: str, size: float) -> Call:
    return "measure:analysis", {"folder": folder(size), "call": call}


def command(bench: Bench, kinds: Found, verb: str, size: float) -> Call:
    """The study holds every algorithm and every sampler."""
    methods = {kind: method(size, kind, accepted) for kind, accepted in kinds["algorithm"].items()}
    methods |= {kind: sampled(kind, size) for kind in kinds["sampler"]}
    if "timing" in verb:
        methods = {kind: methods[kind] for kind in ("uniform", "full", "fedbuff")}
    path = bench.scratch / f"{verb} {size}.yaml"
    path.write_text(json.dumps(study(size, methods, 10, target={"train_loss": 1.8})))
    return "measure:command", {"arguments": [*verb.split(), path, *["--out", path.with_suffix("")] * (verb != "check")]}


def cases(bench: Bench, prepare: Callable[..., Found]) -> dict[str, tuple[str, Case]]:
    """Each case's name, with what grows in it. Inputs are made in the process `prepare`, which is not measured."""
    kinds, write, fleet = prepare("inputs:kinds"), partial(prepare, "inputs:write"), "fleet and cohort"

    @cache
    def folder(size: float) -> str:
        methods = {"a": method(3), "b": method(3, sampler="weighted"), "c": method(3, over_selection=1.3)}
        groups = [FLEET | {"name": name, "share": 0.5, "dropout": {"probability": 0.05}} for name in ("x", "y")]
        scenario = study(3, methods, max(4, round(50 * size)), seeds=2, fleet=groups, target={"train_loss": 1.9})
        prepare("measure:many_seeds", scenario=scenario, out=f"results-{size}", copies=15)
        return f"results-{size}"

    def on_folder(verb: str, size: float) -> Call:
        return "measure:command", {"arguments": [verb, folder(size)]}

    return {
        **{f"algorithm {kind}": (fleet, partial(algorithm, kind, keys)) for kind, keys in kinds["algorithm"].items()},
        **{f"sampler {kind}": (fleet, partial(sampler, kind)) for kind in kinds["sampler"]},
        **{f"model {kind}": (fleet, partial(model, kind)) for kind in kinds["model"]},
        **{
            f"data {kind}": ("same" if kind == "digits" else "rows", partial(data, write, kind))
            for kind in kinds["data"]
        },
        **{f"trace {name}": ("records", partial(trace, write, name)) for name in TRACES},
        **{f"analysis `{call}`": ("rounds", partial(analysis, folder, f"results.{call}")) for call in ANALYSES},
        "analysis `write_report`": ("rounds", partial(analysis, folder, "write_report(results)")),
        **{
            f"command `{verb}`": (fleet, partial(command, bench, kinds, verb))
            for verb in ("check", "run", "run --timing-only")
        },
        **{f"command `{verb}`": ("rounds", partial(on_folder, verb)) for verb in ("report", "export")},
    }


def _row(bench: Bench, name: str, grows: str, case: Case) -> Iterator[list[str]]:
    calls = [case(size) for size in bench.size((0.1, 1, 10), (0.04, 0.05, 0.5))]
    with bench.process() as measure:
        # The small size goes once more beforehand, to take the imports. A command pays for its own.
        warm_up = calls[:1] * (not name.startswith("command"))
        *_, small, usual, large = (measure(function, **arguments) for function, arguments in warm_up + calls)
    seconds = [
        f"{found['seconds']:.2g}" if found["seconds"] < 10 else figure(found["seconds"])
        for found in (small, usual, large)
    ]
    memory = f"{figure(usual['megabytes'])}, {figure(large['megabytes'])}"
    yield [name, grows, *seconds, f"{large['seconds'] / usual['seconds']:.1f}x", memory]


def run(bench: Bench) -> None:
    print_head("On one core; growth above 10x is faster than the job's", COLUMNS)
    with bench.process() as prepare:
        for name, (grows, case) in cases(bench, prepare).items():
            if bench.wants(name):
                bench.rows(name, _row(bench, name, grows, case), len(COLUMNS))
