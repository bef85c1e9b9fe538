"""Helpers and assertions for the tests of weight sync."""

import copy

import pytest
import torch

from headrace import RequestError
from tests.support.engines import full_logprobs
from tests.support.tiny import VOCAB, random_ids, randomize, reference_logprobs

PROMPT = random_ids(50)


def retrained(model, seed=1):
    """A copy with other values in every weight."""
    torch.manual_seed(seed)
    return randomize(copy.deepcopy(model))


def assert_serves(engine, model):
    tokens, actual = full_logprobs(engine, PROMPT, 6, VOCAB)
    torch.testing.assert_close(actual, reference_logprobs(model, tokens[:-1]), rtol=0, atol=1e-3)


def assert_lacks(engine, name="", **fields):
    with pytest.raises(RequestError, match=f"weights are undefined.*{name}") as refusal:
        engine.generate(input_ids=PROMPT, **fields)
    assert refusal.value.status == 503


def release_and_resume(engine):
    engine.release_memory_occupation()
    engine.resume_memory_occupation()


def assert_done(result):
    assert result[0], result[1]


def send_one_by_one(engine, tensors):
    for pair in tensors.items():
        assert_done(engine.update_weights_from_tensor([pair]))
