"""The user's own files and code, as a scenario names them."""

import importlib
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, reduce
from hashlib import sha256
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np

from fedsim_des.core.errors import unknown
from fedsim_des.core.streams import stream


class Located(str):
    """A string from a scenario file, which knows the folder that its paths are relative to."""

    folder: Path


def locate(value: str | Path, folder: Path | None = None) -> Path:
    """The absolute form of a path: relative to the scenario file that holds it, or else to the working folder."""
    return (Path(folder or getattr(value, "folder", ".")) / Path(value).expanduser()).resolve()


def load_attribute(reference: str) -> Any:
    """The object that `module:attribute` or `file.py:attribute` names."""
    source, _, attribute = reference.rpartition(":")
    try:
        if source.endswith(".py"):
            path = locate(source, getattr(reference, "folder", None))
            module = _load_file(path, path.read_bytes())
        else:
            module = importlib.import_module(source)
    except Exception as error:
        raise ValueError(f"cannot load {source}: {type(error).__name__}: {error}") from error
    try:
        code = reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise ValueError(unknown(f"name in {source}:", attribute, (n for n in vars(module) if n[0] != "_"))) from None
    if not hasattr(code, "__qualname__"):
        _OBJECTS[id(code)] = code, f"{_FILES.get(module.__name__, source)}:{attribute}"
    return code


def reference_to(code: Any) -> str:
    """The name under which a scenario finds this function, class or object again."""
    if id(code) in _OBJECTS:
        return _OBJECTS[id(code)][1]
    named = code if hasattr(code, "__qualname__") else type(code)
    return f"{_FILES.get(named.__module__, named.__module__)}:{named.__qualname__}"


@contextmanager
def seeded_globals(seed: int, purpose: str) -> Iterator[None]:
    """Seed the global generators, which users' code draws from, and put them back. Torch's counts once imported."""
    key, torch = int(stream(seed, purpose).integers(2**32)), sys.modules.get("torch")
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    with torch.random.fork_rng(devices=[]) if torch else nullcontext():
        random.seed(key)
        np.random.seed(key)  # noqa: NPY002
        if torch:
            torch.default_generator.manual_seed(key)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002


_FILES: dict[str, str] = {}
"""The file of each module that was loaded from one."""
_OBJECTS: dict[int, tuple[Any, str]] = {}
"""The objects that were loaded by name, which they do not know themselves. Holding each keeps its id its own."""


@cache
def _load_file(path: Path, source: bytes) -> ModuleType:
    """Keyed by content, so that a notebook sees an edited file at once."""
    module = ModuleType("fedsim_user_" + sha256(bytes(path) + source).hexdigest()[:16])
    module.__file__ = _FILES[module.__name__] = str(path)
    sys.modules[module.__name__] = module
    before = set(sys.modules)
    sys.path.insert(0, str(path.parent))
    try:
        exec(compile(source, path, "exec"), vars(module))
    finally:
        sys.path.remove(str(path.parent))
    # Workers may have no access to these files, so their code travels by value.
    for name in [module.__name__, *(set(sys.modules) - before)]:
        if Path(getattr(sys.modules[name], "__file__", None) or "/").parent == path.parent:
            cloudpickle.register_pickle_by_value(sys.modules[name])
    return module
