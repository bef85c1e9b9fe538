"""Layers that attend to an earlier layer's KV cache."""

import sys

import pytest
import torch

from headrace import StartupError
from headrace.config.hf_config import read_config
from headrace.config.parallel import ParallelConfig, RankCoords
from headrace.config.server_args import Flags
from headrace.distributed import Mesh
from headrace.models import declare_model, registry
from headrace.models.sharding import shard_model
from headrace.ops import ReferenceOps
from headrace.runner.memory import Memory
from headrace.runner.memory_plan import plan_limits
from tests.distributed.test_layouts import assert_equals_transformers
from tests.kv_cache.support import HICACHE, PROMPT, answer, evict_device_pages, hand_off, open_pair, outcome, sources
from tests.support import kv_sharing
from tests.support.engines import full_logprobs, open_engine
from tests.support.forks import ForkedProcess
from tests.support.tiny import VOCAB, reference_logprobs


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kv_sharing")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_FAMILIES", dict(registry._FAMILIES))
        kv_sharing.register()
        yield folder, kv_sharing.save_kv_sharing(folder)


def assert_follows(model, prompt, reply):
    expected = reference_logprobs(model, prompt + reply["output_ids"][:-1])[len(prompt) - 1 :]
    expected = expected[range(len(expected)), reply["output_ids"]]
    torch.testing.assert_close(torch.tensor([entry[0] for entry in outcome(reply)]), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("kernels", [{}, {"kernels": "reference"}], ids=["native", "reference"])
def test_logprobs_equal_the_reference_through_chunks_decoding_and_a_prefix_hit(tiny, device, kernels):
    folder, model = tiny
    with open_engine(folder, device=device, chunked_prefill_size=37, **kernels) as engine:
        token_ids, logprobs = full_logprobs(engine, PROMPT, 4, VOCAB)
        torch.testing.assert_close(logprobs, reference_logprobs(model, token_ids[:-1]), rtol=0, atol=1e-3)
        reply = answer(engine, [*PROMPT, 7, 8, 9])
    assert sources(reply) == (160, 0)
    assert_follows(model, [*PROMPT, 7, 8, 9], reply)


def test_a_shared_cache_comes_back_from_the_host(tiny):
    with open_engine(tiny[0], **HICACHE) as engine:
        answer(engine)
        evict_device_pages(engine)
        reply = answer(engine)
    assert sources(reply) == (0, 160)
    assert_follows(tiny[1], PROMPT, reply)


def test_a_shared_cache_is_transferred(tiny):
    with open_pair(tiny[0]) as (prefill, decode):
        _, reply = hand_off(prefill, decode)
    assert sources(reply) == (0, 160)
    assert_follows(tiny[1], PROMPT, reply)


def declare(folder):
    return declare_model(read_config(folder), ReferenceOps(torch.device("meta"), torch.float32))


def test_a_shared_cache_counts_once_in_memory(tiny):
    model = declare(tiny[0])

    def tokens(free):
        flags = Flags(model_path="", max_running_requests=1024, mem_fraction_static=1.0)
        return plan_limits(flags, model, model.ops, 0, Memory(1 << 40, model.weight_bytes + free, False)).tokens

    token_bytes = 6 * 2 * 2 * 12 * 4  # 6 of the 8 layers have a key and a value for each of 2 heads
    assert tokens(1600 * token_bytes) == 1600


@pytest.mark.parametrize("stage", [0, 2])
def test_every_stage_refuses_a_pipeline_that_separates_layers_that_share(tiny, stage):
    message = (
        "Layer 7 reads the KV cache of layer 4, but --pp-size 3 puts them in different stages. Try --pp-size 1 or 2"
    )
    with pytest.raises(StartupError, match=message):
        shard_model(declare(tiny[0]), Mesh(ParallelConfig(pp_size=3), RankCoords(stage, 0, 0)))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"tp": 2}, {"tp": 2, "pp_size": 2}], ids=["tp2", "tp2-pp2"])
def test_sharded_layers_share_too(tiny, monkeypatch, layout):
    def fork_with_family(module, arguments, channel, *options):
        return ForkedProcess([sys.executable, "-m", kv_sharing.__name__, *arguments], channel=channel)

    monkeypatch.setattr("headrace.processes.child.spawn", fork_with_family)
    assert_equals_transformers(*tiny, **layout)
