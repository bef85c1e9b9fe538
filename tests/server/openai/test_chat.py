"""Tools and reasoning, through the openai client."""

import json

import pytest
from openai import BadRequestError, OpenAI, pydantic_function_tool
from pydantic import BaseModel, Field

from tests.support.servers import serve_in_process

TEMPLATE = """\
{%- if tools %}tools: {{ tools | tojson }}<|end|>{% endif %}
{%- for message in messages %}{{ message.role }}:
{%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}assistant:{{ reasoning_effort }}
{%- if enable_thinking is false %}<think></think>{% elif opened %}<think>{% endif %}{% endif %}"""
HI = [{"role": "user", "content": "Hi"}]
ADD = {
    "type": "function",
    "function": {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}},
}
CALLS = "\n".join(f'<tool_call>\n{{"name": "add", "arguments": {{"a": {a}}}}}\n</tool_call>' for a in (1, 2))


class Place(BaseModel):
    floor: int = Field(ge=0, le=9)


class Visit(BaseModel):
    place: Place


class Other:
    class Place(BaseModel):
        indoors: bool

    class Stay(BaseModel):
        place: "Other.Place"


@pytest.fixture(scope="module")
def server(tiny_llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "template.jinja"
    path.write_text(TEMPLATE)
    flags = {"reasoning_parser": "qwen3", "json_model_override_args": {"max_position_embeddings": 4096}}
    with serve_in_process(tiny_llama, chat_template=path, **flags) as client:
        yield client


@pytest.fixture
def ask(openai, forward_hook):
    """Asks whole and streamed, checks that the two agree, and returns (reasoning, content, calls, finish reason)."""

    def ask(messages=HI, extra=None, **options):
        options = {
            "model": "m",
            "messages": messages,
            "temperature": 0,
            "extra_body": extra,
            "max_tokens": 900,
            **options,
        }
        forward_hook.delay = 0
        [choice] = openai.chat.completions.create(**options).choices
        message = choice.message
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
        whole = (message.reasoning_content or "", message.content or "", calls, choice.finish_reason)

        forward_hook.delay = 0.0003
        choices = [chunk.choices[0] for chunk in openai.chat.completions.create(**options, stream=True)]
        deltas = [each.delta for each in choices]
        parts = [part for delta in deltas for part in delta.tool_calls or ()]
        starts = [part for part in parts if part.id or part.function.name]
        assert [part.index for part in starts] == list(range(len({part.id for part in starts})))
        calls = [
            (start.function.name, "".join(part.function.arguments for part in parts if part.index == start.index))
            for start in starts
        ]
        texts = ("".join(getattr(delta, name) or "" for delta in deltas) for name in ("reasoning_content", "content"))
        assert (*texts, calls, choices[-1].finish_reason) == whole
        return whole

    return ask


def prompt_of(server, **body):
    tokens = server.ask("/tokenize", **body)["tokens"]
    return server.ask("/detokenize", tokens=tokens, skip_special_tokens=False)["text"]


def test_reasoning_text_and_parallel_calls_are_told_apart(ask, script):
    script.say(f"<think>Two sums.</think>On it.\n{CALLS}")
    assert ask(tools=[ADD]) == ("Two sums.", "On it.", [("add", '{"a": 1}'), ("add", '{"a": 2}')], "tool_calls")
    assert ask(tools=[ADD], parallel_tool_calls=False)[2] == [("add", '{"a": 1}')]
    assert ask(tools=[ADD], tool_choice="none") == ("Two sums.", f"On it.\n{CALLS}", [], "stop")


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
def test_a_call_that_is_cut_off_says_length_and_leaks_no_markup(ask, script, stride):
    script.say(CALLS)
    for budget in range(1, len(script.token_ids), stride):
        _, content, _, finish = ask(tools=[ADD], tool_choice="required", max_tokens=budget)
        assert (content, finish) == ("", "length"), budget
    assert ask(tools=[ADD], tool_choice="required", max_tokens=len(script.token_ids))[3] == "tool_calls"


@pytest.mark.parametrize(("stop", "expected"), [("wo th", "one <t"), ("threes", "one <two three <tool")])
def test_text_that_the_parser_holds_back_is_not_lost(ask, script, stop, expected):
    script.say("one <two three <tool")
    assert ask(tools=[ADD], stop=[stop]) == ("", expected, [], "stop")


@pytest.mark.parametrize(
    ("variables", "said", "expected", "cut_short"),
    [
        ({"opened": True}, "Hmm, well.</think>Yes", ("Hmm, well.", "Yes"), ("Hmm, ", "")),
        ({"enable_thinking": False}, "Yes, sure", ("", "Yes, sure"), ("", "Yes, ")),
        ({}, "Yes, sure", ("", "Yes, sure"), ("", "Yes, ")),
    ],
)
def test_the_state_of_reasoning_is_read_from_the_prompt(ask, script, variables, said, expected, cut_short):
    script.say(said)
    assert ask(extra={"chat_template_kwargs": variables})[:2] == expected
    reasoning, content, *_ = ask(extra={"chat_template_kwargs": variables}, max_tokens=5)
    assert (reasoning.strip(), content.strip()) == tuple(text.strip() for text in cut_short)


def test_reasoning_is_counted_and_can_be_held_back_left_in_or_limited(openai, ask, script, forward_hook):
    script.say("abcdefghij</think>Yes")
    opened = {"chat_template_kwargs": {"opened": True}}
    reply = openai.chat.completions.create(model="m", messages=HI, extra_body=opened | {"return_meta_info": True})
    assert (
        reply.usage.reasoning_tokens
        == reply.choices[0].meta_info["reasoning_tokens"]
        == reply.usage.completion_tokens - 4
    )
    forward_hook.delay = 0.002
    chunks = openai.chat.completions.create(
        model="m", messages=HI, stream=True, extra_body=opened | {"stream_reasoning": False}
    )
    assert [text for chunk in chunks if (text := chunk.choices[0].delta.reasoning_content)] == ["abcdefghij"]
    assert ask(extra=opened | {"separate_reasoning": False})[:2] == ("", "abcdefghij</think>Yes")
    assert (
        ask(extra=opened | {"custom_logit_processor": "thinking_budget", "custom_params": {"thinking_budget": 3}})[0]
        == "abc"
    )


@pytest.mark.parametrize(
    ("variables", "thought"),
    [
        ({}, "<think>{no} json</think>"),
        ({"opened": True}, "{no} json</think>"),
        ({"enable_thinking": False}, ""),
        ({}, ""),
    ],
)
def test_a_grammar_starts_after_the_reasoning_ends(ask, script, variables, thought):
    script.say(f"{thought}Prose, which the schema forbids")
    response_format = {
        "type": "json_schema",
        "json_schema": {"name": "place", "schema": Place.model_json_schema() | {"additionalProperties": False}},
    }
    reasoning, content, _, finish = ask(response_format=response_format, extra={"chat_template_kwargs": variables})
    assert (reasoning, finish) == ("{no} json" if thought else "", "stop")
    Place.model_validate_json(content)


def test_with_tools_and_a_response_format_the_model_may_call_or_answer(ask, script):
    options = {"tools": [ADD], "response_format": {"type": "json_object"}}
    script.say(f"<think>Hm</think>\n\n{CALLS}")
    assert ask(**options)[::2] == ("Hm", [("add", '{"a": 1}'), ("add", '{"a": 2}')])
    script.say('<think>Hm</think>\n\n{"sum": 3}')
    assert ask(**options) == ("Hm", '{"sum": 3}', [], "stop")


@pytest.mark.parametrize("choice", ["required", "Visit", "Stay"])
def test_demanded_calls_validate_against_nested_schemas_that_share_a_name(ask, choice):
    models = {"Visit": Visit, "Stay": Other.Stay}
    tool_choice = choice if choice == "required" else {"type": "function", "function": {"name": choice}}
    tools = [pydantic_function_tool(model) for model in models.values()]
    options = {"tool_choice": tool_choice, "parallel_tool_calls": False, "reasoning_effort": "none"}
    _, content, [(name, arguments)], finish = ask(tools=tools, **options)
    assert (content, finish) == ("", "tool_calls") and choice in (name, "required")
    models[name].model_validate_json(arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [ADD], "tool_choice": {"type": "function", "function": {"name": "sub"}}}, "tool_choice"),
        ({"tools": [ADD], "tool_choice": "required", "response_format": {"type": "json_object"}}, "json_schema too"),
        ({"tools": [{"type": "function", "function": {"name": "a:b"}}]}, "name"),
        ({"tools": [ADD, ADD]}, "two functions"),
        ({"tools": [{"type": "web_search"}]}, "tools.0"),
        (
            {
                "tools": [
                    {
                        "type": "function",
                        "function": {
                            "name": "f",
                            "strict": True,
                            "parameters": {"type": "object", "properties": {"a": {"$ref": "#/x"}}},
                        },
                    }
                ],
                "tool_choice": "required",
            },
            "tool f",
        ),
        ({"extra_body": {"continue_final_message": True}}, "continue_final_message"),
    ],
)
def test_a_tool_request_that_cannot_be_met_is_refused(openai, options, message):
    with pytest.raises(BadRequestError, match=message):
        openai.chat.completions.create(model="m", messages=HI, stream=True, **options)


@pytest.mark.parametrize("reasoning_field", ["reasoning_content", "reasoning"])
def test_our_own_reply_is_valid_history(server, openai, script, reasoning_field):
    script.say(f"<think>Sum.</think>{CALLS}")
    message = openai.chat.completions.create(model="m", messages=HI, tools=[ADD]).choices[0].message.model_dump()
    message[reasoning_field] = message.pop("reasoning_content")
    result = {
        "role": "tool",
        "tool_call_id": message["tool_calls"][0]["id"],
        "content": [{"type": "text", "text": "3"}],
    }
    assert prompt_of(server, messages=[message, result]) == (
        'assistant:<think>Sum.</think><tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
        '<tool_call>{"name": "add", "arguments": {"a": 2}}</tool_call><|end|>tool:3<|end|>assistant:'
    )


@pytest.mark.parametrize(
    ("arguments", "rendered"),
    [
        ("", {}),
        ('{"a":', {"raw_arguments": '{"a":'}),
        ({"a": 1}, {"a": 1}),
        (r'{"a":"\ud83d"}', {"raw_arguments": r'{"a":"\ud83d"}'}),
    ],
)
def test_past_arguments_always_render_as_a_mapping(server, arguments, rendered):
    message = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    assert json.dumps(rendered) in prompt_of(server, messages=[message])


@pytest.mark.parametrize(("effort", "ending"), [("high", "assistant:high"), ("none", "assistant:<think></think>")])
def test_reasoning_effort_reaches_the_template(server, effort, ending):
    assert prompt_of(server, messages=HI, reasoning_effort=effort).endswith(ending)


def test_a_template_that_knows_no_tools_gets_them_as_text(tiny_llama, script):
    script.say(CALLS)
    with serve_in_process(tiny_llama) as server, OpenAI(base_url=server.openai_url, api_key="none") as client:
        message = client.chat.completions.create(model="m", messages=HI, tools=[ADD]).choices[0].message
        results = [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in message.tool_calls]
        prompt = prompt_of(server, messages=[*HI, message.model_dump(), *results], tools=[ADD])
    assert prompt.startswith("<s>system: ") and json.dumps(ADD) in prompt
    assert f"assistant: {CALLS}<|end|>user: <tool_response>\nok\n</tool_response>\n<tool_response>" in prompt
