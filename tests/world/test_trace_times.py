"""Dates in traces, and FLASH's own files."""

import json

import numpy as np
import pytest

from fedsim_des.core.errors import InputError
from fedsim_des.core.units import NS
from fedsim_des.world.world import online_counts
from tests.world.worlds import fleet_of

HOUR = 3600


@pytest.fixture
def online(tmp_path):
    """How many clients are online in the middle of each of the first hours."""

    def count(text, format, clients, hours, **options):
        (tmp_path / "trace").write_text(text)
        spec = {"kind": "trace", "format": format, "path": tmp_path / "trace", **options}
        fleet = fleet_of({"availability": spec}, clients)
        return online_counts(fleet, 0, (np.arange(hours) * HOUR + HOUR // 2) * NS).tolist()

    return count


def stays(*cells):
    return 'client,start,end\na,"{}","{}"\nb,"{}","{}"\n'.format(*cells)


@pytest.mark.parametrize(
    "cells",
    [
        ("1 Mar 2024", "2 Mar 2024", "1 Mar 2024 12:00", "13 Mar 2024"),
        ("March 1, 2024 12:00 AM", "Mar 2nd, 2024", "Friday, March 1, 2024 at 12:00 p.m.", "2024-03-13"),
        ("01-Mar-24", "02-MAR-24 0:00", "Fri, 01 Mar 2024 13:00:00 +0100", "Wed Mar 13 00:00:00 UTC 2024"),
        ("2024/3/1", "2024.03.02_00.00.00", "2024/03/01T12:00Z", "2024-3-13"),
        ("01/03/2024", "02/03/2024 00:00", "01/03/2024 12:00", "13/03/2024"),
        ("3/1/24", "3/2/24 12:00 am", "3/1/24 12:00 PM", "3/13/24"),
        ("1.3.2024", "2.3.2024", "1.3.2024 12:00:00,0", "13.3.2024"),
    ],
)
def test_unambiguous_dates_are_read(online, cells):
    assert online(stays(*cells), "csv", 2, 290) == [1] * 12 + [2] * 12 + [1] * 264 + [0] * 2


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (("1/3/2024", "2/3/2024", "1/3/2024", "12/3/2024"), "row 2.*order of day, month and year"),
        (("13/3/2024", "3/14/2024", "13/3/2024", "15/3/2024"), "order of day, month and year"),
        (("1 Mar 2024", "31 Feb 2024", "1 Mar 2024", "2 Mar 2024"), "'31 Feb 2024'; expected a date"),
        (("1 Mar 2024 9:00 CET", "2 Mar 2024", "1 Mar 2024", "2 Mar 2024"), "CET'; expected a date"),
        (("1 Mar 2024 25:00", "2 Mar 2024", "1 Mar 2024", "2 Mar 2024"), "expected a date"),
        ((45352, 45353, 45352.5, 45364), "day numbers"),
        ((45352, 45353, 45352, 45364), "day numbers"),
    ],
)
def test_doubtful_dates_are_refused(online, cells, message):
    with pytest.raises(InputError, match=message):
        online(stays(*cells), "csv", 2, 1)


def test_the_unit_of_times(online):
    assert online(stays(45352, 45352.125, 45352.0416667, 45352.25), "csv", 2, 7, time_unit="day") == [
        1,
        2,
        2,
        1,
        1,
        1,
        0,
    ]
    assert online(stays(0, 2, 1, 3), "csv", 2, 4, time_unit="h") == [1, 2, 1, 0]
    assert online(stays(36000, 43200, 39600, 46800), "csv", 2, 14)[9:] == [0, 1, 2, 1, 0]
    assert online(stays(37799, 37801, 37790, 37810), "csv", 2, 11, time_unit="s")[10] == 2


def log(*events):
    return "".join(f"2020-01-29 {hour:02}:00:00\t{event}\n" for hour, event in events)


def test_both_of_flashs_files_give_the_same_stays(online):
    ready = [(0, "WIFI"), (1, "screen_lock"), (1, "55%"), (2, "battery_charged_on")]
    changes = [(3, "screen_on"), (4, "4G"), (5, "wifi"), (6, "screen_unlock"), (7, "screen_lock"), (9, "screen_off")]
    logs = [log(*ready, *changes), log(*ready, (3, "battery_charged_off")), log(*ready) + "broken\n", ""]
    traces = {str(n): {"guid": f"phone{n}", "model": "x", "messages": own} for n, own in enumerate(logs)}
    day = 27 * 24 * HOUR
    timers = {
        f"phone{n}": {
            "isSuccess": bool(own),
            "trace_start": day if own else None,
            "trace_end": day + 9 * HOUR if own else None,
            "ready_time": (day + HOUR * np.array(own)).tolist(),
        }
        for n, own in enumerate([[[2, 4], [5, 6]], [[2, 3]], [], []])
    }
    for content in (traces, timers):
        assert online(json.dumps(content), "flash", 4, 10) == [0, 0, 2, 1, 0, 1, 0, 0, 0, 0]
        assert online(json.dumps(content), "flash", 4, 4, offset="25h", period="24h") == [0, 2, 1, 0]
    with pytest.raises(InputError, match=r"no usable record.*a time, a tab and an event"):
        online(json.dumps({"0": traces["2"]}), "flash", 1, 1)
    with pytest.raises(InputError, match="device 0: expected FLASH's 'messages'"):
        online('{"0": {"active": []}}', "flash", 1, 1)
