"""The energy that clients draw by being online."""

import math
from typing import Any

import numpy as np

from fedsim_des.core.units import NS
from fedsim_des.world.curves import NEVER
from fedsim_des.world.presence import Presence

_FEWEST_CHANGES = 4096


class IdleMeter:
    """The joules that a group would have drawn by now if it had had no job. The clock only moves on.

    A reading is a binary search. The comings and goings are listed a stretch of time at once, and stretches are sized
    to hold about one for each client, so that the pass over the fleet is paid for by them.
    """

    def __init__(self, watts: np.ndarray, presence: Presence | None) -> None:
        self._presence = presence
        self._watts = watts.sum(keepdims=True) if presence is None or presence.together else watts
        self.restore([0, NS // 1000 if presence else NEVER, 0.0])

    def joules(self, time: int) -> float:
        while time > self._end < NEVER:
            changes, wanted = len(self._times), max(len(self._watts), _FEWEST_CHANGES)
            length = math.ceil((self._end - self._start) * min(16, wanted / changes))
            self.restore([self._end, min(self._end + length, NEVER), self.joules(self._end)])
        index = self._times.searchsorted(time, "right") - 1
        return self._joules.item(index) + self._power.item(index) * (time - self._times.item(index)) / NS

    def snapshot(self) -> list[Any]:
        return [self._start, self._end, self._joules.item(0)]

    def restore(self, stretch: list[Any]) -> None:
        """Go to a stretch, given by its start, its end and the joules at its start."""
        self._start, self._end, before = stretch
        clients, times = np.arange(len(self._watts)), np.full(len(self._watts), self._start)
        online = np.ones(len(clients))
        if self._presence:
            first = clients, times, self._presence.online(clients, self._start)
            found = zip(first, *self._presence.changes(clients, self._start, self._end), strict=True)
            clients, times, online = map(np.concatenate, found)
        order = np.lexsort((times, clients))
        clients, times, online = clients[order], times[order], online[order].astype(float)
        steps = np.where(times == self._start, online, np.diff(online, prepend=0)) * self._watts[clients]
        self._times, places = np.unique(times, return_inverse=True)
        self._power = np.cumsum(np.bincount(places, steps)).clip(min=0)
        self._joules = before + np.append(0, np.cumsum(self._power[:-1] * np.diff(self._times))) / NS
