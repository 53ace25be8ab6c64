"""NumPy archives and LIBSVM text."""

import codecs
import io
import math
import re
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any
from zipfile import ZipFile

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedsim_des.core.errors import InputError
from fedsim_des.core.files import read_bytes, reading
from fedsim_des.core.options import ExistingPath
from fedsim_des.problems.dataset import Raw, Samples, whole_if_possible
from fedsim_des.problems.memory import require_memory
from fedsim_des.problems.sources.base import Stored
from fedsim_des.problems.sparse import as_csr, is_sparse

MOST_FEATURES = 10**7
ARRAYS = ("x", "y", "client", "x_test", "y_test", "client_test")
_PARTS = ("data", "indices", "indptr", "row", "col")
_OF_SPARSE_TEST = {f"{name}_test" for name in (*_PARTS, "shape", "format")}


class Npz(Stored, kind="npz"):
    """From `numpy.savez`: arrays `x` and `y`, and optionally `client`, `x_test`, `y_test`, `client_test`.

    A sparse `x` is the arrays `data`, `indices`, `indptr` and `shape`, as `scipy.sparse.save_npz` writes them.
    """

    path: ExistingPath
    """The file."""
    labels: ExistingPath | None = None
    """A `.npy` file that holds `y`, for an archive that has none."""

    def paths(self) -> list[Path]:
        return list(filter(None, (self.path, self.labels)))

    def read(self) -> Raw:
        with reading(self.path, "an archive of NumPy arrays of numbers or text"):
            with ZipFile(self.path) as archive:
                require_memory(sum(item.file_size for item in archive.infolist()), str(self.path), "Save fewer rows")
            with np.load(self.path, allow_pickle=False) as file:
                return from_named_arrays(ChainMap(self._labels(), _sparse_inputs(file), file), str(self.path))

    def _labels(self) -> dict[str, NDArray]:
        if not self.labels:
            return {}
        with reading(self.labels, "a .npy file of numbers or text", "labels"), self.labels.open("rb") as file:
            return {"y": np.lib.format.read_array(file, allow_pickle=False)}


def _sparse_inputs(arrays: Mapping[str, NDArray]) -> dict[str, Any]:
    """`x` and `x_test`, where the archive has the parts of a sparse matrix; the latter's end in `_test`."""
    found = {}
    for end in ("", "_test"):
        if f"x{end}" in arrays or f"data{end}" not in arrays or not arrays.keys() & {f"indptr{end}", f"format{end}"}:
            continue
        from scipy import sparse

        form = arrays.get(f"format{end}", np.array("csr")).astype(str).item()
        try:
            make = {"csr": sparse.csr_array, "csc": sparse.csc_array, "coo": sparse.coo_array}[form]
            data, *places = (arrays[name + end] for name in _PARTS if name + end in arrays)
            shape = tuple(arrays[f"shape{end}"].tolist())
            if max(shape) > 10 * MOST_FEATURES:
                raise ValueError(f"a sparse matrix may have at most {10 * MOST_FEATURES:,} rows or features")
            found[f"x{end}"] = as_csr(make((data, tuple(places)) if form == "coo" else (data, *places), shape))
        except (KeyError, TypeError) as error:
            raise ValueError(f"expected a CSR, CSC or COO matrix with its `shape`: {error}") from None
    return found


def from_named_arrays(arrays: Mapping[str, Any], origin: str) -> Raw:
    """The data in arrays that are named as in `ARRAYS`, in any letter case; `x_train` is the same as `x`."""
    names = {name.lower().removesuffix("_train"): name for name in arrays if name not in _OF_SPARSE_TEST}
    needed = ["x", "y", *(["x_test", "y_test"] if names.keys() & {"x_test", "y_test"} else [])]
    if lacking := [name for name in needed if name not in names]:
        advice = ". Name a .npy file of them in 'labels'" * (lacking[0] == "y" and "format" in names)
        raise InputError(f"{origin} has no array '{lacking[0]}'; it has {', '.join(arrays) or 'none'}{advice}")
    if near := [name for name in names if name not in ARRAYS and (name.startswith("client") or "test" in name)]:
        raise InputError(f"{origin} has an array '{names[near[0]]}'; the names that are read are {', '.join(ARRAYS)}")
    found: list[Any] = [
        (as_inputs if name.startswith("x") else as_array)(arrays[names[name]]) if name in names else None
        for name in ARRAYS
    ]
    return Raw(Samples(*found[:3]), Samples(*found[3:]) if "x_test" in names else None)


def as_inputs(values: Any) -> Any:
    return as_csr(values) if is_sparse(values) else as_array(values)


def as_array(values: Any) -> NDArray:
    """A list, tensor or pandas object as an array of numbers or text, with NaN for gaps."""
    if is_sparse(values):
        require_memory(8 * math.prod(values.shape), "this sparse matrix, made dense,", "Take fewer rows or columns")
        return values.toarray()
    if np.ma.is_masked(values):
        values = np.where(values.mask, None, values.data)
    array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    if array.dtype != object:
        return array
    from pandas import isna

    gaps = isna(array)
    # Among text, a gap would become the word 'nan'.
    numeric = gaps.any() and not any(isinstance(cell, str) for cell in array.flat)
    return np.array((np.where(gaps, np.nan, array) if numeric else array).tolist())


class Libsvm(Stored, kind="libsvm"):
    """LIBSVM text, `label index:value ...`, perhaps compressed (.gz, .bz2, .xz)."""

    path: ExistingPath
    """The file."""
    test_path: ExistingPath | None = None
    """A second file, of test rows."""
    features: Annotated[int, Field(ge=1, le=MOST_FEATURES)] | None = None
    """The number of features, if it is more than the highest index in the files."""

    def paths(self) -> list[Path]:
        return list(filter(None, (self.path, self.test_path)))

    def read(self) -> Raw:
        read = partial(_read_libsvm, multilabel=self.task == "multilabel")
        inputs, labels = zip(*map(read, self.paths(), ("path", "test_path")), strict=False)
        first = 0 if any((x.indices == 0).any() for x in inputs) else 1
        width = max(x.shape[1] for x in inputs) - first
        if self.features and self.features < width:
            raise InputError(f"the data has {width:,} features", ("features",))
        for x in inputs:
            x.indices -= first
        inputs = tuple(type(x)((x.data, x.indices, x.indptr), (x.shape[0], self.features or width)) for x in inputs)
        if self.task == "multilabel":
            from sklearn.preprocessing import MultiLabelBinarizer

            flags = MultiLabelBinarizer(sparse_output=True).fit(list(chain(*labels)))
            raw = Raw.of(map(Samples, inputs, (as_array(flags.transform(own)) for own in labels)))
            return replace(raw, label_names=[f"{label:.15g}" for label in flags.classes_])
        return Raw.of(map(Samples, inputs, whole_if_possible(list(labels))))


def _read_libsvm(path: Path, option: str, multilabel: bool) -> tuple[Any, Any]:
    with reading(path, "LIBSVM text", option):
        lines = read_bytes(path).removeprefix(codecs.BOM_UTF8).splitlines()
        try:
            return _parse_libsvm(lines, multilabel)
        except ValueError as error:
            good, bad = 0, len(lines)
            while bad - good > 1:  # The parser does not say where it stopped, so bisect for the line.
                try:
                    _parse_libsvm(lines[good : (middle := (good + bad) // 2)], multilabel)
                    good = middle
                except ValueError:
                    bad = middle
            advice = ". For several labels, set 'task: multilabel'" * bool(
                re.match(rb"\s*\d+(,\d+)+\s", lines[bad - 1])
            )
            cause = f"expected 'label index:value ...'; {str(error)[:200]}{advice * (not multilabel)}"
            raise InputError(f"{path}, line {bad}: {cause}") from None


def _parse_libsvm(lines: list[bytes], multilabel: bool) -> tuple[Any, Any]:
    from sklearn.datasets import load_svmlight_file

    too_wide = f"an index is above {MOST_FEATURES:,}. Renumber or hash the features"
    try:
        x, y = load_svmlight_file(io.BytesIO(b"\n".join(lines)), zero_based=True, multilabel=multilabel)
    except OverflowError:
        raise ValueError(too_wide) from None
    if x.shape[1] > MOST_FEATURES + 1:
        raise ValueError(too_wide)
    if len(bad := x.indices[~np.isfinite(x.data)]):
        raise ValueError(f"feature {bad[0]} is not a finite number")
    if not np.isfinite(list(chain(*y)) if multilabel else y).all():
        raise ValueError("the label is not a finite number")
    return x, y
