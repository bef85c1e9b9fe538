"""From any JSON Schema to a plain one that llguidance compiles, with a list of what that leaves out."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from headrace.errors import RequestError
from headrace.frontend.schemas.alternatives import TOO_MANY, Alternative, Expansion, length
from headrace.frontend.schemas.document import Schema
from headrace.frontend.schemas.keywords import (
    FORBIDDEN,
    MENTIONED,
    SOURCE,
    TYPES,
    common_types,
    common_values,
    names_in,
    values_of,
)
from headrace.frontend.schemas.overlap import Overlaps
from headrace.frontend.schemas.patterns import are_disjoint, is_regular
from headrace.frontend.schemas.scalars import LeaveOut, count_keywords, number_keywords, string_keywords

EXACT_INTEGERS = 2**53  # llguidance reads numbers as doubles
NO_VALUE: Schema = {"enum": []}
MOST_OPTIONAL_KEYS = 2048  # of one object; the time for a mask grows with their square
MOST_COUNTED_KEYS = 64  # to demand one of the optional keys, llguidance repeats the object for each


class Enforceable(NamedTuple):
    schema: Schema
    left_out: tuple[str, ...]  # the first few; if there is none, whatever the grammar allows is valid


def enforceable(schema: Schema | bool, strict: bool = False) -> Enforceable:
    """An object that lists its keys, and is silent on others, gets no others. With `strict`, nothing is left out."""
    expansion = Expansion(schema)
    try:
        plain = Translation(expansion).whole(schema)
    except RecursionError:
        raise RequestError("A schema is too deeply nested.") from None
    if strict and expansion.left_out:
        raise RequestError(
            f"A strict schema has what a grammar cannot enforce: {'; '.join(expansion.left_out)}. "
            "Remove that, or set strict to false."
        )
    return Enforceable(plain, tuple(expansion.left_out))


@dataclass
class Translated:
    alternatives: list[Alternative]  # kept alive, since the ids of their parts are its key
    plain: Schema | bool | None = None  # None until it is done
    name: str = ""  # in `$defs`, once it has been used twice


class Translation:
    """Writes `anyOf` and `$ref` only on their own, since llguidance cannot always intersect them with more."""

    def __init__(self, expansion: Expansion) -> None:
        self._expansion = expansion
        self._overlaps = Overlaps(expansion)
        self._translated: dict[Hashable, Translated] = {}
        self._shared: list[Translated] = []

    def whole(self, root: Schema | bool) -> Schema:
        plain = self._value([root])
        if isinstance(plain, bool):
            return {} if plain else dict(NO_VALUE)
        whole = dict(plain)
        for each in self._shared:
            definition = each.plain
            if isinstance(each.plain, dict):  # its first use was written in place
                definition = dict(each.plain)
                each.plain.clear()
                each.plain["$ref"] = f"#/$defs/{each.name}"
            whole.setdefault("$defs", {})[each.name] = definition
        return whole

    def _value(self, nodes: Sequence[Any]) -> Schema | bool:
        """For a value that follows all of these."""
        alternatives = self._expansion.of_all(nodes)
        if not self._expansion.budget.spend(length(alternatives)) and nodes:
            self._expansion.leave_out(TOO_MANY, nodes[0])
            return True
        key = tuple(
            (frozenset(map(id, parts)), frozenset((id(node), index) for node, index in choices))
            for parts, choices in alternatives
        )
        if key not in self._translated:
            translated = self._translated[key] = Translated(alternatives)
            translated.plain = _union([self._alternative(each) for each in alternatives])
            return translated.plain
        translated = self._translated[key]
        if isinstance(translated.plain, bool):
            return translated.plain
        if not translated.name:
            translated.name = str(len(self._shared))
            self._shared.append(translated)
        return {"$ref": f"#/$defs/{translated.name}"}

    def _alternative(self, alternative: Alternative) -> Schema | bool:
        parts = alternative.parts
        if not parts and not alternative.choices:
            return True
        leave_out = partial(self._expansion.leave_out, node=next(iter(values_of(parts, SOURCE)), None))
        if not self._expansion.budget.spend_on(parts):
            leave_out(TOO_MANY)
            return True
        values = common_values(parts)
        types = common_types(parts, values)
        if values is None and not values_of(parts, "type") and values_of(parts, "properties"):
            types = {"object"}

        plain: Schema = {}
        if "object" in types:
            if (keywords := self._object(parts, leave_out, may_close=values is None)) is None:
                types.remove("object")
            else:
                plain |= keywords
        if "array" in types:
            plain |= self._array(parts, leave_out)
        if "string" in types:
            plain |= string_keywords(parts, leave_out)
        if "number" in types or "integer" in types:
            plain |= number_keywords(parts, leave_out)
        if not types:
            return False
        if values is not None:
            plain["enum"] = list(values.values())
            if any(type(value) is int and abs(value) > EXACT_INTEGERS for value in plain["enum"]):
                leave_out("a constant of over 53 bits")
        if len(types) < len(TYPES):
            names = [name for name in TYPES if name in types and not (name == "integer" and "number" in types)]
            plain = {"type": names if len(names) > 1 else names[0]} | plain
        self._overlaps.note(alternative, types, plain)
        return plain or True

    def _object(self, parts: Sequence[Schema], leave_out: LeaveOut, may_close: bool) -> Schema | None:
        """None if no object follows these."""
        required, patterns = names_in(parts, "required"), names_in(parts, "patternProperties")
        keys = names_in(parts, "properties") | required | names_in(parts, MENTIONED)
        if len(keys) - len(required) > MOST_OPTIONAL_KEYS:
            leave_out(f"over {MOST_OPTIONAL_KEYS} optional properties")
            return {
                "properties": {key: self._value(self._expansion.of_key(parts, key)) for key in required},
                "required": list(required),
            }
        counts = count_keywords(parts, "minProperties", "maxProperties")
        self._expansion.budget.spend((len(keys) + len(patterns)) * (len(parts) - 1) // 4)
        properties = {key: self._value(self._expansion.of_key(parts, key)) for key in keys}
        properties |= dict.fromkeys(names_in(parts, FORBIDDEN), False)
        if any(properties[key] is False for key in required) or counts.get("maxProperties", len(keys)) < len(required):
            return None

        others = values_of(parts, "additionalProperties") or values_of(parts, "unevaluatedProperties")
        lists_enough = values_of(parts, "properties") and counts.get("minProperties", 0) <= len(keys)
        if may_close and not others and (patterns or lists_enough):
            others = [False]
        plain: Schema = {"properties": properties, "required": list(required)}
        plain["additionalProperties"] = self._value(others)
        if patterns:
            plain |= self._pattern_properties(parts, list(patterns), plain, leave_out)
        plain |= _key_counts(plain, counts, leave_out)
        if not properties and plain["additionalProperties"] is True and len(plain) == 3:
            return {}
        return plain

    def _pattern_properties(
        self, parts: Sequence[Schema], patterns: list[str], plain: Schema, leave_out: LeaveOut
    ) -> Schema:
        disjoint = are_disjoint(patterns)
        values = []
        for pattern in patterns:
            nodes = []
            for part in parts:
                if pattern in part.get("patternProperties", ()):
                    nodes.append(part["patternProperties"][pattern])
                elif disjoint or not part.get("patternProperties"):
                    nodes += values_of([part], "additionalProperties")
            values.append(self._value(nodes))
        # llguidance intersects a pattern's value with that of each listed key that matches, and fails on recursion.
        nested = (pattern for pattern, value in zip(patterns, values, strict=True) if _may_recurse(value))
        matches = (self._expansion.matches(pattern, key) for pattern in nested for key in plain["properties"])
        if not all(map(is_regular, patterns)) or any(match is not False for match in matches):
            leave_out("patternProperties")
            return {"additionalProperties": _union([*values, plain["additionalProperties"]])}
        if disjoint:
            return {"patternProperties": dict(zip(patterns, values, strict=True))}
        leave_out("patternProperties that may overlap")  # which llguidance refuses, unless they are joined
        return {"patternProperties": {"|".join(f"(?:{pattern})" for pattern in patterns): _union(values)}}

    def _array(self, parts: Sequence[Schema], leave_out: LeaveOut) -> Schema:
        plain = count_keywords(parts, "minItems", "maxItems")
        if prefix := max(map(len, values_of(parts, "prefixItems")), default=0):
            self._expansion.budget.spend(prefix * (len(parts) - 1))
            plain["prefixItems"] = [self._value([_item(part, index) for part in parts]) for index in range(prefix)]
        rest = values_of(parts, "items")
        if not rest and not values_of(parts, "contains"):
            rest = values_of(parts, "unevaluatedItems")
        if (items := self._value(rest)) is not True:
            plain["items"] = items
        if any(values_of(parts, "uniqueItems")) and plain.get("maxItems", 2) > 1:
            leave_out("uniqueItems")
        return plain


def _key_counts(plain: Schema, counts: Schema, leave_out: LeaveOut) -> Schema:
    """llguidance counts the other keys of an object that has no optional ones, or one optional key and no others."""
    required = len(plain["required"])
    optional = sum(value is not False for value in plain["properties"].values()) - required
    closed = plain["additionalProperties"] is False and "patternProperties" not in plain
    beyond_required = {keyword: count - required for keyword, count in counts.items()}
    if beyond_required.get("minProperties", 1) <= 0:
        del beyond_required["minProperties"]
    if closed and beyond_required.get("maxProperties", -1) >= optional:
        del beyond_required["maxProperties"]
    kept = {}
    for keyword, count in beyond_required.items():
        if not optional or (closed and count == 1 and optional <= MOST_COUNTED_KEYS):
            kept[keyword] = counts[keyword]
        if keyword not in kept or (keyword == "minProperties" and count > 1):  # a repeated key would count twice
            leave_out(keyword)
    return kept


def _may_recurse(plain: Schema | bool) -> bool:
    return isinstance(plain, dict) and not plain.keys().isdisjoint({"$ref", "anyOf", "properties", "items"})


def _item(part: Schema, index: int) -> Any:
    prefix = part.get("prefixItems", ())
    return prefix[index] if index < len(prefix) else part.get("items", True)


def _union(options: Sequence[Schema | bool]) -> Schema | bool:
    possible = [option for option in options if option is not False]
    if not possible or any(option is True for option in possible):
        return bool(possible)
    return possible[0] if len(possible) == 1 else {"anyOf": possible}
