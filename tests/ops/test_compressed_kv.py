"""The ops of DeepSeek-V4, beside their twins, which the family's test holds to transformers."""

from itertools import accumulate

import pytest
import torch

from headrace.contract.kv_cache import KVCacheSpec
from headrace.ops import Batch, Compression, Mixing, Norm, RopeCache, SharedPrefixes
from tests.ops.conftest import make_matrix

SLOTS, PAGE, LONGEST, WINDOW = 2, 16, 96, 11
STEPS = [[(0, 37), (1, 3)], [(1, 1), (0, 2)], [(0, 1)], [(1, 21), (0, 9)]]


def batch_of(rows, lengths, put):
    slots = [slot for slot, count in rows for _ in range(count)]
    positions = [lengths[slot] + offset for slot, count in rows for offset in range(count)]
    lists = (slots, positions, [0, *accumulate(count for _, count in rows)], range(len(rows)), [len(rows)])
    unshared = SharedPrefixes(*[put(torch.zeros(8, dtype=torch.int64))] * 6)
    return Batch(*(put(torch.tensor(each)) for each in lists), unshared, max(count for _, count in rows))


def run_steps(ops, put, heads, size, stride, series, budget, scale=None):
    """Over caches that start out full of NaN."""
    torch.manual_seed(1)

    def random(*shape):
        return torch.randn(shape).bfloat16().float()

    def new_cache(**spec):
        table = 1 + torch.randperm(SLOTS * LONGEST // PAGE, dtype=torch.int32).view(SLOTS, -1)
        cache = ops.new_cache(KVCacheSpec(1, 0, **spec), 1 + table.numel(), PAGE, put(table))
        cache.values.fill_(torch.nan)
        if scale and not cache.spec.exact:
            return cache._replace(scales=torch.full((1, 2), scale, device=ops.device))
        return cache

    window, history = new_cache(window=WINDOW, latent=size), new_cache(latent=size, stride=stride)
    recent = new_cache(window=series * stride, latent=2 * series * size, exact=True)
    turns = torch.rand(LONGEST, 6) * 7
    rotation, norm = RopeCache(torch.cat([turns.cos(), turns.sin()], 1).to(ops.device)), Norm(put(random(size)), 0.01)
    compression = Compression(random(stride, series * size).to(ops.device), norm, rotation)
    sinks, lengths = random(heads).to(ops.device), [0] * SLOTS
    for rows in STEPS:
        batch = batch_of(rows, lengths, put)
        tokens = len(batch.slots)
        keys, queries = put(random(tokens, 2 * size))[:, size:], put(random(tokens, heads * size))
        ops.rope(keys[:, None], rotation, norm, batch)
        ops.store(keys, window, batch)
        ops.store(put(random(tokens, 2 * series * size)), recent, batch)
        ops.compress(recent, history, compression, batch)
        split = queries.unflatten(1, (heads, size))
        ops.rope(split, rotation, None, batch, backwards=True)
        extras = {"latent_queries": queries, "sinks": sinks, "history": history if stride > 1 else None}
        if budget:
            extras["selected"] = ops.select_keys(split, put(random(tokens, heads)), budget, history, batch)
        yield ops.attend(split[:, :, :0], size**-0.5 / 2, window, batch, **extras)
        for slot, count in rows:
            lengths[slot] += count


@pytest.mark.parametrize("case", [(3, 20, 1, 1, 0), (2, 40, 20, 1, 0), (18, 24, 3, 2, 0), (32, 16, 2, 2, 5)], ids=str)
def test_attention_to_a_window_and_a_history_equals_its_twin(twins, case):
    if case[-1] and twins.ops.cache_dtype != torch.float32:
        pytest.skip("rounding changes which entries are chosen")
    expected = list(run_steps(twins.reference, torch.clone, *case))
    for actual, twin in zip(run_steps(twins.ops, twins.put, *case), expected, strict=True):
        twins.assert_close(actual, twin, twins.ops.cache_dtype)


def test_a_window_and_a_history_in_float8_share_a_scale(twins, monkeypatch):
    if twins.ops.activation_dtype != torch.float32:
        pytest.skip("rounding changes which codes are stored")
    for ops in twins:
        monkeypatch.setattr(ops, "cache_dtype", torch.float8_e4m3fn)
    expected = list(run_steps(twins.reference, torch.clone, 2, 24, 3, 2, 0, scale=0.003))
    for actual, twin in zip(run_steps(twins.ops, twins.put, 2, 24, 3, 2, 0, scale=0.003), expected, strict=True):
        twins.assert_close(actual, twin)


@pytest.mark.parametrize(("tokens", "count", "width", "rounds"), [(1, 4, 32, 20), (5, 3, 1030, 1)])
def test_hyper_connections_equal_their_twins(twins, tokens, count, width, rounds):
    streams, output = twins.random(tokens, count * width), twins.random(tokens, width)
    weights = twins.random(count * (count + 2), count * width, scale=width**-0.5)
    scales, bias = torch.randn(3), torch.randn(len(weights))

    def run(ops, put):
        mixing, mixed = Mixing(count, scales.to(ops.device), bias.to(ops.device), 0.1, 0.01, rounds), put(streams)
        joined = ops.hyper_connections_pre(
            mixed, make_matrix(ops, weights[:count]), mixing._replace(bias=mixing.bias[:count])
        ).x
        x, blank, shares = ops.hyper_connections_pre(mixed, make_matrix(ops, weights), mixing)
        assert not blank.any()
        ops.hyper_connections_post(mixed, put(output), shares)
        return joined, x, mixed

    for actual, expected in zip(run(twins.ops, twins.put), run(twins.reference, torch.clone), strict=True):
        twins.assert_close(actual, expected)
