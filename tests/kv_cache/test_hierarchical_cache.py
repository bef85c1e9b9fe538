"""The hierarchical cache: a prefix loaded from the host gives what it gave on the device, bit for bit."""

import pytest

from headrace import StartupError
from tests.kv_cache.support import HICACHE, KINDS, PROMPT, answer, evict_device_pages, outcome, sources
from tests.multimodal.families import CASES as MM_CASES
from tests.support.engines import greedy, load_of, open_engine
from tests.support.lora import save_full_adapter
from tests.support.pooling import save_pooling
from tests.support.vision import picture


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_cache_comes_back(tmp_path, device, kind):
    with open_engine(tmp_path, **KINDS[kind](tmp_path), **HICACHE, device=device) as engine:
        answer(engine)
        stayed = answer(engine)
        evict_device_pages(engine)
        returned = answer(engine)

    assert sources(stayed) == (160, 0) and sources(returned) == (0, 160)
    assert outcome(returned) == outcome(stayed)


def test_salts_and_adapters_keep_their_pages_apart_on_the_host(tiny_llama, tmp_path):
    tenants = [{}, {"cache_salt": "salt"}, {"lora_path": "a"}]
    adapters = {"a": save_full_adapter(tiny_llama, tmp_path / "a", 0)}
    with open_engine(tiny_llama, **HICACHE, lora_paths=adapters) as engine:
        first = [answer(engine, **tenant) for tenant in tenants]
        evict_device_pages(engine)
        again = [answer(engine, **tenant) for tenant in tenants]

    assert list(map(sources, first + again)) == [(0, 0)] * 3 + [(0, 160)] * 3
    assert list(map(outcome, again)) == list(map(outcome, first)) and outcome(first[0]) != outcome(first[2])


def test_the_pages_of_an_image_come_back_only_for_that_image(tmp_path):
    MM_CASES["qwen2_vl"](tmp_path)

    def look(seed):
        text = "<|image_pad|> What does this picture show? Take your time."
        return engine.generate(text, greedy(8), image_data=picture(70, 41, seed), return_logprob=True)

    with open_engine(tmp_path, **HICACHE) as engine:
        first = look(0)
        evict_device_pages(engine)
        other, again = look(1), look(0)

    assert sources(other) == (0, 0) and sources(again) == (0, (first["meta_info"]["prompt_tokens"] - 1) // 16 * 16)
    assert outcome(again) == outcome(first) != outcome(other)


def test_flushes_updates_and_releases_empty_the_host_and_it_works_again_afterwards(tiny_llama, device):
    def release():
        engine.release_memory_occupation(["kv_cache"])
        engine.resume_memory_occupation(["kv_cache"])

    with open_engine(tiny_llama, **HICACHE, device=device) as engine:
        answer(engine)
        expected = outcome(answer(engine))
        for forget in (engine.flush_cache, lambda: engine.update_weights_from_disk(tiny_llama), release):
            evict_device_pages(engine)
            assert load_of(engine)["host_cached_tokens"] > len(PROMPT)
            forget()
            assert load_of(engine)["host_cached_tokens"] == 0 and sources(answer(engine)) == (0, 0)
            evict_device_pages(engine)
            assert (sources(returned := answer(engine)), outcome(returned)) == ((0, 160), expected)


def test_hicache_size_counts_gigabytes(tiny_llama):
    page_bytes = 3 * 2 * 2 * 12 * 16 * 4  # layers, keys and values, heads, their size, tokens, float32
    with open_engine(tiny_llama, **HICACHE, hicache_size=7.5 * page_bytes / 1e9, kernels="reference") as engine:
        evict_device_pages(engine)
        assert load_of(engine)["host_cached_tokens"] == 7 * 16


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"hicache_size": 1}, "--hicache-size has no effect without"),
        (HICACHE | {"hicache_size": 1e6}, "The host KV cache needs .* only .* is free"),
        (HICACHE | {"hicache_ratio": 0.01}, "too little for a page"),
        (HICACHE | {"disable_radix_cache": True}, "excludes --disable-radix-cache"),
        ({"disaggregation_timeout": 3}, "no effect without --disaggregation-mode"),
        ({"disaggregation_mode": "prefill", "dp_size": 2}, "Replicas cannot share a bootstrap port"),
        ({"disaggregation_mode": "decode", "disaggregation_prefill_networks": ["here"]}, "takes networks such as"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(tiny_llama, flags, cause):
    with pytest.raises(StartupError, match=cause):
        open_engine(tiny_llama, **flags)


def test_a_model_that_reuses_no_prefixes_is_refused(tmp_path):
    save_pooling(tmp_path, "bert")
    with pytest.raises(StartupError, match="reuses no prefixes"):
        open_engine(tmp_path, enable_hierarchical_cache=True, chunked_prefill_size=None)
