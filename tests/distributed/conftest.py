"""Fixtures that the tests of ranks borrow from other packages."""

from tests.speculative.conftest import proposals  # noqa: F401
