"""--preferred-sampling-params and --default-chat-template-kwargs. The reference is a server without them."""

import json
import shutil

import pytest

from headrace import StartupError
from tests.support.engines import open_engine
from tests.support.pooling import save_pooling
from tests.support.rotation import slow_when
from tests.support.servers import serve_in_process
from tests.support.tiny import VOCAB, byte_tokenizer, edit_json

SHARED = {"temperature": 1.7, "top_k": 9, "logit_bias": {"97": 3}, "ignore_eos": True, "stop": "never"}
PREFERRED = SHARED | {"sampling_seed": 5, "max_new_tokens": 200, "min_new_tokens": 20}
VARIABLES = {"tone": "dry", "enable_thinking": False, "reasoning_effort": "low"}
TEMPLATE = "{{ tone + '' if tone is defined }}|{{ enable_thinking }}|{{ reasoning_effort }}|{{ messages[0].content }}"
HELLO = [{"role": "user", "content": "Hello"}]
PROMPTS = {
    "/v1/completions": {"prompt": "Hello"},
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 200},
}
BUDGETS = {"/v1/responses": "max_output_tokens"}


@pytest.fixture(scope="module")
def folder(tiny_llama, tmp_path_factory):
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("defaults") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    edit_json(folder / "generation_config.json", top_k=1, repetition_penalty=1.5)
    return folder


@pytest.fixture(scope="module")
def plain(folder):
    with serve_in_process(folder) as client:
        yield client


@pytest.fixture(scope="module")
def opinionated(folder):
    flags = {"preferred_sampling_params": json.dumps(PREFERRED), "default_chat_template_kwargs": json.dumps(VARIABLES)}
    with serve_in_process(folder, **flags) as client:
        yield client


def text_of(server, path, **body):
    reply = server.ask(path, **PROMPTS[path] | body)
    if "choices" not in reply:
        return (reply["output"][0] if "output" in reply else reply)["content"][0]["text"]
    return reply["choices"][0].get("text") or reply["choices"][0]["message"]["content"]


@slow_when(lambda path, own: own and path != "/v1/chat/completions")
@pytest.mark.parametrize("path", PROMPTS)
@pytest.mark.parametrize("own", [{}, {"temperature": 0}, {"seed": 6, "top_k": -1, "logit_bias": {}}], ids=str)
def test_a_route_takes_the_preferred_values_where_the_request_is_silent(plain, opinionated, path, own):
    variables = {"chat_template_kwargs": VARIABLES}
    explicit = SHARED | {"seed": 5, BUDGETS.get(path, "max_tokens"): 200} | own
    assert text_of(opinionated, path, **variables, **own) == text_of(plain, path, **variables, **explicit)


def test_each_prompt_of_a_batch_lays_its_own_values_over_the_preferred(plain, folder, opinionated):
    own = [{}, {"temperature": 0, "top_k": None}, {"max_new_tokens": 30}, {"min_new_tokens": 150}]
    explicit = [PREFERRED | {name: value for name, value in each.items() if value is not None} for each in own]
    expected = [each["output_ids"] for each in plain.ask("/generate", text=["a"] * 4, sampling_params=explicit)]
    assert list(map(len, expected)) == [200, 200, 30, 200]
    served = opinionated.ask("/generate", text=["a"] * 4, sampling_params=own)
    assert [each["output_ids"] for each in served] == expected
    with open_engine(folder, preferred_sampling_params=PREFERRED) as engine:
        assert [each["output_ids"] for each in engine.generate(["a"] * 4, own)] == expected
        assert engine.generate("a")["output_ids"] == expected[0]


def test_a_preferred_least_length_gives_way_to_the_requests_limit(opinionated):
    assert opinionated.ask("/v1/completions", prompt="a", max_tokens=3)["usage"]["completion_tokens"] == 3
    refusal = opinionated.post("/v1/completions", json={"prompt": "a", "min_tokens": 201})
    assert refusal.status_code == 400 and "is 201, but only 200" in refusal.text


def test_scores_are_not_touched(plain, opinionated):
    body = {"query": "a", "items": ["b", "c"], "label_token_ids": [97, 98]}
    assert opinionated.ask("/v1/score", **body)["scores"] == plain.ask("/v1/score", **body)["scores"]


def test_model_info_shows_what_is_preferred(plain, opinionated):
    shown = [server.get("/model_info").json()["preferred_sampling_params"] for server in (plain, opinionated)]
    assert shown == [None, PREFERRED]


@pytest.mark.parametrize(
    ("own", "prompt"),
    [
        ({}, "dry|False|low|Hello"),
        ({"chat_template_kwargs": {"tone": "warm"}}, "warm|False|low|Hello"),
        ({"reasoning_effort": "high"}, "dry|True|high|Hello"),
        ({"reasoning_effort": "none"}, "dry|False||Hello"),
        ({"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}, "dry|False|high|Hello"),
    ],
)
def test_a_chats_own_variables_lie_over_the_defaults(opinionated, own, prompt):
    expected = byte_tokenizer().encode(prompt, add_special_tokens=False)
    reply = opinionated.ask("/v1/chat/completions", messages=HELLO, max_tokens=1, return_token_ids=True, **own)
    assert reply["choices"][0]["prompt_token_ids"] == expected
    assert opinionated.ask("/tokenize", messages=HELLO, **own)["tokens"] == expected


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"temprature": 1}, "temprature: there is no such field"),
        ({"top_p": 2}, "top_p"),
        ({"n": 2}, "Only a request can set n"),
        ({"regex": "a"}, "Only a request can set regex"),
        ({"logit_bias": {str(VOCAB): 1}}, "outside the vocabulary"),
        ({"stop_token_ids": [-1]}, "outside the vocabulary"),
        ({"stop_regex": "(a"}, "stop_regex is not valid"),
        ({"min_new_tokens": 9, "max_new_tokens": 8}, "min_new_tokens is 9"),
        ("[1]", "object"),
        ("{", "object"),
    ],
    ids=str,
)
def test_a_bad_preference_stops_the_start(folder, given, named):
    with pytest.raises(StartupError, match=f"--preferred-sampling-params.*{named}"):
        open_engine(folder, preferred_sampling_params=given)


@pytest.mark.parametrize(("given", "named"), [({"messages": []}, "cannot set messages"), ({"tone": 1}, "refused")])
def test_a_bad_default_variable_stops_the_start(folder, given, named):
    with pytest.raises(StartupError, match=f"--default-chat-template-kwargs.*{named}"):
        open_engine(folder, default_chat_template_kwargs=given)


def test_a_default_that_could_have_no_effect_stops_the_start(tmp_path):
    save_pooling(tmp_path, "bert")
    with pytest.raises(StartupError, match="generates no text"):
        open_engine(tmp_path, preferred_sampling_params={"top_k": 3})
    with pytest.raises(StartupError, match="no chat template"):
        open_engine(tmp_path, default_chat_template_kwargs={"tone": "dry"})
