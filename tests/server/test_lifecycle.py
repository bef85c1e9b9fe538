"""A request's lifecycle over HTTP: context limits, queueing, aborts and failures."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.routes import bidirectional, body_for, every_route, whole
from tests.support.engines import wait_until
from tests.support.servers import serve_in_process

KEY = "made-up-key"
LONG = {"max_tokens": 500, "ignore_eos": True}


@pytest.fixture(scope="module")
def short_context(tiny_llama):
    with serve_in_process(tiny_llama, context_length=64) as client:
        yield client


@pytest.fixture(scope="module")
def narrow(tiny_llama):
    flags = {"max_running_requests": 3, "max_queued_requests": 4, "chunked_prefill_size": 8, "api_key": KEY}
    with serve_in_process(tiny_llama, **flags) as client:
        yield client


def send_and_hold(server, path, body):
    content = json.dumps(body)
    connection = socket.create_connection(("127.0.0.1", server.port))
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(content)}\r\n\r\n"
    connection.sendall((head + content).encode())
    return connection


@every_route
@pytest.mark.parametrize("new", [1, 16])
def test_a_request_is_served_in_full_if_it_fits_the_context_and_else_refused(short_context, path, new):
    for length in (47, 48, 49, 63, 64, 65):
        request = {"prompt": [1] * length, "max_tokens": new, "ignore_eos": True}
        if length + new <= 64:
            assert whole(short_context, path, **request)[1:] == ("length", new)
            continue
        response = short_context.post(path, json=body_for(path, **request) | {"stream": True})
        assert response.status_code == 400
        assert f"maximum context length is 64 tokens, but the request needs {length + new}" in response.text


@pytest.mark.parametrize("path", ["/generate", "/v1/chat/completions"])
def test_a_request_with_no_limit_runs_to_the_end_of_the_context(short_context, path):
    assert whole(short_context, path, prompt=[1] * 40, max_tokens=None, ignore_eos=True)[1:] == ("length", 24)


@bidirectional
def test_auto_truncation_cuts_the_prompt_and_clamps_the_budget(tiny_llama, ask):
    with serve_in_process(tiny_llama, context_length=64, allow_auto_truncate=True) as server:
        counts = [ask(server, "/generate", prompt=[1] * length, **LONG)[2] for length in (40, 100)]
    assert counts == [24, 1]


def test_a_request_larger_than_the_pool_is_refused_at_once(tiny_llama):
    with serve_in_process(tiny_llama, context_length=256, max_total_tokens=128) as server:
        for length, new in [(200, 1), (120, 24)]:
            response = server.post("/generate", json=body_for("/generate", [1] * length, new))
            assert response.status_code == 400 and "128 tokens" in response.text
        assert whole(server, "/generate", prompt=[1] * 104, max_tokens=24, ignore_eos=True)[2] == 24


@pytest.mark.parametrize("path", ["/generate", "/v1/chat/completions"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("when", ["queued", "in prefill", "in decode"])
def test_a_client_that_leaves_frees_its_slots_and_pages(narrow, forward_hook, path, stream, when):
    forward_hook.delay = 0.01
    body = body_for(path, [1] * (500 if when == "in prefill" else 4), n=3, **LONG) | {
        "stream": stream,
        "cache_salt": f"{path}{stream}",
    }
    with send_and_hold(narrow, path, body):
        wait_until(lambda: forward_hook.steps > 3)
        if when == "queued":
            with send_and_hold(narrow, path, body):
                wait_until(lambda: narrow.load()["waiting"] == 3)
            wait_until(lambda: narrow.load()["waiting"] == 0)
            assert narrow.load()["running"] == 3
    left_at = forward_hook.steps
    wait_until(lambda: narrow.load().items() >= {"running": 0, "waiting": 0, "used_tokens": 0}.items())
    assert forward_hook.steps - left_at < 30


def test_a_busy_server_refuses_a_flush_and_an_overflow_and_obeys_an_abort(narrow, forward_hook):
    forward_hook.delay = 0.01
    with ThreadPoolExecutor() as pool:
        call = pool.submit(narrow.ask, "/v1/completions", **body_for("/v1/completions", n=6, rid="mine", **LONG))
        wait_until(lambda: forward_hook.steps > 3)
        assert narrow.post("/flush_cache").status_code == 400
        overflow = narrow.post("/generate", json=body_for("/generate", n=2))
        assert (overflow.status_code, overflow.json()["error"]["message"]) == (503, "The request queue is full.")
        for harmless in ({}, {"rid": ""}, {"rid": "other"}):
            assert narrow.post("/abort_request", json=harmless).status_code == 200
        assert narrow.load()["running"] == 3

        flush = pool.submit(narrow.post, "/flush_cache?timeout=30")
        narrow.post("/abort_request", json={"rid": "mine"})
        assert [choice["finish_reason"] for choice in call.result()["choices"]] == ["abort"] * 6
        assert flush.result().status_code == 200
    assert narrow.load()["cached_tokens"] == 0


def test_a_client_that_does_not_read_stalls_nobody_and_its_events_merge(server, forward_hook):
    """Each event of /generate repeats all so far, so these thousand would come to over 100 MB."""
    forward_hook.delay = 0.001
    body = body_for("/generate", max_tokens=1000, ignore_eos=True) | {"return_logprob": True, "top_logprobs_num": 10}
    with server.stream("POST", "/generate", json=body | {"stream": True}) as unread:
        assert whole(server, "/generate", max_tokens=5, ignore_eos=True)[2] == 5
        wait_until(lambda: forward_hook.steps >= 1000 and not server.load()["running"], seconds=120)
        assert server.load()["used_tokens"] == 0
        received = unread.read()
    assert len(received) < 16 << 20  # the kernel's own buffers hold several
    assert len(json.loads(received.split(b"data: ")[-2])["output_ids"]) == 1000


@pytest.mark.parametrize(("fault", "message"), [("raises", "the device is on fire"), ("hangs", "hangs")])
def test_when_a_step_fails_waiting_clients_hear_why_and_health_turns_503(tiny_llama, forward_hook, fault, message):
    with serve_in_process(tiny_llama, watchdog_timeout=2) as server, ThreadPoolExecutor() as pool:
        forward_hook.delay = 0.01
        plain = pool.submit(server.post, "/generate", json=body_for("/generate", **LONG))
        stream = pool.submit(server.events, "/v1/completions", **body_for("/v1/completions", **LONG))
        wait_until(lambda: server.load()["running"] == 2)
        steps = forward_hook.steps
        wait_until(lambda: forward_hook.steps > steps + 3)
        if fault == "raises":
            forward_hook.error = RuntimeError(message)
        else:
            forward_hook.open.clear()

        assert plain.result().status_code == 503 and message in plain.result().text
        assert message in stream.result()[-1]["error"]["message"]
        assert server.get("/health").status_code == 503
        forward_hook.open.set()


@pytest.mark.slow
def test_a_prefill_longer_than_the_watchdogs_patience_stays_healthy(tiny_llama, forward_hook):
    with (
        serve_in_process(tiny_llama, watchdog_timeout=2, chunked_prefill_size=16) as server,
        ThreadPoolExecutor() as pool,
    ):
        forward_hook.delay = 0.1
        call = pool.submit(whole, server, "/generate", prompt=[1] * 480, max_tokens=1)
        wait_until(lambda: forward_hook.steps > 25)
        assert server.get("/health").status_code == 200
        assert call.result()[2] == 1


def test_the_queue_is_capped_when_pages_and_not_slots_are_what_is_short(tiny_llama, forward_hook):
    with serve_in_process(tiny_llama, max_total_tokens=600, max_queued_requests=1) as server:
        forward_hook.delay = 0.01
        first, second = (body_for("/generate", [token] * 300, 280, ignore_eos=True) for token in (1, 2))
        with send_and_hold(server, "/generate", first), send_and_hold(server, "/generate", second):
            wait_until(lambda: server.load().items() >= {"running": 1, "waiting": 1}.items())
            assert server.post("/generate", json=body_for("/generate")).status_code == 503
