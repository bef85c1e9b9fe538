"""Arguments that are not written as JSON get their types from the tool's schema."""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

from headrace.frontend.parsers.tools.schema import Schema, alternatives, type_of, types

JSON_CONSTANTS = {"true": True, "false": False, "null": None}
PLAINLY_A_VALUE = re.compile(r"""(?s)[\[{('"].*|[Tt]rue|[Ff]alse|None|null|-?\d+(\.\d+)?([eE][-+]?\d+)?""")


class JsonConstants(ast.NodeTransformer):
    """Models mix JSON's constants into Python literals."""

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
    except (SyntaxError, TypeError, OverflowError, RecursionError, MemoryError) as error:
        raise ValueError(text) from error
    return value


def typed(text: str, allowed: set[str]) -> Any:
    """The value that unquoted text stands for. It stays a string unless it parses as another type that is allowed."""
    if (not allowed or "string" in allowed) and not PLAINLY_A_VALUE.fullmatch(text.strip()):
        return text  # Python would also read `1,2`, `1_000` and `None # so far`
    try:
        value = literal(text)
    except ValueError:
        return text
    if "string" in allowed:
        return value if type_of(value) in allowed - {"string"} else text
    return value


def python_constants(schema: Any, root: Schema) -> Iterator[str]:
    """`True`, `False` and `None`, as far as the schema allows them."""
    for alternative in alternatives(schema, root):
        allowed = (types(alternative, root) or {"boolean", "null"}) & {"boolean", "null"}
        values = alternative.get("enum", JSON_CONSTANTS.values())
        yield from (str(value) for value in values if type_of(value) in allowed)
