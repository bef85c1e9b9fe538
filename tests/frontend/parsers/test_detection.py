"""Detection of the reasoning and tool-call parsers from a chat template."""

import json

import pytest

from headrace.config.server_args import Flags
from headrace.errors import RequestError, StartupError
from headrace.frontend import TokenizerBundle
from headrace.frontend.chat.template import ChatTemplate
from headrace.frontend.parsers import ChatFormat
from headrace.frontend.protocol.chat import Conversation
from tests.frontend.parsers.samples import CALLS, SAMPLES
from tests.frontend.parsers.support import PROMPT, TOOLS, TURNS, Reply, accepts, chat_format, read, vocabulary
from tests.frontend.published_templates import FOLDER

TOKENIZER = vocabulary("added")[0]


def published(name):
    return ChatTemplate((FOLDER / f"{name}.jinja").read_text("utf-8"), {"bos_token": "<s>", "eos_token": "</s>"})


def mentioning(text):
    """A template that shows tools, and writes neither calls nor reasoning."""
    return ChatTemplate("{{ tools }}{% raw %}" + text + "{% endraw %}" + TURNS, {})


def writing(reply):
    source = "{{ tools }}{% for m in messages %}<|turn|>{{ m.content if m.role == 'user' }}"
    source += "{% if m.role == 'assistant' %}" + reply + "{% endif %}{% endfor %}"
    return ChatTemplate(source + "{{ '<|turn|>' if add_generation_prompt }}", {})


@pytest.mark.parametrize(
    ("name", "reasoning", "tools"),
    [
        ("deepseek_r1_distill", "deepseek-r1", "deepseekv3"),
        ("deepseekv3_v4", None, "deepseekv3"),
        ("deepseekv3_v5", "deepseek-v3", "deepseekv31"),
        ("gemma3", None, "hermes"),
        ("glm4moe", "glm45", "glm45"),
        ("glm4_7", "glm45", "glm47"),
        ("gptoss", "gpt-oss", "gpt-oss"),
        ("laguna", "qwen3", "glm45"),
        ("laguna_v3", "qwen3", "glm47"),
        ("llama3_1", None, "llama3"),
        ("mistral_7b_v0_3", None, "mistral"),
        ("mistral_medium_3_5", "mistral", "mistral"),
        ("nemotron_3_nano", "qwen3", "qwen3_coder"),
        ("phi4_mini_reasoning", "qwen3-thinking", "hermes"),
        ("qwen2_5", None, "hermes"),
        ("qwen3", "qwen3", "hermes"),
        ("qwen3_thinking_2507", "qwen3-thinking", "hermes"),
        ("qwen3_5_think", "qwen3", "qwen3_coder"),
        ("qwen3_coder", None, "qwen3_coder"),
        ("smollm3", "qwen3", "hermes"),
    ],
)
def test_the_formats_of_published_templates_are_detected(name, reasoning, tools):
    form = ChatFormat(published(name), TOKENIZER)
    assert (form.reasoning_parser, form.tool_call_parser) == (reasoning, tools)
    form.check_readable(TOOLS, separate_reasoning=True)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("deepseekv4_1_flash", "unknown format.*DSML"),
        ("gemma4", "unknown format.*call:probe_tool"),
        ("lfm2", "does not show how"),
        ("lfm2_2_5", "unknown format.*tool_call_start"),
        ("minicpm5", "unknown format.*<function name="),
        ("olmo3_instruct", "unknown format.*<function_calls>"),
    ],
)
def test_tools_are_refused_if_the_template_has_a_format_that_is_not_known(name, cause):
    form = ChatFormat(published(name), TOKENIZER)
    assert form.tool_call_parser is None
    form.check_readable([], separate_reasoning=True)
    with pytest.raises(RequestError, match=f"{cause}.*--tool-call-parser"):
        form.check_readable(TOOLS, separate_reasoning=True)
    ChatFormat(published(name), TOKENIZER, tool_call_parser="none").check_readable(TOOLS, separate_reasoning=True)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ('<tool_call>{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}</tool_call>', "hermes"),
        ('<tool_call>{"name": "{{ f.name }}", "arguments": {{ f.arguments + "" }}}</tool_call>', "hermes"),
        ("<tool_call>{{ f.name }}({{ f.arguments | tojson }})</tool_call>", None),
        ("<own:call><tool_call>{{ f | tojson }}</tool_call></own:call>", None),
        ("[{{ f.name }}(city={{ f.arguments.city }}, days={{ f.arguments.days }})]", "pythonic"),
    ],
)
def test_the_call_that_a_template_writes_outranks_the_tags_that_it_mentions(call, expected):
    template = writing("{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}")
    assert ChatFormat(template, TOKENIZER).tool_call_parser == expected


@pytest.mark.parametrize("name", ["inkling", "muse_spark"])
def test_a_chat_is_refused_if_its_reasoning_would_be_mixed_into_the_content(name):
    form = ChatFormat(published(name), TOKENIZER)
    with pytest.raises(RequestError, match=r"unknown format.*REASONING.*separate_reasoning.*--reasoning-parser none"):
        form.check_readable([], separate_reasoning=True)
    form.check_readable([], separate_reasoning=False)
    ChatFormat(published(name), TOKENIZER, reasoning_parser="none").check_readable([], separate_reasoning=True)


def test_the_refusal_reaches_a_chat_unless_it_may_call_nothing(tiny_llama):
    flags = Flags(model_path=str(tiny_llama), chat_template=str(FOLDER / "gemma4.jinja"))
    chat = TokenizerBundle(flags, tiny_llama, tiny_llama).chat()
    fields = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"function": {"name": "f"}}]}
    with pytest.raises(RequestError, match="tools cannot be used"):
        chat.prepare(Conversation(**fields), None, [])
    assert chat.prepare(Conversation(**fields, tool_choice="none"), None, [])[0].token_ids


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v10"])
def test_gemma_4s_thought_channel_is_reasoning(name):
    form = ChatFormat(published(name), vocabulary("special")[0])
    assert read(form, "<|channel>thought\nHmm\n<channel|>Yes", tools=[]) == Reply("Yes", reasoning="Hmm")


def test_reasoning_between_any_two_tags_is_learned_from_the_template():
    form = ChatFormat(writing("<own:think>{{ m.reasoning_content }}</own:think>\n{{ m.content }}"), TOKENIZER)
    assert read(form, "<own:think>Hmm</own:think>\nYes", tools=[]) == Reply("Yes", reasoning="Hmm")


@pytest.mark.parametrize(
    ("text", "reasoning", "tools"),
    [
        ("<|start_header_id|> Reply as [func_name1(a=1)]", None, "pythonic"),
        ('<|start_header_id|> <tool_call> "parameters": ', None, "hermes"),
        ("Reply with <|tool_call|> and a list", None, "granite"),
        ("<|im_middle|> <think></think> <|tool_calls_section_begin|>", "kimi_k2", "kimi_k2"),
        ("◁think▷", "kimi", None),
    ],
)
def test_a_template_that_writes_no_calls_is_known_by_the_tags_that_it_mentions(text, reasoning, tools):
    form = ChatFormat(mentioning(text), TOKENIZER)
    assert (form.reasoning_parser, form.tool_call_parser) == (reasoning, tools)


@pytest.mark.parametrize(("flag", "name"), [("qwen", "hermes"), ("qwen25", "hermes"), ("glm", "glm45"), ("none", None)])
def test_flags_outrank_the_template(flag, name):
    form = ChatFormat(mentioning("<|channel|>"), TOKENIZER, "none", flag)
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
    form = ChatFormat(published("deepseekv3_v5"), TOKENIZER)
    tool = {"type": "function", "function": {"name": "get_time", "parameters": {}}}
    assert json.dumps(tool) in form.describe_tools([tool]) and "<tool_call>" in form.describe_tools([tool])
    for sample in ("hermes", "deepseekv31"):
        assert read(form, SAMPLES[sample][1]) == Reply(calls=CALLS)
        assert accepts(form.tool_grammar(PROMPT, TOOLS, required=True, parallel=True), SAMPLES[sample][1])
