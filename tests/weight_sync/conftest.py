"""Fixtures for weight sync: a tiny model, and the same with other weights."""

import pytest

from tests.support.tiny import save_tiny
from tests.weight_sync.support import retrained


@pytest.fixture(scope="session")
def old(tmp_path_factory):
    """A folder, and its model."""
    folder = tmp_path_factory.mktemp("old")
    return folder, save_tiny(folder)


@pytest.fixture(scope="session")
def new(old, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("new"), retrained(old[1])
    model.save_pretrained(folder, max_shard_size="200KB")
    return folder, model


@pytest.fixture(autouse=True)
def overlap_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr("headrace.runner.result.Pending.ready", lambda self: False)
