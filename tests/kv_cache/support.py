"""Helpers for the tests of the hierarchical cache and of PD disaggregation."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

from tests.support.engines import greedy, load_of, open_engine, wait_until
from tests.support.moe import SPARSE
from tests.support.recurrent import save_recurrent
from tests.support.tiny import random_ids, save_tiny

PROMPT = random_ids(170)  # 10 pages, and a part of another
ROOMS = count()


def plain(save=save_tiny, *arguments, flags=(), **config):
    return lambda folder: (save(folder, *arguments, **config), dict(flags))[1]


def sparse(name, **flags):
    return plain(save_tiny, SPARSE[name][0], flags=flags, **SPARSE[name][1])


# Each saves a model, and returns the flags that go with it.
KINDS = {
    "dense": plain(),
    "windows": plain(save_tiny, "qwen2", use_sliding_window=True, sliding_window=40, max_window_layers=1),
    "mla-fp8": sparse("deepseek-v3.2", kv_cache_dtype="fp8_e4m3"),
    "compressed": sparse("deepseek-v4"),
    "recurrent": plain(save_recurrent),
}


def answer(engine, prompt=PROMPT, **fields):
    return engine.generate(input_ids=prompt, sampling_params=greedy(24), return_logprob=True, **fields)


def outcome(reply):
    return reply["meta_info"]["output_token_logprobs"]


def sources(reply):
    details = reply["meta_info"]["cached_tokens_details"]
    assert details["device"] + details["host"] == reply["meta_info"]["cached_tokens"]
    return details["device"], details["host"]


def evict_device_pages(engine, seed=1, **fields):
    """Fills all of a small device pool with other pages."""
    for index in range(2):
        prompt = random_ids(engine.get_server_info()["context_length"] - 3, seed + 100 * index)
        engine.generate(input_ids=prompt, sampling_params=greedy(1), **fields)


def bootstrap_fields(prefill_info):
    port = prefill_info["disaggregation_bootstrap_port"]
    return {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": 100 * next(ROOMS)}


def at_once(ask, prefill, decode):
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(ask, (prefill, decode)))


def hand_off(prefill, decode, ask=answer, **fields):
    """The replies of both engines, once neither holds a page."""
    fields |= bootstrap_fields(prefill.get_server_info())
    replies = at_once(lambda engine: ask(engine, **fields), prefill, decode)
    wait_until(lambda: all(map(holds_nothing, map(load_of, (prefill, decode)))), seconds=10)
    return replies


def holds_nothing(load):
    return not (load["running"] or load["waiting"] or load["used_tokens"] or load["host_used_tokens"])


HICACHE = {"enable_hierarchical_cache": True, "max_total_tokens": 256, "hicache_ratio": 12}
PREFILL = {"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": 0}
DECODE = {"disaggregation_mode": "decode"}


@contextmanager
def open_pair(folder, **flags):
    with open_engine(folder, **flags, **PREFILL) as prefill, open_engine(folder, **flags, **DECODE) as decode:
        yield prefill, decode
