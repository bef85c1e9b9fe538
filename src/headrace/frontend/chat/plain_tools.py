"""Simplifies tool definitions, removing valid forms that some chat templates fail on."""

import json
from typing import Any

NO_PARAMETERS = {"type": "object", "properties": {}}


def plain_tools(tools: Any) -> Any:
    """Each has a description and parameters. What is not a list of tools, as a caller's variable may be, stays."""
    if not isinstance(tools, list):
        return tools
    return [_plain_tool(tool) if isinstance(tool, dict) and "function" in tool else tool for tool in tools]


def _plain_tool(tool: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(tool["function"], dict):
        return tool
    function = {key: value for key, value in tool["function"].items() if value is not None}
    function.setdefault("description", "")
    if isinstance(parameters := function.get("parameters", {}), dict):
        function["parameters"] = _plain_schema(NO_PARAMETERS | parameters)
    return tool | {"type": "function", "function": function}


def _plain_schema(schema: Any) -> Any:
    if schema is True:
        return {}
    if not isinstance(schema, dict):
        return schema
    plain = dict(schema)
    if isinstance(properties := schema.get("properties"), dict):
        plain["properties"] = {name: _plain_schema(each) for name, each in properties.items()}
    if "items" in schema:
        plain["items"] = _plain_schema(schema["items"])
    if ("enum" in schema or "oneOf" in schema) and not isinstance(schema.get("default", ""), str):
        plain["default"] = json.dumps(schema["default"])  # gpt-oss's template joins it to a string
    return plain
