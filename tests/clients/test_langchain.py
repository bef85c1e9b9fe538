"""LangChain against a live server: replies, a tool loop and structured output."""

from typing import Literal

import pytest

from tests.clients.reference import CHAT, DEGREES, EXTRACTION, MARIA, WEATHER_QUESTION, Person
from tests.support.hub import (
    SMOLLM,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["chat", "responses"])
def model(request, server, installed_clients):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(
        model=SMOLLM,
        base_url=server.openai_url,
        api_key="none",
        temperature=0,
        max_tokens=64,
        max_retries=0,
        use_responses_api=request.param == "responses",
    )


def test_a_reply_whole_or_streamed_has_the_text_of_transformers(model, reference):
    expected = reference.chat(CHAT)
    reply = model.invoke(CHAT)
    assert (reply.text, reply.usage_metadata["input_tokens"], reply.usage_metadata["output_tokens"]) == expected
    assert "".join(chunk.text for chunk in model.stream(CHAT)) == expected.text


def test_a_tool_loop_runs_the_tool_and_answers_with_its_result(model):
    from langchain_core.tools import tool

    asked = []

    @tool
    def get_temperature(city: Literal["Lima", "Oslo", "Cairo"]) -> str:
        """Get the temperature in a city."""
        asked.append(city)
        return f"The temperature in {city} is {DEGREES} degrees."

    messages = [("user", WEATHER_QUESTION)]
    reply = model.bind_tools([get_temperature], tool_choice="any", parallel_tool_calls=False).invoke(messages)
    messages += [reply, *map(get_temperature.invoke, reply.tool_calls)]
    assert asked == ["Oslo"]
    assert DEGREES in model.bind_tools([get_temperature], tool_choice="none").invoke(messages).text


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output_is_the_pydantic_model(model, method):
    assert model.with_structured_output(Person, method=method).invoke(EXTRACTION) == MARIA
