"""What a tool's JSON schema says about its arguments."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from headrace.contract.errors import RequestError

Schema = dict[str, Any]

TYPE_NAMES = (
    (bool, "boolean"),  # before int, of which it is a subclass
    (int | float, "number"),
    (str, "string"),
    (list | tuple, "array"),
    (dict, "object"),
)
PLAIN_OBJECT_KEYWORDS = frozenset(
    {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}
)
ROOT = "#/$defs/tool"


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]
    strict: bool = False


def type_of(value: Any) -> str:
    return next((name for kind, name in TYPE_NAMES if isinstance(value, kind)), "null")


def alternatives(schema: Any, root: Schema) -> Iterator[Schema]:
    """The plain schemas that a value may follow, with references and unions resolved."""
    pending, seen = [schema], set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict):
            yield {}
        elif isinstance(reference := schema.get("$ref"), str):
            if reference not in seen:
                seen.add(reference)
                pending.append(_follow(reference, root))
        elif "type" in schema or "properties" in schema:
            yield schema
        elif isinstance(branches := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"), list):
            pending.extend(reversed(branches))
        else:
            yield schema


def listed_values(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def types(schema: Any, root: Schema) -> set[str]:
    """The JSON types that a value may have, counting integers as numbers. Empty if the schema does not say."""
    found: set[str] = set()
    for alternative in alternatives(schema, root):
        if (values := listed_values(alternative)) is not None:
            found.update(map(type_of, values))
        elif declared := alternative.get("type"):
            names = declared if isinstance(declared, list) else [declared]
            found.update("number" if name == "integer" else str(name) for name in names)
        else:
            return set()
    return found


def argument_types(parameters: Schema, key: str) -> set[str]:
    for alternative in alternatives(parameters, parameters):
        if isinstance(declared := alternative.get("properties"), dict) and key in declared:
            return types(declared[key], parameters)
    return types(parameters.get("additionalProperties"), parameters)


def properties(tool: Tool) -> list[tuple[str, Any, bool]] | None:
    """Each argument's name and schema, and whether it is required. None if the tool takes any arguments."""
    schema = _without_nulls(next(alternatives(tool.parameters, tool.parameters), {}))
    declared, required = schema.get("properties", {}), schema.get("required", [])
    if schema.get("type", "object") != "object":
        raise RequestError(f"The parameters of the tool {tool.name} must have the type object.")
    if not isinstance(declared, dict) or not all(isinstance(value, dict | bool) for value in declared.values()):
        raise RequestError(f"The properties of the tool {tool.name} must map names to schemas.")
    if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
        raise RequestError(f"The required arguments of the tool {tool.name} must be a list of names.")
    if "properties" not in schema and not required and schema.get("additionalProperties") is not False:
        return None
    undeclared: Schema = {key: {} for key in required if key not in declared}
    return [(key, value, key in required) for key, value in (declared | undeclared).items()]


def whole_schema(tool: Tool) -> Schema:
    """The schema of the arguments object. Where it is silent about other keys, a function has no use for them."""
    schema = {"type": "object"} | _without_nulls(tool.parameters)
    listed = properties(tool)
    if listed is not None and schema.keys() <= PLAIN_OBJECT_KEYWORDS:
        return schema | {"properties": {key: value for key, value, _ in listed}, "additionalProperties": False}
    return schema


def standalone(schema: Any, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, whose references still lead where they did."""
    moved = _rebased(schema)
    if moved == schema:
        return {"allOf": [schema]}
    return {"allOf": [moved], "$defs": {"tool": _rebased(_without_nulls(root))}}


def _without_nulls(root: Schema) -> Schema:
    """Clients write null for the keywords that they leave unset."""
    return {keyword: value for keyword, value in root.items() if value is not None and keyword != "$id"}


def _rebased(node: Any) -> Any:
    if isinstance(node, list):
        return [_rebased(item) for item in node]
    if not isinstance(node, dict):
        return node
    moved = {key: _rebased(value) for key, value in node.items()}
    if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = ROOT + reference[1:]
    return moved


def _follow(reference: str, root: Schema) -> Any:
    node: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    # As it is no string, a grammar leaves the value to llguidance, which names the fault.
    return {"type": "unresolved"} if node is None else node
