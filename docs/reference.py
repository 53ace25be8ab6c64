"""Writes the key reference and the table reference from the code: `python docs/reference.py`."""

import inspect
import json
import re
from pathlib import Path
from typing import get_args

from fedsim_des.core.options import Component, Options, plain
from fedsim_des.core.tables import COLUMNS
from fedsim_des.scenario.reference import families, kinds
from fedsim_des.scenario.schema import Scenario

NOTICE = "<!-- Written by docs/reference.py from the docstrings: edit those. -->"


def keys() -> str:
    lines = [NOTICE, "# Key reference", "Every key of a scenario. [Scenarios](scenarios.md) explains how they combine."]
    lines += ["## Top level", _table(Scenario)]
    for block in _blocks(Scenario, {}):
        lines += [f"## {_title(block)}", _summary(block), _table(block)]
    for name, family in families().items():
        lines += [f"## {name.capitalize()}", _summary(family)]
        shown: dict[tuple, str] = {}
        for kind, member in kinds(family).items():
            lines += [f"### {name} `{kind}`", _summary(member), _table(member, kind, shown)]
    return "\n\n".join(filter(None, lines)) + "\n"


def tables() -> str:
    lines = [NOTICE, "# Table reference", "The columns of each table. [Results](results.md) describes the folder."]
    for table, columns in COLUMNS.items():
        rows = [f"| `{name}` | {kind} | {meaning} |" for name, (kind, meaning) in columns.items()]
        lines += [f"## {table}", "\n".join(["| column | type | meaning |", "|---|---|---|", *rows])]
    return "\n\n".join(lines) + "\n"


def _table(options: type[Options], kind: str = "", shown: dict[tuple, str] | None = None) -> str:
    """The options' keys. Those that an earlier kind of the family has explained only point to it."""
    rows, shared = [], {}
    for name, field in options.model_fields.items():
        default = "required" if field.is_required() else _code(plain(field.get_default(call_default_factory=True)))
        meaning = " ".join((field.description or "").split()).replace("|", r"\|")
        links = dict.fromkeys(_link(nested) for nested in _nested(field.annotation))
        if (first := (shown if shown is not None else {}).setdefault((name, default, meaning), kind)) != kind:
            shared.setdefault(first, []).append(f"`{name}`")
        else:
            rows.append(f"| `{name}` | {default} | {meaning}{' See ' + ', '.join(links) + '.' if links else ''} |")
    parts = ["\n".join(["| key | default | meaning |", "|---|---|---|", *rows])] if rows else []
    return "\n\n".join(parts + [f"As for `{first}`: {', '.join(names)}." for first, names in shared.items()])


def _nested(annotation: object) -> list[type[Options]]:
    if isinstance(annotation, type) and not get_args(annotation) and issubclass(annotation, Options):
        return [annotation]
    return [found for argument in get_args(annotation) for found in _nested(argument)]


def _blocks(options: type[Options], found: dict) -> dict:
    for field in options.model_fields.values():
        for nested in _nested(field.annotation):
            if not issubclass(nested, Component) and nested not in found:
                found[nested] = None
                _blocks(nested, found)
    return found


def _title(options: type[Options]) -> str:
    return options.family.capitalize() if issubclass(options, Component) else options.__name__


def _link(options: type[Options]) -> str:
    return f"[{_title(options).lower()}](#{_title(options).lower().replace(' ', '-')})"


def _summary(options: type[Options]) -> str:
    return re.sub(r"(?<=\S)\n(?=\S)", " ", inspect.cleandoc(options.__doc__ or ""))


def _code(value: object) -> str:
    return "" if value in (None, {}, [], "") else f"`{value if isinstance(value, str) else json.dumps(value)}`"


PAGES = {"keys.md": keys, "tables.md": tables}

if __name__ == "__main__":
    for page, write in PAGES.items():
        Path(__file__).with_name(page).write_text(write(), encoding="utf-8")
