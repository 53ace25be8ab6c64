"""What all trace readers share: finding files, reading each once, and counting the records that are left out."""

import glob
import io
import json
import pickle
from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Generic, Self, TypeVar
from zipfile import ZipFile

import numpy as np
from pydantic import AfterValidator, BeforeValidator, PrivateAttr

from fedsim_des.core.errors import InputError
from fedsim_des.core.files import Loaded, load_once, read_bytes, reading, stamps
from fedsim_des.core.options import Options, UserPath
from fedsim_des.core.units import Quantity, parse_quantity
from fedsim_des.world.levels import Source
from fedsim_des.world.traces.archives import MOST_BYTES, is_zip, members

T = TypeVar("T")
YEAR = 365 * 86400.0
Lowered = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class LeftOut(Counter[str]):
    """How many records were left out, for each reason."""

    def keep(self, records: np.ndarray, good: Any, reason: str) -> np.ndarray:
        self[reason] += len(good) - int(np.count_nonzero(good))
        return records[good]

    def keep_usable(self, records: np.ndarray, in_range: Any) -> np.ndarray:
        """The rows that are complete and in range, of which there must be one."""
        complete = np.isfinite(records).all(axis=1)
        records = self.keep(self.keep(records, complete, "with a missing value"), in_range[complete], "out of range")
        if not len(records):
            raise self.nothing_left()
        return records

    def nothing_left(self) -> ValueError:
        return ValueError(f"it has no usable record; left out: {self.reasons()}")

    def reasons(self) -> str:
        return ", ".join(f"{count:,} {reason}" for reason, count in (+self).most_common())

    def keep_plausible_clocks(self, records: np.ndarray) -> np.ndarray:
        """Leave out the rows whose time, in the first column, is over a year and far from that of the others."""
        if not len(records):
            return records
        low, middle, high = np.quantile(records[:, 0], [0.25, 0.5, 0.75], method="nearest")
        return self.keep(records, abs(records[:, 0] - middle) <= max(YEAR, 10 * (high - low)), "with a wrong clock")


class Reader(Options, Source, Generic[T]):
    """Options that name files. A subclass reads one file in `_read`."""

    used_after_reading: ClassVar[tuple[str, ...]] = ()
    """The options that `_read` does not use. Readers that differ only in these share what they read."""

    path: UserPath
    """A file, a folder, or a glob such as `logs/**/*.log`. A zip counts as a folder: `logs.zip`, `logs.zip/bus`."""

    _carried: Loaded[tuple[list[T], LeftOut]] | None = PrivateAttr(default=None)

    def __class_getitem__(cls, content: Any) -> Any:
        """Only the type checker needs `T`. Pydantic would search the whole stack for each subclass that it made."""
        return cls

    def preloaded(self) -> Self:
        """An equivalent reader that touches no file, for workers that cannot see ours."""
        copy = self.model_copy()
        copy._carried = self._loaded()
        return copy

    def files(self) -> list[Path]:
        """The files that it reads."""
        if self._carried:
            return []
        if self.path.is_file():
            return [self.path]
        if archive := next(filter(is_zip, self.path.parents), None):
            return [archive]
        found = self.path.rglob("[!.]*") if self.path.is_dir() else _matches(self.path)
        if files := sorted(path for path in found if path.is_file()):
            return files
        raise InputError(f"no file matches {self.path}", ("path",))

    def notes(self) -> list[str]:
        reasons = self._loaded().content[1].reasons()
        return [f"{self.path}: records left out: {reasons}"] if reasons else []

    def contents(self) -> list[T]:
        """What each file holds."""
        return self._loaded().content[0]

    def _read(self, path: Path, left_out: LeftOut) -> T:
        raise NotImplementedError

    def _loaded(self) -> Loaded[tuple[list[T], LeftOut]]:
        if self._carried:
            return self._carried
        options = [item for item in self if item[0] not in self.used_after_reading]
        return _keep_recent(load_once((type(self), repr(options), stamps(self.files())), self._read_all))

    def _read_all(self) -> tuple[list[T], LeftOut]:
        contents, left_out = [], LeftOut()
        for path in self._traces():
            with reading(path, "a trace", "path"):
                contents.append(self._read(path, left_out))
        return contents, left_out

    def _traces(self) -> Iterator[Any]:
        """Each file, or member of a zip."""
        files = self.files()
        for path in files:
            with reading(path, "a trace", "path"):
                if not is_zip(path):
                    if path.stat().st_size > MOST_BYTES:
                        raise ValueError("a trace file may hold at most 1 GiB")
                    yield path
                    continue
                if len(files) > 1 and not all(map(is_zip, files)):
                    raise ValueError("it lies among other files, which may be its own; name the zip, or those")
                with ZipFile(path) as archive:
                    yield from members(archive, self.path.parts[len(path.parts) :] if path in self.path.parents else ())


def _matches(pattern: Path) -> Iterator[Path]:
    """The folders that exist are taken as they are spelt, since brackets in their names are no pattern."""
    root = next(folder for folder in pattern.parents if folder.is_dir())
    return (root / name for name in glob.iglob(str(pattern.relative_to(root)), root_dir=root, recursive=True))  # noqa: PTH207


@lru_cache(16)
def _keep_recent(loaded: Loaded[T]) -> Loaded[T]:
    """Holding the latest readings is what saves `load_once` from making them again."""
    return loaded


def one(unit: str) -> Quantity:
    """One of a column's unit, in base units. `factor` is a plain number."""
    return parse_quantity(1 if unit == "factor" else f"1 {unit}", "s", "s/step", "s/sample", "B/s", bare="")


def _check_unit(unit: str) -> str:
    try:
        one(unit)
    except ValueError:
        raise ValueError("expected a unit such as s, ms, ms/step, ms/sample, kbit/s or Mbit/s, or 'factor'") from None
    return unit


Unit = Annotated[str, AfterValidator(_check_unit)]


class _NumberType:
    """Stands in for the `numpy.dtype` of a pickled NumPy number."""

    def __init__(self, code: str, *flags: Any) -> None:
        if code not in ("f4", "f8", "i4", "i8"):
            raise pickle.UnpicklingError(f"it holds NumPy values of type {code!r}")
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = (">" if state[1] == ">" else "<") + self.code


class _PlainUnpickler(pickle.Unpickler):
    """Builds containers, text and numbers. It imports nothing, and calls nothing that the file names."""

    def find_class(self, module: str, name: str) -> Callable[..., Any]:
        match module.partition(".")[0], name:
            case "numpy", "dtype":
                return lambda *arguments: _NumberType(*arguments)
            case "numpy", "scalar":
                return lambda kind, data: np.frombuffer(data, kind.code).item()
            case "_codecs", "encode":
                return lambda text, encoding: text.encode("latin1")
            case "collections", "OrderedDict":
                return lambda: {}
        raise pickle.UnpicklingError(f"it would run code ({module}.{name}), and only plain data is read")


def read_devices(path: Path) -> dict[Any, Any]:
    """A mapping from device ids to their records, from JSON or from a pickle of plain data."""
    data = read_bytes(path)
    pickled = data.startswith((b"\x80", b"(d", b"}", b"c"))
    try:
        devices = _PlainUnpickler(io.BytesIO(data)).load() if pickled else json.loads(data)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ValueError(f"cannot read this {'pickle' if pickled else 'JSON'}: {error}") from error
    if not isinstance(devices, dict) or not devices:
        raise ValueError("expected a mapping from device ids to their records")
    return in_id_order(devices)


def in_id_order(devices: dict[Any, T]) -> dict[Any, T]:
    """Sorted by id if all ids are whole numbers, and else as they came."""
    numbered = all(isinstance(name, int | str) and str(name).isdecimal() for name in devices)
    return {name: devices[name] for name in sorted(devices, key=int)} if numbered else devices


def is_number(value: Any) -> bool:
    """Whether a value of a JSON file or a pickle fits a float. `null` does, as NaN."""
    return type(value) is float or value is None or (type(value) is int and abs(value) < 1e300)


def numbers(device: Any, values: Any, expected: str, width: int = 0) -> np.ndarray:
    """A device's list of numbers, or of rows of `width` numbers. `null` becomes NaN."""
    rows = values if width else [values]
    flat = isinstance(rows, list | tuple) and all(
        isinstance(row, list | tuple) and len(row) == (width or len(row)) and all(map(is_number, row)) for row in rows
    )
    if not flat:
        raise ValueError(f"device {str(device)[:40]}: expected {expected}")
    return np.array(values, float).reshape((-1, width) if width else -1)
