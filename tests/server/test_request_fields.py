"""No field of OpenAI's or vLLM's requests is ignored, and none is refused for a harmless value."""

import json
from itertools import product

import pytest
import torch
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import ChatCompletionStreamOptionsParam
from openai.types.chat import completion_create_params as chat_create_params
from transformers import AutoTokenizer

from headrace.errors import RequestError
from headrace.frontend.protocol.fields import parse
from headrace.server.openai.common import StreamOptions
from tests.server.agents.support import serve_for_agents
from tests.server.routes import body_for, every_route, streamed, whole
from tests.server.samples import HELLO, LEAST
from tests.support.request_fields import BODIES, ignored, refused
from tests.support.tiny import BOS, random_model

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
PROMPT = [5, 6, 7]
LETTERS = list(b"abc")
BOOLEAN = {"type": "boolean"}
TAG = {"structures": [{"begin": "<a>", "schema": BOOLEAN, "end": "</a>"}], "triggers": ["<a"]}

openai_routes = pytest.mark.parametrize("path", [COMPLETE, CHAT])


@pytest.fixture(scope="module")
def thinker(tiny_llama, tmp_path_factory):
    with serve_for_agents(tiny_llama, tmp_path_factory.mktemp("thinker")) as client:
        yield client


@pytest.mark.parametrize(
    ("kind", "theirs"),
    [
        (BODIES[COMPLETE], completion_create_params.CompletionCreateParamsStreaming),
        (BODIES[CHAT], chat_create_params.CompletionCreateParamsStreaming),
        (BODIES["/v1/embeddings"], embedding_create_params.EmbeddingCreateParams),
        (StreamOptions, ChatCompletionStreamOptionsParam),
    ],
)
def test_no_field_of_openais_request_is_ignored(kind, theirs):
    assert theirs.__annotations__ and not ignored(kind, theirs.__annotations__)


@pytest.mark.parametrize("path", LEAST)
def test_an_unsupported_field_is_refused_by_name_unless_it_is_null(path):
    for name in refused(BODIES[path]):
        parse(BODIES[path], LEAST[path] | {name: None})
        with pytest.raises(RequestError, match=f"{name} is not supported"):
            parse(BODIES[path], LEAST[path] | {name: 7})


@pytest.mark.parametrize(
    ("path", "name", "default", "other"),
    [
        ("/generate", "watermark", {"enabled": False}, {"enabled": True}),
        ("/generate", "return_sampling_mask", [False], [True]),
        ("/generate", "require_reasoning", False, True),
        ("/generate", "bidir_prefix_len", -1, 0),
        ("/generate", "token_indices_to_pool", [], [0]),
        (COMPLETE, "prompt_logprobs", None, 0),
        (COMPLETE, "guided_whitespace_pattern", None, ""),
        (CHAT, "web_search_options", None, {}),
        (CHAT, "function_call", "none", {"name": "f"}),
        (CHAT, "add_special_tokens", False, True),
        ("/v1/score", "return_token_logprobs", False, True),
        ("/v1/embeddings", "add_special_tokens", True, False),
        ("/v1/embeddings", "embed_dtype", "float32", "float16"),
        ("/tokenize", "return_token_strs", False, True),
    ],
)
def test_an_unsupported_field_passes_only_at_its_default_whether_that_is_true_or_false(path, name, default, other):
    parse(BODIES[path], LEAST[path] | {name: default})
    with pytest.raises(RequestError, match=f"{name} is not supported"):
        parse(BODIES[path], LEAST[path] | {name: other})


@openai_routes
def test_a_harmless_value_changes_nothing(server, path):
    harmless = [
        {"top_k": 0, "stop": "", "stop_token_ids": [], "logit_bias": {}, "user": "", "model": "", "best_of": 1},
        {"stop": [], "bad_words": [""], "structured_outputs": {}, "guided_json": "", "thinking_token_budget": -1},
        {"tools": [], "prediction": {"type": "content", "content": "a"}, "response_format": {"type": "text"}},
    ]
    plain = {"seed": 2**64 - 2, "max_tokens": 8}
    assert {whole(server, path, **plain, **each) for each in harmless} == {whole(server, path, **plain)}


def test_a_seed_of_minus_one_is_no_seed_as_in_vllm(server):
    assert len({whole(server, COMPLETE, seed=-1, max_tokens=16, ignore_eos=True) for _ in range(2)}) == 2


@pytest.mark.parametrize(
    ("key", "value", "texts"),
    [
        ("json", BOOLEAN, {"true", "false"}),
        ("json", json.dumps(BOOLEAN), {"true", "false"}),
        ("regex", "ab?c", {"abc", "ac"}),
        ("choice", ["a.*", "a.* (b|c)\n", "界/\\ <#&~-\t\"'"], None),
        ("grammar", '# one rule\nroot ::= "x" | "y"', {"x", "y"}),
        ("grammar", 'start: "x" | "::="', {"x", "::="}),
    ],
)
def test_vllms_structured_outputs_hold_under_both_of_their_names(server, key, value, texts):
    seen = set()
    for path, fields in [(CHAT, {"structured_outputs": {key: value}}), (COMPLETE, {f"guided_{key}": value})]:
        reply = server.ask(path, **body_for(path, seed=0, temperature=100, n=16, **fields))
        seen |= {each.get("text") or each["message"]["content"] for each in reply["choices"]}
    assert seen == set(texts or value)


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"structured_outputs": {"json_object": True}}, "{"),
        ({"structured_outputs": {"structural_tag": json.dumps(TAG)}, "allowed_token_ids": [120]}, "x"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "any"}}}, "{"),
        ({"response_format": {"type": "json_object", "schema": {"const": 7}}}, "7"),
        ({"response_format": {"type": "json_schema", "schema": {"const": 7}}, "guided_json": {"const": 7}}, "7"),
    ],
)
def test_other_names_of_a_grammar_hold(server, fields, start):
    assert whole(server, COMPLETE, max_tokens=1, **fields)[0] == start


def test_two_grammars_are_refused_by_the_callers_names(server):
    response = server.post(COMPLETE, json=body_for(COMPLETE, guided_choice=["a"], structured_outputs={"regex": "b"}))
    assert response.status_code == 400 and "guided_choice and structured_outputs.regex" in response.text


def greedy_of_transformers(**options):
    prompt = torch.tensor([PROMPT])
    only_letters = {"prefix_allowed_tokens_fn": lambda *_: LETTERS, "do_sample": False, "max_new_tokens": 16}
    return bytes(random_model().generate(prompt, **only_letters, **options)[0, len(PROMPT) :].tolist()).decode()


@every_route
def test_allowed_token_ids_and_bad_words_give_the_text_of_transformers(server, path):
    request = {"prompt": PROMPT, "max_tokens": 16, "temperature": 0, "allowed_token_ids": LETTERS}
    free = greedy_of_transformers()
    assert whole(server, path, **request)[0] == free
    for words in ([free[0]], [free[:2], free[3:6]]):
        expected = greedy_of_transformers(bad_words_ids=[list(word.encode()) for word in words])
        assert whole(server, path, **request, bad_words=words)[0] == expected != free


def test_those_fields_go_with_a_processor_that_the_request_names(server):
    named = {"custom_logit_processor": "banned_tokens", "custom_params": {"token_ids": [97]}}
    assert whole(server, COMPLETE, max_tokens=4, allowed_token_ids=LETTERS, bad_words=["b"], **named)[0] == "cccc"


@pytest.mark.parametrize(
    "budget",
    [
        {"max_thinking_tokens": 3},
        {"thinking_token_budget": 3},
        {"thinking": {"budget_tokens": 3}},
        {"reasoning": {"max_tokens": 3}},
    ],
    ids=str,
)
def test_a_thinking_budget_closes_the_reasoning(thinker, budget):
    request = {"chat_template_kwargs": {"opening": "<think>"}, "allowed_token_ids": [120], **budget}
    message = thinker.ask(CHAT, **body_for(CHAT, max_tokens=13, **request))["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("xxx", "xxx")  # the closing tag is 7 tokens
    hidden = body_for(CHAT, max_tokens=13, include_reasoning=False, **request)
    assert thinker.ask(CHAT, **hidden)["choices"][0]["message"] == message | {"reasoning_content": None}
    assert not any(event["choices"][0]["delta"]["reasoning_content"] for event in thinker.events(CHAT, **hidden))


def test_generate_takes_the_budget_beside_sampling_params(thinker):
    body = body_for("/generate", "<think>", 11, allowed_token_ids=[120])
    assert thinker.ask("/generate", **body, max_thinking_tokens=2)["text"] == "xx</think>xx"


@openai_routes
def test_vllms_names_for_what_sglang_also_has_are_honoured(server, path):
    assert streamed(server, path, regex="abcd", stop="c", include_stop_str_in_output=True)[0] == "abc"
    assert server.ask(path, **LEAST[path], request_id="mine")["id"] == "mine"


def test_a_score_keeps_to_the_cache_of_its_salt(server):
    prompt = list(range(50, 90))
    server.ask("/v1/score", query=prompt, items=[[1]], label_token_ids=[1], cache_salt="secret")
    usages = [server.ask(COMPLETE, prompt=prompt, max_tokens=1, cache_salt=salt)["usage"] for salt in ("", "secret")]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 32]


def test_a_completion_can_go_without_the_tokenizers_special_tokens(server):
    for adds, expected in [(True, [BOS, 97]), (False, [97])]:
        reply = server.ask(COMPLETE, **LEAST[COMPLETE], add_special_tokens=adds, return_token_ids=True)
        assert reply["choices"][0]["prompt_token_ids"] == expected


@pytest.mark.parametrize("path", [COMPLETE, CHAT, "/v1/responses"])
def test_truncate_prompt_tokens_passes_while_it_would_cut_nothing(server, path):
    bodies = (body_for(path, "abc", 1, truncate_prompt_tokens=most) for most in (-1, 99, 2))
    assert [server.post(path, json=body).status_code for body in bodies] == [200, 200, 400]


def test_tokenize_gives_the_ids_of_transformers_for_each_option(server, tiny_llama):
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    for prompts, adds in product((True, False), repeat=2):
        text = tokenizer.apply_chat_template(HELLO, add_generation_prompt=prompts, tokenize=False)
        reply = server.ask("/tokenize", messages=HELLO, add_generation_prompt=prompts, add_special_tokens=adds)
        assert reply["tokens"] == tokenizer.encode(text, add_special_tokens=adds)


def test_only_a_strict_schema_is_refused_for_what_no_grammar_enforces(server):
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    for strict, status in [(False, 200), (True, 400)]:
        response_format = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
        assert (
            server.post(CHAT, json=body_for(CHAT, max_tokens=1, response_format=response_format)).status_code == status
        )


def test_the_details_of_cached_tokens_are_where_sglangs_benchmark_reads_them(server):
    body = body_for(COMPLETE, list(range(40)), 1, return_cached_tokens_details=True)
    server.ask(COMPLETE, **body)
    expected = {"cached_tokens_details": {"device": 32, "host": 0}}
    assert server.ask(COMPLETE, **body)["sglext"] == server.events(COMPLETE, **body)[-1]["sglext"] == expected


def test_a_model_may_have_any_name_while_there_is_only_one_but_cannot_name_an_adapter(server):
    assert server.ask(COMPLETE, **LEAST[COMPLETE], model="llama3:8b")["model"] == "llama3:8b"
    response = server.post(COMPLETE, json=LEAST[COMPLETE] | {"model": "org/tiny:sql"})
    assert response.status_code == 404 and "--enable-lora" in response.text
