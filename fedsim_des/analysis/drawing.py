"""What all figures share: their axes, units, legends and labels."""

from collections.abc import Sequence
from io import BytesIO
from textwrap import fill
from typing import Any, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, Locator, LogLocator, MaxNLocator, NullLocator

from fedsim_des.analysis.wording import UNITS, plain, readable, scale_for

Drawn = Any
"""A new `Figure`, or the `ax` that was given. Returning that one's figure would show it twice in a notebook."""
WIDTH = 4.8
_DPI = 150
_AXES = {"time": "simulated time", "bytes": "data moved"}


class OwnFigure(Figure):
    """A figure that a notebook shows even if pyplot was never imported."""

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        image = BytesIO()
        self.savefig(image, format="png", dpi=_DPI)
        return image.getvalue(), {"width": round(110 * self.get_figwidth())}


class Canvas:
    """The axes to draw on: the user's, or those of a new figure."""

    def __init__(self, ax: Axes | None, height: float = 3) -> None:
        self.figure = OwnFigure((WIDTH, height), layout="constrained") if ax is None else None
        self.axes = cast(Axes, self.figure.subplots() if self.figure else ax)
        self.axes.spines[["top", "right"]].set_visible(False)
        self.axes.grid(color="#e8eaed", linewidth=0.7)
        self.axes.set_axisbelow(True)
        if self.figure:
            self.axes.tick_params(labelsize=9)
        if self.axes.get_xscale() == "linear":
            self.axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))

    @classmethod
    def with_rows(cls, ax: Axes | None, rows: Sequence[object], row_height: float = 0.28) -> "Canvas":
        """With a labelled row for each of `rows`, from the top."""
        names = [label(row, 20) for row in rows]
        lines = max((name.count("\n") for name in names), default=0) + 1
        canvas = cls(ax, max(1.7, 0.7 + len(names) * max(row_height, 0.16 * lines)))
        canvas.axes.set_yticks(range(len(names)), names)
        canvas.axes.set_ylim(len(names) - 0.4, -0.6)
        canvas.axes.grid(False, axis="y")
        return canvas

    def name_axis(self, which: str, measure: str, name: str | None = None) -> None:
        """Label an axis whose limits are final, in the unit that suits them. The data stay in base units."""
        axis = getattr(self.axes, f"{which}axis")
        name = name or _AXES.get(measure) or readable(measure)
        low, high = np.abs(getattr(self.axes, f"get_{which}lim")())
        typical = np.sqrt(low * high) if axis.get_scale() == "log" else max(low, high)
        size, unit = scale_for(typical, UNITS.get(measure, ""))
        if size != 1:
            axis.set_major_locator(_InUnits(axis.get_major_locator(), size))
        if unit:
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value / size:g}"))
        axis.set_label_text(label(f"{name} ({unit})" if unit else name, 55 if which == "x" else 34))

    def done(self, handles: dict[Any, Any]) -> Drawn:
        """Add a legend. In a figure of our own it goes below the axes, which makes the figure taller by as much."""
        labels = [label(name) for name in handles]
        if self.figure is None:
            for handle, text in zip(handles.values(), labels, strict=True):
                handle.set_label(text)  # For a legend that the user makes later.
            if handles:
                self.axes.legend(handles.values(), labels, fontsize=8.5)
            return self.axes
        if handles:
            widths = [min(30, len(text)) + 7 for text in labels]
            columns = len(labels) if sum(widths) <= 66 else max(2, 66 // max(widths))
            look: dict[str, Any] = {"frameon": False, "fontsize": 8.5, "columnspacing": 1}
            self.figure.legend(handles.values(), labels, loc="outside lower center", ncols=columns, **look)
            lines = -(-sum(text.count("\n") + 1 for text in labels) // columns)
            self.figure.set_figheight(self.figure.get_figheight() + 0.1 + 0.18 * lines)
        return self.figure


class _InUnits(Locator):
    """Ticks at round numbers of a larger or smaller unit."""

    def __init__(self, inner: Locator, size: float) -> None:
        self.inner: Locator = inner.inner if isinstance(inner, _InUnits) else inner
        self.size = size

    def __call__(self) -> Any:
        assert self.axis is not None
        return self.tick_values(*self.axis.get_view_interval())

    def tick_values(self, vmin: float, vmax: float) -> Any:
        return np.asarray(self.inner.tick_values(vmin / self.size, vmax / self.size)) * self.size


def boxes(begin: Any, end: Any, first: Any, last: Any, shown: Any = np.s_[:], **look: Any) -> PolyCollection:
    """A timeline's bars, each from `begin` to `end` across the rows `first` to `last`."""
    low, high = first - 0.4, last + 0.4
    corners = np.array([[begin, low], [end, low], [end, high], [begin, high]], float)
    return PolyCollection(list(corners.transpose(2, 0, 1)[shown]), **look)


def label(text: object, width: int = 30) -> str:
    """Users' text, wrapped, and never read as mathematics."""
    return fill(plain(text), width, max_lines=3, placeholder="...").replace("$", r"\$")


def log_if_wide(axes: Axes, which: str, values: Sequence[float]) -> None:
    if not values or min(values) <= 0 or max(values) < 5 * min(values):
        return
    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    # Labels side by side need more room than labels above each other.
    if max(values) < (60 if which == "x" else 300) * min(values):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    # Plain numbers: laying out powers of ten as mathematics would take longer than the rest of the figure.
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_locator(NullLocator())
