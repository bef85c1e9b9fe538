"""A custom tool's Lark grammar allows the same inputs inside a call as llguidance allows on their own."""

import pytest

from headrace.errors import RequestError
from headrace.frontend.protocol.fields import parse
from headrace.server.agents.responses_request import ResponsesRequest
from tests.frontend.parsers.support import PROMPT, accepts, chat_format, gather
from tests.frontend.parsers.test_arguments import call, every_syntax

EDITS = r"""
start: "*** Open" LF edit+ "*** Close" LF?  // lines of any text, as in a coding agent's patches
edit: "*** Drop: " path LF
    | "*** Edit: " path LF (place | line)+
path: /(.+)/
place: ("@@" | "@@ " /(.+)/) LF
line: ("+" | "-" | " ") /(.*)/ LF -> text

%import common.LF
"""
SUMS = r"""
?start: term (SIGN term)~1..2 ["="]
term: NUMBER | "pi"i | "a".."c" | UNIT
SIGN: "+" | "\x2d"
UNIT.2: /k/i "m" "/"? /\/s/{0,1}
%import common (NUMBER, WS_INLINE)
%ignore WS_INLINE
"""
EDIT = '*** Open\n*** Edit: a/b.py\n@@ def f():\n-\tprint("é\\n")\n+\n x < 1\n*** Drop: c\n*** Close'
INPUTS = [
    (EDITS, [EDIT, EDIT + "\n"], [EDIT.replace("-\t", "\t"), EDIT + "d", "*** Open\n*** Close", "x" + EDIT]),
    (SUMS, ["1.5e3 + PI-b=", "Km - 2"], ["1", "1+2+3+4", "1 + d", "k m + 1"]),
]


def chat_with(definition):
    tool = {"type": "custom", "name": "f", "format": {"type": "grammar", "syntax": "lark", "definition": definition}}
    return parse(ResponsesRequest, {"input": "Hi", "tools": [tool]}).as_chat()


@every_syntax
@pytest.mark.parametrize(("definition", "valid", "invalid"), INPUTS, ids=["edits", "sums"])
def test_a_call_may_have_the_inputs_of_the_grammar_and_no_others(name, definition, valid, invalid):
    form, tools = chat_format(name), chat_with(definition).callable_tools()
    grammar = form.tool_grammar(PROMPT, tools, required=False, parallel=True)
    reference = definition.replace("UNIT.2", "UNIT")  # llguidance has no priorities
    for text in valid:
        written = call(name, [("input", text)]).replace("\\u00e9", "é")
        assert accepts(reference, text) and accepts(grammar, written)
        assert gather(form.parser(PROMPT, tools), [written]).decoded().calls == [("f", {"input": text})]
    for text in invalid:
        assert not accepts(reference, text)
        assert not accepts(grammar, call(name, [("input", text)]).replace("\\u00e9", "é"))


def test_the_model_is_shown_the_grammar_and_not_its_pattern():
    [shown] = chat_with(EDITS).offered_tools()
    assert EDITS in shown["function"]["description"]
    assert shown["function"]["parameters"]["properties"] == {"input": {"type": "string"}}


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        ('start: "x" | "(" start ")"', "tool f .* start is recursive"),
        ("start: other", "other is not defined"),
        ("", "start is not defined"),
        ('start: ("x"', r"\( is not closed"),
        ('start: "x")', r"\) closes nothing"),
        ("start: *", "repeats nothing"),
        ("start: /(?=a)\\w/", "look-around"),
        ("start: %json {}", "%json"),
        ("start: " + "(" * 5000, "too deeply"),
        ("start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(60)) + 'r60: "x"', "written out"),
    ],
    ids=range(10),
)
def test_a_grammar_that_cannot_be_enforced_is_refused(definition, cause):
    with pytest.raises(RequestError, match=cause):
        chat_with(definition)
