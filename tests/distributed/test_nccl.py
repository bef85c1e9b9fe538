"""NCCL allows one rank on a card, so with one card its groups have one rank."""

import socket

import pytest
import torch

from headrace.config.parallel import LOOPBACK, ParallelConfig, RankArgs
from headrace.contract.control import Broadcasts, JoinGroup, LeaveGroup
from headrace.distributed import Group, Mesh, Rendezvous
from headrace.weight_sync import WeightUpdateGroups
from tests.distributed.test_layouts import FAMILIES, assert_equals_transformers
from tests.support.ranks import loopback_store
from tests.support.tiny import save_tiny

pytestmark = pytest.mark.gpu


@pytest.fixture
def meeting(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    listener = socket.create_server((LOOPBACK, 0))
    meeting = Rendezvous(RankArgs(port=listener.getsockname()[1], timeout=60), listener)
    yield meeting
    meeting.abort()


@pytest.mark.parametrize("family", ["dense", "latent"])
def test_a_model_whose_collectives_are_captured_equals_transformers(tmp_path, meeting, monkeypatch, family):
    """Sums, gathers, broadcasts and exchanges all run, and none cuts a recording in two."""
    from headrace.launch import worker
    from headrace.ops.cuda.graphs import Graphs

    captured, choose_ops, run = [], worker.choose_ops, Group._run

    def choose_ops_and_mesh(*arguments):
        ops = choose_ops(*arguments)
        shards, attn_dp_size = (Group(ops, meeting.nccl(name, [0], ops.device)) for name in ("shards", "lanes"))
        monkeypatch.setattr(worker, "ALONE", Mesh(ParallelConfig(), shards=shards, attn_dp_size=attn_dp_size))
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
    groups.join(JoinGroup("trainer", LOOPBACK, store.port, 0, 1, "nccl")).result()
    [tensor] = groups.receive(Broadcasts("trainer", ["a"], ["bfloat16"], [[3, 5]])).result().values()
    assert (tensor.shape, tensor.dtype, tensor.is_cuda) == ((3, 5), torch.bfloat16, True)
    groups.leave(LeaveGroup("trainer")).result()
