"""The generation and management routes, on valid requests."""

import json
import shutil
import time
from contextlib import closing
from http.client import HTTPConnection

import pytest
from openai import NotFoundError
from transformers import AutoTokenizer

from tests.server.routes import every_route, whole
from tests.support.servers import serve_in_process
from tests.support.tiny import BOS, END_OF_TURN, EOS, edit_json, random_model, reference_logprobs

MESSAGES = [{"role": "user", "content": "Tell me about the weather in the far north, please."}]


def test_chat_reports_usage_and_cached_tokens(server, openai, tiny_llama):
    prompt = AutoTokenizer.from_pretrained(tiny_llama).apply_chat_template(MESSAGES, add_generation_prompt=True)[
        "input_ids"
    ]
    assert server.post("/flush_cache").text.startswith("Cache flushed.")
    options = {
        "max_tokens": 50,
        "max_completion_tokens": 3,
        "extra_body": {"ignore_eos": True, "return_token_ids": True},
    }
    cold, warm = (openai.chat.completions.create(model="any", messages=MESSAGES, **options) for _ in range(2))

    assert (cold.model, cold.object, cold.choices[0].finish_reason) == ("any", "chat.completion", "length")
    assert cold.choices[0].prompt_token_ids == prompt
    assert (cold.usage.prompt_tokens, cold.usage.total_tokens) == (len(prompt), len(prompt) + 3)
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in (cold, warm)] == [
        0,
        (len(prompt) - 1) // 16 * 16,
    ]


def test_a_chat_stream_opens_with_the_role_and_carries_the_logprobs_of_the_whole(openai):
    options = {
        "model": "m",
        "messages": MESSAGES,
        "logprobs": True,
        "top_logprobs": 2,
        "seed": 1,
        "extra_body": {"regex": "é[a-z]{4}"},
    }
    reply = openai.chat.completions.create(**options).choices[0]
    choices = [chunk.choices[0] for chunk in openai.chat.completions.create(**options, stream=True)]

    assert choices[0].delta.role == "assistant" and all(choice.delta.reasoning_content is None for choice in choices)
    assert [
        entry for choice in choices if choice.logprobs for entry in choice.logprobs.content
    ] == reply.logprobs.content
    assert (
        bytes(byte for entry in reply.logprobs.content for byte in entry.bytes)
        == reply.message.content.encode() + b"</s>"
    )
    assert reply.logprobs.content[0].top_logprobs[1].logprob == -9999  # the grammar allows one token only


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("prompt", ["one two", ["one two"], [BOS, 257, 32, 259], [[BOS, 257, 32, 259]]], ids=str)
def test_echo_scores_the_prompt_as_transformers_does(openai, prompt, max_tokens):
    [choice] = openai.completions.create(model="m", prompt=prompt, echo=True, logprobs=1, max_tokens=max_tokens).choices
    expected = reference_logprobs(random_model(), [BOS, 257, 32, 259])
    table = choice.logprobs

    assert len(table.tokens) == 4 + max_tokens and table.tokens[:4] == ["<s>", "one", " ", "two"]
    assert table.token_logprobs[0] is table.top_logprobs[0] is None
    assert table.token_logprobs[1:4] == pytest.approx(expected[range(3), [257, 32, 259]].tolist(), abs=1e-3)
    assert [max(top.values()) for top in table.top_logprobs[1:4]] == pytest.approx(
        expected[:3].amax(1).tolist(), abs=1e-3
    )
    assert all(
        choice.text.startswith(token, at) for token, at in zip(table.tokens[1:4], table.text_offset[1:], strict=False)
    )


def test_choices_are_numbered_prompt_by_prompt(openai):
    reply = openai.completions.create(model="m", prompt=["a", "bb"], n=2, max_tokens=0, echo=True)
    assert [(choice.index, choice.text) for choice in reply.choices] == [(0, "a"), (1, "a"), (2, "bb"), (3, "bb")]
    assert reply.usage.prompt_tokens == 5


def test_a_response_format_constrains_the_reply(openai):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    reply = openai.chat.completions.create(model="m", messages=MESSAGES, response_format=response_format)
    assert json.loads(reply.choices[0].message.content) in ({"ok": True}, {"ok": False})


def test_the_model_is_listed_and_described(server, openai, tiny_llama):
    [model] = openai.models.list().data
    assert (model.id, model.max_model_len) == ("org/tiny", 1024)
    assert openai.models.retrieve("org/tiny").root == str(tiny_llama)
    with pytest.raises(NotFoundError):
        openai.models.retrieve("other")
    for prefix in ("/", "/get_"):
        assert server.get(f"{prefix}model_info").json()["architectures"] == ["LlamaForCausalLM"]
        info = server.get(f"{prefix}server_info").json()
        assert (
            info.items() >= {"status": "ready", "max_total_num_tokens": 4096, "dtype": "float32", "tp_size": 1}.items()
        )
    assert [server.get(path).status_code for path in ("/health", "/health_generate", "/ready")] == [200] * 3


@pytest.mark.parametrize("prefix", ["", "/v1"])
def test_tokenize_and_detokenize_equal_transformers(server, tiny_llama, prefix):
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    ids = tokenizer.encode("one 界")
    assert server.ask(f"{prefix}/tokenize", prompt="one 界") == {
        "tokens": ids,
        "count": len(ids),
        "max_model_len": 1024,
    }
    assert server.ask(f"{prefix}/tokenize", prompt=["one 界", ""], add_special_tokens=False)["tokens"] == [ids[1:], []]
    chat = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert server.ask(f"{prefix}/tokenize", messages=MESSAGES)["tokens"] == chat
    assert server.ask(f"{prefix}/detokenize", tokens=ids) == {"text": "one 界"}
    assert server.ask(f"{prefix}/detokenize", tokens=[ids], skip_special_tokens=False) == {"text": ["<s>one 界"]}


def test_nulls_unknown_keys_and_later_features_at_their_defaults_pass(server):
    extras = {"model": None, "log_metrics": True, "lora_path": None, "return_hidden_states": False, "image_data": None}
    sampling = {"max_new_tokens": 2, "ignore_eos": True, "stop": None, "stop_regex": [], "regex": "", "top_k": None}
    reply = server.put("/generate", content=json.dumps({"text": "a", "sampling_params": sampling, **extras}))
    assert len(reply.json()["output_ids"]) == 2


@pytest.fixture(scope="module")
def opinionated(tiny_llama, tmp_path_factory):
    """Its config, generation config and tokenizer each name other EOS ids, and it has sampling defaults."""
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("opinionated") / "copy")
    edit_json(folder / "config.json", eos_token_id=5)
    edit_json(folder / "generation_config.json", eos_token_id=[6, END_OF_TURN], top_k=1, temperature=0.7)
    return folder


@every_route
def test_every_eos_id_stops_unless_it_is_ignored(opinionated, path):
    with serve_in_process(opinionated) as server:
        for token in (5, 6, END_OF_TURN, EOS):
            assert whole(server, path, logit_bias={token: 100}) == ("", "stop", 1)
            assert whole(server, path, logit_bias={token: 100}, max_tokens=4, ignore_eos=True)[1:] == ("length", 4)


def test_the_checkpoints_sampling_defaults_lie_under_a_chat_requests_own(opinionated, caplog):
    def text(server, path="/v1/chat/completions", **sampling):
        return whole(server, path, max_tokens=12, ignore_eos=True, seed=1, **sampling)[0]

    with serve_in_process(opinionated, log_level="info") as server:
        assert "'top_k': 1" in caplog.text
        best = text(server, temperature=0, top_k=-1)
        assert text(server, temperature=2) == best != text(server, temperature=2, top_k=-1)
        assert text(server, "/generate", temperature=2) != text(server, "/generate", temperature=0)
    with serve_in_process(opinionated, sampling_defaults="openai") as server:
        assert text(server, temperature=2) != best


def test_score_hidden_states_and_load_have_sglangs_shapes(server, openai):
    reply = server.ask("/v1/score", query=[BOS], items=[[1], [2]], label_token_ids=[3, 4], apply_softmax=True)
    expected = [reference_logprobs(random_model(), [BOS, item])[-1, 3:5].softmax(0).tolist() for item in (1, 2)]
    assert (reply["object"], reply["usage"]["prompt_tokens"]) == ("scoring", 4)
    assert reply["scores"] == [pytest.approx(row, abs=1e-4) for row in expected]
    [choice] = openai.completions.create(model="m", prompt="a", extra_body={"return_hidden_states": True}).choices
    assert len(choice.hidden_states) == 72
    assert server.get("/get_load").json() == [{"dp_rank": 0, "num_reqs": 0, "num_waiting_reqs": 0, "num_tokens": 0}]


def test_health_checks_do_not_change_what_a_random_seed_gives(tiny_llama):
    texts = []
    for checks in (0, 2):
        with serve_in_process(tiny_llama, random_seed=1) as server:
            assert all(server.get("/health").is_success for _ in range(checks))
            texts.append(whole(server, "/generate", ignore_eos=True))
    assert texts[0] == texts[1]


@pytest.mark.slow
def test_an_idle_connection_outlasts_the_five_seconds_for_which_openais_client_reuses_it(server):
    with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
        for pause in (0, 6):
            time.sleep(pause)
            connection.request("GET", "/v1/models")
            assert json.load(connection.getresponse())["data"]
