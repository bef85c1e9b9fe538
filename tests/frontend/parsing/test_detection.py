import json

import pytest

from headrace.contract.errors import RequestError, StartupError
from headrace.frontend.parsing import ChatFormat
from tests.frontend.parsing.samples import CALLS, SAMPLES
from tests.frontend.parsing.support import PROMPT, TOOLS, Reply, accepts, chat_format, read, vocabulary

TOKENIZER = vocabulary("added")[0]


@pytest.mark.parametrize(
    ("template", "reasoning", "tools"),
    [
        ("{{ message.content }}", None, "hermes"),
        ('<tool_call>{"name": </tool_call>', None, "hermes"),
        ("<tool_call> {% if not enable_thinking %}<think></think>{% endif %}", "qwen3", "hermes"),
        ("<tool_call> assistant\n<think>\n", "qwen3-thinking", "hermes"),
        ("<tool_call><function={{ name }}><parameter={{ key }}>", None, "qwen3_coder"),
        ('<|start_header_id|> {"name": "{{ name }}", "parameters": ', None, "llama3"),
        ('<|start_header_id|> <tool_call> "parameters": ', None, "hermes"),
        ("<|start_header_id|> Reply as [func_name1(a=1)]", None, "pythonic"),
        ("[INST] [TOOL_CALLS] [THINK]", "mistral", "mistral"),
        ("Reply with <|tool_call|> and a list", None, "granite"),
        ("<｜Assistant｜> function<｜tool▁sep｜> ```json", None, "deepseekv3"),
        ("<｜Assistant｜><think> function<｜tool▁sep｜> ```json </think>", "deepseek-r1", "deepseekv3"),
        ("<｜Assistant｜></think> {{ name }}<｜tool▁sep｜>", "deepseek-v3", "deepseekv31"),
        ("[gMASK] </think> <tool_call> <arg_key></arg_key>\n<arg_value>", "glm45", "glm45"),
        ("[gMASK] </think> <tool_call> <arg_key></arg_key><arg_value>", "glm45", "glm47"),
        ("<|im_middle|> <think></think> <|tool_calls_section_begin|>", "kimi_k2", "kimi_k2"),
        ("◁think▷", "kimi", "hermes"),
        ("<|start|>assistant<|channel|>final", "gpt-oss", "gpt-oss"),
    ],
)
def test_the_formats_are_detected_from_the_template(template, reasoning, tools):
    form = ChatFormat(template, TOKENIZER)
    assert (form.reasoning_parser, form.tool_call_parser) == (reasoning, tools)


@pytest.mark.parametrize(("flag", "name"), [("qwen", "hermes"), ("qwen25", "hermes"), ("glm", "glm45"), ("none", None)])
def test_flags_outrank_the_template(flag, name):
    form = ChatFormat("<|channel|>", TOKENIZER, "none", flag)
    assert (form.reasoning_parser, form.tool_call_parser) == (None, name)


def test_an_unknown_name_is_refused_with_the_known_ones():
    with pytest.raises(StartupError, match=r"--tool-call-parser xml is unknown.*qwen3_coder"):
        chat_format(tools="xml")
    with pytest.raises(StartupError, match=r"--reasoning-parser hermes is unknown.*deepseek-r1"):
        chat_format(reasoning="hermes")


def test_without_a_tool_parser_calls_are_content_and_cannot_be_required():
    form, text = chat_format("none"), SAMPLES["hermes"][1]
    assert read(form, text) == Reply(text)
    with pytest.raises(RequestError, match="--tool-call-parser none"):
        form.tool_grammar(PROMPT, TOOLS, required=True, parallel=True)


def test_the_parser_asks_to_see_the_special_tokens_of_its_own_formats():
    tags = ["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]
    assert chat_format("mistral", "mistral", "special").marker_ids == set(map(vocabulary("special")[0].token_id, tags))
    assert chat_format("mistral", "mistral", "added").marker_ids == set()


def test_a_model_whose_template_ignores_tools_may_answer_as_described_or_as_trained():
    form = ChatFormat("{{ call.name }}<｜tool▁sep｜>", TOKENIZER, takes_tools=False)
    tool = {"type": "function", "function": {"name": "get_time", "parameters": {}}}
    assert json.dumps(tool) in form.describe_tools([tool]) and "<tool_call>" in form.describe_tools([tool])
    for sample in ("hermes", "deepseekv31"):
        assert read(form, SAMPLES[sample][1]) == Reply(calls=CALLS)
        assert accepts(form.tool_grammar(PROMPT, TOOLS, required=True, parallel=True), SAMPLES[sample][1])
