"""Structural tags: free text, in which a trigger must go on as one of some tags, with JSON of a schema inside."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field
from pydantic_core import from_json

from headrace.errors import RequestError
from headrace.frontend.parsers.lark import Lark, either, grammar_tokens
from headrace.frontend.protocol.fields import Fields, Many, parse
from headrace.frontend.tokenizer.tokenizer import Tokenizer

Markup = Annotated[str, Field(min_length=1, max_length=1024)]


class Structure(Fields):
    begin: Markup
    json_schema: dict[str, Any] = Field(alias="schema")
    end: Annotated[str, Field(max_length=1024)]


class StructuralTag(Fields):
    model_config = ConfigDict(extra="forbid")

    type: Literal["structural_tag"] = "structural_tag"
    structures: Annotated[Many[Structure], Field(min_length=1, max_length=1024)]
    triggers: Annotated[Many[Markup], Field(min_length=1, max_length=1024)]


def structural_grammar(source: str, tokenizer: Tokenizer) -> str:
    try:
        tag = parse(StructuralTag, from_json(source))
    except ValueError as error:
        raise RequestError(f"structural_tag must be JSON with structures and triggers: {error}") from None
    lark = Lark(grammar_tokens(tokenizer))
    by_trigger: dict[str, list[str]] = {}
    for structure in tag.structures:
        trigger = min(filter(structure.begin.startswith, tag.triggers), key=len, default=None)
        if trigger is None:
            raise RequestError(f"structural_tag: {structure.begin!r} starts with none of the triggers.")
        opening = lark.literal(structure.begin.removeprefix(trigger))
        inside = lark.json(structure.json_schema, strict=True)
        by_trigger.setdefault(trigger, []).append(f"{opening} {inside} {lark.literal(structure.end)}")
    text = lark.text_without(tag.triggers)
    tagged = either(f"{lark.up_to(text, trigger)} {either(rests)}" for trigger, rests in by_trigger.items())
    return lark.source(f"{tagged}* {text}?")
