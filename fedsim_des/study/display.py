"""Showing how far a study has come: live in a terminal or a notebook, and as plain lines in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import isnan, nan
from typing import Any

import pyarrow as pa
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from fedsim_des.analysis.wording import number, plain, with_unit
from fedsim_des.study.planning.plan import Case

MOST_METHODS = 12
FIRST_LINE, LONGEST_SILENCE = 10.0, 300.0
"""Seconds between a log's lines: a quarter of the time so far, within these."""


class Status:
    """The runs done, and each method's latest evaluation. `changed` is called whenever there is news."""

    def __init__(self, title: str, runs: int, done: int) -> None:
        self.title, self.runs, self.done, self.done_before = plain(title), runs, float(done), float(done)
        self.began = time.monotonic()
        self.changed: Callable[[], None] = lambda: None
        self._first: tuple[float, float] | None = None
        """The time and the work of the first progress. Starting up came before it, and says nothing of the pace."""
        self._latest: dict[str, dict[int, dict[str, Any]]] = {}
        self._lines: dict[str, str] = {}

    def advance(self, done: float, done_before: float) -> None:
        self.done, self.done_before = done, done_before
        if self._first is None and done > done_before:
            self._first = self.elapsed, done - done_before
        self.changed()

    def evaluated(self, case: Case, rows: pa.Table) -> None:
        """Take new rows of `metrics`."""
        target, seeds = case.setup.scenario.target, self._latest.setdefault(case.id, {})
        metrics = [target.metric] if target and target.metric in case.setup.metrics else case.setup.metrics[:1]
        last = {seed: index for index, seed in enumerate(rows["seed"].to_pylist())}
        columns = rows.select(["round", "time", *metrics])
        seeds.update(zip(last, columns.take(list(last.values())).to_pylist(), strict=True))
        mean = {name: _mean([row[name] for row in seeds.values()]) for name in columns.column_names}
        point = ", ".join(f"{key} = {value}" for key, value in case.setup.values.items())
        facts = [f"{name} {mean[name]:.4g}" for name in metrics if not isnan(mean[name])]
        facts.append(f"round {number(round(mean['round']))}")
        facts += [] if case.method.is_baseline else [f"{with_unit(mean['time'], 's')} simulated"]
        who = case.name + f" at {point}" * bool(point)
        line = plain(f"{who}: {', '.join(facts)}" + f" (mean of {len(seeds)} seeds)" * (len(seeds) > 1))
        # A new dict, as another thread may be drawing the old one.
        lines = self._lines | {case.name: line}
        self._lines = dict(list(lines.items())[-MOST_METHODS:])

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.began

    def headline(self) -> str:
        text = f"{self.title}: {int(100 * self.done / self.runs)}% of {self.runs} run{'s' * (self.runs > 1)}"
        if self.done >= self.runs:
            return f"{text} in {with_unit(self.elapsed, 's')}"
        since, early = self._first or (self.elapsed, 0.0)
        taken, made = self.elapsed - since, self.done - self.done_before - early
        if made <= 0 or taken < 2:
            return text
        return f"{text}, about {with_unit(round(taken * (self.runs - self.done) / made) or 1, 's')} left"

    def methods(self) -> list[str]:
        return [f"  {line}" for line in self._lines.values()]

    def text(self) -> str:
        return "\n".join([self.headline(), *self.methods()])


@contextmanager
def showing(status: Status) -> Iterator[None]:
    console = Console(stderr=True)
    if console.is_jupyter:
        from IPython.display import display

        # Rich's own live display needs ipywidgets, and warns at every refresh without it.
        handle = display({"text/plain": status.text()}, raw=True, display_id=True)
        with _at_intervals(status, lambda: handle.update({"text/plain": status.text()}, raw=True), lambda: 0.5):
            yield
    elif console.is_interactive:
        with Live(console=console, transient=True, get_renderable=lambda: _drawn(status)):
            yield
    else:

        def write() -> None:
            console.out(status.text(), highlight=False)

        write()
        with _at_intervals(status, write, lambda: min(max(FIRST_LINE, status.elapsed / 4), LONGEST_SILENCE)):
            yield


@contextmanager
def _at_intervals(status: Status, show: Callable[[], None], gap: Callable[[], float]) -> Iterator[None]:
    due = gap()

    def changed() -> None:
        nonlocal due
        if status.elapsed >= due and status.done < status.runs:
            due = status.elapsed + gap()
            show()

    status.changed = changed
    yield
    show()


def _mean(values: list[float | None]) -> float:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else nan


def _drawn(status: Status) -> Group:
    lines = [Text(line, no_wrap=True, overflow="ellipsis") for line in (status.headline(), *status.methods())]
    return Group(*lines, ProgressBar(status.runs, status.done, width=60))
