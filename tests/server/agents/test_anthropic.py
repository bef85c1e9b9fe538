"""Anthropic's /v1/messages, through its SDK."""

from itertools import groupby

import pytest
from anthropic import Anthropic, APIStatusError, AuthenticationError, BadRequestError
from anthropic.types import Message, RawMessageStreamEvent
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
    requests_made,
    same_request_as_chat,
    serve_for_agents,
)

KEY = "made-up-key"
WEATHER = {"name": "weather", "description": "Today's.", "input_schema": CITY}
PING = {"name": "ping", "strict": True, "input_schema": {"type": "object", "additionalProperties": False}}
USER = {"role": "user", "content": "Hi"}
ASKING = {"model": "m", "messages": [USER], "max_tokens": 300}
ADAPTIVE = {"type": "adaptive"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.fixture(scope="module")
def server(tiny_llama, tmp_path_factory):
    with serve_for_agents(tiny_llama, tmp_path_factory.mktemp("anthropic"), api_key=KEY) as client:
        yield client


@pytest.fixture(scope="module")
def anthropic(server):
    with connect(server, api_key=KEY) as client:
        yield client


def connect(server, **credentials):
    return Anthropic(base_url=str(server.base_url), max_retries=0, timeout=60, **credentials)


def whole(anthropic, **request):
    reply = anthropic.messages.with_raw_response.create(**ASKING | request)
    return Message.model_validate_json(reply.http_response.text)  # the client itself checks nothing


def streamed(anthropic, **request):
    with anthropic.messages.stream(**ASKING | request) as stream:
        return stream.get_final_message()


bidirectional = pytest.mark.parametrize("ask", [whole, streamed])


def contents(message):
    keys = {"thinking": "thinking", "text": "text", "tool_use": "input"}
    return [(block.type, getattr(block, keys[block.type])) for block in message.content]


@bidirectional
def test_thinking_text_and_calls_are_blocks_in_the_order_written(anthropic, script, ask):
    script.say(TWO_CALLS)
    message = ask(anthropic, tools=[WEATHER], thinking=ADAPTIVE)
    calls = [("tool_use", {"city": "Oslo"}), ("tool_use", {"city": "界"})]
    assert contents(message) == [("thinking", "hm"), ("text", "Looking."), *calls]
    assert message.content[0].signature and message.content[2].id != message.content[3].id
    assert (message.stop_reason, message.model) == ("tool_use", "m")


def test_a_stream_has_the_events_of_the_protocol_in_its_order(server, script):
    script.say("<think>hm</think>Hi" + call("weather", "{}"))
    events = named_events(server, "/v1/messages", **ASKING, tools=[WEATHER], thinking=ADAPTIVE)
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    assert [name for name, _ in groupby(event.get("delta", {}).get("type", event["type"]) for event in events)] == [
        "message_start",
        "content_block_start", "thinking_delta", "signature_delta", "content_block_stop",
        "content_block_start", "text_delta", "content_block_stop",
        "content_block_start", "input_json_delta", "content_block_stop",
        "message_delta", "message_stop",
    ]  # fmt: skip


@bidirectional
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("abcdef", "end_turn", None)),
        ({"stop_sequences": ["x", "cd"]}, ("ab", "stop_sequence", "cd")),
        ({"max_tokens": 3}, ("abc", "max_tokens", None)),
        ({"max_tokens": 64000}, ("abcdef", "end_turn", None)),
    ],
    ids=str,
)
def test_the_stop_reason_says_what_ended_the_reply(anthropic, script, ask, options, expected):
    script.say("abcdef")
    message = ask(anthropic, **options)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == expected


def test_a_reply_runs_to_the_end_of_the_context_and_says_so(anthropic, script):
    script.say("z" * 100)
    message = whole(anthropic, messages=[{"role": "user", "content": "a" * (CONTEXT - 60)}])
    usage = message.usage
    assert message.stop_reason == "model_context_window_exceeded"
    assert usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens == CONTEXT


@pytest.mark.parametrize("budget", [0, 8, 20, 60, 68, 75, 77])
def test_wherever_the_limit_cuts_the_stream_and_the_whole_reply_agree(anthropic, script, budget):
    script.say(TWO_CALLS)
    one, other = (ask(anthropic, tools=[WEATHER], thinking=ADAPTIVE, max_tokens=budget) for ask in (whole, streamed))
    assert contents(one) == contents(other)
    assert one.stop_reason == other.stop_reason == "max_tokens"


@bidirectional
def test_count_tokens_is_the_sum_of_the_fresh_and_the_cached_input(anthropic, script, ask):
    script.say("abc")
    request = {"system": f"Be {ask.__name__}.", "tools": [WEATHER]}
    count = anthropic.messages.count_tokens(model="m", messages=[USER], **request).input_tokens
    cold, warm = (ask(anthropic, **request).usage for _ in range(2))
    assert cold.input_tokens + cold.cache_read_input_tokens == warm.input_tokens + warm.cache_read_input_tokens == count
    assert warm.input_tokens < cold.input_tokens and warm.output_tokens == 4


def test_count_tokens_counts_beyond_the_context(anthropic):
    messages = [{"role": "user", "content": "a" * 200 * CONTEXT}]
    assert anthropic.messages.count_tokens(model="m", messages=messages).input_tokens > 200 * CONTEXT


@bidirectional
@pytest.mark.parametrize(("display", "shown"), [("summarized", "hm"), ("omitted", "")])
def test_our_own_reply_is_valid_history_in_a_tool_loop(server, anthropic, script, ask, display, shown):
    script.say(TWO_CALLS)
    options = {"tools": [WEATHER], "thinking": ADAPTIVE | {"display": display}}
    content = ask(anthropic, **options).content
    assert content[0].thinking == shown
    first, second = (block.id for block in content[2:])
    calls = [chat_call(first, "weather", '{"city": "Oslo"}'), chat_call(second, "weather", '{"city": "界"}')]
    messages = [
        USER,
        {"role": "assistant", "reasoning_content": "hm", "content": "Looking.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": first, "content": "rain"},
        {"role": "tool", "tool_call_id": second, "content": "Error: no such city"},
        {"role": "user", "content": "So?"},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": first, "content": [{"type": "text", "text": "rain"}]},
        {"type": "tool_result", "tool_use_id": second, "content": "no such city", "is_error": True},
        {"type": "text", "text": "So?"},
    ]
    history = [USER, {"role": "assistant", "content": content}, {"role": "user", "content": results}]
    script.say("Mixed.")
    with same_request_as_chat(
        server, messages=messages, tools=[CHAT_WEATHER], reasoning_effort="medium", max_tokens=300
    ):
        assert contents(ask(anthropic, messages=history, **options)) == [("text", "Mixed.")]


@bidirectional
def test_a_final_assistant_message_is_continued(server, anthropic, script, ask):
    script.say("B)")
    with requests_made() as requests:
        message = ask(anthropic, messages=[USER, {"role": "assistant", "content": "It is ("}])
    assert contents(message) == [("text", "B)")]
    assert server.ask("/detokenize", tokens=requests[0].prompt)["text"].endswith("assistant: It is (")


@pytest.mark.parametrize(
    ("options", "chat"),
    [
        ({}, {}),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}}, {"reasoning_effort": "none"}),
        ({"thinking": ADAPTIVE, "output_config": {"effort": "low"}}, {"reasoning_effort": "low"}),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 5}},
            {"reasoning_effort": "medium", "max_thinking_tokens": 5},
        ),
        (
            {"extra_body": {"temperature": 0.5, "top_p": 0.9, "top_k": 5}},
            {"temperature": 0.5, "top_p": 0.9, "top_k": 5},
        ),
    ],
    ids=["default", "disabled", "effort", "budget", "sampling"],
)
def test_thinking_and_sampling_fields_mean_what_they_do_in_chat_completions(server, anthropic, options, chat):
    with same_request_as_chat(server, messages=[USER], max_tokens=2, **chat):
        whole(anthropic, max_tokens=2, **options)


def test_what_claude_code_sends_is_served_without_its_changing_billing_line(server, script):
    def texts(*lines):
        return [{"type": "text", "text": line, "cache_control": {"type": "ephemeral", "ttl": "1h"}} for line in lines]

    script.say("Ok")
    messages = [{"role": "system", "content": "You code.\nBe brief."}, {"role": "user", "content": "Note.\nGo.\nLinux"}]
    with (
        connect(server, auth_token=KEY) as anthropic,
        same_request_as_chat(server, messages=messages, tools=[CHAT_WEATHER], reasoning_effort="high"),
        anthropic.beta.messages.stream(
            model="m",
            max_tokens=64000,
            betas=["claude-code-20250219", "context-management-2025-06-27"],
            system=texts("x-anthropic-billing-header: cc_version=2.1.0; cch=1f2e3;", "You code.", "Be brief."),
            messages=[
                {"role": "user", "content": texts("Note.", "Go.")},
                {"role": "system", "content": texts("Linux")},
            ],
            tools=[WEATHER | {"cache_control": {"type": "ephemeral"}, "eager_input_streaming": True}],
            metadata={"user_id": "someone"},
            thinking=ADAPTIVE | {"display": "omitted"},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        ) as stream,
    ):
        assert stream.get_final_text() == "Ok"


@pytest.mark.parametrize(
    ("tools", "choice"), [([PING], {"type": "any"}), ([WEATHER, PING], {"type": "tool", "name": "ping"})]
)
def test_tool_choice_forces_a_call_from_a_model_that_would_refuse(anthropic, script, tools, choice):
    script.say(REFUSAL)
    message = whole(anthropic, tools=tools, tool_choice=choice | {"disable_parallel_tool_use": True})
    assert [(block.name, block.input) for block in message.content[1:]] == [("ping", {})]


def test_parse_gets_its_object_from_a_model_that_would_refuse(anthropic, script):
    script.say(REFUSAL)
    assert isinstance(anthropic.messages.parse(**ASKING, output_format=Verdict).parsed_output, Verdict)


def saying(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (saying(IMAGE), "takes only text"),
        (
            saying({"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}),
            "takes only text",
        ),
        (saying({"type": "tool_use", "id": "a", "name": "f", "input": {}}), "the type 'tool_use'"),
        (saying({"type": "text"}), "messages.0.content.0.text: "),
        (saying({"type": "text", "text": "a" * CONTEXT}), "prompt is too long: "),
        (saying({"type": "text", "text": "a" * 200 * CONTEXT}), "prompt is too long. "),
        (saying(), "messages"),
        ({"messages": []}, "messages: "),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages.0: the role 'tool'"),
        ({"max_tokens": None}, "max_tokens: "),
        ({"stop_sequences": ["x"] * 33}, "stop_sequences: "),
        ({"top_k": -2}, "top_k: "),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0: the type 'web_search_20250305'"),
        ({"tools": [{"name": "f"}]}, "tools.0.input_schema: "),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens: "),
        ({"mcp_servers": [{"type": "url", "name": "a"}]}, "mcp_servers"),
        ({"container": "a"}, "container"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.edits.0: "),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "nope"}}}}, "output_config.format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name_before_the_stream_begins(anthropic, fields, named):
    with pytest.raises(BadRequestError) as refusal:
        anthropic.messages.create(**ASKING, stream=True, extra_body=fields)
    body = refusal.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert named in body["error"]["message"]


def test_a_wrong_key_is_an_authentication_error(server):
    with connect(server, api_key="wrong") as stranger, pytest.raises(AuthenticationError) as refusal:
        stranger.messages.count_tokens(model="m", messages=[USER])
    assert refusal.value.body["error"]["type"] == "authentication_error"


def test_a_failure_in_mid_stream_raises_in_the_client(anthropic, forward_hook, monkeypatch):
    forward_hook.delay = 0.01
    stream = anthropic.messages.create(**ASKING, stream=True, extra_body={"ignore_eos": True})
    fail_from_now_on(monkeypatch)
    with pytest.raises(APIStatusError) as failure:
        list(stream)
    assert failure.value.body["error"] == {"type": "api_error", "message": "It is on fire."}
