"""Data parallelism (--dp), with real engines."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import torch
from torch.distributed import distributed_c10d as c10d

from headrace.errors import RequestError, StartupError
from headrace.launch.args.resolve import resolve_flags
from headrace.launch.replicas import connect
from headrace.launch.tokenizer_bundle import open_tokenizer_bundle
from tests.router.support import ONE_AT_A_TIME, states, survive
from tests.support.engines import greedy, open_engine, wait_until
from tests.support.servers import command, has_ended, serve_as_users_do
from tests.support.tiny import random_ids, random_model, reference_logprobs
from tests.weight_sync.support import assert_done, assert_lacks, release_and_resume, retrained

PROMPTS = [random_ids(40 + seed, seed) for seed in range(6)]


@pytest.fixture(scope="module")
def pair(tiny_llama):
    with open_engine(tiny_llama, dp_size=2, enable_weights_cpu_backup=True) as engine:
        yield engine


def loads(engine, name):
    return [state[name] for state in engine.get_server_info()["internal_states"]]


def outputs(engine):
    sampling = {"max_new_tokens": 12, "n": 2, "sampling_seed": 3}
    replies = engine.generate(input_ids=PROMPTS, sampling_params=sampling, return_logprob=True)
    return [(reply["text"], reply["meta_info"]["output_token_logprobs"]) for reply in replies]


def test_replicas_share_the_work_and_reply_as_one_engine_does(pair, tiny_llama):
    with open_engine(tiny_llama) as alone:
        assert outputs(pair) == outputs(alone)
    assert pair.get_server_info()["dp_size"] == 2 and loads(pair, "dp_rank") == [0, 1]
    assert all(loads(pair, "cached_tokens"))
    assert pair.flush_cache().success and loads(pair, "cached_tokens") == [0, 0]


def test_a_prompt_returns_to_the_replica_that_has_it(pair):
    pair.generate(input_ids=PROMPTS, sampling_params=greedy(1))
    for prompt in reversed(PROMPTS):
        assert pair.generate(input_ids=[*prompt, 1], sampling_params=greedy(1))["meta_info"]["cached_tokens"] == 32


def test_a_pinned_request_goes_to_its_replica_wherever_its_prefix_is(pair):
    assert pair.flush_cache().success
    for rank, cached in ((1, [0, 32]), (0, [32, 32])):
        pair.generate(input_ids=PROMPTS[0], sampling_params=greedy(1), routed_dp_rank=rank)
        assert loads(pair, "cached_tokens") == cached


def assert_all_serve(engine, model, version):
    replies = engine.generate(input_ids=PROMPTS, sampling_params=greedy(1), return_logprob=True)
    assert all(loads(engine, "cached_tokens"))
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        [(logprob, _, _)] = reply["meta_info"]["output_token_logprobs"]
        assert logprob == pytest.approx(reference_logprobs(model, prompt)[-1].max().item(), abs=1e-3)
        assert reply["meta_info"]["weight_version"] == version


def test_broadcasts_and_tensors_reach_every_replica(pair, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", min(socket.if_nameindex())[1])  # the loopback
    new = retrained(old := random_model())
    tensors, timeout = new.state_dict(), timedelta(seconds=60)
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    with ThreadPoolExecutor() as threads:
        joined = threads.submit(pair.init_weights_update_group, *address, 1, 3, "replicas", "gloo")
        store = torch.distributed.TCPStore(*address, 3, True, timeout, master_listen_fd=listener.detach())
        prefixed = c10d.PrefixStore("replicas", store)
        group, _ = c10d._new_process_group_helper(3, 0, [], "gloo", prefixed, group_name="replicas", timeout=timeout)
        assert_done(joined.result())
        layouts = [each.dtype for each in tensors.values()], [each.shape for each in tensors.values()]
        update = threads.submit(pair.update_weights_from_distributed, tensors, *layouts, "replicas", weight_version="1")
        for tensor in tensors.values():
            group.broadcast(tensor, 0).wait()
        assert_done(update.result())
    assert_done(pair.destroy_weights_update_group("replicas"))
    assert_all_serve(pair, new, "1")
    assert_done(pair.update_weights_from_tensor(old.state_dict(), weight_version="2"))
    assert_all_serve(pair, old, "2")


def test_no_replica_releases_its_memory_while_another_has_a_request(pair, forward_hook):
    forward_hook.delay = 0.01
    stream = pair.generate(input_ids=PROMPTS[0], sampling_params=greedy(900), stream=True)
    next(stream)
    with pytest.raises(RequestError, match="while a replica has requests"):
        pair.release_memory_occupation()
    before = outputs(pair)
    pair.pause_generation()
    assert list(stream)[-1]["meta_info"]["finish_reason"]["type"] == "abort"
    pair.release_memory_occupation()
    pair.resume_memory_occupation()
    pair.continue_generation()
    assert outputs(pair) == before and loads(pair, "used_tokens") == [0, 0]


def test_each_replica_refuses_after_a_release_until_it_has_its_weights(tiny_llama):
    with open_engine(tiny_llama, dp_size=2) as engine:
        before = outputs(engine)
        release_and_resume(engine)
        for rank in (None, 0, 1):
            assert_lacks(engine, routed_dp_rank=rank)
        assert_done(engine.update_weights_from_disk(tiny_llama))
        assert outputs(engine) == before


def test_shutting_down_ends_the_threads_of_all_replicas(tiny_llama):
    before = set(threading.enumerate())
    with open_engine(tiny_llama, dp_size=3):
        engines = [thread for thread in set(threading.enumerate()) - before if thread.name == "headrace-engine"]
    assert len(engines) == 3 and not any(thread.is_alive() for thread in engines)


def test_each_replica_is_given_gpus_of_its_own(tiny_llama):
    flags = resolve_flags({"model_path": tiny_llama, "dp": 3, "tp": 2, "base_gpu_id": 1, "gpu_id_step": 2})
    _, replicas = connect(flags, open_tokenizer_bundle(flags, trusted=True), [None] * 3)
    assert [(config.flags.base_gpu_id, config.engines_on_node) for config, _ in replicas] == [(1, 3), (5, 3), (9, 3)]
    with pytest.raises(StartupError, match="Use --base-gpu-id"):
        open_engine(tiny_llama, dp_size=2, device="cuda:1")


@pytest.mark.slow
def test_a_server_outlives_a_replica_that_is_killed_under_load_but_not_the_last(tiny_llama, tmp_path):
    arguments = command("serve", tiny_llama, "--enable-metrics", *ONE_AT_A_TIME, dp_size=2)
    with serve_as_users_do(arguments, tmp_path / "log") as (process, server):
        first, second = sorted(psutil.Process(process.pid).children(), key=lambda child: child.pid)
        assert [row["dp_rank"] for row in server.get("/get_load").json()] == [0, 1]
        assert server.get("/metrics").text.count("} 4096.0\n") == 2
        assert [row["dp_rank"] for row in server.get("/v1/loads?dp_rank=1").json()["loads"]] == [1]
        error = survive(server, first.kill)
        assert error["code"] == 503 and "Replica 0 has failed" in error["message"]
        assert [state["dp_rank"] for state in states(server)] == [1] and server.get("/health").status_code == 200
        wait_until(lambda: not first.is_running())
        second.kill()
        assert process.wait(30) != 0 and has_ended(second)
    assert "Traceback" not in (tmp_path / "log").read_text()


@pytest.mark.slow
def test_a_replica_of_two_ranks_goes_whole_when_one_of_them_is_killed(tiny_llama, tmp_path):
    arguments = command("serve", tiny_llama, dp_size=2, tp_size=2)
    with serve_as_users_do(arguments, tmp_path / "log") as (process, server):
        expected = server.ask("/generate", input_ids=PROMPTS, sampling_params=greedy(8))
        leader, _ = psutil.Process(process.pid).children()
        [worker] = leader.children()
        worker.kill()
        replies = server.ask("/generate", input_ids=PROMPTS, sampling_params=greedy(8))
        assert [reply["output_ids"] for reply in replies] == [reply["output_ids"] for reply in expected]
        wait_until(lambda: has_ended(leader), seconds=10)


@pytest.mark.slow
def test_a_replica_that_hangs_is_ended_and_the_other_answers(tiny_llama, tmp_path):
    arguments = command("serve", tiny_llama, dp_size=2, watchdog_timeout=3)
    with serve_as_users_do(arguments, tmp_path / "log") as (process, server):
        expected = server.ask("/generate", input_ids=PROMPTS, sampling_params=greedy(8))
        hung, _ = psutil.Process(process.pid).children()
        hung.suspend()
        replies = server.ask("/generate", input_ids=PROMPTS, sampling_params=greedy(8))
        assert [reply["output_ids"] for reply in replies] == [reply["output_ids"] for reply in expected]
        wait_until(lambda: has_ended(hung))
