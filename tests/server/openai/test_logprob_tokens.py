"""Token strings and text offsets in the logprobs of OpenAI's routes."""

import pytest

from headrace.contract.sampling import Logprob
from headrace.server.openai.completions import LogprobTable
from tests.server.routes import body_for

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
HIGH_BYTES = {str(byte): 50 for byte in range(0x80, 0x100)}


class FakeTokenizer:
    """A tokenizer whose ids are the indices of its tokens."""

    special_ids = frozenset()

    def __init__(self, *tokens):
        self.token_bytes = tokens.__getitem__


def test_tokens_that_split_a_character_keep_their_own_entries(server):
    body = body_for(COMPLETE, "日本", 2, temperature=0, logprobs=20, echo=True, logit_bias=HIGH_BYTES)
    table = server.ask(COMPLETE, **body)["choices"][0]["logprobs"]
    assert [len(top) for top in table["top_logprobs"][1:]] == [20] * 8
    assert table["tokens"][1:4] == [r"bytes:\xe6", r"bytes:\x97", r"bytes:\xa5"]
    assert table["top_logprobs"][-1][table["tokens"][-1]] == table["token_logprobs"][-1]


def test_a_token_stands_at_its_character_whole_and_streamed(server):
    body = body_for(COMPLETE, "a日", 5, logprobs=0, echo=True, regex="本bc")
    [choice] = server.ask(COMPLETE, **body)["choices"]
    streamed = [
        at for event in server.events(COMPLETE, **body) for at in event["choices"][0]["logprobs"]["text_offset"]
    ]
    assert choice["text"] == "a日本bc"
    assert choice["logprobs"]["text_offset"] == streamed == [0, 0, 1, 1, 1, 2, 2, 2, 3, 4]


def test_a_token_after_an_unfinished_character_stands_after_its_replacement(server):
    [choice] = server.ask(COMPLETE, prompt=[0xE6, 97, 0xE6], max_tokens=1, logprobs=0, echo=True, regex="b")["choices"]
    assert choice["text"] == "\ufffda\ufffdb" and choice["logprobs"]["text_offset"] == [0, 1, 2, 3]


def test_special_tokens_around_an_echoed_prompt_have_no_width():
    table = LogprobTable(FakeTokenizer(b"<s>", b" one", b" two", b"</s>"), skip_special_tokens=True, as_ids=False)
    table.echo("one two", [0, 1, 2, 3], [Logprob(0, [], [])] * 3)
    assert table.take()["text_offset"] == [0, 0, 3, 7]


@pytest.mark.parametrize(("drawn", "top"), [(0, {"A": -1, "token_id:1": -2}), (1, {"token_id:0": -1, "A": -2})])
def test_of_two_tokens_with_the_same_bytes_neither_is_lost(drawn, top):
    table = LogprobTable(FakeTokenizer(b"A", b"A"), skip_special_tokens=True, as_ids=False)
    table.extend([drawn], [Logprob(-1 - drawn, [(0, -1), (1, -2)], [])])
    assert table.take()["top_logprobs"] == [top]


def test_a_chat_escapes_the_bytes_of_a_split_character(server):
    reply = server.ask(CHAT, **body_for(CHAT, max_tokens=3, logprobs=True, top_logprobs=20, regex="日"))
    entries = reply["choices"][0]["logprobs"]["content"]
    assert [(each["token"], each["bytes"]) for each in entries] == [
        (r"\xe6", [230]),
        (r"\x97", [151]),
        (r"\xa5", [165]),
    ]


def test_tokens_can_be_returned_as_their_ids(server):
    request = {"max_tokens": 1, "regex": "a", "return_tokens_as_token_ids": True}
    table = server.ask(COMPLETE, **body_for(COMPLETE, logprobs=1, **request))["choices"][0]["logprobs"]
    assert table["tokens"] == list(table["top_logprobs"][0]) == ["token_id:97"]
    [entry] = server.ask(CHAT, **body_for(CHAT, logprobs=True, **request))["choices"][0]["logprobs"]["content"]
    assert entry["token"] == "token_id:97"
