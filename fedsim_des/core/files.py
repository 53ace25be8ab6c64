"""What all readers of data and traces share: opening files, and carrying their content to workers without a disk."""

import bz2
import gzip
import lzma
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tarfile import TarError
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary
from zipfile import BadZipFile
from zlib import error as ZlibError

from fedsim_des.core.errors import InputError
from fedsim_des.core.options import Options

T = TypeVar("T")
COMPRESSIONS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


@contextmanager
def open_file(path: Path, mode: str, **options: Any) -> Iterator[Any]:
    """A file or a `zipfile.Path`, decompressed if its name ends in .gz, .bz2 or .xz."""
    if unpack := COMPRESSIONS.get(path.suffix.lower()):
        with path.open("rb") as packed, unpack(packed, mode, **options) as file:
            yield file
    else:
        with path.open(mode, **options) as file:
            yield file


def read_bytes(path: Path) -> bytes:
    with open_file(path, "rb") as file:
        return file.read()


@contextmanager
def reading(path: Path, format_name: str, option: str | None = None) -> Iterator[None]:
    """Turn whatever a library raises on a damaged file into an error that names the file."""
    try:
        yield
    except (OSError, EOFError, ValueError, RecursionError, BadZipFile, TarError, lzma.LZMAError, ZlibError) as error:
        if isinstance(error, InputError):
            error.key = error.key or ((option,) if option else ())
            raise
        raise InputError(f"cannot read {path} as {format_name}: {error}", (option,) if option else ()) from error


def stamps(paths: Iterable[Path]) -> Hashable:
    """What tells edited files from those that were read before."""
    return tuple((path, (status := path.stat()).st_size, status.st_mtime_ns, status.st_ctime_ns) for path in paths)


@dataclass(frozen=True, eq=False)
class Loaded(Generic[T]):
    """What was read. All who hold one reading hold the same object, so a pickle has it once."""

    content: T


_held: WeakValueDictionary[Hashable, Loaded[Any]] = WeakValueDictionary()


def load_once(identity: Hashable, read: Callable[[], T]) -> Loaded[T]:
    """The result of `read`, which is not called while anything still holds a result of this identity."""
    return _held.get(identity) or _held.setdefault(identity, Loaded(read()))


def preload(value: Any) -> Any:
    """Options in which every part that has a method `preloaded` is replaced by its result."""
    if isinstance(value, Options):
        own = getattr(value, "preloaded", lambda: value)()
        return own.model_copy(update={key: new for key, item in own if (new := preload(item)) is not item})
    if isinstance(value, tuple) and any(isinstance(item, Options) for item in value):
        return type(value)(map(preload, value))
    return value
