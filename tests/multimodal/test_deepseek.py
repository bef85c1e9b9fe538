"""DeepSeek-VL2's tiles and prompt, beyond what every family is tested for."""

import math

import pytest
import torch

from headrace.config.multimodal import flatten
from headrace.models import declare_model
from headrace.ops import ReferenceOps
from tests.multimodal.families import CASES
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


def test_the_large_size_has_the_layers_and_heads_that_its_config_leaves_out():
    language = {
        "model_type": "deepseek_v2", "hidden_size": 2560, "intermediate_size": 12288, "vocab_size": 129280,
        "n_routed_experts": 72, "num_experts_per_tok": 6, "moe_intermediate_size": 1536, "n_shared_experts": 2,
        "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "topk_method": "noaux_tc", "q_lora_rank": None,
        "scoring_func": "sigmoid", "norm_topk_prob": True, "routed_scaling_factor": 2.0,
    }  # fmt: skip
    config = flatten({"model_type": "deepseek_vl_v2", "language_config": language})
    model = declare_model(config, ReferenceOps(torch.device("cpu"), torch.bfloat16))
    parameters = sum(math.prod(shape) for weight in model.weights for shape in weight.shapes.values())
    assert round(parameters / 1e9) == 27  # as its paper says
