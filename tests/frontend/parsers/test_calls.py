"""Tool-call parsing in every format, wherever the stream is split."""

import time

import pytest

from headrace.frontend.parsers import CallArguments, CallStart, Content, Tool
from tests.frontend.parsers.samples import CALLS, SAMPLES, UNMARKED
from tests.frontend.parsers.support import PROMPT, TOOLS, Reply, chat_format, gather, read

every_sample = pytest.mark.parametrize(("name", "text"), SAMPLES.values(), ids=SAMPLES)


@every_sample
def test_parallel_calls_are_read_wherever_the_text_is_cut(name, text):
    assert read(chat_format(name), text) == Reply(calls=CALLS)


@pytest.mark.parametrize("sample", [sample for sample in SAMPLES if sample not in (*UNMARKED, "gpt-oss")])
def test_content_around_calls_is_kept_without_the_markup_and_its_blanks(sample):
    name, text = SAMPLES[sample]
    parser = chat_format(name, kind="special").parser
    assert gather(parser(PROMPT, TOOLS), f"If a < b:\n\n{text}\n").decoded() == Reply("If a < b:", CALLS)
    assert gather(parser(PROMPT, TOOLS), f"First.\n{text}\nDone.").decoded() == Reply("First.\nDone.", CALLS)


@every_sample
def test_a_call_that_is_cut_off_is_never_content_and_never_complete(name, text):
    form = chat_format(name, kind="plain")
    whole = gather(form.parser(PROMPT, TOOLS), [text]).calls
    for length in range(2, len(text)):
        parser = form.parser(PROMPT, TOOLS)
        reply = gather(parser, [text[:length]], cut_off=True)
        assert reply.content == "", text[:length]
        for (cut_name, cut), (whole_name, arguments) in zip(reply.calls, whole, strict=False):
            assert cut_name == whole_name and arguments.startswith(cut)
            assert cut == arguments or parser.in_call


@every_sample
def test_no_call_is_open_after_the_last(name, text):
    parser = chat_format(name).parser(PROMPT, TOOLS)
    parser.push(text)
    assert not parser.in_call


def test_a_lone_bracket_is_an_answer_unless_the_reply_was_cut_off():
    assert read(chat_format(), "<") == Reply("<")
    assert gather(chat_format().parser(PROMPT, TOOLS), "<", cut_off=True) == Reply()


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("hermes", '<tool_call>{"name": "get_weather", "arguments": {"city": "Os', '{"city": "Os'),
        ("glm47", "<tool_call>get_weather<arg_key>city</arg_key><arg_value>Os", '{"city": "Os'),
        ("pythonic", "[get_weather(days=2, city=", '{"days": 2'),
    ],
)
def test_arguments_are_streamed_before_the_call_ends(name, text, arguments):
    assert chat_format(name).parser(PROMPT, TOOLS).push(text) == [CallStart("get_weather"), CallArguments(arguments)]


@pytest.mark.parametrize(
    ("name", "text", "content"),
    [
        ("llama3", '{"name": "Al', '{"name": "Al'),
        ("pythonic", "[citation", "[citation"),
        ("glm47", "The tag is <tool_call>.", "The tag is ."),
        ("mistral", "[TOOL_CALLS] I have no tool for that.", " I have no tool for that."),
    ],
)
def test_a_reply_that_ends_before_its_call_has_a_name_is_content(name, text, content):
    assert read(chat_format(name), text) == Reply(content)


def test_a_repeated_trigger_does_not_hide_the_call():
    assert read(chat_format("mistral"), "[TOOL_CALLS][TOOL_CALLS]get_time[ARGS]{}") == Reply(calls=[("get_time", {})])


def test_without_tools_nothing_is_held_back_and_markup_is_content():
    parser = chat_format().parser(PROMPT, [])
    text = SAMPLES["hermes"][1]
    assert [parser.push(character) for character in text] == [[Content(character)] for character in text]


def test_special_tokens_that_only_the_parser_asked_for_stay_out_of_the_content():
    assert read(chat_format("mistral", kind="special"), "a[TOOL_CALLS]b[ARGS]", tools=[]) == Reply("ab")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "  Blanks stay, and so does <b>HTML</b>.\n\n"),
        ("llama3", '{"answer": 42}'),
        ("llama3", ' {"name": "Alice", "parameters": {}}'),
        ("llama3", 'Like this: {"name": "get_time", "parameters": {}}'),
        ("pythonic", "[1, 2, 3]"),
        ("pythonic", "[sqrt(2)] is irrational"),
    ],
)
def test_text_that_only_resembles_a_call_is_content(name, text):
    assert read(chat_format(name), text) == Reply(text)


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "glm45", "granite"])
def test_a_tag_in_prose_does_not_swallow_the_prose(name):
    assert read(chat_format(name), "Write <tool_call> and then JSON.") == Reply("Write  and then JSON.")


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{"arguments": {"a": 1}, "name": "f"}', {"a": 1}),
        ('{ "type" : "function",\n"name":"f", "id": 7, "parameters" : {"a": [1, {}]} }', {"a": [1, {}]}),
        ('{"name": "f"}', {}),
        ('{"name": "f", "arguments": null}', {}),
        ('{"name": "f", "arguments": "{\\"a\\": 1}"}', {"a": 1}),
        ('{"name": "f", "arguments": {"a": "</tool_call>"}}', {"a": "</tool_call>"}),
        ('{"name": "f", "arguments": {"a": "two\nlines \\d"}}', {"a": "two\nlines \\d"}),
        ('{"name": "f", "arguments": {"a": [1}', {"a": [1]}),
    ],
)
def test_the_slips_that_models_make_in_json_still_give_an_object(body, arguments):
    assert read(chat_format(), f"<tool_call>{body}</tool_call>") == Reply(calls=[("f", arguments)])


def test_a_call_without_arguments_does_not_take_those_of_the_next():
    reply = read(chat_format("mistral"), '[TOOL_CALLS]get_time[ARGS][TOOL_CALLS]get_weather[ARGS]{"city": "A"}')
    assert reply == Reply(calls=[("get_time", {}), ("get_weather", {"city": "A"})])


def test_qwen3_coder_may_leave_out_its_opening_tag():
    reply = read(chat_format("qwen3_coder"), "Now.\n<function=get_time>\n</function>\n</tool_call>")
    assert reply == Reply("Now.", [("get_time", {})])


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "123", {"v": "123"}),
        ({"type": "string"}, "\n  indented\n", {"v": "\n  indented\n"}),
        ({"type": "string"}, "", {"v": ""}),
        ({"type": "integer"}, "123", {"v": 123}),
        ({"type": "integer"}, "", {}),
        ({"type": "number"}, "NaN", {"v": "NaN"}),
        ({"type": ["integer", "null"]}, "", {"v": None}),
        ({"type": "array"}, "['a', None, true]", {"v": ["a", None, True]}),
        ({"enum": ["1", "2"]}, "1", {"v": "1"}),
        ({"$ref": "#/$defs/Point"}, '{"x": 1}', {"v": {"x": 1}}),
        ({"allOf": [{"$ref": "#/$defs/Code"}]}, "007", {"v": "007"}),
        ({"anyOf": [{"$ref": "#/$defs/Code"}, {"type": "null"}]}, "12", {"v": "12"}),
        ({"anyOf": [{"$ref": "#/$defs/Code"}, {"type": "null"}]}, "None", {"v": None}),
        ({"$ref": "#/$defs/Loop"}, "1", {"v": 1}),
        ({"type": ["string", "null"]}, "None # so far", {"v": "None # so far"}),
        ({}, "1,2", {"v": "1,2"}),
        ({"type": "number"}, "1" * 320 + "+1j", {"v": "1" * 320 + "+1j"}),
        ({"$ref": "#/nowhere"}, "plain words", {"v": "plain words"}),
    ],
)
def test_a_tagged_value_has_the_type_of_its_resolved_schema(schema, text, expected):
    definitions = {"Point": {"type": "object"}, "Code": {"type": "string"}, "Loop": {"$ref": "#/$defs/Loop"}}
    tool = Tool("f", {"properties": {"v": schema}, "$defs": definitions})
    call = f"<tool_call>\n<function=f>\n<parameter=v>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert read(chat_format("qwen3_coder"), call, [tool]) == Reply(calls=[("f", expected)])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("city='a, b)', tags=('x',),", {"city": "a, b)", "tags": ["x"]}),
        ('city="""it\'s "so"\n"""', {"city": 'it\'s "so"\n'}),
        ('city = "", metric = false', {"city": "", "metric": False}),
        ("city=123", {"city": "123"}),
        ("city=New York, days=2", {"city": "New York", "days": 2}),
        ('city="2", days="2", metric="True"', {"city": "2", "days": 2, "metric": True}),
        ('"first", days=-1', {"city": "first", "days": -1}),
    ],
)
def test_pythonic_values_are_read_however_they_are_quoted(text, expected):
    assert read(chat_format("pythonic"), f"[get_weather({text})]") == Reply(calls=[("get_weather", expected)])


@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [
        ("hermes", "text", " "),
        ("hermes", "", "<tool_call>{"),
        ("hermes", '<tool_call>{"arguments": {"a": ', "["),
        ("llama3", '{"name": "', "a"),
        ("pythonic", "[get_time(a='", "\\'"),
        ("glm47", "<tool_call>f<arg_key>a</arg_key><arg_value>", "</arg"),
    ],
)
def test_time_is_linear_in_the_length_of_the_output(name, start, repeated):
    def seconds(count):
        parser = chat_format(name).parser(PROMPT, TOOLS)
        began = time.process_time()
        gather(parser, [start, *[repeated * 8] * count])
        return time.process_time() - began

    assert seconds(1600) < 16 * max(seconds(200), 0.002)  # the square would be 64 times


def test_a_backslash_before_u_is_an_escape_only_with_four_digits():
    call = r'<tool_call>{"name": "get_weather", "arguments": {"city": "C:\users\uab \u00e9"}}</tool_call>'
    assert read(chat_format(), call) == Reply(calls=[("get_weather", {"city": "C:\\users\\uab é"})])
