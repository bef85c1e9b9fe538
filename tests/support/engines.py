"""Small in-process engines for tests, and hooks that stall their steps or script their output."""

import threading
import time

import pytest
import torch

from headrace import Engine
from headrace.runner import ModelRunner
from headrace.sampling.sampler import Sampler
from tests.support.tiny import EOS, byte_tokenizer

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SMALL = {
    "dtype": "float32",
    "device": "cpu",
    "max_total_tokens": 4096,
    "max_running_requests": 32,
    "chunked_prefill_size": 256,
    "log_level": "warning",
}


def open_engine(folder, **flags):
    return Engine(model_path=folder, **SMALL | flags)


def load_of(engine):
    return engine.get_server_info()["internal_states"][0]


def greedy(tokens, **sampling):
    return {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True, **sampling}


def full_logprobs(engine, prompt, new_tokens, vocab):
    """The ids of prompt and output, and the whole distribution after each but the last."""
    scoring = {"return_logprob": True, "logprob_start_len": 0, "token_ids_logprob": list(range(vocab))}
    reply = engine.generate(input_ids=prompt, sampling_params=greedy(new_tokens), **scoring)
    rows = reply["meta_info"]["input_token_ids_logprobs"][1:] + reply["meta_info"]["output_token_ids_logprobs"]
    return prompt + reply["output_ids"], torch.tensor([[entry[0] for entry in row] for row in rows])


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)


class ForwardHook:
    """Wraps the runner's forward pass, and can slow it, hold it or break it."""

    def __init__(self, monkeypatch):
        self.open = threading.Event()
        self.open.set()
        self.delay = 0.0
        self.error = None
        self.steps = 0
        forward = ModelRunner.forward

        def guarded(runner, step):
            self.open.wait()
            time.sleep(self.delay)
            if self.error:
                raise self.error
            self.steps += 1
            forward(runner, step)

        monkeypatch.setattr(ModelRunner, "forward", guarded)


class Script:
    """Makes every in-process tiny model write a given text and then EOS, as far as its grammar lets it."""

    def __init__(self, monkeypatch):
        self.token_ids = None
        prompt_lengths = {}
        add_requests, adjust = Sampler.add_requests, Sampler.adjust

        def note_prompts(sampler, new_requests):
            prompt_lengths.update({(id(sampler), each.slot): each.prompt_length for each in new_requests})
            add_requests(sampler, new_requests)

        def favour(sampler, logits, samples, tokens):
            for row, slot in enumerate(samples.host_slots if self.token_ids else ()):
                # The last test's request, which a stop string has ended, may run for a step more.
                written = int(samples.positions[row]) - prompt_lengths.get((id(sampler), slot), 0)
                logits[row, self.token_ids[min(written, len(self.token_ids) - 1)]] += 1000
            return adjust(sampler, logits, samples, tokens)

        monkeypatch.setattr(Sampler, "add_requests", note_prompts)
        monkeypatch.setattr(Sampler, "adjust", favour)
        monkeypatch.setattr(Sampler, "is_plain", lambda sampler, slots: False)

    def say(self, text):
        self.token_ids = [*byte_tokenizer().encode(text, add_special_tokens=False), EOS]
