"""Any history, from any of the three chat APIs, reaches the prompt whole under every published template."""

import json
import re
from itertools import count
from typing import NamedTuple

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from headrace.frontend.protocol.fields import parse
from headrace.server.agents.anthropic_request import CountTokensRequest
from headrace.server.agents.responses_request import ResponsesRequest
from tests.frontend.examples import examples
from tests.frontend.published_templates import NAMES, chat_of, reference, render, source_of

# One of each kind of demand. The others run with the slow tests.
USUAL = {"gptoss", "gemma", "qwen3_5_think", "llama3_1", "mistral_nemo", "mistral_medium_3_5", "smollm3", "smolvlm"}
TEMPLATES = [name if name in USUAL else pytest.param(name, marks=pytest.mark.slow) for name in NAMES]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
FUNCTION = {"name": "forecast", "description": "Tomorrow's.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
WORD = re.compile(r"word\d+z")


class Reply(NamedTuple):
    reasons: bool
    says: bool
    calls: int = 0
    results: tuple[int, ...] = ()  # the calls that are answered, in order


@st.composite
def replies(draw):
    calls = draw(st.sampled_from([0, 1, 1, 2, 3]))
    results = draw(st.permutations(range(calls)))[: draw(st.sampled_from([3, 3, 3, 1, 0]))]
    return Reply(draw(st.booleans()), draw(st.booleans()), calls, tuple(results))


others = st.sampled_from(["user", "user", "user", "system", "developer", "stray result"])
outlines = st.lists(others | replies(), min_size=1, max_size=7)


def chat_messages(outline):
    """Each text, and each call's argument, is a word that occurs once."""
    words, ids, messages = (f"word{index}z" for index in count()), (f"id{index:07}" for index in count()), []
    for step in outline:
        if step == "stray result":
            messages.append({"role": "tool", "tool_call_id": next(ids), "content": next(words)})
        elif isinstance(step, str):
            messages.append({"role": step, "content": f'Say "{next(words)}",\nor é'})
        else:
            functions = [{"name": "forecast", "arguments": {"city": next(words)}} for _ in range(step.calls)]
            calls = [{"id": next(ids), "type": "function", "function": function} for function in functions]
            message = {"role": "assistant", "content": next(words) if step.says else ""}
            message |= {"reasoning_content": "Hm."} if step.reasons else {}
            messages.append(message | {"tool_calls": calls} if calls else message)
            messages += [{"role": "tool", "tool_call_id": calls[i]["id"], "content": next(words)} for i in step.results]
    return messages


def as_responses(messages, tools):
    items = []
    for message in messages:
        if "reasoning_content" in message:
            items.append({"type": "reasoning", "content": [{"text": message["reasoning_content"]}]})
        if message["role"] == "tool":
            call_id = f"call_{message['tool_call_id']}"
            items.append({"type": "function_call_output", "call_id": call_id, "output": message["content"]})
        elif message["content"] or "tool_calls" not in message:
            items.append({"role": message["role"], "content": message["content"]})
        for call in message.get("tool_calls", ()):
            function = {"name": "forecast", "arguments": json.dumps(call["function"]["arguments"])}
            items.append({"type": "function_call", "call_id": f"call_{call['id']}", **function})
    return parse(ResponsesRequest, {"input": items, "tools": tools and [{"type": "function", **FUNCTION}]}).as_chat()


def as_anthropic(messages, tools):
    turns = []
    for message in messages:
        role, blocks = message["role"], [{"type": "text", "text": message["content"]}]
        if "reasoning_content" in message:
            blocks.insert(0, {"type": "thinking", "thinking": message["reasoning_content"], "signature": ""})
        for call in message.get("tool_calls", ()):
            use = {"id": f"toolu_{call['id']}", "name": "forecast", "input": call["function"]["arguments"]}
            blocks.append({"type": "tool_use", **use})
        if role == "tool":
            blocks = [{"type": "tool_result", "tool_use_id": f"toolu_{message['tool_call_id']}", "content": blocks}]
        turns.append({"role": {"tool": "user", "developer": "system"}.get(role, role), "content": blocks})
    if turns[-1]["role"] == "assistant":  # which this API would continue
        turns.append({"role": "user", "content": "Go on."})
    tool = {"name": "forecast", "description": FUNCTION["description"], "input_schema": SCHEMA}
    return parse(CountTokensRequest, {"messages": turns, "tools": tools and [tool]}).as_chat()


def words_in(value):
    return set(WORD.findall(str(value)))


AGENT = ["system", "developer", "user", Reply(True, True, 2, (1, 0)), Reply(True, True), "system", "user"]


@pytest.mark.parametrize("name", TEMPLATES)
@examples(15)
@given(outlines, st.sampled_from([TOOLS, TOOLS, None]))
@example([*AGENT, Reply(True, True, 1, (0,)), Reply(False, True, 2, (0, 1))], TOOLS)
def test_every_text_call_and_result_reaches_the_prompt(name, outline, tools):
    messages, source = chat_messages(outline), source_of(name)
    prompts = [render(source, messages=messages, tools=tools)]
    prompts += [chat_of(source).render(api(messages, tools)) for api in (as_responses, as_anthropic)]
    for prompt in prompts:
        assert words_in(prompt) == words_in(messages)
        assert not tools or "Tomorrow" in prompt


@pytest.mark.parametrize("name", TEMPLATES)
@examples(15)
@given(outlines.filter(lambda outline: "developer" not in outline), st.sampled_from([TOOLS, None]))
@example(["system", "user", Reply(False, False, 1, (0,)), Reply(False, True), "user"], TOOLS)
@example(["user", Reply(False, True), "user"], None)
def test_a_history_that_a_template_takes_whole_is_rendered_as_by_transformers(name, outline, tools):
    messages, source = chat_messages(outline), source_of(name)
    named = [
        each | {"thinking": "Hm.", "reasoning": "Hm."} if "reasoning_content" in each else each for each in messages
    ]
    try:
        expected = reference(source, named, tools=tools)
        knows_tools = "forecast" in reference(source, [{"role": "user", "content": "Hi"}], tools=TOOLS)
    except Exception:
        return
    uses_tools = tools or any(each["role"] == "tool" or "tool_calls" in each for each in messages)
    is_whole = words_in(expected) == words_in(messages) and (not tools or "Tomorrow" in expected)
    if is_whole and (knows_tools or not uses_tools):
        assert render(source, messages=messages, tools=tools) == expected
