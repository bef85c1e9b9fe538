"""`KVCopier`: copies between device and host, against plain indexing."""

import random

import pytest
import torch

from headrace.contract.kv_cache_spec import FullAttentionSpec, IndexerSpec, MLASpec, StateSpec
from headrace.ops import select_ops
from headrace.runner import KVCopier
from headrace.runner.offload.host_pool import HostKVPool

PAGES, COPIES = 40, 60
SPECS = [FullAttentionSpec(2, 24), MLASpec(40, 8), IndexerSpec(6), StateSpec(1, 5, state_size=35), StateSpec(1, 7)]


@pytest.mark.parametrize("staging_pages", [0.5, 3, 100])
def test_any_series_of_moves_has_the_effect_of_all_offloads_and_then_all_loads(device, monkeypatch, staging_pages):
    ops, rng = select_ops(torch.device(device), torch.bfloat16, True, False), random.Random(0)
    caches = [ops.new_cache(spec.layout, PAGES + 1, 16, torch.empty(0)) for spec in SPECS]
    parts = [part for each in caches for part in (each.keys, each.values, each.states) if part.numel()]
    monkeypatch.setattr("headrace.runner.offload.host_pool.SLAB_BYTES", 1)
    host_pool = HostKVPool(0, caches)
    monkeypatch.setattr("headrace.runner.offload.copier.STAGING_BYTES", int(staging_pages * host_pool.page_bytes))
    copier, on_device, on_host, seen = KVCopier(ops), {}, {}, []
    ballast = torch.ones(2048 if device == "cuda" else 1, 2048, device=device)

    for iteration in range(60):
        ballast.T @ ballast  # so that the host runs ahead of a GPU, as it does in an engine
        for page in rng.sample(range(1, PAGES + 1), PAGES if iteration == 0 else 8):
            on_device[page] = value = rng.randrange(200)
            for index, part in enumerate(parts):
                part[page].fill_(value + index)
        targets = rng.sample(range(1, COPIES + 1), rng.randrange(25))
        offloads = dict(zip(targets, rng.sample(range(1, PAGES + 1), len(targets)), strict=True))
        readable = sorted(on_host.keys() | offloads.keys() if iteration % 3 == 0 else on_host.keys() - offloads.keys())
        sources = rng.sample(readable, min(len(readable), rng.randrange(25)))
        loads = dict(zip(rng.sample(range(1, PAGES + 1), len(sources)), sources, strict=True))
        copier.move(host_pool, offloads, loads)
        on_host |= {copy: on_device[page] for copy, page in offloads.items()}
        on_device |= {page: on_host[copy] for page, copy in loads.items()}
        seen.append(([on_device[page] for page in range(1, PAGES + 1)], [part[1:].clone() for part in parts]))
    copier.close()

    for values, snapshots in seen:
        for index, snapshot in enumerate(snapshots):
            assert (snapshot.cpu().flatten(1) == torch.tensor(values)[:, None] + index).all()
    assert all(host_pool.page(copy)[:2].view(torch.bfloat16) == value for copy, value in on_host.items())
