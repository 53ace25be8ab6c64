"""The user's own files and code, as a scenario names them."""

import importlib
import importlib.util
import sys
from functools import cache, reduce
from hashlib import sha256
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from fedsim_des.core.errors import unknown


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
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise ValueError(unknown(f"name in {source}:", attribute, (n for n in vars(module) if n[0] != "_"))) from None


def reference_to(code: Any) -> str:
    """The name under which a scenario finds this function, class or object again."""
    named = code if hasattr(code, "__qualname__") else type(code)
    source = named.__module__
    if source.startswith(_PREFIX):
        source = _FILES.get(source, source)
    return f"{source}:{named.__qualname__}"


_PREFIX = "fedsim_user_"
_FILES: dict[str, str] = {}


@cache
def _load_file(path: Path, source: bytes) -> ModuleType:
    """Keyed by content, so that a notebook sees an edited file at once."""
    module = ModuleType(_PREFIX + sha256(bytes(path) + source).hexdigest()[:16])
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
