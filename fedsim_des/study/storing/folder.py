"""Writing a result folder, so that a study stopped at any moment can carry on.

Every file appears atomically. A group's checkpoint names how many parts it has committed, and its part of `runs` is
written last, so that part marks the group as done.
"""

import json
import os
import shutil
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from fedsim_des.core.errors import InputError
from fedsim_des.core.stored import INSTANCES, MANIFEST, SPARE_MANIFEST, UNREADABLE, Receipt, is_whole
from fedsim_des.core.tables import COLUMNS, client_models_path, model_path, point_id
from fedsim_des.study.planning.plan import Plan, SeedGroup
from fedsim_des.study.storing import checkpoint
from fedsim_des.study.storing.manifest import Manifest, describe, differences, retyped
from fedsim_des.study.storing.parts import SliceResult, encode, standard_table

DERIVED = ("report.html", "loss.png")
_KEPT = "kept-checkpoints"
OURS = ("scenario.yaml", "models", "checkpoints", _KEPT, "tuning", INSTANCES, *DERIVED, *COLUMNS)
KEPT_BYTES_A_SECOND = 1e5
"""What a finished group's checkpoint may take for the computing that it saves, if it outweighs the group's results."""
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
    seconds: float = 0.0
    """The computing that it took."""
    untouched: bool = False
    """Whether a larger budget can carry on from here."""


class Finished(NamedTuple):
    files: list[str]
    reasons: list[str]


class GroupFiles:
    """What a folder holds of one group."""

    def __init__(self, folder: Path, group: SeedGroup) -> None:
        self.folder, self.group = folder, group
        self.runs = self.part("runs", 0)
        self.checkpoint = folder / "checkpoints" / f"{group.id}.safetensors"
        self.kept = folder / _KEPT / self.checkpoint.name
        """The last checkpoint that the budget had not touched."""

    def part(self, table: str, number: int) -> Path:
        return self.folder / table / f"{self.group.id}-{number:06}.parquet"

    def finished(self) -> Finished | None:
        """None also if a file is gone or cut short, or if a run crashed, as that may have passed."""
        runs = read_part(self.runs) if self.runs.exists() else None
        if runs is None or "error" in runs["status"].to_pylist():
            return None
        files = Receipt.of(runs.schema).files
        return Finished(files, runs["reason"].to_pylist()) if self._has(files) else None

    def load(self, path: Path) -> Progress | None:
        """A checkpoint, if it and the files before it are whole."""
        try:
            if is_whole(path) and self._has((state := checkpoint.loads(path.read_bytes())).files):
                return state
        except Exception as error:
            raise InputError(f"cannot read {path} ({error!r}); delete it to run those seeds again") from error
        return None

    def keep_checkpoint(self, state: Progress) -> None:
        with suppress(FileNotFoundError):  # A state that cannot be saved has none.
            results = sum((self.folder / name).stat().st_size for name in state.files)
            if self.checkpoint.stat().st_size <= max(results, state.seconds * KEPT_BYTES_A_SECOND):
                link(self.checkpoint, self.kept)

    def _has(self, files: list[str]) -> bool:
        return all(is_whole(self.folder / name) for name in files)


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


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    path.parent.mkdir(exist_ok=True)
    # Readers of a Parquet folder pass over names that start with a dot.
    temporary = path.with_name(f".{path.name}.tmp")
    temporary.unlink(missing_ok=True)  # One left by a kill may be a link to a file that is still needed.
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def link(source: Path, path: Path) -> None:
    """Give a file a second name, or copy it where the file system has no links. No file is ever changed in place."""
    with replacing(path) as temporary:
        try:
            os.link(source, temporary)
        except OSError:
            shutil.copyfile(source, temporary)


def refuse(path: Path, causes: Iterable[str]) -> None:
    """Raise if there is any cause."""
    if listed := "".join(f"\n  - {cause}" for cause in list(dict.fromkeys(causes))[:MOST_DIFFERENCES]):
        advice = "To start afresh, choose another folder with --out, or delete this one."
        raise DifferentStudyError(f"{path} holds the results of a different study:{listed}\n{advice}")


def read_manifest(path: Path) -> Manifest:
    """Nothing else says which study the runs are of, so it alone cannot be made again, and has a spare."""
    for name in (MANIFEST, SPARE_MANIFEST):
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            manifest = json.loads((path / name).read_bytes())
            manifest["format_version"]
            return manifest
    if any(path.glob("runs/*-*-*.parquet")):
        cause = f"{path / MANIFEST} is damaged or missing, so nothing says which study these runs are of"
        raise InputError(f"{cause}. Restore it, choose another folder with --out, or delete this one")
    if taken := [name for name in (MANIFEST, *OURS) if (path / name).exists()]:
        raise DifferentStudyError(f"{path} is not a result folder, and already holds {taken[0]}")
    return {}


class FolderWriter:
    """A result folder, opened for writing by the process that holds its lock."""

    def __init__(self, path: Path, plan: Plan, same_columns: bool = True) -> None:
        """Without `same_columns`, new runs may bring columns that the folder's parts lack."""
        self.path, self.plan = path, plan
        self.manifest: Manifest = describe(plan) | {"saves_instances": True}
        self._lock = threading.Lock()
        stored = read_manifest(path)
        old = retyped(stored, self.manifest)
        if old:
            refuse(
                path, differences(old if same_columns else old | {"columns": self.manifest["columns"]}, self.manifest)
            )
        self._retype(stored, old)
        existing = [SeedGroup(g["arm"], tuple(g["seeds"]), tuple(g["describes"])) for g in old.get("groups", ())]
        self.groups = plan.groups(existing)
        self.manifest["groups"] = [{"arm": g.case, "seeds": g.seeds, "describes": g.describes} for g in self.groups]
        self.manifest["notes"] = list(dict.fromkeys([*self.manifest["notes"], *old.get("notes", ())]))
        self.manifest["computed_by"] = old.get("computed_by", {})

    def begin(self, scenario_text: str, adopt: Callable[["FolderWriter"], None]) -> list[Progress]:
        """Record the study, let `adopt` bring in earlier work, and return the unfinished groups, each cut back."""
        self._write_manifest(self.manifest)
        write_atomically(self.path / "scenario.yaml", scenario_text.encode())
        adopt(self)
        groups = (GroupFiles(self.path, group) for group in self.groups)
        todo = [_resume(files) for files in groups if not _is_done(files)]
        parts = defaultdict(list)
        for part in self.path.glob("*/*.parquet") if todo else ():
            group, _, number = part.stem.rpartition("-")
            parts[group].append((part, number))
        for state in todo:
            for part, number in parts[state.group.id]:
                if number.isdecimal() and int(number) >= state.parts:
                    part.unlink()
        for name in DERIVED if todo else ():
            (self.path / name).unlink(missing_ok=True)
        return todo

    def commit(self, state: Progress, done: SliceResult) -> None:
        """Write what a time slice produced, and move the group's state on."""
        group, case = state.group, self.plan.cases[state.group.case]
        own = GroupFiles(self.path, group)
        if state.untouched and not done.untouched:
            own.keep_checkpoint(state)
        self.add_notes(done.notes)
        self.add_backends(case.name, done.computed_by)
        files = {own.part(table, state.parts): data for table, data in done.parts.items()}
        files |= {model_path(self.path, case.setup.values, case.name, seed): data for seed, data in done.models.items()}
        for seed, data in done.client_models.items():
            files[client_models_path(model_path(self.path, case.setup.values, case.name, seed))] = data
        for path, data in files.items():
            write_atomically(path, data)
        state.files += [path.relative_to(self.path).as_posix() for path in files]
        state.parts, state.snapshot, state.progress = state.parts + 1, done.snapshot, done.progress
        state.seconds, state.untouched = state.seconds + done.seconds, done.untouched
        if done.snapshot is None:
            runs = standard_table("runs", done.runs, case, self.plan)
            instances = {str(seed): self._keep(files) for seed, files in done.origins.items()}
            shared = dict.fromkeys(name for names in instances.values() for name in names.values())
            listed = runs.replace_schema_metadata(Receipt([*state.files, *shared], instances).metadata())
            write_atomically(own.runs, encode(listed, case.keys))
            own.checkpoint.unlink(missing_ok=True)
            return
        try:
            write_atomically(own.checkpoint, checkpoint.dumps(state))
        except checkpoint.UnsavableError as error:
            self.add_notes(
                [f"the state of '{case.name}' holds {error}, so its runs start again if they are interrupted"]
            )

    def add_notes(self, notes: list[str]) -> None:
        with self._lock:
            if new := [note for note in dict.fromkeys(notes) if note not in self.manifest["notes"]]:
                self.manifest["notes"] += new
                self._write_manifest(self.manifest)

    def add_backends(self, method: str, backends: list[str]) -> None:
        with self._lock:
            if not set(backends) <= set(known := self.manifest["computed_by"].get(method, [])):
                self.manifest["computed_by"][method] = sorted({*known, *backends})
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
                if (table := read_part(path)) is not None:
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

    def _write_manifest(self, manifest: Manifest) -> None:
        text = json.dumps(manifest, indent=1).encode()
        for name in (SPARE_MANIFEST, MANIFEST):
            write_atomically(self.path / name, text)


def _is_done(files: GroupFiles) -> bool:
    if not files.runs.exists():
        return False
    files.checkpoint.unlink(missing_ok=True)
    if files.finished():
        return True
    files.runs.unlink()
    return False


def _resume(files: GroupFiles) -> Progress:
    if state := files.load(files.checkpoint):
        return state
    # The parts are made anew, and may be cut at other rounds than the kept checkpoint knew.
    files.kept.unlink(missing_ok=True)
    files.checkpoint.unlink(missing_ok=True)
    return Progress(files.group)


def read_part(part: Path) -> pa.Table | None:
    """None if it is damaged."""
    with suppress(*UNREADABLE), pq.ParquetFile(part, page_checksum_verification=True) as file:
        return file.read()
    return None
