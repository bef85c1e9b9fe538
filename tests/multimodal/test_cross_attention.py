"""Cross-attention in Llama 3.2 Vision, whose images stay outside the sequence."""

import pytest
import torch

from headrace import RequestError
from headrace.runner.cross_kv_cache import Store
from tests.multimodal.families import CASES
from tests.support.engines import greedy, load_of, open_engine
from tests.support.rotation import slow_when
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
ONE_IMAGE = 68 * (72 + 2 * 2 * 24) * 4  # bytes: features, and two layers' keys and values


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


@slow_when(lambda budget: budget == 0)
@pytest.mark.parametrize("budget", [0, int(1.8 * ONE_IMAGE)])
def test_answers_survive_chunks_drafts_preemption_and_a_store_too_small(tiny, engine, device, budget, monkeypatch):
    held = []
    create, get = Store.__init__, Store._get

    def measured(store, *arguments):
        tensor = get(store, *arguments)
        held.append(sum(each.nbytes for kept in store._kept.values() for each in kept.values()))
        return tensor

    texts, images = map(list, zip(*PROMPTS, strict=True))
    sampling = greedy(90, repetition_penalty=0.5)  # so that text repeats, and drafts are accepted
    alone = [engine.generate(text, sampling, image_data=own, return_logprob=True) for text, own in PROMPTS]
    monkeypatch.setattr(Store, "__init__", lambda store, ops, hidden, _: create(store, ops, hidden, budget))
    monkeypatch.setattr(Store, "_get", measured)
    crowding = {"max_total_tokens": 208, "chunked_prefill_size": 13, "speculative_algorithm": "NGRAM"}
    with open_engine(tiny[0], device=device, **crowding) as crowded:
        together = crowded.generate(texts, sampling, image_data=images, return_logprob=True)
        load = load_of(crowded)
    assert load["preemptions"] > 0 and load["accepted_drafts"] > 0
    assert budget - ONE_IMAGE < max(held) <= budget
    for one, other in zip(alone, together, strict=True):
        assert one["output_ids"] == other["output_ids"]
        logprobs = ([entry[0] for entry in each["meta_info"]["output_token_logprobs"]] for each in (one, other))
        torch.testing.assert_close(*logprobs, atol=0 if device == "cpu" else 1e-4, rtol=0)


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
