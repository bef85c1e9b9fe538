"""Weight updates and memory release reach every rank."""

import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
from torch import distributed

from tests.distributed.test_layouts import EXPERT_LAYOUTS, FAMILIES, LAYOUTS
from tests.support.ranks import loopback_store, open_ranks
from tests.support.rotation import slow_when
from tests.support.tiny import save_tiny
from tests.weight_sync.support import assert_done, assert_lacks, assert_serves, retrained


@pytest.fixture
def old(tmp_path):
    return save_tiny(tmp_path, FAMILIES["experts"][0], **FAMILIES["experts"][1])


@slow_when(lambda layout: "ep" in layout)
@pytest.mark.parametrize("layout", [LAYOUTS["tp2-pp2"], EXPERT_LAYOUTS["dp2-ep2"]], ids=str)
def test_weights_come_from_disk_and_from_tensors_and_survive_a_release(tmp_path, old, device, layout, monkeypatch):
    monkeypatch.setattr("headrace.weight_sync.distributed.PIECE_BYTES", 10_000)
    new, newer = retrained(old, 1), retrained(old, 2)
    new.save_pretrained(tmp_path / "new")
    with open_ranks(tmp_path, device=device, **layout) as engine:
        assert_done(engine.update_weights_from_disk(tmp_path / "new"))
        assert_serves(engine, new)
        broken = newer.state_dict() | {"model.layers.3.self_attn.o_proj.weight": torch.ones(3, 3)}
        assert "No weight has been changed" in engine.update_weights_from_tensor(broken)[1]
        assert_serves(engine, new)
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        tensors, last = newer.state_dict(), "model.layers.3.self_attn.o_proj.weight"  # of the last stage
        assert_done(engine.update_weights_from_tensor({name: tensors[name] for name in tensors if name != last}))
        assert_lacks(engine, last)
        assert_done(engine.update_weights_from_tensor({last: tensors[last]}))
        assert_serves(engine, newer)


def test_each_rank_joins_the_trainers_group(tmp_path, old, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", min(socket.if_nameindex())[1])
    monkeypatch.delattr("headrace.weight_sync.distributed.DistributedWeightUpdater._hand_over")
    new, timeout = retrained(old).state_dict(), timedelta(seconds=60)
    store = loopback_store()
    with open_ranks(tmp_path, tp=2) as engine, ThreadPoolExecutor() as threads:
        address = ("127.0.0.1", store.port, 1)
        assert "takes the ranks 1 to 2" in engine.init_weights_update_group(*address, 2, "group", "gloo")[1]
        joined = threads.submit(engine.init_weights_update_group, *address, 3, "group", "gloo")
        for prefix in ("group", "group/", "cpu/"):
            store = distributed.PrefixStore(prefix, store)
        trainer = distributed.ProcessGroupGloo(store, 0, 3, timeout)
        assert_done(joined.result())
        layouts = ([each.dtype for each in new.values()], [each.shape for each in new.values()])
        updated = threads.submit(engine.update_weights_from_distributed, new, *layouts, "group")
        for tensor in new.values():
            trainer.broadcast(tensor.flatten().view(torch.uint8), 0).wait()
        assert_done(updated.result())
        assert_serves(engine, retrained(old))
        assert_done(engine.destroy_weights_update_group("group"))
