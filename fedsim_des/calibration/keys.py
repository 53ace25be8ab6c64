"""What `profile` and `calibrate` return."""

from dataclasses import dataclass
from io import StringIO
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap


@dataclass(frozen=True)
class Fitted:
    """Keys of a scenario that were fitted to measurements."""

    keys: dict[str, Any]
    """`fleet`, and `server` if there is something to say of it."""
    figures: dict[str, float]
    """What was measured, by name."""
    notes: list[str]
    """The figures in words, and what the measurements leave open."""

    def yaml(self) -> str:
        """The keys as a scenario file writes them, with a line for each group."""
        fleet = self.keys["fleet"]
        writer, text = YAML(), StringIO()
        writer.width = 10_000
        writer.indent(sequence=4, offset=2)
        writer.dump(self.keys | {"fleet": list(map(_one_line, fleet)) if isinstance(fleet, list) else fleet}, text)
        return text.getvalue()


def _one_line(group: dict[str, Any]) -> CommentedMap:
    line = CommentedMap({key: dict(value) if isinstance(value, dict) else value for key, value in group.items()})
    line.fa.set_flow_style()
    return line
