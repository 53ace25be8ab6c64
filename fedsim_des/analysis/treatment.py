"""How the methods were set up, and where they were not treated alike."""

import json
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

from fedsim_des.analysis.folder import Folder
from fedsim_des.analysis.wording import listed, plain

Method = Mapping[str, Any]
"""A method's entry in the manifest."""


def tuned_settings(folder: Folder) -> list[str | None]:
    """For each case, the setting that tuning chose, as `lr: 0.1, buffer: 5`; None if it was not tuned."""
    chosen = {}
    if "tuning" in folder.tables:
        rows = folder.table("tuning").query("chosen")
        for point, method, setting in zip(folder.points_of(rows), rows["method"], rows["setting"], strict=True):
            values = json.loads(setting).items()
            chosen[point, method] = ", ".join(f"{key}: {_written(value)}" for key, value in values)
    return [chosen.get((case.point, case.method)) for case in folder.cases]


def trials(method: Method) -> int:
    """How many settings tuning tried for a method; 0 if it was not tuned."""
    if not (search := method.get("tuning")):
        return 0
    size = prod(map(len, search["tune"].values()))
    return min(size, search["shared_tune"].get("trials") or size)


def unequal_treatment(methods: Mapping[str, Method]) -> Iterator[str]:
    """A sentence for each way in which the methods of one sweep point were not treated alike."""
    tried = {name: count for name, method in methods.items() if (count := trials(method))}
    if tried and (untuned := [name for name in methods if name not in tried]):
        yield f"Tuning covers {listed(tried)} but not {listed(untuned)}, which may explain some of the gap."
    if len(set(tried.values())) > 1:
        counts = listed(f"{count} for {name}" for name, count in tried.items())
        yield f"Tuning tries unequal numbers of settings: {counts}. Set `tune.trials` to give each the same."
    ignored = {name: method.get("ignored_defaults", ()) for name, method in methods.items()}
    keys: dict[tuple[str, ...], list[str]] = {}
    for key in dict.fromkeys(key for own in ignored.values() for key in own):
        keys.setdefault(tuple(name for name in methods if key in ignored[name]), []).append(f"`{key}`")
    for names, own in keys.items():
        reach, them = ("does", "it") if len(own) == 1 else ("do", "them")
        yield f"{listed(own)} in `defaults` {reach} not reach {listed(names)}, which cannot take {them}."
    if len(rules := sorted({method["aggregation"] for method in methods.values()} - {None})) > 1:
        advice = "Give them the same one to rule that out."
        yield plain(
            f"The methods differ in aggregation ({', '.join(rules)}), which may explain some of the gap. {advice}"
        )


def _written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
