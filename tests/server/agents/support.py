"""What the tests of /v1/responses and /v1/messages share."""

from contextlib import contextmanager

import pytest
from pydantic import BaseModel

from headrace.errors import RequestError
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.tokenizer.detokenizer import Detokenizer
from tests.support.servers import serve_in_process, strict_json

# It shows all that a request can tell a template, and is as strict about system messages as the strictest real ones.
TEMPLATE = """\
{% for tool in tools or [] %}{{ tool.function | tojson(sort_keys=true) }}{% endfor %}
{% for message in messages %}
{% if message.role == "system" and not loop.first %}{{ raise_exception("The system message comes first.") }}{% endif %}
{{ message.role }}{{ message.tool_call_id }}: \
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}\
{% for call in message.tool_calls %}<tool_call>{{ call.id }} {{ call.function | tojson }}</tool_call>{% endfor %}<|end|>
{% endfor %}
{% if add_generation_prompt %}assistant ({{ reasoning_effort }}): {{ opening }}{% endif %}"""
CONTEXT = 1024
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CHAT_WEATHER = {"type": "function", "function": {"name": "weather", "description": "Today's.", "parameters": CITY}}


class Verdict(BaseModel):
    guilty: bool


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


TWO_CALLS = "<think>hm</think>Looking." + call("weather", '{"city": "Oslo"}') + call("weather", '{"city": "界"}')
REFUSAL = "<think>hm</think>No."


def chat_call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


@contextmanager
def serve_for_agents(model, folder, **flags):
    template = folder / "template.jinja"
    template.write_text(TEMPLATE)
    parsers = {"reasoning_parser": "qwen3", "tool_call_parser": "hermes"}
    with serve_in_process(model, chat_template=str(template), **parsers, **flags) as client:
        yield client


@contextmanager
def requests_made():
    """Collects the internal requests that the routes make."""
    requests = []
    original = InputProcessor.process_inputs
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            InputProcessor, original.__name__, lambda self, made: requests.extend(made) or original(self, made)
        )
        yield requests


@contextmanager
def same_request_as_chat(server, **chat):
    """The last request made in the block must be the one that this chat completion makes."""
    with requests_made() as requests:
        server.ask("/v1/chat/completions", **chat)
        yield
    expected, *_, made = requests
    prompts = server.ask("/detokenize", tokens=[made.prompt, expected.prompt], skip_special_tokens=False)["text"]
    assert prompts[0] == prompts[1]
    assert (made.sampling, made.cache_partition) == (expected.sampling, expected.cache_partition)


def fail_from_now_on(monkeypatch):
    def fail(detokenizer, token):
        raise RequestError("It is on fire.", 500)

    monkeypatch.setattr(Detokenizer, "push", fail)


def named_events(server, path, **body):
    response = server.post(path, json=body | {"stream": True})
    assert response.status_code == 200, response.text
    *frames, rest = response.text.split("\n\n")
    names, events = zip(*(frame.split("\ndata: ") for frame in frames), strict=True)
    events = [strict_json(event) for event in events]
    assert rest == "" and list(names) == [f"event: {event['type']}" for event in events]
    return events
