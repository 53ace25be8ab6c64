"""Reading a scenario file into plain data that remembers where each value was written."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode
from ruamel.yaml.reader import ReaderError

from fedsim_des.core.errors import InputError
from fedsim_des.core.usercode import Located

MAX_BYTES = 2 * 2**20
ALIASED_VALUES = 50_000
"""The values that aliases may add to a file, beyond one for each of its bytes."""
MAX_DEPTH = 32
_TAG = "tag:yaml.org,2002:"


class Map(dict):
    """A mapping, with the file and line of each key."""

    def __init__(self, items: Any = ()) -> None:
        super().__init__(items)
        self.places: dict[Any, str] = dict(getattr(items, "places", {}))


class Seq(list):
    """A list, with the file and line of each item."""

    def __init__(self, items: Any = ()) -> None:
        super().__init__(items)
        self.places: dict[Any, str] = dict(getattr(items, "places", {}))


def read_file(path: Path) -> Map:
    try:
        with path.open("rb") as file:
            source = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read the scenario: {error.strerror}") from None
    if len(source) > MAX_BYTES:
        raise InputError(f"{path}: a scenario file may hold at most {MAX_BYTES // 2**20} MiB")
    data = _Reader(lambda line: f"{path}:{line + 1}", path.resolve().parent).read(source)
    if not isinstance(data, Map):
        raise InputError(f"{path}:1: a scenario is a mapping of keys, such as `clients: 100`; `new` writes an example")
    return data


def read_value(text: str, place: str) -> Any:
    """A value given on the command line. Its paths are relative to the working folder."""
    return _Reader(lambda line: place, Path.cwd()).read(text)


class _Reader:
    """Builds the data from YAML's node graph, so that aliases are counted as they are expanded."""

    def __init__(self, place: Callable[[int], str], folder: Path) -> None:
        self.place, self.folder, self.values = place, folder, 0
        self.yaml = YAML(typ="safe", pure=True)

    def read(self, source: str | bytes) -> Any:
        try:
            self.room = len(source) + ALIASED_VALUES
            node = self.yaml.compose(source)
            return None if node is None else self.build(node, 0)
        except RecursionError:
            raise InputError(f"{self.place(0)}: nested more than {MAX_DEPTH} levels deep") from None
        except MarkedYAMLError as error:
            line = (error.problem_mark or error.context_mark).line
            began = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
            problem = str(error.problem).replace("'\\t' that cannot start any token", "tab; indent with spaces")
            raise InputError(f"{self.place(line)}: not valid YAML: {problem}{began}") from None
        except ReaderError as error:
            line = source[: error.position].count(b"\n") if isinstance(source, bytes) else 0
            raise InputError(f"{self.place(line)}: not UTF-8 text ({error.reason}); save it as UTF-8") from None
        except YAMLError as error:
            raise InputError(f"{self.place(0)}: not valid YAML: {error}") from None

    def refuse(self, node: Node, cause: str) -> InputError:
        return InputError(f"{self.place(node.start_mark.line)}: {cause}")

    def build(self, node: Node, depth: int) -> Any:
        self.values += 1
        if self.values > self.room:
            raise self.refuse(node, f"aliases expand this file to more than {self.room:,} values")
        if depth > MAX_DEPTH:
            raise self.refuse(node, f"nested more than {MAX_DEPTH} levels deep, or an alias holds itself")
        tag = str(node.tag).removeprefix(_TAG)
        if isinstance(node, MappingNode) and tag == "map":
            return self.mapping(node, depth + 1)
        if isinstance(node, SequenceNode) and tag == "seq":
            items = Seq(self.build(item, depth + 1) for item in node.value)
            items.places = {index: self.place(item.start_mark.line) for index, item in enumerate(node.value)}
            return items
        if tag in ("str", "timestamp", "value"):
            text = Located(node.value)
            text.folder = self.folder
            return text
        if tag not in ("int", "float", "bool", "null"):
            raise self.refuse(node, f"the YAML tag {node.tag} is not allowed in a scenario")
        try:
            return self.yaml.constructor.construct_object(node)
        except (ValueError, KeyError):
            raise self.refuse(node, f"'{node.value:.40}' is not a valid {tag}") from None

    def mapping(self, node: MappingNode, depth: int) -> Map:
        own, merged = Map(), Map()
        for key, value in node.value:
            if not isinstance(key.value, str):
                raise self.refuse(key, "a key must be a name")
            if key.tag == _TAG + "merge":
                for inherited in self.merged(value, depth):
                    merged.update(inherited)
                    merged.places.update(inherited.places)
            elif key.value in own:
                raise self.refuse(key, f"the key '{key.value}' is repeated; it is also at {own.places[key.value]}")
            else:
                own[key.value], own.places[key.value] = self.build(value, depth), self.place(key.start_mark.line)
        merged.update(own)
        merged.places.update(own.places)
        return merged

    def merged(self, node: Node, depth: int) -> Iterator[Map]:
        value = self.build(node, depth)
        for inherited in reversed(value if isinstance(value, list) else [value]):
            if not isinstance(inherited, Map):
                raise self.refuse(node, "`<<` takes a mapping or a list of mappings")
            yield inherited
