"""PD disaggregation with two engines in this process, joined by a real store and real Gloo pairs."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from headrace import RequestError, StartupError
from tests.kv_cache.support import (
    DECODE,
    KINDS,
    PREFILL,
    PROMPT,
    answer,
    bootstrap_fields,
    hand_off,
    holds_nothing,
    open_pair,
    outcome,
    sources,
)
from tests.multimodal.families import CASES as MM_CASES
from tests.support.engines import greedy, load_of, open_engine, wait_until
from tests.support.lora import save_full_adapter
from tests.support.tiny import random_ids, randomize, save_tiny
from tests.support.vision import picture


@pytest.fixture(scope="module")
def prefill(tiny_llama):
    with open_engine(tiny_llama, **PREFILL) as engine:
        yield engine


@pytest.fixture(scope="module")
def decode(tiny_llama):
    with open_engine(tiny_llama, **DECODE) as engine:
        yield engine


@pytest.fixture(scope="module")
def alone(tiny_llama):
    with open_engine(tiny_llama, disable_radix_cache=True) as engine:
        yield engine


@pytest.fixture
def listener():
    """It takes connections, and says nothing."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


def bootstrap_at(listener):
    return bootstrap_fields({"disaggregation_bootstrap_port": listener.getsockname()[1]})


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_cache_is_transferred(tmp_path, device, kind):
    with open_pair(tmp_path, **KINDS[kind](tmp_path), device=device) as (prefill, decode):
        computed, decoded = hand_off(prefill, decode)
        where_computed = answer(prefill)

    assert computed["output_ids"] == [] and sources(where_computed) == (160, 0)
    assert sources(decoded) == (0, 160) and outcome(decoded) == outcome(where_computed)


def test_only_the_pages_that_the_decode_side_lacks_move(prefill, decode, alone):
    prompt = random_ids(170, seed=1)
    answer(decode, prompt[:70])
    _, decoded = hand_off(prefill, decode, prompt=prompt)
    assert sources(decoded) == (64, 96) and outcome(decoded) == outcome(answer(alone, prompt))
    assert sources(hand_off(prefill, decode, prompt=prompt)[1]) == (160, 0)


def test_a_batch_with_samples_a_grammar_and_prompt_logprobs_gets_what_it_would_alone(prefill, decode, alone):
    def ask(engine, **fields):
        sampling = {"max_new_tokens": 12, "n": 2, "sampling_seed": 3, "regex": "[a-f]{20}"}
        prompts = [random_ids(length, seed=length) for length in (5, 100, 150)]
        return engine.generate(None, sampling, prompts, return_logprob=True, logprob_start_len=[-1, -1, 70], **fields)

    computed, decoded = hand_off(prefill, decode, ask)
    assert [reply["meta_info"]["cached_tokens"] for reply in decoded] == [0, 0, 96, 96, 64, 64]
    assert [reply["meta_info"]["input_token_logprobs"] for reply in computed] == [[]] * 6
    for actual, expected in zip(decoded, ask(alone), strict=True):
        assert outcome(actual) == outcome(expected)
        assert actual["meta_info"]["input_token_logprobs"] == expected["meta_info"]["input_token_logprobs"]


def test_images_salts_and_adapters_are_transferred(tiny_llama, tmp_path):
    def look(engine, **fields):
        text = "<|image_pad|> What does this picture show? Take your time."
        return engine.generate(text, greedy(8), image_data=picture(70, 41), return_logprob=True, **fields)

    MM_CASES["qwen2_vl"](tmp_path)
    with open_pair(tmp_path) as (prefill, decode):
        _, decoded = hand_off(prefill, decode, look, cache_salt="salt")
        assert sources(decoded)[1] >= 48 and outcome(decoded) == outcome(look(prefill))
    with open_pair(tiny_llama, lora_paths={"a": save_full_adapter(tiny_llama, tmp_path / "a", 0)}) as (prefill, decode):
        _, decoded = hand_off(prefill, decode, lora_path="a")
        assert sources(decoded) == (0, 160) and outcome(decoded) == outcome(answer(prefill, lora_path="a"))
        assert sources(answer(decode)) == (0, 0)


@pytest.mark.parametrize(
    ("flags", "term"),
    [
        ({"kv_cache_dtype": "fp8_e4m3"}, "format"),
        ({"page_size": 32}, "page size"),
        ({"weight_version": "2"}, "weight version"),
        ({}, "model"),
    ],
)
def test_a_peer_that_differs_is_not_waited_for(tiny_llama, tmp_path, prefill, flags, term):
    if term == "model":  # the same shape, trained otherwise
        randomize(save_tiny(tmp_path)).save_pretrained(tmp_path)
    with open_engine(tmp_path if term == "model" else tiny_llama, **DECODE, **flags) as decode:
        started = time.monotonic()
        computed, decoded = hand_off(prefill, decode)
        assert time.monotonic() < started + 10 and term in computed["meta_info"]["finish_reason"]["message"]
        assert sources(decoded) == (0, 0) and outcome(decoded) == outcome(answer(decode))


def test_an_update_without_a_version_on_one_side_stops_the_transfer(tiny_llama, prefill):
    with open_engine(tiny_llama, **DECODE) as decode:
        decode.update_weights_from_disk(tiny_llama)
        assert sources(hand_off(prefill, decode)[1]) == (0, 0)


def test_a_closed_port_is_not_waited_for(decode, alone, listener):
    fields, prompt, started = bootstrap_at(listener), random_ids(170, seed=2), time.monotonic()
    listener.close()
    assert outcome(answer(decode, prompt, **fields)) == outcome(answer(alone, prompt))
    assert time.monotonic() < started + 10


def test_a_silent_peer_is_given_up_at_the_timeout_and_holds_up_nobody_else(tiny_llama, alone, listener):
    with open_engine(tiny_llama, **DECODE, disaggregation_timeout=2) as decode, ThreadPoolExecutor() as threads:
        waiting = threads.submit(answer, decode, **bootstrap_at(listener))
        wait_until(lambda: load_of(decode)["waiting"])
        assert answer(decode, PROMPT[:9])["output_ids"] and not waiting.done()
        assert outcome(waiting.result(10)) == outcome(answer(alone))
        listener.close()


def test_an_abort_on_the_decode_side_ends_the_prefill_sides_request(prefill, decode):
    fields = bootstrap_fields(prefill.get_server_info())
    with ThreadPoolExecutor() as threads:
        aborted = threads.submit(answer, decode, random_ids(170, seed=3), rid="gone", **fields)
        wait_until(lambda: load_of(decode)["waiting"])
        decode.abort_request("gone")
        assert aborted.result(10)["meta_info"]["finish_reason"]["type"] == "abort"
        time.sleep(1.2)  # an idle prefill server polls its queue once a second
        computed = threads.submit(answer, prefill, random_ids(170, seed=3), **fields).result(10)
    assert "the request was aborted" in computed["meta_info"]["finish_reason"]["message"]
    wait_until(lambda: holds_nothing(load_of(prefill)) and holds_nothing(load_of(decode)), seconds=10)


def test_a_batch_of_more_prompts_than_fit_on_the_host_is_transferred_in_parts(tiny_llama, prefill):
    def ask(engine, **fields):
        return engine.generate(None, greedy(2), [random_ids(35, seed) for seed in range(200, 280)], **fields)

    with open_engine(tiny_llama, **DECODE, hicache_ratio=0.3) as decode:
        assert list(map(sources, hand_off(prefill, decode, ask)[1])) == [(0, 32)] * 80


def test_the_number_of_peers_is_bounded_and_an_idle_one_is_evicted(tiny_llama, prefill, listener, monkeypatch):
    monkeypatch.setattr("headrace.engine.disaggregation.decode.MOST_CHANNELS", 1)
    with open_engine(tiny_llama, **DECODE) as decode, ThreadPoolExecutor() as threads:
        hand_off(prefill, decode)
        waiting = threads.submit(answer, decode, rid="waits", **bootstrap_at(listener))
        wait_until(lambda: load_of(decode)["waiting"])
        with pytest.raises(RequestError, match="other prefill servers already"):
            answer(decode, **bootstrap_fields(prefill.get_server_info()))
        decode.abort_request("waits")
        assert waiting.result(10)["meta_info"]["finish_reason"]["type"] == "abort"
        listener.close()


def test_a_host_outside_the_allowed_networks_is_refused_and_never_connected_to(tiny_llama, listener):
    with open_engine(tiny_llama, **DECODE, disaggregation_prefill_networks=["127.0.0.2"]) as decode:
        for prompt in (PROMPT, PROMPT[:3]):
            with pytest.raises(RequestError, match="not within --disaggregation-prefill-networks"):
                answer(decode, prompt, **bootstrap_at(listener))
        assert answer(decode)["output_ids"]
    with pytest.raises(BlockingIOError):
        listener.accept()


def test_a_bootstrap_port_that_is_taken_is_refused(tiny_llama, listener):
    with pytest.raises(StartupError, match="Try another --disaggregation-bootstrap-port"):
        open_engine(tiny_llama, **PREFILL | {"disaggregation_bootstrap_port": listener.getsockname()[1]})
