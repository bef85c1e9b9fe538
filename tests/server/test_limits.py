"""A real server with little memory to spare. Through each refusal, a bystander's stream goes on unchanged."""

import http.client
import json
import re
from pathlib import Path

import psutil
import pytest

from headrace.config.server_args import Flags
from headrace.frontend import limits
from headrace.frontend.tokenizer import tokenizer
from headrace.grammar import __main__ as compiler
from headrace.grammar import sandbox
from headrace.server import connection, errors, request_body
from tests.server.routes import body_for
from tests.server.samples import HELLO, LEAST
from tests.support.engines import wait_until
from tests.support.servers import command, route_as_users_do, serve_as_users_do, serve_in_process
from tests.support.tiny import byte_tokenizer

SPARE_BYTES = 600 << 20
CHAT = "/v1/chat/completions"
BRACKETS = '\\"[{,\\'
BYSTANDER = body_for("/generate", seed=3, max_tokens=60, ignore_eos=True) | {"stream": True}
STATED = {
    "Bytes in the URL": connection.MAX_HEADER_BYTES,
    "Bytes in a body": errors.MAX_BODY_BYTES,
    "Lists and objects": limits.MAX_CONTAINERS,
    "Values in a body": limits.MAX_VALUES,
    "Depth": request_body.MAX_DEPTH,
    "Keys": limits.MAX_KEYS,
    "Characters in `rid`": limits.MAX_NAME_LENGTH,
    "Tokens of one text": tokenizer.LEAST_TOKEN_LIMIT,
    "Characters of one text": tokenizer.CHARACTERS_PER_TOKEN,
    "Messages": limits.MAX_MESSAGES,
    "Tools": limits.MAX_TOOLS,
    "Bytes in the tools": limits.MAX_TOOL_COPIES,
    "Characters in a schema": limits.MAX_GRAMMAR_LENGTH,
    "Seconds to compile": sandbox.DEADLINE_SECONDS,
    "Bytes of memory": compiler.MEMORY_BYTES,
    "Stop strings": limits.MAX_STOPS,
    "Characters in one of them": limits.MAX_STOP_LENGTH,
    "Entries in `logit_bias`": limits.MAX_LISTED_TOKENS,
    "Entries in `bad_words`": limits.MAX_BAD_WORDS,
    "Top logprobs": limits.MAX_TOP_LOGPROBS,
    "`n`": limits.MAX_CHOICES,
    "In a call: prompts": limits.MAX_SEQUENCES,
    "In a call: tokens of prompts": limits.MAX_INPUT_VALUES,
    "In a call: biases": limits.MAX_LISTED_IN_CALL,
    "In a call: different": limits.MAX_STOP_PATTERNS,
    "In a call: entries": limits.MAX_MEDIA,
    "In a call: bytes": limits.MAX_MEDIA_BYTES,
    "In a call: logprobs": limits.MAX_LOGPROBS,
    "In a call: values": limits.MAX_HIDDEN_VALUES,
    "In a call: ids": limits.MAX_EXPERT_IDS,
    "In a call: tokens out": limits.MAX_TOKENIZED,
    "Waiting": Flags(model_path="").max_queued_requests,
    "Bytes that all calls hold": Flags(model_path="").max_buffered_bytes,
}


def cap_memory(process):
    """Past the cap an allocation fails, which would show as a 500 or a dead server."""
    process = psutil.Process(process.pid)
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + SPARE_BYTES,) * 2)


@pytest.fixture(scope="module")
def capped(tiny_llama, tmp_path_factory):
    arguments = command("serve", tiny_llama, "--allow-admin-without-key", max_queued_requests=4096)
    with serve_as_users_do(arguments, tmp_path_factory.mktemp("limits") / "log") as (process, client):
        cap_memory(process)
        yield client


@pytest.fixture(scope="module")
def routed(capped, tmp_path_factory):
    with route_as_users_do(["--worker-urls", capped.url], tmp_path_factory.mktemp("router") / "log") as running:
        cap_memory(running[0])
        yield running[1]


@pytest.fixture(scope="module")
def undisturbed(capped):
    return capped.ask("/generate", **BYSTANDER | {"stream": False})["output_ids"]


@pytest.fixture
def bystander(capped, undisturbed):
    with capped.stream("POST", "/generate", json=BYSTANDER) as stream:
        lines = filter(None, stream.iter_lines())
        first = next(lines)
        yield
        *_, last, done = first, *lines
    assert (json.loads(last.removeprefix("data: "))["output_ids"], done) == (undisturbed, "data: [DONE]")


def many(entry, count):
    """JSON for a list, made without the objects."""
    return f"[{(entry + ',') * (count - 1)}{entry}]"


def nested(depth):
    return "[" * depth + "1" + "]" * depth


def sampled(prompts=1, **sampling):
    return {"text": ["a"] * prompts, "sampling_params": {"max_new_tokens": 1, **sampling}}


def tool(name, description=""):
    return {"type": "function", "function": {"name": f"f{name}", "description": description}}


def called(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


def namespace(members, description=""):
    tools = [{"type": "function", "name": f"f{at}"} for at in range(members)]
    return {"type": "namespace", "name": "n", "description": description, "tools": tools}


def send(client, path, change):
    content = change if isinstance(change, str) else json.dumps(LEAST[path] | change)
    return client.post(path, content=content)


# Each is made only when its test runs. Without its limit, most would need gigabytes.
TOO_MUCH = {
    "containers": ("/generate", lambda: f'{{"text": {many("[]", 20_000_000)}}}', 413, "262144 lists and objects"),
    "values": ("/generate", lambda: f'{{"input_ids": {many("300", 15_000_000)}}}', 413, "8388608 values"),
    "nesting": ("/generate", lambda: f'{{"text": "a", "other": {nested(200)}}}', 400, "200 deep"),
    "keys": ("/generate", lambda: dict.fromkeys(range(300), 1), 400, "may have 256"),
    "rid": ("/generate", lambda: sampled(n=4096) | {"rid": "a" * 10**6}, 400, "rid: .* 4096"),
    "salt": ("/generate", lambda: sampled(4096) | {"cache_salt": "a" * 10**6}, 400, "cache_salt: .* 4096"),
    "model": (CHAT, lambda: {"model": "a" * 4097}, 400, "model: .* 4096"),
    "text tokens": ("/tokenize", lambda: {"prompt": "a " * 10**6}, 400, "over 262144"),
    "prompt tokens": ("/generate", lambda: {"text": "a " * 10**6}, 400, "has over 2048"),
    "chat tokens": (CHAT, lambda: {"messages": [{"role": "user", "content": "a " * 10**6}]}, 400, "has over 2048"),
    "text characters": ("/tokenize", lambda: {"prompt": "a" * 60_000_000}, 400, "At most 4194304"),
    "ids of a chat": (CHAT, lambda: {"input_ids": [1] * 262145}, 400, "input_ids has over 262144"),
    "messages": (CHAT, lambda: {"messages": HELLO * 16385}, 400, "messages: .* 16384"),
    "anthropic messages": ("/v1/messages", lambda: {"messages": HELLO * 16385}, 400, "messages: .* 16384"),
    "items": ("/v1/responses", lambda: {"input": HELLO * 16385}, 400, "input: .* 16384"),
    "past arguments": (CHAT, lambda: {"messages": [called(many("[]", 10**5))] * 150}, 400, "262144 brackets"),
    "tools": (CHAT, lambda: {"tools": [*map(tool, range(1025))]}, 400, "tools: .* 1024"),
    "size of tools": (CHAT, lambda: {"tools": [tool(0, "a" * 2**20)]}, 400, "tools .* 1048576"),
    "namespaces": ("/v1/responses", lambda: {"tools": [namespace(600)] * 2}, 400, "1200 functions .* 1024"),
    "namespace's note": ("/v1/responses", lambda: {"tools": [namespace(1000, "a" * 10**7)]}, 400, "1048576"),
    "grammar": ("/generate", lambda: sampled(regex="a" * (2**20 + 1)), 400, "regex: .* 1048576"),
    "schema": (
        CHAT,
        lambda: {"response_format": {"type": "json_schema", "json_schema": {"schema": {"title": "a" * 2**20}}}},
        400,
        "json_schema: .* 1048576",
    ),
    "stops": (CHAT, lambda: {"stop": ["a"] * 33}, 400, "stop: .* 32"),
    "stop length": (CHAT, lambda: {"stop": "a" * 1025}, 400, "stop.0: .* 1024"),
    "biases": (CHAT, lambda: {"logit_bias": dict.fromkeys(range(4097), 1)}, 400, "logit_bias: .* 4096"),
    "top logprobs": (CHAT, lambda: {"logprobs": True, "top_logprobs": 129}, 400, "top_logprobs: .* 128"),
    "choices": (CHAT, lambda: {"n": 129}, 400, "n: .* 128"),
    "n": ("/generate", lambda: sampled(n=5_000_000), 400, "n: .* 4096"),
    "batch": ("/generate", lambda: '{"text": ' + many('"a"', 4_000_000) + "}", 400, "text: it has 4000000 .* 4096"),
    "batch of ids": ("/v1/completions", lambda: {"prompt": [[1]] * 4097}, 400, "prompt: it has 4097 .* 4096"),
    "batch of options": ("/generate", lambda: {"sampling_params": [{}] * 250_000}, 400, "sampling_params: .* 4096"),
    "batch times n": ("/v1/completions", lambda: {"prompt": ["a"] * 33, "n": 128}, 400, "4224 sequences.* 4096"),
    "grammars times n": ("/generate", lambda: sampled(n=4096, regex="a" * 10**6), 400, "over 33554432"),
    "query times items": ("/v1/score", lambda: {"query": "a" * 10**6, "items": ["b"] * 4096}, 400, "over 33554432"),
    "patterns": (
        "/generate",
        lambda: sampled(257) | {"sampling_params": [{"stop_regex": f"a{at}"} for at in range(257)]},
        400,
        "over 256 different",
    ),
    "media": ("/generate", lambda: {"image_data": [["data:,"] * 16385]}, 400, "image_data: .* 16384"),
    "labels": ("/v1/score", lambda: {"items": ["b"] * 4096, "label_token_ids": [1] * 4096}, 400, "8388608 logprobs"),
    "hidden states": (
        "/generate",
        lambda: sampled(n=4096, max_new_tokens=999) | {"return_hidden_states": True},
        400,
        "over 16777216",
    ),
    "detokenize": ("/detokenize", lambda: f'{{"tokens": {many("1", 2**22 + 1)}}}', 400, "4194304 tokens"),
}
COSTLY = frozenset({"values", "past arguments", "text characters", "detokenize"})


def test_the_manual_states_each_limit_as_the_code_has_it():
    table = re.findall(r"(?m)^\| (.+) \| ([\d,]+) ?(Ki|Mi|Gi)? \| \d{3} \|$", Path("docs/deploy/limits.md").read_text())
    assert len(table) == len(STATED)
    for (row, number, unit), (start, value) in zip(table, STATED.items(), strict=True):
        assert row.startswith(start)
        assert int(number.replace(",", "")) * 1024 ** ("", "Ki", "Mi", "Gi").index(unit) == value, row
    assert all(f"limits.{name}," in Path(__file__).read_text() for name in vars(limits) if name.startswith("MAX_"))


@pytest.mark.parametrize("case", [pytest.param(case, marks=[pytest.mark.slow] * (case in COSTLY)) for case in TOO_MUCH])
def test_a_call_past_a_limit_is_told_which(capped, bystander, case):
    path, change, status, pattern = TOO_MUCH[case]
    response = send(capped, path, change())
    assert response.status_code == status, response.text[:500]
    assert re.search(pattern, response.json()["error"]["message"]) and len(response.content) < 1000


@pytest.mark.parametrize(
    "padded",
    [
        lambda body: body.rjust(64 << 20),
        lambda body: f'{{"other": {nested(199)}, {body[1:]}',
        lambda body: f'{{"other": {json.dumps([BRACKETS * 300_000] * 2)}, {body[1:]}',
    ],
    ids=["the largest", "the deepest", "brackets within strings"],
)
def test_a_body_at_a_limit_is_read_to_its_end(capped, bystander, undisturbed, padded):
    response = send(capped, "/generate", padded(json.dumps(BYSTANDER | {"stream": False})))
    assert response.status_code == 200, response.text[:500]
    assert response.json()["output_ids"] == undisturbed


@pytest.mark.slow
def test_each_prompt_of_the_largest_batch_is_answered(capped, bystander):
    prompts = [[1] * (1 + index % 7) for index in range(4096)]
    replies = capped.ask("/generate", input_ids=prompts, sampling_params={"max_new_tokens": 1}, rid="a" * 4096)
    assert [reply["meta_info"]["prompt_tokens"] for reply in replies] == list(map(len, prompts))
    assert len({reply["meta_info"]["id"] for reply in replies}) == 4096


def test_each_of_the_most_messages_reaches_the_prompt(capped, bystander):
    messages = [{"role": "user", "content": str(index % 10)} for index in range(16384)]
    expected = byte_tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert capped.ask("/tokenize", messages=messages)["tokens"] == expected


def test_each_of_the_most_tools_reaches_the_prompt(capped, bystander):
    tokens = capped.ask("/tokenize", messages=HELLO, tools=[*map(tool, range(1024))])["tokens"]
    assert re.findall(r'"f(\d+)"', byte_tokenizer().decode(tokens)) == list(map(str, range(1024)))


def test_the_most_choices_each_have_the_most_logprobs_and_heed_the_last_of_the_most_stops(capped, bystander):
    fields = {"n": 128, "logprobs": True, "top_logprobs": 128, "logit_bias": {ord("b"): 100}, "max_tokens": 4}
    choices = capped.ask(CHAT, messages=HELLO, stop=[*["a" * 1024] * 31, "bb"], **fields)["choices"]
    assert [(each["index"], each["finish_reason"]) for each in choices] == [(index, "stop") for index in range(128)]
    assert {len(entry["top_logprobs"]) for each in choices for entry in each["logprobs"]["content"]} == {128}


@pytest.mark.parametrize("door", ["capped", "routed"])
def test_a_chunked_body_is_refused_once_it_is_too_large(request, bystander, door):
    chunks = (b" " * 2**20 for _ in range(SPARE_BYTES // 2**20 + 100))
    response = request.getfixturevalue(door).post("/generate", content=chunks)
    assert response.status_code == 413 and "64 MiB" in response.text


@pytest.mark.parametrize("case", ["batch of ids", "nesting", "choices"])
def test_the_router_passes_a_refusal_on(routed, bystander, case):
    path, change, status, pattern = TOO_MUCH[case]
    response = send(routed, path, change())
    assert response.status_code == status and re.search(pattern, response.text)


def test_a_body_that_is_declared_too_large_is_refused_before_it_is_sent(capped, bystander):
    client = http.client.HTTPConnection("127.0.0.1", capped.port, timeout=60)
    client.request("POST", "/generate", headers={"Content-Length": str((64 << 20) + 1)})
    assert client.getresponse().status == 413
    client.close()


def test_a_full_queue_says_when_to_try_again_and_keeps_those_who_wait(capped, routed, undisturbed):
    capped.ask("/pause_generation", mode="in_place")
    waiting = [http.client.HTTPConnection("127.0.0.1", capped.port, timeout=120) for _ in range(2)]
    try:
        waiting[0].request("POST", "/generate", json.dumps(BYSTANDER | {"stream": False}))
        waiting[1].request("POST", "/generate", json.dumps(sampled(n=4095, max_new_tokens=0)))
        wait_until(lambda: capped.load()["waiting"] == 4096)
        for client, path in [(capped, "/generate"), (capped, CHAT), (routed, CHAT)]:
            response = client.post(path, json=body_for(path, n=40))  # more than can run at once
            assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
            assert "queue is full" in response.text
    finally:
        capped.ask("/continue_generation")
    first, others = (json.load(each.getresponse()) for each in waiting)
    assert (first["output_ids"], len(others)) == (undisturbed, 4095)
    assert len(capped.ask(CHAT, **body_for(CHAT, max_tokens=1, n=40))["choices"]) == 40


def test_biases_count_for_each_sample(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LISTED_IN_CALL", 100)  # the tiny vocabulary is too small for the real one
    response = server.post("/generate", json=sampled(n=11, logit_bias=dict.fromkeys(range(9), 1)))
    assert response.status_code == 400 and "over 100 entries in logit_bias" in response.text


def test_a_call_that_no_queue_could_take_is_not_told_to_try_again(tiny_llama):
    with serve_in_process(tiny_llama, max_running_requests=2, max_queued_requests=3) as server:
        assert len(server.ask("/generate", **sampled(5))) == 5
        response = server.post("/generate", json=sampled(6))
        assert response.status_code == 400 and "may have 5" in response.text
