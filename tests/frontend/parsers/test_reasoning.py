"""Reasoning parsers: separating reasoning from content."""

import pytest

from tests.frontend.parsers.samples import CALLS, SAMPLES, THINKING
from tests.frontend.parsers.support import KINDS, PROMPT, TOOLS, Reply, chat_format, gather, read

QWEN = chat_format("hermes", "qwen3")
HARMONY = chat_format("gpt-oss", kind="special")
HARMONY_PROMPT = "<|start|>user<|message|>Hello<|end|><|start|>assistant"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", THINKING)
def test_reasoning_is_separated_whoever_opens_it(name, kind):
    opening, closing = THINKING[name]
    form, expected = chat_format("hermes", name, kind), Reply("Yes.\n", reasoning="Is 1 < 2?\n\nIt is.")
    text = f"\nIs 1 < 2?\n\nIt is.\n{closing}Yes.\n"
    assert read(form, opening + text) == expected
    assert read(form, text, prompt=PROMPT + opening) == expected


@pytest.mark.parametrize("name", THINKING)
def test_thinking_that_is_cut_off_stays_reasoning(name):
    opening, closing = THINKING[name]
    text = f"{opening}Hmm{closing}"
    for length in range(len(opening), len(text)):
        reply = gather(chat_format("hermes", name).parser(PROMPT, TOOLS), [text[:length]], cut_off=True)
        assert reply == Reply(reasoning="Hmm"[: length - len(opening)])


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (PROMPT, Reply(" a</think> b")),
        (f"{PROMPT}<think>\n", Reply("b", reasoning="a")),
        (f"{PROMPT}<think>\n\n</think>\n\n", Reply(" a</think> b")),
        (f"{PROMPT}</think>", Reply("a</think> b")),
        (f"{PROMPT}<think>\nI was saying", Reply("b", reasoning=" a")),
        (f"{PROMPT}<think>\n\n</think>\n\nThe tag <think> is", Reply(" a</think> b")),
        ("<|turn|>user\nExplain <think><|turn|>assistant\n", Reply(" a</think> b")),
        (f"{PROMPT}<think>x</think>y{PROMPT}<think>", Reply("b", reasoning="a")),
        ("User: Explain <think>\nAssistant:", Reply(" a</think> b")),
        ("User: Hello\nAssistant: <think>\n", Reply("b", reasoning="a")),
    ],
)
def test_the_end_of_the_prompt_says_whether_the_model_is_thinking(prompt, expected):
    assert QWEN.parser(prompt, []).reasoning == bool(expected.reasoning)
    assert read(QWEN, " a</think> b", prompt=prompt) == expected


def test_an_opening_tag_that_repeats_the_prompt_is_dropped():
    assert read(QWEN, "<think>\na</think>b", prompt=f"{PROMPT}<think>\n") == Reply("b", reasoning="a")


def test_a_think_tag_later_in_the_answer_is_content():
    assert read(QWEN, "Use <think>a</think>.") == Reply("Use <think>a</think>.")


def test_the_parser_says_which_tokens_are_reasoning():
    parser = QWEN.parser(PROMPT, [])
    states = [(parser.push(token), parser.reasoning)[1] for token in ["<think>", "a", "</think>", "b"]]
    assert states == [True, True, False, False]


def test_a_call_that_is_only_thought_about_is_not_made():
    call = SAMPLES["hermes"][1]
    assert read(QWEN, f"<think>{call}</think>\n\n{call}") == Reply(calls=CALLS, reasoning=call)


def test_kimi_may_go_from_reasoning_straight_to_a_call():
    text = f"<think>Hmm{SAMPLES['kimi_k2'][1]}"
    assert read(chat_format("kimi_k2", "kimi_k2"), text) == Reply(calls=CALLS, reasoning="Hmm")


def test_reasoning_that_is_not_separated_stays_in_the_content_with_its_tags():
    thought = "<think>\nHmm\n</think>"
    assert read(QWEN, f"{thought}\n\nYes", separate_reasoning=False) == Reply(f"{thought}\n\nYes")
    assert read(QWEN, f"{thought}\n\n{SAMPLES['hermes'][1]}", separate_reasoning=False) == Reply(thought, CALLS)


@pytest.mark.parametrize("tools", [(), TOOLS])
@pytest.mark.parametrize("content", ["\n a <tool_call> </think> <|end|> \n", "<t", '{"name": "x', " ", ""])
@pytest.mark.parametrize(("calls", "name"), [("hermes", "qwen3"), ("llama3", "deepseek-v3"), ("gpt-oss", "gpt-oss")])
def test_constrained_content_comes_through_byte_for_byte(calls, name, content, tools):
    opening, closing = THINKING[name]
    form = chat_format(calls, name)
    assert read(form, f"{opening}Hmm{closing}{content}", tools, constrained=True) == Reply(content, reasoning="Hmm")
    if name != "gpt-oss":
        assert read(form, content, tools, constrained=True) == Reply(content)


@pytest.mark.parametrize(("name", "text"), SAMPLES.values(), ids=SAMPLES)
def test_a_constrained_reply_may_be_calls_instead(name, text):
    assert gather(chat_format(name).parser(PROMPT, TOOLS, constrained=True), text).decoded() == Reply(calls=CALLS)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<|channel|>final<|message|>to<|return|>", Reply("to")),
        ("<|channel|>final <|constrain|>json<|message|>{}", Reply("{}")),
        (
            "<|channel|>analysis<|message|>Hmm<|end|><|start|>assistant<|channel|>commentary<|message|>Looking.<|end|>"
            "<|start|>assistant<|channel|>commentary to=functions.get_time json<|message|>{}<|call|>",
            Reply("Looking.", [("get_time", {})], "Hmm"),
        ),
        (
            "<|channel|>analysis<|message|>Hmm<|end|>"
            "<|start|>assistant to=functions.other<|channel|>commentary json<|message|>{}<|call|>",
            Reply("", [("other", {})], "Hmm"),
        ),
        (
            "<|channel|>commentary<|message|>Looking.<|end|>"
            "<|start|>assistant to=functions.get_time<|channel|>commentary json<|message|>{}<|call|>",
            Reply("Looking.", [("get_time", {})]),
        ),
    ],
)
def test_harmony_messages_go_where_their_headers_say(text, expected):
    assert read(HARMONY, text, prompt=HARMONY_PROMPT) == expected


def test_a_harmony_answer_can_be_continued():
    assert read(HARMONY, " to", prompt=f"{HARMONY_PROMPT}<|channel|>final<|message|>I want") == Reply(" to")
