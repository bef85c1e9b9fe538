"""Streaming responses: split characters, invalid bytes and stop strings."""

import pytest

from tests.server.routes import bidirectional, body_for, every_route
from tests.support.tiny import EOS


@pytest.fixture(autouse=True)
def one_token_at_a_time(forward_hook):
    forward_hook.delay = 0.001


@every_route
@bidirectional
def test_a_character_that_spans_tokens_arrives_whole(server, path, ask):
    text = "B 界x🙂y"
    assert ask(server, path, regex=text) == (text, "stop", len(text.encode()) + 1)


@every_route
@bidirectional
def test_a_character_cut_off_by_the_length_becomes_one_replacement(server, path, ask):
    assert ask(server, path, regex="x🙂", max_tokens=3) == ("x\ufffd", "length", 3)


def test_invalid_bytes_keep_streaming(server):
    body = body_for("/v1/completions", max_tokens=500, logit_bias={0x80: 100}, return_token_ids=True)
    choices = [event["choices"][0] for event in server.events("/v1/completions", **body)]
    assert len(choices) > 10
    assert all(choice["text"] == "\ufffd" * len(choice["token_ids"]) for choice in choices)


@every_route
@bidirectional
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stop": ["wo th"]}, "one t"),
        ({"stop": ["threes"]}, "one two three"),
        ({"stop": ["three", " t", ""]}, "one"),
        ({"stop": "wo th", "no_stop_trim": True}, "one two th"),
        ({"stop_regex": r"t\w+ t"}, "one "),
        ({"stop_regex": [r"two \d", r"(?<=tw)o\s"], "no_stop_trim": True}, "one two "),
        ({"stop_regex": r"x{40} y{40} z{40}|wo"}, "one t"),
        ({"stop_regex": r"^two|e t.*s"}, "one two three"),
        ({"skip_special_tokens": False}, "one two three"),
        ({"skip_special_tokens": False, "no_stop_trim": True}, "one two three</s>"),
        ({"skip_special_tokens": False, "stop": "ee</s>"}, "one two thr"),
        ({"stop_token_ids": [ord("r")]}, "one two th"),
        ({"stop_token_ids": [ord("r")], "no_stop_trim": True}, "one two thr"),
    ],
    ids=str,
)
def test_a_stop_cuts_the_text_in_the_same_place_on_every_route(server, path, ask, options, expected):
    assert ask(server, path, regex="one two three", **options)[:2] == (expected, "stop")


def test_a_stop_string_ends_the_ids_and_outranks_the_length(server):
    for budget in (3, 500):
        reply = server.ask("/generate", **body_for("/generate", regex="abc.{400}", stop="bc", max_tokens=budget))
        assert reply["output_ids"] == [97, 98, 99]
        assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": "bc"}


def test_ignore_eos_passes_over_stop_ids_and_says_where(server):
    body = body_for("/generate", max_tokens=3, ignore_eos=True, logit_bias={EOS: 100})
    reply = server.ask("/generate", **body)
    assert reply["output_ids"] == [EOS] * 3
    assert reply["meta_info"]["finish_reason"] == {"type": "length", "length": 3, "ignored_stop": {"position": 0}}


@every_route
@bidirectional
def test_a_seed_works_on_every_route(server, path, ask):
    first, again, other = (ask(server, path, seed=seed, max_tokens=12, ignore_eos=True) for seed in (1, 1, 2))
    assert first == again != other


def test_openai_routes_take_the_native_names_for_seed_and_interval(server):
    body = {"prompt": "a", "max_tokens": 8, "ignore_eos": True}
    [event] = server.events("/v1/completions", **body, sampling_seed=1, stream_interval=8)
    assert event["choices"][0]["text"] == server.ask("/v1/completions", **body, seed=1)["choices"][0]["text"]


def test_choices_that_end_at_different_times_each_finish_once(openai):
    def run():
        options = {"n": 4, "seed": 7, "stop": "c", "max_tokens": 200, "extra_body": {"regex": "[a-f]{150}"}}
        stream = openai.completions.create(
            model="m", prompt="abc", stream=True, stream_options={"include_usage": True}, **options
        )
        *chunks, usage = stream
        choices = [chunk.choices[0] for chunk in chunks]
        assert sorted(choice.index for choice in choices if choice.finish_reason) == [0, 1, 2, 3]
        assert usage.usage.prompt_tokens == 4
        return ["".join(choice.text for choice in choices if choice.index == index) for index in range(4)]

    texts = run()
    assert texts == run() and len(set(map(len, texts))) > 1


def test_usage_is_streamed_only_when_asked_for(server):
    body = body_for("/v1/completions", max_tokens=5, ignore_eos=True)
    assert all(event["choices"] and not event["usage"] for event in server.events("/v1/completions", **body))
    events = server.events("/v1/completions", **body, stream_options={"continuous_usage_stats": True})
    counts = [event["usage"]["completion_tokens"] for event in events]
    assert counts == sorted(set(counts)) and counts[-1] == 5


def test_the_events_of_a_native_batch_carry_their_index(server):
    events = server.events("/generate", text=["a", "b"], sampling_params=[{"regex": "x{5}"}, {"regex": "y{2}"}])
    assert {event["index"]: event["text"] for event in events} == {0: "xxxxx", 1: "yy"}
