"""Times work on a device, for benchmarks and tuning."""

import math
import time
from collections.abc import Callable

import torch


def best_time(work: Callable[[], object], device: torch.device, trials: int, repeats: int) -> float:
    """The best of the trials. Each repeats the work back to back, so that waiting for the device is a small part."""
    best = math.inf
    for _ in range(trials):
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        best = min(best, (time.perf_counter() - start) / repeats)
    return best
