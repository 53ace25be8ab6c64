"""Writing a result folder, so that a study stopped at any moment can carry on.

Every file appears atomically. A group's checkpoint names how many parts it has committed, and its part of `runs` is
written last, so that part marks the group as done.
"""

import json
import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from fedsim_des.core.errors import InputError
from fedsim_des.core.stored import INSTANCES, MANIFEST, SPARE_MANIFEST, UNREADABLE, Receipt, is_whole
from fedsim_des.core.tables import COLUMNS, model_path, point_id
from fedsim_des.study.planning.plan import Plan, SeedGroup
from fedsim_des.study.storing import checkpoint
from fedsim_des.study.storing.manifest import Manifest, describe, differences, retyped
from fedsim_des.study.storing.parts import SliceResult, encode, standard_table

_DERIVED = ("report.html", "loss.png")
_OURS = ("scenario.yaml", "models", "checkpoints", "tuning", INSTANCES, *_DERIVED, *COLUMNS)
MOST_DIFFERENCES = 6


class DifferentStudyError(InputError):
    """The folder holds the results of something else."""


@dataclass
class Progress:
    """How far a group has come."""

    group: SeedGroup
    parts: int = 0
    snapshot: Any = None
    progress: float = 0.0
    files: list[str] = field(default_factory=list)
    """Those committed so far, from the top of the folder."""


@contextmanager
def locked(path: Path) -> Iterator[None]:
    try:
        path.mkdir(parents=True, exist_ok=True)
        held = FileLock(path / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"another process is writing to {path}; wait for it, or choose another folder") from None
    except OSError as error:
        raise InputError(f"cannot write results to {path}: {error.strerror}") from None
    with held:
        yield


def write_atomically(path: Path, data: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    # Readers of a Parquet folder pass over names that start with a dot.
    temporary = path.with_name(f".{path.name}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


class FolderWriter:
    """A result folder, opened for writing by the process that holds its lock."""

    def __init__(self, path: Path, plan: Plan) -> None:
        self.path, self.plan = path, plan
        self.manifest: Manifest = describe(plan) | {"saves_instances": True}
        self._lock = threading.Lock()
        stored = self._read_manifest()
        old = retyped(stored, self.manifest)
        if causes := list(dict.fromkeys(differences(old, self.manifest) if old else ())):
            listed = "".join(f"\n  - {cause}" for cause in causes[:MOST_DIFFERENCES])
            advice = "To start afresh, choose another folder with --out, or delete this one."
            raise DifferentStudyError(f"{path} holds the results of a different study:{listed}\n{advice}")
        self._retype(stored, old)
        existing = [SeedGroup(g["arm"], tuple(g["seeds"]), tuple(g["describes"])) for g in old.get("groups", ())]
        self.groups = plan.groups(existing)
        self.manifest["groups"] = [{"arm": g.case, "seeds": g.seeds, "describes": g.describes} for g in self.groups]
        self.manifest["notes"] = list(dict.fromkeys([*self.manifest["notes"], *old.get("notes", ())]))

    def begin(self, scenario_text: str) -> list[Progress]:
        """Record the study, and return its unfinished groups, each cut back to its checkpoint."""
        self._write_manifest(self.manifest)
        write_atomically(self.path / "scenario.yaml", scenario_text.encode())
        todo = [self._resume(group) for group in self.groups if not self._is_done(group)]
        parts = defaultdict(list)
        for part in self.path.glob("*/*.parquet") if todo else ():
            group, _, number = part.stem.rpartition("-")
            parts[group].append((part, number))
        for state in todo:
            for part, number in parts[state.group.id]:
                if number.isdecimal() and int(number) >= state.parts:
                    part.unlink()
        for name in _DERIVED if todo else ():
            (self.path / name).unlink(missing_ok=True)
        return todo

    def commit(self, state: Progress, done: SliceResult) -> None:
        """Write what a time slice produced, and move the group's state on."""
        group, case = state.group, self.plan.cases[state.group.case]
        self.add_notes(done.notes)
        files = {self._part(table, group, state.parts): data for table, data in done.parts.items()}
        files |= {model_path(self.path, case.setup.values, case.name, seed): data for seed, data in done.models.items()}
        for path, data in files.items():
            write_atomically(path, data)
        state.files += [path.relative_to(self.path).as_posix() for path in files]
        state.parts, state.snapshot, state.progress = state.parts + 1, done.snapshot, done.progress
        if done.snapshot is None:
            runs = standard_table("runs", done.runs, case, self.plan)
            instances = {str(seed): self._keep(files) for seed, files in done.origins.items()}
            shared = dict.fromkeys(name for names in instances.values() for name in names.values())
            listed = runs.replace_schema_metadata(Receipt([*state.files, *shared], instances).metadata())
            write_atomically(self._part("runs", group, 0), encode(listed, case.keys))
            self._checkpoint(group).unlink(missing_ok=True)
            return
        try:
            write_atomically(self._checkpoint(group), checkpoint.dumps(state))
        except checkpoint.UnsavableError as error:
            self.add_notes(
                [f"the state of '{case.name}' holds {error}, so its runs start again if they are interrupted"]
            )

    def add_notes(self, notes: list[str]) -> None:
        with self._lock:
            if new := [note for note in dict.fromkeys(notes) if note not in self.manifest["notes"]]:
                self.manifest["notes"] += new
                self._write_manifest(self.manifest)

    def close(self) -> None:
        checkpoints = self.path / "checkpoints"
        if checkpoints.is_dir() and not any(checkpoints.iterdir()):
            checkpoints.rmdir()

    def _keep(self, files: dict[str, bytes]) -> dict[str, str]:
        """Write those of an instance's files that no other run has, and give the path of each kind."""
        names = {}
        for kind, data in files.items():
            name = names[kind.partition(".")[0]] = f"{INSTANCES}/{sha256(data).hexdigest()[:24]}.{kind}"
            with self._lock:
                if not (path := self.path / name).exists() or path.read_bytes() != data:
                    write_atomically(path, data)
        return names

    def _retype(self, before: Manifest, after: Manifest) -> None:
        """Rewrite the files of points whose values changed type: a table's parts must agree, and names hash them.

        The manifest goes last, so the same command finishes this if it is interrupted.
        """
        moved = {
            case: (point_id(new["values"], method), {"method": method} | new["values"])
            for old, new in zip(before.get("points", ()), after.get("points", ()), strict=True)
            for method in old["methods"]
            if (case := point_id(old["values"], method)) != point_id(new["values"], method)
        }
        if not moved:
            return
        for path in list(self.path.glob("*/*")):
            if (case := path.stem.partition("-")[0]) not in moved:
                continue
            new_case, keys = moved[case]
            renamed = path.with_name(path.name.replace(case, new_case))
            if path.suffix == ".parquet":
                if (table := _read(path)) is not None:
                    keys = {key: value for key, value in keys.items() if key in table.column_names}
                    if files := (receipt := Receipt.of(table.schema)).files:
                        files = [name.replace(case, new_case) for name in files]
                        table = table.replace_schema_metadata(receipt._replace(files=files).metadata())
                    write_atomically(renamed, encode(table.drop_columns(list(keys)), keys))
            elif path.parent.name == "models":
                path.replace(renamed)
            path.unlink(missing_ok=True)
        for group in after["groups"]:
            group["arm"] = moved[group["arm"]][0] if group["arm"] in moved else group["arm"]
        self._write_manifest(after)

    def _is_done(self, group: SeedGroup) -> bool:
        """A group is run again if a file of its is gone or cut short, or if a run crashed, as that may have passed."""
        part = self._part("runs", group, 0)
        if not part.exists():
            return False
        self._checkpoint(group).unlink(missing_ok=True)
        runs = _read(part)
        if runs is not None and "error" not in runs["status"].to_pylist() and self._has(Receipt.of(runs.schema).files):
            return True
        part.unlink()
        return False

    def _has(self, files: list[str]) -> bool:
        return all(is_whole(self.path / name) for name in files)

    def _resume(self, group: SeedGroup) -> Progress:
        path = self._checkpoint(group)
        try:
            if is_whole(path) and self._has((state := checkpoint.loads(path.read_bytes())).files):
                return state
        except Exception as error:
            raise InputError(f"cannot read {path} ({error!r}); delete it to run those seeds again") from error
        path.unlink(missing_ok=True)
        return Progress(group)

    def _part(self, table: str, group: SeedGroup, number: int) -> Path:
        return self.path / table / f"{group.id}-{number:06}.parquet"

    def _checkpoint(self, group: SeedGroup) -> Path:
        return self.path / "checkpoints" / f"{group.id}.safetensors"

    def _read_manifest(self) -> Manifest:
        """Nothing else says which study the runs are of, so it alone cannot be made again, and has a spare."""
        for name in (MANIFEST, SPARE_MANIFEST):
            with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
                manifest = json.loads((self.path / name).read_bytes())
                manifest["format_version"]
                return manifest
        if any(self.path.glob("runs/*-*-*.parquet")):
            cause = f"{self.path / MANIFEST} is damaged or missing, so nothing says which study these runs are of"
            raise InputError(f"{cause}. Restore it, choose another folder with --out, or delete this one")
        if taken := [name for name in (MANIFEST, *_OURS) if (self.path / name).exists()]:
            raise DifferentStudyError(f"{self.path} is not a result folder, and already holds {taken[0]}")
        return {}

    def _write_manifest(self, manifest: Manifest) -> None:
        text = json.dumps(manifest, indent=1).encode()
        for name in (SPARE_MANIFEST, MANIFEST):
            write_atomically(self.path / name, text)


def _read(part: Path) -> pa.Table | None:
    """None if it is damaged."""
    with suppress(*UNREADABLE), pq.ParquetFile(part, page_checksum_verification=True) as file:
        return file.read()
    return None
