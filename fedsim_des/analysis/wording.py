"""Numbers, names and tables as text, shared by the terminal, the report and LaTeX."""

import re
from collections.abc import Iterable
from math import inf, isfinite, isnan
from typing import NamedTuple

from fedsim_des.analysis.folder import Folder


def _prefixed(name: str, size: float = 1) -> dict[str, float]:
    return {prefix + name: size * 1000**power for power, prefix in enumerate(["", *"kMGT"])}


_SCALES = {
    "s": {"us": 1e-6, "ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": 86400},
    "B": _prefixed("B"),
    "B/s": _prefixed("bit/s", 1 / 8),
    "FLOP/s": _prefixed("FLOP/s"),
    "J": {"mJ": 1e-3} | _prefixed("J"),
    "W": {"mW": 1e-3} | _prefixed("W"),
}
_LEAST = {"min": 1000 / 60, "h": 3, "d": 3}
"""Fewer of these read better in the unit below."""
UNITS = {"time": "s", "bytes": "B", "energy": "J", "local_cost": "gradient calls"}
"""Of the amounts that a run spends."""
_WORDS = {"auroc": "AUROC", "f1": "F1", "mae": "MAE", "r2": "R²", "grad": "gradient", "train": "training"}


class TextTable(NamedTuple):
    """Cells as text. The first `labels` columns name a row; the rest hold numbers."""

    caption: str
    header: list[str]
    rows: list[list[str]]
    labels: int = 1


def plain(text: object) -> str:
    """Users' text on one line, without control characters."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(text))


def readable(name: str) -> str:
    """A column's name in words: `test_auroc_p10` is `test AUROC, 10th percentile of clients`."""
    if found := re.fullmatch(r"(.+)_p(\d+(?:\.\d+)?)", name):
        ending = "" if found[2][-2:-1] == "1" else {"1": "st", "2": "nd", "3": "rd"}.get(found[2][-1])
        return f"{readable(found[1])}, {found[2]}{ending or 'th'} percentile of clients"
    return plain(" ".join(_WORDS.get(word, word) for word in name.split("_")))


def number(value: float) -> str:
    """Three significant digits, or all whole ones."""
    if not isfinite(value):
        return "-"
    if abs(value) < 1e7 and (abs(value) >= 99.95 or value == round(value)):
        return f"{value:.0f}"
    return f"{value:#.3g}"


def scale_for(value: float, unit: str) -> tuple[float, str]:
    """The unit in which a value of the base `unit` reads best, and that unit's size."""
    steps = _SCALES.get(unit, {unit: 1})
    fitting = [name for name, size in steps.items() if abs(value) >= size * _LEAST.get(name, 0.9995)]
    name = fitting[-1] if fitting else next(iter(steps)) if value or unit not in steps else unit
    return steps[name], name


def with_unit(value: float, unit: str, like: float = 0) -> str:
    """A value in a base unit, as a scenario would write it: 3.9e6 bytes a second are `31.2 Mbit/s`.

    Values that stand side by side share the unit of `like`.
    """
    if not isfinite(value):
        return "-"
    size, name = scale_for(like if 0 < like < inf else value, unit)
    return f"{number(value / size)} {name}".strip()


def percent(share: float) -> str:
    return "-" if isnan(share) else "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def point_name(folder: Folder, point: int) -> str:
    return plain(", ".join(f"{key} = {value}" for key, value in folder.points[point]["values"].items()))


def interval(estimate: float, low: float, high: float, at_least: float) -> str:
    if estimate == inf:
        return f"> {number(at_least)}" if at_least > 0 else "-"
    if isnan(estimate) or isnan(low) or number(low) == number(high):
        return number(estimate)
    return f"{number(estimate)} [{number(low)}, {'inf' if high == inf else number(high)}]"


def metric_interval(estimate: float, low: float, high: float) -> str:
    """With four digits, as accuracies differ late."""
    if not isfinite(estimate):
        return "-"
    return f"{estimate:.4g}" + ("" if isnan(low) or f"{low:.4g}" == f"{high:.4g}" else f" [{low:.4g}, {high:.4g}]")


def listed(names: Iterable[object]) -> str:
    *most, last = map(plain, names)
    return f"{', '.join(most)} and {last}" if most else last
