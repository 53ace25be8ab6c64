"""The IDX format of MNIST and its relatives."""

import math
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.errors import InputError
from fedsim_des.core.files import read_bytes, reading
from fedsim_des.core.options import ExistingPath
from fedsim_des.problems.dataset import Raw, Samples
from fedsim_des.problems.sources.base import Stored, without_twins

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_PARTS = ("train.images", "train.labels", "(t10k|test).images", "(t10k|test).labels")


class Idx(Stored, kind="idx"):
    """IDX files, perhaps compressed. Images of bytes are scaled to [0, 1]."""

    path: ExistingPath
    """A folder with files named like `train-images-idx3-ubyte` and `train-labels-idx1-ubyte`, and perhaps their
    `t10k` or `test` twins. Or the file of training images, with `labels`."""
    labels: ExistingPath | None = None
    """The file of training labels."""

    def paths(self) -> list[Path]:
        if self.path.is_dir() == bool(self.labels):
            raise InputError("give either a folder as 'path', or a file of images as 'path' with one of 'labels'")
        found = [self.path, self.labels] if self.labels else find_idx(self.path, ".*")
        if len(found) not in (2, 4):
            raise InputError(
                f"{self.path} must hold files named like train-images-idx3-ubyte and train-labels-idx1-ubyte, "
                "and both or neither of t10k-images-idx3-ubyte and t10k-labels-idx1-ubyte"
            )
        return found

    def read(self) -> Raw:
        return from_idx([parse_idx(*content) for content in contents(self.paths())])


def find_file(folder: Path, pattern: str) -> Path | None:
    """The file nearest to `folder`, at most two folders down, whose name fits. It may be compressed."""
    for depth in ("*", "*/*", "*/*/*"):
        fits = re.compile(rf"(?!\.){pattern}(\.(gz|bz2|xz))?", re.IGNORECASE).fullmatch
        found = without_twins(sorted(path for path in folder.glob(depth) if fits(path.name) and path.is_file()))
        if len(found) > 1:
            raise InputError(f"both {found[0]} and {found[1]} fit; give a folder that holds just one data set")
        if found:
            return found[0]
    return None


def find_idx(folder: Path, prefix: str) -> list[Path]:
    """Training images and labels, then test images and labels; an empty list unless the first two are there."""
    found = [find_file(folder, rf"{prefix}{part}.idx\d.\w+") for part in _PARTS]
    return list(filter(None, found)) if all(found[:2]) else []


def contents(paths: list[Path]) -> list[tuple[bytes, str]]:
    """Each file's decompressed bytes, with its name for messages."""
    found = []
    for path in paths:
        with reading(path, "data"):
            found.append((read_bytes(path), str(path)))
    return found


def parse_idx(content: bytes, name: str) -> NDArray:
    """Two zero bytes, a type, the number of axes, a big-endian length for each, and then the values."""
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in _TYPES or not 0 < content[3] <= 8:
        raise InputError(f"{name} is not an IDX file" + (", or lacks its .gz" if content[:2] == b"\x1f\x8b" else ""))
    dtype, start = np.dtype(_TYPES[content[2]]), 4 + 4 * content[3]
    shape = [int.from_bytes(content[at : at + 4]) for at in range(4, start, 4)]
    if len(content) != (expected := start + math.prod(shape) * dtype.itemsize):
        raise InputError(f"{name} is damaged: its header promises {expected:,} bytes, and it has {len(content):,}")
    return np.frombuffer(content, dtype, offset=start).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def from_idx(arrays: list[NDArray]) -> Raw:
    """Images and labels in turn. Grey images gain their channel."""
    return Raw.of(Samples(x[:, None] if x.ndim == 3 else x, y) for x, y in zip(arrays[::2], arrays[1::2], strict=True))
