"""A weight update that has passed its checks, and is ready to be written."""

from collections.abc import Callable, Set
from typing import NamedTuple


class WeightUpdate(NamedTuple):
    names: Set[str]  # of the weights that it writes whole, as their model calls them
    write: Callable[[Callable[[int], None]], None]  # it tells its argument the bytes that it has written
