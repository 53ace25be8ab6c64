"""Turning a validation error into a message with file, line, key and value."""

import re
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from fedsim_des.core.errors import InputError

Key = tuple[str | int, ...]
MOST_SHOWN = 8
_WITH_EXPONENT = re.compile(r"\d+(\.\d+)?[eE]\+?\d+")


class LocatedError(InputError):
    """An error whose message already says where it is."""


@dataclass(frozen=True)
class Origin:
    """A scenario's data as written, for finding out where a key came from."""

    data: Mapping
    name: str

    @contextmanager
    def located(self, *prefix: str | int) -> Iterator[None]:
        """Give the errors raised inside their place. Their keys are relative to `prefix`."""
        try:
            yield
        except LocatedError:
            raise
        except ValidationError as error:
            raise LocatedError(self._describe_all(error, prefix)) from None
        except InputError as error:
            raise LocatedError(self.describe((*prefix, *error.key), str(error))) from error.__cause__

    def describe(self, key: Key, cause: str) -> str:
        place, path, value = self._find(key)
        found = "" if value is ... or isinstance(value, Mapping) else f" (found: {_show(value)})"
        return ": ".join(filter(None, [place, ".".join(map(str, path)), cause])) + found

    def _describe_all(self, error: ValidationError, prefix: Key) -> str:
        # A union reports each of its alternatives, so the causes for one value are joined.
        causes: dict[Key, dict[str, None]] = {}
        for problem in error.errors():
            if problem["type"] == "too_short" and len(problem["input"]) >= problem["ctx"]["min_length"]:
                continue  # Only the failure of its items made it short.
            raised = problem.get("ctx", {}).get("error")
            key = (*prefix, *problem["loc"], *getattr(raised, "key", ()))
            cause = str(raised) if isinstance(raised, Exception) else _reword(problem["msg"])
            if problem["type"] == "int_parsing":
                cause = "should be a whole number" + " without quotes" * bool(
                    _WITH_EXPONENT.fullmatch(str(problem["input"]))
                )
            if problem["type"] == "missing":
                key, cause = key[:-1], f"the key '{key[-1]}' is missing" if isinstance(key[-1], str) else "too short"
            causes.setdefault(self._find(key)[1], {})[cause] = None
        return "\n".join(self.describe(key, ", or ".join(causes[key])) for key in list(causes)[:MOST_SHOWN])

    def _find(self, key: Key) -> tuple[str, Key, Any]:
        """Follow a key as far as it was written. Parts that pydantic adds, such as a union's tags, are skipped."""
        node: Any = self.data
        place = self.name
        path: list[str | int] = []
        for part in key:
            defaults = self.data.get("defaults")
            in_method = len(path) == 2 and path[0] == "methods"
            if in_method and not _holds(node, part) and _holds(defaults, part):
                node = defaults
            if _holds(node, part):
                place, node = getattr(node, "places", {}).get(part, place), node[part]
                path.append(part)
        return place, tuple(path), node if path else ...


def _holds(node: Any, part: str | int) -> bool:
    if isinstance(node, Mapping):
        return part in node
    return isinstance(node, list | tuple) and isinstance(part, int) and part < len(node)


def _show(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "nothing", True: "true", False: "false"}[value]
    return f"{value:.80}" if isinstance(value, str) else reprlib.repr(list(value) if isinstance(value, list) else value)


def _reword(message: str) -> str:
    message = message.replace("Input should", "should").replace("a valid tuple", "a list").replace("Tuple", "the list")
    return "should be a mapping of keys to values" if "valid dictionary" in message else message
