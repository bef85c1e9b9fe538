"""The grammars, run by llguidance itself."""

from dataclasses import replace
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from headrace.errors import RequestError
from headrace.frontend.parsers import Tool
from tests.frontend.parsers.samples import SAMPLES, THINKING, UNMARKED
from tests.frontend.parsers.support import (
    CLOCK,
    KINDS,
    PROMPT,
    TOOLS,
    WEATHER,
    accepts,
    chat_format,
    gather,
    matcher,
    vocabulary,
    wander,
)

STRICT = [replace(tool, strict=True) for tool in TOOLS]
FORMATS = sorted({name for name, _ in SAMPLES.values()})
SYNTAXES = ["hermes", "qwen3_coder", "pythonic"]


def hermes(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sample", SAMPLES)
def test_a_grammar_accepts_what_the_template_writes_and_refuses_what_the_tools_do_not_allow(sample, kind):
    name, text = SAMPLES[sample]
    form = chat_format(name, kind=kind)
    for required in (True, False):
        grammar = form.tool_grammar(PROMPT, STRICT, required, parallel=True)
        assert accepts(grammar, text, kind)
        for wrong in (text.replace("get_time", "get_date"), text.replace("days", "weeks"), text[: len(text) // 2]):
            assert not accepts(grammar, wrong, kind)
        assert not accepts(form.tool_grammar(PROMPT, TOOLS, required, parallel=False), text, kind)
        assert not accepts(form.tool_grammar(PROMPT, STRICT[1:], required, parallel=True), text, kind)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sample", [sample for sample in SAMPLES if sample not in (*UNMARKED, "gpt-oss")])
def test_text_is_allowed_only_if_no_call_is_required(sample, kind):
    name, call = SAMPLES[sample]
    form = chat_format(name, kind=kind)
    for required in (True, False):
        grammar = form.tool_grammar(PROMPT, STRICT, required, parallel=True)
        for text in ("", "If a < b, [yes].", f"Looking.\n{call}"):
            assert accepts(grammar, text, kind) != required


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("required", [True, False])
def test_the_model_may_think_before_it_calls(kind, required):
    form, call = chat_format("hermes", "qwen3", kind), SAMPLES["hermes"][1]

    def allowed(opened, text):
        return accepts(form.tool_grammar(PROMPT + opened, STRICT, required, parallel=True), text, kind)

    assert allowed("", call)
    assert allowed("", f"<think>\nIs a < b?\n</think>\n\n{call}")
    assert allowed("<think>\n", f"Hmm</think>\n{call}\n")
    assert allowed("<think></think>", f"\n{call}")
    assert not allowed("<think>\n", "Hmm")


def test_harmony_frames_free_text_too():
    grammar = chat_format("gpt-oss", kind="special").tool_grammar(PROMPT, STRICT, required=False, parallel=True)
    assert accepts(grammar, "Hmm".join(THINKING["gpt-oss"]) + "Yes.", "special")
    assert not accepts(grammar, "Yes.", "special")


@pytest.mark.parametrize("reply", ['{"a": 1}', '{"name": "Alice"}', '{"name":1}', "[true]"])
@pytest.mark.parametrize("name", ["llama3", "pythonic"])
def test_bare_calls_allow_a_json_reply_in_their_place(name, reply):
    grammar = chat_format(name).tool_grammar(PROMPT, TOOLS, required=True, parallel=True)
    either = grammar.replace("start: ", "start: @body | ", 1)
    for text in (reply, SAMPLES[name][1]):
        assert accepts(either, text, body={"json_schema": {}})


def test_a_trigger_cannot_be_written_in_ordinary_tokens_to_escape_the_schema():
    state = matcher(chat_format().tool_grammar(PROMPT, STRICT, required=False, parallel=True), "added")
    ordinary = vocabulary("plain")[0].encode(hermes("get_time", '{"a": 1}'))
    assert state.validate_tokens(ordinary) < len("<tool_call>")


def test_nothing_is_enforced_unless_something_is_asked_for():
    assert chat_format().tool_grammar(PROMPT, TOOLS, required=False, parallel=True) is None


def test_beside_a_strict_tool_the_others_take_any_arguments():
    grammar = chat_format().tool_grammar(PROMPT, [STRICT[0], CLOCK], required=False, parallel=True)
    assert accepts(grammar, hermes("get_time", '{"zone": "UTC"}'))
    assert not accepts(grammar, hermes("get_weather", '{"zone": "UTC"}'))


def test_whitespace_in_arguments_is_bounded():
    grammar = chat_format().tool_grammar(PROMPT, [WEATHER], required=True, parallel=True)
    assert accepts(grammar, hermes("get_weather", '{\n  "city": "A"\n}'))
    assert not accepts(grammar, hermes("get_weather", f'{{"city":{" " * 100}"A"}}'))
    assert not accepts(grammar, hermes("get_weather", f'{{"city": "A"}}{" " * 100}'))


class Stop(BaseModel, extra="forbid"):
    day: int = Field(ge=1, le=9)
    then: "Stop | None" = None


class Trip(BaseModel, extra="forbid", strict=True):
    note: str | None = Field(None, max_length=4)
    first: Stop
    code: str = Field(pattern=r"^\d{3}$", max_length=3)
    unit: Literal["1", "km"]
    fast: bool = False


def other_stop():
    class Stop(BaseModel, extra="forbid"):
        open: bool

    class Halt(BaseModel, extra="forbid", strict=True):
        where: Stop

    return Halt


@pytest.mark.parametrize("kind", ["plain", "special"])
@pytest.mark.parametrize("name", FORMATS)
def test_whatever_the_grammar_allows_parses_to_arguments_that_pydantic_accepts(name, kind):
    models = {"trip": Trip, "trip.halt": other_stop()}  # both define a Stop
    tools = [Tool(tool, model.model_json_schema(), strict=True) for tool, model in models.items()]
    form = chat_format(name, "none", kind)
    grammar = form.tool_grammar(PROMPT, tools, required=True, parallel=True)
    for seed in range(4):
        parser = form.parser(PROMPT, tools)
        reply = gather(parser, [wander(grammar, kind, seed)])
        assert reply.calls and not reply.content and not parser.in_call
        for tool, arguments in reply.calls:
            models[tool].model_validate_json(arguments)


@pytest.mark.parametrize("name", SYNTAXES)
@pytest.mark.parametrize("parameters", [{}, {"type": "dict"}, {"properties": None, "required": None, "$defs": None}])
def test_a_schema_may_be_empty_or_have_null_keywords(name, parameters):
    tools = [Tool("get_weather", parameters), CLOCK]
    assert accepts(chat_format(name).tool_grammar(PROMPT, tools, required=True, parallel=True), SAMPLES[name][1])


@pytest.mark.parametrize("name", SYNTAXES)
@pytest.mark.parametrize(
    "parameters",
    [
        {"type": "array"},
        {"properties": ["a"]},
        {"required": [{}]},
        {"properties": {"a": {"type": "text"}}},
        {"properties": {"a": {"$ref": "#/$defs/Missing"}}},
        {"properties": {"a": {"type": "string", "pattern": "("}}},
        {"properties": {"a": {"type": "string", "maxLength": "many"}}},
        {"properties": {"a": 7}},
    ],
)
def test_a_strict_tools_malformed_schema_is_refused(name, parameters):
    try:
        grammar = chat_format(name).tool_grammar(PROMPT, [Tool("f", parameters, True)], required=True, parallel=True)
    except RequestError:
        return
    assert matcher(grammar, "added").is_error()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", THINKING)
def test_a_response_grammar_starts_after_free_reasoning(name, kind):
    opening, closing = THINKING[name]
    form, body = chat_format("hermes", name, kind), {"json_schema": {"type": "array"}}
    assert accepts(form.preamble(PROMPT), f"{opening}Not [JSON{closing}[1]", kind, body)
    assert accepts(form.preamble(PROMPT), "<|channel|>final<|message|>[1]" if name == "gpt-oss" else "[1]", kind, body)
    assert accepts(form.preamble(PROMPT + opening), f"Hmm{closing}[1]", kind, body)
    assert not accepts(form.preamble(PROMPT + opening), f"Hmm{closing}Yes", kind, body)
    assert not accepts(form.preamble(PROMPT + opening), "[1]", kind, body)
    assert form.preamble(PROMPT + opening + closing) is None
