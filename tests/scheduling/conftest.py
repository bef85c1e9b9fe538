import pytest


@pytest.fixture(autouse=True, scope="package")
def small_thresholds():
    """In proportion to the pools of these tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("headrace.scheduler.sharing.SHORTEST", 1)
        patch.setattr("headrace.scheduler.sharing.LEAST_SAVING", 2)
        patch.setattr("headrace.scheduler.pace.LEAST_TOKENS", 2)
        yield
