"""An app's folder: what its pyproject.toml says, and its modules, which each run imports afresh."""

import os
import sys
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import ModuleType
from typing import Any

from fedsim_des.core.errors import InputError, unknown
from fedsim_des.core.files import reading

Config = dict[str, bool | int | float | str]


@dataclass(frozen=True)
class Project:
    folder: Path
    components: dict[str, str]
    """`module:name` of the `serverapp` and of the `clientapp`."""
    config: Config

    @classmethod
    def read(cls, app: Path) -> "Project":
        file = app if app.name == "pyproject.toml" else app / "pyproject.toml"
        if not file.is_file():
            raise InputError(f"{app} is not the folder of a Flower app: it has no pyproject.toml", ("app",))
        with reading(file, "TOML", "app"):
            keys = _flat(tomllib.loads(file.read_text("utf-8-sig")))
        components = {name: str(keys.get(f"tool.flwr.app.components.{name}")) for name in ("serverapp", "clientapp")}
        for name, reference in components.items():
            if ":" not in reference:
                raise InputError(f'{file} needs {name} = "module:name" under [tool.flwr.app.components]', ("app",))
        prefix = "tool.flwr.app.config."
        config = {key.removeprefix(prefix): value for key, value in keys.items() if key.startswith(prefix)}
        return cls(file.parent, components, config)

    @property
    def packages(self) -> set[str]:
        """The top-level names that its folder offers for import."""
        own = {file.relative_to(self.folder).parts[0].removesuffix(".py") for file in self.sources()}
        # An installed package goes before a folder with no __init__.py, which therefore counts only if it is named.
        named = {reference.partition(":")[0].partition(".")[0] for reference in self.components.values()}
        return named | {
            name for name in own if not (self.folder / name).is_dir() or (self.folder / name / "__init__.py").exists()
        }

    def sources(self) -> list[Path]:
        """Its Python files, without those of hidden folders and virtual environments."""
        found = []
        for folder, inner, files in os.walk(self.folder):
            inner[:] = [name for name in inner if name.isidentifier() and "pyvenv.cfg" not in files]
            found += [Path(folder, name) for name in files if name.endswith(".py")]
        return sorted(found)

    def run_config(self, overrides: Mapping[str, Any]) -> Config:
        config = dict(self.config)
        for key, value in _flat(overrides).items():
            if key not in config:
                raise InputError(unknown("key of [tool.flwr.app.config]", key, config), ("config", key))
            if not isinstance(value, bool | int | float | str):
                raise InputError("a Flower app takes only a number, a string, true or false here", ("config", key))
            if isinstance(value, str) and not isinstance(config[key], str):
                raise InputError(f"this is text, and the app's own value is {config[key]!r}", ("config", key))
            config[key] = float(value) if type(value) is int and type(config[key]) is float else value
        return config


class AppModules:
    """One run's copy of an app's modules, so that no global outlives a run and two apps may share a name."""

    def __init__(self, project: Project) -> None:
        self.project, self._own = project, dict[str, ModuleType]()
        self._packages = project.packages
        invalidate_caches()

    def holds(self, module: str) -> bool:
        return module.partition(".")[0] in self._packages

    def load(self, component: str) -> Any:
        module, _, name = self.project.components[component].partition(":")
        return reduce(getattr, name.split("."), import_module(module))

    def loaded(self) -> list[ModuleType]:
        return [module for name, module in sys.modules.items() if self.holds(name)]

    @contextmanager
    def importable(self) -> Iterator[None]:
        others, folder = self._take(), str(self.project.folder)
        sys.modules.update(self._own)
        sys.path.insert(0, folder)
        # Cached bytecode is dated to the second, so it would hide a quick edit.
        writes, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            yield
        finally:
            sys.dont_write_bytecode = writes
            sys.path.remove(folder)
            self._own = self._take()
            sys.modules.update(others)

    def _take(self) -> dict[str, ModuleType]:
        packages = tuple(name for name in self._packages if name in sys.modules)
        names = [name for name in sys.modules if name.startswith(packages) and self.holds(name)] if packages else []
        return {name: sys.modules.pop(name) for name in names}


def _flat(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables under dotted keys, as Flower gives them to an app."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat
