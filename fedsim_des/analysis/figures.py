"""Matplotlib figures. They belong to no pyplot window: show one in a notebook, or call its `savefig`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from fedsim_des.analysis.activity import IN_CELLS, PHASES, TIMES, Activity, phase_edges
from fedsim_des.analysis.bottlenecks import mark_cells, mark_transfers
from fedsim_des.analysis.comparison import loses_target
from fedsim_des.analysis.curves import baseline_levels, curves
from fedsim_des.analysis.drawing import Canvas, Drawn, boxes, label, log_if_wide
from fedsim_des.analysis.folder import Folder, WhichPoint
from fedsim_des.analysis.pace import unlike_rounds
from fedsim_des.analysis.sampling import distribution_figure, last_distribution
from fedsim_des.analysis.spread import By, main_client_metric, spread
from fedsim_des.analysis.summary import compared_amounts, summary
from fedsim_des.analysis.targets import Wanted, has_target, higher_is_better, own_target
from fedsim_des.analysis.wording import point_name, readable
from fedsim_des.core.errors import InputError, unknown

# Okabe and Ito's colours, which colour-blind readers can tell apart; dashes separate methods that share one.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")
_DASHES = ("-", "--", ":", "-.")
_PHASE_COLOURS = {"download": "#56b4e9", "compute": "#0072b2", "upload": "#e69f00", "waiting": "#cfd4da"}


class Plots:
    """The figures of a study. With a sweep, `point` picks the sweep point to draw.

    Each method returns a new figure or, given Matplotlib axes as `ax`, draws on those and returns them.
    """

    def __init__(self, results: Folder) -> None:
        self._results = results

    def curves(
        self, metric: str = "train_loss", x: str | None = None, point: WhichPoint = None, *, ax: Axes | None = None
    ) -> Drawn:
        """A metric against time, cost, local cost, rounds, or another amount: medians, and quartiles shaded."""
        index = self._results.point_index(point)
        x = x or ("time" if self._results.runs["time"].any() else "rounds")  # Without a fleet no time passes.
        rows = self._results.rows_at(curves(self._results, metric, x), index).replace([np.inf, -np.inf], np.nan)
        axes = (canvas := Canvas(ax)).axes
        lines, marks, shade = {}, {}, 0.14 if rows["method"].nunique() <= 6 else 0.06
        failed = set(self._results.runs.query("status in ('error', 'diverged')")["method"])
        for method, own in rows.groupby("method", sort=False):
            style = self._style(method)
            name = method if own[metric].notna().iloc[-1] else f"{method} (failed)"
            if own[metric].isna().all() and method not in failed:  # An app need not report every metric.
                name = f"{method} (not measured)"
            # Without the repeats of a held value, the line joins evaluations instead of forming stairs.
            own = own[own[metric].ne(own[metric].shift()) | (own[x] == own[x].max())]
            (lines[name],) = axes.plot(own[x], own[metric].where(own["measured"]), linewidth=1.5, **style)
            if not own["measured"].all():
                guess: dict[str, Any] = {"linewidth": 1, "linestyle": (0, (1, 2))}
                axes.plot(own[x], own[metric], color=style["color"], **guess)
                marks["not evaluated"] = Line2D([], [], color="#777", **guess)
            axes.fill_between(own[x], own["lower_quartile"], own["upper_quartile"], fc=style["color"], alpha=shade)
        levels = {} if x == "rounds" else baseline_levels(self._results, metric, index)
        for method, level in levels.items():
            style = self._style(method) | {"linestyle": (0, (4, 1, 1, 1)), "linewidth": 1}
            lines[f"{method}, at its end"] = axes.axhline(level, **style)
        shown = [*rows[metric].dropna(), *levels.values()]
        if (target := own_target(self._results, index)) and target.metric == metric:
            lines["the target"] = axes.axhline(target.threshold, color="#555", linewidth=0.8, linestyle=(0, (6, 3)))
            shown.append(target.threshold)
        if shown and higher_is_better(self._results, metric):
            finals = [*rows.groupby("method")[metric].last().dropna(), *levels.values(), shown[-1]]
            _fit_rising(axes, shown, least_end=min(finals))
        elif shown:
            _fit_falling(axes, shown, start=rows.loc[rows[x] == 0, metric].max())
        # Methods that end far apart need a logarithmic axis, but not one that ended by diverging.
        ends = rows[rows[x] > 0].groupby("method").tail(1).dropna(subset=metric)[x]
        # So does training that is mostly over in a sliver of the budget.
        soonest = np.fmin(ends.min(), 2 * _mostly_trained(rows, metric, x, higher_is_better(self._results, metric)))
        if ends.max() > 20 * soonest:
            start = max(soonest / 50, rows.loc[rows[x] > 0, x].min())
            log_if_wide(axes, "x", [start, ends.max()])
            axes.set_xlim(start, ends.max())
        axes.set(ylabel=label(readable(metric), 34), xmargin=0)
        canvas.name_axis("x", x)
        return canvas.done(lines | marks)

    def comparison(
        self, measure: str = "time", target: Wanted = None, point: WhichPoint = None, *, ax: Axes | None = None
    ) -> Drawn:
        """Each method's amount to the target, with its 95% interval and a mark for every seed."""
        runs = self._results.rows_at(compared_amounts(self._results, target), point).query("not left_out")
        rows, column = self._estimates(measure, target)
        rows = self._results.rows_at(rows, point).assign(loses=loses_target)
        rows = rows.sort_values(["loses", column, "missed"], kind="stable")
        axes = (canvas := Canvas.with_rows(ax, list(rows["method"]))).axes
        marks, drawn = {}, [*runs[measure].dropna(), *_drawn_limits(rows, column)]
        for y, row in enumerate(rows.to_dict("records")):
            colour, own = self._style(row["method"])["color"], runs[runs["method"] == row["method"]]
            kinds = {
                "a seed": ("|", own["reached"] & ~own["lost"]),
                "lost it again": ("x", own["lost"]),
                "missed: needs more": (">", ~own["reached"]),
            }
            for name, (marker, seeds) in kinds.items():
                if seeds.any():
                    at = own.loc[seeds, measure]
                    (marks[name],) = axes.plot(at, np.full(len(at), y + 0.25), marker, color="#777", markersize=4)
            if np.isfinite(row[column]):
                limits = np.minimum([row[f"{column}_low"], row[f"{column}_high"]], max(drawn))
                axes.plot(limits, [y, y], color=colour, linewidth=2)
                axes.plot(row[column], y, "o", color=colour)
        log_if_wide(axes, "x", drawn)
        canvas.name_axis("x", measure, f"{readable(measure)} to target")
        return canvas.done(marks)

    def spread(
        self, metric: str | None = None, by: By = None, point: WhichPoint = None, *, ax: Axes | None = None
    ) -> Drawn:
        """A metric over the clients at the end: for all, or by `group`, `cell`, `speed` or `client`."""
        metric = metric or main_client_metric(self._results)
        rows = self._results.rows_at(spread(self._results, metric, by), point).replace([np.inf, -np.inf], np.nan)
        methods = list(dict.fromkeys(rows["method"]))
        names = list(rows[by].drop_duplicates().sort_values()) if by else methods
        canvas = Canvas.with_rows(ax, names, row_height=0.1 + 0.11 * len(methods) if by else 0.28)
        axes, lines, step = canvas.axes, {}, 0.75 / max(1, len(methods)) if by else 0
        for place, method in enumerate(methods):
            own, colour = rows[rows["method"] == method], self._style(method)["color"]
            y = pd.Index(names).get_indexer(own[by or "method"]) + (place - (len(methods) - 1) / 2) * step
            axes.hlines(y, own["p10"], own["p90"], color=colour, linewidth=1)
            axes.hlines(y, own["p25"], own["p75"], color=colour, linewidth=4)
            (lines[method],) = axes.plot(own["median"], y, "o", color=colour, markersize=5, mec="white", mew=0.6)
        for line in range(1, len(names) if by else 0):
            axes.axhline(line - 0.5, color="#cfd4da", linewidth=0.7)
        axes.set_xlabel(label(f"{readable(str(metric))} of a client", 55))
        if by in ("cell", "client"):
            axes.set_ylabel(by)
        marks = {"quartiles": 4, "10th to 90th percentile": 1} if by != "client" else {}
        legend = {name: Line2D([], [], color="#777", linewidth=width) for name, width in marks.items()}
        return canvas.done((lines if by else {}) | legend)

    def sweep(self, measure: str = "time", target: Wanted = None, *, ax: Axes | None = None) -> Drawn:
        """Each method's amount to the target, or for a round or a reply if there is none, across the sweep points."""
        results = self._results
        rows, column = self._estimates(measure, target)
        bounds = rows[f"{column}_at_least"].where(rows[column] == np.inf)
        missed = rows["missed" if "missed" in rows else "failed"] > 0
        loses = loses_target(rows) if "lost" in rows else missed & False
        rows = rows.replace(np.inf, np.nan)
        axes = (canvas := Canvas(ax)).axes
        lines, marks, count = {}, {}, len(results.methods)
        for method, own in rows.groupby("method", sort=False):
            at = results.points_of(own) + (results.methods.index(method) - (count - 1) / 2) * min(0.1, 0.6 / count)
            style: dict[str, Any] = {**self._style(method), "marker": "o"}
            if len(results.sweep) > 1:  # Neighbouring points then have no order that a line could show.
                style |= {"marker": "o" if style["linestyle"] == "-" else "x", "linestyle": ""}
            (lines[method],) = axes.plot(at, own[column], markersize=4, linewidth=1.2, **style)
            axes.vlines(at, own[f"{column}_low"], own[f"{column}_high"], color=style["color"], alpha=0.5)
            for name, marker, heights in (
                ("some seeds missed", "o", own[column].where(missed)),
                ("lost it again", "X", own[column].where(loses)),
                ("too many missed: needs more", "^", bounds[own.index]),
            ):
                if heights.notna().any():
                    hollow: dict[str, Any] = {"marker": marker, "linestyle": "", "markersize": 5, "mfc": "white"}
                    axes.plot(at, heights, color=style["color"], zorder=3, **hollow)
                    marks[name] = Line2D([], [], color="#777", **hollow)
        ticks = range(0, len(results.points), -(-len(results.points) // 12))
        names = [label(", ".join(map(str, results.points[tick]["values"].values())), 24) for tick in ticks]
        crowded = sum(map(len, names)) > 45
        axes.set_xticks(ticks, names, rotation=40 * crowded, ha="right" if crowded else "center")
        log_if_wide(axes, "y", [*rows[column].dropna(), *bounds.dropna(), *_drawn_limits(rows, column)])
        axes.set_xlabel(label(", ".join(results.sweep), 55))
        canvas.name_axis("y", measure, readable(measure) + column.removeprefix(measure).replace("_", " "))
        return canvas.done(lines | marks)

    def time_breakdown(self, point: WhichPoint = None, *, ax: Axes | None = None) -> Drawn:
        """Where the time of a mean job went."""
        rows = self._results.rows_at(Activity(self._results).time_breakdown(), point)
        rows = rows[~self._results.is_baseline(rows)]
        axes = (canvas := Canvas.with_rows(ax, list(rows["method"]))).axes
        left, bars = np.zeros(len(rows)), {}
        for phase, colour in _PHASE_COLOURS.items():
            seconds = rows[phase].fillna(0).to_numpy()
            bars[phase] = axes.barh(range(len(rows)), seconds, 0.65, left=left, color=colour)
            left = left + seconds
        canvas.name_axis("x", "time", "mean time a job")
        return canvas.done(bars)

    def sampling(
        self, method: str, seed: int | None = None, point: WhichPoint = None, *, ax: Axes | None = None
    ) -> Drawn:
        """A run's last recorded q, against the clients' times and against their importance. `ax` may be a pair."""
        rows = last_distribution(self._results, self._results.run_index(method, seed, point))
        if rows.empty:
            raise InputError(f"'{method}' recorded no q: the samplers `statistical` and `adaptive` do")
        return distribution_figure(rows, ax)

    def timeline(
        self, method: str, seed: int | None = None, point: WhichPoint = None, jobs: int = 60, *, ax: Axes | None = None
    ) -> Drawn:
        """The first `jobs` jobs of a run, a row for each client that had one."""
        run = self._results.run_index(method, seed, point)
        batches = self._results.scan("jobs", [*TIMES, *IN_CELLS, "client", "outcome"], run)
        rows = pd.concat(batch.nsmallest(jobs, "start") for batch in batches).nsmallest(jobs, "start")
        clients, y = np.unique(rows["client"], return_inverse=True)
        axes = (canvas := Canvas(ax, 3.3)).axes
        edges = phase_edges(rows)
        parts: dict[str, Any] = {}
        for phase, begin, end in zip(PHASES, edges, edges[1:], strict=False):
            parts[phase] = axes.add_collection(boxes(begin, end, y, y, fc=_PHASE_COLOURS[phase]))
        parts |= mark_cells(axes, rows, y)
        parts |= mark_transfers(axes, self._results, run, rows, y, rows["end"].max() if len(rows) == jobs else np.inf)
        if (wasted := (rows["outcome"] != "used").to_numpy()).any():
            (parts["not used"],) = axes.plot(rows["end"][wasted], y[wasted], "x", color="#b00020", markersize=4)
        axes.autoscale_view()
        ticks = range(0, len(clients), len(clients) // 12 + 1)
        axes.set_yticks(ticks, [str(clients[tick]) for tick in ticks])
        canvas.name_axis("x", "time")
        axes.set(ylabel="client", ylim=(max(len(clients), 1) - 0.4, -0.6))
        axes.set_title(label(f"{method}, seed {self._results.runs['seed'][run]}", 50), size=9)
        axes.grid(False, axis="y")
        return canvas.done(parts)

    def loss(self, *, ax: Axes | None = None) -> Drawn:
        """The loss against simulated time at the first sweep point; without metrics, the rounds done."""
        results = self._results
        point = results.cases[0].point if results.cases else 0
        if not (metrics := results.metric_names):
            drawn = self.progress(point, ax=ax)
        else:
            x = "time" if (results.runs["time"] > 0).any() else "cost"
            drawn = self.curves("train_loss" if "train_loss" in metrics else metrics[0], x, point, ax=ax)
        (ax or drawn.axes[0]).set_title(label(point_name(results, point), 55), size=9)
        return drawn

    def progress(self, point: WhichPoint = None, *, ax: Axes | None = None) -> Drawn:
        """Rounds done against simulated time, a line for each of the first 20 seeds."""
        rows = self._results.rows_at(self._results.metrics, point)
        rows = rows[rows["seed"].isin(rows["seed"].unique()[:20]) & rows["time"].notna()]
        axes = (canvas := Canvas(ax)).axes
        lines = {}
        for (method, _), own in rows.groupby(["method", "seed"], sort=False):
            own = own.iloc[np.unique(np.linspace(0, len(own) - 1, 100).astype(int))]
            (lines[method],) = axes.plot(own["time"], own["round"], linewidth=1, alpha=0.7, **self._style(method))
        axes.set(ylabel="rounds", xmargin=0)
        canvas.name_axis("x", "time")
        return canvas.done(lines)

    def _estimates(self, measure: str, target: Wanted) -> tuple[pd.DataFrame, str]:
        suffix = "_to_target"
        if not has_target(self._results, target):
            suffix = "_per_reply" if unlike_rounds(self._results) else "_per_round"
        rows = summary(self._results, target)
        if measure + suffix not in rows:
            raise InputError(unknown("measure", measure, [n.removesuffix(suffix) for n in rows if n.endswith(suffix)]))
        outside = self._results.is_baseline(rows)
        return rows[~outside | outside.all()], measure + suffix

    def _style(self, method: Any) -> dict[str, Any]:
        lap, place = divmod(self._results.methods.index(method), len(_COLOURS))
        return {"color": _COLOURS[place], "linestyle": _DASHES[lap % len(_DASHES)]}


def _mostly_trained(curves: pd.DataFrame, metric: str, x: str, rises: bool) -> float:
    """Where every curve that improves has made nine tenths of its progress; for a loss, on a logarithmic scale."""
    values = curves[metric] if rises else -np.log(curves[metric]) if curves[metric].min() > 0 else -curves[metric]
    gains = values - values.groupby(curves["method"]).transform("first")
    done = (gains > 0) & (gains >= 0.9 * gains.groupby(curves["method"]).transform("max"))
    return curves[done].groupby("method")[x].min().max()


def _drawn_limits(rows: pd.DataFrame, column: str) -> list[float]:
    """The ends of the intervals that are drawn, which may lie decades beyond any seed."""
    limits = rows.loc[np.isfinite(rows[column]), [f"{column}_low", f"{column}_high"]].to_numpy(float)
    return limits[np.isfinite(limits)].tolist()


def _fit_rising(axes: Axes, values: Sequence[float], least_end: float) -> None:
    """Scale the y axis for an accuracy: methods differ near the top, so the first climb is left below."""
    top = max(values)
    if (span := max(3 * (top - least_end), (top - min(values)) / 5)) < top - min(values):
        axes.set_ylim(top - span, top + span / 20)


def _fit_falling(axes: Axes, values: Sequence[float], start: float) -> None:
    """Scale the y axis for a metric that should fall: a method that blows up leaves by the top."""
    kept = [value for value in values if not value > 3 * start > 0]
    log_if_wide(axes, "y", kept)
    if len(kept) < len(values) and min(kept) > 0:
        axes.set_ylim(min(kept) * 0.8, 3 * start)
