"""Mistakes that models are reported to make, each with the call that was meant. `read` tries every cut."""

import pytest

from tests.frontend.parsers.samples import CALLS, SAMPLES
from tests.frontend.parsers.support import PROMPT, TOOLS, Reply, chat_format, gather, read
from tests.support.rotation import slow_except

OSLO = ("get_weather", {"city": "Oslo", "days": 2})
TIME = ("get_time", {})
JSON = '{"city": "Oslo", "days": 2}'
ENVELOPE = f'{{"name": "get_weather", "arguments": {JSON}}}'
QWEN = (
    "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
)
GLM = (
    "<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n"
    "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>"
)

# Trying every cut takes time that is quadratic in the text.
some_cuts_then_all = pytest.mark.parametrize("stride", slow_except([11, 1], 11))


@some_cuts_then_all
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("Oslo\n</parameter>", "Oslo"),
        ("2\n</parameter>", "2"),
        ("\n</parameter>\n", ""),
        ("\n</parameter>\n</function>", ""),
        ("</function>\n", ""),
        ("\n</tool_call>", ""),
        ("\n</parameter>\n</function>\n</tool_call>", "\n</function>"),
        ("<tool_call>\n", ""),
        ("\n", ""),
        ("</parameter>", "</parameter>\n</parameter>"),
        ("=city>", "=city"),
        ("=city>", '="city">'),
        ("=days>", ' name="days">'),
        ("=get_weather>", ' name="get_weather">'),
        ("=get_weather>", "=functions.get_weather"),
    ],
)
def test_a_qwen_call_may_have_a_tag_wrong(right, wrong, stride):
    text = QWEN.replace(right, wrong)
    assert text != QWEN
    assert read(chat_format("qwen3_coder"), text, stride=stride) == Reply(calls=[OSLO])
    assert read(chat_format("qwen3_coder"), f"{text}\n{QWEN}", stride=stride) == Reply(calls=[OSLO, OSLO])


@some_cuts_then_all
@pytest.mark.parametrize("name", ["glm45", "glm47"])
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("</arg_value>", ""),
        ("<arg_value>", ""),
        ("</arg_key>", ""),
        ("<arg_key>", ""),
        ("</tool_call>", ""),
        ("</arg_key>", "</arg_key></arg_key>"),
        ("<arg_key>", "<arg_key><arg_key>"),
    ],
)
def test_a_glm_call_may_have_a_tag_wrong(name, right, wrong, stride):
    text = GLM.replace(right, wrong).replace("\n", "\n" if name == "glm45" else "")
    assert read(chat_format(name), text, stride=stride) == Reply(calls=[OSLO])
    assert read(chat_format(name), text + text, stride=stride) == Reply(calls=[OSLO, OSLO])


@pytest.mark.parametrize(
    "text",
    [
        "A block ends with </parameter> here.",
        "<function>\n  <parameter>a</parameter>\n</function>\n<end/>",
        "<parameter>a</parameter>",
        "It ends with\n</tool_call> or\n</function>",
        "Write <parameter=key> first.",
    ],
)
def test_a_tag_from_which_no_call_goes_on_is_part_of_the_value(text):
    reply = read(chat_format("qwen3_coder"), QWEN.replace("Oslo", text))
    assert reply == Reply(calls=[("get_weather", {"city": text, "days": 2})])


@some_cuts_then_all
@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("{'a': 'it\\'s \"so\"', 'b': [True, None]}", {"a": 'it\'s "so"', "b": [True, None]}),
        ("{'a': 'it's so'}", {"a": "it's so"}),
        ("{a: New York, b: .5, c: NaN, d: 3 * 4}", {"a": "New York", "b": 0.5, "c": "NaN", "d": "3 * 4"}),
        ('{"a": [1, 2,], "b": 3,}', {"a": [1, 2], "b": 3}),
        ('{"a": "x"\n"b": 1 "c": 2}', {"a": "x", "b": 1, "c": 2}),
        ('{"a": 1, // one, two\n"b": 2 # "so"\n}', {"a": 1, "b": 2}),
        ('{"a": "env.get("KEY", "x")["y"]", "b": 1}', {"a": 'env.get("KEY", "x")["y"]', "b": 1}),
        ('{"a": "He said "hi"", "b": "5" tall"}', {"a": 'He said "hi"', "b": '5" tall'}),
        ('{"a": "{"b": "c", "d": 1}"}', {"a": '{"b": "c", "d": 1}'}),
        ('{"a": "Oslo}', {"a": "Oslo"}),
        ('{"a": [1]], "b": 2}', {"a": [1], "b": 2}),
        ('{"a": [{"b": 1, {"b": 2}]}', {"a": [{"b": 1}, {"b": 2}]}),
        ('{"a": }', {"a": None}),
        ('{"a": 1}}}', {"a": 1}),
        ('{{"a": 1}}', {"a": 1}),
        ('"{"a": 1}"', {"a": 1}),
        ('"{\\"a\\": 1}"', {"a": 1}),
    ],
)
@pytest.mark.parametrize("sample", ["hermes", "kimi_k2"])
def test_broken_json_gives_the_arguments_that_were_meant(sample, written, meant, stride):
    name, text = SAMPLES[sample]
    before, _, after = text.rpartition("{}")
    reply = read(chat_format(name), before + written + after, stride=stride)
    assert reply == Reply(calls=[CALLS[0], ("get_time", meant)])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", f"<tool_call>\n{{{ENVELOPE}}}\n</tool_call>"),
        ("hermes", f"<tool_call>\n{ENVELOPE[:-2]}\n</tool_call>"),
        ("hermes", f"<tool_call>\n{ENVELOPE[:-2]}"),
        ("hermes", f"<tool_call>\n```json\n{ENVELOPE}\n```\n</tool_call>"),
        ("hermes", f"<tool_call>[{ENVELOPE}]</tool_call>"),
        ("hermes", f'<tool_call>{{"type": "function", "function": {ENVELOPE}}}</tool_call>'),
        ("hermes", f'<tool_call>{{name: "get_weather", args: {JSON}}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "get_weather", "city": "Oslo", "days": 2}</tool_call>'),
        ("llama3", ENVELOPE.replace('"', "'")),
        ("llama3", f'{{"type": "function", "function": "get_weather", "parameters": {JSON}}}'),
        ("qwen3_coder", f"<tool_call>\n{ENVELOPE}\n</tool_call>"),
        ("qwen3_coder", f"<tool_call>\n<function=get_weather>\n{JSON}\n</function>\n</tool_call>"),
        ("qwen3_coder", QWEN[: QWEN.rindex("\n</parameter>")]),
        ("mistral", f"[TOOL_CALLS]get_weather{JSON}"),
        ("mistral", f"[TOOL_CALLS] [{ENVELOPE}"),
        ("kimi_k2", f"<|tool_call_begin|>get_weather:0<|tool_call_argument_begin|>{JSON}<|tool_call_end|>"),
        ("kimi_k2", f"<|tool_calls_section_begin|><|tool_call_begin|>3<|tool_call_argument_begin|>{JSON}"),
        ("deepseekv31", f"<｜tool▁call▁begin｜>get_weather<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"),
        (
            "deepseekv3",
            f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get_weather\n{JSON[:-1]}\n```",
        ),
        ("gpt-oss", f"<|channel|>commentary to=get_weather <|constrain|>json<|message|>{JSON}"),
        ("gpt-oss", f"<|channel|>final <|constrain|>json to=functions.get_weather<|message|>{JSON}"),
        ("gpt-oss", f"<|channel|>commentary to=functions.get_weather<|channel|>commentary code<|message|>\n{JSON}"),
        ("pythonic", "[get_weather('Oslo', 2)]"),
        ("pythonic", f"[get_weather({JSON})]"),
        ("pythonic", "[get_weather(city='Oslo', days=2"),
    ],
)
def test_a_call_that_is_framed_wrongly_is_still_made(name, text):
    assert read(chat_format(name), text) == Reply(calls=[OSLO])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", f'<tool_call>\n{ENVELOPE}\n{{"name": "get_time"}}\n</tool_call>'),
        ("hermes", f'<tool_call>\n{ENVELOPE[:-2]}\n<tool_call>\n{{"name": "get_time"}}'),
        ("llama3", f'<|python_tag|>{ENVELOPE}\n{{"name": "get_time"}}'),
        ("mistral", f"[TOOL_CALLS]get_weather[ARGS]{JSON[:-1]}[TOOL_CALLS]get_time"),
        ("mistral", f'[TOOL_CALLS][{ENVELOPE[:-1]}, {{"name": "get_time"}}]'),
    ],
)
def test_a_slip_in_one_call_does_not_swallow_the_next(name, text):
    assert read(chat_format(name), text) == Reply(calls=[OSLO, TIME])


def test_json_inside_tags_is_repaired_too():
    text = QWEN.replace("days>\n2", 'tags>\n["a", "b"')
    assert read(chat_format("qwen3_coder"), text).calls == [("get_weather", {"city": "Oslo", "tags": ["a", "b"]})]


def test_a_python_string_may_hold_line_breaks_and_apostrophes():
    reply = read(chat_format("pythonic"), "[get_weather(city='L'Aquila\nItaly')]")
    assert reply == Reply(calls=[("get_weather", {"city": "L'Aquila\nItaly"})])


@some_cuts_then_all
@pytest.mark.parametrize("kind", ["added", "special"])
def test_calls_that_end_the_reply_count_though_the_reasoning_was_not_closed(kind, stride):
    form = chat_format("qwen3_coder", "qwen3", kind)
    assert read(form, f"<think>Hmm\n\n{QWEN}\n{QWEN}\n", stride=stride) == Reply(calls=[OSLO, OSLO], reasoning="Hmm")
    for thought in (f"Like {QWEN}, or not", "Use <tool_call> then", QWEN[:60]):
        kept = thought if kind == "added" else thought.replace("<tool_call>", "").replace("</tool_call>", "")
        assert read(form, f"<think>{thought}</think>No", stride=stride) == Reply("No", reasoning=kept.strip())


def test_a_call_in_reasoning_that_is_cut_off_stays_reasoning():
    parser = chat_format("qwen3_coder", "qwen3").parser(PROMPT, TOOLS)
    assert gather(parser, f"<think>Hmm {QWEN}", cut_off=True) == Reply(reasoning=f"Hmm {QWEN}")


def test_what_gpt_oss_writes_to_its_own_tools_is_reasoning():
    text = "<|channel|>analysis to=python code<|message|>print(1)"
    assert read(chat_format("gpt-oss", kind="special"), text) == Reply(reasoning="print(1)")
