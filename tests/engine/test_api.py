"""The offline `Engine` API: batches, streams, async calls, aborts and shutdown."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import headrace
from headrace.runner import ModelRunner
from tests.support.engines import greedy, load_of, open_engine, wait_until
from tests.support.tiny import save_tiny


def is_idle(engine):
    load = load_of(engine)
    return load["running"] == load["waiting"] == load["used_tokens"] == 0


def test_the_public_names_are_these():
    assert headrace.__all__ == [
        "Engine",
        "EngineError",
        "LogitsProcessor",
        "RequestError",
        "StartupError",
        "__version__",
    ]
    assert all(hasattr(headrace, name) for name in headrace.__all__)


def test_a_batch_comes_back_prompt_by_prompt_with_ids_derived_from_rid(engine):
    replies = engine.generate(["a", "bb"], greedy(2, n=2), rid="job")
    assert [reply["meta_info"]["id"] for reply in replies] == ["job_0_0", "job_0_1", "job_1_0", "job_1_1"]
    assert [reply["meta_info"]["prompt_tokens"] for reply in replies] == [2, 2, 3, 3]
    assert isinstance(engine.generate(["a"], greedy(1)), list)
    assert len(engine.generate(input_ids=np.ones((3, 2), int), sampling_params=greedy(1))) == 3


def test_a_stream_is_cumulative_and_ends_as_the_whole_reply(engine, forward_hook):
    forward_hook.delay = 0.005
    whole = engine.generate("hello", greedy(20), return_logprob=True)
    events = list(engine.generate("hello", greedy(20), return_logprob=True, stream=True))
    assert len(events) > 1 and all(whole["text"].startswith(event["text"]) for event in events)
    assert [event["meta_info"]["finish_reason"] is None for event in events] == [True] * (len(events) - 1) + [False]
    assert events[-1]["output_ids"] == whole["output_ids"]
    assert events[-1]["meta_info"]["output_token_logprobs"] == whole["meta_info"]["output_token_logprobs"]


def test_incremental_streams_send_only_what_is_new_at_the_interval(tiny_llama, forward_hook):
    forward_hook.delay = 0.005
    with open_engine(tiny_llama, incremental_streaming_output=True, stream_interval=4) as engine:
        events = list(engine.generate("hello", greedy(20), stream=True))
        assert "".join(event["text"] for event in events) == engine.generate("hello", greedy(20))["text"]
    assert len(events) > 1 and all(len(event["output_ids"]) % 4 == 0 for event in events)
    assert events[-1]["meta_info"]["completion_tokens"] == 20


def test_concurrent_async_calls_batch_together(engine, forward_hook):
    expected = [engine.generate(prompt, greedy(30))["output_ids"] for prompt in "abcdefgh"]

    async def streamed(prompt):
        return [event async for event in await engine.async_generate(prompt, greedy(30), stream=True)][-1]

    async def main():
        return await asyncio.gather(
            *(engine.async_generate(each, greedy(30)) for each in "abcd"), *map(streamed, "efgh")
        )

    forward_hook.steps, forward_hook.delay = 0, 0.005
    assert [reply["output_ids"] for reply in asyncio.run(main())] == expected
    assert forward_hook.steps < 4 * 30


def test_a_blocking_call_works_inside_a_running_event_loop_as_in_a_notebook(engine):
    async def cell():
        return engine.generate("a", greedy(3))

    assert len(asyncio.run(cell())["output_ids"]) == 3


def test_dropping_a_stream_or_cancelling_a_call_frees_its_pages(engine, forward_hook):
    forward_hook.delay = 0.02
    next(engine.generate("a", greedy(1000), stream=True))
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(engine.async_generate("a", greedy(1000)), 0.1))
    wait_until(lambda: is_idle(engine))
    assert forward_hook.steps < 500


def test_a_stream_is_submitted_before_it_is_read_and_aborted_if_it_never_is(engine, forward_hook):
    forward_hook.delay = 0.02
    stream = engine.generate("a", greedy(1000), stream=True, rid="early")
    engine.abort_request("early")
    assert list(stream)[-1]["meta_info"]["finish_reason"]["type"] == "abort"
    engine.generate("a", greedy(1000), stream=True)
    wait_until(lambda: is_idle(engine))
    assert forward_hook.steps < 500


def test_an_offline_batch_may_be_larger_than_a_call_over_http(engine):
    assert len(engine.generate(input_ids=[[np.int64(1)]] * 5000, sampling_params=greedy(1))) == 5000


def test_an_abort_returns_the_partial_output(engine, forward_hook):
    forward_hook.delay = 0.005
    with ThreadPoolExecutor() as pool:
        call = pool.submit(engine.generate, "a", greedy(1000, n=2), rid="long", return_logprob=True)
        wait_until(lambda: forward_hook.steps > 3)
        engine.abort_request("long")
        for reply in call.result():
            assert reply["meta_info"]["finish_reason"]["type"] == "abort"
            assert 0 < len(reply["output_ids"]) == len(reply["meta_info"]["output_token_logprobs"]) < 1000


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"prompt": "a", "sampling_params": {"temperature": float("nan")}}, "temperature"),
        ({"prompt": "a", "sampling_params": {"max_tokens": 5}}, "max_tokens"),
        ({"prompt": "a", "sampling_params": {"regex": "[a"}}, "regex"),
        ({"prompt": "a", "retrun_logprob": True}, "retrun_logprob"),
        ({"prompt": "\ud800"}, "[uU]nicode"),
        ({"input_ids": [1, -1]}, "input_ids"),
        ({}, "input_ids"),
    ],
)
def test_bad_input_is_a_value_error_that_names_the_field(engine, arguments, named):
    with pytest.raises(ValueError, match=named):
        engine.generate(**arguments)
    assert len(engine.generate("a", greedy(2))["output_ids"]) == 2


def test_without_a_tokenizer_ids_go_in_and_out(tiny_llama, engine, device):
    with open_engine(tiny_llama, device=device, skip_tokenizer_init=True) as bare:
        reply = bare.generate(input_ids=[1, 2], sampling_params=greedy(5))
        assert "text" not in reply
        assert reply["output_ids"] == engine.generate(input_ids=[1, 2], sampling_params=greedy(5))["output_ids"]
        for arguments in ({"prompt": "a"}, {"input_ids": [1], "sampling_params": {"stop": "x"}}):
            with pytest.raises(ValueError, match="skip-tokenizer-init"):
                bare.generate(**arguments)


def test_a_long_batch_shows_a_progress_bar(tiny_llama, monkeypatch, capsys):
    with open_engine(tiny_llama, log_level="info") as engine:
        monkeypatch.setattr("headrace.launch.calls.PROGRESS_AFTER_SECONDS", 600)
        engine.generate(["a", "b", "c"], greedy(2))
        assert "Generating" not in capsys.readouterr().err
        monkeypatch.setattr("headrace.launch.calls.PROGRESS_AFTER_SECONDS", 0)
        engine.generate(["a", "b", "c"], greedy(2))
        assert "3/3" in capsys.readouterr().err


def test_two_engines_run_side_by_side(tmp_path, engine, device):
    save_tiny(tmp_path, "qwen2")
    with ThreadPoolExecutor() as pool:
        busy = pool.submit(engine.generate, "a", greedy(600))  # the second engine starts while the first is at work
        with open_engine(tmp_path, device=device) as other:
            together = list(pool.map(lambda each: each.generate("a", greedy(100))["output_ids"], [engine, other]))
            assert other.generate("a", greedy(100))["output_ids"] == together[1]
    assert busy.result()["output_ids"][:100] == together[0] != together[1]


@pytest.mark.parametrize("explicitly", [True, False])
def test_shutting_down_or_forgetting_an_engine_frees_everything(tiny_llama, device, monkeypatch, explicitly):
    tensors = []
    forward = ModelRunner.forward

    def spy(runner, step):
        tensors.extend(map(weakref.ref, [runner.model.head.weight.value.data, runner.model.attentions[0].cache.keys]))
        forward(runner, step)

    monkeypatch.setattr(ModelRunner, "forward", spy)
    threads = set(threading.enumerate())
    engine = open_engine(tiny_llama, device=device)
    engine.generate("a", greedy(2, regex="a+"))
    if explicitly:
        engine.shutdown()
        engine.shutdown()
        with pytest.raises(headrace.EngineError, match="shut down"):
            engine.generate("a")
    else:
        del engine
        gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= threads)
    assert tensors and all(tensor() is None for tensor in tensors)


def test_a_call_under_way_at_shutdown_gets_an_error(tiny_llama, forward_hook):
    engine = open_engine(tiny_llama)
    forward_hook.steps, forward_hook.delay = 0, 0.01
    with ThreadPoolExecutor() as pool:
        call = pool.submit(engine.generate, "a", greedy(1000))
        wait_until(lambda: forward_hook.steps)
        engine.shutdown()
        with pytest.raises(headrace.EngineError, match="shut down"):
            call.result()


def test_torchs_global_defaults_do_not_matter(tiny_llama, engine, device):
    expected = engine.generate("a", greedy(8, frequency_penalty=1))["output_ids"]
    torch.set_default_dtype(torch.bfloat16)  # as a trainer in the same process may
    try:
        with open_engine(tiny_llama, device=device) as other:
            assert other.generate("a", greedy(8, frequency_penalty=1))["output_ids"] == expected
    finally:
        torch.set_default_dtype(torch.float32)
