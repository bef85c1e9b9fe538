"""Schemas as llguidance gets them, against a validator."""

import json
import random
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema_rs import Draft202012Validator
from pydantic import UUID4, BaseModel, Field, TypeAdapter

from headrace.errors import RequestError
from headrace.frontend.schemas import enforceable
from headrace.frontend.schemas.patterns import is_regular
from headrace.grammar.source import GrammarError
from tests.frontend.examples import examples
from tests.grammar.support import BYTES, accepts, compiled

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
A, B = {"properties": {"a": INTEGER}}, {"properties": {"b": INTEGER}}


class Cat(BaseModel):
    kind: Literal["cat"]
    kittens: list["Pet"]


class Dog(BaseModel):
    kind: Literal["dog"]


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
Colour = Enum("Colour", {"RED": "red", "BLUE": "blue"})


def of(kind):
    return TypeAdapter(kind).json_schema()


def tagged(tag):
    return {"type": "object", "properties": {"tag": {"const": tag}}, "required": ["tag"]}


def allowed(schema, values):
    matcher = compiled("json_schema", enforceable(schema).schema)
    return [value for value in values if accepts(matcher, json.dumps(value, ensure_ascii=False))]


@pytest.mark.parametrize(
    ("schema", "taken", "refused"),
    [
        (A, [{}, {"a": 1}], [{"a": 1, "z": 1}, 5]),
        ({"items": A}, [[{"a": 1}]], [[{"z": 1}]]),
        (A | {"required": ["b"]}, [{"a": 1, "b": "any"}], [{"a": 1}, {"b": 1, "z": 1}]),
        ({"allOf": [A, B]}, [{"a": 1, "b": 2}], [{"a": 1, "z": 1}]),
        ({"$ref": "#/$defs/a", **B, "$defs": {"a": A}}, [{"a": 1, "b": 2}], [{"z": 1}]),
        (A | {"anyOf": [B, {"required": ["a"]}]}, [{"a": 1, "b": 2}], [{"a": 1, "z": 1}]),
        ({"allOf": [{"properties": {"x": A}}, {"properties": {"x": B}}]}, [{"x": {"a": 1, "b": 2}}], [{"x": {"z": 1}}]),
        (A | {"patternProperties": {"^x-": STRING, "^y-": INTEGER}}, [{"a": 1, "x-1": ""}], [{"x-1": 1}, {"z": 1}]),
        (A | {"additionalProperties": True}, [{"a": 1, "z": [None]}], [{"a": ""}]),
        ({"allOf": [A, {"additionalProperties": INTEGER}]}, [{"a": 1, "z": 1}], [{"z": ""}]),
        ({"type": "object"}, [{"z": {"y": 1}}], [[]]),
        (A | {"dependentRequired": {"a": ["b"]}}, [{}, {"a": 1, "b": 1}], [{"a": 1}]),
        (A | {"enum": [{"a": 1, "z": 1}]}, [{"a": 1, "z": 1}], [{"a": 1}]),
        (
            {"properties": {"next": {"$ref": "#", "required": ["a"]}, "a": INTEGER}},
            [{"next": {"a": 1}}],
            [{"next": {}}],
        ),
        ({"$id": "urn:x", "items": {"$ref": "#n"}, "$defs": {"n": {"$anchor": "n", **INTEGER}}}, [[1]], [[""]]),
        ({"items": [INTEGER], "additionalItems": False}, [[1]], [[""], [1, 1]]),
        ({"type": "integer", "minimum": 1, "exclusiveMinimum": True}, [2], [1]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 10**18 - 1}, [-(10**18), 10**17], [10**18]),
        ({"type": "number", "maximum": 1.7976931348623157e308}, [1.5], [""]),
        ({"type": "string", "format": "uri-reference", "x-guidance": {"lenient": 5}, "title": None}, ["a b"], [1]),
        ({"type": "string", "format": "date"}, ["2024-02-03"], ["soon"]),
        ({"anyOf": [{"not": {}}, STRING]}, [""], [1]),  # zod's optional
        ({"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER}, [{"z": 1}], [{"z": ""}]),
        ({"propertyNames": STRING | {"pattern": "^k"}, "additionalProperties": INTEGER}, [{"k1": 1}], [{"z": 1}]),
        (of(dict[Colour, int]), [{"red": 1}], [{"green": 1}, {"red": ""}]),
        (of(Path), ["a/b"], [1]),
        (of(UUID4), ["9f1c2d3e-4a5b-4c6d-8e7f-0a1b2c3d4e5f"], ["9f1c2d3e-4a5b-1c6d-8e7f-0a1b2c3d4e5f"]),
        (of(Pet), [{"kind": "cat", "kittens": [{"kind": "dog"}]}], [{"kind": "cat"}]),
        ({"oneOf": [A | {"required": ["a"]}, B | {"required": ["b"]}]}, [{"a": 1}], [{"a": 1, "b": 1}]),
        ({"oneOf": [{"const": value} for value in range(500)]}, [499], [500]),
        ({"oneOf": [tagged(tag) for tag in range(300)]}, [{"tag": 299}], [{"tag": 300}]),
    ],
)
def test_these_are_enforced_in_full(schema, taken, refused):
    enforceable(schema, strict=True)
    assert allowed(schema, taken + refused) == taken


@pytest.mark.parametrize(
    ("schema", "left_out", "taken"),
    [
        ({"properties": {"tags": of(set[int])}}, "uniqueItems at #/properties/tags", {"tags": [1, 2]}),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "a oneOf whose branches may overlap at #", 1.5),
        ({"oneOf": [tagged(1), tagged(2), tagged(1.0)]}, "a oneOf whose branches may overlap at #", {"tag": 2}),
        ({"type": "string", "pattern": "^(?!x)"}, "pattern at #", "y"),
        (A | {"if": {"required": ["a"]}, "then": B | {"required": ["b"]}}, "if at #", {"a": 1, "b": 1}),
        ({"patternProperties": {"a": INTEGER, "b": STRING}}, "patternProperties that may overlap at #", {"b": ""}),
        ({"type": "float"}, "type at #", 1.5),
        ({"const": 2**53 + 1}, "a constant of over 53 bits at #", 2**53),
        ({"properties": {f"k{at}": INTEGER for at in range(3000)}}, "over 2048 optional properties at #", {"k7": 1}),
    ],
)
def test_what_is_left_out_is_named_and_refused_only_if_strict(schema, left_out, taken):
    assert enforceable(schema).left_out == (left_out,) and allowed(schema, [taken])
    with pytest.raises(RequestError, match=left_out):
        enforceable(schema, strict=True)


def test_a_thousand_optional_properties_can_be_written_to_the_end():
    wide = {"properties": {f"key_{at}": STRING for at in range(1000)}}
    assert not enforceable(wide).left_out and allowed(wide, [{"key_0": "", "key_1": "", "key_999": ""}])


@pytest.mark.parametrize("keyword", ["allOf", "anyOf", "oneOf"])
def test_a_schema_that_doubles_at_each_level_gives_a_small_one(keyword):
    levels = {}
    for at in range(40):
        branches = [{"$ref": f"#/$defs/{at + 1}", "properties": {f"{key}{at}": {"$ref": "#"}}} for key in "ab"]
        levels[str(at)] = {keyword: branches}
    schema = {"$ref": "#/$defs/0", "$defs": levels | {"40": True}}
    assert len(json.dumps(enforceable(schema).schema)) < 100 * len(json.dumps(schema))


@given(st.lists(st.sampled_from(r"a ^ $ | ( ) (?: (?= (?i) * ? [$^] \$ \b \1".split()), max_size=7).map("".join))  # noqa: SIM905
@examples(300)
def test_llguidance_finds_no_look_around_in_a_pattern_that_is_kept(pattern):
    try:
        compiled("json_schema", {"type": "string", "pattern": pattern})
    except GrammarError as error:
        assert not is_regular(pattern) or "support" not in str(error)


keys = st.sampled_from("abc")
types = st.sampled_from(["object", "array", "integer", "number", "string"])
plain_keywords = st.one_of(
    st.builds(lambda names: {"type": names}, st.lists(types, min_size=1, max_size=2, unique=True)),
    st.builds(lambda names: {"required": names}, st.lists(keys, min_size=1, max_size=2, unique=True)),
    st.sampled_from([
        {"const": 1}, {"enum": [1, "a", {"a": 1}]}, {"minimum": 2}, {"multipleOf": 2}, {"maxLength": 1},
        {"minItems": 1}, {"uniqueItems": True}, {"minProperties": 1}, {"minProperties": 2}, {"maxProperties": 1},
        {"dependentRequired": {"a": ["b"]}}, {"items": {"$ref": "#"}}, {"properties": {"c": {"$ref": "#"}}},
        {"pattern": "^a"},
    ]),
)  # fmt: skip


def nest(inner):
    applicators = [
        (["allOf", "anyOf", "oneOf", "prefixItems"], st.lists(inner, min_size=1, max_size=3)),
        (["properties", "properties", "dependentSchemas"], st.dictionaries(keys, inner, min_size=1)),
        (["patternProperties"], st.dictionaries(st.sampled_from(["^a", "^b", "c$"]), inner, min_size=1)),
        (["items", "additionalProperties", "propertyNames", "not", "if", "then", "unevaluatedProperties"], inner),
    ]
    applied = (st.dictionaries(st.sampled_from(names), value, min_size=1, max_size=1) for names, value in applicators)
    several = st.lists(st.one_of(plain_keywords, *applied), min_size=1, max_size=3)
    return several.map(lambda parts: {key: value for part in parts for key, value in part.items()})


def sentence(matcher, rng):
    """A random one in a few letters, or None if it runs on."""
    matcher, text = matcher.deep_copy(), bytearray()
    for _ in range(60):
        mask = matcher.compute_bitmask()
        options = [token for token in (*b'abc012.,:""[]]]{}}}', BYTES.eos_token) if mask[token // 8] >> token % 8 & 1]
        if not options or matcher.is_error():
            return None
        if (token := rng.choice(options)) == BYTES.eos_token:
            return text.decode()
        matcher.consume_token(token)
        text.append(token)
    return None


@examples(200)
@given(nest(st.recursive(st.booleans() | plain_keywords, nest, max_leaves=4)))
def test_whatever_the_grammar_allows_is_valid_unless_something_was_left_out(schema):
    plain, left_out = enforceable(schema)
    try:
        matcher = compiled("json_schema", plain)
    except GrammarError as error:
        assert "nsatisfiable" in str(error) or "no text matches" in str(error)
        return
    rng = random.Random(0)
    for text in () if left_out else filter(None, (sentence(matcher, rng) for _ in range(20))):
        Draft202012Validator(schema).validate(json.loads(text))
