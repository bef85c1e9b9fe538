"""Resolves a JSON Schema's `$ref`s, and records the location of each subschema."""

from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote, urldefrag, urljoin

Schema = dict[str, Any]

ROOT_URI = "http://schema.invalid/"  # relative references need a base, and nothing is ever fetched from it
LONGEST_URI = 2048
CHARACTERS_PER_VALUE = 32
QUOTED = 60  # characters of a key, in a location


class Position(NamedTuple):
    base: str
    parent: "Position | None" = None
    key: str | int = ""


class Document:
    def __init__(self, root: Any) -> None:
        self.size = 0  # in JSON values, of which a long text counts as several
        self._positions: dict[int, Position] = {}  # by the id of an object
        self._named: dict[tuple[str, str], Any] = {(ROOT_URI, ""): root}  # by URI and anchor
        pending = [(root, Position(ROOT_URI))]
        while pending:
            node, position = pending.pop()
            if isinstance(node, dict):
                position = self._positions[id(node)] = self._register(node, position)
            elif not isinstance(node, list):
                continue
            self.size += len(node)
            for key, child in node.items() if isinstance(node, dict) else enumerate(node):
                if isinstance(child, dict | list):
                    pending.append((child, Position(position.base, position, key)))
                elif isinstance(child, str):
                    self.size += len(child) // CHARACTERS_PER_VALUE

    def follow(self, reference: str, origin: Schema) -> Schema | bool | None:
        """None if the document has no such schema."""
        uri, fragment = _absolute(self._positions[id(origin)].base, reference)
        if not fragment.startswith("/"):
            return self._named.get((uri, fragment))
        node = self._named.get((uri, ""))
        for step in fragment.split("/")[1:]:
            if isinstance(node, dict):
                node = node.get(step.replace("~1", "/").replace("~0", "~"))
            elif isinstance(node, list) and step.isdecimal() and len(step) < 10 and int(step) < len(node):
                node = node[int(step)]
            else:
                return None
        return node if isinstance(node, dict | bool) else None

    def location(self, node: Any) -> str:
        steps = []
        position = self._positions.get(id(node))
        while position and position.parent:
            steps.append(str(position.key)[:QUOTED])
            position = position.parent
        return "/".join(["#", *reversed(steps)])

    def _register(self, node: Schema, position: Position) -> Position:
        name = node.get("$id", node.get("id"))
        if isinstance(name, str) and len(position.base) + len(name) <= LONGEST_URI:
            uri, anchor = _absolute(position.base, name)
            self._named.setdefault((uri, anchor), node)
            self._named.setdefault((uri, ""), node)
            position = position._replace(base=uri)
        if isinstance(node.get("$anchor"), str):
            self._named.setdefault((position.base, node["$anchor"]), node)
        return position


def _absolute(base: str, reference: str) -> tuple[str, str]:
    """The URI and the fragment."""
    if reference.startswith("#"):  # urljoin would drop a base such as a URN
        return base, unquote(reference[1:])
    with suppress(ValueError):
        uri, fragment = urldefrag(urljoin(base, reference))
        return uri, unquote(fragment)
    return reference, ""
