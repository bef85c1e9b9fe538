"""Weight sync over HTTP, with the trainer in this process."""

import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
from torch.distributed import distributed_c10d as c10d

from headrace.server.app import ADMIN_PATHS
from tests.support.engines import SMALL, greedy, wait_until
from tests.support.servers import Client, command, serve_as_users_do, serve_in_process
from tests.support.tiny import reference_logprobs
from tests.weight_sync.support import PROMPT

ADMIN, USER = "admin-key", "user-key"
GENERATE = {"input_ids": PROMPT, "sampling_params": greedy(8), "return_logprob": True}
JOIN_AND_LEAVE = """
import threading, time, torch, headrace
engine = headrace.Engine(model_path={folder!r}, **{flags!r})
store = torch.distributed.TCPStore("127.0.0.1", 0, 2, True, wait_for_workers=False)
address = ("127.0.0.1", store.port, 1, 2, "group", "gloo")
threading.Thread(target=engine.init_weights_update_group, args=address, daemon=True).start()
while store.num_keys() < 2:
    time.sleep(0.01)
engine.shutdown()
"""


@pytest.fixture(scope="module")
def served(old, tmp_path_factory):
    """The engine has a process of its own."""
    arguments = command("serve", old[0], "--enable-memory-saver", api_key=USER, admin_api_key=ADMIN)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", min(socket.if_nameindex())[1])  # the loopback
        with serve_as_users_do(arguments, tmp_path_factory.mktemp("server") / "log") as (_, client):
            yield client.port


@pytest.fixture
def admin(served):
    with Client(served, ADMIN) as client:
        yield client


@pytest.fixture
def user(served):
    with Client(served, USER) as client:
        yield client


def assert_serves(client, model, version):
    meta = client.ask("/generate", **GENERATE)["meta_info"]
    logprobs, ids, _ = zip(*meta["output_token_logprobs"], strict=True)
    expected = reference_logprobs(model, [*PROMPT, *ids[:-1]])[-8:][range(8), ids]
    assert logprobs == pytest.approx(expected.tolist(), abs=1e-3) and meta["weight_version"] == version


def refusal(client, path, **body):
    response = client.post(path, json=body)
    assert response.status_code == 400 and response.json()["success"] is False
    return response.json()["message"]


def form_group(admin, name):
    """As trainers make it: beside the default group, with its name before its keys."""
    timeout = timedelta(seconds=60)
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    address = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 2}
    with ThreadPoolExecutor() as threads:
        joined = threads.submit(admin.ask, "/init_weights_update_group", **address, group_name=name, backend="gloo")
        store = torch.distributed.TCPStore("127.0.0.1", port, 2, True, timeout, master_listen_fd=listener.detach())
        prefixed = c10d.PrefixStore(name, store)
        group, _ = c10d._new_process_group_helper(2, 0, [], "gloo", prefixed, group_name=name, timeout=timeout)
        assert joined.result()["success"]
    return group


def broadcast(admin, group, name, tensors, sent=None, **fields):
    """If only so many are `sent`, the trainer then goes away."""
    layouts = {
        "dtypes": [str(each.dtype) for each in tensors.values()],
        "shapes": [each.shape for each in tensors.values()],
    }
    body = {"names": list(tensors), **layouts, "group_name": name, **fields}
    with ThreadPoolExecutor() as threads:
        response = threads.submit(admin.post, "/update_weights_from_distributed", json=body)
        for tensor in list(tensors.values())[:sent]:
            group.broadcast(tensor, 0).wait()
        if sent is not None:
            group.abort()
        return response.result().json()


def test_the_admin_key_opens_its_routes_and_no_others(admin, user):
    for path in (*ADMIN_PATHS, "/flush_cache", "/abort_request"):
        assert user.post(path).status_code == 401
    assert admin.post("/flush_cache").status_code == 200
    assert admin.post("/generate", json=GENERATE).status_code == 401
    assert ADMIN not in user.get("/server_info").text


def test_with_no_admin_key_those_routes_are_closed_unless_the_flag_or_the_environment_opens_them(old, monkeypatch):
    with serve_in_process(old[0]) as client:
        assert {client.post(path).status_code for path in ADMIN_PATHS} == {403}
    with (
        serve_in_process(old[0], allow_admin_without_key=True, api_key=USER) as client,
        Client(client.port) as stranger,
    ):
        assert [each.post("/continue_generation").status_code for each in (client, stranger)] == [200, 401]
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", ADMIN)
    with serve_in_process(old[0]) as client, Client(client.port, ADMIN) as admin:
        assert [each.post("/continue_generation").status_code for each in (client, admin)] == [401, 200]


def test_a_round_of_pause_release_resume_and_update_from_disk(admin, user, new):
    assert admin.ask("/pause_generation", mode="retract")["status"] == "ok"
    assert admin.ask("/release_memory_occupation") is None
    assert user.get("/health").status_code == 200
    assert admin.ask("/resume_memory_occupation", tags=["weights", "kv_cache"]) is None
    reply = admin.ask("/update_weights_from_disk", model_path=str(new[0]), weight_version="1")
    assert reply["success"] and reply["num_paused_requests"] == 0
    assert admin.ask("/continue_generation")["status"] == "ok"
    assert_serves(user, new[1], "1")
    assert admin.ask("/update_weight_version", new_version="2")["new_version"] == "2"
    assert user.ask("/v1/completions", prompt="a", max_tokens=1)["metadata"] == {"weight_version": "2"}


def test_a_server_that_waits_for_its_weights_is_healthy_and_answers_503(admin, user, new):
    admin.ask("/release_memory_occupation")
    admin.ask("/resume_memory_occupation")
    assert [user.get(path).status_code for path in ("/health", "/health_generate", "/ready")] == [200] * 3
    refusal = user.post("/generate", json=GENERATE)
    assert refusal.status_code == 503 and "update_weights_from_disk" in refusal.text
    admin.ask("/update_weights_from_disk", model_path=str(new[0]), weight_version="3")
    assert_serves(user, new[1], "3")


def test_weights_arrive_from_a_group_which_outlives_an_update_that_is_refused(admin, user, old, new):
    group = form_group(admin, "first")
    assert admin.ask("/begin_weight_update")["success"]
    assert broadcast(admin, group, "first", old[1].state_dict(), weight_version="3")["success"]
    assert admin.ask("/end_weight_update")["success"]
    assert_serves(user, old[1], "3")

    reply = broadcast(admin, group, "first", {"nonsense": torch.ones(3)} | new[1].state_dict(), weight_version="4")
    assert not reply["success"] and "nonsense" in reply["message"]
    assert_serves(user, old[1], "3")
    assert broadcast(admin, group, "first", new[1].state_dict(), weight_version="5")["success"]
    assert_serves(user, new[1], "5")
    assert admin.ask("/destroy_weights_update_group", group_name="first")["success"]
    assert "no group" in refusal(admin, "/destroy_weights_update_group", group_name="first")


@pytest.mark.parametrize(("declared", "sent"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)])
def test_a_broadcast_of_another_size_than_declared_is_refused(admin, user, old, new, declared, sent):
    group = form_group(admin, name := str(declared))
    assert broadcast(admin, group, name, old[1].state_dict(), weight_version="6")["success"]
    tensors = {key: each.to(sent) for key, each in new[1].state_dict().items()}
    reply = broadcast(admin, group, name, tensors, dtypes=[str(declared)] * len(tensors), weight_version="7")
    assert not reply["success"] and "dtypes and shapes" in reply["message"]
    assert_serves(user, old[1], "6")
    assert broadcast(admin, group, name, new[1].state_dict(), weight_version="7")["success"]
    assert_serves(user, new[1], "7")


@pytest.mark.slow
def test_python_exits_after_a_shutdown_although_a_join_was_pending(old, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", min(socket.if_nameindex())[1])
    script = JOIN_AND_LEAVE.format(folder=str(old[0]), flags=SMALL | {"watchdog_timeout": 600})
    assert subprocess.run([sys.executable, "-c", script], timeout=90).returncode == 0


def test_sigterm_in_a_pause_ends_the_waiting_requests_and_the_server(old, tmp_path):
    arguments = command("serve", old[0], "--allow-admin-without-key")
    with ThreadPoolExecutor() as threads, serve_as_users_do(arguments, tmp_path / "log") as (process, client):
        client.ask("/pause_generation", mode="retract")
        waiting = threads.submit(client.post, "/generate", json=GENERATE)
        wait_until(lambda: client.load()["waiting"])
        process.terminate()
        assert waiting.result(20).status_code == 503 and "shutting down" in waiting.result().text
        assert process.wait(20) in (0, -signal.SIGTERM)


@pytest.mark.slow
def test_a_trainer_that_stops_halfway_leaves_the_old_weights_serving(old, new, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", min(socket.if_nameindex())[1])
    with serve_in_process(old[0], allow_admin_without_key=True, watchdog_timeout=3) as client:
        reply = broadcast(client, form_group(client, "second"), "second", new[1].state_dict(), sent=9)
        assert not reply["success"] and "has failed" in reply["message"]
        assert_serves(client, old[1], "default")


def test_bad_requests_are_refused_with_their_cause(admin):
    address = {"master_address": "127.0.0.1", "master_port": admin.port, "world_size": 2}
    tensor = {"names": ["a"], "dtypes": ["float32"], "shapes": [[1]]}
    assert "mode" in refusal(admin, "/pause_generation", mode="later")
    assert "tags" in refusal(admin, "/release_memory_occupation", tags=["kv"])
    assert "model_path" in refusal(admin, "/update_weights_from_disk")
    assert "rank_offset" in refusal(admin, "/init_weights_update_group", **address, rank_offset=0)
    assert "gloo" in refusal(admin, "/init_weights_update_group", **address, rank_offset=1)
    assert "equally long" in refusal(admin, "/update_weights_from_distributed", **tensor | {"shapes": []})
    assert "no group" in refusal(admin, "/update_weights_from_distributed", **tensor)
    assert "pickles" in refusal(admin, "/update_weights_from_tensor", serialized_named_tensors=["a"])


def test_neither_the_watchdog_nor_health_takes_a_pause_for_a_hang(old):
    with serve_in_process(old[0], allow_admin_without_key=True, watchdog_timeout=1.5) as client:
        client.ask("/pause_generation", mode="in_place")
        assert client.get("/health").status_code == 200
        with ThreadPoolExecutor() as threads:
            waiting = threads.submit(client.ask, "/generate", **GENERATE)
            wait_until(lambda: client.load()["waiting"])
            time.sleep(2)
            assert client.get("/health").status_code == 200
            client.ask("/continue_generation")
            assert len(waiting.result()["output_ids"]) == 8
