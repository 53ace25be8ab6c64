"""Numbers, names and tables as text, shared by the terminal, the report and LaTeX."""

import re
from collections.abc import Iterable
from math import inf, isfinite, isnan
from typing import NamedTuple

from fedsim_des.analysis.folder import Folder


class TextTable(NamedTuple):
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


def interval(estimate: float, low: float, high: float, at_least: float) -> str:
    if estimate == inf:
        return f"> {number(at_least)}" if at_least > 0 else "-"
    if isnan(estimate) or isnan(low) or number(low) == number(high):
        return number(estimate)
    return f"{number(estimate)} [{number(low)}, {'inf' if high == inf else number(high)}]"


def listed(names: Iterable[object]) -> str:
    *most, last = map(plain, names)
    return f"{', '.join(most)} and {last}" if most else last
