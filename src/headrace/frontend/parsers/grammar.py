"""Grammars for a whole reply, from the same declarations that the parser follows."""

from collections.abc import Sequence

from headrace.frontend.parsers.declarations import CallLayout, ReasoningFormat
from headrace.frontend.parsers.lark import ANYTHING, Lark, either, quoted
from headrace.frontend.parsers.prompt import Start
from headrace.frontend.parsers.tools.schema import Tool

LINE_BREAKS = r"/\n{1,2}/?"


def reasoning_rule(lark: Lark, thinking: ReasoningFormat | None, start: Start, exact_gap: bool) -> str:
    """As much free reasoning as the prompt allows.

    Models differ in the line breaks that follow. Only an `exact_gap` can be told from content that starts with one.
    """
    if thinking is None or start is Start.MID_ANSWER:
        return ""
    if start is Start.ANSWER:
        return "" if exact_gap else LINE_BREAKS
    gap = lark.literal(thinking.gap) if exact_gap or thinking.gap.strip() else LINE_BREAKS
    rest = f"{lark.up_to(lark.text_without([thinking.closing]), thinking.closing)} {gap}"
    if start is not Start.OPEN:
        return rest
    return f"({lark.up_to(lark.terminal(quoted('')), thinking.opening)} {rest})?"


def answer_header(lark: Lark, thinking: ReasoningFormat | None, start: Start) -> str:
    return lark.literal(thinking.answer) if thinking and start is not Start.MID_ANSWER else ""


def calls_rule(lark: Lark, layouts: Sequence[CallLayout], tools: Sequence[Tool], parallel: bool) -> str:
    """One call or more, and nothing else."""
    offered = (each for each in layouts if not each.is_slip)
    return either(f"{lark.literal(each.trigger)} {_after_trigger(lark, each, tools, parallel)}" for each in offered)


def text_or_calls_rule(
    lark: Lark, layouts: Sequence[CallLayout], tools: Sequence[Tool], parallel: bool, header: str
) -> str:
    """Free text, in which whatever the parser would take for the start of a call has to go on as one."""
    marked, bare = [each for each in layouts if not each.bare], [each for each in layouts if each.bare]
    text = lark.text_without(dict.fromkeys(layout.trigger for layout in marked))
    if header:
        return either([f"{header} {text}", calls_rule(lark, layouts, tools, parallel)])
    for layout in bare:
        text = lark.terminal(f"{text} & ~(/\\s*/ {quoted(layout.bare)} {ANYTHING})")
    offered = (each for each in marked if not each.is_slip)
    options = [f"{lark.up_to(text, each.trigger)} {_after_trigger(lark, each, tools, parallel)}" for each in offered]
    return either([text, *options, *([calls_rule(lark, bare, tools, parallel)] if bare else [])])


def _after_trigger(lark: Lark, layout: CallLayout, tools: Sequence[Tool], parallel: bool) -> str:
    call = lark.rule(either(layout.call.rule(lark, tool) for tool in tools))
    more = f"({lark.literal(layout.separator)} {call})*" if parallel else ""
    # A model that ends its last call with a line break must not be forced into another call by that.
    closing = either(lark.literal(layout.closing + end) or quoted("") for end in ("", "\n"))
    return f"{lark.literal(layout.opening)} {call} {more} {closing}"
