"""A comparison's tables, as cells of text."""

from math import inf, isnan, nan

import pandas as pd

from fedsim_des.analysis.comparison import Comparison, Row
from fedsim_des.analysis.prices import STRATEGIES
from fedsim_des.analysis.treatment import trials
from fedsim_des.analysis.wording import UNITS, TextTable, interval, metric_interval, number, plain, readable, scale_for

_HEADINGS = {"_to_target": "to target", "_per_round": "a round", "_per_reply": "a reply"}


def main_table(comparison: Comparison) -> TextTable:
    """Time and cost with their intervals, and the seeds that missed the target or lost it."""
    target, suffix, missed = comparison.target, comparison.suffix, comparison.missed
    rows = comparison.rows.to_dict("records")
    stopped = {row["method"] for row in comparison.cut_short}
    columns = {"method": [plain(row["method"]) for row in rows]}
    for measure in ("time", "cost"):
        size, unit = _scale(comparison, measure + suffix, UNITS.get(measure, ""))
        cells = [_cell(row, measure + suffix, size, row["method"] in stopped) for row in rows]
        columns[f"{measure} {_HEADINGS[suffix]}" + f" ({unit})" * bool(unit)] = cells
    if suffix == "_per_reply":
        if not comparison.metric:
            size, unit = _scale(comparison, "time_per_round", "s")
            columns[f"time a round ({unit})"] = [number(row["time_per_round"] / size) for row in rows]
        columns["replies a round"] = [number(row["replies_per_round"]) for row in rows]
    for name in [missed, *(["lost"] if target and comparison.rows["lost"].any() else [])]:
        columns[name] = [f"{row[name]:.0f}/{row['seeds']}" for row in rows]
    columns["rounds"] = [number(row["rounds_to_target" if target else "rounds"]) for row in rows]
    if any(pd.notna(row.get("epsilon")) for row in rows):
        columns["final epsilon"] = ["inf" if row["epsilon"] == inf else number(row["epsilon"]) for row in rows]
    if comparison.metric:
        columns[f"final {comparison.metric}"] = [_final(row, comparison.metric) for row in rows]
    cells_by_row = [list(cells) for cells in zip(*columns.values(), strict=True)]
    return TextTable(_caption(comparison, cells_by_row, "lost" in columns), list(columns), cells_by_row)


def finals_table(comparison: Comparison) -> TextTable:
    """Every metric's last value."""
    metrics = [name for name in comparison.folder.metric_names if (comparison.rows[f"final_{name}"].abs() < inf).any()]
    rows = [
        [plain(row["method"]), *(_final(row, name) for name in metrics)] for row in comparison.rows.to_dict("records")
    ]
    caption = "At the end of a run: the median seed [95% interval]."
    return TextTable(caption, ["method", *map(readable, metrics)], rows)


def leads_table(comparison: Comparison) -> TextTable:
    """The leader's paired speed-up over each other method."""
    rows, best = [], comparison.best[comparison.column]
    for rival, lead in zip(comparison.rivals, comparison.leads.values(), strict=True):
        least = rival[f"{comparison.column}_at_least"] / best if best else nan
        cell = interval(lead["speedup"], lead["low"], lead["high"], least)
        rows.append([plain(rival["method"]), cell, f"{lead['wins']}/{lead['seeds']}"])
    caption = (
        f"How many times less {comparison.measure} {plain(comparison.leader)} needs, paired by seed [95% interval]."
    )
    caption += " After >, missed seeds count as arriving as they stopped." * any(row[1][0] == ">" for row in rows)
    return TextTable(caption, ["against", "speed-up", "seeds won"], rows)


def setup_table(comparison: Comparison) -> TextTable:
    """What each method is, and its cost by strategy."""
    options = [name for name in ("algorithm", "sampler", "aggregation") if comparison.rows[name].notna().any()]
    paid = [strategy for strategy in STRATEGIES if (comparison.rows[f"cost_{strategy}"] > 0).any()]
    rows = [
        [
            *("-" if pd.isna(row[name]) else plain(row[name]) for name in ("method", *options)),
            *(number(row[f"cost_{strategy}"]) for strategy in paid),
        ]
        for row in comparison.rows.to_dict("records")
    ]
    caption = "Each strategy's column is the mean cost of its contacts in a whole run." if paid else ""
    return TextTable(caption, ["method", *options, *paid], rows, 1 + len(options))


def tuning_table(comparison: Comparison) -> TextTable | None:
    """The setting that tuning chose for each method, if it chose any."""
    if comparison.rows["tuned"].isna().all():
        return None
    methods = comparison.folder.points[comparison.point]["methods"]
    rows = [
        [plain(name), "not tuned" if pd.isna(setting) else plain(setting), str(trials(methods[name]))]
        for name, setting in zip(comparison.rows["method"], comparison.rows["tuned"], strict=True)
    ]
    return TextTable(
        "Settings are chosen on seeds of their own.", ["method", "tuned setting", "settings tried"], rows, 2
    )


def _scale(comparison: Comparison, column: str, unit: str) -> tuple[float, str]:
    """One unit for a whole column. Seconds give way only to larger ones, and only if they suit every method."""
    least = comparison.rows[column].replace(inf, nan).fillna(comparison.rows[f"{column}_at_least"]).min()
    return scale_for(least if 1 < least < inf else 1, unit)


def _final(row: Row, metric: str) -> str:
    return metric_interval(*(row[f"final_{metric}{end}"] for end in ("", "_low", "_high")))


def _cell(row: Row, column: str, size: float, cut_short: bool) -> str:
    if isnan(row[column]) and isnan(row[f"{column}_at_least"]):
        return "-"
    if column.endswith("target") and row["missed"] == row["seeds"] and not cut_short:
        return "not reached"
    return interval(*(row[column + end] / size for end in ("", "_low", "_high", "_at_least")))


def _caption(comparison: Comparison, rows: list[list[str]], lost: bool) -> str:
    caption = f"Target: {comparison.target}. " if comparison.target else ""
    caption += (
        "Geometric means over seeds [95% interval]" + "; a final metric is a median" * bool(comparison.metric) + "."
    )
    if "epsilon" in comparison.rows and comparison.rows["epsilon"].notna().any():
        caption += " Epsilon is the worst-off client's in the worst seed, at the method's `privacy.delta`."
    if comparison.target and not comparison.folder.manifest.get("exact_targets"):
        caption += " Intervals include the gaps between evaluations."
    if comparison.target and comparison.best["at_start"] and not comparison.all_at_start:
        caption += " Seeds that start at the target are left out."
    if comparison.rows[comparison.missed].any():
        caption += f" Seeds that {comparison.missed} count as censored."
    if any(cell.startswith(">") for _, *cells in rows for cell in cells):
        caption += " Where too many did, > gives the mean as if they had arrived as they stopped."
    caption += " Baselines train outside the fleet, and have no time or cost." * bool(len(comparison.baselines))
    return caption + " Lost counts the seeds that reached the target and ended clearly short of it." * lost
