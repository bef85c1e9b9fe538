"""The prompts of families whose checkpoints do not hold all of their chat format."""

from tests.multimodal.families import CASES
from tests.support.servers import serve_in_process
from tests.support.vision import data_uri, picture

IMAGE = {"type": "image_url", "image_url": {"url": data_uri(picture(70, 41))}}
MESSAGES = [
    {"role": "user", "content": [IMAGE, {"type": "text", "text": "What?"}]},
    {"role": "assistant", "content": "Red."},
    {"role": "user", "content": "Why?"},
]


def prompt_ids(folder, **flags):
    with serve_in_process(folder, **flags) as server:
        return server.ask("/tokenize", messages=MESSAGES)["tokens"]


def expanded(reference, text):
    return reference.processor(text=[text], images=[picture(70, 41)], return_tensors="pt").input_ids[0].tolist()


def test_janus_pro_chats_as_its_authors_code_does(tmp_path):
    reference = CASES["janus_authors"](tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    reference.processor.use_default_system_prompt = True
    text = "<|User|>: <image_placeholder>\nWhat?\n\n<|Assistant|>: Red.</s><|User|>: Why?\n\n<|Assistant|>:"
    assert prompt_ids(tmp_path) == expanded(reference, text)


def test_chatml_llava_puts_a_line_break_after_each_image(tmp_path):
    reference = CASES["llava_onevision_authors"](tmp_path)
    turns = ["system\nYou are a helpful assistant.", "user\n<image>\nWhat?", "assistant\nRed.", "user\nWhy?"]
    text = "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns) + "<|im_start|>assistant\n"
    reference.processor.tokenizer.add_bos_token = False  # as in Yi's and Qwen's
    reference.processor.tokenizer.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert prompt_ids(tmp_path, chat_template="chatml-llava") == expanded(reference, text)


def test_a_template_may_leave_the_first_token_to_the_processor(tmp_path):
    reference = CASES["llava_next"](tmp_path)
    (tmp_path / "chat_template.jinja").write_text(reference.processor.chat_template.replace("{{ bos_token }}", ""))
    text = "user: <image>What?<|end|>assistant: Red.<|end|>user: Why?<|end|>assistant: "
    assert prompt_ids(tmp_path) == expanded(reference, text)
