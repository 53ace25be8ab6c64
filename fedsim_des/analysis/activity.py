"""What the clients did: where the time went, who held rounds up, what was wasted, and who took part."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fedsim_des.analysis.folder import Folder, remembered
from fedsim_des.analysis.summary import case_numbers

PHASES = ("download", "compute", "upload")
WASTE = ("late", "dropped", "unfinished")
WEIGHTS = ("weight", "effective_weight")
TIMES = ["start", "download_end", "compute_end", "end"]
BOTTLENECKS = {"download": "download_bottleneck", "upload": "upload_bottleneck"}
IN_CELLS = ["cell", *BOTTLENECKS.values()]
"""The columns of `jobs` that only a fleet with cells fills."""
LINKS = ("client", "cell", "backhaul", "server")


def phase_edges(jobs: pd.DataFrame) -> list[pd.Series]:
    """When jobs began, and when each of their phases ended; a job cut short has empty phases after that."""
    return [jobs[column].fillna(jobs["end"]) for column in TIMES]


def _is_turn(jobs: pd.DataFrame) -> pd.Series:
    """Secure aggregation's exchanges are part of their client's turn: they add to its time, but are no further jobs."""
    return ~((jobs["outcome"] == "used") & (jobs["steps"] == 0) & (jobs["weight"] == 0))


class Activity:
    """The analyses of `jobs` and `contacts`. Those tables are read in batches, and only their sums are kept."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def time_breakdown(self) -> pd.DataFrame:
        """The mean seconds that a job spent in each phase, and then `waiting` for the rest of its contact."""
        totals = self._by_case
        return self._folder.by_case(totals[[*PHASES, "waiting"]].div(totals["jobs"], axis=0))

    def waste(self) -> pd.DataFrame:
        """The share of jobs that were late, dropped or unfinished, and their share of busy time, bytes and energy."""
        totals = self._by_case
        shares = totals[list(WASTE)].div(totals["jobs"], axis=0)
        for amount in ("time", "bytes", "energy"):
            shares[f"wasted_{amount}"] = totals[f"wasted_{amount}"] / totals[amount]
        return self._folder.by_case(shares)

    @remembered
    def bottlenecks(self) -> pd.DataFrame:
        """For each method with cells, the share of each `transfer`'s seconds by its bottleneck."""

        def seconds(jobs: pd.DataFrame) -> dict[str, Any]:
            edges = phase_edges(jobs)
            spent = {phase: edges[i + 1] - edges[i] for i, phase in enumerate(PHASES)}
            return {
                f"{phase} {link}": spent[phase] * (jobs[column] == link)
                for phase, column in BOTTLENECKS.items()
                for link in LINKS
            }

        totals = self._folder.sums("jobs", [*TIMES, *BOTTLENECKS.values()], seconds)
        totals, parts = totals.groupby(case_numbers(self._folder)).sum(), []
        for phase in BOTTLENECKS:
            own = totals[[f"{phase} {link}" for link in LINKS]].set_axis(LINKS, axis=1)
            shares = own.div(own.sum(axis=1), axis=0).assign(transfer=phase)[["transfer", *LINKS]]
            parts.append(self._folder.by_case(shares).dropna(subset=LINKS))
        return pd.concat(parts).sort_index(kind="stable").reset_index(drop=True)

    @remembered
    def stragglers(self) -> pd.DataFrame:
        """Who held rounds up: the contacts in which a client was the slowest, their seconds, and its share of those."""
        held = self._held.sort_values(["run", "seconds"], ascending=[True, False], ignore_index=True)
        held["share"] = held["seconds"] / held.groupby("run")["seconds"].transform("sum")
        held["group"] = self._values_of(held, "group")
        return self._labelled(held[["run", "client", "group", "contacts", "seconds", "share"]])

    def participation(self) -> pd.DataFrame:
        """A row per run and client, idle ones too: its jobs, those that were used, and their summed weights."""
        fleets = pd.DataFrame({"fleet": self._fleet_of_run}).rename_axis("run").reset_index()
        everyone = fleets.merge(self._clients, on="fleet").drop(columns=["fleet", "attacker"])
        rows = everyone.merge(self._taken, on=["run", "client"], how="left")
        rows.loc[rows["jobs"].isna(), ["jobs", "used", *WEIGHTS]] = 0
        return self._labelled(rows.astype({"jobs": int, "used": int}))

    @remembered
    def fairness(self) -> pd.DataFrame:
        """Means over seeds of how evenly clients took part.

        `coverage` is the share of clients with a used job. `jain` is Jain's index of used jobs: 1 if all have as
        many, 1/n if one has all. `slowest_tenth` is the share of contact time that a tenth of the clients held up.
        """
        size = self._clients.groupby("fleet").size().reindex(self._fleet_of_run).reset_index(drop=True)
        used, run = self._taken["used"], self._taken["run"]
        seconds, held_run = self._held["seconds"], self._held["run"]
        rank = seconds.groupby(held_run).rank(method="first", ascending=False)
        worst = seconds.where(rank <= np.ceil(size.to_numpy()[held_run] / 10), 0)
        per_run = {
            "coverage": (used > 0).groupby(run).sum().reindex(size.index, fill_value=0) / size,
            "jain": used.groupby(run).sum() ** 2 / (used**2).groupby(run).sum() / size,
            "slowest_tenth": worst.groupby(held_run).sum() / seconds.groupby(held_run).sum(),
        }
        return self._folder.by_case(pd.DataFrame(per_run, size.index).groupby(case_numbers(self._folder)).mean())

    @remembered
    def groups(self) -> pd.DataFrame:
        """For each method and group, the group's share of the fleet, objective, used jobs, weight and held-up time.

        Where some combiner changed the weights, `of_effective_weight` is the group's share of what got through.
        """
        return self._shares("group")

    @remembered
    def attackers(self) -> pd.DataFrame:
        """The same shares for all attackers together: a row for each method that had any."""
        shares = self._shares("attacker")
        return shares[shares.pop("attacker")].reset_index(drop=True)

    def _shares(self, label: str) -> pd.DataFrame:
        """The shares of the clients that have each value of a column."""
        fleets = self._clients.groupby(["fleet", label], sort=False)["share"].agg(of_fleet="size", of_objective="sum")
        runs = pd.DataFrame({"fleet": self._fleet_of_run}).rename_axis("run").reset_index()
        rows = runs.merge(fleets.reset_index(), on="fleet").drop(columns="fleet").set_index(["run", label])
        effective = self._taken["effective_weight"].dropna()
        changed = (effective != self._taken["weight"][effective.index]) & (effective != 0)
        weights = WEIGHTS if changed.any() else ["weight"]
        for source, summed in ((self._taken, ["used", *weights]), (self._held, ["seconds"])):
            rows = rows.join(source[summed].groupby([source["run"], self._values_of(source, label)]).sum())
        names = {"used": "used_jobs", "seconds": "held_time"} | {name: name for name in WEIGHTS}
        rows = rows.rename(columns={name: f"of_{share}" for name, share in names.items()})
        case = case_numbers(self._folder)[rows.index.get_level_values("run")]
        totals = rows.groupby([case, label], sort=False).sum()
        shares = (totals / totals.groupby(level=0).transform("sum")).reset_index(label)
        return self._folder.by_case([]).join(shares, how="inner").reset_index(drop=True)

    @cached_property
    def _by_case(self) -> pd.DataFrame:
        contacts = pd.concat(self._folder.scan("contacts", ["contact", "end"]), ignore_index=True)
        ends = contacts["end"].set_axis(_contact_key(contacts)).sort_index()
        keys, closings = ends.index.to_numpy(), np.append(ends, np.nan)

        def amounts(jobs: pd.DataFrame) -> dict[str, Any]:
            edges, wasted = phase_edges(jobs), jobs["outcome"] != "used"
            closed = closings[np.searchsorted(keys, _contact_key(jobs))]
            spent = {
                "time": jobs["end"] - jobs["start"],
                "bytes": jobs["bytes_down"] + jobs["bytes_up"],
                "energy": jobs["energy"],
            }
            return {
                **{phase: edges[i + 1] - edges[i] for i, phase in enumerate(PHASES)},
                "waiting": np.fmax(closed - jobs["end"], 0),
                "jobs": _is_turn(jobs),
                **{outcome: jobs["outcome"] == outcome for outcome in WASTE},
                **spent,
                **{f"wasted_{name}": amount * wasted for name, amount in spent.items()},
            }

        columns = [*TIMES, "contact", "outcome", "steps", "weight", "bytes_down", "bytes_up", "energy"]
        return self._folder.sums("jobs", columns, amounts).groupby(case_numbers(self._folder)).sum(min_count=1)

    @cached_property
    def _taken(self) -> pd.DataFrame:
        def counts(jobs: pd.DataFrame) -> dict[str, Any]:
            turn = _is_turn(jobs)
            return {"jobs": turn, "used": turn & (jobs["outcome"] == "used"), **{name: jobs[name] for name in WEIGHTS}}

        return self._folder.sums("jobs", ["client", "outcome", "steps", *WEIGHTS], counts, by="client").reset_index()

    @cached_property
    def _held(self) -> pd.DataFrame:
        def waits(contacts: pd.DataFrame) -> dict[str, Any]:
            return {"contacts": 1, "seconds": contacts["end"] - contacts["start"]}

        held = self._folder.sums("contacts", ["slowest", "start", "end"], waits, by="slowest").reset_index()
        return held.rename(columns={"slowest": "client"}).astype({"client": int, "contacts": int})

    @cached_property
    def _clients(self) -> pd.DataFrame:
        clients = self._folder.clients
        attacker = clients.get("attacker", 0) == 1
        return clients[["client", "group", "samples", "share"]].assign(attacker=attacker, fleet=self._fleets(clients))

    @cached_property
    def _fleet_of_run(self) -> np.ndarray:
        return self._fleets(self._folder.runs)

    def _fleets(self, rows: pd.DataFrame) -> np.ndarray:
        """A number for each sweep point and seed: all methods there share one fleet."""
        seeds = pd.Index(self._folder.runs["seed"].unique()).get_indexer(rows["seed"])
        return np.where(seeds < 0, -1, seeds * len(self._folder.points) + self._folder.points_of(rows))

    def _values_of(self, rows: pd.DataFrame, column: str) -> pd.Series:
        wanted = pd.DataFrame({"fleet": self._fleet_of_run[rows["run"]], "client": rows["client"]})
        return wanted.merge(self._clients[["fleet", "client", column]], how="left")[column]

    def _labelled(self, rows: pd.DataFrame) -> pd.DataFrame:
        labels = self._folder.runs[[*self._folder.keys, "seed"]].iloc[rows["run"]].reset_index(drop=True)
        return pd.concat([labels, rows.drop(columns="run")], axis=1)


def _contact_key(rows: pd.DataFrame) -> np.ndarray:
    return (rows["run"].to_numpy(np.int64) << 32) + rows["contact"].to_numpy(np.int64)
