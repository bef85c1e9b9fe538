"""SGLang's own router, in front of our servers."""

import socket
import sys
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from tests.router.support import PREFILL, assert_pages_move, is_idle
from tests.server.routes import bidirectional, every_route
from tests.support.engines import greedy, wait_until
from tests.support.servers import Client, running, serve_in_process
from tests.support.tiny import random_ids

pytestmark = pytest.mark.slow

# The clients come last on the path, so that they replace none of the project's own packages.
LAUNCH = "import sys; sys.path.append(sys.argv.pop(1)); from sglang_router.launch_router import main; main()"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def sglang_router(clients, workers, *arguments):
    def is_up():
        assert process.poll() is None
        with suppress(httpx.ConnectError):
            return client.health() == [True] * workers

    port = free_port()
    addresses = [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--prometheus-host",
        "127.0.0.1",
        "--prometheus-port",
        free_port(),
    ]
    command = [sys.executable, "-c", LAUNCH, clients, *addresses, "--worker-startup-check-interval", 1, *arguments]
    with running(list(map(str, command))) as process, Client(port) as client:
        wait_until(is_up, seconds=120)
        sockets = psutil.Process(process.pid).net_connections()
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
        yield client


@pytest.fixture(scope="module")
def workers(tiny_llama):
    with serve_in_process(tiny_llama) as first, serve_in_process(tiny_llama, dp_size=2) as second:
        yield first, second


@pytest.fixture(scope="module")
def router(installed_clients, workers):
    with sglang_router(installed_clients, 2, "--worker-urls", *(each.url for each in workers)) as client:
        yield client


@every_route
@bidirectional
def test_replies_are_those_of_one_server(router, workers, path, ask):
    named = {} if path == "/generate" else {"model": "any"}  # the router demands one
    for seed in range(4):
        request = {"prompt": f"{seed} " * 20, "max_tokens": 12, "temperature": 0, **named}
        assert ask(router, path, **request) == ask(workers[0], path, **request)


def test_it_reads_each_workers_load_and_flushes_their_caches(router, workers):
    for each in workers:
        each.ask("/generate", input_ids=random_ids(40), sampling_params=greedy(1))
    assert [each["load"] for each in router.get("/get_loads").json()["workers"]] == [0, 0]
    assert router.get("/get_model_info").json()["model_type"] == "llama"
    assert router.post("/flush_cache").status_code == 200
    states = [state for each in workers for state in each.get("/server_info").json()["internal_states"]]
    assert [state["cached_tokens"] for state in states] == [0, 0, 0] and all(map(is_idle, workers))


def test_it_pairs_a_prefill_server_with_a_decode_server(installed_clients, tiny_llama, workers):
    with (
        serve_in_process(tiny_llama, **PREFILL) as prefill,
        serve_in_process(tiny_llama, disaggregation_mode="decode") as decode,
    ):
        port = prefill.get("/server_info").json()["disaggregation_bootstrap_port"]
        pair = ("--pd-disaggregation", "--prefill", prefill.url, port, "--decode", decode.url)
        with sglang_router(installed_clients, 2, *pair) as router:
            assert_pages_move(router, workers[0])
            wait_until(lambda: is_idle(prefill) and is_idle(decode))
