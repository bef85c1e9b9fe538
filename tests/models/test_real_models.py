"""Small pretrained models against transformers."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from tests.support.engines import open_engine
from tests.support.hub import (
    GRANITE,
    SMOLLM,
    SMOLLM_360M,
    SMOLVLM,
    pinned,
)
from tests.support.servers import serve_in_process
from tests.support.tiny import edit_json, reference_logprobs
from tests.support.vision import data_uri

pytestmark = pytest.mark.slow

QUESTIONS = [
    "What is the capital of France?",
    "Write a haiku about 東京 🙂.",
    "Write a Python function to reverse a list.",
]


def scored(reply):
    entries = reply["meta_info"]["input_token_logprobs"] + reply["meta_info"]["output_token_logprobs"]
    return [entry[1] for entry in entries], torch.tensor([entry[0] for entry in entries[1:]])


def own_logprobs(model, ids):
    return reference_logprobs(model, ids)[range(len(ids) - 1), ids[1:]]


@pytest.mark.parametrize("name", [SMOLLM, SMOLLM_360M, GRANITE])
def test_greedy_text_and_logprobs_equal_transformers(name):
    tokenizer = AutoTokenizer.from_pretrained(pinned(name))
    model = AutoModelForCausalLM.from_pretrained(pinned(name), dtype=torch.float32)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    replies = {}
    for dtype in ("float32", "auto"):
        with open_engine(pinned(name), dtype=dtype) as engine:
            sampling = {"temperature": 0, "max_new_tokens": 40}
            replies[dtype] = engine.generate(prompts, sampling, return_logprob=True, logprob_start_len=0)

    for prompt, exact, default in zip(prompts, replies["float32"], replies["auto"], strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=40)[0].tolist()
        text = tokenizer.decode(tokens[inputs.input_ids.shape[1] :], skip_special_tokens=True)
        assert exact["text"] == text
        ids, logprobs = scored(exact)
        assert ids == tokens
        torch.testing.assert_close(logprobs, own_logprobs(model, ids), rtol=0, atol=1e-3)
        if name != GRANITE:
            assert default["text"] == text
            continue
        # Any rounding can change a choice of experts, and then the text. So this is the bound for 16 bits.
        ids, logprobs = scored(default)
        expected, halved = (
            own_logprobs(model, ids),
            AutoModelForCausalLM.from_pretrained(pinned(name), dtype=torch.bfloat16),
        )
        assert (logprobs - expected).norm() <= 1.5 * (own_logprobs(halved, ids) - expected).norm()


def test_granite_calls_a_tool_with_no_parser_flag():
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tool = {"name": "get_weather", "description": "Get the current weather in a city", "parameters": parameters}
    body = {"tools": [{"type": "function", "function": tool}], "temperature": 0, "max_tokens": 60}
    with serve_in_process(pinned(GRANITE), dtype="auto") as client:
        question = {"role": "user", "content": "What is the weather in Paris?"}
        [choice] = client.ask("/v1/chat/completions", messages=[question], **body)["choices"]
    [call] = choice["message"]["tool_calls"]
    assert call["function"] == {"name": "get_weather", "arguments": '{"city": "Paris"}'}
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)


def test_smolvlm_describes_a_picture_as_transformers_does(tmp_path):
    """Its processor is set to one tile, since the usual seventeen take a CPU a minute. The next test has those."""
    folder = Path(pinned(SMOLVLM))
    for file in folder.iterdir():
        (tmp_path / file.name).symlink_to(file)
    (tmp_path / "preprocessor_config.json").unlink()
    shutil.copy(folder / "preprocessor_config.json", tmp_path)
    edit_json(tmp_path / "preprocessor_config.json", do_image_splitting=False)
    check_description(tmp_path)


def test_smolvlm_describes_a_tiled_picture_as_transformers_does():
    check_description(pinned(SMOLVLM))


def check_description(source):
    image = Image.new("RGB", (400, 300), "white")
    ImageDraw.Draw(image).ellipse((110, 60, 290, 240), "red")
    question = {"type": "text", "text": "Describe this image in one sentence."}
    with serve_in_process(source) as client:
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": data_uri(image)}, question]}]
        reply = client.ask("/v1/chat/completions", messages=messages, temperature=0, max_tokens=20, logprobs=True)
    [choice] = reply["choices"]

    processor = AutoProcessor.from_pretrained(source)
    model = AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    shown = [{"role": "user", "content": [{"type": "image"}, question]}]
    text = processor.apply_chat_template(shown, add_generation_prompt=True)
    inputs = processor(text=text, images=[image], return_tensors="pt")
    output = model.generate(
        **inputs, do_sample=False, max_new_tokens=20, output_logits=True, return_dict_in_generate=True
    )
    length = inputs["input_ids"].shape[1]
    assert reply["usage"]["prompt_tokens"] == length
    assert choice["message"]["content"] == processor.decode(output.sequences[0, length:], skip_special_tokens=True)
    assert {"red", "circle"} <= set(re.findall(r"\w+", choice["message"]["content"].lower()))
    logprobs = torch.tensor([entry["logprob"] for entry in choice["logprobs"]["content"]])
    torch.testing.assert_close(logprobs, torch.cat(output.logits).log_softmax(-1).amax(-1), rtol=0, atol=1e-3)
