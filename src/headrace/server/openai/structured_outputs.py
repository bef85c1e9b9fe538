"""Structured outputs: maps `response_format`, `structured_outputs` and `guided_*` to one grammar sampling field."""

import json
import re
from types import MappingProxyType
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import ConfigDict, Field

from headrace.errors import RequestError
from headrace.frontend.protocol.fields import Fields, Many

ANY_OBJECT = '{"type": "object"}'
GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)

Schema = str | dict[str, Any]
Choices = Annotated[Many[str], Field(min_length=1)]


class Asked(NamedTuple):
    field: str  # of `sampling_params`
    source: str


class NamedSchema(Fields):
    json_schema: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool = False


class ResponseFormat(Fields):
    model_config = ConfigDict(extra="allow")  # a structural tag's own fields

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    bare_schema: dict[str, Any] | None = Field(None, alias="schema")  # as SGLang and llama.cpp also take it

    def grammar(self) -> Asked | None:
        if self.type == "text":
            return None
        if self.type == "structural_tag":
            return Asked("structural_tag", json.dumps(self.model_extra))
        if self.json_schema and self.json_schema.json_schema is not None:
            return _schema(self.json_schema.json_schema)
        if self.bare_schema is not None:
            return _schema(self.bare_schema)
        if self.type == "json_schema" and self.json_schema is None:
            raise RequestError("response_format.json_schema is missing.")
        return _schema(ANY_OBJECT)


class StructuredOutputs(Fields):
    """vLLM's `structured_outputs`"""

    model_config = ConfigDict(extra="forbid")
    unsupported = frozenset({"disable_any_whitespace"})
    accepts_only = MappingProxyType({"whitespace_pattern": ()})

    json_schema: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    structural_tag: str | None = None
    disable_additional_properties: bool = False  # a schema that is silent on them never gets any

    def grammars(self) -> dict[str, Asked]:
        """By the key that asks for each."""
        asked = {}
        if self.json_schema not in (None, ""):
            asked["json"] = _schema(self.json_schema)
        if self.json_object:
            asked["json_object"] = _schema(ANY_OBJECT)
        if self.regex:
            asked["regex"] = Asked("regex", self.regex)
        if self.choice:
            asked["choice"] = Asked("regex", f"({'|'.join(map(re.escape, self.choice))})")
        if self.grammar:
            asked["grammar"] = Asked("ebnf" if GBNF_RULE.search(self.grammar) else "lark", self.grammar)
        if self.structural_tag:
            asked["structural_tag"] = Asked("structural_tag", self.structural_tag)
        return asked


class StructuredFields(Fields):
    accepts_only = MappingProxyType({"guided_whitespace_pattern": ()})

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    # vLLM's older names for the keys of `structured_outputs`
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None

    @property
    def strict_schema(self) -> bool:
        named = self.response_format and self.response_format.json_schema
        return bool(named and named.strict)

    def grammars(self) -> dict[str, Asked]:
        """By the field that asks for each."""
        guided = StructuredOutputs.model_construct(
            json_schema=self.guided_json,
            regex=self.guided_regex,
            choice=self.guided_choice,
            grammar=self.guided_grammar,
        )
        asked = {f"guided_{key}": each for key, each in guided.grammars().items()}
        if self.structured_outputs:
            asked |= {f"structured_outputs.{key}": each for key, each in self.structured_outputs.grammars().items()}
        if self.response_format and (grammar := self.response_format.grammar()):
            asked["response_format"] = grammar
        return asked


def _schema(schema: Schema | None) -> Asked:
    return Asked("json_schema", schema if isinstance(schema, str) else json.dumps(schema))
