"""How a run suspends for numbers. There is no event loop: a driver collects the requests of many runs."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from fedsim_des.core.work import Result
from fedsim_des.engine.task import Task
from fedsim_des.problems.instance import Instance

Item = TypeVar("Item")
Answer = TypeVar("Answer")


@dataclass
class Request(Generic[Item, Answer]):
    items: list[Item]

    def __await__(self) -> Generator["Request", Any, list[Answer]]:
        return (yield self)


@dataclass
class Compute(Request[Task, Result]):
    """The replies to some jobs."""


@dataclass
class Score(Request[tuple[Instance, Any, Any], dict[str, Any]]):
    """Metrics of some models."""

    metrics: tuple[str, ...]
