"""Pausing generation, and what a weight update does to running and waiting requests."""

import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import torch

from headrace import RequestError
from headrace.models.multimodal import MultiModalEncoder
from tests.multimodal.families import CASES
from tests.support import vision
from tests.support.engines import greedy, load_of, open_engine, wait_until
from tests.support.tiny import reference_logprobs
from tests.support.vision import picture
from tests.weight_sync.support import PROMPT, assert_done, assert_serves, retrained

TOKENS = 60


@pytest.fixture
def engine(old):
    with open_engine(old[0]) as engine:
        yield engine


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as threads:
        yield threads


def ask(engine, **fields):
    return engine.generate(None, greedy(TOKENS), PROMPT, return_logprob=True, **fields)


def start(engine, threads, forward_hook):
    """A request that is well under way, and slow."""
    forward_hook.delay, steps = 0.01, forward_hook.steps
    running = threads.submit(ask, engine)
    wait_until(lambda: forward_hook.steps > steps + 5)
    return running


def errors(reply, model):
    """For each token, by how much its logprob differs from that model's."""
    ids = reply["output_ids"]
    expected = reference_logprobs(model, PROMPT + ids[:-1])[len(PROMPT) - 1 :][range(len(ids)), ids]
    return (torch.tensor([entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]) - expected).abs()


def test_abort_returns_the_partial_output_with_its_logprobs_and_new_requests_wait(engine, threads, forward_hook, old):
    whole = ask(engine)
    running = start(engine, threads, forward_hook)
    engine.pause_generation()
    partial = running.result(10)
    assert partial["meta_info"]["finish_reason"]["type"] == "abort"
    assert 0 < len(ids := partial["output_ids"]) < TOKENS and ids == whole["output_ids"][: len(ids)]
    assert errors(partial, old[1]).max() < 1e-3

    forward_hook.delay, steps = 0, forward_hook.steps
    later, dropped = threads.submit(ask, engine), threads.submit(ask, engine, rid="dropped")
    wait_until(lambda: load_of(engine)["waiting"] == 2)
    engine.abort_request("dropped")
    assert dropped.result(10)["output_ids"] == [] and forward_hook.steps == steps
    engine.continue_generation()
    assert later.result(10)["output_ids"] == whole["output_ids"]


@pytest.mark.parametrize(("mode", "retractions"), [("retract", 1), ("in_place", 0)])
def test_a_paused_request_goes_on_as_if_nothing_had_happened(engine, threads, forward_hook, mode, retractions):
    whole = ask(engine)
    running = start(engine, threads, forward_hook)
    engine.pause_generation(mode)
    forward_hook.delay, steps = 0, forward_hook.steps
    assert (load_of(engine)["used_tokens"] == 0) == engine.flush_cache().success == (mode == "retract")
    time.sleep(0.1)
    assert forward_hook.steps == steps and not running.done()
    engine.continue_generation()
    meta = running.result(10)["meta_info"]
    assert meta["output_token_logprobs"] == whole["meta_info"]["output_token_logprobs"]
    assert meta["num_retractions"] == retractions


def test_a_retracted_request_goes_on_wholly_under_the_new_weights(engine, threads, forward_hook, old, new):
    running = start(engine, threads, forward_hook)
    engine.pause_generation("retract")
    forward_hook.delay = 0
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    engine.continue_generation()  # it waits for the weights all the same
    assert engine.update_weights_from_disk(new[0], weight_version="1")[::2] == (True, 1)
    reply = running.result(10)
    before = int((errors(reply, old[1]) < 1e-3).cumprod(0).sum())
    assert 0 < before < TOKENS and errors(reply, new[1])[before:].max() < 1e-3
    assert reply["meta_info"]["weight_version"] == "1"


def test_a_retracted_requests_image_is_encoded_again_by_the_new_encoder(tmp_path, threads, forward_hook):
    reference = CASES["qwen2_vl"](tmp_path)
    text, images = f"{reference.marker}What is this?", [picture(70, 41)]
    with open_engine(tmp_path) as engine:
        forward_hook.delay, steps = 0.01, forward_hook.steps
        running = threads.submit(vision.ask, engine, text, images, reference.vocab, TOKENS)
        wait_until(lambda: forward_hook.steps > steps + 5)
        engine.pause_generation("retract")
        forward_hook.delay, reference.model = 0, retrained(reference.model)
        assert_done(engine.update_weights_from_tensor(reference.model.state_dict()))
        engine.continue_generation()
        reply, logprobs = running.result(60)
    assert reply["meta_info"]["num_retractions"] == 1
    torch.testing.assert_close(
        logprobs[-1], reference.logprobs(text, images, reply["output_ids"])[1][-1], atol=1e-3, rtol=0
    )


def test_the_image_of_a_pending_request_is_encoded_again_too(tmp_path, threads, monkeypatch):
    reference, encode, started, paused = CASES["qwen2_vl"](tmp_path), MultiModalEncoder.__call__, Event(), Event()
    text, images = f"{reference.marker}What is this?", [picture(70, 41)]
    monkeypatch.setattr(
        MultiModalEncoder, "__call__", lambda *given: started.set() or (paused.wait(60) and encode(*given))
    )
    with open_engine(tmp_path) as engine:
        waiting = threads.submit(vision.ask, engine, text, images, reference.vocab)
        assert started.wait(60)
        engine.pause_generation("retract")
        paused.set()
        reference.model = retrained(reference.model)
        assert_done(engine.update_weights_from_tensor(reference.model.state_dict()))
        engine.continue_generation()
        reply, logprobs = waiting.result(60)
    torch.testing.assert_close(logprobs, reference.logprobs(text, images, reply["output_ids"])[1], atol=1e-3, rtol=0)


def test_pages_that_are_recomputed_from_an_old_embedding_serve_no_later_request(tmp_path, threads, forward_hook):
    """A request that runs through an update keeps its image's embedding, and caches it anew if it is preempted."""
    reference = CASES["qwen2_vl"](tmp_path)
    text, images = f"{reference.marker}What does this picture show? Take your time.", [picture(70, 41)]

    def pause_soon(mode):
        steps = forward_hook.steps
        wait_until(lambda: forward_hook.steps > steps + 2)
        engine.pause_generation(mode)

    with open_engine(tmp_path) as engine:
        forward_hook.delay = 0.01
        running = threads.submit(vision.ask, engine, text, images, reference.vocab, TOKENS)
        pause_soon("in_place")
        reference.model = retrained(reference.model)
        assert_done(engine.update_weights_from_tensor(reference.model.state_dict()))
        engine.continue_generation()
        pause_soon("retract")
        forward_hook.delay = 0
        engine.continue_generation()
        assert running.result(60)[0]["meta_info"]["num_retractions"] == 1
        reply, logprobs = vision.ask(engine, text, images, reference.vocab)
    torch.testing.assert_close(logprobs, reference.logprobs(text, images, reply["output_ids"])[1], atol=1e-3, rtol=0)


def test_the_old_pages_of_a_request_paused_in_place_serve_no_other(engine, threads, forward_hook, new):
    running = start(engine, threads, forward_hook)
    engine.pause_generation("in_place")
    forward_hook.delay = 0
    with pytest.raises(RequestError, match="while requests run"):
        engine.release_memory_occupation()
    assert_done(engine.update_weights_from_disk(new[0]))
    engine.continue_generation()
    assert len(running.result(10)["output_ids"]) == TOKENS
    assert errors(ask(engine), new[1]).max() < 1e-3


def test_an_update_waits_for_running_requests_and_later_ones_wait_for_it(engine, threads, forward_hook, old, new):
    running = start(engine, threads, forward_hook)
    forward_hook.open.clear()
    update = threads.submit(engine.update_weights_from_disk, new[0], weight_version="1")
    wait_until(lambda: engine._frontend.control.pending)
    later = threads.submit(ask, engine)
    wait_until(lambda: len(engine._frontend._active) == 2)
    forward_hook.delay = 0
    forward_hook.open.set()
    assert_done(update.result(10))
    for request, model, version in ((running, old[1], "default"), (later, new[1], "1")):
        assert len(errors(reply := request.result(10), model)) == TOKENS and errors(reply, model).max() < 1e-3
        assert reply["meta_info"]["weight_version"] == version


def test_an_update_can_abort_all_requests_in_place_of_waiting(engine, threads, forward_hook, new):
    running = start(engine, threads, forward_hook)
    assert_done(engine.update_weights_from_disk(new[0], abort_all_requests=True, weight_version="1"))
    meta = running.result(10)["meta_info"]
    assert (meta["finish_reason"]["type"], meta["weight_version"]) == ("abort", "default")
    assert_serves(engine, new[1])


def test_no_request_sees_only_some_of_the_updates_between_begin_and_end(engine, threads, new):
    assert_done(engine.begin_weight_update())
    waiting = threads.submit(ask, engine)
    wait_until(lambda: load_of(engine)["waiting"])
    for pair in new[1].state_dict().items():
        assert_done(engine.update_weights_from_tensor([pair]))
    assert_done(engine.end_weight_update())
    assert errors(waiting.result(10), new[1]).max() < 1e-3


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_a_request_aborted_after_an_update_carries_the_version_of_its_tokens(
    engine, threads, forward_hook, old, new, mode
):
    running = start(engine, threads, forward_hook)
    engine.pause_generation(mode)
    assert_done(engine.update_weights_from_disk(new[0], weight_version="1"))
    engine.abort_request(abort_all=True)
    reply = running.result(10)
    assert errors(reply, old[1]).max() < 1e-3 and reply["meta_info"]["weight_version"] == "default"


def test_a_request_that_waited_in_a_pause_is_refused_if_that_ends_with_the_memory_released(engine, threads):
    engine.pause_generation("in_place")
    waiting = threads.submit(ask, engine)
    wait_until(lambda: load_of(engine)["waiting"])
    engine.release_memory_occupation(["kv_cache"])
    assert load_of(engine)["waiting"] == 1
    engine.continue_generation()
    with pytest.raises(RequestError, match="resume_memory_occupation") as refusal:
        waiting.result(10)
    assert refusal.value.status == 503
