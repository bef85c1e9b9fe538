"""Cross-attention in Llama 3.2 Vision, whose images stay outside the sequence."""

import pytest
import torch

from headrace import RequestError
from headrace.layers import CrossAttention
from tests.kv_cache.support import HICACHE, evict_device_pages, hand_off, open_pair, outcome, sources
from tests.multimodal.families import CASES
from tests.support.engines import greedy, load_of, open_engine
from tests.support.vision import ask, picture

IMAGE = "<|image|>"
SMALL, WIDE, TALL, LARGE = picture(30, 30), picture(70, 31, 1), picture(33, 110, 2), picture(75, 75, 3)  # 1 to 4 tiles
OPENING = "These words fill more than two pages of the cache. "
PROMPTS = [
    (f"{OPENING}No image.", []),
    (f"{OPENING}{IMAGE} One.", [SMALL]),
    (f"{OPENING}{IMAGE} One.{IMAGE}", [SMALL, WIDE]),
    (f"{OPENING}{IMAGE} One.", [LARGE]),
    (f"{IMAGE}{IMAGE} A pair, and then after a while {IMAGE}{IMAGE}{IMAGE} three.", [WIDE, TALL, LARGE, SMALL, WIDE]),
]
IMAGE_ROWS = 68  # 4 tiles of 17, which take 5 pages


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mllama")
    return folder, CASES["mllama"](folder)


@pytest.fixture(scope="module")
def engine(tiny, device):
    with open_engine(tiny[0], device=device) as engine:
        yield engine


def test_each_token_sees_the_images_and_the_tiles_that_it_sees_in_transformers(tiny, engine):
    reference = tiny[1]
    for text, images in 2 * PROMPTS:  # the second time from the cache
        reply, logprobs = ask(engine, text, images, reference.vocab)
        prompt, expected = reference.logprobs(text, images, reply["output_ids"])
        assert reply["prompt_token_ids"] == prompt
        torch.testing.assert_close(logprobs, expected, atol=1e-3, rtol=0)
    assert reply["meta_info"]["cached_tokens"] > 0


def test_answers_survive_chunks_drafts_preemption_and_waiting_for_pages(tiny, engine, device, monkeypatch):
    texts, images = map(list, zip(*PROMPTS, strict=True))
    sampling = greedy(90, repetition_penalty=0.5)  # so that text repeats, and drafts are accepted
    alone = [engine.generate(text, sampling, image_data=own, return_logprob=True) for text, own in PROMPTS]
    monkeypatch.setattr("headrace.runner.memory_plan.MOST_CROSS_KV_ITEMS", 6)  # the last prompt needs all 30 pages
    limits = {"max_total_tokens": 208, "chunked_prefill_size": 13, "speculative_algorithm": "NGRAM"}
    with open_engine(tiny[0], device=device, **limits) as small:
        together = small.generate(texts, sampling, image_data=images, return_logprob=True)
        load = load_of(small)
    assert load["preemptions"] > 0 and load["accepted_drafts"] > 0
    for one, other in zip(alone, together, strict=True):
        assert one["output_ids"] == other["output_ids"]
        logprobs = ([entry[0] for entry in each["meta_info"]["output_token_logprobs"]] for each in (one, other))
        torch.testing.assert_close(*logprobs, atol=0 if device == "cpu" else 1e-4, rtol=0)


def test_graphs_that_are_captured_at_start_up_for_padded_shapes_give_the_same_answers(tiny, monkeypatch):
    """As on a GPU."""
    texts, images = map(list, zip(*PROMPTS, strict=True))

    def answers():
        with open_engine(tiny[0], chunked_prefill_size=24, max_running_requests=8) as engine:
            return list(map(outcome, engine.generate(texts, greedy(5), image_data=images, return_logprob=True)))

    unpadded = answers()
    monkeypatch.setattr("headrace.ops.cpu.CpuOps.captures_at_startup", True)
    assert answers() == unpadded


def test_an_image_is_projected_once_for_all_prompts_that_have_it(engine, monkeypatch):
    rows, store = [], CrossAttention.store
    monkeypatch.setattr(CrossAttention, "store", lambda *given: (rows.append(len(given[1])), store(*given)))
    image = picture(50, 50, 9)
    engine.generate([f"One {IMAGE}", f"Another {IMAGE}"], greedy(2), image_data=[image, image])
    engine.generate(f"A third {IMAGE}", greedy(2), image_data=image)
    assert rows == [IMAGE_ROWS, IMAGE_ROWS]  # in each of two layers


def test_a_prompt_whose_images_could_never_fit_is_refused(tiny, monkeypatch):
    monkeypatch.setattr("headrace.runner.memory_plan.MOST_CROSS_KV_ITEMS", 1)
    with open_engine(tiny[0]) as small:
        with pytest.raises(RequestError, match="2 images need 9 pages of the cross-attention KV cache, which has 5"):
            small.generate(f"A pair: {IMAGE}{IMAGE}", greedy(1), image_data=[SMALL, LARGE])
        assert len(small.generate(f"One: {IMAGE}", greedy(3), image_data=LARGE)["output_ids"]) == 3


def test_a_prefix_from_the_host_or_from_a_prefill_server_needs_no_cross_attention_pages_with_it(tiny):
    def answer(engine, **fields):
        text, images = PROMPTS[2]
        return engine.generate(text + OPENING, greedy(5), image_data=images, return_logprob=True, **fields)

    with open_engine(tiny[0], **HICACHE) as tiered:
        first = answer(tiered)
        evict_device_pages(tiered)
        restored = answer(tiered)
    with open_pair(tiny[0]) as (prefill, decode):
        _, received = hand_off(prefill, decode, answer)
    assert sources(restored) == sources(received) == (0, 96)
    assert outcome(first) == outcome(restored) == outcome(received)


def test_a_grammar_works_though_the_tokenizer_has_an_id_past_the_vocabulary(engine):
    reply = engine.generate(f"Is it? {IMAGE}", {"max_new_tokens": 9, "regex": "(yes|no)!"}, image_data=WIDE)
    assert reply["text"] in ("yes!", "no!")


def test_the_images_token_is_taken_only_with_an_image_and_is_never_scored(tiny, engine):
    token_ids = [5, 6, tiny[1].vocab, 7, 8]
    scoring = {"input_ids": token_ids, "sampling_params": greedy(1), "return_logprob": True}
    reply = engine.generate(**scoring, image_data=SMALL, logprob_start_len=2)
    assert [entry[1] for entry in reply["meta_info"]["input_token_logprobs"]] == token_ids[2:]
    with pytest.raises(RequestError, match="logprob_start_len must be at least 2"):
        engine.generate(**scoring, image_data=SMALL, logprob_start_len=1)
    with pytest.raises(RequestError, match="outside the vocabulary"):
        engine.generate(**scoring)
