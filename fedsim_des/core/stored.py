"""Whether the files of a result folder are whole, and what a finished group says that it wrote."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from safetensors import SafetensorError, safe_open

from fedsim_des.core.errors import InputError

MANIFEST, SPARE_MANIFEST = "manifest.json", "manifest.spare.json"
INSTANCES = "instances"
"""The folder of each seed's rows and scaler. A file is named by its content, so runs that agree share it."""
BASES = "bases"
"""The folder of frozen parameters, which runs share. A file is named by its content, and a run's model names it."""
LONGER = "larger-budget"
"""The folder in which a study is carried on under a larger budget, until that is done."""
REPLACING = f"{LONGER}/finished"
"""Where the longer study then is, while its files move into the old ones' places."""
UNREADABLE = (OSError, pa.ArrowException, SafetensorError)


class Receipt(NamedTuple):
    """Kept in the metadata of a group's part of `runs`. Paths are from the top of the folder."""

    files: list[str]
    instances: dict[str, dict[str, str]]
    """For each seed that the group describes, the file of its `rows` and that of its `scaler`."""

    @classmethod
    def of(cls, schema: pa.Schema) -> "Receipt":
        held = schema.metadata or {}
        return cls(json.loads(held.get(b"files", "[]")), json.loads(held.get(b"instances", "{}")))

    def metadata(self) -> dict[str, str]:
        return {key: json.dumps(value) for key, value in self._asdict().items()}


def base_path(folder: Path, name: str) -> Path:
    return folder / BASES / f"{name}.safetensors"


def load_model(path: Path) -> dict[str, Any]:
    """A run's `state_dict`, with its frozen parameters."""
    state, about = _tensors(path)
    if "base" not in about:
        return state
    # Trials lie up to two folders below their study.
    places = [base_path(folder, Path(about["base"]).name) for folder in path.resolve().parents[1:4]]
    base, about = _tensors(next((place for place in places if place.exists()), places[0]))
    return base | {alias: base[name] for alias, name in json.loads(about["aliases"]).items()} | state


def _tensors(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    with naming_damage(path), safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118


def is_whole(path: Path) -> bool:
    """Both formats know their own length, so opening a file shows whether it was cut short."""
    try:
        _open(path)
    except UNREADABLE:
        return False
    return True


def require_whole(path: Path) -> None:
    with naming_damage(path):
        _open(path)


@contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    """Turn a failure to read one of the folder's files into a message that names it."""
    try:
        yield
    except UNREADABLE as error:
        if not path.exists():
            raise InputError(f"a result file is missing: {path}. Run the study again to make it anew") from None
        advice = "Delete it, and run the study again to make it anew"
        raise InputError(f"a result file is damaged: {path} ({str(error).strip()}). {advice}") from None


def _open(path: Path) -> None:
    with pq.ParquetFile(path) if path.suffix == ".parquet" else safe_open(path, "np"):
        pass
