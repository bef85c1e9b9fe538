"""PD disaggregation over HTTP: the bootstrap and DP-rank fields that routers add."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import psutil
import pytest

from tests.kv_cache.support import DECODE, PREFILL, at_once, bootstrap_fields, holds_nothing
from tests.support.engines import greedy, wait_until
from tests.support.servers import command, serve_as_users_do, serve_in_process
from tests.support.tiny import random_ids

TEXT = "A long road runs beside the river, and a mill stands where it ends. "


@pytest.fixture(scope="module")
def decode(tiny_llama):
    with serve_in_process(tiny_llama, **DECODE) as client:
        yield client


@pytest.fixture(scope="module")
def prefill(tiny_llama):
    with serve_in_process(tiny_llama, **PREFILL) as client:
        yield client


@pytest.fixture(scope="module")
def plain(tiny_llama):
    with serve_in_process(tiny_llama) as client:
        yield client


def listed(fields, entries):
    rooms = [fields["bootstrap_room"] + 7 * index for index in range(entries)]
    return {name: [value] * entries for name, value in fields.items()} | {"bootstrap_room": rooms}


@pytest.mark.parametrize(
    ("path", "body", "entries"),
    [
        ("/v1/completions", {"prompt": "1" + TEXT, "n": 2}, None),
        ("/v1/completions", {"prompt": ["2" + TEXT, "3" + TEXT], "n": 2}, 2),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "4" + TEXT}]}, None),
        ("/v1/chat/completions", {"messages": [{"role": "system", "content": TEXT}], "n": 3}, 3),  # one for each sample
    ],
)
def test_openais_routes_transfer_kv_in_each_form_that_routers_send(prefill, decode, plain, path, body, entries):
    fields, body = bootstrap_fields(prefill.get("/server_info").json()), body | {"max_tokens": 9, "seed": 1}
    fields = listed(fields, entries) if entries else fields
    computed, decoded = at_once(lambda client: client.ask(path, **body, **fields), prefill, decode)

    assert decoded["choices"] == plain.ask(path, **body)["choices"] and computed["usage"]["completion_tokens"] == 0
    prompts = len(decoded["choices"]) // body.get("n", 1)
    full_pages = (decoded["usage"]["prompt_tokens"] // prompts - 1) // 16
    assert decoded["usage"]["prompt_tokens_details"]["cached_tokens"] == prompts * full_pages * 16 > 0


def test_both_sides_can_stream(prefill, decode, plain):
    body, fields = (
        {"text": "5" + TEXT, "sampling_params": greedy(9)},
        bootstrap_fields(prefill.get("/server_info").json()),
    )
    computed, decoded = at_once(lambda client: client.events("/generate", **body, **fields), prefill, decode)
    assert len(computed) == 1 and decoded[-1]["meta_info"]["cached_tokens_details"] == {"device": 0, "host": 64}
    assert decoded[-1]["output_ids"] == plain.ask("/generate", **body)["output_ids"]


@pytest.mark.parametrize("path", ["/generate", "/v1/completions", "/v1/chat/completions"])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"bootstrap_host": "127.0.0.1", "bootstrap_room": 0}, "started with --disaggregation-mode"),
        ({"bootstrap_room": 5}, "bootstrap_host is missing"),
        ({"bootstrap_port": 5, "bootstrap_host": "127.0.0.1"}, "bootstrap_room is missing"),
        ({"bootstrap_host": "127.0.0.1", "bootstrap_room": [1, 2]}, "bootstrap_room has 2 entries"),
        ({"bootstrap_host": "a b", "bootstrap_room": 1}, "bootstrap_host: "),
        ({"bootstrap_host": "127.0.0.1", "bootstrap_room": 2**64}, "bootstrap_room: "),
        ({"routed_dp_rank": 1}, "routed_dp_rank is 1, but this server has only 0 to 0"),
        ({"data_parallel_rank": 2}, "routed_dp_rank is 2"),
        ({"routed_dp_rank": -1}, "routed_dp_rank: "),
        ({"routed_dp_rank": 0, "data_parallel_rank": 1}, "they differ"),
    ],
)
def test_fields_that_cannot_be_honoured_are_refused(plain, path, fields, cause):
    body = {"text": "a", "prompt": "a", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    response = plain.post(path, json=body | fields)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]
    assert plain.ask(path, **body, sampling_params=greedy(1), routed_dp_rank=0, bootstrap_room=None)


@pytest.mark.slow
def test_a_prefill_server_that_freezes_is_given_up_at_the_timeout_and_used_again_once_restarted(tiny_llama, tmp_path):
    def cached(seed, paired=True):
        body = {"input_ids": random_ids(100, seed), "sampling_params": greedy(2)} | bootstrap_fields(info)
        replies = at_once(lambda side: side and side.ask("/generate", **body), paired and prefill, decode)
        return replies[1]["meta_info"]["cached_tokens"]

    with serve_in_process(tiny_llama, **DECODE, disaggregation_timeout=3) as decode:
        with serve_as_users_do(command("serve", tiny_llama, **PREFILL), tmp_path / "log") as (process, prefill):
            info, [engine] = prefill.get("/server_info").json(), psutil.Process(process.pid).children()
            assert cached(0) == 96
            engine.suspend()
            try:
                started = time.monotonic()
                assert cached(1, paired=False) == 0 and 3 < time.monotonic() - started < 10
            finally:
                engine.kill()
        same_port = PREFILL | {"disaggregation_bootstrap_port": info["disaggregation_bootstrap_port"]}
        with serve_as_users_do(command("serve", tiny_llama, **same_port), tmp_path / "log") as (_, prefill):
            assert cached(2) == 96


def test_when_a_prefill_server_is_killed_under_load_all_are_answered_and_nothing_is_left(
    tiny_llama, tmp_path, decode, plain
):
    seeds, answers = count(), []

    def client(_):
        while len(answers) < goal:
            body = {"input_ids": random_ids(400, next(seeds)), "sampling_params": greedy(4)}
            paired, started = body | bootstrap_fields(info), time.monotonic()
            threads.submit(prefill.post, "/generate", json=paired)
            answers.append((body, decode.ask("/generate", **paired), time.monotonic() - started))

    with (
        serve_as_users_do(command("serve", tiny_llama, **PREFILL), tmp_path / "log") as (process, prefill),
        ThreadPoolExecutor(16) as threads,
    ):
        info, goal = prefill.get("/server_info").json(), 10**6
        family = psutil.Process(process.pid).children(recursive=True)
        listening = [each.laddr for member in family for each in member.net_connections() if each.status == "LISTEN"]
        clients = threads.map(client, range(6))
        try:
            wait_until(lambda: len(answers) >= 12)
            process.kill()
        finally:
            goal = len(answers) + 18
        list(clients)

    assert listening == [("127.0.0.1", info["disaggregation_bootstrap_port"])]
    assert max(seconds for _, _, seconds in answers) < 10
    assert {reply["meta_info"]["cached_tokens"] for _, reply, _ in answers} == {0, 384}
    assert all(reply["output_ids"] == plain.ask("/generate", **body)["output_ids"] for body, reply, _ in answers)
    wait_until(lambda: holds_nothing(decode.load()), seconds=10)
    wait_until(lambda: all(not each.is_running() or each.status() == "zombie" for each in family), seconds=10)
