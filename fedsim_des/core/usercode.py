"""The user's own files and code, as a scenario names them."""

import importlib
import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import reduce
from inspect import Parameter
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from fedsim_des.core.errors import InputError, unknown
from fedsim_des.core.streams import stream
from fedsim_des.core.userfiles import FILES, load_file


class Located(str):
    """A string from a scenario file, which knows the folder that its paths are relative to."""

    folder: Path


@dataclass
class Loading:
    """One loading of a scenario. Code can read anything, so what it gave is not trusted at the next one."""

    name: str = field(default_factory=lambda: uuid4().hex, compare=False)


_loading: ContextVar[Loading] = ContextVar("loading")


def current_loading() -> Loading:
    return _loading.get(None) or Loading()


@contextmanager
def one_loading() -> Iterator[None]:
    """All that is validated within belongs together, as the points of a sweep do."""
    token = _loading.set(Loading())
    try:
        yield
    finally:
        _loading.reset(token)


def locate(value: str | Path, folder: Path | None = None) -> Path:
    """The absolute form of a path: relative to the scenario file that holds it, or else to the working folder."""
    return (Path(folder or getattr(value, "folder", ".")) / Path(value).expanduser()).resolve()


def load_attribute(reference: str) -> Any:
    """The object that `module:attribute` or `file.py:attribute` names."""
    source, _, attribute = reference.rpartition(":")
    if not source or not attribute[:1].isidentifier():
        raise ValueError("this is neither a valid value nor a name of your own code, such as my_code.py:name")
    try:
        if source.endswith(".py"):
            module = load_file(locate(source, getattr(reference, "folder", None)))
        else:
            module = importlib.import_module(source)
    except Exception as error:
        raise ValueError(f"cannot load {source}: {type(error).__name__}: {error}") from error
    try:
        code = reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise ValueError(unknown(f"name in {source}:", attribute, (n for n in vars(module) if n[0] != "_"))) from None
    if not hasattr(code, "__qualname__"):
        _OBJECTS[id(code)] = code, f"{FILES.get(module.__name__, source)}:{attribute}"
    return code


def reference_to(code: Any) -> str:
    """The name under which a scenario finds this function, class or object again."""
    if id(code) in _OBJECTS:
        return _OBJECTS[id(code)][1]
    named = code if hasattr(code, "__qualname__") else type(code)
    return f"{FILES.get(named.__module__, named.__module__)}:{named.__qualname__}"


def check_keywords(
    given: Iterable[str], parameters: Mapping[str, Parameter], label: str, also_valid: Iterable[str] = ()
) -> None:
    """Refuse an option that the user's function, which has these parameters, does not take."""
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in set(given) - parameters.keys():
            raise InputError(unknown(label, key, {*parameters, *also_valid}), (key,))


def reseed_globals(key: int) -> None:
    random.seed(key)
    np.random.seed(key)  # noqa: NPY002


def seeded_globals(seed: int, purpose: str, *keys: int) -> AbstractContextManager[None]:
    return keyed_globals(int(stream(seed, purpose, *keys).integers(2**32)))


@contextmanager
def keyed_globals(key: int) -> Iterator[None]:
    """Seed the global generators, which users' code draws from, and put them back. Torch's counts once imported."""
    torch = sys.modules.get("torch")
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    with torch.random.fork_rng(devices=[]) if torch else nullcontext():
        reseed_globals(key)
        if torch:
            torch.default_generator.manual_seed(key)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002


_OBJECTS: dict[int, tuple[Any, str]] = {}
"""The objects that were loaded by name, which they do not know themselves. Holding each keeps its id its own."""
