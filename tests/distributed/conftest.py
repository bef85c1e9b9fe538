"""Forks the workers of these tests from a preloaded process."""

import pytest

from tests.speculative.conftest import proposals  # noqa: F401
from tests.support.ranks import Forked


@pytest.fixture(autouse=True)
def ranks_start_quickly(monkeypatch):
    monkeypatch.setattr("headrace.launch.cluster.ranks.WorkerProcesses", Forked)
