"""Loading a user's Python file together with the modules beside it, always as they now are on disk."""

import ast
import sys
from collections.abc import Iterator
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from types import ModuleType

import cloudpickle

FILES: dict[str, str] = {}
"""The file of each module that was loaded from one."""
_imported: dict[str, tuple[Path, bytes]] = {}
"""The source that each neighbouring module had when it was last offered for import."""
_folders: list[str] = []


def load_file(path: Path) -> ModuleType:
    """The module of a file. It is loaded again only if it, or a neighbour that it imports, has changed."""
    source, beside = path.read_bytes(), neighbours(path, path.parent)
    sources = {name: (file, file.read_bytes()) for name, file in beside.items()}
    _forget_stale(sources)
    _keep_importable(str(path.parent))
    name = "fedsim_user_" + sha256(repr((path, source, sources)).encode()).hexdigest()[:16]
    if name in FILES:
        return sys.modules[name]
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    # Cached bytecode is dated to the second, so it would hide a quick edit.
    writes, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    sys.path.insert(0, str(path.parent))
    try:
        exec(compile(source, path, "exec"), vars(module))
    finally:
        sys.path.remove(str(path.parent))
        sys.dont_write_bytecode = writes
    FILES[name] = str(path)
    # Workers may have no access to these files, so their code travels by value.
    cloudpickle.register_pickle_by_value(module)
    for own, file in beside.items():
        if getattr(sys.modules.get(own), "__file__", None) == str(file):
            cloudpickle.register_pickle_by_value(sys.modules[own])
    return module


def neighbours(path: Path, root: Path) -> dict[str, Path]:
    """The modules under `root` that a file imports, directly or through each other, even inside functions."""
    found: dict[str, Path] = {}
    todo = [path]
    while todo:
        file = todo.pop()
        package = file.parent.relative_to(root).parts
        for level, parts in _imports(file.read_bytes()):
            base = package[: len(package) - level + 1] if level else ()
            for name, source in sources_of((*base, *parts), root):
                if name not in found and source != path:
                    found[name] = source
                    todo.append(source)
    return found


def sources_of(parts: tuple[str, ...], root: Path) -> Iterator[tuple[str, Path]]:
    """The files under `root` that importing a dotted name would run."""
    for length in range(1, len(parts) + 1):
        stem = root.joinpath(*parts[:length])
        for source in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")):
            if source.is_file():
                yield ".".join(parts[:length]), source
                break


@lru_cache(256)
def _imports(source: bytes) -> list[tuple[int, tuple[str, ...]]]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:  # Running the file reports it, with its place.
        return []
    return [
        (getattr(node, "level", 0), tuple(filter(None, f"{getattr(node, 'module', '') or ''}.{alias.name}".split("."))))
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    ]


def _forget_stale(sources: dict[str, tuple[Path, bytes]]) -> None:
    """If any neighbour was edited, or another folder's module has its name, drop them all: they hold each other."""
    ours = [
        name
        for name, (file, _) in sources.items()
        if name in sys.modules and (name in _imported or getattr(sys.modules[name], "__file__", None) == str(file))
    ]
    if any(_imported.get(name) != sources[name] for name in ours):
        for name in ours:
            del sys.modules[name]
    _imported.update({name: source for name, source in sources.items() if name in ours or name not in sys.modules})


def _keep_importable(folder: str) -> None:
    """For imports inside functions. It goes last on the path, where it hides no library, but before older ones."""
    if folder in _folders or folder not in sys.path:
        _folders[:] = [folder, *(other for other in _folders if other != folder)]
        sys.path[:] = [entry for entry in sys.path if entry not in _folders] + _folders
