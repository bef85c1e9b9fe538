"""Speculative decoding together with the features that the oracle's test leaves out."""

import json

import pytest
import torch

from tests.multimodal.families import CASES as VISION
from tests.speculative.heads import CASES, HEAD_SHAPE, Eagle3
from tests.support.engines import greedy, load_of, open_engine
from tests.support.lora import PROJECTIONS, save_adapter
from tests.support.tiny import edit_json, random_ids, random_model, randomize
from tests.support.vision import file_of, picture

PROMPTS = [random_ids(9 + 13 * seed, seed) for seed in range(3)]


def scores(folder, flags, **request):
    request = request or {"input_ids": PROMPTS}
    with open_engine(folder, chunked_prefill_size=23, speculative_num_steps=3, **flags) as engine:
        replies = engine.generate(sampling_params=greedy(12), return_logprob=True, **request)
        assert bool(load_of(engine)["drafted_tokens"]) == ("speculative_algorithm" in flags)
    return [reply["meta_info"]["output_token_logprobs"] for reply in replies]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("standalone", {"speculative_draft_model_quantization": "int8"}),
        ("eagle3", {"speculative_draft_model_quantization": "fp8", "kv_cache_dtype": "fp8_e4m3", "dtype": "bfloat16"}),
        ("eagle3", {"load_format": "dummy"}),
        ("deepseek-v3", {"quantization": "fp8"}),
    ],
    ids=str,
)
def test_other_formats_keep_their_answers(tmp_path, name, flags):
    drafter = CASES[name](tmp_path).flags
    assert scores(tmp_path, flags | drafter) == scores(tmp_path, flags)


def test_a_native_model_drafts_for_one_on_the_transformers_backend(tmp_path):
    """There, torch's GEMMs round differently with the batch, so only the tokens can be the same."""
    drafter, backend = CASES["standalone"](tmp_path).flags, {"model_impl": "transformers"}
    for drafted, plain in zip(scores(tmp_path, backend | drafter), scores(tmp_path, backend), strict=True):
        assert [entry[1] for entry in drafted] == [entry[1] for entry in plain]


def test_loras_on_the_embedding_and_head_that_a_drafter_borrows_keep_their_answers(tmp_path):
    drafter = CASES["eagle"](tmp_path).flags
    save_adapter(random_model(), tmp_path / "lora", target_modules=[*PROJECTIONS, "embed_tokens", "lm_head"])
    flags = {"enable_lora": True, "lora_paths": [f"one={tmp_path / 'lora'}"]}
    request = {"input_ids": PROMPTS, "lora_path": ["one", None, "one"]}
    assert scores(tmp_path, flags | drafter, **request) == scores(tmp_path, flags, **request)


def test_images_keep_their_answers(tmp_path):
    marker = VISION["qwen3_vl"](tmp_path).marker
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    shape = HEAD_SHAPE | {name: text[name] for name in ("hidden_size", "vocab_size")}
    head = randomize(Eagle3(torch.arange(200), shape))
    head.fc = torch.nn.Linear(2 * text["hidden_size"], text["hidden_size"], bias=False)
    drafter = head.save(tmp_path / "head")
    edit_json(tmp_path / "head/config.json", eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 1]})
    request = {"prompt": [f"Look: {marker} Well?"] * 2, "image_data": [file_of(picture(50, 40 + n)) for n in (0, 30)]}
    assert scores(tmp_path, drafter, **request) == scores(tmp_path, {}, **request)


def test_drafts_are_the_same_after_memory_was_released_and_the_weights_were_sent_again(tmp_path, device, proposals):
    drafter = CASES["eagle3"](tmp_path).flags | {"speculative_num_steps": 3, "skip_server_warmup": True}
    with open_engine(tmp_path, device=device, enable_memory_saver=True, **drafter) as engine:
        engine.generate(None, greedy(9), PROMPTS[1])
        before = [drafts for _, _, drafts in proposals]
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        engine.update_weights_from_disk(str(tmp_path))
        engine.generate(None, greedy(9), PROMPTS[1])
    assert before and [drafts for _, _, drafts in proposals] == before * 2
