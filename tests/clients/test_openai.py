"""OpenAI's SDK against a live server, with transformers as the reference."""

import json

import pytest
from openai import BadRequestError, OpenAI

from tests.clients.reference import (
    CHAT,
    DEGREES,
    EXTRACTION,
    MARIA,
    QUESTION,
    SYSTEM,
    WEATHER_DESCRIPTION,
    WEATHER_QUESTION,
    WEATHER_REPORT,
    WEATHER_SCHEMA,
    Person,
)
from tests.support.hub import (
    SMOLLM,
)

pytestmark = pytest.mark.slow

GREEDY = {"model": SMOLLM, "temperature": 0}
CHAT_OPTIONS = GREEDY | {"max_completion_tokens": 64}
RESPONSE_OPTIONS = GREEDY | {"max_output_tokens": 64}
FUNCTION = {"name": "get_temperature", "description": WEATHER_DESCRIPTION, "parameters": WEATHER_SCHEMA, "strict": True}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]


@pytest.fixture
def client(server):
    with OpenAI(base_url=server.openai_url, api_key="none", max_retries=0) as client:
        yield client


def test_a_chat_has_the_text_and_token_counts_of_transformers(client, reference):
    reply = client.chat.completions.create(messages=CHAT, **CHAT_OPTIONS)
    [choice] = reply.choices
    assert (choice.message.content, reply.usage.prompt_tokens, reply.usage.completion_tokens) == reference.chat(CHAT)
    assert choice.finish_reason == "stop"


def test_a_streamed_chat_adds_up_to_the_same(client, reference):
    with client.chat.completions.stream(
        messages=CHAT, stream_options={"include_usage": True}, **CHAT_OPTIONS
    ) as stream:
        text = "".join(event.delta for event in stream if event.type == "content.delta")
        usage = stream.get_final_completion().usage
    assert (text, usage.prompt_tokens, usage.completion_tokens) == reference.chat(CHAT)


def test_a_required_call_is_made_and_its_result_reaches_the_answer(client):
    messages = [{"role": "user", "content": WEATHER_QUESTION}]
    request = {"messages": messages, "tools": CHAT_TOOLS, "parallel_tool_calls": False, **CHAT_OPTIONS}
    [choice] = client.chat.completions.create(tool_choice="required", **request).choices
    [call] = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_temperature", {"city": "Oslo"})

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": WEATHER_REPORT}]
    assert DEGREES in client.chat.completions.create(tool_choice="none", **request).choices[0].message.content


def test_the_client_assembles_a_streamed_call(client):
    with client.chat.completions.stream(
        messages=[{"role": "user", "content": WEATHER_QUESTION}],
        tools=CHAT_TOOLS,
        tool_choice={"type": "function", "function": {"name": "get_temperature"}},
        **CHAT_OPTIONS,
    ) as stream:
        [call] = stream.get_final_completion().choices[0].message.tool_calls
    assert call.id and (call.function.name, call.function.parsed_arguments) == ("get_temperature", {"city": "Oslo"})


def test_parse_returns_the_pydantic_model(client):
    messages = [{"role": "user", "content": EXTRACTION}]
    reply = client.chat.completions.parse(messages=messages, response_format=Person, **CHAT_OPTIONS)
    assert reply.choices[0].message.parsed == MARIA


def test_a_refusal_raises_the_clients_error_and_names_the_field(client):
    with pytest.raises(BadRequestError, match="top_p"):
        client.chat.completions.create(messages=CHAT, top_p=2, **CHAT_OPTIONS)


def test_a_response_whole_or_streamed_has_the_text_and_token_counts_of_transformers(client, reference):
    expected = reference.chat(CHAT)
    request = {"instructions": SYSTEM, "input": QUESTION, **RESPONSE_OPTIONS}
    with client.responses.stream(**request) as stream:
        assert "".join(event.delta for event in stream if event.type == "response.output_text.delta") == expected.text
        streamed = stream.get_final_response()
    for response in (client.responses.create(**request), streamed):
        assert response.status == "completed"
        assert (response.output_text, response.usage.input_tokens, response.usage.output_tokens) == expected


def test_a_responses_call_is_replayed_with_its_result(client):
    items = [{"role": "user", "content": WEATHER_QUESTION}]
    tools = [{"type": "function", **FUNCTION}]
    request = {"input": items, "tools": tools, "parallel_tool_calls": False, **RESPONSE_OPTIONS}
    [call] = client.responses.create(tool_choice="required", **request).output
    assert (call.name, json.loads(call.arguments)) == ("get_temperature", {"city": "Oslo"})

    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": WEATHER_REPORT}]
    assert DEGREES in client.responses.create(tool_choice="none", **request).output_text


def test_responses_parse_returns_the_pydantic_model(client):
    assert client.responses.parse(input=EXTRACTION, text_format=Person, **RESPONSE_OPTIONS).output_parsed == MARIA
