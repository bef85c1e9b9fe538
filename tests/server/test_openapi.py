"""/openapi.json is true, and no body gets a 500. Nothing that is sent here names another host, a URL or a file."""

import json
from functools import cache

import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from jsonschema_rs import Draft202012Validator
from pydantic import ValidationError
from schemathesis import GenerationMode

from headrace.server import agents
from headrace.server.app import ADMIN_PATHS
from headrace.server.openai import chat, completions, embeddings
from headrace.server.request_body import MAX_DEPTH, body_of
from headrace.server.sglang import generate, management
from tests.server.agents.support import serve_for_agents
from tests.server.samples import FULL, LEAST, POOLING
from tests.support.pooling import save_pooling
from tests.support.servers import serve_in_process

KINDS = {
    route.path: body_of(route.endpoint)
    for module in (agents, chat, completions, management, generate, embeddings)
    for route in module.router.routes
}
ADDRESSES = frozenset({"image_data", "audio_data", "video_data", "image_url", "audio_url", "url", "image"})
PINNED = dict.fromkeys(ADDRESSES, "data:,") | {"bootstrap_host": "127.0.0.1", "lora_path": "", "$ref": "#", "$id": "#"}
DEEP = MAX_DEPTH - 10
AWKWARD = [
    *("null", "true", "0", "-1", "1.5", "1e308", "NaN", str(2**31 - 1), str(2**64), "9" * 4000),
    *('""', '"\\u0000{"', '"\\ud800"', '"\\ufdd1<|end|>"', "[]", "[null]", "[[]]", "{}", '{"type": []}'),
    *("[" * DEEP + "]" * DEEP, '{"items":' * DEEP + "{}" + "}" * DEEP),
]


@pytest.fixture(scope="module")
def generator(tiny_llama, tmp_path_factory):
    flags = {"context_length": 512, "max_running_requests": 4, "max_queued_requests": 4}  # so that no call takes long
    with serve_for_agents(tiny_llama, tmp_path_factory.mktemp("spec"), **flags) as client:
        yield client


@pytest.fixture(scope="module")
def server_for(generator, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    save_pooling(folder, "bert", "AutoModelForSequenceClassification", num_labels=1, max_position_embeddings=200)
    with serve_in_process(folder) as classifier:
        yield lambda path: classifier if path in POOLING else generator


@pytest.fixture(scope="module")
def spec(generator):
    return generator.get("/openapi.json").json()


@pytest.fixture(scope="module")
def allows(spec):
    @cache
    def validator(path):
        schema = spec["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        return Draft202012Validator(schema | {"components": spec["components"]})

    return lambda path, body: validator(path).is_valid(body)


def at_home(value, pinned=None):
    """With a harmless string in the place of each that could name a host, a URL or a file."""
    if isinstance(value, dict):
        return {key: at_home(each, PINNED.get(key, None if key == "detail" else pinned)) for key, each in value.items()}
    if isinstance(value, list):
        return [at_home(each, pinned) for each in value]
    return pinned if pinned is not None and isinstance(value, str) else value


def with_holes(value):
    """A copy for each value inside, in which that one is "HOLE"."""
    yield "HOLE"
    if isinstance(value, dict):
        yield from (value | {key: each} for key in value for each in with_holes(value[key]))
    elif isinstance(value, list):
        yield from ([*value[:at], each, *value[at + 1 :]] for at in range(len(value)) for each in with_holes(value[at]))


def wrong_shapes(path, body):
    """What the route's class finds wrong with types and ranges, and not with what the values mean together."""
    try:
        KINDS[path].model_validate(body)
    except ValidationError as error:
        if not any(each["type"] == "value_error" for each in error.errors()):
            return error.errors()
    return []


def answers(client, path, content):
    response = client.post(path, content=content)
    assert response.status_code < 500, f"{response.text} for {content!s:.2000}"
    assert response.status_code == 200 or response.json()["error"]["message"]
    return response.status_code


def test_the_spec_is_valid_and_describes_every_body(spec):
    schemathesis.openapi.from_dict(spec).validate()
    posts = {path: operations["post"] for path, operations in spec["paths"].items() if "post" in operations}
    bare = {path for path, operation in posts.items() if "requestBody" not in operation}
    pickles = {"/load_lora_adapter_from_tensors", "/update_weights_from_ipc", "/update_weights_from_tensor"}
    assert bare == {"/flush_cache", *pickles}
    assert [each["name"] for each in posts["/flush_cache"]["parameters"]] == ["timeout"]


@pytest.mark.parametrize("samples", [LEAST, FULL], ids=["least", "full"])
def test_the_spec_allows_what_is_served(server_for, allows, samples):
    for path, body in samples.items():
        assert allows(path, body), path
        assert server_for(path).post(path, json=body).raise_for_status()


@pytest.mark.parametrize(
    ("path", "change"),
    [
        ("/generate", {"text": ["a"] * 4097}),
        ("/generate", {"sampling_params": {"top_k": -2}}),
        ("/generate", {"sampling_params": {"temprature": 1}}),
        ("/generate", {"sampling_params": {"logit_bias": {"a": 1}}}),
        ("/generate", {"input_embeds": [[1.0]]}),
        ("/v1/completions", {"prompt": None}),
        ("/v1/completions", {"prompt_logprobs": 0}),
        ("/v1/completions", {"stop": ["a"] * 33}),
        ("/v1/chat/completions", {"messages": [{"role": "assistant", "reasoning": 1}]}),
        ("/v1/responses", {"top_p": 2}),
        ("/v1/responses", {"tools": [{"type": "web_search"}]}),
        ("/v1/responses", {"tool_choice": "always"}),
        ("/v1/messages", {"messages": [{"content": "a"}]}),
    ],
    ids=lambda value: str(value)[:50],
)
def test_the_spec_forbids_what_is_refused(generator, allows, path, change):
    assert not allows(path, LEAST[path] | change)
    assert generator.post(path, json=LEAST[path] | change).status_code == 400


@pytest.mark.slow
@pytest.mark.parametrize("path", FULL)
def test_no_awkward_value_in_any_place_gets_a_500(server_for, path):
    bodies = [json.dumps(holed).replace('"HOLE"', value) for holed in with_holes(FULL[path]) for value in AWKWARD]
    assert 400 in {answers(server_for(path), path, body) for body in bodies}


def fuzz(client, operation, mode, **options):
    """Most whole bodies are refused for one field or another, so each field is also tried in a body that is good."""
    path, statuses = operation.path, set()

    @settings(database=None, deadline=None, phases=[Phase.generate], suppress_health_check=HealthCheck, **options)
    @given(operation.as_strategy(generation_mode=mode))
    def run(case):
        case.body = at_home(case.body)
        with requests.Session() as session:
            session.trust_env = False
            response = case.call(base_url=client.url, session=session, allow_redirects=False, timeout=300)
        assert response.status_code < 500, response.text
        statuses.add(response.status_code)
        for name, value in case.body.items() if path in LEAST and isinstance(case.body, dict) else ():
            body = LEAST[path] | {name: value}
            assert mode != GenerationMode.POSITIVE or not wrong_shapes(path, body)
            statuses.add(answers(client, path, json.dumps(body)))

    run()
    return statuses


def operations_of(spec):
    """The admin routes take addresses and paths, or would stop the server. PUT is only another name for POST."""
    operations = (each.ok() for each in schemathesis.openapi.from_dict(spec).get_all_operations())
    return [each for each in operations if each.path not in ADMIN_PATHS and each.method != "put"]


@pytest.mark.slow
@pytest.mark.parametrize("mode", GenerationMode)
def test_schemathesis_finds_no_500(server_for, spec, mode):
    statuses = set()
    for operation in operations_of(spec):
        if operation.path in FULL or (mode == GenerationMode.POSITIVE and not operation.body):
            statuses |= fuzz(server_for(operation.path), operation, mode, max_examples=3, derandomize=True)
    assert {200, 400} <= statuses


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_schemathesis_finds_no_500_in_a_long_run(server_for, spec):
    for operation in operations_of(spec):
        modes = GenerationMode if operation.body or operation.query else [GenerationMode.POSITIVE]
        statuses = [fuzz(server_for(operation.path), operation, mode, max_examples=50) for mode in modes]
        assert operation.path not in LEAST or 200 in set.union(*statuses), operation.path


def test_the_admin_routes_refuse_bodies_of_the_wrong_shape(tiny_llama, spec):
    """None of these is valid, so none is carried out."""
    with serve_in_process(tiny_llama, allow_admin_without_key=True, enable_lora=True) as server:
        for path in sorted(ADMIN_PATHS):
            content = spec["paths"][path]["post"].get("requestBody", {}).get("content", {})
            kind = content.get("application/json", {}).get("schema", {}).get("$ref", "").rpartition("/")[2]
            names = spec["components"]["schemas"].get(kind, {}).get("properties", {})
            wrong = [json.dumps({name: value}) for name in names for value in ([[{"a": 2**64}]], {"a": [1]})]
            for body in ["[]", "{", '"\\ud800"', "[" * 999, *wrong]:
                assert server.post(path, content=body).status_code == 400, (path, body)
        assert server.post("/generate", json=LEAST["/generate"]).status_code == 200
