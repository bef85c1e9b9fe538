"""Grammars for a tool call's arguments in any order, in any format's syntax."""

from collections.abc import Callable
from typing import Any, NamedTuple

from headrace.errors import RequestError
from headrace.frontend.parsers.lark import MOST_COUNTED, Lark, either, quoted
from headrace.frontend.parsers.tools.schema import Schema, Tool

ACROSS_ARGUMENTS = ("enum", "minProperties", "maxProperties", "patternProperties")


class ArgumentSyntax(NamedTuple):
    """Arguments are written as `before_key key value (separator before_key key value)*`."""

    key: Callable[[str], str]  # the text of a key
    any_key: str  # a terminal for every key
    value: Callable[[Any], str]  # an expression for all that follows a key, given its schema
    before_key: str = ""
    separator: str = ""


def arguments_rule(lark: Lark, tool: Tool, syntax: ArgumentSyntax) -> str:
    return either(_object_rule(lark, tool, branch, syntax) for branch in tool.branches)


def _object_rule(lark: Lark, tool: Tool, schema: Schema, syntax: ArgumentSyntax) -> str:
    if tool.strict and (keywords := [keyword for keyword in ACROSS_ARGUMENTS if keyword in schema]):
        raise RequestError(
            f"In this model's format, a grammar cannot enforce {keywords[0]} on the arguments of the strict tool "
            f"{tool.name}. Remove that, or set strict to false."
        )

    def argument(keys: str, value: str) -> str:
        return lark.rule(f"{syntax.before_key} {keys} {value}")

    properties, required = schema.get("properties", {}), dict.fromkeys(schema.get("required", ()))
    keys = {name: quoted(syntax.key(name)) for name in properties}
    names = [*required, *(name for name in properties if name not in required and properties[name] is not False)]
    values = {name: syntax.value(properties[name]) for name in names}

    # Required arguments that cannot be counted come first, in order. Optional ones that cannot be counted may repeat.
    surplus = max(0, len(required) - MOST_COUNTED)
    each = [argument(keys[name], values[name]) for name in names[: surplus + MOST_COUNTED]]
    by_value: dict[str, list[str]] = {}
    for name in names[surplus + MOST_COUNTED :]:
        by_value.setdefault(values[name], []).append(keys[name])
    repeatable = [argument(lark.terminal(either(alike)), value) for value, alike in by_value.items()]

    others = [schema.get("additionalProperties", True), *schema.get("patternProperties", {}).values()]
    if allowed := [syntax.value(other) for other in others if other is not False]:
        unlisted = f"{syntax.any_key} & ~{either(keys.values())}" if keys else syntax.any_key
        repeatable.append(argument(lark.terminal(unlisted), either(allowed)))
    rest = lark.in_any_order(each[surplus:], len(required) - surplus, repeatable, syntax.separator)
    return f" {syntax.separator} ".join([*each[:surplus], rest])
