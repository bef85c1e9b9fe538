"""What tools' grammars make of real schemas, in each syntax of arguments."""

import json
from itertools import permutations
from pathlib import Path

import jsonschema_rs
import pytest
from pydantic import UUID4, BaseModel

from headrace.errors import RequestError
from headrace.frontend.parsers import Tool
from tests.frontend.parsers.support import PROMPT, WEATHER, accepts, chat_format, gather, wander

every_syntax = pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "glm47", "pythonic"])
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def call(name, pairs):
    if name == "hermes":
        arguments = ", ".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in pairs)
        return f'<tool_call>\n{{"name": "f", "arguments": {{{arguments}}}}}\n</tool_call>'
    if name == "pythonic":
        return f"[f({', '.join(f'{key}={json.dumps(value)}' for key, value in pairs)})]"
    texts = [(key, value if isinstance(value, str) else json.dumps(value)) for key, value in pairs]
    if name == "glm47":
        arguments = "".join(f"<arg_key>{key}</arg_key><arg_value>{text}</arg_value>" for key, text in texts)
        return f"<tool_call>f{arguments}</tool_call>"
    arguments = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts)
    return f"<tool_call>\n<function=f>\n{arguments}</function>\n</tool_call>"


def checker(name, parameters, strict=False):
    """Whether a required call may have these arguments. If it may, the parser must give them back."""
    form, tools = chat_format(name), [Tool("f", parameters, strict)]
    grammar = form.tool_grammar(PROMPT, tools, required=True, parallel=False)

    def allows(*pairs, **arguments):
        pairs += tuple(arguments.items())
        if not accepts(grammar, call(name, pairs)):
            return False
        assert gather(form.parser(PROMPT, tools), [call(name, pairs)]).decoded().calls == [("f", dict(pairs))]
        return True

    return allows


@every_syntax
def test_arguments_may_come_in_any_order_and_required_ones_must_come(name):
    allows = checker(name, WEATHER.parameters)
    for pairs in permutations([("city", "A"), ("days", 2), ("metric", True)]):
        assert allows(*pairs)
    assert allows(city="A")
    assert not allows() and not allows(days=2, metric=True)
    assert not allows(days="two", city="A") and not allows(city="A", weeks=1)
    assert not allows(("city", "A"), ("days", 1), ("days", 2))


@every_syntax
def test_every_branch_of_a_union_is_offered(name):
    def branch(kind, value):
        return {"properties": {"kind": {"const": kind}, kind: value}, "required": ["kind", kind]}

    allows = checker(name, {"type": "object", "oneOf": [branch("zip", STRING), branch("id", INTEGER)]})
    assert allows(kind="zip", zip="0150") and allows(id=7, kind="id") and allows(zip="150", kind="zip")
    assert not allows(kind="zip", id=7)


@every_syntax
def test_branches_may_overlap_unless_the_tool_is_strict(name):
    parameters = {"properties": {"a": {"oneOf": [INTEGER, {"type": "number"}]}, "b": STRING}}
    assert checker(name, parameters)(b="x", a=1.5)
    with pytest.raises(RequestError, match=r"tool f .*oneOf.* at #/properties/a"):
        checker(name, parameters, strict=True)


class Files(BaseModel):
    names: set[str]
    folder: Path
    owner: UUID4


@every_syntax
def test_what_a_grammar_cannot_enforce_is_passed_over_unless_the_tool_is_strict(name):
    parameters = Files.model_json_schema()
    parameters["properties"] |= {
        "link": {"type": "string", "format": "uri-reference"},
        "password": {"type": "string", "pattern": r"^(?=.*\d).+$"},
        "record": {"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER},  # zod's
    }
    allows = checker(name, parameters)
    files = {"owner": "9b2e4c1a-5d3f-4a6b-8c7d-0e1f2a3b4c5d", "folder": "/tmp", "names": ["a"]}
    assert allows(record={"a": 1}, link="../a", password="a1", **files)
    assert not allows(record={"a": "1"}, **files) and not allows(**files | {"owner": "me"})
    with pytest.raises(RequestError, match="uniqueItems"):
        checker(name, parameters, strict=True)


@every_syntax
def test_other_keys_are_offered_if_the_schema_allows_them(name):
    allows = checker(name, {"properties": {"a": STRING, "b": STRING}, "additionalProperties": INTEGER})
    assert allows(more=1, b="2", ab=3)
    assert not allows(more="x")


@pytest.mark.parametrize("name", ["qwen3_coder", "pythonic"])
def test_a_rule_across_arguments_that_are_not_json_is_refused_only_if_strict(name):
    parameters = {"properties": {"a": STRING, "b": STRING}, "minProperties": 1}
    assert checker(name, parameters)(b="x")
    with pytest.raises(RequestError, match=r"minProperties.*strict tool f"):
        checker(name, parameters, strict=True)


@every_syntax
def test_a_tool_may_have_a_thousand_optional_arguments(name):
    properties = {f"p{index}": {"type": "integer", "maximum": index} for index in range(1000)}
    allows = checker(name, {"properties": properties, "required": ["p900"]})
    assert allows(p999=1, p900=2, p3=3, p100=4)
    assert not allows(p999=1)


@every_syntax
def test_more_required_arguments_than_can_be_counted_are_still_required(name):
    arguments = {f"p{index}": index for index in range(66)}
    allows = checker(name, {"properties": dict.fromkeys(arguments, INTEGER), "required": [*arguments]})
    assert allows(*arguments.items()) and not allows(*[*arguments.items()][:-1])


def test_a_long_string_without_quotes_can_end():
    assert checker("qwen3_coder", {"properties": {"a": STRING | {"maxLength": 100_000}}})(a="text")


def test_the_copies_of_definitions_are_bounded():
    large = {"properties": {f"key{index}" * 50: STRING for index in range(300)}}
    lists = {f"p{index}": {"type": "array", "items": {"$ref": "#/$defs/a"}, "maxItems": index} for index in range(200)}
    with pytest.raises(RequestError, match="over 8388608 bytes"):
        checker("qwen3_coder", {"properties": lists, "$defs": {"a": large}})


@pytest.mark.parametrize(
    ("schema", "valid"),
    [
        ({"format": "date-time"}, "2024-02-29T12:30:00.5+01:00"),
        ({"format": "date"}, "2023-12-31"),
        ({"format": "time"}, "23:59:00Z"),
        ({"format": "duration"}, "P1DT12H"),
        ({"format": "email"}, "a.b+c@example.org"),
        ({"format": "hostname"}, "a-1.example.org"),
        ({"format": "ipv4"}, "192.0.2.255"),
        ({"format": "ipv6"}, "2001:db8::1"),
        ({"format": "uuid"}, "9b2e4c1a-5d3f-4a6b-8c7d-0e1f2a3b4c5d"),
        ({"format": "uri"}, "https://example.org:80/a%20b?c=d#e"),
        ({"minLength": 1, "maxLength": 100_000, "pattern": "^.{0,40}$"}, "<b>a</b> </para <tool"),
        ({"pattern": r"^a/|\d$", "maxLength": 4}, "xy1"),
        ({"type": ["string", "null"], "minLength": 5, "maxLength": 6}, None),
        ({"type": ["string", "array"], "items": INTEGER, "maxLength": 3, "maxItems": 1}, [1]),
    ],
    ids=str,
)
def test_a_strict_string_without_quotes_follows_its_schema(schema, valid):
    parameters = {"properties": {"a": STRING | schema}, "required": ["a"]}
    assert checker("qwen3_coder", parameters, strict=True)(a=valid)
    form, tools = chat_format("glm47"), [Tool("f", parameters, strict=True)]
    grammar = form.tool_grammar(PROMPT, tools, required=True, parallel=False)
    for seed in range(5):
        [(_, arguments)] = gather(form.parser(PROMPT, tools), [wander(grammar, "added", seed)]).decoded().calls
        jsonschema_rs.validate(parameters, arguments, validate_formats=True)
