"""Every format, on replies that Hypothesis makes up: well-formed ones, and ones that are broken anywhere."""

import json
import re
from functools import cache, partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.frontend.parsers import Tool
from headrace.frontend.parsers.formats import REASONING_FORMATS, TOOL_FORMATS
from headrace.frontend.parsers.tools.json_repair import repaired
from tests.frontend.examples import examples
from tests.frontend.parsers.samples import CALLS, SAMPLES, THINKING, UNMARKED
from tests.frontend.parsers.support import KINDS, PROMPT, TAGS, TOOLS, Reply, chat_format, gather

form_of = cache(chat_format)
as_json = partial(json.dumps, ensure_ascii=False)
every_sample = pytest.mark.parametrize("sample", SAMPLES)

MARKUP = [*TAGS, "◁think▷", "◁/think▷", "<function=", "</function>", "<parameter=", "</parameter>", " to=functions."]
PUNCTUATION = [*"<>[]{}()\"'\\`,;:= \n\t\0", "```", '"""', "\\u", "null", "1", "a"]
TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
WORDS = "甲乙丙丁"  # in no markup


def joined(parts, most=6):
    return st.lists(parts, max_size=most).map("".join)


half_tags = st.builds(lambda tag, length: tag[: min(length, len(tag) - 1)], st.sampled_from(MARKUP), st.integers(1, 12))
scraps = st.sampled_from(PUNCTUATION) | half_tags | st.characters(codec="utf-8")
prose = joined(scraps).filter(lambda text: not any(tag in text for tag in MARKUP))
strings = joined(scraps | st.sampled_from(MARKUP), most=4)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | strings,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(strings, inner, max_size=3),
    max_leaves=4,
)
names = st.text("afZ09_.-", min_size=1, max_size=6) | st.sampled_from(["name", "function", "functions.f", "json"])
keys = st.text("abZ_é", min_size=1, max_size=3) | st.sampled_from(["name", "arguments", "type"])


def in_tags(template):
    def write(arguments, serialize):
        texts = {key: value if isinstance(value, str) else serialize(value) for key, value in arguments.items()}
        return "".join(template.format(*pair) for pair in texts.items())

    return write


# The formats whose arguments are not a JSON object.
WRITERS = {
    "pythonic": lambda arguments, serialize: ", ".join(f"{key}={serialize(value)}" for key, value in arguments.items()),
    "qwen3_coder": in_tags("<parameter={}>\n{}\n</parameter>\n"),
    "glm45": in_tags("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n"),
    "glm47": in_tags("<arg_key>{}</arg_key><arg_value>{}</arg_value>"),
}
GLM_ENDS = "</arg_value>|<arg_key>|<tool_call>"
VALUE_ENDS = {"qwen3_coder": "</parameter>|<parameter=|</?tool_call>|<function=", "glm45": GLM_ENDS, "glm47": GLM_ENDS}


def write_calls(sample, calls, serialize):
    """The markup is that of the sample, and so owes nothing to the declarations that the parser follows."""
    name, text = SAMPLES[sample]
    write = WRITERS.get(name, lambda arguments, serialize: serialize(arguments))
    first, second = (re.escape(write(arguments, as_json)) for _, arguments in CALLS)
    head, middle, between, rest = re.fullmatch(f"(?si)(.*)get_weather(.*){first}(.*)get_time(.*)", text).groups()
    tail = re.fullmatch(f"(?s){second}(.*)", rest[len(middle) :])[1]
    return head + between.join(called + middle + write(arguments, serialize) for called, arguments in calls) + tail


def tool_for(name, arguments):
    return Tool(name, {"properties": {key: {"type": TYPES.get(type(each), "null")} for key, each in arguments.items()}})


@st.composite
def cuts(draw, text):
    edges = sorted(draw(st.lists(st.integers(0, len(text)), max_size=6)))
    return [text[start:end] for start, end in zip([0, *edges], [*edges, None], strict=True)]


def thinking_for(name):
    """Harmony's calls and its reasoning come together."""
    return st.just(name) if name == "gpt-oss" else st.sampled_from([each for each in THINKING if each != "gpt-oss"])


def broken(sample, thinking):
    """Parts of a reply, with anything between them."""
    text = SAMPLES[sample][1]
    offsets = st.integers(0, len(text))
    fragments = st.builds(lambda start, length: text[start : start + length], st.just(0) | offsets, offsets)
    markup = st.sampled_from([*THINKING[thinking], *(tag for tag in MARKUP if tag in text)])
    return st.lists(fragments | markup | scraps | st.sampled_from(WORDS), max_size=8)


def test_every_format_has_a_sample():
    assert {name for name, _ in SAMPLES.values()} == {each.names[0] for each in TOOL_FORMATS}
    assert THINKING.keys() == {each.names[0] for each in REASONING_FORMATS}


@every_sample
@examples(20)
@given(data=st.data(), kind=st.sampled_from(KINDS), thought=st.none() | prose, content=prose)
def test_reasoning_content_and_calls_come_back_as_they_were_written(sample, data, kind, thought, content):
    name = SAMPLES[sample][0]
    thinking = data.draw(thinking_for(name))
    serialize = data.draw(
        st.sampled_from([as_json, json.dumps, repr if name in WRITERS else partial(as_json, indent=2)])
    )
    fitting = values.filter(lambda value: name not in VALUE_ENDS or not re.search(VALUE_ENDS[name], str(value)))
    calls = data.draw(st.dictionaries(names, st.dictionaries(keys, fitting, max_size=3), min_size=1, max_size=3))

    opening, closing = THINKING[thinking]
    content = "" if sample in (*UNMARKED, "gpt-oss") else f"So {content}"
    text = content + write_calls(sample, calls.items(), serialize)
    if thought is not None:
        text = opening + thought + closing.removesuffix("<|channel|>final<|message|>") + text
    parser = form_of(name, thinking, kind).parser(PROMPT, [tool_for(*call) for call in calls.items()])
    reply = gather(parser, data.draw(cuts(text))).decoded()
    assert repr(reply) == repr(Reply(content.strip(), [*calls.items()], (thought or "").strip()))  # True is not 1
    assert not parser.in_call


@pytest.mark.parametrize("thinking", THINKING)
@examples(20)
@given(data=st.data(), kind=st.sampled_from(KINDS), thought=prose, content=prose, prompted=st.booleans())
def test_reasoning_and_an_answer_come_back_whoever_opened_it(thinking, data, kind, thought, content, prompted):
    opening, closing = THINKING[thinking]
    form = form_of("gpt-oss" if thinking == "gpt-oss" else "hermes", thinking, kind)
    parser = form.parser(PROMPT + opening * prompted, data.draw(st.sampled_from([(), TOOLS])))
    reply = gather(parser, data.draw(cuts(opening * (not prompted) + thought + closing + content)))
    assert reply == Reply(content.lstrip(), reasoning=thought.strip())


@pytest.mark.parametrize("name", [each.names[0] for each in TOOL_FORMATS])
@examples(30)
@given(data=st.data(), text=prose)
def test_a_reply_with_no_markup_is_content_to_the_letter(name, data, text):
    assert gather(form_of(name, "none").parser(PROMPT, TOOLS), data.draw(cuts(text))) == Reply(text)


@every_sample
@examples(30)
@given(data=st.data(), kind=st.sampled_from(KINDS), choices=st.tuples(*[st.booleans()] * 3))
def test_even_broken_output_reads_the_same_wherever_it_is_cut(sample, data, kind, choices):
    name = SAMPLES[sample][0]
    thinking = data.draw(st.sampled_from([*THINKING]))
    opening, closing = THINKING[thinking]
    prompt = PROMPT + data.draw(st.sampled_from(["", opening, f"{opening}Hmm", f"{opening}Hmm{closing}"]))
    tools = data.draw(st.sampled_from([TOOLS, ()]))
    pieces = data.draw(broken(sample, thinking))
    separate, constrained, cut_off = choices

    def outcome(cut):
        parser = form_of(name, thinking, kind).parser(prompt, tools, separate, constrained)
        return gather(parser, cut, cut_off=cut_off), parser.in_call, parser.reasoning

    assert outcome(["".join(pieces)]) == outcome(pieces) == outcome("".join(pieces))


@every_sample
@examples(30)
@given(data=st.data())
def test_broken_output_that_makes_no_call_loses_no_word_and_shows_no_special_token(sample, data):
    name = SAMPLES[sample][0]
    thinking = data.draw(thinking_for(name))
    text = "".join(data.draw(broken(sample, thinking)))
    parser = form_of(name, thinking, "special").parser(PROMPT, TOOLS)
    reply = gather(parser, [text])
    assert not parser.in_call
    assert all(isinstance(json.loads(each), dict) for _, each in reply.calls)
    if not reply.calls:
        said = re.sub(r"(?s)<\|channel\|>.*?(<\|message\|>|\Z)", "", text) if name == "gpt-oss" else text
        assert all((reply.reasoning + reply.content).count(word) >= said.count(word) for word in WORDS)
    own = [tag for tag in TAGS if tag in SAMPLES[sample][1]]
    if not any(tag in re.sub("|".join(map(re.escape, TAGS)), "", text) for tag in own):  # nor one around another
        assert not any(tag in reply.content or tag in reply.reasoning for tag in own)


@examples(300)
@given(text=joined(scraps | st.sampled_from(['"a"', '": ', "//", "True", "1e", "-", "\u00a0"]), most=16))
def test_any_text_is_repaired_to_valid_json(text):
    assert isinstance(json.loads(repaired("{" + text), parse_constant=pytest.fail), dict)


@every_sample
def test_a_reply_that_ends_by_itself_anywhere_has_valid_arguments(sample):
    name, text = SAMPLES[sample]
    for length in range(len(text)):
        parser = form_of(name).parser(PROMPT, TOOLS)
        calls = gather(parser, [text[:length]]).decoded().calls
        assert not parser.in_call and calls[:-1] == CALLS[: len(calls[:-1])]
        assert [called for called, _ in calls] == [called for called, _ in CALLS[: len(calls)]]
