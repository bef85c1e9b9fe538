"""`Engine.score`, original logprobs and hidden states, against transformers."""

import pytest
import torch

from headrace.layers import Linear
from tests.support.engines import greedy, open_engine
from tests.support.tiny import BOS, VOCAB, random_ids, random_model, reference_logprobs, save_tiny

PROMPT = random_ids(300)


def close(actual, expected):
    torch.testing.assert_close(torch.tensor(actual), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("item_first", [False, True])
@pytest.mark.parametrize(("apply_softmax", "temperature"), [(False, 1), (True, 1), (True, 0.5)])
def test_scores_are_the_labels_next_token_probabilities(engine, item_first, apply_softmax, temperature):
    labels, items = [7, VOCAB - 1, 3], [[5], [6, 8]]
    result = engine.score([1, 2], items, labels, apply_softmax, item_first, temperature)
    prompts = [[*item, 1, 2] if item_first else [1, 2, *item] for item in items]
    logprobs = torch.stack([reference_logprobs(random_model(), prompt)[-1, labels] for prompt in prompts])
    expected = (logprobs / temperature).softmax(-1) if apply_softmax else logprobs.exp()
    torch.testing.assert_close(torch.tensor(result.scores), expected, rtol=1e-3, atol=0)
    assert result.prompt_tokens == 7


def test_a_very_low_temperature_picks_the_likelier_label(engine):
    worst, second_worst = reference_logprobs(random_model(), [1, 2])[-1].argsort()[:2].tolist()
    assert engine.score([1], [[2]], [worst, second_worst], apply_softmax=True, temperature=1e-6).scores == [[0, 1]]


def test_text_is_scored_as_one_string(engine):
    assert engine.score("o", "ne", [7]) == engine.score([BOS], [[257]], [7])


@pytest.mark.parametrize("variable", ["SGLANG_RETURN_ORIGINAL_LOGPROB", "RETURN_ORIGINAL_LOGPROB", None])
def test_original_logprobs_come_by_environment_or_by_request(tiny_llama, device, monkeypatch, variable):
    if variable:
        monkeypatch.setenv(variable, "1")
    choices = [None, True, False]
    with open_engine(tiny_llama, device=device) as engine:
        sampling = [greedy(1, temperature=0.3, return_original_logprob=choice) for choice in choices]
        replies = engine.generate(input_ids=[PROMPT] * 3, sampling_params=sampling, return_logprob=True)
    raw = reference_logprobs(random_model(), PROMPT)[-1]
    for choice, reply in zip(choices, replies, strict=True):
        [[logprob, token, _]] = reply["meta_info"]["output_token_logprobs"]
        original = bool(variable) if choice is None else choice
        close(logprob, (raw if original else (raw / 0.3).log_softmax(0))[token])


def test_hidden_states_equal_transformers_whatever_is_cached_or_drafted(engine):
    sampling = greedy(12, regex="abcd[xy]efghijkl")
    engine.generate(input_ids=PROMPT, sampling_params=sampling)
    options = {"return_hidden_states": [True, "last", False], "return_logprob": True, "logprob_start_len": 297}
    every, last, plain = engine.generate(input_ids=[PROMPT] * 3, sampling_params=sampling, **options)
    with torch.no_grad():
        expected = random_model().model(torch.tensor([PROMPT + every["output_ids"][:-1]])).last_hidden_state[0]

    prompt_states, *later = every["meta_info"]["hidden_states"]
    close(prompt_states, expected[:300])
    close(later, expected[300:])
    close(last["meta_info"]["hidden_states"], expected[-1])
    assert "hidden_states" not in plain["meta_info"]
    own, others = (reply["meta_info"]["input_token_logprobs"][1:] for reply in (every, plain))
    close([entry[0] for entry in own], torch.tensor([entry[0] for entry in others]))


def test_scoring_a_32k_prompt_never_holds_more_than_a_block_of_logits(tmp_path, device, monkeypatch):
    save_tiny(tmp_path, "mistral", sliding_window=32, max_position_embeddings=33_000, num_hidden_layers=1)
    heights = []
    call = Linear.__call__
    monkeypatch.setattr(
        Linear,
        "__call__",
        lambda self, x, **passes: heights.append(len(x) * (self.weight.rows == VOCAB)) or call(self, x, **passes),
    )
    with open_engine(tmp_path, device=device, max_total_tokens=33_000, chunked_prefill_size=8192) as engine:
        heights.clear()
        reply = engine.generate(
            input_ids=random_ids(32_768), sampling_params=greedy(0), return_logprob=True, logprob_start_len=0
        )
    assert len(reply["meta_info"]["input_token_logprobs"]) == sum(heights) == 32_768
    assert max(heights) == 256


def test_harnesses_find_the_tokenizer_and_the_context_length(engine):
    assert engine.tokenizer_manager.context_len == 1024
    assert engine.tokenizer_manager.tokenizer.encode("one") == [BOS, 257]
