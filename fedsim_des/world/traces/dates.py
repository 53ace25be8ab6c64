"""Dates as people spell them."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time

import numpy as np

from fedsim_des.core.tabular import Sheet

_DOTTED = re.compile(r"(?<=\d)[_ t](\d\d)\.(\d\d)\.(\d\d)$")
_CLOCK = re.compile(
    r"(?:(?<=\d)t|at )?(?<!\d)(\d\d?)(:\d\d(?::\d\d(?:[.,]\d+)?)?)"
    r" ?([ap]\.?m\.?)? ?(?:z|utc|gmt)?([-+]\d\d:?(?:\d\d)?)?"
)
_NO_PART = re.compile(r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b|\bof\b|(?<=sep)t\b")
_NAMED = [
    order.format(month, year) for order in ("%d {} {}", "{} %d {}") for month in ("%b", "%B") for year in ("%Y", "%y")
]
_PLAIN = {"%Y %m %d", "%Y %b %d", "%Y %B %d", *_NAMED}
_RIVALS = {"%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d"}
"""Orders that may fit the same text. Only those that fit all such dates of a file count."""


def dates(table: Sheet, columns: Sequence[str], date_format: str | None) -> np.ndarray:
    """Columns of dates, in Unix time. Whether the day or the month comes first is settled for all of them at once."""
    texts = [table.text(column) for column in columns]
    times = np.array([[_exact(cell, date_format) for cell in cells] for cells in texts])
    unread = [] if date_format else np.argwhere(np.isnan(times)).tolist()
    parts = [_split(texts[column][row]) for column, row in unread]
    readings = {day: _readings(day) for day in {day for day, _ in parts}}
    orders = _PLAIN | _RIVALS.intersection(*(own for own in readings.values() if own.keys() & _RIVALS))
    days = {day: {own[order] for order in own.keys() & orders} for day, own in readings.items()}
    doubtful = np.zeros(times.shape, bool)
    for (column, row), (day, clock) in zip(unread, parts, strict=True):
        doubtful[column, row] = bool(readings[day]) and len(days[day]) != 1
        if len(days[day]) == 1 and clock:
            times[column, row] = _stamp(datetime.combine(min(days[day]), clock))
    example = "set 'date_format', such as '%d/%m/%Y %H:%M'"
    for name, own, unsure in zip(columns, times, doubtful, strict=True):
        table.refuse(unsure, name, f"the file does not show the order of day, month and year; {example}")
        table.refuse_unread(own, name, f"expected a date like {date_format or f'2024-03-01 14:30; or {example}'}")
    return times.T


def _stamp(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _exact(cell: str, date_format: str | None) -> float:
    try:
        return _stamp(datetime.strptime(cell, date_format) if date_format else datetime.fromisoformat(cell))
    except ValueError:
        return math.nan


def _split(cell: str) -> tuple[str, time | None]:
    """The text of the day, and the time of day; None for one that cannot be."""
    cell = _DOTTED.sub(r" \1:\2:\3", cell.lower())
    if not (found := _CLOCK.search(cell)):
        return cell, time()
    day, (hours, rest, half, zone) = f"{cell[: found.start()]} {cell[found.end() :]}", found.groups("")
    hour = int(hours) % 12 + 12 * half.startswith("p") if half and int(hours) <= 12 else int(hours)
    try:
        return day, time.fromisoformat(f"{hour:02}{rest}{zone}")
    except ValueError:
        return day, None


def _readings(day: str) -> dict[str, date]:
    """The date under each order that fits."""
    words, found = " ".join(re.findall(r"\d+|[^\W\d_]+", _NO_PART.sub("", day))), {}
    for order in _PLAIN | _RIVALS if words.count(" ") == 2 else ():
        with suppress(ValueError):
            found[order] = datetime.strptime(words, order).date()
    return found
