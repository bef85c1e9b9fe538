"""Serving LoRA: slot eviction, the prefix cache, and loading and unloading adapters."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from headrace import RequestError
from headrace.runner import build
from headrace.runner.memory import GIB, Memory
from tests.models.lora.test_peft import assert_batch_equals
from tests.server.samples import LEAST, POOLING
from tests.support.engines import DEVICES, ForwardHook, greedy, load_of, open_engine, wait_until
from tests.support.lora import save_adapter
from tests.support.servers import command, serve_as_users_do, serve_in_process
from tests.support.tiny import random_ids, reference_logprobs, save_tiny
from tests.weight_sync.support import retrained

PROMPT = random_ids(70)
MESSAGES = [{"role": "user", "content": "one"}]


def assert_follows(reply, reference):
    expected = reference_logprobs(reference, PROMPT + reply["output_ids"])[len(PROMPT) - 1 :]
    for row, (logprob, token, _) in zip(expected, reply["meta_info"]["output_token_logprobs"], strict=False):
        assert logprob == pytest.approx(row[token].item(), abs=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_more_adapters_than_lora_slots_take_turns_and_leave_nothing_behind(loras, device):
    with open_engine(loras.folder, device=device, lora_paths=loras.paths("abcd"), max_device_loras=2) as engine:
        assert_batch_equals(engine, loras.references)


def test_cached_pages_follow_an_adapters_content_and_not_its_name(loras):
    with open_engine(loras.folder, lora_paths=loras.paths("a")) as engine:

        def cached(name, content):
            reply = engine.generate(None, greedy(4), PROMPT, lora_path=name, return_logprob=True)
            assert_follows(reply, loras.references[content])
            return reply["meta_info"]["cached_tokens"]

        assert [cached(None, None), cached("a", "a"), cached("a", "a"), cached(None, None)] == [0, 0, 64, 64]
        engine.unload_lora_adapter("a")
        engine.load_lora_adapter("a", loras.folder / "b")
        engine.load_lora_adapter("again", loras.folder / "a")
        assert [cached("a", "b"), cached("again", "a")] == [0, 64]


def test_a_running_request_keeps_its_adapter_while_the_name_is_given_to_another(loras, monkeypatch):
    forward_hook = ForwardHook(monkeypatch)
    with open_engine(loras.folder, lora_paths=loras.paths("a"), max_device_loras=1) as engine:
        forward_hook.delay = 0.01
        stream = engine.generate(None, greedy(400), PROMPT, lora_path="a", return_logprob=True, stream=True)
        assert engine.unload_lora_adapter("a").success and engine.load_lora_adapter("a", loras.folder / "b").success
        assert engine.get_server_info()["internal_states"][0]["running"] == 1
        forward_hook.delay = 0
        assert_follows(
            engine.generate(None, greedy(4), PROMPT, lora_path="a", return_logprob=True), loras.references["b"]
        )
        assert_follows(list(stream)[-1], loras.references["a"])


@pytest.mark.parametrize("device", DEVICES)
def test_adapters_outlast_a_release_of_memory_and_an_update_of_the_base(loras, device):
    with open_engine(loras.folder, device=device, lora_paths=loras.paths("ab")) as engine:
        references = {name: loras.references[name] for name in (None, "a", "b")}
        engine.generate(None, greedy(2), PROMPT, lora_path="a")
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        assert engine.update_weights_from_disk(str(loras.folder))[0]
        assert_batch_equals(engine, references)


@pytest.mark.parametrize("change", ["update", "removal"])
def test_an_adapter_with_the_served_embedding_loads_whatever_became_of_the_first_folder(tmp_path, caplog, change):
    model, modules = save_tiny(tmp_path / "base"), ["embed_tokens", "lm_head"]
    with open_engine(tmp_path / "base", enable_lora=True, lora_target_modules=modules) as engine:
        if change == "update":
            model = retrained(model)
            assert engine.update_weights_from_tensor(model.state_dict())[0]
        else:
            shutil.rmtree(tmp_path / "base")
        reference = save_adapter(model, tmp_path / "a", target_modules=modules)
        assert engine.load_lora_adapter("a", tmp_path / "a").error_message == ""
        assert "cannot be compared" in caplog.text
        assert_follows(engine.generate(None, greedy(4), PROMPT, lora_path="a", return_logprob=True), reference)


def test_a_request_that_arrives_in_a_pause_needs_its_adapter_when_that_ends(loras):
    with ThreadPoolExecutor(1) as pool, open_engine(loras.folder, lora_paths=loras.paths("a")) as engine:
        engine.pause_generation("in_place")
        reply = pool.submit(engine.generate, None, greedy(2), PROMPT, lora_path="a")
        wait_until(lambda: load_of(engine)["waiting"])
        engine.unload_lora_adapter("a")
        engine.continue_generation()
        with pytest.raises(RequestError, match="has been unloaded"):
            reply.result()


def test_the_lora_buffers_are_within_mem_fraction_static(loras, monkeypatch):
    monkeypatch.setattr(build, "measure_memory", lambda _: Memory(8 * GIB, 8 * GIB, False))

    def cache_bytes(**flags):
        with open_engine(loras.folder, mem_fraction_static=0.001, max_total_tokens=None, **flags) as engine:
            tokens = engine.get_server_info()["max_total_num_tokens"]
        return tokens * token_bytes

    config, attention = loras.model.config, loras.model.model.layers[0].self_attn
    token_bytes = 4 * config.num_hidden_layers * 2 * attention.k_proj.out_features
    lora_bytes = 4 * config.num_hidden_layers * 8 * 64 * sum(attention.o_proj.weight.shape)
    adapted = cache_bytes(enable_lora=True, max_device_loras=8, max_lora_rank=64, lora_target_modules=["o_proj"])
    assert cache_bytes() - adapted == pytest.approx(lora_bytes, abs=16 * token_bytes)


@pytest.fixture(scope="module")
def server(loras):
    flags = {"served_model_name": "tiny:1b", "allow_admin_without_key": True}
    with serve_in_process(loras.folder, lora_paths=loras.paths("ab"), **flags) as client:
        yield client


SCORE = {"query": "one", "items": ["two"], "label_token_ids": [5]}
ROUTES = {
    "/v1/completions": ({"prompt": "one", "max_tokens": 20, "temperature": 0}, "choices"),
    "/v1/chat/completions": ({"messages": MESSAGES, "max_tokens": 20, "temperature": 0}, "choices"),
    "/v1/messages": ({"messages": MESSAGES, "max_tokens": 20, "temperature": 0}, "content"),
    "/v1/responses": ({"input": "one", "max_output_tokens": 20, "temperature": 0}, "output"),
    "/v1/score": (SCORE, "scores"),
}


@pytest.mark.parametrize("path", ROUTES)
def test_a_route_takes_an_adapter_by_lora_path_or_by_the_models_name(server, path):
    body, field = ROUTES[path]

    def answer(**choice):
        found = server.ask(path, **{"model": "tiny:1b"} | body | choice)[field]
        return found[0]["content"] if field == "output" else found

    adapted = answer(lora_path="a")
    assert adapted not in (answer(), answer(lora_path="b"))
    assert adapted == answer(model="tiny:1b:a") == answer(model="a") == answer(model="any:a", lora_path="b")
    assert answer() == answer(model=None) == answer(model="default")
    response = server.post(path, json=body | {"model": "tiny:1b", "lora_path": "z"})
    assert response.status_code == 400 and "'z', which is not loaded" in response.text


@pytest.mark.parametrize(
    "path",
    [path for path in LEAST if path not in POOLING and path != "/abort_request"],
)
@pytest.mark.parametrize("mistyped", ["z", "tiny:1b:z", "tiny"])
def test_a_mistyped_model_is_not_found_where_there_are_several(server, path, mistyped):
    response = server.post(path, json=LEAST[path] | {"model": mistyped})
    assert response.status_code == 404
    assert (
        response.json()["error"]["message"] == f"The model '{mistyped}' does not exist. This server has tiny:1b, a, b."
    )


def test_models_lists_the_base_and_then_its_adapters(server, loras):
    models = server.get("/v1/models").json()["data"]
    assert [(model_card["id"], model_card["parent"]) for model_card in models] == [
        ("tiny:1b", None),
        ("a", "tiny:1b"),
        ("b", "tiny:1b"),
    ]
    assert server.get("/v1/models/b").json()["root"] == str(loras.folder / "b")


def test_the_name_of_an_unloaded_adapter_does_not_become_one_for_the_base(server, loras):
    def complete(model):
        return server.post("/v1/completions", json={"model": model, "prompt": "one", "max_tokens": 1})

    for _ in range(2):
        server.ask("/load_lora_adapter", lora_name="sql", lora_path=str(loras.folder / "b"))
        assert complete("sql").status_code == 200
        server.ask("/unload_lora_adapter", lora_name="sql")
        assert complete("sql").status_code == 404


def test_the_route_that_takes_pickles_names_the_one_to_use(server):
    response = server.post("/load_lora_adapter_from_tensors", json={"lora_name": "new", "serialized_tensors": ""})
    assert response.status_code == 400 and "use /load_lora_adapter." in response.json()["error_message"]


def test_a_server_loads_and_unloads_for_whoever_has_the_admin_key(loras, tmp_path):
    first, second = (str(loras.folder / name) for name in "ab")
    arguments = command("serve", loras.folder, "--lora-paths", f"a={first}", admin_api_key="secret")
    with serve_as_users_do(arguments, tmp_path / "log") as (_, client):
        loading = {"lora_name": "b", "lora_path": second}
        asking = {"input_ids": PROMPT, "sampling_params": greedy(4), "lora_path": "b", "return_logprob": True}
        assert client.post("/load_lora_adapter", json=loading).status_code == 401
        client.headers["Authorization"] = "Bearer secret"
        assert client.ask("/load_lora_adapter", **loading) == {
            "success": True, "error_message": "", "loaded_adapters": {"a": first, "b": second},
        }  # fmt: skip
        assert_follows(client.ask("/generate", **asking), loras.references["b"])
        again = client.post("/load_lora_adapter", json=loading)
        assert again.status_code == 400 and not again.json()["success"]
        assert client.ask("/unload_lora_adapter", lora_name="b")["loaded_adapters"] == {"a": first}
        assert client.post("/generate", json=asking).status_code == 400
