"""On the chat routes, stops apply to the answer alone."""

import pytest

from tests.server.agents.support import CHAT_WEATHER, call, serve_for_agents

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
SAID = "<think>Question: why?</think>\n\nBecause.\nQuestion: more"
STOPS = [({"stop": ["Question:"]}, "Question:"), ({"stop_regex": r"Q\w+:"}, r"Q\w+:")]


@pytest.fixture(scope="module")
def server(tiny_llama, tmp_path_factory):
    with serve_for_agents(tiny_llama, tmp_path_factory.mktemp("template")) as client:
        yield client


def chat(server, **fields):
    """Reasoning, content, arguments, why it ended and what matched, which a stream must give too."""
    body = {"messages": HI, "max_tokens": 200, "temperature": 0, **fields}
    [choice] = server.ask(CHAT, **body)["choices"]
    choices = [event["choices"][0] for event in server.events(CHAT, **body)]

    def read(messages, last):
        texts = ("".join(each.get(key) or "" for each in messages) for key in ("reasoning_content", "content"))
        arguments = "".join(made["function"]["arguments"] for each in messages for made in each.get("tool_calls") or ())
        return *texts, arguments, last["finish_reason"], last["matched_stop"]

    whole = read([choice["message"]], choice)
    assert read([each["delta"] for each in choices], choices[-1]) == whole
    return whole


@pytest.mark.parametrize(("stop", "matched"), STOPS)
def test_a_stop_in_the_reasoning_is_passed_over(server, script, stop, matched):
    script.say(SAID)
    assert chat(server, **stop) == ("Question: why?", "Because.\n", "", "stop", matched)


def test_so_it_is_where_the_reasoning_stays_in_the_content(server, script):
    script.say(SAID)
    _, content, *_ = chat(server, stop=["Question:", "\n"], separate_reasoning=False)
    assert content == "<think>Question: why?</think>\n\nBecause."


def test_a_pattern_is_anchored_at_the_start_of_the_answer(server, script):
    script.say(SAID)
    assert chat(server, stop_regex="^Bec", no_stop_trim=True)[:2] == ("Question: why?", "Bec")


def test_no_stop_cuts_a_call_or_reaches_across_one(server, script):
    script.say("Lo" + call("weather", '{"city": "Oslo\\nLondon"}') + "ndon, London")
    expected = ("", "London, ", '{"city": "Oslo\\nLondon"}', "tool_calls", "London")
    assert chat(server, tools=[CHAT_WEATHER], stop=["London", "\n", "weather"]) == expected


def test_messages_and_responses_stop_alike(server, script):
    script.say(SAID)
    message = server.ask("/v1/messages", model="m", messages=HI, max_tokens=200, stop_sequences=["Question:"])
    assert (message["content"][-1]["text"], message["stop_sequence"]) == ("Because.\n", "Question:")
    response = server.ask("/v1/responses", input="Hi", stop=["Question:"], temperature=0)
    assert response["output"][-1]["content"][0]["text"] == "Because.\n"


@pytest.mark.parametrize(("stop", "matched"), STOPS)
def test_outside_a_chat_all_text_counts(server, script, stop, matched):
    script.say(SAID)
    reply = server.ask("/generate", text="a", sampling_params=stop)
    assert (reply["text"], reply["meta_info"]["finish_reason"]["matched"]) == ("<think>", matched)
