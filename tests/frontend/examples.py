"""How hard the properties of text are tried. `EXAMPLES_TIMES=100 pytest tests/frontend` searches far longer."""

import os

from hypothesis import HealthCheck, settings


def examples(count):
    """The usual run draws the same examples each time, and none of them is timed."""
    times = int(os.environ.get("EXAMPLES_TIMES", "1"))
    untimed = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow]}
    return settings(max_examples=count * times, derandomize=times == 1, **untimed)
