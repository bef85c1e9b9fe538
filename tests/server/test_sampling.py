"""Sampling fields and logprobs, as they arrive over HTTP: with and without drafts, alone and batched."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
from transformers import AutoTokenizer

from tests.server.agents.support import requests_made
from tests.server.routes import body_for
from tests.soak.answers import read_answer
from tests.soak.questions import AGENT_ROUTES, COMPLETE, FEW_TOKENS, GENERATE, ROUTES, SCHEMA
from tests.support.engines import wait_until
from tests.support.servers import serve_in_process, strict_json
from tests.support.tiny import VOCAB, likeliest_continuation, random_ids, random_model

FLOATS = ["temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"]
LETTERS = {str(token): 20 for token in b"abcdefgh"}  # so that the text tells which tokens were drawn
EXTREMES = [
    {},
    {"frequency_penalty": 2},
    {"frequency_penalty": -2},
    {"presence_penalty": 2},
    {"presence_penalty": -2},
    {"repetition_penalty": 2},
    {"repetition_penalty": 5},
    {"repetition_penalty": 0.01},
    {"logit_bias": LETTERS | {"122": 100}},
    {"temperature": 2, "top_k": 1},
    {"temperature": 2, "top_p": 1e-6},
    {"temperature": 2, "top_p": 0},
    {"temperature": 2, "min_p": 1},
]


@pytest.fixture(scope="module")
def drafting(tiny_llama):
    with serve_in_process(tiny_llama, speculative_algorithm="NGRAM", chunked_prefill_size=23) as client:
        yield client


def answer(server, path, body):
    response = server.post(path, json=body)
    assert response.status_code == 200, response.text
    return read_answer(path, response.content, body.get("stream"))


def in_one_batch(server, forward_hook, questions):
    """No step runs until the server has read them all."""
    with ThreadPoolExecutor(len(questions)) as threads, requests_made() as requests:
        forward_hook.open.clear()
        try:
            answers = [threads.submit(answer, server, *question) for question in questions]
            wait_until(lambda: len(requests) == len(questions) or any(each.done() for each in answers))
        finally:
            forward_hook.open.set()
        return [each.result() for each in answers]


@pytest.fixture(scope="module")
def prompt(tiny_llama):
    """The ids of what a chat of one "a" renders."""
    messages, tokenizer = [{"role": "user", "content": "a"}], AutoTokenizer.from_pretrained(tiny_llama)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("extreme", EXTREMES, ids=lambda extreme: str(extreme)[-45:])
def test_a_field_at_its_extreme_acts_on_every_route_as_it_is_defined(server, drafting, prompt, extreme):
    model, sampling = random_model(), {"temperature": 0, "logit_bias": LETTERS} | extreme
    expected = bytes(likeliest_continuation(model, prompt, 12, sampling)).decode()
    for asked, path in product((server, drafting), ROUTES + AGENT_ROUTES):
        [choice] = answer(asked, path, body_for(path, "a" if path in AGENT_ROUTES else prompt, 12, **sampling))
        assert choice.text == expected, path


def test_equal_seeds_agree_on_every_route_alone_and_under_load(server, forward_hook):
    questions = [
        (path, body_for(path, seed=seed, max_tokens=12, temperature=1, logit_bias=LETTERS))
        for path in ROUTES + AGENT_ROUTES
        for seed in (1, 1, 2)
    ]
    alone = [answer(server, *question) for question in questions]
    assert all(first == again != other for first, again, other in zip(*[iter(alone)] * 3, strict=True))
    assert in_one_batch(server, forward_hook, questions) == alone


def test_a_greedy_request_has_the_same_bits_cold_warm_batched_and_in_chunks(server, drafting, forward_hook):
    own, *others = (
        (COMPLETE, body_for(COMPLETE, random_ids(70 + seed, seed), 16, temperature=0, logprobs=3)) for seed in range(16)
    )
    cold, warm = (answer(server, *own) for _ in range(2))
    assert server.post("/flush_cache?timeout=30").is_success
    assert cold == warm == in_one_batch(server, forward_hook, [own, *others])[0] == answer(drafting, *own)


def test_requests_with_different_logprob_options_leave_each_other_alone(server, forward_hook):
    plain = {"prompt": "one two", "max_tokens": 12, "seed": 1}
    questions = [
        (COMPLETE, body_for(COMPLETE, **plain)),
        (COMPLETE, body_for(COMPLETE, **plain, logprobs=5)),
        (COMPLETE, body_for(COMPLETE, **plain, logprobs=1, echo=True)),
        (GENERATE, body_for(GENERATE, **plain) | {"return_logprob": True, "token_ids_logprob": [1, 97]}),
        (COMPLETE, body_for(COMPLETE, **plain, logit_bias=FEW_TOKENS)),
        (COMPLETE, body_for(COMPLETE, **plain, logprobs=2, regex="[ab]{20}")),
    ]
    alone = [answer(server, *question) for question in questions]
    assert in_one_batch(server, forward_hook, questions) == alone


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"temperature": 0.01, "top_p": 0.3}, {"regex": "a{9}"}], ids=str)
def test_no_logprob_is_below_the_floor_however_few_tokens_are_left(server, narrowing, stream):
    body = body_for(COMPLETE, "one two", 4, 1, echo=True, logprobs=5, ignore_eos=True, stream=stream, **narrowing)
    [choice] = answer(server, COMPLETE, body)
    values = [value for top in choice.logprobs["top_logprobs"][1:] for value in top.values()]
    assert len(choice.logprobs["top_logprobs"]) == 8 and min(values) >= -9999
    assert (-9999 in values) == ("regex" in narrowing)  # a filter comes after the logprobs, and a grammar before


def test_drafts_leave_a_greedy_reply_to_a_schema_as_it_is(server, drafting):
    schema = json.dumps({"type": "array", "items": SCHEMA, "minItems": 2, "maxItems": 2})
    body = body_for(GENERATE, max_tokens=900, temperature=0, json_schema=schema) | {"return_logprob": True}
    before = drafting.load()["accepted_drafts"]
    [choice] = answer(drafting, GENERATE, body)
    assert [choice] == answer(server, GENERATE, body) and drafting.load()["accepted_drafts"] > before
    assert choice.finish == "stop" and len(json.loads(choice.text)) == 2


@pytest.mark.parametrize("token", [-1, VOCAB, 2**63])
def test_a_chosen_token_outside_the_vocabulary_is_refused(server, token):
    for path, name, body in [
        (GENERATE, "token_ids_logprob", {"text": "a", "return_logprob": True}),
        ("/v1/score", "label_token_ids", {"query": "a", "items": ["b"]}),
    ]:
        response = server.post(path, json=body | {name: [token]})
        assert response.status_code == 400 and name in response.json()["error"]["message"]


@pytest.mark.parametrize("literal", ["NaN", "Infinity", "1e999"])
def test_the_agents_routes_and_score_refuse_a_float_that_is_not_finite(server, literal):
    cases = [(path, name, body_for(path)) for path in AGENT_ROUTES for name in FLOATS]
    cases += [("/v1/score", "temperature", {"query": "a", "items": ["b"], "label_token_ids": [1]})]
    for path, name, body in cases:
        response = server.post(path, content=json.dumps(body | {name: "HERE"}).replace('"HERE"', literal))
        assert response.status_code == 400 and name in strict_json(response.text)["error"]["message"]
