"""The router in front of real servers."""

import socket
from contextlib import ExitStack

import psutil
import pytest

from headrace.router.workers import RemoteWorker
from tests.router.mocks import route_in_process
from tests.router.support import ONE_AT_A_TIME, is_idle, states, survive
from tests.server.routes import bidirectional, body_for, every_route
from tests.support.engines import greedy, wait_until
from tests.support.servers import Client, command, has_ended, route_as_users_do, serve_as_users_do, serve_in_process
from tests.support.tiny import random_ids

ADMIN, USER = "admin-key", "user-key"


@pytest.fixture(scope="module")
def workers(tiny_llama):
    keys = {"api_key": USER, "admin_api_key": ADMIN}
    with serve_in_process(tiny_llama, **keys) as first, serve_in_process(tiny_llama, **keys) as second:
        yield first, second


@pytest.fixture(scope="module")
def router(workers):
    with route_in_process(*(each.url for each in workers), "--health-check-interval-secs", 1, key=USER) as client:
        yield client


@every_route
@bidirectional
def test_replies_are_those_of_one_server(router, workers, path, ask):
    for seed in range(2):
        assert ask(router, path, max_tokens=12, seed=seed) == ask(workers[0], path, max_tokens=12, seed=seed)


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("GET", "/get_model_info", ""),
        ("GET", "/v1/models/no%2Fsuch%20model", ""),
        ("GET", "/flush_cache?timeout=soon", ""),
        ("GET", "/nowhere", ""),
        ("POST", "/tokenize", '{"prompt": "one"}'),
        ("PUT", "/generate", '{"text": '),
        ("POST", "/generate", "[1]"),
        ("POST", "/generate", "[" * 100_000),
        ("POST", "/v1/completions", '{"prompt": "a", "temperature": NaN}'),
        ("POST", "/v1/messages/count_tokens", '{"messages": [{"role": "user", "content": "a"}]}'),
    ],
    ids=lambda value: value[:24],
)
def test_other_routes_and_refusals_pass_through(router, workers, method, path, body):
    routed, direct = (each.request(method, path, content=body) for each in (router, workers[0]))
    assert (routed.status_code, routed.text) == (direct.status_code, direct.text)
    assert routed.headers["content-type"] == direct.headers["content-type"]


def test_a_conversation_returns_to_its_worker_and_a_flush_reaches_all(router, workers):
    talks = [[{"role": "user", "content": f"{topic} " * 40}] for topic in ("red", "green", "blue", "grey")]
    lengths = [
        router.ask("/v1/chat/completions", messages=talk, max_tokens=1)["usage"]["prompt_tokens"] for talk in talks
    ]
    for talk, length in reversed(list(zip(talks, lengths, strict=True))):
        longer = [*talk, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
        usage = router.ask("/v1/chat/completions", messages=longer, max_tokens=1)["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == length // 16 * 16
    assert [(each["worker"], each["cached_tokens"] > 0) for each in states(router)] == [(w.url, True) for w in workers]
    with Client(router.port, ADMIN) as admin:
        assert admin.post("/flush_cache").text.startswith("Cache flushed.")
    assert [each.load()["cached_tokens"] for each in workers] == [0, 0]


def test_keys_are_judged_by_the_workers_and_control_requests_reach_all(router, workers):
    with Client(router.port) as stranger, Client(router.port, ADMIN) as admin:
        assert stranger.get("/health").status_code == 200
        assert f'worker_healthy{{role="regular",worker="{workers[1].url}"}} 1.0' in router.get("/metrics").text
        assert 'worker_healthy{role="regular",worker="1"} 1.0' in stranger.get("/metrics").text
        for client, path in ((stranger, "/generate"), (router, "/update_weight_version")):
            assert client.post(path, json={}).status_code == 401
        assert stranger.get("/server_info").status_code == 401
        assert admin.ask("/update_weight_version", new_version="7")["success"]
    assert [each.get("/model_info").json()["weight_version"] for each in workers] == ["7", "7"]
    assert [row["worker"] for row in router.get("/get_load").json()] == [each.url for each in workers]


def test_a_stranger_learns_no_workers_address_and_sways_no_routing(router, workers):
    def routed():
        return [line for line in router.get("/metrics").text.splitlines() if "requests_total{" in line]

    before = routed()
    with Client(router.port, "wrong") as stranger:
        for path in ("/generate", "/v1/messages", "/flush_cache", "/init_weights_update_group", "/get_load"):
            with Client(workers[0].port, "wrong") as direct:
                reply, expected = stranger.post(path, json={}), direct.post(path, json={})
            assert (reply.status_code, reply.text) == (401, expected.text)
        assert stranger.get("/workers").status_code == 401
        with socket.create_connection(("127.0.0.1", router.port), timeout=30) as connection:
            # The router takes these headers. With its own added, the worker refuses them before it looks for a key.
            connection.sendall(b"GET /workers HTTP/1.1\r\nName: ".ljust((64 << 10) - 4, b"a") + b"\r\n\r\n")
            assert connection.recv(12) == b"HTTP/1.1 431"
        assert "127.0.0.1" not in stranger.get("/metrics").text
        assert routed() == before
        assert stranger.get("/playground/app.js/").headers["location"] == "/playground/app.js"
    assert [each["url"] for each in router.get("/workers").json()["workers"]] == [each.url for each in workers]
    assert router.get("/v1/models", headers={"Host": "proxy.example"}).status_code == 200


def test_a_client_that_leaves_its_stream_frees_the_worker(router, forward_hook):
    forward_hook.delay = 0.02
    with router.stream(
        "POST", "/generate", json=body_for("/generate", max_tokens=1000, ignore_eos=True) | {"stream": True}
    ):
        assert not is_idle(router)
    wait_until(lambda: is_idle(router), seconds=10)
    assert forward_hook.steps < 1000


@pytest.mark.slow
def test_a_worker_that_is_killed_under_load_fails_only_its_stream_and_may_come_back(tiny_llama, tmp_path):
    arguments = command("serve", tiny_llama, *ONE_AT_A_TIME)
    with (
        serve_as_users_do(arguments, tmp_path / "doomed") as (process, doomed),
        serve_in_process(tiny_llama, max_running_requests=1, allow_admin_without_key=True) as other,
        route_as_users_do([doomed.url, other.url], tmp_path / "router", fork=False) as (routing, router),
    ):
        [engine] = psutil.Process(process.pid).children()
        assert not any("torch" in mapping.path for mapping in psutil.Process(routing.pid).memory_maps())
        assert f"The worker {doomed.url} has failed" in survive(router, process.kill)["message"]
        assert router.health() == [False, True]
        wait_until(lambda: has_ended(engine))
        with serve_in_process(tiny_llama, port=doomed.port) as reborn:
            wait_until(lambda: all(router.health()))
            for seed in (200, 201):
                router.ask("/generate", input_ids=random_ids(40, seed), sampling_params=greedy(1))
            assert reborn.load()["cached_tokens"] == 32
        routing.terminate()
        assert routing.wait(30) == 0


def test_a_worker_that_missed_an_update_stays_out_until_it_has_caught_up(tiny_llama, workers, caplog):
    update = {"model_path": str(tiny_llama)}
    with ExitStack() as stack:
        with serve_in_process(tiny_llama, api_key=USER, admin_api_key=ADMIN) as first:
            router = stack.enter_context(route_in_process(workers[0].url, first.url, key=USER))
            admin = stack.enter_context(Client(router.port, ADMIN))
        wait_until(lambda: router.health() == [True, False])
        admin.ask("/update_weights_from_disk", **update, weight_version="new")
        with serve_in_process(tiny_llama, first.port, api_key=USER, admin_api_key=ADMIN):
            wait_until(lambda: "its weight_version is 'default', and not 'new'" in caplog.text)
            assert router.health() == [True, False]
            admin.ask("/update_weights_from_disk", **update, weight_version="newer")
            wait_until(lambda: all(router.health()))


def test_a_worker_that_is_still_paused_when_it_comes_back_gets_no_requests(workers, monkeypatch, caplog):
    away, check = workers[1], RemoteWorker._check

    async def unreachable(worker):
        return "it is cut off" if worker.url == away.url else await check(worker)

    with route_in_process(*(each.url for each in workers), key=USER) as router, Client(router.port, ADMIN) as admin:
        admin.ask("/pause_generation", mode="in_place")
        with monkeypatch.context() as patch:
            patch.setattr(RemoteWorker, "_check", unreachable)
            wait_until(lambda: router.health() == [True, False])
            admin.ask("/continue_generation")
        wait_until(lambda: "its state is 'paused', and not 'running'" in caplog.text)
        for _ in range(2):
            router.ask("/generate", text="a", sampling_params=greedy(1))
        with Client(away.port, ADMIN) as direct:
            direct.ask("/continue_generation")
        wait_until(lambda: all(router.health()))


def test_workers_whose_memory_is_released_stay_in_the_pool_and_can_be_given_weights(tiny_llama, router, workers):
    body = {"input_ids": random_ids(20), "sampling_params": greedy(4)}
    expected = router.ask("/generate", **body)["output_ids"]
    with Client(router.port, ADMIN) as admin:
        for action, cause in (("release", "memory is released"), ("resume", "weights are undefined")):
            admin.ask(f"/{action}_memory_occupation")
            for stream in (False, True):
                refused = router.post("/generate", json=body | {"stream": stream})
                assert refused.status_code == 503 and cause in refused.text
            assert [each.get("/health").status_code for each in workers] == [200, 200]
        admin.ask("/update_weights_from_disk", model_path=str(tiny_llama))
    assert router.health() == [True, True]
    assert [router.ask("/generate", **body)["output_ids"] for _ in range(2)] == [expected] * 2


def test_no_bad_request_counts_against_a_worker(router):
    for _ in range(3):
        refused = router.post("/generate", content=b" " * (16 << 20), headers={"authorization": b"Bearer \xff"})
        assert refused.status_code == 401
    assert router.post("/generate", content=b" " * (65 << 20)).status_code == 413
    assert router.post("/generate", content=b'{"\xff": ["\xff"], "text": ["\xff"]}').status_code == 400
    failures = [line for line in router.get("/metrics").text.splitlines() if "failures_total{" in line]
    assert [line.split()[-1] for line in failures] == ["0.0", "0.0"]
