"""One point of a study, checked against its data and ready to run."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from fedsim_des.algorithms.algorithm import Algorithm
from fedsim_des.core.errors import InputError, unknown
from fedsim_des.core.files import preload
from fedsim_des.core.layout import Layout
from fedsim_des.core.operations import Operations
from fedsim_des.core.options import plain
from fedsim_des.core.target import should_rise, split_percentile
from fedsim_des.federation.budget import Costs
from fedsim_des.federation.personal import travelling
from fedsim_des.federation.pipeline import Pipeline
from fedsim_des.federation.setting import Setting
from fedsim_des.problems.instance import Instance
from fedsim_des.problems.metrics import BUILT_IN
from fedsim_des.problems.operations import count_operations
from fedsim_des.problems.sources.base import Stored
from fedsim_des.scenario.loading import Point
from fedsim_des.scenario.schema import Scenario
from fedsim_des.world.fleet import LINKS, Fleet

SECANTS = ("smoothness", "delegate_dissimilarity", "dissimilarity")
"""L_1, Delta_1 and delta of Jiang, Rodomanov and Stich, with the first client that holds data as f_1."""
REPORTED = ("train_loss", "test_loss", "test_accuracy")
"""The metrics that are kept by default of methods that bring their own."""
LIGHT_MODEL = 25_000
"""Up to this many parameters, a call's overhead outweighs its arithmetic, so several seeds train together."""
_OWN_METRICS = (
    "'{}' trains its own model on its own data, and its metrics are those that it reports: "
    "it compares with the other methods only as far as these match `problem`"
)


@dataclass(frozen=True)
class Setup:
    values: dict[str, Any]
    scenario: Scenario
    setting: Setting
    metrics: tuple[str, ...]
    """Those that are evaluated."""
    known_metrics: tuple[str, ...]
    data_bytes: int
    client_columns: tuple[str, ...]
    """Those of the clients table that depend on the scenario."""
    names: dict[str, list[Any] | None]
    """The first seed's `class_names` and `feature_names`."""
    notes: tuple[str, ...]
    operations: Operations | None = None
    """The model's, if some group's compute follows it."""
    base_name: str | None = None
    """A hash of the model's frozen parameters, if it has any."""
    base_bytes: int = 0

    @property
    def light(self) -> bool:
        return self.setting.timing_only or self.setting.layout.size <= LIGHT_MODEL

    @property
    def data_per_seed(self) -> bool:
        """Whether each seed has arrays of its own, rather than indices into shared ones."""
        problem = self.scenario.problem
        return self.scenario.instance == "per_seed" and problem is not None and problem.data.per_seed

    def instance_seed(self, seed: int) -> int:
        return seed if self.scenario.instance == "per_seed" else self.scenario.instance

    def instance(self, seed: int) -> Instance | None:
        problem = self.scenario.problem
        return problem.instance(self.setting.clients, self.instance_seed(seed)) if problem else None

    def fleet(self, seed: int) -> Fleet:
        return _fleet(self.scenario, self.setting.clients, self.instance_seed(seed), self.operations)

    def portable(self) -> "Setup":
        """The same, needing no file."""
        setting = replace(self.setting, costs=preload(self.setting.costs))
        return replace(self, scenario=preload(self.scenario), setting=setting)

    def check_method(self, method: Algorithm) -> None:
        scenario = self.scenario
        method.check(self.setting)
        if method.self_contained and any(group.attack for group in scenario.fleet):
            raise InputError("this method runs its own clients, which the fleet's `attack` cannot change")
        shared = self._check_client_models(method)
        Pipeline(method.seams(), method.setting_for(shared), seed=0)
        if self.setting.timing_only and method.reads_numbers():
            described = " with sampler ".join(filter(None, itertools.islice(method.describe().values(), 2)))
            raise InputError(f"{described} makes choices that depend on training, so it cannot run timing-only")
        priced = scenario.costs is not None or scenario.stop.cost is not None
        if priced and method.contacts_everyone() and self.setting.costs.capacity is None:
            raise InputError(
                "this method contacts every client, so its cost depends on how many one contact can reach: "
                "set `costs.capacity` to a number or to `unlimited`"
            )

    def _check_client_models(self, method: Algorithm) -> Setting:
        """Gives the setting of what travels."""
        seams, problem = method.seams(), self.scenario.problem
        key = "personal" if method.personal else "fine_tune" if seams.fine_tune else "algorithm"
        if seams.has_client_models and problem:
            if problem.data.kind == "quadratic":
                raise InputError("`quadratic` data has one minimiser for all, and no model for each client", (key,))
            if single := [name for name in self.metrics if name in ("objective", "grad_norm", *SECANTS)]:
                raise InputError(f"{single[0]} is a metric of one model, and here each client has its own", (key,))
        elif seams.personal and not method.is_baseline:
            raise InputError("`personal` needs a `problem`, whose model has the names", (key,))
        shared = travelling(self.setting, seams.personal)
        if not (shared.layout.size or method.is_baseline):
            raise InputError("no parameter is left to share: for that, use `algorithm: local_only`", (key,))
        return shared


def prepare(point: Point, timing_only: bool) -> Setup:
    """Check all that validation alone cannot, on the first seed's data and fleet."""
    scenario, problem = point.scenario, point.scenario.problem
    with point.origin.located():
        clients = _count_clients(scenario)
        seed = scenario.seeds[0] if scenario.instance == "per_seed" else scenario.instance
        operations = _operations(scenario, clients, seed)
        fleet = _fleet(scenario, clients, seed, operations)
        fleet.check(scenario.server)
        timed_clients = _timed_clients(scenario, fleet)
        all_own = len(point.self_contained) == len(point.methods)
        _check_stop(scenario, fleet, timed_clients, timing_only, ends_by_itself=all_own)
        known: tuple[str, ...] = ()
        instance = None
        if problem is None:
            if all_own:
                _check_real_sizes(scenario)
            else:
                _check_without_problem(scenario, fleet, timing_only)
            layout, data_bytes = Layout({"weight": (max(1, round((scenario.payload or 4e6) / 4)),)}, 4), 0
        else:
            instance = problem.instance(clients, seed)
            problem.check(instance)
            layout, data_bytes = problem.layout(instance), instance.nbytes
            known = (*problem.metric_names(instance, unlisted=True), *SECANTS)
            known = _with_percentiles(scenario, known, instance)
        if all_own:
            known = _reported(scenario)
        metrics = _metrics(scenario, known) if known else ()
    setting = Setting(
        clients=clients,
        costs=scenario.costs or Costs(),
        stop=scenario.stop,
        server=scenario.server,
        payload=float(scenario.payload or layout.bytes),
        layout=layout,
        has_power=fleet.has_power,
        has_price=fleet.has_price,
        timed_clients=timed_clients,
        loses_clients=any(group.availability or group.dropout for group in scenario.fleet),
        loses_slow_jobs=any(g.availability or (g.dropout and g.dropout.mean_time_to_failure) for g in scenario.fleet),
        shares_links=bool(fleet.shares_links or scenario.server.ingress or scenario.server.egress),
        has_data=problem is not None,
        timing_only=timing_only,
        edges=fleet.cells + sum(part.group.cell is None for part in fleet.parts),
        sized=bool(not timing_only or problem or scenario.payload),
    )
    named = instance and problem and instance.client_names and isinstance(problem.data, Stored)
    columns = (*["name"] * bool(named), *(name for name in fleet.columns() if name != "group"))
    names = {key: _listed(getattr(instance, key, None)) for key in ("class_names", "feature_names")}
    metrics = () if timing_only else metrics
    notes = (*fleet.notes, *(_OWN_METRICS.format(name) for name in point.self_contained if not all_own))
    template = problem.template(instance) if problem and instance and not timing_only else None
    base = (template.base_name, template.base_bytes) if template else ()
    return Setup(point.values, scenario, setting, metrics, known, data_bytes, columns, names, notes, operations, *base)


def _listed(names: Sequence[Any] | None) -> list[Any] | None:
    """A range stands for classes that have only their numbers, such as millions of tokens."""
    return None if names is None or isinstance(names, range) else list(names)


def _operations(scenario: Scenario, clients: int, seed: int) -> Operations | None:
    """Counting imports torch, so it is done only for a fleet that needs it."""
    if not ((problem := scenario.problem) and any(group.follows_model for group in scenario.fleet)):
        return None
    instance = problem.instance(clients, seed)
    problem.check(instance)
    return count_operations(problem, instance)


def _fleet(scenario: Scenario, clients: int, seed: int, operations: Operations | None) -> Fleet:
    """The names take an instance to find. Only traces use them, and generated clients have none."""
    problem, names = scenario.problem, None
    if (
        problem
        and isinstance(problem.data, Stored)
        and (scenario.server.reads_traces() or any(group.reads_traces() for group in scenario.fleet))
    ):
        names = problem.instance(clients, seed).client_names
    return Fleet(scenario.fleet, clients, seed, names, operations)


def _count_clients(scenario: Scenario) -> int:
    counts = [group.count for group in scenario.fleet]
    clients = scenario.clients or (scenario.problem and scenario.problem.natural_clients())
    if not clients and not all(counts):
        raise InputError("the key 'clients' is missing: how many are in the fleet?")
    return clients or sum(filter(None, counts))


def _timed_clients(scenario: Scenario, fleet: Fleet) -> int:
    server = scenario.server
    if server.aggregation_time or server.ingress or server.egress:
        return fleet.clients
    return fleet.timed_clients()


def _check_stop(scenario: Scenario, fleet: Fleet, timed_clients: int, timing_only: bool, ends_by_itself: bool) -> None:
    stop = scenario.stop
    budgets = stop.budgets()
    if not (budgets or ends_by_itself or (stop.at_target and not timing_only)):
        raise InputError("no stop rule: give `stop` a budget such as `{rounds: 100}` or `{time: 10min}`", ("stop",))
    if stop.at_target and scenario.target is None:
        raise InputError("there is no `target` to stop at", ("stop", "at_target"))
    powered = fleet.has_power or scenario.server.power is not None
    for budget, priced, key in (("energy", powered, "power"), ("money", fleet.has_price, "price")):
        if budget in budgets and not priced:
            raise InputError(f"this budget needs `{key}` in the fleet", ("stop", budget))
    if set(budgets) == {"time"} and not timed_clients:
        message = "the fleet has no delays, so the clock never moves: give it some, or stop after `rounds`"
        raise InputError(message, ("stop", "time"))


def _check_without_problem(scenario: Scenario, fleet: Fleet, timing_only: bool) -> None:
    if not timing_only:
        raise InputError("the key 'problem' is missing; only a timing-only run can do without one")
    sized = fleet.needs_payload or scenario.server.ingress or scenario.server.egress or scenario.stop.bytes
    if scenario.payload is None and sized:
        raise InputError("transfers need a size: give a `payload`, or a `problem` whose model sets it")


def _check_real_sizes(scenario: Scenario) -> None:
    """For methods whose messages have sizes of their own."""
    timed = (not group.is_rate(link) and getattr(group, link) != 0 for group in scenario.fleet for link in LINKS)
    if scenario.payload is None and any(timed):
        raise InputError("a link is given as a duration: give it as a rate, or the `payload` that takes so long")


def _reported(scenario: Scenario) -> tuple[str, ...]:
    """Only a run shows which metrics such a method has, so any name that starts as theirs do is taken."""
    asked = (*(scenario.evaluate.metrics or ()), scenario.target and scenario.target.metric, scenario.tune.criterion)
    splits = ("train_", "validation_", "test_", "query_")
    return (*REPORTED, *(name for name in asked if name and name.startswith(splits) and name not in REPORTED))


def _with_percentiles(scenario: Scenario, known: tuple[str, ...], instance: Instance) -> tuple[str, ...]:
    """Adds the percentiles over clients that the scenario names, and for tuning a test one's on the validation rows."""
    target = scenario.target.metric if scenario.target else ""
    twin = target.replace("test_", "validation_", 1)
    own = scenario.problem.own_metrics if scenario.problem else {}
    names = []
    for name in dict.fromkeys((*known, *(scenario.evaluate.metrics or ()), target, twin, scenario.tune.criterion)):
        if name and (found := split_percentile(name)) and name.partition("_")[2] not in own:
            if found[0] in known and found[0] not in ("objective", "grad_norm", *SECANTS):
                names += [name] * (instance.task != "quadratic")
        elif name in known:
            names.append(name)
    return tuple(names)


def _metrics(scenario: Scenario, known: tuple[str, ...]) -> tuple[str, ...]:
    asked, target = scenario.evaluate.metrics, scenario.target
    wanted: dict[str, tuple] = {name: ("evaluate", "metrics", index) for index, name in enumerate(asked or ())}
    if asked is None:
        unlisted = BUILT_IN.keys() - scenario.problem.metrics.keys() if scenario.problem else set()
        listed = [name for name in known if name.partition("_")[2] not in unlisted]
        wanted = {name: () for name in listed if name == "train_loss" or name.startswith(("test_", "validation_"))}
    if target:
        wanted[target.metric] = ("target", target.metric)
    for name, key in wanted.items():
        if name not in known:
            split = name.partition("_")[0]
            missing = split in ("test", "validation") and f"{split}_loss" not in known
            advice = f"there is no {split} data: set `problem.{split}_fraction`"
            raise InputError(advice if missing else unknown("metric", name, known), key)
    if target and should_rise(target.metric, target) is None:
        raise InputError("say whether higher is better for this metric, with `above: true` or `false`", ("target",))
    return tuple(map(plain, wanted))
