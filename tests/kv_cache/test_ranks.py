"""KV offload and transfer under TP, PP and DP attention. Each rank moves its own shard of a page."""

import pytest

from tests.kv_cache.support import (
    DECODE,
    HICACHE,
    KINDS,
    PREFILL,
    answer,
    evict_device_pages,
    hand_off,
    open_pair,
    outcome,
    sources,
)
from tests.support.engines import greedy, open_engine
from tests.support.rotation import slow_when
from tests.support.tiny import random_ids

DP_ATTENTION = {"tp": 2, "attn_dp_size": 2}
SLOW = pytest.mark.slow
CASES = [
    pytest.param("dense", {"tp": 2}, id="tp2"),
    pytest.param("windows", {"pp_size": 3}, id="pp3-windows"),  # no stage has layers of both groups
    pytest.param("mla-fp8", DP_ATTENTION, id="attn-dp2-mla"),
    pytest.param("recurrent", {"pp_size": 2}, id="pp2-recurrent", marks=SLOW),
    pytest.param("compressed", {"pp_size": 2}, id="pp2-compressed", marks=SLOW),
    pytest.param("dense", DP_ATTENTION | {"tp": 4, "pp_size": 2}, id="tp4-attn-dp2-pp2", marks=SLOW),
]


def last_dp_rank(layout):
    return {"routed_dp_rank": layout.get("attn_dp_size", 1) - 1}


@slow_when(lambda kind: kind == "dense")
@pytest.mark.parametrize(("kind", "layout"), CASES)
def test_pages_come_back_from_the_host(tmp_path, kind, layout):
    with open_engine(tmp_path, **KINDS[kind](tmp_path), **layout, **HICACHE) as engine:
        expected = answer(engine, **last_dp_rank(layout))
        evict_device_pages(engine, **last_dp_rank(layout))
        returned = answer(engine)  # routed to the DP-attention rank whose host cache has its prefix
    assert sources(returned) == (0, 160) and outcome(returned) == outcome(expected)


@slow_when(lambda kind: kind == "windows")
@pytest.mark.parametrize(("kind", "layout"), CASES)
def test_pages_are_transferred(tmp_path, kind, layout):
    def ask(engine, **fields):
        prompts = [random_ids(100, seed) for seed in range(4)]
        return engine.generate(None, greedy(6), prompts, return_logprob=True, **fields)

    with open_pair(tmp_path, **KINDS[kind](tmp_path), **layout) as (prefill, decode):
        _, decoded = hand_off(prefill, decode, ask)
        expected = ask(decode, cache_salt="computed here")
    assert list(map(sources, decoded)) == [(0, 96)] * 4
    assert list(map(outcome, decoded)) == list(map(outcome, expected))


def test_dp_sizes_need_not_match_but_attention_tp_sizes_must(tiny_llama):
    def ask(engine, **fields):
        return engine.generate(None, greedy(6, n=8), random_ids(100), **fields)

    with open_engine(tiny_llama, **PREFILL, **DP_ATTENTION) as prefill:
        with open_engine(tiny_llama, **DECODE, dp=2) as decode:
            assert [reply["meta_info"]["cached_tokens"] for reply in hand_off(prefill, decode, ask)[1]] == [96] * 8
        with open_engine(tiny_llama, **DECODE, tp=2) as decode:
            computed, decoded = hand_off(prefill, decode)
    assert "differ in layout" in computed["meta_info"]["finish_reason"]["message"] and sources(decoded) == (0, 0)


def test_routed_dp_rank_names_a_replica_and_a_dp_attention_rank(tiny_llama):
    with open_engine(tiny_llama, **DP_ATTENTION, dp=2) as engine:
        ranks = [{"routed_dp_rank": rank} for rank in range(4)] + [{"data_parallel_rank": 3}]
        assert [answer(engine, **rank)["meta_info"]["cached_tokens"] for rank in ranks] == [0, 0, 0, 0, 160]
