"""What particular templates demand, and the forms in which clients send messages and ask for thinking."""

import re

import pytest

from headrace import RequestError
from headrace.frontend.chat.messages import STAND_INS
from headrace.frontend.chat.renderer import Renderer
from headrace.frontend.chat.template import ChatTemplate
from headrace.frontend.limits import MAX_MESSAGES
from headrace.frontend.protocol.chat import Conversation
from headrace.frontend.protocol.fields import parse
from headrace.server.agents.anthropic_request import CountTokensRequest
from tests.frontend.published_templates import SPECIAL_TOKENS, chat_of, reference, render, source_of


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(call_id, name="add", **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calls(*made):
    return say("assistant", "", tool_calls=list(made))


OUR_ID = "call_" + "a" * 24
HI = say("user", "Hi")
ADD = {
    "type": "function",
    "function": {"name": "add", "description": "Sums.", "parameters": {"type": "object", "properties": {}}},
}
ONE, TWO = call("a" * 9, a=1), call("b" * 9, a=2)
RESULT_ONE, RESULT_TWO = say("tool", "one", tool_call_id="a" * 9), say("tool", "two", tool_call_id="b" * 9)
# As Kimi K2's, it writes a call's id in the place of its name.
BY_ID = """{{ tools | tojson }}{% for message in messages %}{{ message.content }}
{%- for call in message.tool_calls %}[{{ call.id }} {{ call.function.arguments | tojson }}]{% endfor %}
{%- if message.role == "tool" %}(of {{ message.tool_call_id }}){% endif %}{% endfor %}"""


@pytest.mark.parametrize(
    ("name", "sent", "meant"),
    [
        ("gptoss", [say("system", "A"), say("developer", "B"), HI], [say("system", "A\n\nB"), HI]),
        (
            "gptoss",
            [HI, say("assistant", "On it.", reasoning_content="Hm.", tool_calls=[ONE]), RESULT_ONE],
            [HI, say("assistant", "", thinking="Hm.\n\nOn it.", tool_calls=[ONE]), RESULT_ONE],
        ),
        (
            "gptoss",
            [HI, say("assistant", "<|channel|>analysis<|message|>Hm.<|end|>"
                     "<|start|>assistant<|channel|>final<|message|>Yes"), HI],
            [HI, say("assistant", "Yes"), HI],
        ),
        (
            "llama3_1",
            [HI, say("assistant", None, tool_calls=[ONE, TWO]), RESULT_TWO, RESULT_ONE],
            [HI, calls(TWO), RESULT_TWO, calls(ONE), RESULT_ONE],
        ),
        (
            "qwen3_5_think",
            [say("system", "A"), HI, say("assistant", "Yes"), say("system", "B"), HI],
            [say("system", "A"), HI, say("assistant", "Yes"), say("user", "B"), HI],
        ),
        (
            "mistral_nemo",
            [say("system", "A"), HI, calls(ONE | {"id": OUR_ID}), RESULT_ONE | {"tool_call_id": OUR_ID}],
            [say("user", "A\n\nHi"), calls(ONE), RESULT_ONE],
        ),
        ("qwen3", [say("developer", "A"), HI], [say("system", "A"), HI]),
    ],
)  # fmt: skip
def test_a_history_is_restated_no_further_than_its_template_needs(name, sent, meant):
    source = source_of(name)
    assert render(source, messages=sent, tools=[ADD]) == reference(source, meant, tools=[ADD])


@pytest.mark.parametrize("text", ["Created at 1730150000", "Port 7301", "7301" * 400])
def test_a_text_may_end_in_any_digits(text):
    messages = [say("user", text)]
    assert render(source_of("qwen3"), messages=messages) == reference(source_of("qwen3"), messages)


def test_a_history_that_the_template_takes_whole_is_rendered_twice(monkeypatch):
    messages = [HI, *[calls(call("a")), say("tool", "3", tool_call_id="a")] * 50]
    render(source_of("qwen3"), messages=messages)  # what is asked once of each template
    rendered, original = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *arguments: rendered.append(1) or original(*arguments))
    render(source_of("qwen3"), messages=messages)
    assert len(rendered) == 2


def test_a_template_without_a_system_role_is_told_of_tools_by_the_user():
    prompt = render(source_of("gemma"), messages=[HI], tools=[ADD])
    assert re.fullmatch(r"<s><start_of_turn>user\nYou can call .*Sums.*\n\nHi<end_of_turn>\n[^\n]*\n", prompt, re.S)


def test_tools_are_listed_once_however_many_blank_messages_are_added():
    rounds = [say("assistant", "On it.", tool_calls=[ONE]), RESULT_ONE] * 3
    assert render(source_of("mistral_nemo"), messages=[HI, *rounds], tools=[ADD]).count("Sums.") == 1


def test_a_template_that_renders_nothing_without_tools_is_probed_with_some():
    source = "{% for tool in tools %}{% endfor %}" + BY_ID
    assert "[functions.add:0 " in render(source, messages=[HI, calls(ONE), RESULT_ONE], tools=[ADD])


def test_a_template_may_demand_a_form_of_the_text_itself():
    source = "{% set language, text = messages[0].content.split('|') %}Translate into {{ language }}: {{ text }}"
    assert render(source, messages=[say("user", "Dutch|Hello")]) == "Translate into Dutch: Hello"


def test_a_result_gets_the_name_of_its_call_if_the_template_needs_it():
    source = BY_ID.replace("message.tool_call_id", "message.name.upper()")
    assert render(source, messages=[HI, calls(ONE), RESULT_ONE]).endswith("one(of ADD)")


def test_one_message_cannot_grow_into_more_than_a_request_may_have():
    with pytest.raises(RequestError, match=f"over {MAX_MESSAGES} messages"):
        render(source_of("llama3_1"), messages=[HI, calls(*[ONE] * MAX_MESSAGES)])


def test_calls_are_numbered_through_the_conversation_where_an_id_stands_for_the_name():
    again = say("assistant", "", tool_calls=[call("a" * 9, "sub", a=3)])
    messages = [HI, calls(ONE, TWO), RESULT_TWO, RESULT_ONE, again, RESULT_ONE]
    assert render(BY_ID, messages=messages) == (
        'nullHi[functions.add:0 {"a": 1}][functions.add:1 {"a": 2}]two(of functions.add:1)one(of functions.add:0)'
        '[functions.sub:2 {"a": 3}]one(of functions.sub:2)'
    )


@pytest.mark.parametrize(("name", "moved"), [("qwen3_vl", False), ("gemma4", True)])
def test_an_image_in_a_result_moves_to_the_user_only_if_the_template_would_drop_it(name, moved):
    source, image = source_of(name), [{"type": "image"}]
    asked = [HI, calls(ONE)]
    result = RESULT_ONE | {"content": "one" + STAND_INS["image"]}
    prompt = Renderer(ChatTemplate(source, SPECIAL_TOKENS)).render([*asked, result], {})
    in_place = RESULT_ONE | {"content": [{"type": "text", "text": "one"}, *image]}
    assert prompt == reference(source, [*asked, RESULT_ONE, say("user", image)] if moved else [*asked, in_place])


@pytest.mark.parametrize(
    ("function", "shown"),
    [
        ({}, "type f = () => any"),
        ({"description": None, "parameters": None}, "type f = () => any"),
        ({"parameters": {"properties": {"n": {"type": "integer", "enum": [1, 2], "default": 1}}}}, "default: 1"),
    ],
)
def test_a_valid_tool_that_the_template_fails_on_is_shown(function, shown):
    assert shown in render(source_of("gptoss"), messages=[HI], tools=[{"function": {"name": "f", **function}}])


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"content": [{"type": "thinking", "thinking": "Hm."}, "Yes"]}, {"reasoning_content": "Hm."}),
        ({"content": [{"type": "reasoning", "text": "Hm."}, "Yes"], "reasoning": "Hm."}, {"reasoning_content": "Hm."}),
        (
            {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, "Yes"]},
            {"reasoning_content": "Hm."},
        ),
        ({"content": "Yes", "thinking": "Hm."}, {"reasoning_content": "Hm."}),
        ({"content": [{"type": "output_text", "text": "Yes"}], "reasoning": {"seconds": 2}}, {}),
        ({"content": [{"type": "refusal", "refusal": "Yes"}]}, {}),
        ({"content": None, "refusal": "Yes"}, {}),
        ({"content": "Yes", "function_call": {"name": "add", "arguments": '{"a": 1}'}}, {"tool_calls": [ONE]}),
    ],
)
def test_each_form_of_a_past_reply_renders_as_its_plain_one(sent, meant):
    source = source_of("qwen3")
    prompt = render(source, messages=[HI, {"role": "assistant", **sent}, say("function", "one", name="add")])
    assert prompt == reference(source, [HI, say("assistant", "Yes", **meant), RESULT_ONE])


def test_the_tools_of_a_message_join_those_of_the_request():
    sub = {"type": "function", "function": ADD["function"] | {"name": "sub"}}
    source, body = source_of("qwen3"), {"messages": [say("system", "A", tools=[sub]), HI], "tools": [ADD]}
    assert render(source, **body) == reference(source, [say("system", "A"), HI], tools=[ADD, sub])
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "sub"}}]}
    narrowed = parse(Conversation, body | {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}})
    assert narrowed.demands_call and [tool.name for tool in narrowed.callable_tools()] == ["sub"]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"messages": [HI | {"tools": [ADD]}]}, "only a system or developer message can have tools"),
        ({"messages": [say("system", "", tools=[ADD])], "tools": [ADD]}, "two functions"),
        ({"messages": [say("user", [{"type": "thinking", "thinking": "Hm."}])]}, "only the assistant's"),
        ({"messages": [HI, say("assistant", "A", tool_calls=[ONE], prefix=True)]}, "with no calls"),
        ({"reasoning": {"exclude": True}}, "exclude is not supported"),
        ({"thinking": {"type": "sometimes"}}, "thinking.*type"),
    ],
)
def test_what_cannot_be_honoured_is_refused(body, named):
    with pytest.raises(RequestError, match=named):
        parse(Conversation, body)


def test_a_prompt_can_end_within_or_after_the_last_message():
    source, messages = source_of("qwen2_5"), [HI, say("assistant", "Well")]
    assert render(source, messages=messages, add_generation_prompt=False) == reference(
        source, messages, add_generation_prompt=False
    )
    assert render(source, messages=[HI, messages[1] | {"prefix": True}]) == reference(
        source, messages, add_generation_prompt=False, continue_final_message=True
    )


@pytest.mark.parametrize(
    ("name", "body", "variables"),
    [
        ("qwen3", {"enable_thinking": False}, {"enable_thinking": False}),
        ("qwen3", {"thinking": {"type": "disabled"}, "reasoning_effort": "high"}, {"enable_thinking": False}),
        ("qwen3", {"reasoning": {"enabled": False}}, {"enable_thinking": False}),
        ("qwen3", {"reasoning": {"effort": "none"}}, {"enable_thinking": False}),
        ("qwen3_5_nothink", {"thinking": True}, {"enable_thinking": True}),
        ("qwen3_5_nothink", {"thinking": {"type": "adaptive"}}, {"enable_thinking": True}),
        ("qwen3_5_nothink", {"reasoning": {"max_tokens": 9}}, {"enable_thinking": True}),
        ("deepseekv3_v5", {"enable_thinking": True}, {"thinking": True}),
        ("gptoss", {"reasoning": {"effort": "low"}}, {"reasoning_effort": "low"}),
        ("qwen3_8", {"reasoning_effort": "minimal"}, {"reasoning_effort": "low"}),
        ("mistral_medium_3_5", {"reasoning_effort": "medium"}, {"reasoning_effort": "high"}),
        ("mistral_medium_3_5", {"enable_thinking": True}, {"reasoning_effort": "high"}),
        ("inkling", {"thinking": False}, {"reasoning_effort": "none"}),
    ],
)
def test_thinking_is_asked_for_in_the_templates_own_variables(name, body, variables):
    source = source_of(name)
    assert render(source, messages=[HI], **body) == reference(source, [HI], **variables) != reference(source, [HI])


@pytest.mark.parametrize(
    ("name", "stopped"), [("gptoss", True), ("qwen3", False), ("mistral_medium_3_5", False), ("llama3_1", False)]
)
def test_reasoning_is_closed_by_force_only_where_the_template_cannot_turn_it_off(name, stopped):
    _, output = chat_of(source_of(name)).prepare(parse(Conversation, {"messages": [HI], "thinking": False}), None, ())
    assert output.stops_reasoning is stopped


def test_a_message_that_does_not_ask_for_thinking_turns_the_templates_switch_off():
    source, chat = source_of("qwen3"), parse(CountTokensRequest, {"messages": [HI]}).as_chat()
    assert chat_of(source).render(chat) == reference(source, [HI], enable_thinking=False)


@pytest.mark.parametrize(("name", "thinking"), [("glm4_7", {"clear_thinking": False}), ("qwen3_6", {"keep": "all"})])
def test_past_reasoning_is_kept_on_request(name, thinking):
    messages = [HI, say("assistant", "Yes", reasoning_content="Hmm."), HI]
    assert "Hmm." not in render(source_of(name), messages=messages)
    assert "Hmm." in render(source_of(name), messages=messages, thinking=thinking)
