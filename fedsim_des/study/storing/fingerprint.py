"""Hashes of everything outside the scenario's text that its numbers depend on."""

import dis
import hashlib
import platform
import site
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

import fedsim_des
from fedsim_des.core.options import Options
from fedsim_des.core.usercode import reference_to
from fedsim_des.core.userfiles import FILES, neighbours, sources_of

_LIBRARIES = ("llvmlite", "numba", "numpy", "scipy", "simpy", "torch")
_INSTALLED = tuple(map(Path, {*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")}))
_CODE = (types.FunctionType, staticmethod, classmethod, property)
_PACKAGE = Path(fedsim_des.__file__).parent


@cache
def versions() -> dict[str, str]:
    """The package's source is hashed too, since a checkout changes without a new version number."""
    source = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py")))).hexdigest()[:12]
    libraries = {name: metadata.version(name) for name in _LIBRARIES}
    return {"fedsim-des": fedsim_des.__version__, "source": source, "python": platform.python_version(), **libraries}


def hashes(options: Any) -> dict[str, str]:
    """A hash for each file, piece of user code and Python object that `options` holds."""
    found: dict[str, str] = {}
    for leaf in _leaves(options):
        if isinstance(leaf, Path):
            files = sorted(leaf.rglob("*")) if leaf.is_dir() else [leaf]
            found |= {str(file): _hash_file(file) for file in files if file.is_file()}
        else:
            digest = hashlib.sha256(found.get(name := reference_to(leaf), "").encode())
            _Walk(digest).add(leaf)
            found[name] = digest.hexdigest()
    return found


def own_modules(code: Any) -> dict[str, Path]:
    """The user's files, by module name, that a module, class or function is in or imports, even inside functions."""
    if not _is_users(code):
        return {}
    name = code.__name__ if isinstance(code, types.ModuleType) else code.__module__
    found = _imported_by(code.__code__) if isinstance(code, types.FunctionType) else {}
    if name != "__main__" and (file := _module_file(code)) and file.suffix == ".py" and file.is_file():
        root = _root(name, file)
        found |= neighbours(file, root) | ({} if name in FILES else dict(sources_of(tuple(name.split(".")), root)))
    return {name: file for name, file in found.items() if not _is_installed(file)}


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Options):
        if _is_users(type(value)):
            yield type(value)
        inner = [leaf for _, item in value for leaf in _leaves(item)]
        # A reader knows which files its path or glob comes to.
        files = getattr(value, "files", None)
        yield from [*files(), *(leaf for leaf in inner if not isinstance(leaf, Path))] if callable(files) else inner
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    elif not (value is None or isinstance(value, str | int | float)):
        yield value


def _hash_file(path: Path) -> str:
    status = path.stat()
    return _hash_contents(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@cache
def _hash_contents(path: Path, *stamp: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _module_file(code: Any) -> Path | None:
    module = code if isinstance(code, types.ModuleType) else sys.modules.get(getattr(code, "__module__", None) or "")
    return Path(file) if (file := getattr(module, "__file__", None)) else None


@cache
def _is_installed(file: Path) -> bool:
    return any(map(file.is_relative_to, (*_INSTALLED, _PACKAGE)))


def _is_users(code: Any) -> bool:
    if getattr(code, "__module__", None) == "__main__":
        return True
    file = _module_file(code)
    return file is not None and not _is_installed(file)


class _Walk:
    """Feeds an object into a hash: the user's code as its bytecode and files, and a script's with what it refers to."""

    def __init__(self, digest: Any) -> None:
        self.digest = digest
        self.seen: dict[int, Any] = {}

    def add(self, value: Any) -> None:
        if value is None or isinstance(value, str | bytes | int | float | complex | Path | range):
            self.digest.update(repr(value).encode())
        elif id(value) not in self.seen:
            self.seen[id(value)] = value
            for part in self.parts(value):
                self.add(part)

    def parts(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType | types.FunctionType | type):
            return self.code_parts(value)
        if hasattr(value, "detach"):
            value = value.detach().cpu()
        if hasattr(value, "__array__"):
            array = np.asarray(value)
            if array.dtype.hasobject:
                return array.tolist()
            self.digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
            return array.shape, array.dtype.str
        match value:
            case types.CodeType():
                return value.co_code, value.co_names, value.co_consts
            case types.MethodType() | staticmethod() | classmethod():
                return value.__func__, getattr(value, "__self__", None)
            case partial():
                return value.func, value.args, value.keywords
            case property():
                return (value.fget,)
            case Mapping():
                return [*value, *value.values()]
            case list() | tuple():
                return value
            case set() | frozenset():
                return sorted(map(repr, value))
        slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
        return type(value), getattr(value, "__name__", None), getattr(value, "__dict__", None), *slots

    def code_parts(self, code: Any) -> list[Any]:
        parts: list[Any] = [getattr(code, "__qualname__", None)]
        if not _is_users(code):
            return parts
        scripted = getattr(code, "__module__", None) == "__main__"
        if not scripted:
            parts += _module_hashes(code if isinstance(code, types.ModuleType) else sys.modules[code.__module__])
        # The bytecode counts too, since a module that was imported before an edit still runs as it was.
        if isinstance(code, types.FunctionType):
            names = _names(code.__code__)
            used = [code.__globals__[name] for name in names if name in code.__globals__]
            parts += [code.__code__, code.__defaults__, code.__kwdefaults__]
            parts += [cell.cell_contents for cell in code.__closure__ or ()]
            if not scripted:
                return [*parts, *(item for item in used if isinstance(item, types.FunctionType | type))]
            return [*parts, *used, *map(_hash_file, _imported_by(code.__code__).values())]
        own = {
            name: item
            for name, item in vars(code).items()
            if isinstance(item, _CODE) or (scripted and not name.startswith(("__", "_abc")))
        }
        defaults = getattr(code, "__private_attributes__", {})
        return [*parts, *getattr(code, "__bases__", ()), own, {name: item.default for name, item in defaults.items()}]


def _module_hashes(module: types.ModuleType) -> list[str]:
    file = _module_file(module)
    if file is None or file.suffix != ".py" or not file.is_file():
        return []
    files = (file, *neighbours(file, _root(module.__name__, file)).values())
    return [_hash_file(each) for each in files if not each.is_relative_to(_PACKAGE)]


def _root(module: str, file: Path) -> Path:
    """The folder from which a module is imported."""
    depth = module.count(".") + (file.stem == "__init__")
    return file.parents[min(depth, len(file.parents) - 1)]


def _imported_by(code: types.CodeType) -> dict[str, Path]:
    """The user's modules on the import path that a function's body imports, and those that they do."""
    found: dict[str, Path] = {}
    for parts in _import_statements(code):
        for root in (Path(entry).resolve() for entry in sys.path):
            if sources := dict(sources_of(parts, root)):
                for name, file in sources.items():
                    found |= {} if _is_installed(file) else {name: file} | neighbours(file, root)
                break
    return found


def _import_statements(code: types.CodeType) -> Iterator[tuple[str, ...]]:
    module: tuple[str, ...] = ()
    for step in dis.get_instructions(code):
        if step.opname == "IMPORT_NAME":
            yield (module := tuple(filter(None, step.argval.split("."))))
        elif step.opname == "IMPORT_FROM":
            yield (*module, step.argval)
    for inner in code.co_consts:
        yield from _import_statements(inner) if isinstance(inner, types.CodeType) else ()


def _names(code: types.CodeType) -> list[str]:
    return [
        *code.co_names,
        *(name for inner in code.co_consts if isinstance(inner, types.CodeType) for name in _names(inner)),
    ]
