import pytest

from tests.support.ranks import Forked


@pytest.fixture(autouse=True)
def ranks_start_quickly(monkeypatch):
    monkeypatch.setattr("headrace.launch.ranks.Children", Forked)
