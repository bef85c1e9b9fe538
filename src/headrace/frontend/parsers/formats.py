"""The table of reasoning and tool-call formats. Detection takes the first row that fits a chat template."""

from dataclasses import replace

from headrace.frontend.parsers.declarations import CallLayout, ReasoningFormat, Syntax, ToolFormat
from headrace.frontend.parsers.tools.json_call import JsonCall, NamedJsonCall
from headrace.frontend.parsers.tools.pythonic_call import PythonicCall
from headrace.frontend.parsers.tools.xml_call import XmlCall


def slip(layout: CallLayout) -> CallLayout:
    return replace(layout, is_slip=True)


def wrapped(trigger: str, opening: str, call: Syntax, closing: str, gap: str = "") -> CallLayout:
    """Each call has markup of its own."""
    return CallLayout(trigger, opening, call, closing + gap + trigger + opening, closing)


def section(
    begin: str, call_begin: str, call: Syntax, call_end: str, end: str, gap: str = ""
) -> tuple[CallLayout, ...]:
    """Each call has markup of its own, inside one section, which a model may forget to begin."""
    whole = CallLayout(begin, call_begin, call, call_end + gap + call_begin, call_end + end)
    return whole, slip(replace(whole, trigger=call_begin, opening=""))


def array(trigger: str, call: Syntax, end: str = "") -> CallLayout:
    return CallLayout(trigger, "[", call, ", ", "]" + end)


def deepseek(tag: str) -> str:
    """DeepSeek writes its tags with a full-width bar and SentencePiece's space."""
    return "<\uff5c" + tag.replace(" ", "\u2581") + "\uff5c>"


def deepseek_section(head: str, fence: str = "", gap: str = "") -> tuple[CallLayout, ...]:
    begin, call_begin, call_end, end = map(
        deepseek, ["tool calls begin", "tool call begin", "tool call end", "tool calls end"]
    )
    return section(begin, call_begin, NamedJsonCall(head), fence + call_end, end, gap)


def glm(gap: str) -> CallLayout:
    after_call = ("</tool_call>", "<tool_call>")
    call = XmlCall(gap, "<arg_key>", f"</arg_key>{gap}<arg_value>", f"</arg_value>{gap}", after_call)
    return wrapped("<tool_call>", "", call, "</tool_call>", gap)


def harmony(trigger: str, head: str) -> CallLayout:
    return wrapped(trigger, "", NamedJsonCall(head), "", gap="<|end|><|start|>assistant")


QWEN_PARAMETERS = XmlCall(
    ">\n", "<parameter=", ">\n", "\n</parameter>\n", ("</function>", "</tool_call>", "<tool_call>", "<function=")
)

HERMES = ToolFormat(
    ("hermes", "qwen", "qwen25"),
    ("<tool_call>",),
    (
        wrapped("<tool_call>", "\n", JsonCall(), "\n</tool_call>", gap="\n"),
        slip(array("<tool_call>", JsonCall(), "</tool_call>")),
        slip(wrapped("<tool_call>", "```json", JsonCall(), "```</tool_call>")),
    ),
)

TOOL_FORMATS = (
    ToolFormat(
        ("gpt-oss",),
        ("<|channel|>",),
        (
            harmony("<|channel|>commentary to=functions.", "{name} <|constrain|>json<|message|>"),
            harmony("<|channel|>analysis to=functions.", "{name} <|constrain|>json<|message|>"),
            replace(harmony(" to=functions.", "{name}<|channel|>commentary json<|message|>"), bare="to="),
        ),
    ),
    ToolFormat(
        ("kimi_k2",),
        ("<|tool_calls_section_begin|>",),
        section(
            "<|tool_calls_section_begin|>",
            "<|tool_call_begin|>",
            NamedJsonCall("functions.{name}:{id}<|tool_call_argument_begin|>"),
            "<|tool_call_end|>",
            "<|tool_calls_section_end|>",
        ),
    ),
    ToolFormat(
        ("deepseekv3",),
        (deepseek("tool sep"), "```json"),
        deepseek_section("function" + deepseek("tool sep") + "{name}\n```json\n", fence="\n```", gap="\n"),
    ),
    ToolFormat(("deepseekv31",), (deepseek("tool sep"),), deepseek_section("{name}" + deepseek("tool sep"))),
    ToolFormat(("glm47",), ("</arg_key><arg_value>",), (glm(gap=""),)),
    ToolFormat(("glm45", "glm"), ("<arg_key>",), (glm(gap="\n"),)),
    ToolFormat(
        ("qwen3_coder",),
        ("<tool_call>", "<function=", "<parameter="),
        (
            wrapped("<tool_call>", "\n<function=", QWEN_PARAMETERS, "</function>\n</tool_call>", gap="\n"),
            # After content, the model often leaves out the opening tag.
            wrapped("<function=", "", QWEN_PARAMETERS, "</function>", gap="\n"),
            slip(wrapped("<tool_call>", "<function name=", QWEN_PARAMETERS, "</function></tool_call>")),
            slip(HERMES.layouts[0]),
        ),
    ),
    ToolFormat(
        ("mistral",),
        ("[TOOL_CALLS]",),
        (
            array("[TOOL_CALLS]", JsonCall(has_id=True)),
            wrapped("[TOOL_CALLS]", "", NamedJsonCall("{name}[ARGS]"), ""),
            wrapped("[TOOL_CALLS]", "", NamedJsonCall("{name}[CALL_ID]{id}[ARGS]"), ""),
        ),
    ),
    ToolFormat(
        ("granite",),
        ("<|tool_call|>",),
        # Granite 3.1 writes the second, though its template asks for the first.
        (array("<|tool_call|>", JsonCall()), array("<tool_call>", JsonCall()), slip(HERMES.layouts[0])),
    ),
    HERMES,
    ToolFormat(
        ("llama3",),
        ("<|start_header_id|>", '"parameters": '),
        (
            CallLayout("", "", JsonCall("parameters"), "; ", "", bare="{"),
            CallLayout("<|python_tag|>", "", JsonCall("parameters"), "; ", ""),
        ),
    ),
    ToolFormat(
        ("pythonic",),
        ("[func_name1(",),
        (replace(array("", PythonicCall()), bare="["), array("<|python_start|>", PythonicCall(), "<|python_end|>")),
    ),
)

REASONING_FORMATS = (
    ReasoningFormat(
        ("gpt-oss",),
        ("<|channel|>",),
        opening="<|channel|>analysis<|message|>",
        closing="<|end|>",
        gap="<|start|>assistant",
        answer="<|channel|>final<|message|>",
        header=("<|channel|>", "<|message|>"),
        framing=("<|start|>assistant", "<|end|>", "<|return|>", "<|call|>"),
    ),
    ReasoningFormat(("gemma4",), ("<channel|>",), opening="<|channel>thought", closing="<channel|>"),
    ReasoningFormat(("kimi",), ("◁think▷",), opening="◁think▷", closing="◁/think▷"),
    ReasoningFormat(("kimi_k2",), ("</think>", "<|im_middle|>"), ended_by_calls=True),
    ReasoningFormat(("mistral",), ("[THINK]",), opening="[THINK]", closing="[/THINK]"),
    ReasoningFormat(("glm45",), ("</think>", "[gMASK]"), opening="\n<think>"),
    ReasoningFormat(("deepseek-r1",), ("</think>", deepseek("Assistant"), "```json"), gap="\n\n"),
    ReasoningFormat(("deepseek-v3",), ("</think>", deepseek("Assistant"))),
    ReasoningFormat(("qwen3",), ("</think>", "enable_thinking"), gap="\n\n"),
    ReasoningFormat(("qwen3-thinking",), ("<think>",), gap="\n\n"),
    # Phi-4-mini-reasoning, whose template does not mention the tags.
    ReasoningFormat(("qwen3-thinking",), ("Your name is Phi, an AI math expert",), gap="\n\n"),
)
