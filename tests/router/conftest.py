"""The mock worker fixture of the router's tests."""

from contextlib import ExitStack

import pytest

from tests.router.mocks import MockWorker


@pytest.fixture
def mock():
    """Makes workers that last as long as the test."""
    with ExitStack() as stack:
        yield lambda on_post=None, **info: stack.enter_context(MockWorker(on_post, **info))
