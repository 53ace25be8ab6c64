"""A comparison in words: who won, by how much and how surely, or why the runs cannot tell and what to do."""

from collections import Counter
from collections.abc import Iterator
from math import inf, isfinite, isnan
from typing import Any

import numpy as np
from scipy.special import bdtr

from fedsim_des.analysis.comparison import Comparison, Row
from fedsim_des.analysis.curves import curves, last_values
from fedsim_des.analysis.pace import ALIKE
from fedsim_des.analysis.spread import main_client_metric, spread
from fedsim_des.analysis.targets import higher_is_better
from fedsim_des.analysis.wording import listed, number, plain, with_unit

NEGLECT = 0.1
"""A score that is worse than another by this share of it is worth a sentence."""


def verdict(comparison: Comparison) -> list[str]:
    """A headline, then sentences on how much and how surely."""
    if not comparison.any_trained:
        return ["No method trained: most runs used no reply or ended no round."]
    if comparison.all_at_start:
        return ["Every seed starts at the target, so it compares nothing.", "Choose a harder one."]
    if len(comparison.baselines) == len(comparison.rows):
        return [*_baselines(comparison)] or ["Baselines have no time or cost to compare."]
    if not comparison.has_leader:
        lines = _by_metric(comparison) if comparison.metric else ["No method finished enough of its runs."]
    elif comparison.cut_short:
        lines = [*_cut_short(comparison), *_by_cost(comparison)]
    elif comparison.blurred:
        lines = _blurred(comparison)
    elif comparison.target:
        lines = [*_winner(comparison), *_by_cost(comparison)]
    else:
        lines = list(_by_pace(comparison))
    lines += _caveats(comparison) if comparison.target else ()
    return [*lines, *_slow_clients(comparison), *_baselines(comparison)]


def sweep_verdict(compared: list[Comparison]) -> str:
    """How often each method leads across a sweep; empty if none does anywhere."""
    wins = Counter(plain(each.leader) for each in compared if each.decided and not _doubts(each))
    counts = [f"{name} {'at' if rank else 'leads at'} {count}" for rank, (name, count) in enumerate(wins.most_common())]
    rest = f" At the other {left}, no lead is clear." if (left := len(compared) - wins.total()) else ""
    return f"{', '.join(counts)} of {len(compared)} sweep points.{rest}" if counts else ""


def _winner(comparison: Comparison) -> Iterator[str]:
    best = comparison.best
    yield f"{plain(comparison.leader)} reaches the target {_arrival(comparison, best)}."
    yield from _margin(comparison)
    if best["missed"]:
        yield f"It missed on {best['missed']} of {best['seeds']} seeds."
    if best["lost"]:
        yield f"It lost the target again on {best['lost']} of {best['seeds']} seeds."


def _by_pace(comparison: Comparison) -> Iterator[str]:
    best, by_reply = comparison.best, comparison.suffix == "_per_reply"
    verb = "takes" if comparison.measure == "time" else "costs"
    each = "for each reply that it uses" if by_reply else "a round"
    yield f"{plain(comparison.leader)} {verb} {_amount(comparison, best[comparison.column])} {each}."
    yield from _margin(comparison)
    if best["failed"]:
        yield f"It failed on {best['failed']} of {best['seeds']} seeds."
    if by_reply:
        yield "Rounds are not compared, as they differ in size. Only training can tell what a reply is worth."


def _margin(comparison: Comparison) -> Iterator[str]:
    """How far the leader is ahead of the next method."""
    if not comparison.rivals:
        return
    name, lead = next(iter(comparison.leads.items()))
    rival, better = plain(name), "faster than" if comparison.measure == "time" else "cheaper than"
    if comparison.column == "time_per_reply":
        better = "the throughput of"
    doubts = _doubts(comparison)
    if isnan(lead["speedup"]):
        return
    if lead["speedup"] == 1:
        yield f"It ties with {rival}."
    elif lead["speedup"] == inf and isfinite(comparison.rivals[0][comparison.column]):
        yield f"The next, {rival}, needs {_amount(comparison, comparison.rivals[0][comparison.column])}."
    elif lead["speedup"] == inf:
        bound = f", and is at least {_factor(lead['low'])} times {better} {rival}" if lead["low"] > 1 else ""
        did = "finish" if not comparison.target else "get there and stay" if len(comparison.fleeting) else "get there"
        yield f"It is the only method to {did} on most seeds{bound}."
    elif lead["seeds"] == 1:
        bracket = "" if isnan(lead["low"]) else f" (between {_factor(lead['low'])} and {_factor(lead['high'])})"
        yield f"That is {_factor(lead['speedup'])} times {better} the next, {rival}{bracket}."
        yield "One seed gives no interval: add seeds to learn how sure this is."
    else:
        spread = f"95% interval {_factor(lead['low'])} to {_factor(lead['high'])}"
        ahead = f"ahead on {lead['wins']} of {lead['seeds']} seeds"
        yield f"That is {_factor(lead['speedup'])} times {better} the next, {rival} ({spread}; {ahead})."
        if doubts:
            whom = "" if name in doubts else f" over {listed(doubts)}"
            yield f"The lead{whom} may be chance: add seeds to tell them apart."
        else:
            yield "The lead is unlikely to be chance."


def _doubts(comparison: Comparison) -> list[str]:
    """The rivals that the leader is not clearly ahead of."""
    return [name for name, lead in comparison.leads.items() if not _clear(lead)]


def _clear(lead: dict[str, Any]) -> bool:
    return lead["speedup"] > 1 and not lead["low"] <= 1


def _cut_short(comparison: Comparison) -> Iterator[str]:
    names, leader = listed(row["method"] for row in comparison.cut_short), plain(comparison.leader)
    target, metric = comparison.target, f"final_{comparison.metric}"
    if target and target.sustain > 1 and all(target.met(row[metric]) for row in comparison.cut_short):
        yield f"No winner: {names} met the target before {leader}, but the budget ended within {target.sustain} rounds."
        yield "Give a larger budget, or a smaller `sustain`."
        return
    yield f"No winner: the budget stopped {names} before {leader} reached the target."
    ends = listed(f"{row['method']} stopped {_spent(comparison, row)}" for row in comparison.cut_short)
    yield f"{leader} gets there {_arrival(comparison, comparison.best)}, and {ends}."
    yield _equal_budget(comparison)


def _blurred(comparison: Comparison) -> list[str]:
    names = listed([comparison.leader, *(row["method"] for row in comparison.blurred)])
    return [
        f"No winner: the evaluations are too far apart to tell which of {names} reached the target first.",
        "Run the study again into a new folder, which checks the target at every round.",
    ]


def _by_cost(comparison: Comparison) -> Iterator[str]:
    """Where the user set prices, and they tell another story than time does."""
    cheapest, *others = comparison.ranked("cost")
    if not (comparison.priced and others) or comparison.measure == "cost":
        return
    if cheapest["method"] == comparison.leader and comparison.decided:
        return
    if all(_clear(comparison.lead(cheapest["method"], other["method"], "cost")) for other in others):
        cost = others[0]["cost_to_target"]
        against = number(cost) if isfinite(cost) else f"more than {number(others[0]['cost_to_target_at_least'])}"
        yield f"By cost, {plain(cheapest['method'])} leads: {number(cheapest['cost_to_target'])} against {against}."


def _caveats(comparison: Comparison) -> Iterator[str]:
    for row in comparison.fleeting.to_dict("records"):
        when = f" {_arrival(comparison, row)}" if isfinite(row[comparison.column]) else ""
        final = row.get(f"final_{comparison.metric}", inf)
        short = isfinite(final) and comparison.target and not comparison.target.met(final)
        ending = f", ending at a median {comparison.metric} of {final:.4g}" if short else ""
        seeds = f"{row['lost']} of {row['seeds']} seeds"
        yield f"{plain(row['method'])} touches the target{when} but loses it on {seeds}{ending}, so it is not ranked."
    if started := comparison.best["at_start"]:
        yield f"The target is met at the start on {started} of {comparison.best['seeds']} seeds, which are left out."
        yield "A harder target would use them all."


def _baselines(comparison: Comparison) -> Iterator[str]:
    """Their final values, beside the best of the methods."""
    if not (metric := comparison.metric) or comparison.baselines.empty:
        return
    column, rows = f"final_{metric}", comparison.baselines.to_dict("records")
    ends = listed(f"{row[column]:.4g} for {row['method']}" for row in rows)
    if len(rows) < len(comparison.rows):
        ranked = comparison.trained.sort_values(column, ascending=not higher_is_better(comparison.folder, metric))
        ends += f", against {ranked[column].iloc[0]:.4g} for the best federated method, {plain(ranked.method.iloc[0])}"
    yield f"Baselines are in no race. Their median final {metric} is {ends}."


def _slow_clients(comparison: Comparison) -> Iterator[str]:
    """Where the leader serves the slowest clients clearly worse than the fastest, and than a rival does."""
    folder = comparison.folder
    if not (comparison.has_leader and comparison.rivals and (metric := main_client_metric(folder))):
        return
    rows = folder.rows_at(spread(folder, metric, "speed"), comparison.point)
    rows = rows[rows["method"].isin(comparison.trained["method"])]
    slow = rows[rows["speed"] == rows["speed"].cat.categories[-1]].set_index("method")["mean"]
    own = rows.loc[rows["method"] == comparison.leader, "mean"]
    if comparison.leader not in slow or len(own) < 2:
        return
    sign = 1 if higher_is_better(folder, metric) else -1
    rival, value = (sign * slow).idxmax(), slow[comparison.leader]
    if all(sign * (other - value) > NEGLECT * abs(other) for other in (slow[rival], own.iloc[0])):
        yield (
            f"{plain(comparison.leader)} leaves slow clients behind: the slowest quarter end at a mean {metric} of "
            f"{value:.3g}, against {own.iloc[0]:.3g} for the fastest, and {slow[rival]:.3g} under {plain(rival)}."
        )


def _by_metric(comparison: Comparison) -> list[str]:
    rows, metric = comparison.trained, str(comparison.metric)
    falls = not higher_is_better(comparison.folder, metric)
    best, *others = rows.sort_values(f"final_{metric}", ascending=falls, kind="stable").to_dict("records")
    value, measure = best[f"final_{metric}"], comparison.measure
    sooner = [row for row in others if isfinite(row[f"final_{metric}"]) and ALIKE * row[measure] < best[measure]]
    if not isfinite(value):
        some_idle = len(rows) + len(comparison.baselines) < len(comparison.rows)
        lines = [f"Every method{' that trained' * some_idle} diverged or crashed."]
    elif sooner:
        first = min(sooner, key=lambda row: row[measure])
        lines = [
            f"The final values of {metric} do not compare by {measure}: the budget stopped {plain(first['method'])} "
            f"{_spent(comparison, first)} and {plain(best['method'])} {_spent(comparison, best)}.",
            *_at_equal_amount(comparison, metric, first[measure]),
            *_at_equal_budget(comparison, best, metric),
            _equal_budget(comparison),
        ]
    else:
        level = [row["method"] for row in (best, *others) if row[f"final_{metric}"] == value]
        lines = [f"{listed(level)} end{'s' * (len(level) == 1)} with the best {metric}, a median of {value:.4g}."]
        if len(level) == 1 and others and isfinite(others[0][f"final_{metric}"]):
            lines += _final_lead(comparison, metric, best["method"], others[0]["method"])
    if not comparison.target:
        return [*lines, "Set a target to compare the time and cost of reaching it."]
    if len(comparison.fleeting):
        return ["No method reached the target and kept it on enough seeds.", *lines]
    racing = comparison.rows.drop(comparison.baselines.index)
    none = (racing["missed"] == racing["seeds"]).all()
    return [f"No method reached the target{'' if none else ' on enough seeds'}.", *lines]


def _final_lead(comparison: Comparison, metric: str, method: str, rival: str) -> Iterator[str]:
    """A two-sided sign test, paired by seed."""
    folder = comparison.folder
    scores = folder.runs[["seed"]].assign(
        last=last_values(folder, metric) * (1 if higher_is_better(folder, metric) else -1)
    )
    pairs = scores.iloc[comparison.runs[method]].merge(scores.iloc[comparison.runs[rival]], on="seed")
    ahead, behind = (pairs["last_x"] > pairs["last_y"]).sum(), (pairs["last_x"] < pairs["last_y"]).sum()
    if len(pairs) > 1:
        doubt = "is unlikely to be" if ahead and bdtr(behind, ahead + behind, 0.5) <= 0.025 else "may be"
        yield f"It is ahead of the next, {plain(rival)}, on {ahead} of {len(pairs)} seeds, which {doubt} chance."


def _at_equal_amount(comparison: Comparison, metric: str, amount: float) -> Iterator[str]:
    """Each method's median metric when the first of them stopped, where the evaluations show it."""
    folder, measure, values = comparison.folder, comparison.measure, []
    for method, own in folder.rows_at(curves(folder, metric, measure), comparison.point).groupby("method", sort=False):
        row = own.iloc[max(0, np.searchsorted(own[measure], amount, side="right") - 1)]
        if row["measured"] and isfinite(row[metric]):
            values.append(f"{row[metric]:.3g} for {method}")
    if len(values) > 1:
        yield f"At the earlier point, the median is {listed(values)}."


def _at_equal_budget(comparison: Comparison, best: Row, metric: str) -> Iterator[str]:
    """The claim that does hold, where every method spent as much of the budget."""
    for name in comparison.folder.points[comparison.point]["stop"]:
        if name in comparison.trained and best[name] <= ALIKE * comparison.trained[name].min():
            yield f"For equal {name}, {plain(best['method'])} ends best, at a median of {best[f'final_{metric}']:.4g}."


def _equal_budget(comparison: Comparison) -> str:
    return f"To compare them by {comparison.measure}, make `stop.{comparison.measure}` the only budget."


def _amount(comparison: Comparison, value: float) -> str:
    return with_unit(value, "s") if comparison.measure == "time" else number(value)


def _arrival(comparison: Comparison, row: Row) -> str:
    return f"{'in' if comparison.measure == 'time' else 'at a cost of'} {_amount(comparison, row[comparison.column])}"


def _spent(comparison: Comparison, row: Row) -> str:
    amount = _amount(comparison, row[comparison.measure])
    return f"after {amount}" if comparison.measure == "time" else f"at a cost of {amount}"


def _factor(value: float) -> str:
    """Two decimals, or as many as tell it from 1."""
    return next((text for digits in range(2, 7) if float(text := f"{value:.{digits}f}") != 1), "1.00")
