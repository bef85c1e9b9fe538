"""DeepSeek-V4's compressed KV and hyper-connections against the reference, which the model's test checks."""

from itertools import accumulate

import pytest
import torch

from headrace.contract.kv_cache_spec import CompressedKVSpec, HiddenStateSpec, SlidingWindowMLASpec
from headrace.ops import Batch, Norm, RopeCache, SharedPrefixes
from headrace.ops.custom.compressed_kv import CompressedKVOps, Compression
from headrace.ops.custom.hyper_connections import HyperConnectionOps, Mixing
from headrace.ops.custom.sparse_attention import SparseAttentionOps
from tests.ops.conftest import interpret_only, make_matrix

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

    def new_cache(spec):
        table = 1 + torch.randperm(SLOTS * LONGEST // PAGE, dtype=torch.int32).view(SLOTS, -1)
        cache = ops.new_cache(spec.layout, 1 + table.numel(), PAGE, put(table))
        cache.values.fill_(torch.nan)
        if scale and not cache.layout.exact:
            return cache._replace(scales=torch.full((1, 2), scale, device=ops.device))
        return cache

    window, compressed = new_cache(SlidingWindowMLASpec(size, WINDOW)), new_cache(CompressedKVSpec(size, stride))
    recent = new_cache(HiddenStateSpec(2 * series * size, window=series * stride))
    angles = torch.rand(LONGEST, 6) * 7
    rope_cache, norm = (
        RopeCache(torch.cat([angles.cos(), angles.sin()], 1).to(ops.device)),
        Norm(put(random(size)), 0.01),
    )
    compression = Compression(random(stride, series * size).to(ops.device), norm, rope_cache)
    sinks, lengths = random(heads).to(ops.device), [0] * SLOTS
    for rows in STEPS:
        batch = batch_of(rows, lengths, put)
        tokens = len(batch.slots)
        keys, queries = put(random(tokens, 2 * size))[:, size:], put(random(tokens, heads * size))
        ops.custom(CompressedKVOps).rope(keys[:, None], rope_cache, norm, batch)
        ops.store(keys, window, batch)
        ops.store(put(random(tokens, 2 * series * size)), recent, batch)
        ops.custom(CompressedKVOps).compress(recent, compressed, compression, batch)
        split = queries.unflatten(1, (heads, size))
        ops.custom(CompressedKVOps).rope(split, rope_cache, None, batch, backwards=True)
        extras = {"latent_queries": queries, "sinks": sinks}
        attend = ops.attend
        if stride > 1:
            attend, extras["compressed"] = ops.custom(SparseAttentionOps).attend, compressed
        if budget:
            extras["selected"] = ops.custom(SparseAttentionOps).select_keys(
                split, put(random(tokens, heads)), budget, compressed, batch
            )
        yield attend(split[:, :, :0], size**-0.5 / 2, window, batch, **extras)
        for slot, count in rows:
            lengths[slot] += count


@interpret_only("case", (2, 40, 20, 1, 0))
@pytest.mark.parametrize("case", [(3, 20, 1, 1, 0), (2, 40, 20, 1, 0), (18, 24, 3, 2, 0), (32, 16, 2, 2, 5)], ids=str)
def test_attention_to_a_window_and_compressed_kv_equals_the_reference(kernels, case):
    if case[-1] and kernels.ops.cache_dtype != torch.float32:
        pytest.skip("rounding changes which entries are chosen")
    expected = list(run_steps(kernels.reference, torch.clone, *case))
    for actual, reference in zip(run_steps(kernels.ops, kernels.put, *case), expected, strict=True):
        kernels.assert_close(actual, reference, kernels.ops.cache_dtype)


def test_a_window_and_compressed_kv_in_float8_share_a_scale(kernels, monkeypatch):
    if kernels.ops.activation_dtype != torch.float32:
        pytest.skip("rounding changes which codes are stored")
    for ops in kernels:
        monkeypatch.setattr(ops, "cache_dtype", torch.float8_e4m3fn)
    expected = list(run_steps(kernels.reference, torch.clone, 2, 24, 3, 2, 0, scale=0.003))
    for actual, reference in zip(
        run_steps(kernels.ops, kernels.put, 2, 24, 3, 2, 0, scale=0.003), expected, strict=True
    ):
        kernels.assert_close(actual, reference)


@pytest.mark.parametrize(("tokens", "count", "width", "rounds"), [(1, 4, 32, 20), (5, 3, 1030, 1)])
def test_hyper_connections_equal_the_reference(kernels, tokens, count, width, rounds):
    streams, output = kernels.random(tokens, count * width), kernels.random(tokens, width)
    weights = kernels.random(count * (count + 2), count * width, scale=width**-0.5)
    scales, bias = torch.randn(3), torch.randn(len(weights))

    def run(ops, put):
        mixing, mixed = Mixing(count, scales.to(ops.device), bias.to(ops.device), 0.1, 0.01, rounds), put(streams)
        joined = (
            ops.custom(HyperConnectionOps)
            .pre(mixed, make_matrix(ops, weights[:count]), mixing._replace(bias=mixing.bias[:count]))
            .x
        )
        x, blank, shares = ops.custom(HyperConnectionOps).pre(mixed, make_matrix(ops, weights), mixing)
        assert not blank.any()
        ops.custom(HyperConnectionOps).post(mixed, put(output), shares)
        return joined, x, mixed

    for actual, expected in zip(run(kernels.ops, kernels.put), run(kernels.reference, torch.clone), strict=True):
        kernels.assert_close(actual, expected)
