"""Sharded loading: a rank reads and holds only its own shard of the weights."""

import numpy as np
import pytest
import torch

from headrace.config.hf_config import read_config
from headrace.config.parallel import ParallelConfig, RankCoords
from headrace.distributed import Group, Mesh
from headrace.models import Checkpoint, declare_model, load_weights
from headrace.models.loader import checkpoint
from headrace.models.sharding import shard_model
from headrace.ops import ReferenceOps
from tests.distributed.test_layouts import FAMILIES
from tests.support.tiny import save_tiny


class LastOfTwo:
    """A backend that is never used to send."""

    def rank(self):
        return 1

    def size(self):
        return 2

    def name(self):
        return "gloo"


@pytest.mark.parametrize(("pp_size", "ep_size", "share"), [(1, 1, 1 / 2), (1, 2, 1 / 2), (2, 1, 1 / 4)])
def test_a_rank_reads_and_holds_only_its_shard(tmp_path, monkeypatch, pp_size, ep_size, share):
    whole = 4 * sum(
        map(torch.numel, save_tiny(tmp_path, FAMILIES["experts"][0], **FAMILIES["experts"][1]).parameters())
    )
    read = []
    for name in ("_read_into", "_read_columns"):
        reader = getattr(checkpoint, name)
        monkeypatch.setattr(
            checkpoint, name, lambda target, *rest, reader=reader: (read.append(np.size(target)), reader(target, *rest))
        )
    ops, stored = ReferenceOps(torch.device("cpu"), torch.float32), Checkpoint(tmp_path)
    mesh = Mesh(ParallelConfig(pp_size, 1, 2), RankCoords(pp_size - 1, 0, 1), Group(ops, LastOfTwo()), ep_size=ep_size)
    model = shard_model(declare_model(read_config(tmp_path), ops, stored, mesh=mesh), mesh)
    load_weights(model, stored, lambda _: None)
    assert sum(read) == model.weight_bytes == pytest.approx(share * whole, rel=0.08)
