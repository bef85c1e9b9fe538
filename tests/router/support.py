"""Assertions shared by the tests of the router and of --dp."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from tests.support.engines import greedy, wait_until
from tests.support.servers import Client
from tests.support.tiny import random_ids

WHOLES, PATIENCE = 4, 10
ONE_AT_A_TIME = ["--allow-admin-without-key", "--max-running-requests", "1"]  # what `survive` needs of a server
PREFILL = {"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": 0}


def states(server):
    return server.get("/server_info").json()["internal_states"]


def unfinished(server):
    return sum(state["running"] + state["waiting"] for state in states(server))


def is_idle(server):
    return not unfinished(server) and not any(
        each["used_tokens"] or each["host_used_tokens"] for each in states(server)
    )


def assert_pages_move(router, alone):
    """The prompts are new to the decode server, so all that it finds cached has come from the prefill server."""
    batch = {"input_ids": [random_ids(70, seed) for seed in (0, 1)], "sampling_params": greedy(8)}
    for reply, expected in zip(router.ask("/generate", **batch), alone.ask("/generate", **batch), strict=True):
        assert (reply["output_ids"], reply["meta_info"]["cached_tokens"]) == (expected["output_ids"], 64)
    chat = {"model": "any", "messages": [{"role": "user", "content": "a" * 70}], "n": 2, "seed": 1, "max_tokens": 8}
    reply, expected = (each.ask("/v1/chat/completions", **chat) for each in (router, alone))
    assert reply["choices"] == expected["choices"] and reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 80
    stream = {"input_ids": random_ids(70, 2), "sampling_params": greedy(8)}
    reply, expected = (each.events("/generate", **stream)[-1] for each in (router, alone))
    assert (reply["text"], reply["meta_info"]["cached_tokens"]) == (expected["text"], 64)


def last_event(stream):
    """The event before [DONE], and when it came."""
    return json.loads(stream.read().split(b"\n\n")[-3].removeprefix(b"data: ")), time.monotonic()


def survive(server, kill):
    """Kills one of two engines, each with a stream under way and whole replies queued. Returns the one error."""
    bodies = [{"input_ids": random_ids(40, seed), "sampling_params": greedy(40)} for seed in range(WHOLES)]
    expected = [server.ask("/generate", **body)["output_ids"] for body in bodies]
    long = {"sampling_params": greedy(600, n=4), "stream": True}  # it must outlast the wait for the pause
    with ThreadPoolExecutor(WHOLES + 2) as threads, ExitStack() as stack:
        streams = [
            stack.enter_context(server.stream("POST", "/generate", json=long | {"input_ids": random_ids(40, seed)}))
            for seed in (100, 101)
        ]
        server.ask("/pause_generation", mode="in_place")
        before = unfinished(server)
        wholes = [threads.submit(stack.enter_context(Client(server.port)).ask, "/generate", **each) for each in bodies]
        wait_until(lambda: unfinished(server) == before + WHOLES)
        server.ask("/continue_generation")
        kill()
        killed = time.monotonic()
        endings = list(threads.map(last_event, streams))
        assert [whole.result()["output_ids"] for whole in wholes] == expected
    assert is_idle(server)
    [(error, told)] = [(event["error"], when) for event, when in endings if "error" in event]
    assert told - killed < PATIENCE
    return error
