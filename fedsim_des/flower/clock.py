"""The `time` module as an app sees it. Libraries and other threads keep the host's clock."""

import datetime as dates
import math
import sys
import threading
import time
import timeit
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta, tzinfo
from types import ModuleType, SimpleNamespace
from typing import Any

from fedsim_des.core.units import ticks
from fedsim_des.flower.grid import SimulatedGrid

Replacement = tuple[Any, str, Any]
"""An object, the name of one of its attributes, and what stands in for that."""
_READINGS = [name + unit for name in ("time", "monotonic", "perf_counter") for unit in ("", "_ns")]
_here = threading.local()


class _AnyDatetime(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, datetime)


class Clock:
    """The server reads the simulated time and sleeps in it. A client's time is the fleet's, so it skips its sleeps."""

    def __init__(self, grid: SimulatedGrid, is_apps: Callable[[str], bool]) -> None:
        self.grid, self.is_apps = grid, is_apps
        self._skipped = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        _here.clock = self
        try:
            yield
        finally:
            _here.clock = None

    def replacements(self) -> list[Replacement]:
        return [
            *((time, name, _stand_in(name)) for name in ("sleep", *_READINGS)),
            (timeit, "default_timer", _stand_in("perf_counter")),
            (sys.modules["flwr.app.message.message"], "now", lambda: datetime.fromtimestamp(self.grid.fed.now, UTC)),
            (sys.modules["flwr.serverapp.strategy.strategy_utils"], "sleep", self._poll_for_nodes),
        ]

    def set_dates(self, modules: Iterable[ModuleType]) -> None:
        """Let `datetime.now` follow this clock in these modules. It starts from today, as apps name folders by it."""
        began, grid = datetime.now(UTC), self.grid

        class Dated(datetime, metaclass=_AnyDatetime):
            @classmethod
            def now(cls, tz: tzinfo | None = None) -> Any:
                if grid.nodes.at_work:
                    return datetime.now(tz)
                grid.look()
                moment = began + timedelta(seconds=grid.fed.now)
                return moment.astimezone(tz) if tz else moment.astimezone().replace(tzinfo=None)

            @classmethod
            def utcnow(cls) -> Any:
                return cls.now(UTC).replace(tzinfo=None)

        twins = {id(datetime): Dated, id(dates): SimpleNamespace(**vars(dates) | {"datetime": Dated})}
        for names in map(vars, modules):
            names |= {name: twins[id(value)] for name, value in names.items() if id(value) in twins}

    def call(self, name: str, real: Callable, *seconds: float) -> Any:
        grid, whole = self.grid, name.endswith("_ns")
        if name == "sleep":
            if not grid.nodes.at_work:
                return grid.sleep(*seconds)
            self._skipped += seconds[0]
            return None
        if grid.nodes.at_work:
            return real() + (ticks(self._skipped) if whole else self._skipped)
        grid.look()
        return ticks(grid.fed.now) if whole else grid.fed.now

    def _poll_for_nodes(self, period: float) -> None:
        """Flower's strategies count the nodes once in each period. Skip the counts that cannot have changed."""
        fed, began = self.grid.fed, self.grid.fed.now
        self.grid.wait_for_node()
        periods = max(1, math.ceil(round((fed.now - began) / period, 9)))
        self.grid.sleep(began + periods * period - fed.now)


def _stand_in(name: str) -> Callable:
    """It asks who calls, and holds no run, since a library that is imported meanwhile may keep it for good."""
    real = getattr(time, name)

    def stand_in(*seconds: float) -> Any:
        clock = getattr(_here, "clock", None)
        if clock and clock.is_apps(sys._getframe(1).f_globals.get("__name__", "")):
            return clock.call(name, real, *seconds)
        return real(*seconds)

    return stand_in
