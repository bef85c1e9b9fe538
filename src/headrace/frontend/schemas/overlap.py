"""Checks whether `oneOf` branches overlap. A grammar treats `oneOf` as `anyOf`, which is exact only if none do."""

from collections.abc import Collection, Sequence
from itertools import chain

from headrace.frontend.schemas.alternatives import Alternative, Expansion
from headrace.frontend.schemas.budget import StepBudget
from headrace.frontend.schemas.document import Schema
from headrace.frontend.schemas.keywords import common_types, common_values, names_in

DEPTH = 3  # of the keys that may tell two objects apart


class Outline:
    """What is quick to compare of an alternative."""

    def __init__(self, parts: Sequence[Schema]) -> None:
        self.parts = parts
        self.values = common_values(parts)
        self.types = common_types(parts, self.values)
        self.required = names_in(parts, "required")
        self.by_key: dict[str, list[Outline]] = {}


class Overlaps:
    def __init__(self, expansion: Expansion) -> None:
        self._expansion = expansion
        self._budget = StepBudget(expansion.size)  # of its own, so that a long proof costs the grammar nothing
        self._branches: dict[int, list[tuple[int, Outline]]] = {}  # by the id of an object with a `oneOf`

    def note(self, alternative: Alternative, types: set[str], written: Schema) -> None:
        """`written` is what the grammar makes of the alternative, which may have fewer `types` and keys."""
        if not alternative.choices:
            return
        ours = Outline(alternative.parts)
        ours.types = types
        closed = written.get("additionalProperties") is False and "patternProperties" not in written
        keys = written["properties"] if closed else None
        for node, chosen in alternative.choices:
            rivals = (rival for index, rival in self._branches_of(node) if index != chosen)
            if not all(self._disjoint(ours, rival, keys, DEPTH) for rival in rivals):
                self._expansion.leave_out("a oneOf whose branches may overlap", node)

    def _branches_of(self, node: Schema) -> list[tuple[int, Outline]]:
        """Those that may overlap, by number. Most long unions have none, and need no look at each pair."""
        if id(node) not in self._branches:
            numbered = [(at, each) for at, branch in enumerate(node["oneOf"]) for each in self._outlines([branch])]
            outlines = [each for _, each in numbered]
            apart = _list_different_values(outlines) or self._have_a_discriminator(outlines)
            self._branches[id(node)] = [] if apart else numbered
        return self._branches[id(node)]

    def _have_a_discriminator(self, outlines: list[Outline]) -> bool:
        if any(each.types != {"object"} for each in outlines):
            return False
        for key in outlines[0].required:
            if not self._budget.spend(len(outlines)) or any(key not in each.required for each in outlines):
                continue
            if _list_different_values([value for each in outlines for value in self._at_key(each, key)]):
                return True
        return False

    def _outlines(self, nodes: Sequence[Schema | bool]) -> list[Outline]:
        outlines = []
        for alternative in self._expansion.of_all(nodes):
            if not self._budget.spend_on(alternative.parts):
                return [Outline(())]
            outlines.append(Outline(alternative.parts))
        return outlines

    def _at_key(self, outline: Outline, key: str) -> list[Outline]:
        if key not in outline.by_key:
            outline.by_key[key] = self._outlines(self._expansion.of_key(outline.parts, key))
        return outline.by_key[key]

    def _disjoint(self, ours: Outline, theirs: Outline, keys: Collection[str] | None, depth: int) -> bool:
        """False if it cannot tell. `keys` are all that our objects can have, if that is known."""
        if not self._budget.spend(1 + (len(theirs.values or ()) + len(theirs.required)) // 16):
            return False
        if ours.values is not None and theirs.values is not None:
            return ours.values.keys().isdisjoint(theirs.values.keys())
        types = ours.types & theirs.types
        if types != {"object"} or not depth:
            return not types
        if keys is not None and any(key not in keys for key in theirs.required):
            return True
        for key in chain(ours.required, theirs.required):
            if not self._budget.spend(len(ours.parts) + len(theirs.parts)):
                return False
            pairs = ((one, other) for one in self._at_key(ours, key) for other in self._at_key(theirs, key))
            if all(self._disjoint(one, other, None, depth - 1) for one, other in pairs):
                return True
        return False


def _list_different_values(outlines: list[Outline]) -> bool:
    values = [value for each in outlines for value in each.values or ()]
    return all(each.values is not None for each in outlines) and len(set(values)) == len(values)
