"""Fixtures for the engine's tests."""

import pytest

from tests.support.engines import open_engine


@pytest.fixture(scope="module")
def engine(tiny_llama, device):
    with open_engine(tiny_llama, device=device) as engine:
        yield engine


@pytest.fixture
def results_arrive_late(monkeypatch):
    """On a CPU a result is ready at once, and the loop would never run ahead of it as it does on a GPU."""
    monkeypatch.setattr("headrace.runner.result.Pending.ready", lambda self: False)
