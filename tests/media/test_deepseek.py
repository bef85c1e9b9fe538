"""DeepSeek-VL2's tiles and prompt, beyond what every family is tested for."""

import pytest
import torch

from tests.media.families import CASES
from tests.support.engines import open_engine
from tests.support.servers import serve_in_process
from tests.support.vision import ask, data_uri, picture


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek-vl2-tiny")
    return folder, CASES["deepseek-vl2-tiny"](folder)


def test_images_are_tiled_only_in_a_prompt_with_one_or_two(tiny):
    folder, reference = tiny
    images = [picture(70, 41), picture(20, 17, seed=1), picture(9, 130, seed=2)]
    with open_engine(folder) as engine:
        for shown in (images[:2], images, images[1:]):
            text = "<image>\n" * len(shown)
            reply, logprobs = ask(engine, text, shown, reference.vocab)
            prompt, expected = reference.logprobs(text, shown, reply["output_ids"])
            assert reply["prompt_token_ids"] == prompt
            torch.testing.assert_close(logprobs, expected, atol=1e-3, rtol=0)


def test_a_chat_gets_the_prompt_of_the_publishers_code(tiny):
    folder, reference = tiny
    parts = [{"type": "image_url", "image_url": {"url": data_uri(picture(70, 41))}}, {"type": "text", "text": "What? "}]
    turns = [("system", "Be brief."), ("user", parts), ("assistant", "Blots."), ("user", "Why?")]
    text = "Be brief.\n\n<|User|>: <image>\nWhat?\n\n<|Assistant|>: Blots.</s><|User|>: Why?\n\n<|Assistant|>:"
    with serve_in_process(folder) as server:
        reply = server.ask("/tokenize", messages=[{"role": role, "content": content} for role, content in turns])
    assert reply["tokens"] == reference.logprobs(text, [picture(70, 41)], [0])[0]
