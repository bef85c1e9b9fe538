"""NCCL collectives in CUDA graphs. NCCL allows one rank on a GPU, so with one GPU its groups have one rank."""

import socket

import pytest
import torch

from headrace.config.parallel import LOOPBACK, ParallelConfig, RankArgs
from headrace.contract.control import DestroyGroup, InitGroup, UpdateFromGroup
from headrace.distributed import Group, Mesh, Rendezvous
from headrace.weight_sync import WeightUpdateGroups
from tests.distributed.test_layouts import FAMILIES, assert_equals_transformers
from tests.support.ranks import loopback_store
from tests.support.tiny import save_tiny

pytestmark = pytest.mark.gpu


@pytest.fixture
def rendezvous(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    listener = socket.create_server((LOOPBACK, 0))
    rendezvous = Rendezvous(RankArgs(port=listener.getsockname()[1], timeout=60), listener)
    yield rendezvous
    rendezvous.abort()


@pytest.mark.parametrize("family", ["dense", "mla"])
def test_a_model_whose_collectives_are_captured_equals_transformers(tmp_path, rendezvous, monkeypatch, family):
    """All-reduce, all-gather, broadcast and all-to-all all run, and none causes a graph break."""
    from headrace.launch import worker
    from headrace.ops.cuda.graphs import Graphs

    captured, choose_ops, run = [], worker.choose_ops, Group._run

    def choose_ops_and_mesh(*arguments):
        ops = choose_ops(*arguments)
        attn_tp_group, dp_group = (
            Group(ops, rendezvous.nccl(name, [0], ops.device)) for name in ("attn_tp", "attn_dp")
        )
        monkeypatch.setattr(
            worker, "ALONE", Mesh(ParallelConfig(), attn_tp_group=attn_tp_group, attn_dp_group=dp_group)
        )
        return ops

    def watched(group, *arguments):
        captured.append(torch.cuda.is_current_stream_capturing())
        run(group, *arguments)

    monkeypatch.setattr(worker, "choose_ops", choose_ops_and_mesh)
    monkeypatch.setattr(Group, "_run", watched)
    monkeypatch.delattr(Graphs, "graph_break")
    model_type, config = FAMILIES[family]
    assert_equals_transformers(tmp_path, save_tiny(tmp_path, model_type, **config), device="cuda")
    assert sum(captured) > 100


def test_a_trainers_group_is_joined_broadcast_in_and_left(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    store = loopback_store()
    groups = WeightUpdateGroups(torch.device("cuda", 0), 60)
    groups.join(InitGroup(master_address=LOOPBACK, master_port=store.port, rank_offset=0, world_size=1)).result()
    [tensor] = groups.receive(UpdateFromGroup(names=["a"], dtypes=["bfloat16"], shapes=[[3, 5]])).result().values()
    assert (tensor.shape, tensor.dtype, tensor.is_cuda) == ((3, 5), torch.bfloat16, True)
    groups.leave(DestroyGroup()).result()
