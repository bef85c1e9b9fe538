"""Arguments that are not written as JSON get their types from the tool's schema."""

import ast
import json
from typing import Any

from headrace.frontend.parsing.schema import type_of

JSON_CONSTANTS = {"true": True, "false": False, "null": None}


class JsonConstants(ast.NodeTransformer):
    """Models mix JSON's spelling into Python literals."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(JSON_CONSTANTS[node.id]) if node.id in JSON_CONSTANTS else node


def to_json(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    return text.encode(errors="backslashreplace").decode()  # a lone surrogate has to stay an escape


def literal(text: str) -> Any:
    """The value of a JSON or Python literal. Raises ValueError if the text is neither, or JSON cannot hold it."""
    try:
        try:
            value = json.loads(text, strict=False)
        except ValueError:
            value = ast.literal_eval(JsonConstants().visit(ast.parse(text.strip(), mode="eval")))
        to_json(value)
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(text) from error
    return value


def typed(text: str, types: set[str]) -> Any:
    """The value that unquoted text stands for. It stays a string unless it spells another type that is allowed."""
    try:
        value = literal(text)
    except ValueError:
        return text
    if "string" in types:
        return value if type_of(value) in types - {"string"} else text
    return value
