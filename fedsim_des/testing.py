"""The promises that every algorithm, sampler, channel and combiner keeps, checked on small studies in memory.

from fedsim_des.testing import check_algorithm, check_sampler

check_algorithm(MyMethod, cohort=4)
check_sampler(MySampler)
"""

import copy
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fedsim_des.algorithms.algorithm import Algorithm
from fedsim_des.core.errors import InputWarning
from fedsim_des.core.layout import Layout
from fedsim_des.core.tables import BACKHAUL, COLUMNS
from fedsim_des.core.work import Vector
from fedsim_des.federation.channels import Channel
from fedsim_des.federation.compression import Compression
from fedsim_des.federation.messages import Message
from fedsim_des.scenario.editing import merge
from fedsim_des.scenario.loading import load
from fedsim_des.scenario.methods import build_method
from fedsim_des.study.executing.driver import Driver
from fedsim_des.study.planning.setup import prepare
from fedsim_des.study.storing import checkpoint

SEEDS = (0, 1)
DEFAULTS = {"cohort": 3, "concurrency": 3, "buffer": 2, "local_steps": 2, "batch_size": 8, "lr": 0.02}
"""The options that an algorithm gets if it takes them and the caller gives no others."""
STUDY = {
    "clients": 12,
    "problem": {
        "data": {"kind": "synthetic", "samples": 480, "features": 5, "classes": 4},
        # A seeded start, as a model at zero would hide an update that is mistaken for the weights.
        "model": {"kind": "mlp", "hidden": [6]},
        "dtype": "float64",
    },
    "fleet": {"compute": {"kind": "lognormal", "median": "20ms/step", "sigma": 0.5}, "upload": "8kB/s"},
    "costs": {"arbitrary": 5, "random": 2, "delegate": 1, "capacity": 4},
    "stop": {"rounds": 12},
    "evaluate": {"every": 3, "metrics": ["train_loss"]},
}
ROUGH = {
    "problem": {"partition": {"kind": "dirichlet", "alpha": 0.1}},
    "fleet": {
        "availability": {"kind": "markov", "mean_online": "5s", "mean_offline": "2s"},
        "dropout": {"probability": 0.5},
        "stragglers": {"probability": 0.2, "slowdown": 3},
    },
    "server": {"ingress": "16kB/s", "egress": "100kB/s", "aggregation_time": "100ms", "detect_after": "20ms"},
}
"""Laid over `STUDY`: some clients are empty, all go offline, drop jobs and straggle, and the server is slow."""
_TIMELINE = ("jobs", "contacts")


class ContractError(AssertionError):
    """A method broke a promise."""


def check_algorithm(
    algorithm: Any,
    *,
    contacts: Mapping[str, int] | None = None,
    vectors: tuple[float, float] | None = None,
    scenario: Mapping[str, Any] | None = None,
    **options: Any,
) -> None:
    """Raise `ContractError`, naming every broken promise. `algorithm` is a class, a name, or an instance.

    `contacts`, such as `{"random": 1}`, declares a round's contacts by strategy, and `vectors` the model-sized
    vectors that all its jobs move down and up; both are held against the last round. `scenario` is laid over `STUDY`,
    as by `extends`. Further keywords are the algorithm's options.
    """
    contract = Contract(_build(algorithm, options), merge(STUDY, scenario or {}), contacts, vectors)
    broken = []
    for promise in PROMISES:
        try:
            promise(contract)
        except ContractError as error:
            broken.append(f"- {promise.__doc__} Found: {error}")
            if promise is Contract.learns and "Traceback" in str(error):
                break  # Every other promise would only repeat the crash.
    if broken:
        raise ContractError("\n".join(["the method breaks these promises:", *broken]))


def check_sampler(sampler: Any, *, scenario: Mapping[str, Any] | None = None, **options: Any) -> None:
    """`check_algorithm` on FedAvg with this sampler: a class, a name or an instance. Keywords are its options."""
    check_algorithm("fedavg", scenario=scenario, sampler={"kind": sampler, **options} if options else sampler)


def check_channel(channel: Any, *, scenario: Mapping[str, Any] | None = None, **options: Any) -> None:
    """Check a channel alone, and on the uploads and downloads of FedAvg under a deadline and of FedBuff."""
    built = Channel.model_validate({"kind": channel, **options} if options else channel)
    message = Message(
        {"update": np.linspace(-1, 2, 12)}, np.ones(2), Layout({"weight": (3, 4)}, 8, {"mean": (2,)}, 16), 0
    )
    before = copy.deepcopy(message)
    built.apply(message, {}, np.random.default_rng(0))
    same = np.array_equal(message.vectors["update"], before.vectors["update"]) and np.all(message.buffers == 1)
    _expect(same, "the channel changed its message in place; the sender still needs it")
    _check_in_methods(scenario, compression=built, download_compression=built)


def check_combiner(combiner: Any, *, scenario: Mapping[str, Any] | None = None, **options: Any) -> None:
    """Check a combiner in FedAvg under a deadline and in FedBuff."""
    _check_in_methods(scenario, combine={"kind": combiner, **options} if options else combiner)


def _check_in_methods(scenario: Mapping[str, Any] | None, **seams: Any) -> None:
    check_algorithm("fedavg", scenario=scenario, deadline="quantile", **seams)
    check_algorithm("fedbuff", scenario=scenario, buffer=3, **seams)


def _build(algorithm: Any, options: dict[str, Any]) -> Algorithm:
    if isinstance(algorithm, Algorithm):
        return _changed(algorithm, options)
    kind = Algorithm.find(algorithm)
    taken = {key: value for key, value in DEFAULTS.items() if key in kind.model_fields}
    inherited = {key: value for key, value in taken.items() if kind.inherits(key, options, taken)}
    return build_method({"algorithm": kind, **inherited, **options})


def _changed(method: Algorithm, options: dict[str, Any]) -> Algorithm:
    return type(method).model_validate({key: getattr(method, key) for key in method.model_fields_set} | options)


@dataclass
class Outcome:
    tables: dict[str, pd.DataFrame]
    models: list[Vector]
    first_models: list[Vector]
    payload: float

    def of_seed(self, seed: int) -> dict[str, pd.DataFrame]:
        return {name: table[table["seed"] == seed].reset_index(drop=True) for name, table in self.tables.items()}

    def check_tables(self) -> None:
        """Raise `ContractError` unless each run's tables agree with each other and with the clock."""
        for seed in self.tables["runs"]["seed"]:
            _check_run(**self.of_seed(seed))


@dataclass
class Contract:
    method: Algorithm
    study: Mapping[str, Any]
    contacts: Mapping[str, int] | None
    vectors: tuple[float, float] | None

    @cached_property
    def calm(self) -> Outcome:
        return self.run()

    @cached_property
    def rough(self) -> Outcome:
        return self.run(ROUGH)

    def run(
        self,
        changes: Mapping[str, Any] | None = None,
        method: Algorithm | None = None,
        seeds: tuple[int, ...] = SEEDS,
        timing_only: bool = False,
        resumed: bool = False,
        endings: tuple[str, ...] = ("budget", "target"),
    ) -> Outcome:
        method = method or self.method
        with warnings.catch_warnings(action="ignore", category=InputWarning), np.errstate(all="ignore"):
            (point,) = load(merge(self.study, {**(changes or {}), "methods": {"unused": {}}}))
            setup = prepare(point, timing_only)
            setup.check_method(method)
            driver = Driver(setup, copy.deepcopy(method), seeds)
            extra, rows = driver.rows.extra, driver.rows.standard
            first = [run.simulation.model.x.copy() for run in driver.runs]
            while not driver.finished:
                driver.advance()
                if resumed:
                    saved = checkpoint.dumps([run.snapshot() for run in driver.runs])
                    driver = Driver(setup, copy.deepcopy(method), seeds)
                    driver.rows.standard, driver.rows.extra = rows, extra
                    for run, snapshot in zip(driver.runs, checkpoint.loads(saved), strict=True):
                        run.restore(snapshot)
        rows["runs"] = [run.row for run in driver.runs if run.row]
        columns = {name: ["seed", *COLUMNS[name]] for name in ("jobs", "contacts", "metrics", "runs")}
        columns["metrics"] += setup.metrics
        tables = {
            name: pd.DataFrame(sorted(rows[name], key=lambda row: row[0]), columns=names)
            for name, names in columns.items()
        }
        if blocks := extra[BACKHAUL]:
            tables[BACKHAUL] = pd.concat(map(pd.DataFrame, blocks)).sort_values(
                "seed", kind="stable", ignore_index=True
            )
        for status, reason in tables["runs"][["status", "reason"]].to_numpy():
            _expect(status in endings, f"a run ended as `{status}`: {reason}")
        return Outcome(tables, [run.simulation.model.x for run in driver.runs], first, setup.setting.payload)

    def learns(self) -> None:
        """It runs to its budget and lowers the loss."""
        losses = self.calm.tables["metrics"].groupby("seed")["train_loss"]
        first, last = losses.first().mean(), losses.last().mean()
        _expect(last < first, f"the loss went from {first:.4g} to {last:.4g}")

    def spends_as_declared(self) -> None:
        """Its contacts and bytes are as declared, and add up to its totals."""
        self.calm.check_tables()
        own = self.calm.of_seed(SEEDS[0])
        contacts, jobs, (run,) = own["contacts"], own["jobs"], own["runs"].to_dict("records")
        moved = jobs[["bytes_down", "bytes_up"]]
        made = contacts.loc[contacts["round"] == run["rounds"], "strategy"].value_counts().to_dict()
        _expect(self.contacts in (None, made), f"the last round's contacts were {made}")
        sent = (moved[jobs["round"] == run["rounds"]].sum() / self.calm.payload).tolist()
        _expect(self.vectors is None or np.allclose(sent, self.vectors), f"the last round's vectors were {sent}")
        named = jobs[jobs["contact"].isin(contacts.loc[contacts["strategy"] == "arbitrary", "contact"])]
        # Many edge rounds, each on a cohort, may happen to reach all.
        everyone = BACKHAUL not in own and (named.groupby("round")["client"].nunique() == self.study["clients"]).any()
        _expect(self.method.contacts_everyone() or not everyone, "it asked all, but `contacts_everyone` returns False")

    def repeats(self) -> None:
        """The same seed gives the same run: it draws from `fed.rng` alone, and keeps nothing outside its state."""
        _same_bits(self.calm, self.run())

    def batches(self) -> None:
        """A run alone equals the same run among others, to rounding."""
        alone = self.run(seeds=SEEDS[1:])
        _same_tables(alone.tables, self.calm.of_seed(SEEDS[1]), exact=False)
        _expect(np.allclose(alone.models[0], self.calm.models[1], rtol=1e-7, atol=1e-9), "the final models differ")

    def survives(self) -> None:
        """It carries on through dropouts, absences, empty clients and a slow server."""
        _expect((self.rough.tables["jobs"]["outcome"] == "used").any(), "it used no reply")
        self.rough.check_tables()

    def outlasts(self) -> None:
        """When half the clients leave for good, it carries on, or waits for them and ends as `stalled`."""
        leave = max(self.calm.tables["runs"]["time"].min() / 3, 1e-3)
        group = merge(self.study, {"fleet": {"count": None, "share": 0.5}})["fleet"]
        leavers = group | {"name": "leavers", "availability": {"kind": "windows", "online": [[0, float(leave)]]}}
        self.run({"fleet": [group, leavers]}, endings=("budget", "target", "stalled")).check_tables()

    def resumes(self) -> None:
        """Saved and restored after every step, it equals the unbroken run bit for bit."""
        try:
            _same_bits(self.rough, self.run(ROUGH, resumed=True))
        except checkpoint.UnsavableError as error:
            raise ContractError(f"its state holds {error}, which a checkpoint cannot") from None

    def stands_still(self) -> None:
        """A local rate of 0, if it takes one, leaves the model where it is. Only a channel may add noise."""
        seams = self.method.seams()
        if not all(isinstance(channel, Compression) for channel in (seams.down | seams.up).values()):
            return
        try:
            still = _changed(self.method, {"lr": 0})
        except ValueError:
            return
        outcome = self.run(method=still)
        _expect(np.allclose(outcome.models, outcome.first_models, rtol=0, atol=1e-9), "the model moved")

    def times_alike(self) -> None:
        """Unless it declares `reads_numbers`, a timing-only run has the same timeline."""
        if not self.method.reads_numbers():
            # What a combiner lets through depends on the numbers.
            timed, trained = (
                {name: run.tables[name].drop(columns="effective_weight", errors="ignore") for name in _TIMELINE}
                for run in (self.run(ROUGH, timing_only=True), self.rough)
            )
            _same_tables(timed, trained, exact=True)


PROMISES = (
    Contract.learns,
    Contract.spends_as_declared,
    Contract.repeats,
    Contract.batches,
    Contract.survives,
    Contract.outlasts,
    Contract.resumes,
    Contract.stands_still,
    Contract.times_alike,
)


def _expect(holds: Any, otherwise: str) -> None:
    if not holds:
        raise ContractError(otherwise)


def _check_run(
    jobs: pd.DataFrame,
    contacts: pd.DataFrame,
    metrics: pd.DataFrame,
    runs: pd.DataFrame,
    backhaul: pd.DataFrame | None = None,
) -> None:
    (run,) = runs.to_dict("records")

    def numbers(table: pd.DataFrame, *columns: str) -> Any:
        return np.array([table[column].to_numpy(float, na_value=np.nan) for column in columns])

    _expect(math.isclose(contacts["cost"].sum(), run["cost"]), "the contacts do not add up to the cost")
    moved = np.hstack([numbers(table, "bytes_down", "bytes_up") for table in (jobs, backhaul) if table is not None])
    _expect((moved >= 0).all() and math.isclose(moved.sum(), run["bytes"]), "the jobs do not add up to the bytes")
    for total in ("energy", "money"):
        # Idle clients and the server may spend besides.
        spent = numbers(jobs, total)
        _expect(not (spent < 0).any(), f"a job's {total} is negative")
        _expect(not np.nansum(spent) > numbers(runs, total).item() * (1 + 1e-9), f"the jobs exceed the run's {total}")

    marks = numbers(jobs, "start", "download_end", "compute_end", "end")
    _expect(not (marks < np.fmax.accumulate(marks)).any(), "a job's phases are out of order")
    _expect((marks[-1] <= run["time"]).all(), "a job outlasts its run")
    client, start, end = numbers(jobs.sort_values(["client", "start", "end"]), "client", "start", "end")
    _expect(not ((client[1:] == client[:-1]) & (start[1:] < end[:-1])).any(), "a client had two jobs at once")

    used, (weight, staleness) = (jobs["outcome"] == "used").to_numpy(), numbers(jobs, "weight", "staleness")
    _expect(np.isfinite(marks[:, used]).all() and (staleness[used] >= 0).all(), "a job was used before it arrived")
    _expect(not weight[~used].any(), "a job that was not used has a weight")

    contacts, parent = contacts.sort_values("contact"), jobs["contact"].to_numpy(int)
    _expect(np.array_equal(np.bincount(parent), contacts["clients"]), "the contacts and their jobs do not match")
    opened, closed = numbers(contacts, "start", "end")[:, parent]
    _expect((opened == marks[0]).all() and (marks[-1] <= closed)[used].all(), "a job lies outside its contact")

    totals = ("time", "cost", "bytes", "energy", "money")
    history = np.hstack([numbers(metrics.sort_values("round"), *totals), numbers(runs, *totals)])
    _expect(not (history < np.fmax.accumulate(history, axis=1) * (1 - 1e-9)).any(), "a total falls during the run")


def _same_bits(one: Outcome, other: Outcome) -> None:
    _same_tables(one.tables, other.tables, exact=True)
    _expect(np.array_equal(one.models, other.models), "the final models differ")


def _same_tables(some: dict[str, pd.DataFrame], others: dict[str, pd.DataFrame], exact: bool) -> None:
    for name, table in some.items():
        try:
            pd.testing.assert_frame_equal(table, others[name], check_exact=exact, check_dtype=False, obj=name)
        except AssertionError as error:
            raise ContractError(f"the tables differ: {str(error).strip().splitlines()[0]}") from None
