"""PD disaggregation: the router in front of real prefill and decode servers."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.router.mocks import route_in_process
from tests.router.support import PATIENCE, PREFILL, assert_pages_move, is_idle
from tests.support.engines import greedy, wait_until
from tests.support.servers import command, serve_as_users_do, serve_in_process
from tests.support.tiny import random_ids


@pytest.fixture(scope="module")
def alone(tiny_llama):
    with serve_in_process(tiny_llama) as client:
        yield client


@pytest.fixture(scope="module")
def decode(tiny_llama):
    """A transfer whose peer dies as it connects holds its host pages until the timeout."""
    with serve_in_process(tiny_llama, disaggregation_mode="decode", dp_size=2, disaggregation_timeout=5) as client:
        yield client


def test_a_pair_replies_as_one_server_does_from_the_prefill_servers_pages(tiny_llama, alone, decode):
    with (
        serve_in_process(tiny_llama, **PREFILL) as prefill,
        route_in_process("--prefill", prefill.url, "--decode", decode.url) as router,
    ):
        assert_pages_move(router, alone)
        wait_until(lambda: is_idle(router))


@pytest.mark.slow
def test_no_request_fails_when_the_prefill_server_is_killed_under_load(tiny_llama, alone, decode, tmp_path):
    def ask(server, seed):
        return server.ask("/generate", input_ids=random_ids(600, seed), sampling_params=greedy(8))

    with (
        serve_as_users_do(command("serve", tiny_llama, **PREFILL), tmp_path / "log") as (process, prefill),
        route_in_process("--prefill", prefill.url, "--decode", decode.url) as router,
        ThreadPoolExecutor(8) as threads,
    ):
        pending = [threads.submit(ask, router, seed) for seed in range(100, 148)]
        pending[8].result()
        process.kill()
        killed = time.monotonic()
        replies = [each.result() for each in pending]
        assert time.monotonic() - killed < PATIENCE
        wait_until(lambda: is_idle(decode), seconds=PATIENCE)
    assert [each["output_ids"] for each in replies] == [ask(alone, seed)["output_ids"] for seed in range(100, 148)]
    assert [replies[index]["meta_info"]["cached_tokens"] for index in (0, -1)] == [592, 0]
