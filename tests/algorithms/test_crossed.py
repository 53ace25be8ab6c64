"""Every algorithm and sampler, crossed with every key of `fleet` and `server`.

The methods and keys come from the schema. A new key or kind fails `test_no_key_is_left_out` until it has a value here.
"""

import json
import random
from contextlib import suppress
from typing import get_args

import pytest

import fedsim_des as fd
from fedsim_des.core.errors import InputError
from fedsim_des.core.options import Component, Options
from fedsim_des.scenario.loading import load
from fedsim_des.scenario.messages import LocatedError
from fedsim_des.scenario.methods import build_method
from fedsim_des.study.planning.study import Study
from fedsim_des.testing import DEFAULTS, STUDY, Contract, ContractError
from fedsim_des.world.groups import Group, Server
from fedsim_des.world.profiles import Profile

SCENARIOS = 8
"""For each method."""
CLIENTS = STUDY["clients"]

SPREAD = {"kind": "exponential", "mean": "50ms"}
FLAKY = {"kind": "markov", "values": ["12kB/s", "0kB/s"], "dwell": ["400ms", "100ms"]}
KERNELS = ("matmul", "convolution", "depthwise", "elementwise")
FLEET = {
    "name": ["some"],
    "count": [1, 5],
    "share": [0.5],
    "compute": ["50ms", "20ms/step", "2ms/sample", SPREAD, SPREAD | {"per": "job"}, "100kFLOP/s"],
    "device": ["raspberry-pi-4", {"name": "raspberry-pi-4", "call": "1ms"} | dict.fromkeys(KERNELS, "1MFLOP/s")],
    "download": ["30ms", "20kB/s", {"kind": "diurnal", "period": "1s", "base": "20kB/s"}],
    "upload": [SPREAD, "8kB/s", {"kind": "steps", "points": [[0, "8kB/s"], [0.2, "0kB/s"], [0.5, "4kB/s"]]}],
    "latency": ["10ms", SPREAD],
    "overhead": ["40ms", SPREAD],
    "transport": [
        "ideal",
        {"kind": "tcp", "congestion": "cubic", "connection": "new", "tls": True, "loss": 0.02},
        {"kind": "tcp", "congestion": "bbr", "connection": "kept", "window": "16kB"},
    ],
    "speed": [
        0.2,
        {"kind": "markov", "dwell": "200ms"},
        {"kind": "drift", "timescale": "1s"},
        {"kind": "steps", "points": [[0, 1], [0.3, 0]]},
    ],
    "cell": [
        {"clients": 2, "ingress": "6kB/s", "egress": "25kB/s", "aggregation_time": "30ms"},
        {"backhaul": {"download": "15kB/s", "upload": {"kind": "uniform", "low": "5kB/s", "high": "9kB/s"}}},
        {"clients": 3, "ingress": FLAKY, "backhaul": {"latency": "15ms"}},
        {"clients": 1, "backhaul": {"download": {"kind": "steps", "points": [[0, "20kB/s"], [0.6, "0kB/s"]]}}},
    ],
    "stragglers": [{"probability": 0.3, "slowdown": 20}],
    "dropout": [{"probability": 0.4}, {"mean_time_to_failure": "300ms"}],
    "availability": [
        {"kind": "markov", "mean_online": "1s", "mean_offline": "500ms"},
        {"kind": "diurnal", "period": "3s", "share": 0.6},
        {"kind": "windows", "online": [[0, "300ms"]]},
        {"kind": "windows", "online": [["200ms", "1s"]], "period": "1s"},
    ],
    "power": [{"compute": "2W", "download": "1W", "upload": "3W"}, {"compute": "2W", "idle": "0.5W"}],
    "price": [{"per_byte": "0.09/GB", "per_second": "0.5/h"}],
    "attack": ["label_flip", {"kind": "sign_flip", "scale": 0.5}, {"kind": "noise", "scale": 1}, "little_is_enough"],
}
SERVER = {
    "ingress": ["10kB/s", FLAKY],
    "egress": ["30kB/s", {"kind": "diurnal", "period": "1s", "base": "30kB/s"}],
    "aggregation_time": ["50ms", "1s"],
    "detect_after": ["50ms", "2s"],
    "power": ["100W"],
}
NEEDS_A_FILE = {"trace"}
EXCLUDES = {"share": "count"}

OPTIONS = {
    "edge_rounds": [1, 3],
    "server_deadline": ["600ms"],
    "server_combine": ["median"],
    "backhaul_compression": ["top_k"],
    "backhaul_download_compression": ["top_k", "cast"],
    "deadline": ["200ms", {"kind": "quantile"}],
    "over_selection": [1.3],
    "late": ["finish"],
    "quorum": [2],
    "compression": ["top_k", "quantize", "cast"],
    "download_compression": [{"kind": "top_k", "fraction": 0.3}, "cast"],
    "start": ["cheap"],
}
"""A method takes each of these now and then, if it has the key."""
SEAMS = {
    "combine": ["median", "trimmed_mean", {"kind": "krum", "keep": "auto"}, "geometric_median", "centered_clip"],
    "privacy": [{"clip": 1, "noise": 0.01}],
    "secure_aggregation": [{}],
    "personal": ["*.bias", ["*.weight"]],
    "fine_tune": [{"steps": 1}],
}
"""And these, unless it refuses them beside its other options."""
ROUNDS_ONLY = {"poisson"}
SAMPLER_OPTIONS = {"fixed": {"probabilities": list(range(1, CLIENTS + 1))}}
STOPS = [{"rounds": 8}, {"rounds": 8, "time": "1s"}, {"rounds": 8, "cost": 40}, {"rounds": 8, "bytes": "15kB"}]


def built_in(family):
    return [kind for kind, code in family.kinds.items() if code.__module__.startswith("fedsim_des.")]


def classes_in(annotation):
    own = [annotation] if isinstance(annotation, type) and issubclass(annotation, Options) else []
    return own + [found for inner in get_args(annotation) for found in classes_in(inner)]


def left_out(options, values, path):
    """The keys of a block, and the kinds and keys of the blocks inside it, that none of `values` sets."""
    for key, field in options.model_fields.items():
        given = [value[key] for value in values if isinstance(value, dict) and key in value]
        if not given:
            yield f"{path}.{key}"
        for inner in classes_in(field.annotation):
            if not issubclass(inner, Component):
                yield from left_out(inner, given, f"{path}.{key}")
            else:
                yield from (f"{path}.{key}: {kind}" for kind in kinds_left_out(inner, given))


def kinds_left_out(family, values):
    named = {value.get("kind") if isinstance(value, dict) else value for value in values}
    return set(built_in(family)) - named - NEEDS_A_FILE


def each_value(table):
    return [{key: value} for key, values in table.items() for value in values]


def test_no_key_is_left_out():
    assert not [*left_out(Group, each_value(FLEET), "fleet"), *left_out(Server, each_value(SERVER), "server")]
    assert not kinds_left_out(Profile, FLEET["speed"] + FLEET["download"] + FLEET["upload"])


def test_a_key_or_kind_with_no_value_is_named():
    values = each_value(FLEET | {"latency": [], "dropout": [{"probability": 0.1}], "availability": ["markov"]})
    expected = {"fleet.latency", "fleet.dropout.mean_time_to_failure", "fleet.availability: windows"}
    assert set(left_out(Group, values, "fleet")) == expected | {"fleet.availability: diurnal"}


def deal(rng, options, table):
    """A block for each scenario. Every value is in one at least, and every key in about half."""
    blocks = [{} for _ in range(SCENARIOS)]
    for key in options.model_fields:
        values = table.get(key, [])
        free = [block for block in blocks if EXCLUDES.get(key) not in block]
        count = min(len(free), max(len(values), SCENARIOS // 2)) if values else 0
        for index, block in enumerate(rng.sample(free, count)):
            block[key] = values[index % len(values)]
    return blocks


def method_of(rng, algorithm, sampler):
    kind = fd.Algorithm.kinds[algorithm]
    own = {key: rng.choice(values) for key, values in OPTIONS.items() if key in kind.model_fields}
    own = {key: value for key, value in own.items() if rng.random() < 0.3}
    if sampler:
        own["sampler"] = {"kind": sampler, **SAMPLER_OPTIONS.get(sampler, {})}
    if sampler == "adaptive" and "concurrency" in kind.model_fields:
        own["sampler"]["pilot"] = "none"
    if sampler == "full":
        own = {key: value for key, value in own.items() if key != "over_selection"}
        own |= {"concurrency": CLIENTS} if "concurrency" in kind.model_fields else {}
    taken = {key: value for key, value in DEFAULTS.items() if key in kind.model_fields}
    method = {"algorithm": algorithm, **{k: v for k, v in taken.items() if kind.inherits(k, own, taken)}, **own}
    for key, values in SEAMS.items():
        if rng.random() < 0.3:
            with suppress(InputError):
                more = method | {key: rng.choice(values)} | ({"buffer": 3} if "buffer" in method else {})
                Study.of(load(STUDY | {"methods": {"m": more}}))
                method = more
    return method


def scenarios(rng):
    """Two groups, of which the second takes the rest, or the first alone."""
    rests = deal(rng, Group, {key: values for key, values in FLEET.items() if key not in ("name", "count", "share")})
    for group, rest, server in zip(deal(rng, Group, FLEET), rests, deal(rng, Server, SERVER), strict=True):
        partition = rng.choice(["iid", {"kind": "dirichlet", "alpha": 0.1}])
        yield STUDY | {
            "problem": STUDY["problem"] | {"partition": partition},
            "fleet": [group, rest] if {"count", "share"} & set(group) else [group],
            "server": server,
            "stop": rng.choice(STOPS),
        }


def cross(algorithm, sampler, seed=0):
    rng, crossed = random.Random(f"{algorithm} {sampler} {seed}"), set()
    for study in scenarios(rng):
        method = method_of(rng, algorithm, sampler)
        keys = {*study["fleet"][0], *(f"server.{key}" for key in study["server"])}
        try:
            contract = Contract(build_method(method), study, None, None)
            ways = [{}, {"resumed": True}, {"timing_only": not contract.method.reads_numbers()}]
            contract.run(seeds=(rng.randrange(100),), endings=("budget", "stalled"), **rng.choice(ways)).check_tables()
        except LocatedError:
            raise  # The scenario itself is wrong, whatever the method.
        except InputError as refusal:
            keys = {key for key in keys if key.removeprefix("server.") in f"{refusal.key} {refusal}"}
        except ContractError as error:
            pytest.fail(f"{error}\n{json.dumps(study | {'methods': {'m': method}})}", pytrace=False)
        crossed |= keys
    assert crossed == {*Group.model_fields, *(f"server.{key}" for key in Server.model_fields)}


@pytest.mark.parametrize("algorithm", [k for k in built_in(fd.Algorithm) if not fd.Algorithm.kinds[k].is_baseline])
def test_every_algorithm(algorithm):
    cross(algorithm, None)


@pytest.mark.parametrize(
    ("algorithm", "sampler"),
    [("fedavg", kind) for kind in built_in(fd.Sampler)]
    + [("fedbuff", kind) for kind in built_in(fd.Sampler) if kind not in ROUNDS_ONLY],
)
def test_every_sampler(algorithm, sampler):
    cross(algorithm, sampler)
