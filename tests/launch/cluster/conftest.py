"""Fixtures for multi-node tests: a shardable model, its single-process logprobs, hosts and addresses."""

import json
import socket
from contextlib import ExitStack

import pytest
import torch

from tests.launch.cluster.hosts import Host
from tests.support.engines import full_logprobs, greedy, open_engine
from tests.support.tiny import VOCAB, random_ids, save_tiny

PROMPT = random_ids(40)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("divisible")
    save_tiny(folder, "qwen2", hidden_size=80, num_attention_heads=8, num_key_value_heads=2)
    return folder


@pytest.fixture(scope="session")
def assert_equals_one_process(model):
    with open_engine(model) as engine:
        token_ids, expected = full_logprobs(engine, PROMPT, 6, VOCAB)

    def compare(server):
        scoring = {"return_logprob": True, "logprob_start_len": 0, "token_ids_logprob": list(range(VOCAB))}
        status, text = server.ask("/generate", input_ids=PROMPT, sampling_params=greedy(6), **scoring)
        assert status == 200, text
        reply = json.loads(text)
        rows = reply["meta_info"]["input_token_ids_logprobs"][1:] + reply["meta_info"]["output_token_ids_logprobs"]
        assert PROMPT + reply["output_ids"] == token_ids
        actual = torch.tensor([[entry[0] for entry in row] for row in rows])
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)

    return compare


@pytest.fixture
def here(tmp_path):
    with ExitStack() as stack:
        yield Host(stack, tmp_path / "here")


@pytest.fixture
def closed_address():
    """It stays bound, so that no one else gets it by chance. A server may still listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"
