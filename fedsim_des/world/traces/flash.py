"""The records of FLASH (Yang et al., WWW 2021): phones' event logs, and the ready times that it makes of them."""

import math
from datetime import datetime
from typing import Any

import numpy as np

from fedsim_des.world.traces.files import LeftOut, numbers

EPOCH = datetime(2020, 1, 2)
"""What FLASH counts its seconds from."""
UNREADABLE = "with a line that is not a time, a tab and an event"
_EVENTS = {
    "screen_lock": ("locked", True),
    "screen_unlock": ("locked", False),
    "battery_charged_on": ("charging", True),
    "battery_charged_off": ("charging", False),
    "wifi": ("wifi", True),
} | dict.fromkeys(("2g", "3g", "4g", "5g", "unknown"), ("wifi", False))


def read_phone(name: Any, record: dict[str, Any], left_out: LeftOut) -> tuple[Any, np.ndarray, float]:
    """A phone's name, its sessions, and when its log begins, or NaN. An unusable log has no session."""
    if "messages" in record and isinstance(messages := record["messages"] or "", str):
        name = record["guid"] if isinstance(record.get("guid"), str) else name
        try:
            return name, *_replay(messages)
        except ValueError:
            left_out[UNREADABLE] += 1
    elif "ready_time" not in record:
        raise ValueError(f"device {str(name)[:40]}: expected FLASH's 'messages' or its 'ready_time'")
    elif record.get("isSuccess", True):
        (began,) = numbers(name, [record.get("trace_start")], "'trace_start' in seconds")
        return name, numbers(name, record["ready_time"], "'ready_time' to list [start, end] in seconds", 2), began
    return name, np.empty((0, 2)), np.nan


def _replay(messages: str) -> tuple[np.ndarray, float]:
    """A phone is ready while it is locked, charging and on Wi-Fi. As in FLASH, an unended session is left out."""
    state = {"locked": False, "charging": False, "wifi": False}
    switches: list[float] = []
    began = np.nan
    for line in filter(None, map(str.strip, messages.replace("\0", "").split("\n"))):
        stamp, event = map(str.strip, line.split("\t"))
        seconds = (datetime.fromisoformat(stamp).replace(tzinfo=None) - EPOCH).total_seconds()
        began = seconds if math.isnan(began) else began
        if change := _EVENTS.get(event.lower()):
            state[change[0]] = change[1]
            if all(state.values()) != len(switches) % 2:
                switches.append(seconds)
    return np.reshape(switches[: len(switches) // 2 * 2], (-1, 2)), began
