"""Each multimodal family against its reference, on tiny random weights."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from headrace.config.model_info import model_tables
from headrace.contract.multimodal import MultiModalData
from tests.multimodal.families import CASES
from tests.support.engines import open_engine
from tests.support.rotation import slow_when
from tests.support.vision import ask, file_of, picture

# Batching and caching are the same code for all families. These differ most in how they use it.
BATCHED = ["qwen3_vl", "gemma3", "mllama", "phi4mm"]
WIDE, TALL = picture(70, 41), picture(33, 90, seed=1)


@pytest.fixture(scope="module", params=CASES)
def served(request, device, tmp_path_factory):
    """Chunks are short, so that they end within images."""
    folder = tmp_path_factory.mktemp(request.param)
    reference = CASES[request.param](folder)
    with open_engine(
        folder, device=device, chunked_prefill_size=29, max_running_requests=5, speculative_algorithm="NGRAM"
    ) as engine:
        yield engine, reference


@pytest.fixture(scope="module")
def large_image():
    image = picture(1280, 768)
    return image, file_of(image)


def prompts(marker):
    return [
        ("Only text, and no picture at all.", []),
        (f"{marker}What is this?", [WIDE]),
        (f"Compare these two, one {marker} with\n{marker}\nand say how they differ.", [WIDE, TALL]),
        (f"Compare these two, one {marker} with\n{marker}\nand say how they differ.", [WIDE, picture(33, 90, seed=2)]),
    ]


def test_logprobs_match_the_reference_with_none_one_and_two_images(served):
    engine, reference = served
    for text, images in prompts(reference.marker):  # the last has a cached prefix that ends at its second image
        reply, logprobs = ask(engine, text, images, reference.vocab)
        prompt, expected = reference.logprobs(text, images, reply["output_ids"])
        assert reply["prompt_token_ids"] == prompt
        torch.testing.assert_close(logprobs, expected, atol=1e-3, rtol=0)


def test_a_family_whose_model_info_names_no_encoder_runs_that_of_transformers(tmp_path, monkeypatch):
    monkeypatch.delitem(model_tables()["Idefics3ForConditionalGeneration"], "encoder")
    reference = CASES["idefics3"](tmp_path)
    text, images = prompts(reference.marker)[1]
    with open_engine(tmp_path) as engine:
        reply, logprobs = ask(engine, text, images, reference.vocab)
    prompt, expected = reference.logprobs(text, images, reply["output_ids"])
    assert reply["prompt_token_ids"] == prompt
    torch.testing.assert_close(logprobs, expected, atol=1e-3, rtol=0)


def test_a_reduced_image_gives_the_tokens_and_nearly_the_tensors_of_the_whole_one(served, large_image, monkeypatch):
    """Huge is scaled down here, as the encoders are, so a side that rounds to another pixel counts for much."""
    monkeypatch.setattr("headrace.models.multimodal.images.ORDINARY_PIXELS", 100_000)
    monkeypatch.setattr("headrace.models.multimodal.images.LEAST_REDUCED_SIDE", 96)
    processor, (image, file) = served[0]._frontend.bundle.open_processor(), large_image
    mm_data, expansion = processor.expand_placeholder(MultiModalData("image", file, among_few=True), 0)
    whole, reduced = processor.process(image, mm_data), processor.inputs(mm_data)
    assert mm_data.reduction > 1 and expansion.endswith(whole.expansion)
    for name, expected in whole.inputs.items():
        if torch.as_tensor(expected).is_floating_point():
            assert reduced[name].shape == expected.shape
            assert (reduced[name] - expected).abs().mean() < 0.1 * expected.std()


@slow_when(lambda served: served not in BATCHED)
def test_a_request_gets_the_same_answer_alone_in_a_batch_and_from_the_cache(served, device):
    engine, reference = served

    def answer(prompt):
        return ask(engine, *prompt, reference.vocab)[1]

    alone = []
    for prompt in prompts(reference.marker):
        assert engine.flush_cache().success
        alone.append(answer(prompt))
    assert engine.flush_cache().success
    with ThreadPoolExecutor(8) as threads:
        together = list(threads.map(answer, 3 * prompts(reference.marker)))
    torch.testing.assert_close(together, 3 * alone, atol=0 if device == "cpu" else 1e-4, rtol=0)
