"""The router in front of workers that fail at chosen moments."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from headrace.errors import StartupError
from tests.router.mocks import Exchange, route_in_process, router_options
from tests.support.engines import wait_until
from tests.support.servers import Client

QUESTION = {"model": "any", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "stream": True}
EARLY_FAILURES = {
    "no reply": Exchange.vanish,
    "only headers": Exchange.break_off,
    "half an event": lambda exchange: exchange.break_off(b'data: {"te'),
    "a full queue": lambda exchange: exchange.reply({"error": {"message": "The request queue is full."}}, 503),
}


@pytest.mark.parametrize("failure", EARLY_FAILURES)
def test_another_worker_takes_over_until_the_first_event(mock, failure):
    failing, working = mock(EARLY_FAILURES[failure]), mock()
    with route_in_process(failing.url, working.url) as router:
        assert router.ask("/generate", text="a") == {"from": working.url}
    assert failing.bodies == working.bodies == [{"text": "a"}]


def test_retries_are_limited_and_a_bad_request_gets_none(mock):
    workers = [mock(EARLY_FAILURES["a full queue"]) for _ in range(3)]
    with route_in_process(*(each.url for each in workers), "--retry-max-retries", 1) as router:
        response = router.post("/generate", json={})
        assert (response.status_code, response.json()["error"]["message"]) == (503, "The request queue is full.")
        workers[2].on_post = lambda exchange: exchange.reply({}, 400)
        assert router.post("/generate", json={}).status_code == 400
    assert [len(each.bodies) for each in workers] == [1, 1, 1]


def test_after_the_first_event_each_protocol_gets_an_error_that_its_client_raises(mock):
    failing = mock(lambda exchange: exchange.break_off(b'event: ping\ndata: {"type": "ping"}\n\ndata: {"ha', b"lf"))
    with route_in_process(failing.url) as router:
        gpt = openai.OpenAI(base_url=router.openai_url, api_key="none", max_retries=0)
        claude = anthropic.Anthropic(base_url=router.url, api_key="none", max_retries=0)
        for start in (
            lambda: gpt.chat.completions.create(**QUESTION),
            lambda: gpt.responses.create(model="any", input="a", stream=True),
            lambda: claude.messages.create(**QUESTION),
        ):
            wait_until(lambda: all(router.health()))
            stream = start()
            with pytest.raises((openai.APIError, anthropic.APIError), match=f"The worker {failing.url} has failed"):
                list(stream)


def test_a_silent_worker_loses_its_requests_and_is_used_again_when_it_is_back(mock):
    silent, working = mock(Exchange.hang), mock()
    with route_in_process(silent.url, working.url, "--health-check-timeout-secs", 0.5) as router:
        with ThreadPoolExecutor() as threads:
            reply = threads.submit(router.ask, "/generate")
            wait_until(lambda: silent.bodies)
            silent.on_health = Exchange.hang
            assert reply.result() == {"from": working.url} and router.health() == [False, True]
        wait_until(lambda: "/generate" in silent.abandoned)
        silent.on_health = silent.on_post = lambda exchange: exchange.reply("back")
        wait_until(lambda: all(router.health()))
        assert "back" in [router.ask("/generate") for _ in range(2)]


def test_a_worker_that_drains_keeps_its_request_and_hears_aborts(mock):
    def reply_once_aborted(exchange):
        wait_until(lambda: {"abort_all": True} in draining.bodies)
        exchange.reply("done")

    draining = mock(reply_once_aborted)
    with route_in_process(draining.url) as router, ThreadPoolExecutor() as threads:
        reply = threads.submit(router.ask, "/generate")
        wait_until(lambda: draining.bodies)
        draining.on_health = lambda exchange: exchange.reply(None, 503)
        wait_until(lambda: router.get("/health").status_code == 503)
        assert "No worker is healthy" in router.post("/v1/completions", json={}).json()["message"]
        router.ask("/abort_request", abort_all=True)
        assert reply.result() == "done"


def test_a_worker_that_gains_a_key_or_fails_is_not_named_to_a_stranger(mock):
    worker = mock()
    with route_in_process(worker.url, key="key") as router, Client(router.port) as stranger:
        assert worker.url in stranger.get("/workers").text
        worker.key = "key"
        wait_until(lambda: stranger.get("/workers").status_code == 401)
        assert "A worker has failed" in stranger.options("/generate").text
        wait_until(lambda: all(router.health()))
        assert worker.url in router.get("/workers").text
        worker.on_health = Exchange.vanish
        wait_until(lambda: not any(router.health()))
        assert worker.url in router.get("/workers").text
        assert [each["url"] for each in stranger.get("/workers").json()["workers"]] == [None]


def test_a_worker_that_was_away_during_an_update_with_no_version_stays_out(mock, caplog):
    present, away = mock(age=0, is_updated=True, names={}), mock(age=1000, is_updated=False, names={})
    with route_in_process(present.url, away.url) as router:
        healthy, away.on_health = away.on_health, Exchange.vanish
        wait_until(lambda: router.health() == [True, False])
        router.ask("/update_weights_from_distributed")
        away.on_health = healthy
        wait_until(lambda: "has missed an update" in caplog.text)
        assert [router.ask("/generate") for _ in range(2)] == [{"from": present.url}] * 2
        away.info["age"] = 0  # a restart, with the weights on its disk
        wait_until(lambda: "has restarted since a trainer sent weights" in caplog.text)
        assert router.health() == [True, False]
        away.info["is_updated"] = True
        wait_until(lambda: all(router.health()))


def test_a_worker_may_restart_from_a_checkpoint_of_the_trainers_version_but_not_with_another_key(mock, caplog):
    present = mock(age=0, is_updated=True, names={"model_path": "first", "weight_version": "2"})
    away = mock(age=0, is_updated=False, names={"model_path": "saved", "weight_version": "2"})
    present.key = away.key = "key"
    with route_in_process(present.url, away.url, key="key") as router:
        healthy, away.on_health = away.on_health, Exchange.vanish
        wait_until(lambda: router.health() == [True, False])
        router.ask("/update_weights_from_disk", model_path="first")
        router.ask("/update_weights_from_distributed", weight_version="2")
        away.key, away.on_health = "other", healthy
        wait_until(lambda: "does not tell what weights it has" in caplog.text)
        assert router.health() == [True, False]
        away.key = "key"
        wait_until(lambda: all(router.health()))


def test_a_worker_that_is_too_busy_for_health_checks_but_streams_stays_up(mock, caplog):
    def stream_through_two_checks(exchange):
        exchange.begin(200, {"content-type": "text/event-stream", "connection": "close"})
        busy.on_health = Exchange.hang
        wait_until(lambda: exchange.wfile.write(b"data: 1\n\n") and len(busy.abandoned) > 1)
        busy.on_health = lambda exchange: exchange.reply(None)
        exchange.vanish()

    busy = mock(stream_through_two_checks)
    with route_in_process(busy.url, "--health-check-timeout-secs", 0.5) as router:
        assert router.post("/generate", json={}).text.endswith("data: 1\n\n")
    assert "is down" not in caplog.text


def test_a_control_request_that_only_some_apply_fails_and_names_them(mock):
    succeeding, refusing = mock(), mock(lambda exchange: exchange.reply({"message": "No room."}, 400))
    with route_in_process(succeeding.url, refusing.url) as router:
        response = router.post("/load_lora_adapter", json={})
    assert response.status_code == 400 and response.json()["success"] is False
    assert all(words in response.json()["message"] for words in (succeeding.url, refusing.url, "No room."))


@pytest.mark.parametrize(
    ("infos", "offsets"), [(({"tp_size": 2, "dp_size": 2}, {"pp_size": 2}), [1, 5]), (({}, {}), [1, 4])]
)
def test_workers_take_consecutive_ranks_in_a_trainers_group(mock, infos, offsets):
    workers = [mock(**info) for info in infos]
    with route_in_process(*(each.url for each in workers)) as router:
        assert router.post("/init_weights_update_group", json={"rank_offset": 1, "world_size": 6}).status_code == 400
        router.ask("/init_weights_update_group", rank_offset=1, world_size=7)
    assert [each.bodies for each in workers] == [[{"rank_offset": offset, "world_size": 7}] for offset in offsets]


def test_both_sides_of_a_pair_get_one_body_with_a_new_bootstrap_room_for_each_prompt(mock):
    def reply_after_prefill(exchange):
        wait_until(lambda: exchange.body in prefill.bodies or exchange.path == "/v1/embeddings")
        exchange.reply(exchange.body)

    prefill, decode = mock(disaggregation_mode="prefill", disaggregation_bootstrap_port=1234), mock(reply_after_prefill)
    with route_in_process("--prefill", prefill.url, "--decode", decode.url) as router:
        single, batch = router.ask("/generate", input_ids=[1, 2]), router.ask("/v1/completions", prompt=["a", "b"])
        assert router.ask("/v1/embeddings", input="a") == {"input": "a"}
    rooms = {single.pop("bootstrap_room"), *batch.pop("bootstrap_room")}
    assert len(rooms) == 3 and all(0 <= room < 2**63 for room in rooms) and len(prefill.bodies) == 2
    assert single == {"input_ids": [1, 2], "bootstrap_host": "127.0.0.1", "bootstrap_port": 1234}
    assert batch == {"prompt": ["a", "b"], "bootstrap_host": ["127.0.0.1"] * 2, "bootstrap_port": [1234] * 2}


@pytest.mark.parametrize("failure", ["no reply", "a full queue", "unhealthy", "no prefill server"])
def test_the_decode_server_works_alone_if_the_prefill_server_fails(mock, failure):
    prefill = mock(EARLY_FAILURES.get(failure), disaggregation_mode="null", disaggregation_bootstrap_port=8998)
    decode = mock(lambda each: each.hang() if "bootstrap_room" in each.body else each.reply(each.body))
    port = "none" if failure == "no prefill server" else 1234
    with route_in_process("--prefill", prefill.url, port, "--decode", decode.url) as router:
        if failure == "unhealthy":
            prefill.on_health = Exchange.vanish
            wait_until(lambda: router.health() == [True, False])
        assert router.ask("/generate", text="a") == {"text": "a"} and router.get("/health").status_code == 200
        wait_until(lambda: len(decode.abandoned) == len(decode.bodies) - 1)
    assert [body["bootstrap_port"] for body in prefill.bodies] == [1234] * (failure in EARLY_FAILURES)


def test_a_client_that_leaves_frees_both_sides_of_a_pair(mock):
    prefill, decode = mock(Exchange.hang), mock(Exchange.hang)
    with route_in_process("--prefill", prefill.url, 1234, "--decode", decode.url) as router:
        with socket.create_connection(("127.0.0.1", router.port)) as connection:
            connection.sendall(b"POST /generate HTTP/1.1\r\nhost: router\r\ncontent-length: 12\r\n\r\n")
            connection.sendall(json.dumps({"text": ""}).encode())
            wait_until(lambda: prefill.bodies and decode.bodies)
        wait_until(lambda: prefill.abandoned == decode.abandoned == ["/generate"])
        assert [each["load"] for each in router.get("/workers").json()["workers"]] == [0, 0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("http://127.0.0.1:1 --allowed-hosts https://llm.example", "is not a host's name"),
        ("", "Name at least one worker"),
        ("127.0.0.1:1", "is not a worker's URL"),
        ("http://127.0.0.1:port", "is not a worker's URL"),
        ("http://127.0.0.1:1 --worker-urls http://127.0.0.1:1/", "is named twice"),
        ("--prefill http://127.0.0.1:1", "needs both --prefill and --decode"),
        ("--prefill http://127.0.0.1:1 http://127.0.0.1:2 --decode http://127.0.0.1:3", "takes one URL"),
        ("http://127.0.0.1:1 --policy round_robin --balance-abs-threshold 1", "no effect"),
    ],
)
def test_options_that_cannot_work_are_refused(line, message):
    with pytest.raises(StartupError, match=message):
        router_options(*line.split())
