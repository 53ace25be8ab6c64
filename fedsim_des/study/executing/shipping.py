"""The user's own modules, carried as source to workers that cannot see their files."""

import io
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path, PurePath
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from fedsim_des.study.storing.fingerprint import own_modules


@dataclass
class Modules(MetaPathFinder, Loader):
    """Imports the user's modules from memory."""

    sources: dict[str, tuple[str, bytes]]
    """The file and the source of each, by name."""
    loaded: dict[str, ModuleType] = field(default_factory=dict)

    @contextmanager
    def importable(self) -> Iterator[None]:
        """They are there for this block alone, as a worker outlives a study and the next one's may differ."""
        ours = [name for name in self._names() if name not in sys.modules]
        sys.modules.update({name: self.loaded[name] for name in ours if name in self.loaded})
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            self.loaded = {name: sys.modules.pop(name) for name in ours if name in sys.modules}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._names():
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        local = next(filter(None, others), None)
        if name not in self.sources:  # A folder with no __init__.py.
            return local or ModuleSpec(name, self, is_package=True)
        file, source = self.sources[name]
        # A worker's own copy comes with its data files and compiled parts.
        if local and local.has_location and (own := Path(str(local.origin))).is_file() and own.read_bytes() == source:
            return local
        spec = ModuleSpec(name, self, origin=file)
        spec.has_location = True
        if PurePath(file).stem == "__init__":
            spec.submodule_search_locations = [str(PurePath(file).parent)]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        file, source = self.sources.get(module.__name__, ("", b""))
        exec(compile(source, file, "exec"), vars(module))

    def _names(self) -> set[str]:
        return {name.rsplit(".", up)[0] for name in self.sources for up in range(name.count(".") + 1)}


def pack(value: Any) -> tuple[bytes, Modules]:
    """A pickle, and every module of the user's that the code in it comes from or imports."""
    files: dict[str, Path] = {}

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, ModuleType | FunctionType | type):
                files.update(own_modules(part))
            return super().reducer_override(part)

    Pickler(packed := io.BytesIO()).dump(value)
    return packed.getvalue(), Modules({name: (str(file), file.read_bytes()) for name, file in files.items()})
