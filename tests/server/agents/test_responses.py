"""OpenAI's /v1/responses, through its SDK."""

from itertools import groupby

import pytest
from openai import APIError, BadRequestError
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.server.agents.support import (
    CHAT_WEATHER,
    CITY,
    CONTEXT,
    REFUSAL,
    TWO_CALLS,
    Verdict,
    call,
    chat_call,
    fail_from_now_on,
    named_events,
    same_request_as_chat,
    serve_for_agents,
)

WEATHER = {"type": "function", **CHAT_WEATHER["function"]}
PING = {
    "type": "function",
    "name": "ping",
    "strict": True,
    "parameters": {"type": "object", "additionalProperties": False},
}
USER = {"role": "user", "content": "Hi"}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,"}


@pytest.fixture(scope="module")
def server(tiny_llama, tmp_path_factory):
    with serve_for_agents(tiny_llama, tmp_path_factory.mktemp("responses")) as client:
        yield client


def whole(openai, **request):
    reply = openai.responses.with_raw_response.create(**{"model": "m", "input": "Hi"} | request)
    return Response.model_validate_json(reply.http_response.text)  # the client itself checks nothing


def streamed(openai, **request):
    """As `whole`, from a stream whose deltas and finished items must add up to it."""
    with openai.responses.stream(**{"model": "m", "input": "Hi"} | request) as stream:
        events = list(stream)
    response = events[-1].response
    assert events[-1].type == f"response.{response.status}"
    assert [event.sequence_number for event in events] == list(range(len(events)))
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert [(item.id, item.status, said(item)) for item in done] == [
        (item.id, item.status, said(item)) for item in response.output
    ]
    for item in done:
        deltas = [event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id]
        assert "".join(deltas) == said(item)
    return response


bidirectional = pytest.mark.parametrize("ask", [whole, streamed])


def said(item):
    if item.type in ("message", "reasoning"):
        return item.content[0].text
    return item.arguments if item.type == "function_call" else item.input


@bidirectional
def test_reasoning_text_and_calls_are_items_in_the_order_written(openai, script, ask):
    script.say(TWO_CALLS)
    response = ask(openai, tools=[WEATHER], metadata={"run": "7"})
    assert [(item.type, said(item), item.status) for item in response.output] == [
        ("reasoning", "hm", "completed"),
        ("message", "Looking.", "completed"),
        ("function_call", '{"city": "Oslo"}', "completed"),
        ("function_call", '{"city": "界"}', "completed"),
    ]
    assert response.output[2].call_id != response.output[3].call_id
    assert (response.status, response.model, response.metadata) == ("completed", "m", {"run": "7"})


def test_a_stream_has_the_events_of_the_protocol_in_its_order(server, script):
    script.say("<think>hm</think>Hi" + call("weather", "{}"))
    events = named_events(server, "/v1/responses", input="Hi", tools=[WEATHER])
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [name.removeprefix("response.") for name, _ in groupby(event["type"] for event in events)] == [
        "created", "in_progress",
        "output_item.added", "content_part.added", "reasoning_text.delta", "reasoning_text.done", "content_part.done",
        "output_item.done",
        "output_item.added", "content_part.added", "output_text.delta", "output_text.done", "content_part.done",
        "output_item.done",
        "output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done",
        "completed",
    ]  # fmt: skip


@bidirectional
def test_usage_is_what_chat_counts(server, openai, script, ask):
    script.say("<think>hm</think>Hi")
    chat = server.ask("/v1/chat/completions", messages=[USER])["usage"]
    usage = ask(openai).usage
    assert (usage.input_tokens, usage.output_tokens) == (chat["prompt_tokens"], chat["completion_tokens"])
    assert usage.output_tokens_details.reasoning_tokens == chat["reasoning_tokens"] > 0
    assert usage.input_tokens_details.cached_tokens > 0


@bidirectional
@pytest.mark.parametrize(("budget", "last"), [(8, "reasoning"), (20, "message"), (75, "function_call")])
def test_the_item_that_the_limit_cuts_off_is_incomplete(openai, script, ask, budget, last):
    script.say(TWO_CALLS)
    response = ask(openai, tools=[WEATHER], max_output_tokens=budget)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    *before, cut = response.output
    assert (cut.type, cut.status) == (last, "incomplete") and all(item.status == "completed" for item in before)


@bidirectional
def test_our_own_output_is_valid_history_in_a_tool_loop(server, openai, script, ask):
    script.say(TWO_CALLS)
    output = ask(openai, tools=[WEATHER]).output
    first, second = (item.call_id for item in output[2:])
    calls = [chat_call(first, "weather", '{"city": "Oslo"}'), chat_call(second, "weather", '{"city": "界"}')]
    messages = [
        USER,
        {"role": "assistant", "reasoning_content": "hm", "content": "Looking.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": first, "content": "rain"},
        {"role": "tool", "tool_call_id": second, "content": "sun"},
    ]
    results = [
        {"type": "function_call_output", "call_id": first, "output": "rain"},
        {"type": "function_call_output", "call_id": second, "output": [{"type": "input_text", "text": "sun"}]},
    ]
    script.say("Mixed.")
    with same_request_as_chat(server, messages=messages, tools=[CHAT_WEATHER]):
        assert ask(openai, input=[USER, *output, *results], tools=[WEATHER]).output_text == "Mixed."


@pytest.mark.parametrize("foreign", [False, True])
def test_encrypted_reasoning_is_restored_if_it_is_ours_and_else_summarised(server, openai, script, foreign):
    script.say("<think>hm 界</think>Yes")
    ours = whole(openai, include=["reasoning.encrypted_content"]).output[0].encrypted_content
    summary = [{"type": "summary_text", "text": "gist"}]
    item = {"type": "reasoning", "summary": summary, "encrypted_content": "gAAAA" if foreign else ours}
    reply = {"role": "assistant", "content": "Yes"}
    with same_request_as_chat(
        server, messages=[USER, reply | {"reasoning_content": "gist" if foreign else "hm 界"}, USER]
    ):
        whole(openai, input=[USER, item, reply, USER])


def test_what_codex_sends_is_served(server, script):
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    script.say("Ok")
    messages = [
        {"role": "system", "content": "Be brief.\nNo network."},
        {"role": "user", "content": "In /a.\nGo.\nAsk."},
    ]
    with same_request_as_chat(
        server, messages=messages, tools=[CHAT_WEATHER], parallel_tool_calls=False, reasoning_effort="high"
    ):
        events = named_events(
            server,
            "/v1/responses",
            model="m",
            instructions="Be brief.",
            input=[
                message("developer", "No network."),
                message("user", "In /a."),
                message("user", "Go."),
                message("developer", "Ask."),
            ],
            tools=[WEATHER | {"strict": False}],
            tool_choice="auto",
            parallel_tool_calls=False,
            reasoning={"effort": "high", "summary": "auto"},
            store=False,
            include=["reasoning.encrypted_content"],
            prompt_cache_key="a-thread",
            text={"verbosity": "low"},
            client_metadata={"a": "b"},
            previous_response_id=None,
        )
    assert events[-1]["type"] == "response.completed"


def test_an_effort_of_none_holds_though_the_template_has_no_switch(openai, script):
    script.say("<think>hm        Yes")  # the closing tag takes the place of the first tokens
    assert [item.type for item in whole(openai).output] == ["reasoning"]
    response = whole(openai, reasoning={"effort": "none"})
    assert [(item.type, said(item)) for item in response.output] == [("message", "Yes")]


@bidirectional
def test_a_custom_tool_gets_its_text_and_a_namespaced_one_its_namespace(server, openai, script, ask):
    tools = [
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "sky", "description": "", "tools": [WEATHER]},
    ]
    script.say(call("patch", '{"input": "+a\\n"}') + call("sky__weather", "{}"))
    patch, weather = ask(openai, tools=tools).output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", "+a\n")
    assert (weather.type, weather.namespace, weather.name) == ("function_call", "sky", "weather")

    script.say("Ok")
    calls = [chat_call(patch.call_id, "patch", '{"input": "+a\\n"}'), chat_call(weather.call_id, "sky__weather", "{}")]
    result = {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "done"}
    answer = {"role": "tool", "tool_call_id": patch.call_id, "content": "done"}
    with same_request_as_chat(server, messages=[USER, {"role": "assistant", "tool_calls": calls}, answer]):
        ask(openai, input=[USER, patch, weather, result])


@pytest.mark.parametrize(("syntax", "definition"), [("lark", 'start: "+" ("a" | "b") "\\n"'), ("regex", r"\+[ab]\n")])
def test_a_custom_tools_input_follows_its_grammar(openai, script, syntax, definition):
    tools = [{"type": "custom", "name": "p", "format": {"type": "grammar", "syntax": syntax, "definition": definition}}]
    script.say(call("p", '{"input": "+b\\n"}'))
    assert whole(openai, tools=tools).output[0].input == "+b\n"
    script.say(call("p", '{"input": "-b\\n"}'))
    assert whole(openai, tools=tools).output[0].input == "+b\n"
    script.say("No.")
    assert whole(openai, tools=tools).output_text == "No."


@pytest.mark.parametrize(
    ("tools", "choice"),
    [
        ([PING], "required"),
        ([WEATHER, PING], {"type": "function", "name": "ping"}),
        (
            [WEATHER, PING],
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "ping"}]},
        ),
    ],
)
def test_tool_choice_forces_a_call_from_a_model_that_would_refuse(openai, script, tools, choice):
    script.say(REFUSAL)
    response = whole(openai, tools=tools, tool_choice=choice, parallel_tool_calls=False)
    assert [item.name for item in response.output if item.type == "function_call"] == ["ping"]


def test_parse_gets_its_object_from_a_model_that_would_refuse(openai, script):
    script.say(REFUSAL)
    response = openai.responses.parse(model="m", input="Hi", text_format=Verdict)
    assert isinstance(response.output_parsed, Verdict)


def test_sampling_fields_mean_what_they_do_in_chat(server, openai):
    extras = {"top_k": 5, "seed": 3, "cache_salt": "s"}
    with same_request_as_chat(server, messages=[USER], max_tokens=3, temperature=0.5, top_p=0.9, **extras):
        response = whole(openai, max_output_tokens=3, temperature=0.5, top_p=0.9, extra_body=extras)
    assert (response.temperature, response.top_p, response.max_output_tokens) == (0.5, 0.9, 3)


@bidirectional
def test_logprobs_cover_the_text_and_nothing_else(server, openai, script, ask):
    script.say("hm</think>a界")
    thinking = {"chat_template_kwargs": {"opening": "<think>"}}
    [choice] = server.ask("/v1/chat/completions", messages=[USER], logprobs=True, **thinking)["choices"]
    chat = choice["logprobs"]["content"]
    response = ask(openai, include=["message.output_text.logprobs"], top_logprobs=2, extra_body=thinking)
    logprobs = response.output[1].content[0].logprobs
    assert bytes(byte for entry in logprobs for byte in entry.bytes).decode() == "a界"
    assert [entry.logprob for entry in logprobs] == pytest.approx([each["logprob"] for each in chat[-5:-1]], abs=1e-4)
    assert {len(entry.top_logprobs) for entry in logprobs} == {2}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id: this server stores nothing"),
        ({"conversation": {"id": "conv_1"}}, "conversation: this server stores nothing"),
        ({"background": True}, "background: "),
        ({"prompt": {"id": "pmpt_1"}}, "prompt: "),
        ({"truncation": "auto"}, "truncation: "),
        ({"context_management": [{"type": "compaction"}]}, "context_management"),
        ({"tools": [WEATHER, {"type": "web_search"}]}, "tools.1: the type 'web_search' is not supported"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools.0.name: "),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": {"type": "file_search"}}, "tool_choice: the type 'file_search'"),
        ({"tools": [WEATHER], "top_logprobs": 1}, "top_logprobs"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "takes only text"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input.0: the type 'item_reference' is not"),
        ({"input": [USER, {"type": "function_call", "name": "f", "arguments": ""}]}, "input.1.call_id: "),
        ({"input": [7]}, "input.0: "),
        ({"input": []}, "input must"),
        ({"input": "a" * CONTEXT}, f"maximum context length is {CONTEXT} tokens"),
        ({"max_output_tokens": -1}, "max_output_tokens: "),
        ({"temperature": -1}, "temperature: "),
        ({"tools": [PING | {"parameters": {"type": "object", "properties": {"a": {"type": "nope"}}}}]}, "tool"),
        ({"n": 2}, "n: "),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema: "),
        ({"text": {"format": {"type": "json_schema", "schema": CITY | {"type": "nope"}}}}, "text.format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name_before_the_stream_begins(openai, fields, named):
    with pytest.raises(BadRequestError) as refusal:
        openai.responses.create(model="m", input="Hi", stream=True, extra_body=fields)
    assert named in refusal.value.body["message"]


def test_a_failure_in_mid_stream_raises_in_the_client(openai, forward_hook, monkeypatch):
    forward_hook.delay = 0.01
    stream = openai.responses.create(model="m", input="Hi", stream=True, extra_body={"ignore_eos": True})
    fail_from_now_on(monkeypatch)
    with pytest.raises(APIError, match="on fire"):
        list(stream)
