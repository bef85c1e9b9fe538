"""What a tool's JSON schema says about its arguments."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from headrace.errors import RequestError
from headrace.frontend.schemas import enforceable

Schema = dict[str, Any]

TYPE_NAMES = (
    (bool, "boolean"),  # before int, of which it is a subclass
    (int | float, "number"),
    (str, "string"),
    (list | tuple, "array"),
    (dict, "object"),
)
NOT_OBJECTS = ("array", "boolean", "integer", "null", "number", "string")
REFERENCE = re.compile(r'"\$ref": "#/\$defs/(\w+)"')


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]
    strict: bool = False

    @cached_property
    def schema(self) -> Schema:
        """What a grammar can enforce of the parameters. The functions below take only parts of this."""
        given = {keyword: value for keyword, value in self.parameters.items() if value is not None}  # null is unset
        if given.get("type") not in NOT_OBJECTS:  # it may be missing, allow null too, or be Python's "dict"
            given["type"] = "object"
        try:
            return enforceable(given, self.strict).schema
        except RequestError as error:
            raise RequestError(f"The tool {self.name} cannot be used. {error}") from None

    @cached_property
    def branches(self) -> list[Schema]:
        """The plain objects that the arguments may be."""
        found = alternatives(self.schema, self.schema)
        return [branch for branch in found if "object" in types(branch, self.schema)]

    @property
    def argument_names(self) -> list[str]:
        return list(dict.fromkeys(key for branch in self.branches for key in branch.get("properties", ())))

    def argument_types(self, key: str) -> set[str]:
        """Empty if the schema does not say."""
        schemas = [branch["properties"][key] for branch in self.branches if key in branch.get("properties", ())]
        if not schemas:
            for branch in self.branches:
                schemas += [branch.get("additionalProperties", True), *branch.get("patternProperties", {}).values()]
        return types({"anyOf": schemas}, self.schema)


def type_of(value: Any) -> str:
    return next((name for kind, name in TYPE_NAMES if isinstance(value, kind)), "null")


def alternatives(schema: Any, root: Schema) -> Iterator[Schema]:
    """The plain schemas that a value may follow, with references and unions resolved."""
    pending, seen = [schema], set()
    while pending:
        schema = pending.pop()
        if schema is False:
            continue
        if schema is True:
            yield {}
        elif "$ref" in schema:
            name = schema["$ref"].removeprefix("#/$defs/")
            if name not in seen:
                seen.add(name)
                pending.append(root["$defs"][name])
        elif "anyOf" in schema:
            pending.extend(reversed(schema["anyOf"]))
        else:
            yield schema


def declared_types(schema: Schema) -> list[str]:
    declared = schema.get("type", [])
    return declared if isinstance(declared, list) else [declared]


def types(schema: Any, root: Schema) -> set[str]:
    """The JSON types that a value may have, counting integers as numbers. Empty if the schema does not say."""
    found: set[str] = set()
    for alternative in alternatives(schema, root):
        if "enum" in alternative:
            found.update(map(type_of, alternative["enum"]))
        elif names := declared_types(alternative):
            found.update("number" if name == "integer" else name for name in names)
        else:
            return set()
    return found


def standalone(schema: Any, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, with the definitions that it needs."""
    if schema is True:
        return {}
    part = {keyword: value for keyword, value in schema.items() if keyword != "$defs"}
    definitions: Schema = {}
    pending = [part]
    while pending:
        for name in REFERENCE.findall(json.dumps(pending.pop())):
            if name not in definitions and name in root.get("$defs", ()):
                definitions[name] = root["$defs"][name]
                pending.append(definitions[name])
    return part | {"$defs": definitions} if definitions else part
