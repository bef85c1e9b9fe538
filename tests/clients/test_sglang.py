"""Programs in SGLang's own front-end language, over its `RuntimeEndpoint`."""

import os
import re
from statistics import mean
from unittest import mock

import pytest

pytestmark = pytest.mark.slow

STORY = "Once upon a time, there was a"
ADDRESS = r"(\d{1,3}\.){3}\d{1,3}"


@pytest.fixture(scope="module")
def sgl(server, installed_clients):
    with mock.patch.dict(os.environ):  # importing it moves the caches of Triton and torch
        import sglang

    sglang.set_default_backend(sglang.RuntimeEndpoint(str(server.base_url).rstrip("/")))
    return sglang


def run(sgl, body, stream=False):
    """A program runs on a thread of its own, and keeps its error to itself unless asked."""
    state = sgl.function(body).run(temperature=0, stream=stream)
    pieces = list(state.text_iter()) if stream else [state.text()]
    assert state.error() is None
    assert "".join(pieces) == state.text()
    return state


@pytest.mark.parametrize("stream", [False, True])
def test_gen_writes_the_text_of_transformers_up_to_its_stop(sgl, reference, stream):
    def program(s):
        s += STORY + sgl.gen("story", max_tokens=48, stop=".")

    expected, stop, _ = reference.complete(STORY, 48).text.partition(".")
    state = run(sgl, program, stream)
    assert stop and state["story"] == expected and state.text() == STORY + expected
    assert state.get_meta_info("story")["finish_reason"] == {"type": "stop", "matched": "."}


@pytest.mark.parametrize("stream", [False, True])
def test_gen_follows_a_regex_and_a_dtype(sgl, stream):
    def program(s):
        s += "My favourite animal is the " + sgl.gen("address", regex=ADDRESS, max_tokens=32)
        s += "\nHours in a day: 24\nMonths in a year: 12\nDays in a week: " + sgl.gen("days", dtype=int, max_tokens=8)

    state = run(sgl, program, stream)
    assert re.fullmatch(ADDRESS, state["address"])
    assert int(state["days"]) == 7


def test_select_sees_the_logprobs_of_transformers(sgl, reference):
    prompt, choices = "The capital of France is", [" Buenos Aires", " Paris", " a small fishing village"]

    def program(s):
        s += prompt + sgl.select("city", choices)

    state = run(sgl, program)
    seen = state.get_meta_info("city")
    # The client scores the prompt's last token too, in case a choice merges with it.
    expected = [reference.logprobs(prompt.removesuffix(" is"), " is" + choice) for choice in choices]
    for entries, logprobs in zip(seen["input_token_logprobs"], expected, strict=True):
        assert [logprob for logprob, _, _ in entries] == pytest.approx([None, *logprobs], abs=1e-3)
    assert seen["normalized_prompt_logprobs"] == pytest.approx([mean(each) for each in expected], abs=1e-3)
    assert state["city"] == " Paris"


def test_forks_share_their_prefix_and_each_writes_the_text_of_transformers(sgl, reference):
    prefix = "Here are some facts from a school atlas, one to a line, about the countries of the world.\n" * 4
    endings = [f"The capital of {country} is" for country in ("Japan", "Italy", "Egypt")]
    forks = []

    def program(s):
        s += prefix
        s.sync()  # `fork` warms the cache only if the program's thread has taken in the text by then
        forks.extend(s.fork(len(endings)))
        for fork, ending in zip(forks, endings, strict=True):
            fork += ending + sgl.gen("fact", max_tokens=6)
        s += "".join(fork["fact"] for fork in forks)

    state = run(sgl, program)
    assert state.text() == prefix + "".join(reference.complete(prefix + ending, 6).text for ending in endings)
    # The cache holds whole pages.
    page_size = sgl.get_server_info()["page_size"]
    shared = len(reference.tokenizer.encode(prefix)) // page_size * page_size
    assert min(fork.get_meta_info("fact")["cached_tokens"] for fork in forks) >= shared > 0
