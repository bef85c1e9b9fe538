"""Offload and transfer of a drafter's KV. Wrong pages leave the text unchanged, so these check the drafts."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from headrace.config.parallel import ParallelConfig
from headrace.config.server_args import Flags
from headrace.contract.kv_cache import EngineLimits
from headrace.contract.kv_cache_spec import FullAttentionSpec
from headrace.contract.kv_transfer import SwapOps
from headrace.contract.step import Step
from headrace.distributed import Mesh
from headrace.ops import select_ops
from headrace.runner import KVCopier, OffloadRunner
from headrace.runner.memory import NodeShare
from tests.kv_cache.support import HICACHE, evict_device_pages, hand_off, open_pair, sources
from tests.speculative.heads import CASES
from tests.support.engines import greedy, open_engine
from tests.support.tiny import random_ids

pytestmark = pytest.mark.usefixtures("results_arrive_late")

DEPTH = 3
DRAFTING = {"speculative_num_steps": DEPTH, "chunked_prefill_size": 64}
PROMPTS = [random_ids(50 + 16 * index, seed=50 + index) for index in range(3)]
SETTINGS = [
    pytest.param("standalone", {}, id="standalone", marks=pytest.mark.slow),
    pytest.param("eagle3-window", {}, id="eagle3-window"),
    pytest.param("standalone-window-fewer-ids", {"pp_size": 2}, id="standalone-window-pp2"),
    pytest.param("eagle", {"tp": 2, "pp_size": 3}, id="eagle-tp2-pp3", marks=pytest.mark.slow),
]


def ask(engine, **fields):
    return engine.generate(None, greedy(4), PROMPTS, **fields)


def assert_drafted_as_the_reference_does(proposals, propose):
    assert len(proposals) >= len(PROMPTS)
    for _, tokens, drafts in proposals:
        assert drafts == propose(tokens, DEPTH, lambda logits, _: int(logits.argmax()))


@pytest.mark.parametrize(("drafter", "layout"), SETTINGS)
def test_a_drafters_layers_come_back_from_the_host(tmp_path, proposals, drafter, layout):
    flags, propose = CASES[drafter](tmp_path)
    with open_engine(tmp_path, **flags, **layout, **DRAFTING, **HICACHE | {"max_total_tokens": 512}) as engine:
        ask(engine)
        evict_device_pages(engine)
        proposals.clear()
        # Behind a new prompt, so that a pipeline has steps underway when the pages move.
        replies = engine.generate(None, greedy(4), [random_ids(131, seed=60), *PROMPTS])
    assert list(map(sources, replies)) == [(0, 0), (0, 48), (0, 64), (0, 80)]
    assert_drafted_as_the_reference_does(proposals, propose)


@pytest.mark.parametrize(("drafter", "layout"), SETTINGS)
def test_a_drafters_layers_are_transferred(tmp_path, proposals, drafter, layout):
    flags, propose = CASES[drafter](tmp_path)
    with open_pair(tmp_path, **flags, **layout, **DRAFTING) as (prefill, decode):
        assert list(map(sources, hand_off(prefill, decode, ask)[1])) == [(0, 48), (0, 64), (0, 80)]
    assert_drafted_as_the_reference_does(proposals, propose)


def test_in_a_pipeline_a_page_moves_only_once_the_drafter_has_written_it():
    ops, spec = select_ops(torch.device("cpu"), torch.float32, reference=True), FullAttentionSpec(1, 8)
    target, drafter = (Mock(spec=[], cache=ops.new_cache(spec.layout, 3, 16, torch.empty(0))) for _ in range(2))
    target.spec = drafter.spec = spec
    runner = SimpleNamespace(
        ops=ops, capacity=EngineLimits((spec.group,), 2, 16, 1, 16, 32), mask_space=None, expert_load=None,
        kv_layers=[target, drafter], draft_model=SimpleNamespace(kv_layers=[drafter]),
        forward=lambda _: target.cache.keys[1].fill_(5), sample=lambda *_: drafter.cache.keys[1].fill_(7),
    )  # fmt: skip
    offload_runner = OffloadRunner(
        runner, KVCopier(ops), Flags(model_path=""), Mesh(ParallelConfig(pp_size=2)), NodeShare()
    )

    offload_runner.forward(step := Step(slots=[0], query_lens=[16], samples=[0], ends=[16]))
    offload_runner.move(SwapOps(offloads=[{1: 1}], loads=[{2: 1}]))
    offload_runner.sample(step, None)
    assert (target.cache.keys[2] == 5).all() and (drafter.cache.keys[2] == 7).all()
