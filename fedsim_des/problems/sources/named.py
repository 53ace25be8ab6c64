"""Public image sets, which are downloaded once into the user's cache or read from a folder."""

import gzip
import hashlib
import os
import tarfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal
from zipfile import ZipFile

import numpy as np

from fedsim_des.core.errors import InputError, InputWarning
from fedsim_des.core.files import reading
from fedsim_des.core.options import ExistingPath
from fedsim_des.problems.dataset import Raw, Samples, joined
from fedsim_des.problems.sources.base import Stored
from fedsim_des.problems.sources.idx import contents, find_file, find_idx, from_idx, parse_idx

CACHE_VARIABLE = "FEDSIM_DES_CACHE"
_MNIST_FILES = [f"{split}-{part}-ubyte.gz" for split in ("train", "t10k") for part in ("images-idx3", "labels-idx1")]


class Named(Stored):
    """A public set with a known address."""

    home: ClassVar[str]
    checksums: ClassVar[dict[str, str]]
    """Each download's MD5. That of a .gz of one file is taken after decompression, since mirrors recompress."""

    path: ExistingPath | None = None
    """A folder that already holds the files, packed or not. Then nothing is downloaded."""
    url: str | None = None
    """The folder on a mirror to download from."""

    def unpacked(self, folder: Path) -> list[Path]:
        """The set's files in a user's folder, if they are all there."""
        raise NotImplementedError

    def paths(self) -> list[Path]:
        if self.path is None:
            return [self._fetch(name) for name in self.checksums]
        if self.path.is_file() and len(self.checksums) == 1:
            return [self.path]
        found: Sequence[Path | None] = self.unpacked(self.path) or [
            find_file(self.path, name) for name in self.checksums
        ]
        if not all(found):
            raise InputError(f"{self.kind} is not in {self.path}. {self._instructions(self.path)}")
        return list(filter(None, found))

    def _instructions(self, folder: Path) -> str:
        return f"Put {', '.join(self.checksums)} from {self.url or self.home} into the folder {folder}"

    def _checked_paths(self) -> list[Path]:
        paths = self.paths()
        for path in paths if self.path is None else ():
            with reading(path, f"{self.kind} (delete it to download it again)"):
                self._verify(path, path.name)
        return paths

    def _verify(self, path: Path, name: str) -> None:
        with (gzip.open if name.endswith("ubyte.gz") else open)(path, "rb") as file:
            found = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
        if found != self.checksums[name]:
            raise ValueError(f"its MD5 is {found}, not {self.checksums[name]}")

    def _fetch(self, name: str) -> Path:
        import pooch

        from fedsim_des.problems.sources.progress import download_bar

        folder = Path(os.environ.get(CACHE_VARIABLE) or pooch.os_cache("fedsim-des")).expanduser() / str(self.kind)

        def download(url: str, temporary: str, store: Any) -> None:
            # Checked here, and not by pooch, which hashes only the bytes as sent. A bad file never enters the cache.
            with download_bar(name) as bar:
                pooch.HTTPDownloader(bar, chunk_size=2**16, timeout=30)(url, temporary, store)
            self._verify(Path(temporary), name)

        store = pooch.create(folder, self.url or self.home, registry={name: None})
        try:
            with reading(folder / name, "a download"):
                return folder / name if (folder / name).exists() else Path(store.fetch(name, downloader=download))
        except InputError as error:
            raise InputError(
                f"cannot download {store.get_url(name)}: {error.__cause__}. {self._instructions(folder)}, "
                "or set 'path' to a folder that holds them"
            ) from error


class Mnist(Named, kind="mnist"):
    """60,000 + 10,000 handwritten digits (LeCun, Cortes and Burges), 1 x 28 x 28 in [0, 1]."""

    home: ClassVar[str] = "https://ossci-datasets.s3.amazonaws.com/mnist/"
    checksums: ClassVar[dict[str, str]] = {
        _MNIST_FILES[0]: "6bbc9ace898e44ae57da46a324031adb",
        _MNIST_FILES[1]: "a25bea736e30d166cdddb491f175f624",
        _MNIST_FILES[2]: "2646ac647ad5339dbf082846283269ea",
        _MNIST_FILES[3]: "27ae3e4e09519cfbb04c329615203637",
    }

    def unpacked(self, folder: Path) -> list[Path]:
        return found if len(found := find_idx(folder, "")) == 4 else []

    def read(self) -> Raw:
        found = contents(self._checked_paths())
        raw = from_idx([parse_idx(*content) for content in found])
        # MNIST and Fashion-MNIST have the same file names.
        if hashlib.md5(found[1][0], usedforsecurity=False).hexdigest() != self.checksums[_MNIST_FILES[1]]:
            warnings.warn(f"the files in {self.path} are not the published {self.kind}", InputWarning, stacklevel=1)
        return raw


class FashionMnist(Mnist, kind="fashion_mnist"):
    """60,000 + 10,000 images of clothes (Xiao, Rasul and Vollgraf), 1 x 28 x 28 in [0, 1]."""

    home: ClassVar[str] = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
    checksums: ClassVar[dict[str, str]] = {
        _MNIST_FILES[0]: "f4a8712d7a061bf5bd6d2ca38dc4d50a",
        _MNIST_FILES[1]: "9018921c3c673c538a1fc5bad174d6f9",
        _MNIST_FILES[2]: "8181f5470baa50b63fa0f6fddb340f0a",
        _MNIST_FILES[3]: "15d484375f8d13e6eb1aabb0c3f46965",
    }


class Emnist(Named, kind="emnist"):
    """Handwritten letters and digits (Cohen, Afshar, Tapson and van Schaik), upright, 1 x 28 x 28 in [0, 1]."""

    home: ClassVar[str] = "https://biometrics.nist.gov/cs_links/EMNIST/"
    checksums: ClassVar[dict[str, str]] = {"gzip.zip": "58c8d27c78d21e728a6bc7b3cc06412e"}

    split: Literal["byclass", "bymerge", "balanced", "letters", "digits", "mnist"] = "byclass"
    """Which of the six sets. In `byclass`, labels 0..9 are digits, 10..35 upper case and 36..61 lower case."""

    def unpacked(self, folder: Path) -> list[Path]:
        return found if len(found := find_idx(folder, f"emnist.{self.split}.")) == 4 else []

    def read(self) -> Raw:
        paths = self._checked_paths()
        arrays = [parse_idx(*content) for content in (contents(paths) if paths[1:] else self._members(paths[0]))]
        return from_idx([array.swapaxes(1, 2) if array.ndim == 3 else array for array in arrays])

    def _members(self, path: Path) -> list[tuple[bytes, str]]:
        names = [f"gzip/emnist-{self.split}-{name.replace('t10k', 'test')}" for name in _MNIST_FILES]
        with reading(path, "EMNIST's gzip.zip"), ZipFile(path) as archive:
            if lacking := set(names) - set(archive.namelist()):
                raise ValueError(f"it has no {min(lacking)}")
            return [(gzip.decompress(archive.read(name)), f"{name} in {path}") for name in names]


class Cifar10(Named, kind="cifar10"):
    """50,000 + 10,000 colour images (Krizhevsky), 3 x 32 x 32 in [0, 1]. Only the binary version is read."""

    home: ClassVar[str] = "https://www.cs.toronto.edu/~kriz/"
    checksums: ClassVar[dict[str, str]] = {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"}
    batches: ClassVar[list[str]] = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]

    def unpacked(self, folder: Path) -> list[Path]:
        found = [find_file(folder, name) for name in self.batches]
        return list(filter(None, found)) if all(found) else []

    def read(self) -> Raw:
        paths = self._checked_paths()
        *train, test = (
            _cifar_batch(*content) for content in (contents(paths) if paths[1:] else self._members(paths[0]))
        )
        return Raw(joined(train), test)

    def _members(self, path: Path) -> list[tuple[bytes, str]]:
        with reading(path, "the binary version of CIFAR-10"), tarfile.open(path) as archive:
            wanted = (item for item in archive if item.isfile() and Path(item.name).name in self.batches)
            found = {Path(item.name).name: file.read() for item in wanted if (file := archive.extractfile(item))}
            if lacking := set(self.batches) - found.keys():
                raise ValueError(f"it has no {min(lacking)}. The Python version is a pickle, which is never read")
        return [(found[name], f"{name} in {path}") for name in self.batches]


def _cifar_batch(content: bytes, name: str) -> Samples:
    """A record is a byte of label, then the red, green and blue planes."""
    if not content or len(content) % 3073:
        raise InputError(f"{name} is damaged: its {len(content):,} bytes are not whole records of 3,073")
    records = np.frombuffer(content, np.uint8).reshape(-1, 3073)
    return Samples(records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0])
