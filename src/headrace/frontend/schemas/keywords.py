"""The keywords of one JSON Schema object, checked and normalised to the latest draft."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from headrace.frontend.schemas.document import Schema

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")

# A part is the plain keywords of one object, and perhaps these.
SOURCE = "source"  # the object that it was read from
FORBIDDEN = "forbidden"  # keys that an object must not have
MENTIONED = "mentioned"  # keys that a keyword which was left out may call for


def is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_string(value: Any) -> bool:
    return isinstance(value, str)


def _list_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(test, value))


def _map_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(test, value.values()))


def _for_each(keywords: str, test: Callable[[Any], bool]) -> dict[str, Callable[[Any], bool]]:
    return dict.fromkeys(keywords.split(), test)


# What the value of each keyword must be. Any other keyword is an annotation.
WELL_FORMED = {
    "type": _list_of(TYPES.__contains__),
    "enum": lambda value: isinstance(value, list),
    "const": lambda value: True,
    "required": _list_of(_is_string),
    "uniqueItems": lambda value: isinstance(value, bool),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    **_for_each("minimum maximum exclusiveMinimum exclusiveMaximum", _is_number),
    **_for_each("minLength maxLength minItems maxItems minProperties maxProperties", _is_count),
    **_for_each("pattern format $ref $dynamicRef $recursiveRef", _is_string),
    **_for_each("items contains unevaluatedItems not if then else", is_schema),
    **_for_each("additionalProperties unevaluatedProperties propertyNames", is_schema),
    **_for_each("allOf anyOf oneOf prefixItems", _list_of(is_schema)),
    **_for_each("properties patternProperties", _map_of(is_schema)),
    **_for_each(
        "dependencies dependentRequired dependentSchemas",
        _map_of(lambda value: is_schema(value) or _list_of(_is_string)(value)),
    ),
}


def read_keywords(node: Schema) -> tuple[Schema, list[str]]:
    """Those that restrict a value, and the names of the malformed ones."""
    # Clients write null for the keywords that they leave unset.
    given = {key: value for key, value in node.items() if value is not None or key == "const"}
    if isinstance(given.get("type"), str):
        given["type"] = [given["type"]]
    if isinstance(given.get("items"), list):
        given["prefixItems"], given["items"] = given["items"], given.get("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(given.get(exclusive), bool) and given.pop(exclusive) and bound in given:
            given[exclusive] = given.pop(bound)
    keywords, malformed = {}, []
    for key, value in given.items():
        if key in WELL_FORMED and WELL_FORMED[key](value):
            keywords[key] = value
        elif key in WELL_FORMED:
            malformed.append(key)
    return keywords, malformed


def values_of(parts: Iterable[Schema], keyword: str) -> list[Any]:
    return [part[keyword] for part in parts if keyword in part]


def names_in(parts: Iterable[Schema], keyword: str) -> dict[str, None]:
    """An ordered set."""
    return dict.fromkeys(name for part in parts for name in part.get(keyword, ()))


def common_values(parts: Sequence[Schema]) -> dict[str, Any] | None:
    """What every `enum` and `const` lists, by a text that equal values share. None if none lists any."""
    common = None
    for values in (*values_of(parts, "enum"), *([value] for value in values_of(parts, "const"))):
        listed = {_canonical(value): value for value in values}
        common = listed if common is None else {key: value for key, value in common.items() if key in listed}
    return common


def common_types(parts: Iterable[Schema], values: dict[str, Any] | None = None) -> set[str]:
    """`values` are their `common_values`. A schema that allows `number` allows `integer`."""
    common = set(TYPES) if values is None else set(map(_type_of, values.values()))
    for names in values_of(parts, "type"):
        common &= {*names, "integer"} if "number" in names else set(names)
    return common


def _type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}.get(type(value), "null")


def _canonical(value: Any) -> str:
    return json.dumps(int(value) if _type_of(value) == "integer" else value, sort_keys=True)
