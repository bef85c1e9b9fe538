"""Fixtures for the scheduler's tests."""

import pytest


@pytest.fixture(autouse=True, scope="package")
def small_thresholds():
    """In proportion to the pools of these tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("headrace.scheduler.cascade.SHORTEST", 1)
        patch.setattr("headrace.scheduler.cascade.LEAST_SAVING", 2)
        patch.setattr("headrace.scheduler.prefill_budget.LEAST_TOKENS", 2)
        yield
