"""Anthropic's SDK against a live server, with transformers as the reference."""

import pytest
from anthropic import Anthropic, BadRequestError

from tests.clients.reference import (
    CHAT,
    DEGREES,
    QUESTION,
    SYSTEM,
    WEATHER_DESCRIPTION,
    WEATHER_QUESTION,
    WEATHER_REPORT,
    WEATHER_SCHEMA,
)
from tests.support.hub import (
    SMOLLM,
)

pytestmark = pytest.mark.slow

OPTIONS = {"max_tokens": 64, "extra_body": {"temperature": 0}}
CONVERSATION = {"model": SMOLLM, "system": SYSTEM, "messages": [{"role": "user", "content": QUESTION}]}
WEATHER = {
    "model": SMOLLM,
    "messages": [{"role": "user", "content": WEATHER_QUESTION}],
    "tools": [{"name": "get_temperature", "description": WEATHER_DESCRIPTION, "input_schema": WEATHER_SCHEMA}],
    "tool_choice": {"type": "tool", "name": "get_temperature"},
}


@pytest.fixture
def client(server):
    with Anthropic(base_url=str(server.base_url), api_key="none", max_retries=0) as client:
        yield client


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_a_message_whole_or_streamed_has_the_text_and_token_counts_of_transformers(client, reference):
    expected = reference.chat(CHAT)
    with client.messages.stream(**CONVERSATION, **OPTIONS) as stream:
        assert "".join(stream.text_stream) == expected.text
        streamed = stream.get_final_message()
    for message in (client.messages.create(**CONVERSATION, **OPTIONS), streamed):
        [block] = message.content
        assert message.stop_reason == "end_turn"
        assert (block.text, prompt_tokens(message), message.usage.output_tokens) == expected


def test_count_tokens_agrees_with_transformers(client, reference):
    assert client.messages.count_tokens(**CONVERSATION).input_tokens == reference.chat(CHAT).prompt_tokens


def test_count_tokens_includes_the_tools(client):
    counted = client.messages.count_tokens(**WEATHER).input_tokens
    assert counted == prompt_tokens(client.messages.create(**WEATHER, **OPTIONS))
    assert counted > client.messages.count_tokens(model=SMOLLM, messages=WEATHER["messages"]).input_tokens


def test_a_forced_tool_is_used_whole_or_streamed_and_its_result_reaches_the_answer(client):
    with client.messages.stream(**WEATHER, **OPTIONS) as stream:
        streamed = stream.get_final_message()
    for message in (client.messages.create(**WEATHER, **OPTIONS), streamed):
        [use] = message.content
        assert (message.stop_reason, use.name, use.input) == ("tool_use", "get_temperature", {"city": "Oslo"})

        result = {"type": "tool_result", "tool_use_id": use.id, "content": WEATHER_REPORT}
        turns = [{"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
        request = WEATHER | {"messages": WEATHER["messages"] + turns, "tool_choice": {"type": "none"}}
        assert DEGREES in client.messages.create(**request, **OPTIONS).content[0].text


def test_a_refusal_raises_the_clients_error_in_anthropics_shape(client):
    with pytest.raises(BadRequestError, match="max_tokens") as refusal:
        client.messages.create(**CONVERSATION, max_tokens=-1)
    assert refusal.value.body["error"]["type"] == "invalid_request_error"
