"""After each bad request, a bystander's stream has finished unchanged."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.routes import body_for, every_route, streamed, whole
from tests.support.engines import wait_until
from tests.support.servers import strict_json
from tests.support.tiny import VOCAB

BYSTANDER = {"seed": 3, "max_tokens": 40, "ignore_eos": True}
FLOATS = ["temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"]
BAD_SAMPLING = [
    *({"stop_token_ids": [token]} for token in (-1, VOCAB, 2**63)),
    *({"logit_bias": bias} for bias in ({"abc": 1}, {"-1": 1}, {"9999999": 1}, {"1": float("inf")}, [1])),
    *({"json_schema": schema} for schema in ('{"type":"nope"}', '{"$ref":"#/$defs/nowhere"}', "{", "false")),
    *({name: "hot"} for name in FLOATS),
    {"regex": "[a"},
    {"regex": "[^\\s\\S]"},
    {"ebnf": 'start: "Lark"'},
    {"ebnf": "root ::= undefined"},
    {"regex": "a", "ebnf": 'root ::= "a"'},
    {"temperature": -1},
    {"top_p": -0.1},
    {"top_k": -2},
    {"allowed_token_ids": []},
    {"allowed_token_ids": [VOCAB]},
    {"bad_words": ["x"] * 129},
    {"lark": "start: undefined"},
    {"repetition_penalty": 0},
    {"n": 5_000_000},
    {"n": 0},
    {"stop": ["x"] * 33},
    {"stop": [1]},
    {"stop_regex": "(a"},
    {"stop_regex": "a*"},
    {"stop_regex": "(a{9999}){9999}"},
    {"structural_tag": "{}"},
    {"custom_params": {"a": 1}},
]


@pytest.fixture(scope="module")
def undisturbed(server):
    return whole(server, "/generate", **BYSTANDER)


@pytest.fixture(autouse=True)
def bystander(server, undisturbed, forward_hook):
    forward_hook.delay = 0.0005
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(streamed, server, "/generate", **BYSTANDER)
        wait_until(lambda: forward_hook.steps)
        yield
        assert stream.result() == undisturbed


def refusal(server, path, body, status=400):
    response = server.post(path, content=body if isinstance(body, str | bytes) else json.dumps(body))
    assert response.status_code == status, response.text
    error = strict_json(response.text)
    if path.startswith("/v1"):
        assert (error["object"], error["code"], error["message"]) == ("error", status, error["error"]["message"])
    return error["error"]["message"]


@every_route
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_sampling_field_is_named_before_any_header_is_sent(server, path, stream):
    for sampling in BAD_SAMPLING:
        assert next(iter(sampling)) in refusal(server, path, body_for(path, **sampling) | {"stream": stream})


@every_route
@pytest.mark.parametrize("literal", ["NaN", "Infinity", "-Infinity", "1e999"])
def test_a_float_that_is_not_finite_is_refused(server, path, literal):
    for name in FLOATS:
        assert name in refusal(server, path, json.dumps(body_for(path, **{name: "HERE"})).replace('"HERE"', literal))


@every_route
@pytest.mark.parametrize("prompt", [[1, -1], [VOCAB], [2**63], [], [1.5]], ids=str)
def test_a_prompt_outside_the_vocabulary_is_refused(server, path, prompt):
    assert ("prompt" if path == "/v1/completions" else "input_ids") in refusal(server, path, body_for(path, prompt))


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/generate", {"text": "a", "return_logprob": True, "token_ids_logprob": [VOCAB]}, "token_ids_logprob"),
        ("/generate", {"text": "a", "return_logprob": True, "top_logprobs_num": 10**6}, "top_logprobs_num"),
        ("/generate", {"text": "a", "return_logprob": True, "logprob_start_len": 3}, "logprob_start_len"),
        ("/generate", {"text": "a", "logprob_start_len": -2}, "logprob_start_len"),
        ("/generate", {"text": "a", "sampling_params": {"temprature": 1}}, "temprature"),
        ("/generate", {"text": ["a"], "sampling_params": [{"top_p": 7}]}, "sampling_params.0.top_p"),
        ("/generate", {"text": ["a", "b"], "sampling_params": [{}]}, "sampling_params has 1"),
        ("/generate", {"text": ["a", "b"], "sampling_params": [{"n": 1}, {"n": 2}]}, "n must be the same"),
        ("/generate", {"text": ["a", "b"], "sampling_params": {"n": 4000}}, "8000 sequences"),
        ("/generate", {"text": "a", "sampling_params": {"min_new_tokens": 9, "max_new_tokens": 8}}, "min_new_tokens"),
        ("/generate", {"text": "a", "input_ids": [1]}, "not both"),
        ("/generate", {"text": "a", "lora_path": "adapter"}, "lora_path"),
        ("/generate", {"text": "a", "custom_logit_processor": "gASV"}, "custom_logit_processor"),
        ("/generate", "{", "not valid JSON"),
        ("/generate", "[" * 5000, "more than 200 deep"),
        ("/generate", b'{"text": "\xff"}', "not valid JSON"),
        ("/generate", '{"text": "\\ud800"}', "not valid JSON"),
        ("/generate", "[]", "object"),
        ("/v1/completions", {}, "prompt"),
        ("/v1/completions", {"prompt": "a", "max_tokens": -1}, "max_tokens"),
        ("/v1/completions", {"prompt": "a", "seed": 2**64}, "seed"),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("/v1/completions", {"prompt": "a", "best_of": 2}, "best_of"),
        ("/v1/chat/completions", {"messages": []}, "messages"),
        ("/v1/chat/completions", {"messages": [{"role": "king", "content": "a"}]}, "messages.0.role"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ("/v1/chat/completions", {"input_ids": [1], "logprobs": True, "top_logprobs": 10**6}, "top_logprobs"),
        ("/v1/chat/completions", {"input_ids": [1], "response_format": {"type": "json_schema"}}, "json_schema"),
        ("/generate", {"text": "a", "priority": 1}, "--enable-priority-scheduling"),
        ("/v1/chat/completions", {"input_ids": [1], "modalities": ["audio"]}, "modalities"),
        ("/v1/score", {"query": "a", "items": [[1]], "label_token_ids": [1]}, "items"),
        ("/v1/score", {"query": "a", "items": ["b"], "label_token_ids": [VOCAB]}, "label_token_ids"),
        ("/tokenize", {}, "prompt"),
        ("/detokenize", {"tokens": [[1], [-1]]}, "tokens"),
        ("/flush_cache?timeout=soon", {}, "timeout"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_bad_field_is_named(server, path, body, named):
    assert named in refusal(server, path, body)


@pytest.mark.parametrize(
    "extreme",
    [{"top_k": 2**31}, {"top_k": 2**70}, {"temperature": 1e308}, {"temperature": 2e-6}, {"top_p": 1e-300}, {"min_p": 1},
     {"repetition_penalty": 1e-300}, {"repetition_penalty": 1e308, "temperature": 2e-6},
     {"logit_bias": {1: 1e308, 2: -1e308}, "temperature": 2e-6}],
    ids=str,
)  # fmt: skip
def test_an_extreme_but_valid_value_is_served(server, extreme):
    body = body_for("/generate", max_tokens=5, ignore_eos=True, **extreme)
    assert len(server.ask("/generate", **body, return_logprob=True, top_logprobs_num=3)["output_ids"]) == 5


def test_a_deeply_nested_schema_is_served_or_refused(server):
    schema = {"type": "integer"}
    for _ in range(25):
        schema = {"oneOf": [schema, {"type": "array", "items": {"type": "null"}}]}
    body = body_for("/generate", json_schema=json.dumps(schema))
    assert server.post("/generate", json=body).status_code in (200, 400)


def test_a_grammar_that_takes_too_long_is_refused_while_others_are_served(server, monkeypatch):
    whole(server, "/generate", regex="the first compile loads the vocabulary")
    monkeypatch.setattr("headrace.grammar.sandbox.DEADLINE_SECONDS", 1)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(refusal, server, "/generate", body_for("/generate", regex="a?" * 100_000))
        assert whole(server, "/generate", regex="yes")[0] == "yes"
        assert "did not compile within 1 seconds" in slow.result()


def test_a_schema_that_overflows_the_compilers_stack_is_refused(server):
    chain = {f"a{at}": {"type": "object", "properties": {"x": {"$ref": f"#/$defs/a{at + 1}"}}} for at in range(3000)}
    schema = json.dumps({"$defs": chain | {"a3000": {"type": "null"}}, "$ref": "#/$defs/a0"})
    assert "nested" in refusal(server, "/generate", body_for("/generate", json_schema=schema))
    assert whole(server, "/generate", regex="next")[0] == "next"


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"text": "a b " * 500_000}, "maximum context length is 1024"),
        ({"input_ids": [0.5] * 500_000}, "input_ids"),
        ({"input_ids": [True, "5"]}, "input_ids"),
        ({"text": "a", "sampling_params": {"logit_bias": dict.fromkeys(range(5000), 1)}}, "logit_bias"),
        ({"text": "a", "sampling_params": {"n": 4000, "regex": "a" * 100_000}}, "Split it"),
        (
            {
                "text": "a" * 800,
                "return_logprob": True,
                "logprob_start_len": 0,
                "token_ids_logprob": [1] * 4096,
                "sampling_params": {"n": 9},
            },
            "logprobs",
        ),
        ({"text": "a" * 800, "return_hidden_states": True, "sampling_params": {"n": 999}}, "return_hidden_states"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_that_would_take_too_much_memory_is_refused(server, body, named):
    assert named in refusal(server, "/generate", body)


def test_a_stop_regex_that_backtracks_without_end_fails_only_its_request(server):
    body = body_for("/generate", regex="a{60}!", stop_regex=r"(a|aa)+\1(?<!a)b")
    assert "stop_regex takes too long" in refusal(server, "/generate", body)


def test_a_fault_in_reading_one_output_fails_only_that_request(server, monkeypatch):
    monkeypatch.setattr("headrace.frontend.parsers.OutputParser.push", None)
    assert "could not be read" in refusal(server, "/v1/chat/completions", body_for("/v1/chat/completions"), 500)
