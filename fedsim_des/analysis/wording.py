"""The comparison in words and formatted cells, shared by the terminal, the report and LaTeX."""

import re
from collections import Counter
from collections.abc import Sequence
from math import inf, isfinite, isnan, nan
from typing import Any, NamedTuple

import pandas as pd

from fedsim_des.analysis.folder import FAILED, Folder
from fedsim_des.analysis.idle import OUTCOMES, idle_runs, likely_cause
from fedsim_des.analysis.prices import STRATEGIES
from fedsim_des.analysis.summary import paired, summary
from fedsim_des.analysis.targets import has_target, higher_is_better, own_target, per_round, to_target


class Table(NamedTuple):
    """Cells as text. The first `labels` columns name a row; the rest hold numbers."""

    caption: str
    header: list[str]
    rows: list[list[str]]
    labels: int = 1


def plain(text: object) -> str:
    """Users' text on one line, without control characters."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(text))


def number(value: float) -> str:
    """Three significant digits, or all whole ones."""
    if not isfinite(value):
        return "-"
    if abs(value) < 1e7 and (abs(value) >= 99.95 or value == round(value)):
        return f"{value:.0f}"
    return f"{value:#.3g}"


def percent(share: float) -> str:
    return "-" if isnan(share) else "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def point_name(folder: Folder, point: int) -> str:
    return plain(", ".join(f"{key} = {value}" for key, value in folder.points[point]["values"].items()))


class Comparison:
    """The methods at one sweep point: who won, the tables, and what a reader should know."""

    def __init__(self, folder: Folder, point: int, rows: pd.DataFrame, amounts: pd.DataFrame) -> None:
        self.folder, self.point, self.rows, self._amounts = folder, point, rows, amounts
        self.name = point_name(folder, point)
        self.target = own_target(folder, point)
        self.suffix = "_to_target" if self.target else "_per_round"
        self.missed = "missed" if self.target else "failed"
        self.metric = self.target.metric if self.target else next(iter(folder.metric_names), None)
        self.metric = self.metric if self.metric in folder.metric_names else None
        self._idle = idle_runs(folder)
        idle = self._idle["idle"].to_numpy()
        self._cases = [case for case in folder.cases if case.point == point]
        trained = [idle[case.runs].mean() <= 0.5 for case in self._cases]
        self._any_trained = any(trained)
        # A method that never trained has quick rounds and a harmless loss, and must not win by them.
        self.contenders = rows[trained] if self._any_trained else rows
        # A fleet without delays takes no time, and can be compared only by cost.
        self.measure = "time" if (rows["time"] > 0).any() or rows["time"].isna().all() else "cost"
        best = self._ranked(self.measure)[0]
        self.leader: str = best["method"]
        self.tied = (self.contenders[self.measure + self.suffix] == best[self.measure + self.suffix]).sum() > 1
        # With metrics and no target, quick rounds alone make no winner.
        self.decided = isfinite(best[self.measure + self.suffix]) and bool(self.target or not self.metric)
        self.decided &= self._any_trained

    def verdict(self) -> list[str]:
        """A headline, then sentences on how much and how surely."""
        if not self._any_trained:
            return ["No method trained: most runs used no reply or ended no round."]
        if not self.decided:
            return self._verdict_by_metric(self.metric) if self.metric else ["No method finished enough of its runs."]
        ranked = self._ranked(self.measure)
        best, unit = ranked[0], " s" if self.measure == "time" else ""
        name, amount = plain(best["method"]), number(best[self.measure + self.suffix]) + unit
        if self.target:
            headline = f"{name} reaches the target {'in' if unit else 'at a cost of'} {amount}"
        else:
            headline = f"{name} {'takes' if unit else 'costs'} {amount} a round"
        lines = [headline + ".", *self._margin(ranked)]
        if best[self.missed]:
            lines.append(f"It {self.missed} on {best[self.missed]} of {best['seeds']} seeds.")
        cheapest = self._ranked("cost")[0]
        if cheapest["cost" + self.suffix] < best["cost" + self.suffix] and self.target:
            costs = (number(row["cost_to_target"]) for row in (cheapest, best))
            lines.append("By cost, {} leads: {} against {}.".format(plain(cheapest["method"]), *costs))
        return lines

    def table(self) -> Table:
        """The main table: time and cost with their intervals, and the seeds that missed."""
        what = "to target" if self.target else "a round"
        header = ["method", f"time {what} (s)", f"cost {what}", self.missed, "rounds"]
        final = [] if self.metric is None else [f"final_{self.metric}"]
        rows = [
            [
                plain(row["method"]),
                *(_with_interval(row, measure + self.suffix) for measure in ("time", "cost")),
                f"{row[self.missed]}/{row['seeds']}",
                number(row["rounds_to_target" if self.target else "rounds"]),
                *(f"{row[name]:.4g}" if isfinite(row[name]) else "-" for name in final),
            ]
            for row in self.rows.to_dict("records")
        ]
        caption = f"Target: {self.target}. " if self.target else ""
        caption += "Geometric means over seeds [95% interval]."
        if self.rows[self.missed].any():
            caption += f" Seeds that {self.missed} count as censored."
        if any(cell.startswith(">") for _, *cells in rows for cell in cells):
            caption += " Where too many did, > gives the mean as if they had arrived as they stopped."
        return Table(caption, header + [name.replace("_", " ", 1) for name in final], rows)

    def leads(self) -> Table:
        """The leader's paired speed-up over each other method."""
        rows, column = [], self.measure + self.suffix
        best, *rivals = self._ranked(self.measure)
        for rival in rivals:
            lead = self._lead_over(rival["method"])
            least = rival[f"{column}_at_least"] / best[column] if best[column] else nan
            rows.append(
                [
                    plain(rival["method"]),
                    _interval(lead["speedup"], lead["low"], lead["high"], least),
                    f"{lead['wins']}/{lead['seeds']}",
                ]
            )
        caption = f"How many times less {self.measure} {plain(self.leader)} needs, paired by seed [95% interval]."
        caption += " After >, missed seeds count as arriving as they stopped." * any(row[1][0] == ">" for row in rows)
        return Table(caption, ["against", "speed-up", "seeds won"], rows)

    def setup(self) -> Table:
        """What each method is, and its cost by strategy."""
        options = [name for name in ("algorithm", "sampler", "aggregation") if self.rows[name].notna().any()]
        paid = [strategy for strategy in STRATEGIES if (self.rows[f"cost_{strategy}"] > 0).any()]
        rows = [
            [
                *("-" if pd.isna(row[name]) else plain(row[name]) for name in ("method", *options)),
                *(number(row[f"cost_{strategy}"]) for strategy in paid),
            ]
            for row in self.rows.to_dict("records")
        ]
        caption = "Each strategy's column is the mean cost of its contacts in a whole run." if paid else ""
        return Table(caption, ["method", *options, *paid], rows, 1 + len(options))

    def notes(self) -> list[str]:
        """The runs that failed or never trained, and why."""
        notes = []
        for case in self._cases:
            runs = self.folder.runs.iloc[case.runs]
            for status, same in runs[runs["status"].isin(FAILED)].groupby("status"):
                # Of a traceback, the last line names the error.
                reason = str(same["reason"].fillna("").iloc[0]).strip().rpartition("\n")[2]
                verb = "crashed" if status == "error" else status
                notes.append(plain(f"{case.method} {verb} on {_seeds(same['seed'].tolist())}: {reason}"))
            if len(idle := runs[self._idle["idle"].iloc[case.runs] & (runs["status"] != "stalled")]):
                lack = "used no reply" if idle["rounds"].any() else "ended no round"
                method = self.folder.points[self.point]["methods"][case.method]
                cause = likely_cause(self._idle.loc[idle.index, OUTCOMES].sum(), method)
                notes.append(plain(f"{case.method} {lack} on {_seeds(idle['seed'].tolist())}. {cause}"))
        return notes

    def _ranked(self, measure: str) -> list[dict[Any, Any]]:
        column = measure + self.suffix
        order = self.contenders.sort_values([column, self.missed, f"{column}_low"], kind="stable")
        return order.to_dict("records")

    def _lead_over(self, rival: str) -> dict[str, Any]:
        base, own = (self.folder.case(method, self.point).runs for method in (rival, self.leader))
        return paired(self._amounts, self.measure, base, own)

    def _margin(self, ranked: list[dict[Any, Any]]) -> list[str]:
        """How far the winner is ahead of the next method."""
        if len(ranked) < 2:
            return []
        rival = plain(ranked[1]["method"])
        lead = self._lead_over(ranked[1]["method"])
        better = "faster" if self.measure == "time" else "cheaper"
        if isnan(lead["speedup"]):
            return []
        if lead["speedup"] == 1:
            return [f"It ties with {rival}."]
        if lead["speedup"] == inf:
            bound = f", and is at least {lead['low']:.2f} times {better} than {rival}" if lead["low"] > 1 else ""
            return [f"It is the only method to {'get there' if self.target else 'finish'} on most seeds{bound}."]
        claim = f"That is {lead['speedup']:.2f} times {better} than the next, {rival}"
        if lead["seeds"] == 1:
            return [f"{claim}.", "One seed gives no interval: add seeds to learn how sure this is."]
        claim += f" (95% interval {lead['low']:.2f} to {lead['high']:.2f}; ahead on {lead['wins']} of {lead['seeds']}"
        sure = (
            "The lead is unlikely to be chance."
            if lead["low"] > 1
            else "The lead may be chance: add seeds to tell them apart."
        )
        return [f"{claim} seeds).", sure]

    def _verdict_by_metric(self, metric: str) -> list[str]:
        falls = not higher_is_better(self.folder, metric)
        best = self.contenders.sort_values(f"final_{metric}", ascending=falls, kind="stable").iloc[0]
        value = best[f"final_{metric}"]
        ending = f"{plain(best['method'])} ends with the best {metric}, a median of {value:.4g}."
        others = " that trained" * (len(self.contenders) < len(self.rows))
        ending = ending if isfinite(value) else f"Every method{others} diverged or crashed."
        if self.target:
            return [f"No method reached the target{'' if self._all_missed() else ' on enough seeds'}.", ending]
        return [ending, "Set a target to compare the time and cost of reaching it."]

    def _all_missed(self) -> bool:
        return bool((self.rows["missed"] == self.rows["seeds"]).all())


def comparisons(folder: Folder) -> list[Comparison]:
    """A comparison for each sweep point that has a run."""
    rows, rounds = summary(folder), per_round(folder)
    arrivals = to_target(folder) if has_target(folder) else rounds
    return [
        Comparison(folder, point, own, arrivals if own_target(folder, point) else rounds)
        for point, own in rows.groupby(folder.points_of(rows))
    ]


def sweep_verdict(compared: list[Comparison]) -> str:
    """How often each method leads across a sweep; empty if none does anywhere."""
    wins = Counter(plain(comparison.leader) for comparison in compared if comparison.decided and not comparison.tied)
    counts = [f"{name} {'at' if rank else 'leads at'} {count}" for rank, (name, count) in enumerate(wins.most_common())]
    return f"{', '.join(counts)} of {len(compared)} sweep points." if counts else ""


def study_notes(folder: Folder) -> list[str]:
    """Whether the study is whole, the warnings that it recorded, and whether its methods differ in aggregation."""
    notes = [plain(note) for note in dict.fromkeys(folder.manifest.get("notes", []))]
    if missing := folder.unfinished:
        notes.insert(0, plain(missing))
    for point in folder.points:
        if len(rules := sorted({method["aggregation"] for method in point["methods"].values()} - {None})) > 1:
            advice = "Give them the same one to rule that out."
            return [
                *notes,
                f"The methods differ in aggregation ({', '.join(rules)}), which may explain some of the gap. {advice}",
            ]
    return notes


def _with_interval(row: dict[Any, Any], column: str) -> str:
    if column.endswith("target") and row["missed"] == row["seeds"]:
        return "not reached"
    return _interval(row[column], row[f"{column}_low"], row[f"{column}_high"], row[f"{column}_at_least"])


def _interval(estimate: float, low: float, high: float, at_least: float) -> str:
    if estimate == inf:
        return f"> {number(at_least)}" if at_least > 0 else "-"
    if isnan(low) or number(low) == number(high):
        return number(estimate)
    return f"{number(estimate)} [{number(low)}, {number(high)}]"


def _seeds(seeds: Sequence[int]) -> str:
    more = f" and {len(seeds) - 5} more" if len(seeds) > 5 else ""
    return f"seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds[:5]))}{more}"
