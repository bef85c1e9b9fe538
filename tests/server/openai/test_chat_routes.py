"""Every route that takes a conversation renders it in the same way, and fails in the same way."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from tests.server.agents.support import requests_made
from tests.support.servers import serve_in_process
from tests.support.tiny import BOS

GENERATING = ["/v1/chat/completions", "/v1/responses", "/v1/messages"]
ROUTES = [*GENERATING, "/v1/messages/count_tokens", "/tokenize"]
HI = [{"role": "user", "content": "hi"}]
# As Qwen3's does, it leaves out a role that it does not know.
TEMPLATE = """\
{{ bos_token }}{{ tools or "" }}{% for message in messages if message.role in ("system", "user", "assistant", "tool") %}
{% if mood %}{{ raise_exception("Moods are not supported") }}{% endif %}
{% if pries %}{{ "".__class__.__mro__ }}{% endif %}
{{ message.role }}: CONTENT<|end|>{% endfor %}assistant:"""
STYLES = {
    "strings": "{{ '' + message.content }}",
    "parts": "{% for part in message.content %}{{ part.text }}{% endfor %}",
}


def body_for(path, messages, **fields):
    name, limit = ("input", "max_output_tokens") if path == "/v1/responses" else ("messages", "max_tokens")
    return {name: messages, limit: 1, **fields}


def refusal(server, path, messages, **fields):
    response = server.post(path, json=body_for(path, messages, **fields))
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


@pytest.fixture(scope="module", params=STYLES)
def server(request, tiny_llama, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "template.jinja"
    template.write_text(TEMPLATE.replace("CONTENT", STYLES[request.param]))
    with serve_in_process(tiny_llama, chat_template=template) as client:
        yield client


@pytest.fixture(scope="module")
def reference(tiny_llama):
    tokenizer, template = AutoTokenizer.from_pretrained(tiny_llama), TEMPLATE.replace("CONTENT", STYLES["strings"])
    return lambda messages: tokenizer.apply_chat_template(messages, chat_template=template)["input_ids"]


def test_each_route_gives_the_ids_of_transformers_with_one_bos(server, reference):
    expected = reference(HI)
    with requests_made() as requests:
        replies = {path: server.ask(path, **body_for(path, HI)) for path in ROUTES}
    assert [list(request.prompt) for request in requests] == [expected] * len(GENERATING)
    assert replies["/tokenize"]["tokens"] == expected and expected.count(BOS) == 1
    assert replies["/v1/messages/count_tokens"]["input_tokens"] == len(expected)


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
@pytest.mark.parametrize("content", ["hi", [{"type": "text", "text": "hi"}]], ids=["string", "parts"])
def test_content_renders_alike_as_a_string_and_as_parts_in_each_role(server, reference, role, content):
    plain = {"role": role.replace("developer", "system"), "content": "hi"}
    assert server.ask("/tokenize", messages=[{"role": role, "content": content}, *HI])["tokens"] == reference(
        [plain, *HI]
    )


@pytest.mark.parametrize("fields", [{}, {"content": None}, {"content": None, "tool_calls": []}], ids=str)
def test_an_assistant_turn_without_content_renders_as_empty(server, reference, fields):
    tokens = server.ask("/tokenize", messages=[*HI, {"role": "assistant", **fields}, *HI])["tokens"]
    assert tokens == reference([*HI, {"role": "assistant", "content": ""}, *HI])


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"mood": "calm"}, "The chat template refused these messages: Moods are not supported"),
        ({"pries": True}, "unsafe"),
        ({"chat_template": "x"}, "cannot set chat_template"),
    ],
    ids=["a refused variable", "outside the sandbox", "another template"],
)
def test_what_the_template_cannot_render_is_a_400_with_the_reason(server, path, variables, reason):
    assert reason in refusal(server, path, HI, chat_template_kwargs=variables)


def test_a_chat_with_a_base_model_is_a_400_with_the_way_out(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    with serve_in_process(folder) as server:
        assert all("--chat-template" in refusal(server, path, HI) for path in ROUTES)


def test_the_stops_of_a_json_template_end_a_chat(tiny_llama, tmp_path, script):
    roles = {"system": "", "user": "Q", "assistant": "A", "sep_style": "ADD_COLON_SINGLE"}
    (tmp_path / "mine.json").write_text(json.dumps(roles | {"stop_str": ["\nQ:", "<|end|>"]}))
    with serve_in_process(tiny_llama, chat_template=tmp_path / "mine.json") as server:
        for said in ("Yes\nQ: More", "Yes<|end|>More"):
            script.say(said)
            [choice] = server.ask("/v1/chat/completions", messages=HI, max_tokens=20)["choices"]
            assert (choice["message"]["content"], choice["finish_reason"]) == ("Yes", "stop")
