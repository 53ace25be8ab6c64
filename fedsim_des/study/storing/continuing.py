"""Carrying a study on under a larger budget.

The longer study is made in a result folder of its own inside the old one, and takes its place once it is whole. Until
then the old results stay as they are. It starts with links to whatever of theirs the old budget had not touched.
"""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from fedsim_des.core.errors import InputError
from fedsim_des.core.stored import LONGER, MANIFEST, REPLACING
from fedsim_des.study.planning.plan import Plan, SeedGroup
from fedsim_des.study.storing.folder import DERIVED, OURS, FolderWriter, GroupFiles, link, read_manifest, refuse
from fedsim_des.study.storing.manifest import Manifest, describe, differences, retyped

_DISCARDED = ".discarded"


def longer_name(path: Path, plan: Plan) -> str | None:
    """If the plan is the folder's study with a larger budget, a name for it. Any other difference is then refused."""
    if not (old := read_manifest(path)):
        return None
    new = describe(plan)
    old = retyped(old, new)
    if old.get("format_version") != new["format_version"]:
        return None
    pairs = [(point, _point_at(new, point["values"])) for point in old["points"]]
    grown = [(point, now) for point, now in pairs if now and point["stop"] != now["stop"] and _covers(now, point)]
    if not grown:
        return None
    for point, now in grown:
        point["definition"]["stop"] = now["definition"]["stop"]
    refuse(path, [*differences(old, new), *(cause for point, _ in grown for cause in _planned_for_budget(point))])
    return sha256(json.dumps([new["seeds"], new["points"]]).encode()).hexdigest()[:12]


def adopt(folder: FolderWriter, sources: Sequence[Path]) -> None:
    """Start each group that has not begun from the furthest point that it reached in any of the folders `sources`."""
    if not sources:
        return
    manifests = {}
    for source in sources:
        with suppress(InputError):
            manifests[source] = read_manifest(source)
    for group in folder.groups:
        own = GroupFiles(folder.path, group)
        if own.runs.exists() or own.checkpoint.exists():
            continue
        earlier = [
            (GroupFiles(source, group), same_budget)
            for source, manifest in manifests.items()
            if (same_budget := _same_budget(manifest, folder, group)) is not None
        ]
        if origin := _adopt_finished(own, earlier):
            folder.add_notes([note for note in manifests[origin]["notes"] if not note.startswith("tuning ")])
            name = folder.plan.cases[group.case].name
            folder.add_backends(name, manifests[origin].get("computed_by", {}).get(name, []))
        else:
            _adopt_checkpoint(own, [files for files, _ in earlier])


def replace_with(path: Path, longer: Path) -> None:
    """Put the finished longer study in the old one's place."""
    tables = {part.parent.name for part in path.glob("*/????????????-??????*-??????.parquet")}
    for name in {*OURS, *tables}:
        if (path / name).is_dir():
            (longer / name).mkdir(exist_ok=True)  # An empty folder stands for one that is to go.
    longer.rename(path / REPLACING)
    finish_replacing(path)


def finish_replacing(path: Path) -> None:
    """Every step can be repeated, so the next command on the folder finishes this if it is interrupted."""
    if (longer := path / REPLACING).is_dir():
        (old := path / LONGER / "replaced").mkdir(exist_ok=True)
        for name in DERIVED:
            (path / name).unlink(missing_ok=True)
        for entry in sorted(longer.iterdir(), key=lambda entry: entry.name == MANIFEST):
            if (place := path / entry.name).is_dir():
                place.rename(old / entry.name)
            if entry.is_file() or any(entry.iterdir()):
                entry.replace(place)
        (path / LONGER).rename(path / _DISCARDED)
    shutil.rmtree(path / _DISCARDED, ignore_errors=True)


def _point_at(manifest: Manifest, values: Manifest) -> Manifest | None:
    return next((point for point in manifest["points"] if json.dumps(point["values"]) == json.dumps(values)), None)


def _covers(new: Manifest, old: Manifest) -> bool:
    """Whether a point has the stop rules of another, with no budget smaller."""
    at_target = {point["definition"]["stop"].get("at_target") for point in (new, old)}
    alike = len(at_target) == 1 and new["stop"].keys() == old["stop"].keys()
    return alike and all(new["stop"][name] >= limit for name, limit in old["stop"].items())


def _planned_for_budget(point: Manifest) -> Iterator[str]:
    for name, method in point["methods"].items():
        if (method["definition"].get("privacy") or {}).get("epsilon"):
            yield f"the noise of '{name}' was set to spend its `privacy.epsilon` within the smaller budget"


def _same_budget(old: Manifest, folder: FolderWriter, group: SeedGroup) -> bool | None:
    """Whether a folder ran this very group under the same budget or a smaller one. None if it did neither."""
    new, case = folder.manifest, folder.plan.cases[group.case]
    if {"arm": group.case, "seeds": [*group.seeds], "describes": [*group.describes]} not in old.get("groups", ()):
        return None
    before, now = _point_at(old, case.setup.values), _point_at(new, case.setup.values)
    if not (before and now and _covers(now, before)):
        return None
    ours, theirs = (
        [
            *(manifest.get(key) for key in ("timing_only", "device", "engine", "versions", "columns")),
            *(point["definition"] | {"stop": None}, point["hashes"], point["methods"][case.name]),
        ]
        for manifest, point in ((new, now), (old, before))
    )
    return before["stop"] == now["stop"] if ours == theirs else None


def _adopt_finished(own: GroupFiles, earlier: list[tuple[GroupFiles, bool]]) -> Path | None:
    """Gives the folder that it was taken from."""
    for files, same_budget in earlier:
        if (done := files.finished()) and (same_budget or set(done.reasons) == {"target reached"}):
            _link_all(done.files, files, own)
            if files.kept.exists():
                link(files.kept, own.kept)
            link(files.runs, own.runs)
            return files.folder
    return None


def _adopt_checkpoint(own: GroupFiles, earlier: list[GroupFiles]) -> None:
    found = []
    for files in earlier:
        for path in (files.checkpoint, files.kept):
            with suppress(InputError):  # It only saves time.
                if (state := files.load(path)) and state.untouched:
                    found.append((state.seconds, state.files, files, path))
    if found:
        _, names, files, path = max(found, key=lambda each: each[0])
        _link_all(names, files, own)
        link(path, own.checkpoint)


def _link_all(names: list[str], source: GroupFiles, target: GroupFiles) -> None:
    for name in names:
        link(source.folder / name, target.folder / name)
