"""What the report says about one sweep point. To add a section, write a function and list it in `SECTIONS`."""

from collections.abc import Callable, Iterator
from math import inf
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from fedsim_des.analysis.activity import LINKS
from fedsim_des.analysis.analyses import Analyses
from fedsim_des.analysis.backhaul import OUTCOMES, PARTS, mean_visits
from fedsim_des.analysis.comparison import Comparison
from fedsim_des.analysis.sampling import distribution_figure, last_distribution
from fedsim_des.analysis.spread import By, last_scores, main_client_metric
from fedsim_des.analysis.tables import finals_table, leads_table, main_table, setup_table, tuning_table
from fedsim_des.analysis.wording import TextTable, number, percent, plain, readable, with_unit
from fedsim_des.core.tables import COLUMNS


class Picture(NamedTuple):
    """A figure with its caption. `name` is its file name when exported, so it holds no user's text."""

    name: str
    caption: str
    figure: Figure


Blocks = Iterator[Picture | TextTable]
FEW_CLIENTS = 12
"""Up to this many, each client gets a row of its own."""
_PRICES = {"price_per_byte": ("price per GB", 1e9), "price_per_second": ("price per hour", 3600)}


def tables(comparison: Comparison) -> Iterator[TextTable]:
    """The tables that every sweep point gets."""
    yield main_table(comparison)
    if tuning := tuning_table(comparison):
        yield tuning


def answer(results: Analyses, comparison: Comparison) -> Blocks:
    yield from tables(comparison)
    if comparison.target:
        for measure in dict.fromkeys([comparison.measure, "cost"]):
            caption = f"{measure.capitalize()} to the target, best first, with 95% intervals."
            yield Picture(f"{measure}-to-target", caption, results.plot.comparison(measure, point=comparison.point))
    if comparison.decided and len(comparison.contenders) > 2:
        yield leads_table(comparison)


def curves(results: Analyses, comparison: Comparison) -> Blocks:
    metrics, point = results.metric_names, comparison.point
    if not comparison.metric:
        yield Picture("rounds", "Rounds done by each seed.", results.plot.progress(point))
        return
    pairs = [(comparison.metric, comparison.measure), (comparison.metric, "cost")]
    pairs += [(metric, comparison.measure) for metric in ("train_loss", "test_accuracy") if metric in metrics]
    pairs += [("grad_norm", x) for x in ("cost", "local_cost", comparison.measure) if "grad_norm" in metrics]
    if "epsilon" in comparison.rows and (comparison.rows["epsilon"] < inf).any():
        pairs.append((comparison.metric, "epsilon"))
    for metric, x in dict.fromkeys(pairs):
        caption = f"The {readable(metric)} against {readable(x)}: the median seed, with quartiles shaded."
        yield Picture(f"{metric}-{x}", caption, results.plot.curves(metric, x, point))
    yield finals_table(comparison)


def each_client(results: Analyses, comparison: Comparison) -> Blocks:
    if not (metric := main_client_metric(results)):
        return
    scores, point = last_scores(results, metric).dropna(subset="score"), comparison.point
    if (scores := scores[scores["point"] == point]).empty:
        return
    # A number is another client on each seed, so only a name can be followed across them.
    followed = scores["name"].notna().all() or scores["seed"].nunique() == 1
    few = followed and scores["client"].nunique() <= FEW_CLIENTS
    parts: dict[By, str] = {"client": "for each client"} if few else {None: "over the clients"}
    cuts: dict[By, str] = {"group": "in each group"}
    if not few:
        cuts["speed"] = "by the time that a job takes them"
    parts |= {by: f"of clients {cuts[by]}" for by in cuts if scores[by].nunique() > 1}
    for by, words in parts.items():
        caption = f"The final {readable(metric)} {words}, each on its own rows: medians over seeds."
        yield Picture(f"clients-by-{by}" if by else "clients", caption, results.plot.spread(metric, by, point))
        if by:
            means = results.rows_at(results.spread(metric, by), point).pivot(index=by, columns="method", values="mean")
            means = means[[method for method in results.methods if method in means]]
            rows = [[plain(name), *map(number, own)] for name, own in means.iterrows()]
            caption = f"The {'mean ' * (by != 'client')}{readable(metric)} {words}."
            yield TextTable(caption, [by, *map(plain, means)], rows)


def time_spent(results: Analyses, comparison: Comparison) -> Blocks:
    if comparison.measure != "time" or len(comparison.baselines) == len(comparison.rows):
        return
    caption = "A mean job. Waiting is the time from its end until the server stops waiting for the others."
    yield Picture("time-breakdown", caption, results.plot.time_breakdown(comparison.point))
    timeline = results.plot.timeline(comparison.leader, point=comparison.point)
    yield Picture("timeline", "The first jobs of one run.", timeline)
    if "cell" in results.clients and len(links := results.rows_at(results.activity.bottlenecks(), comparison.point)):
        caption = "The bottlenecks: the share of the time in clients' transfers that each link held back for longest."
        caption += " Those between edges and the server are under Edge servers." * (len(mean_visits(results)) > 0)
        yield _percentages(caption, links, ["method", "transfer"], {link: link for link in LINKS})
    run = results.runs.iloc[results.run_index(comparison.leader, point=comparison.point)]
    held = results.rows_at(results.activity.stragglers(), comparison.point)
    held = held[(held["method"] == run["method"]) & (held["seed"] == run["seed"])].head(5)
    fleet = results.rows_at(results.clients, comparison.point)
    names = fleet[fleet["seed"] == run["seed"]].set_index("client").get("name", pd.Series()).dropna()
    rows = [
        [
            plain(names.get(row.client, row.client)),
            plain(row.group),
            str(row.contacts),
            with_unit(row.seconds, "s"),
            percent(row.share),
        ]
        for row in held.itertuples()
    ]
    caption = "The clients that held that run up longest, by being the slowest of a contact."
    yield TextTable(caption, ["client", "group", "contacts", "time", "share of contact time"], rows, 2)


def edges(results: Analyses, comparison: Comparison) -> Blocks:
    if len(means := mean_visits(results)) and len(means := results.rows_at(means, comparison.point)):
        rows = [
            [plain(row["method"]), *(with_unit(row[part], "s") for part in PARTS), *map(percent, row[list(OUTCOMES)])]
            for _, row in means.iterrows()
        ]
        caption = "An edge server's mean round, and how often its model was used, held no update, or came too late."
        yield TextTable(caption, ["method", *PARTS, *OUTCOMES], rows, 1)


def clients(results: Analyses, comparison: Comparison) -> Blocks:
    shares = pd.concat([results.activity.fairness(), results.activity.waste().drop(columns=results.keys)], axis=1)
    shares = results.rows_at(shares[~results.is_baseline(shares)], comparison.point)
    names = {"coverage": "clients used", "jain": "evenness", "slowest_tenth": "held up by a tenth"}
    for name in ("late", "dropped", "wasted_time", "wasted_bytes", "wasted_energy"):
        if (shares[name] > 0).any():
            names[name] = name.replace("_", " ") if "_" in name else f"{name} jobs"
    caption = (
        "Evenness is Jain's index of used jobs over clients. Held up by a tenth is the share of contact time spent"
        " waiting for the worst tenth of clients. Wasted work is that of jobs that were not used."
    )
    yield _percentages(caption, shares, ["method"], names)
    groups = results.rows_at(results.activity.groups(), comparison.point)
    groups = groups[~results.is_baseline(groups)]
    if groups["group"].nunique() > 1:
        yield _percentages("Each group's shares under each method.", groups, ["method", "group"], _shares(groups))


def attackers(results: Analyses, comparison: Comparison) -> Blocks:
    if "attacker" in results.clients and len(rows := results.rows_at(results.activity.attackers(), comparison.point)):
        caption = "The attackers' shares. Weight is what the method planned for their updates."
        if "of_effective_weight" in (names := _shares(rows)):
            caption += " Effective weight is what its combiner let through."
        yield _percentages(caption, rows, ["method"], names)


def sampling(results: Analyses, comparison: Comparison) -> Blocks:
    for index, case in enumerate(results.cases):
        if case.point == comparison.point and len(rows := last_distribution(results, case.runs[0])):
            caption = f"{plain(case.method)}: a dot for each client of the first seed, with the server's estimates."
            yield Picture(f"sampling-{index}", caption, distribution_figure(rows))


def setup(results: Analyses, comparison: Comparison) -> Blocks:
    yield setup_table(comparison)
    fleet = results.rows_at(results.clients, comparison.point)
    drawn = [
        name
        for name in fleet.select_dtypes("number")
        if name not in {*results.sweep, "seed", "cell", *COLUMNS["clients"]}
    ]
    rows = []
    for group, own in fleet.groupby("group", sort=False):
        rows.append([plain(group), "clients", number(len(own) / own["seed"].nunique()), "", ""])
        if "cell" in own and own["cell"].notna().any():
            rows.append(["", "cells", number(own["cell"].nunique()), "", ""])
        for name in ("samples", *drawn):
            if own[name].notna().any() and own[name].any():
                values = own[name].quantile([0.5, 0.05, 0.95], "nearest").tolist()
                shown, factor = _PRICES.get(name, (readable(name), 1))
                rows.append(["", shown, *(with_unit(factor * value, _unit_of(name), values[0]) for value in values)])
    caption = "The fleet as drawn, over all seeds."
    yield TextTable(caption, ["group", "property", "median", "5th percentile", "95th percentile"], rows, 2)


SECTIONS: dict[str, Callable[[Analyses, Comparison], Blocks]] = {
    "Comparison": answer,
    "Curves": curves,
    "Scores of the clients": each_client,
    "Where the time went": time_spent,
    "Edge servers": edges,
    "Participation and waste": clients,
    "Attackers": attackers,
    "Sampling probabilities": sampling,
    "Methods and fleet": setup,
}


def overview(results: Analyses) -> Iterator[Picture]:
    """The figures that span a sweep."""
    if len(results.points) > 1 and results.cases:
        for measure in ("time", "cost"):
            caption = f"{measure.capitalize()} across the sweep, with 95% intervals."
            yield Picture(f"sweep-{measure}", caption, results.plot.sweep(measure))


def _unit_of(column: str) -> str:
    """The base unit of a column of `clients`."""
    if column.endswith("_rate"):
        return "FLOP/s" if column.startswith("compute") else "B/s"
    if column.startswith(("compute", "download", "upload", "latency", "overhead")):
        return "s"
    return "W" if column.startswith("power") else ""


def _shares(rows: pd.DataFrame) -> dict[str, str]:
    """The headings of the shares that are known."""
    return {name: name.replace("_", " ") for name in rows.dropna(axis=1, how="all") if name.startswith("of_")}


def _percentages(caption: str, rows: pd.DataFrame, labels: list[str], names: dict[str, str]) -> TextTable:
    cells = pd.concat([rows[labels].map(plain), rows[list(names)].map(percent)], axis=1)
    return TextTable(caption, [*labels, *names.values()], cells.to_numpy().tolist(), len(labels))
