"""Fixtures that the KV cache tests borrow from other packages."""

from tests.engine.conftest import results_arrive_late  # noqa: F401
from tests.speculative.conftest import proposals  # noqa: F401
