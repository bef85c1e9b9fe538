"""What a grammar cannot enforce of a response's schema is checked in the finished reply."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from headrace.processes.child import ChildProcess
from tests.server.agents.support import CHAT_WEATHER, call, serve_for_agents

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
SET = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
ROUTES = ["/generate", "/v1/completions", CHAT, "/v1/responses", "/v1/messages"]


@pytest.fixture(scope="module")
def server(tiny_llama, tmp_path_factory):
    with serve_for_agents(tiny_llama, tmp_path_factory.mktemp("template")) as client:
        yield client


def post(server, schema, path=CHAT, strict=False, **fields):
    named = {"name": "x", "schema": schema, "strict": strict}
    response_format = {"type": "json_schema", "json_schema": named}
    output_config = {"format": {"type": "json_schema", "schema": schema}}
    body = {
        "/generate": {"text": "a", "sampling_params": {"json_schema": json.dumps(schema)}},
        "/v1/completions": {"prompt": "a", "response_format": response_format, "max_tokens": 200},
        CHAT: {"messages": HI, "response_format": response_format, "max_tokens": 200},
        "/v1/responses": {"input": "a", "text": {"format": {"type": "json_schema", **named}}},
        "/v1/messages": {"model": "m", "messages": HI, "max_tokens": 200, "output_config": output_config},
    }[path]
    return server.post(path, json=body | fields)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ROUTES)
def test_an_invalid_reply_is_an_error_and_never_a_success(server, script, forward_hook, path, stream):
    successes = ['"finish_reason":"stop"', '"type":"stop"', '"status":"completed"', '"stop_reason":"end_turn"']
    forward_hook.delay = 0.001
    script.say("[1, 2, 3]")
    valid = post(server, SET, path, stream=stream)
    assert valid.status_code == 200 and any(each in valid.text for each in successes)

    script.say("[1, 2, 1]")
    invalid = post(server, SET, path, stream=stream)
    assert stream or invalid.status_code == 400
    assert "non-unique" in invalid.text and not any(each in invalid.text for each in successes)


def test_a_value_in_two_branches_of_one_of_is_an_error(server, script):
    schema = {"oneOf": [{"type": "integer", "maximum": 5}, {"type": "integer", "minimum": 3}]}
    for said, status in (("2", 200), ("4", 400), ("6", 200)):
        script.say(said)
        assert post(server, schema, n=2).status_code == status


@pytest.mark.parametrize(
    "dialect",
    [{"description": None}, {"$schema": "urn:our-own"}, {"items": [{"minimum": 0, "exclusiveMinimum": True}]}],
)
def test_a_schema_is_checked_whatever_its_dialect(server, script, dialect):
    for said, status in (("[1, 2]", 200), ("[1, 1]", 400)):
        script.say(said)
        assert post(server, SET | dialect).status_code == status


@pytest.mark.parametrize("separate", [True, False])
def test_only_the_answer_is_checked(server, script, separate):
    script.say("<think>[1, 1]</think>\n\n[1, 2]")
    assert post(server, SET, separate_reasoning=separate).json()["choices"][0]["message"]["content"].endswith("[1, 2]")
    script.say("<think>[1, 2]</think>\n\n[1, 1]")
    assert "non-unique" in post(server, SET, separate_reasoning=separate).text


def test_a_call_and_a_reply_that_is_cut_off_are_not_checked(server, script):
    script.say(call("weather", '{"city": "Oslo"}'))
    assert post(server, SET, tools=[CHAT_WEATHER]).json()["choices"][0]["finish_reason"] == "tool_calls"
    script.say("[1, 1]")
    assert post(server, SET, max_tokens=5).json()["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("path", [CHAT, "/v1/responses"])
def test_strict_refuses_what_only_a_check_could_catch(server, script, path):
    script.say("[1, 2]")
    refused = post(server, SET, path, strict=True)
    assert refused.status_code == 400 and "uniqueItems at #" in refused.text
    assert post(server, {"type": "array", "items": {"format": "uri-reference"}}, path, strict=True).status_code == 200


def test_a_model_that_would_invent_a_key_cannot(server, script):
    script.say('{"a": 1, "b": 2}')
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    assert json.loads(post(server, schema).json()["choices"][0]["message"]["content"]) == {"a": 1}


def test_a_reference_opens_no_connection_and_no_file(server, tmp_path):
    (file := tmp_path / "schema.json").write_text('{"type": "integer"}')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"
        for reference in (url, file.as_uri(), "#/$defs/missing"):
            refused = post(server, {"$ref": reference}, stream=True)
            assert refused.status_code == 400 and "json_schema cannot be used" in refused.text
        post(server, SET | {"$schema": url}, max_tokens=1)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_schema_that_validates_for_ever_fails_only_its_request(server, script, monkeypatch):
    monkeypatch.setattr("headrace.frontend.schemas.responses.DEADLINE_SECONDS", 0.5)
    doubling = {str(at): {"allOf": [{"$ref": f"#/$defs/{at + 1}"}] * 2} for at in range(60)}
    endless = {"not": {"not": {"$ref": "#/$defs/0"}}, "$defs": doubling | {"60": {"minItems": 1}}}
    script.say("[1, 2]")
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(post, server, endless)
        assert post(server, SET).status_code == 200
        assert "took over 0.5 seconds" in slow.result().text


@pytest.mark.parametrize(("kills", "status"), [(1, 200), (2, 503)])
def test_a_killed_sandbox_does_not_mark_a_grammar_invalid(server, script, monkeypatch, kills, status):
    send, killed = ChildProcess.send, []

    def kill_and_send(sandbox, message):
        if type(message) is tuple and len(killed) < kills:  # a question, and not the vocabulary
            killed.append(sandbox)
            sandbox.process.kill()
        send(sandbox, message)

    monkeypatch.setattr(ChildProcess, "send", kill_and_send)
    script.say(str(kills))
    assert [post(server, {"const": kills}).status_code for _ in range(2)] == [status, 200]
    assert len(killed) == kills
