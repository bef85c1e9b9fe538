"""A schema as a document: where its references lead, and where each of its parts stands."""

from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote, urldefrag, urljoin

Schema = dict[str, Any]

ROOT_URI = "http://schema.invalid/"  # relative references need a base, and nothing is ever fetched from it
LONGEST_URI = 2048
CHARACTERS_PER_VALUE = 32
QUOTED = 60  # characters of a key, in a location


class Place(NamedTuple):
    base: str
    parent: "Place | None" = None
    key: str | int = ""


class Document:
    def __init__(self, root: Any) -> None:
        self.size = 0  # in JSON values, of which a long text counts as several
        self._places: dict[int, Place] = {}  # by the id of an object
        self._named: dict[tuple[str, str], Any] = {(ROOT_URI, ""): root}  # by URI and anchor
        pending = [(root, Place(ROOT_URI))]
        while pending:
            node, place = pending.pop()
            if isinstance(node, dict):
                place = self._places[id(node)] = self._register(node, place)
            elif not isinstance(node, list):
                continue
            self.size += len(node)
            for key, child in node.items() if isinstance(node, dict) else enumerate(node):
                if isinstance(child, dict | list):
                    pending.append((child, Place(place.base, place, key)))
                elif isinstance(child, str):
                    self.size += len(child) // CHARACTERS_PER_VALUE

    def follow(self, reference: str, origin: Schema) -> Schema | bool | None:
        """None if the document has no such schema."""
        uri, fragment = _absolute(self._places[id(origin)].base, reference)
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
        place = self._places.get(id(node))
        while place and place.parent:
            steps.append(str(place.key)[:QUOTED])
            place = place.parent
        return "/".join(["#", *reversed(steps)])

    def _register(self, node: Schema, place: Place) -> Place:
        name = node.get("$id", node.get("id"))
        if isinstance(name, str) and len(place.base) + len(name) <= LONGEST_URI:
            uri, anchor = _absolute(place.base, name)
            self._named.setdefault((uri, anchor), node)
            self._named.setdefault((uri, ""), node)
            place = place._replace(base=uri)
        if isinstance(node.get("$anchor"), str):
            self._named.setdefault((place.base, node["$anchor"]), node)
        return place


def _absolute(base: str, reference: str) -> tuple[str, str]:
    """The URI and the fragment."""
    if reference.startswith("#"):  # urljoin would drop a base such as a URN
        return base, unquote(reference[1:])
    with suppress(ValueError):
        uri, fragment = urldefrag(urljoin(base, reference))
        return uri, unquote(fragment)
    return reference, ""
