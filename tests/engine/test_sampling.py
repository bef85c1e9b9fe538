"""Sampling parameters and logprobs, against transformers."""

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.support.engines import greedy, open_engine
from tests.support.rotation import rotate
from tests.support.tiny import EOS, VOCAB, likeliest_continuation, random_ids, random_model, reference_logprobs

PROMPT = random_ids(40)


@pytest.fixture(scope="module")
def model():
    return random_model()


def ids(engine, sampling):
    return engine.generate(input_ids=PROMPT, sampling_params=sampling)["output_ids"]


def values(entries):
    return torch.tensor([entry[0] for entry in entries])


@pytest.mark.parametrize(
    ("sampling", "warper"),
    [
        ({"top_k": 4}, TopKLogitsWarper(4)),
        ({"top_p": 0.3}, TopPLogitsWarper(0.3)),
        ({"min_p": 0.3}, MinPLogitsWarper(0.3)),
    ],
)
def test_a_filter_keeps_exactly_the_tokens_that_transformers_keeps(engine, model, sampling, warper):
    kept = warper(None, reference_logprobs(model, PROMPT)[-1:] / 0.8)[0].isfinite().nonzero()[:, 0]
    sampling = sampling | {"temperature": 0.8, "n": 400, "max_new_tokens": 1, "sampling_seed": 1}
    replies = engine.generate(input_ids=PROMPT, sampling_params=sampling)
    assert {reply["output_ids"][0] for reply in replies} == set(kept.tolist())


def test_a_seed_fixes_the_output_and_sample_i_has_a_seed_of_its_own(engine):
    sampling = {"max_new_tokens": 12, "ignore_eos": True}
    samples = engine.generate(input_ids=PROMPT, sampling_params=sampling | {"n": 3, "sampling_seed": 7})
    seeds = [7, 7 + 0x9E3779B97F4A7C15 - 2**64, 7 + 2 * 0x9E3779B97F4A7C15 - 2**64]
    assert [each["output_ids"] for each in samples] == [
        ids(engine, sampling | {"sampling_seed": seed}) for seed in seeds
    ]
    assert len({tuple(each["output_ids"]) for each in samples}) == 3
    assert ids(engine, sampling) != ids(engine, sampling)


@rotate()
@pytest.mark.parametrize(
    ("frequency", "presence", "repetition"), [(0.3, 0, 1), (0, 2, 1), (0, 0, 2), (-0.2, 0.5, 0.8), (0, 0, 1)]
)
@pytest.mark.parametrize("drafter", [None, "NGRAM"])
def test_penalties_and_biases_follow_their_definitions(
    tiny_llama, device, model, drafter, frequency, presence, repetition
):
    penalties = {"frequency_penalty": frequency, "presence_penalty": presence, "repetition_penalty": repetition}
    sampling = greedy(25, logit_bias={"7": 3.5}, **penalties)
    with open_engine(tiny_llama, device=device, speculative_algorithm=drafter) as engine:
        assert ids(engine, sampling) == likeliest_continuation(model, PROMPT, 25, sampling)


def test_min_new_tokens_holds_off_eos_and_stop_ids(engine):
    sampling = {"temperature": 0, "logit_bias": {EOS: 100, 9: 90, 8: 80}, "stop_token_ids": [9], "min_new_tokens": 3}
    assert ids(engine, sampling) == [8, 8, 8, EOS]


def test_a_grammar_that_is_complete_ends_despite_min_new_tokens_and_ignore_eos(engine):
    assert ids(engine, greedy(20, regex="ab", min_new_tokens=10)) == [97, 98, EOS]


@pytest.mark.parametrize("temperature", [0, 0.5, 1])
@pytest.mark.parametrize("start", [0, 33])
def test_prompt_logprobs_are_raw_and_output_logprobs_tempered_but_unfiltered(engine, model, temperature, start):
    sampling = greedy(5, temperature=temperature, top_k=2)
    scoring = {"logprob_start_len": start, "top_logprobs_num": 3, "token_ids_logprob": [VOCAB - 1, 0]}
    reply = engine.generate(input_ids=PROMPT, sampling_params=sampling, return_logprob=True, **scoring)
    meta, output = reply["meta_info"], reply["output_ids"]
    reference = reference_logprobs(model, PROMPT + output)
    sides = {
        "input": (1, PROMPT[start + 1 :], reference[start:39]),
        "output": (0, output, (reference[39:-1] / (temperature or 1)).log_softmax(-1)),
    }

    assert meta["input_token_logprobs"][0] == [None, PROMPT[start], None]
    assert meta["input_top_logprobs"][0] is meta["input_token_ids_logprobs"][0] is None
    for side, (skip, tokens, expected) in sides.items():
        lists = (meta[f"{side}_{name}_logprobs"][skip:] for name in ("token", "top", "token_ids"))
        for token, row, own, top, chosen in zip(tokens, expected, *lists, strict=True):
            listed = [token, *row.topk(3).indices.tolist(), VOCAB - 1, 0]
            assert [entry[1] for entry in (own, *top, *chosen)] == listed
            torch.testing.assert_close(values([own, *top, *chosen]), row[listed], rtol=0, atol=1e-3)
            assert all(entry[0] == own[0] for entry in top if entry[1] == token)


def test_prompt_logprobs_are_complete_after_a_cache_hit(engine, model):
    engine.flush_cache()
    for prompt, start, cached in [(PROMPT, 0, 0), (PROMPT, 0, 0), (PROMPT[:33] + [1] * 7, 20, 16)]:
        reply = engine.generate(
            input_ids=prompt, sampling_params=greedy(1), return_logprob=True, logprob_start_len=start
        )
        expected = reference_logprobs(model, prompt)[range(start, 39), prompt[start + 1 :]]
        torch.testing.assert_close(values(reply["meta_info"]["input_token_logprobs"][1:]), expected, rtol=0, atol=1e-3)
        assert reply["meta_info"]["cached_tokens"] == cached


def test_a_request_for_no_tokens_still_gives_the_next_distribution(engine, model):
    reply = engine.generate(input_ids=PROMPT, sampling_params=greedy(0), return_logprob=True, top_logprobs_num=2)
    assert reply["output_ids"] == reply["meta_info"]["output_token_logprobs"] == []
    [top] = reply["meta_info"]["output_top_logprobs"]
    torch.testing.assert_close(values(top), reference_logprobs(model, PROMPT)[-1].topk(2).values, rtol=0, atol=1e-3)


@pytest.mark.parametrize("stop", [{"stop": "bcabcabcab"}, {"stop": "d"}, {"stop_token_ids": [ord("z")]}])
def test_drafts_never_run_past_a_stop(tiny_llama, engine, device, stop):
    def sweep(engine):
        sampling = [
            {"temperature": 0, "regex": "(abc){5}(d(abc){3})?z?", "max_new_tokens": n, **stop} for n in range(1, 30)
        ]
        replies = engine.generate(["abcabcabcabc"] * 29, sampling, return_logprob=True)
        metas = [reply.pop("meta_info") for reply in replies]
        scores = torch.cat([values(meta["output_token_logprobs"]) for meta in metas])
        return replies, [(meta["finish_reason"], meta["completion_tokens"]) for meta in metas], scores

    with open_engine(tiny_llama, device=device, speculative_algorithm="NGRAM") as drafting:
        (*drafted, drafted_scores), (*plain, plain_scores) = sweep(drafting), sweep(engine)
        assert drafted == plain
        torch.testing.assert_close(drafted_scores, plain_scores, rtol=0, atol=0 if device == "cpu" else 1e-4)
        assert drafting.get_server_info()["internal_states"][0]["accepted_drafts"] > 100
