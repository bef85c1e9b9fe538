"""Loading and rendering chat templates, against transformers."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from headrace import RequestError
from headrace.config.server_args import Flags
from headrace.errors import StartupError
from headrace.frontend import TokenizerBundle
from headrace.frontend.protocol.chat import Conversation
from headrace.frontend.protocol.fields import SamplingFields
from headrace.launch.download import locate
from tests.support.hub import (
    SMOLLM,
    pinned,
)
from tests.support.tiny import BOS, TEMPLATE, edit_json

CHAT = [
    {"role": "system", "content": "Be <brief> & kind."},
    {"role": "user", "content": "Héllo 🙂"},
    {"role": "assistant", "content": "Hi."},
    {"role": "user", "content": "Bye"},
]
FANCY = """{% for message in messages %}
    {% if loop.index > 4 %}{% break %}{% endif %}
    {% generation %}{{ message | tojson }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{{ strftime_now("%Y") }}{{ mood }}{% if tools is not none %}tools{% endif %}
"""


def encode(model, messages, variables=None, chat_template=None, **fields):
    flags = Flags(model_path=str(model), chat_template=chat_template, tool_call_parser="hermes")
    conversation = Conversation(messages=messages, chat_template_kwargs=variables, **fields)
    return TokenizerBundle(flags, *locate(flags)).chat().prepare(conversation, None, [])[0].token_ids


def reference(model, messages, **options):
    tokenizer = AutoTokenizer.from_pretrained(model)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "copy")


def test_a_real_template_gives_the_ids_of_transformers():
    assert encode(pinned(SMOLLM), CHAT[1:]) == reference(pinned(SMOLLM), CHAT[1:])


def test_a_template_in_its_own_file_writes_the_only_bos(folder):
    edit_json(folder / "tokenizer_config.json", tokenizer_class="TokenizersBackend", remove=["chat_template"])
    assert encode(folder, CHAT) == reference(folder, CHAT)
    assert encode(folder, CHAT).count(BOS) == 1


@pytest.mark.parametrize(
    "stored", [TEMPLATE, [{"name": "rag", "template": "x"}, {"name": "default", "template": TEMPLATE}]]
)
def test_a_template_in_an_older_tokenizer_config_is_found(folder, stored):
    (folder / "chat_template.jinja").unlink()
    edit_json(
        folder / "tokenizer_config.json", chat_template=stored, bos_token={"__type": "AddedToken", "content": "<s>"}
    )
    assert encode(folder, CHAT) == reference(folder, CHAT)


def test_a_template_from_the_flag_has_all_that_transformers_offers(tiny_llama, tmp_path):
    (tmp_path / "fancy.jinja").write_text(FANCY, "utf-8-sig", newline="\r\n")
    actual = encode(tiny_llama, CHAT, {"mood": "calm"}, chat_template=str(tmp_path / "fancy.jinja"))
    assert actual == reference(tiny_llama, CHAT, chat_template=FANCY, mood="calm")


def test_parts_null_content_and_the_developer_role_render_as_their_plain_forms(tiny_llama):
    given = [
        {"role": "developer", "content": [{"type": "text", "text": "Rules"}]},
        {"role": "assistant", "content": None, "tool_calls": [], "refusal": None, "annotations": []},
    ]
    plain = [{"role": "system", "content": "Rules"}, {"role": "assistant", "content": ""}]
    assert encode(tiny_llama, given) == reference(tiny_llama, plain)


@pytest.mark.parametrize(
    ("template", "variables", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", {}, "Roles must alternate"),
        ("{{ ''.__class__.__mro__ }}", {}, "unsafe"),
        (TEMPLATE, {"chat_template": "x"}, "cannot set chat_template"),
        ("{{ messages[0].content[:3] }}", {}, "leaves a message of the role .* out of the prompt"),
        (None, {}, "no chat template"),
    ],
)
def test_a_template_that_cannot_render_gives_its_reason(folder, template, variables, message):
    path = folder / "chat_template.jinja"
    path.write_text(template) if template else path.unlink()
    with pytest.raises(RequestError, match=message):
        encode(folder, CHAT, variables)


@pytest.mark.parametrize("trim", ["", " | trim"])
def test_continuing_the_final_message_equals_transformers(folder, trim):
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("message.content", f"message.content{trim}"))
    messages = [CHAT[1], {"role": "assistant", "content": "Well, "}]
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, continue_final_message=True)
    assert encode(folder, messages, continue_final_message=True) == expected["input_ids"]


def test_tools_reach_the_template_as_they_were_given(folder):
    (folder / "chat_template.jinja").write_text("{{ tools | tojson(indent=1) }}" + TEMPLATE)
    tools = [{"function": {"parameters": {"type": "object"}, "description": "<é>", "name": "f"}, "type": "function"}]
    assert encode(folder, CHAT, tools=tools) == reference(folder, CHAT, tools=tools)


def test_a_token_that_only_the_config_declares_is_one_token_and_can_be_eos(folder):
    declared = {"264": {"content": "<|new|>", "special": True}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=declared, eos_token="<|new|>")
    messages = [{"role": "user", "content": "a<|new|>"}]
    assert encode(folder, messages) == reference(folder, messages)
    assert 264 in TokenizerBundle(Flags(model_path=""), folder, folder).eos_ids


TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
NAMED = {"default": TEMPLATE, "tool_use": "{{ tools | tojson }}" + TEMPLATE, "rag": "Documents. " + TEMPLATE}


@pytest.mark.parametrize("save_jinja_files", [True, False])
def test_a_checkpoints_tool_use_template_is_chosen_as_transformers_chooses(folder, save_jinja_files):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    (folder / "chat_template.jinja").unlink()
    tokenizer.chat_template = NAMED
    tokenizer.save_pretrained(folder, save_jinja_files=save_jinja_files)
    assert encode(folder, CHAT, tools=TOOLS) == reference(folder, CHAT, tools=TOOLS) != reference(folder, CHAT)
    assert encode(folder, CHAT) == encode(folder, CHAT, tools=TOOLS, tool_choice="none") == reference(folder, CHAT)
    assert encode(folder, CHAT, chat_template="rag") == reference(folder, CHAT, chat_template="rag")


CHATML = {
    "name": "mine",
    "system": "<|im_start|>system",
    "user": "<|im_start|>user",
    "assistant": "<|im_start|>assistant",
    "sep_style": "CHATML",
    "sep": "<|end|>",
    "stop_str": ["<|end|>", "\nUser:"],
}


def chat_from(model, path, content):
    path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8-sig")
    return TokenizerBundle(Flags(model_path="", chat_template=str(path)), model, model).chat()


def test_a_template_in_sglangs_json_form_gives_its_prompt_and_its_stops(tiny_llama, tmp_path):
    chat = chat_from(tiny_llama, tmp_path / "mine.json", CHATML)
    prompt, output = chat.prepare(Conversation(messages=CHAT), None, [])
    turns = "".join(f"<|im_start|>{each['role']}\n{each['content']}<|end|>\n" for each in CHAT)
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    assert prompt.token_ids == tokenizer.encode(turns + "<|im_start|>assistant\n")
    sampling = output.update_sampling(SamplingFields(stop="x"))
    assert (sampling.stop, sampling.stop_token_ids) == (["x", "\nUser:"], [tokenizer.convert_tokens_to_ids("<|end|>")])
    assert not output.update_sampling(SamplingFields(ignore_eos=True)).stop


def test_the_flag_may_name_a_json_file_that_transformers_saved(tiny_llama, tmp_path):
    chat = chat_from(tiny_llama, tmp_path / "chat_template.json", {"chat_template": FANCY})
    assert chat.prepare(Conversation(messages=CHAT), None, [])[0].token_ids == reference(
        tiny_llama, CHAT, chat_template=FANCY
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("mine.jinja", "{{ prompt }}", "leaves the user's message out"),
        ("mine.txt", CHATML, "leaves the user's message out"),
        ("mine.jinja", "", "leaves the user's message out"),
        ("mine.json", CHATML | {"sep_style": "DOLLY"}, "DOLLY .* is not supported"),
        ("mine.json", {"system": ""}, "not a chat template in SGLang's JSON form"),
        ("mine.json", TEMPLATE, "not valid JSON"),
    ],
)
def test_a_template_from_the_flag_that_cannot_work_stops_the_start(tiny_llama, tmp_path, name, content, message):
    with pytest.raises(StartupError, match=message):
        chat_from(tiny_llama, tmp_path / name, content)
