"""What every source of data offers, and the per-process cache of those that are read."""

import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr

from fedsim_des.core.errors import InputError
from fedsim_des.core.files import COMPRESSIONS, Loaded, load_once, stamps
from fedsim_des.core.options import Component, Count
from fedsim_des.problems.dataset import Dataset, Needs, Raw
from fedsim_des.problems.encode import encode
from fedsim_des.problems.padding import PADDING, with_padding

CACHED_SETS = 2
_cache: dict[Hashable, dict[int | None, Dataset]] = {}
"""Each set as it was encoded, and under each label of padding."""


class DataSource(Component, family="data"):
    """Where the samples come from."""

    default_test_fraction: ClassVar[float] = 0.0
    """The share of rows to test on when neither the data nor the scenario says."""
    wrapper: ClassVar[Any]
    """The source that holds the user's own code or data. It registers itself, as the kinds do."""

    @property
    def per_seed(self) -> bool:
        """Whether each seed has arrays of its own, and not indices into shared ones."""
        return True

    def files(self) -> list[Path]:
        """The files that the data is read from, downloaded first if need be."""
        return []

    def preloaded(self) -> Self:
        """An equivalent source that touches no file, for workers that cannot see ours."""
        return self

    @classmethod
    def expand(cls, value: Any) -> Any:
        """A dict of arrays, clients or splits is the data itself."""
        holds_data = type(value).__name__ in ("dict", "DatasetDict") and value and not value.keys() & {"kind", "path"}
        return {"kind": lambda: value} if holds_data else value

    @classmethod
    def adopt(cls, code: Any, options: dict[str, Any]) -> Any:
        return DataSource.wrapper.wrap(code, options)

    @contextmanager
    def located_errors(self) -> Iterator[None]:
        """Give errors their place in the scenario. A reader names one of its options, or none for its `path`."""
        try:
            yield
        except InputError as error:
            if error.key[:1] != ("problem",):
                error.key = ("problem", "data", *(error.key or (("path",) if getattr(self, "path", None) else ())))
            raise


class Generated(DataSource):
    """Data that each seed draws afresh, for any number of clients."""

    def generate(self, clients: int, seed: int, dtype: str, test: float, validation: float) -> Dataset:
        """`test` and `validation` are the rows to draw for each training row."""
        raise NotImplementedError


def _label_range(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (match := re.fullmatch(r"(\d{1,6})\s*\.\.\s*(\d{1,6})", value.strip())):
        raise ValueError("expected a list of labels, or a range such as 36..61")
    return tuple(range(int(match[1]), int(match[2]) + 1))


def _filling(value: Any) -> Any:
    if value not in (None, "median", "mean") and not (isinstance(value, int | float) and abs(value) < 1e30):
        raise ValueError("expected median, mean or a number")
    return value


Labels = Annotated[
    tuple[int | str, ...], Field(min_length=2), BeforeValidator(_label_range, json_schema_input_type=list | str)
]


class Stored(DataSource):
    """Data that is read once, and shared by all seeds. A subclass gives `read` and `paths`."""

    samples: Count | None = None
    """Train on this many rows, drawn by each seed from every class, or every named client, in proportion."""
    classes: Labels | None = None
    """Keep only the rows with these labels, as the data writes them: a list, or a range such as `36..61`."""
    task: Literal["classification", "regression", "multilabel"] | None = None
    """By default, what the model is for; or else classification for text and whole numbers, regression for floats.
    `multilabel` takes a 0/1 column for each label."""
    shape: tuple[Count, ...] | None = None
    """Reshape each sample, such as `[1, 28, 28]`."""
    standardize: bool = False
    """Scale each feature, or each channel of an image, to mean 0 and variance 1, by the training rows alone."""
    impute: Annotated[Literal["median", "mean"] | float | None, BeforeValidator(_filling)] = None
    """Fill each feature's missing values with its `median` or `mean` over the training rows, or with a number."""

    _carried: Loaded[Raw] | None = PrivateAttr(default=None)

    @property
    def per_seed(self) -> bool:
        return self.prepares

    @property
    def prepares(self) -> bool:
        """Whether the inputs depend on which rows a seed trains on."""
        return self.standardize or self.impute is not None

    def for_run(self, clients: int | None, seed: int) -> "Stored | None":
        """The source that a run reads. Without `clients`: one that can tell their number, if there is one."""
        return self

    def read(self) -> Raw:
        """Read the data. Every InputError names its file."""
        raise NotImplementedError

    def paths(self) -> list[Path]:
        """The files that `read` opens."""
        return []

    def files(self) -> list[Path]:
        with self.located_errors():
            return [] if self._carried else self.paths()

    def preloaded(self) -> Self:
        copy = self.model_copy()
        with self.located_errors():
            copy._carried = self._carried or load_once(self._identity(), self.read)
        return copy

    def dataset(self, needs: Needs, ignored: int = PADDING) -> Dataset:
        """The data as a model with these needs takes it. The arrays are shared: do not write to them."""
        needs = replace(needs, task=self.task or needs.task, gaps=self.impute is not None)
        with self.located_errors():
            key = (self._carried or self._cache_key(), needs, self.classes, self.shape)
            if not (forms := _cache.pop(key, None)):
                while len(_cache) >= CACHED_SETS:
                    del _cache[next(iter(_cache))]
                data = encode(self._carried.content if self._carried else self.read(), needs, self.classes, self.shape)
                forms = {None: data}
            _cache[key] = forms
            if ignored not in forms:
                forms[ignored] = with_padding(forms[None], ignored)
        return forms[ignored]

    def _identity(self) -> Hashable:
        """Changes whenever `read` could give something else."""
        options = [item for item in self if item[0] not in ("samples", "classes", "shape", "standardize", "impute")]
        return type(self), repr(options), self.impute is None, stamps(self.paths())

    def _cache_key(self) -> Hashable:
        """The identity under which the data may be kept for later studies."""
        return self._identity()


def without_twins(paths: list[Path]) -> list[Path]:
    """Leave out an archive that lies beside its unpacked file, so that the data does not count twice."""
    return [path for path in paths if not (path.suffix.lower() in COMPRESSIONS and path.with_suffix("") in paths)]
