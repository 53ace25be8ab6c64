"""The JSON files of the LEAF benchmark (Caldas et al., 2018)."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.errors import InputError
from fedsim_des.core.files import COMPRESSIONS, read_bytes, reading
from fedsim_des.core.options import ExistingPath
from fedsim_des.problems.dataset import Raw, Samples, joined, whole_if_possible
from fedsim_des.problems.sources.base import Stored, without_twins

FEMNIST = (1, 28, 28)


class Leaf(Stored, kind="leaf"):
    """LEAF's JSON, perhaps compressed. Each user with training rows is a client.

    A row of 784 numbers is an image of 28 x 28 (FEMNIST). Text with one character as its label (Shakespeare)
    becomes tokens, numbered in the order of the characters that occur.
    """

    path: ExistingPath
    """A folder that holds `train/` and perhaps `test/`, each with any number of files. Or one such folder, or file."""

    def paths(self) -> list[Path]:
        return [path for split in self._splits() for path in split]

    def read(self) -> Raw:
        found = [[user for path in split for user in _users(path)] for split in self._splits()]
        if not found[0]:
            raise InputError(f"no user in {self.path} has training rows")
        splits = [joined(users) for users in found if users]
        if splits[0].x.dtype.kind == "U":
            return self._characters(splits)
        return Raw.of(
            map(Samples, (s.x for s in splits), whole_if_possible([s.y for s in splits]), (s.client for s in splits))
        )

    def _splits(self) -> list[list[Path]]:
        if self.path.is_file():
            return [[self.path]]
        root = next((folder for folder in (self.path, self.path / "data") if (folder / "train").is_dir()), None)
        folders = [root / "train", root / "test"] if root else [self.path]
        endings = tuple(f".json{suffix}" for suffix in ("", *COMPRESSIONS))
        splits = [sorted(p for p in folder.glob("[!.]*") if p.name.lower().endswith(endings)) for folder in folders]
        if not splits[0]:
            raise InputError(f"there are no .json files in {folders[0]}")
        return list(map(without_twins, splits))

    def _characters(self, splits: list[Samples]) -> Raw:
        if any(s.y.dtype != "U1" or np.ptp(np.strings.str_len(s.x)) for s in splits):
            raise InputError(
                f"{self.path} holds text. Only strings of one length with a character as the label are read as they "
                "are; for other text, give a function that turns it into arrays"
            )
        codes = [(s.x.view(np.uint32).reshape(len(s.x), -1), s.y.view(np.uint32)) for s in splits]
        alphabet = np.unique(np.concatenate([np.unique(array) for pair in codes for array in pair]))
        tokens = (
            Samples(alphabet.searchsorted(x), alphabet.searchsorted(y), split.client)
            for (x, y), split in zip(codes, splits, strict=True)
        )
        return Raw.of(tokens, vocabulary=list(map(chr, alphabet)))


def _users(path: Path) -> list[Samples]:
    with reading(path, "LEAF JSON"):
        content = json.loads(read_bytes(path))
    try:
        stated = dict(zip(map(str, content.get("users", ())), content.get("num_samples", ()), strict=False))
        users = {name: (data["x"], data["y"], len(data["y"])) for name, data in content["user_data"].items()}
    except (KeyError, TypeError, AttributeError):
        raise InputError(f'{path} is not LEAF JSON: expected {{"user_data": {{USER: {{"x": [], "y": []}}}}}}') from None
    for name, count in stated.items():
        held = users[name][2] if name in users else 0
        if count not in (held, str(held)):
            raise InputError(f"{path}: num_samples gives user '{name}' {count!r} rows, but it has {held}")
    return [_rows(x, y, name, f"{path}, user '{name}'") for name, (x, y, count) in users.items() if count or x]


def _rows(x: Any, y: Any, name: str, where: str) -> Samples:
    try:
        inputs: NDArray = np.array(x)
        labels = np.array(y)
    except ValueError:
        raise InputError(f"{where}: the rows are not all of one length") from None
    if not inputs.ndim or not labels.ndim or len(inputs) != len(labels):
        raise InputError(f"{where}: x and y must be lists of the same length")
    if object in (inputs.dtype, labels.dtype):
        raise InputError(f"{where}: a value is null, or is neither a number nor text")
    if inputs.dtype.kind == "U" and inputs.ndim > 1:
        raise InputError(f"{where}: a row is a list with text in it. Give a function that turns such data into arrays")
    if inputs.shape[1:] == (784,) and inputs.dtype.kind in "fi":
        inputs = inputs.astype(np.float32).reshape(-1, *FEMNIST)
    return Samples(inputs, labels, np.full(len(labels), name))
