"""Each workload beside a plain PyTorch loop, pfl and FedJAX."""

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.harness import Bench, Entrant, Found, figure, print_head, print_row
from benchmarks.workloads import WORKLOADS, scenario

PEERS = {"plain loop": None, "pfl": "pfl", "FedJAX": "fedjax"}
BY_HAND = "bare JAX"


class Contest(NamedTuple):
    targets: dict[int, float]
    """For each number of seeds, the speed-up over the fastest peer."""
    scored_round: int


CONTESTS = {
    "logistic-small": Contest({1: 10, 50: 13}, 10),
    "logistic-wide": Contest({1: 3}, 10),
    "mlp": Contest({1: 1.5}, 6),
    "lenet": Contest({1: 2.5}, 3),
    "logistic-odd": Contest({1: 10}, 10),
    "logistic-wide-1000-rows": Contest({1: 3}, 10),
    "mlp-odd": Contest({1: 1.5}, 6),
    "mlp-1000-rows": Contest({1: 1.5}, 6),
}


def run(bench: Bench) -> None:
    gflops, others = bench.once("measure:peak")["gflops"], [*PEERS, BY_HAND]
    columns = ["workload", "fedsim-des", *others, "against the fastest peer", "target", "met", "of the limit"]
    print_head("Microseconds for a local step, on one core", columns)
    raced: dict[str, dict[str, Found]] = {}
    for name in filter(bench.wants, CONTESTS):
        bench.rows(name, _contest(bench, name, gflops, raced), len(columns))
    versions = dict.fromkeys(each.get("version") for found in raced.values() for each in found.values())
    print(f"\nThe limit is this core's {gflops:.0f} GFLOP/s. Peers: {'; '.join(filter(None, versions))}.")
    print("They run seeds one after another, so their time for a step does not depend on how many there are.")
    print(f"The column '{BY_HAND}' is no simulator and no peer: each job of a dense model, compiled as one `lax.scan`.")
    if missing := [peer for peer, python in bench.pythons.items() if not python.exists()]:
        print(f"Skipped: {', '.join(missing)}. `make peers` installs them.")
    print_head("Training loss, from the same data and first model", ["workload", "rounds", "fedsim-des", *others])
    for name, found in raced.items():
        losses = [f"{found[each]['loss']:.3f}" if each in found else "skipped" for each in ("1", *others)]
        print_row([name, str(bench.size(CONTESTS[name].scored_round, 1)), *losses])


def _contest(bench: Bench, name: str, gflops: float, raced: dict[str, dict[str, Found]]) -> Iterator[list[str]]:
    targets, scored_round = CONTESTS[name]
    bench.once("workloads:write_start", name=name)
    entrants = {
        str(seeds): Entrant("measure:train", {"scenario": scenario(name, bench.scratch, seeds=seeds)})
        for seeds in targets
    }
    entrants["plain loop"] = Entrant("trainers.plain:train", {"name": name})
    for label, peer in PEERS.items():
        if peer and bench.pythons[peer].exists():
            entrants[label] = Entrant(f"trainers.with_{peer}:train", {"name": name}, bench.pythons[peer])
    if "FedJAX" in entrants and name != "lenet":
        entrants[BY_HAND] = Entrant(
            "trainers.with_fedjax:train", {"name": name, "by_hand": True}, bench.pythons["fedjax"]
        )
    found = raced[name] = bench.race(entrants, 1.2, {"rounds": bench.size(scored_round, 1), "score": True})
    times = {label: each["microseconds"] for label, each in found.items()}
    others = [figure(times[label]) if label in times else "skipped" for label in (*PEERS, BY_HAND)]
    for seeds, target in targets.items():
        ours = times[str(seeds)]
        ratio = min(times[label] for label in PEERS if label in times) / ours
        met = "no" if ratio < target else "yes" if PEERS.keys() <= times.keys() else "unknown"
        limit = WORKLOADS[name].flops / gflops / 1e3
        label = name if seeds == 1 else f"{name}, {seeds} seeds"
        yield [label, figure(ours), *others, f"{figure(ratio)}x", f"{target:g}x", met, f"{limit / ours:.0%}"]
