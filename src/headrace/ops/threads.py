"""Chooses the number of CPU threads for each step.

All threads wait for one that has lost its core in the middle of a task, for a whole time slice. So threads that
outnumber the free cores are slower than one, and their number follows what other processes leave.
"""

import ctypes
import math
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from headrace.config.cgroups import cpu_quota

MEASURED_SECONDS = 0.2  # at least, since the system counts CPU time in hundredths
SETTLING_SECONDS = 0.003  # before threads are given up


class CpuTimes(NamedTuple):
    """In seconds, from some earlier time on."""

    wall: float
    own: float  # this process's CPU time
    everyone: float  # all processes' time on the allowed CPUs, except at low priority, which gives way


class Threads:
    def __init__(self, colocated_ranks: int = 1) -> None:
        """`colocated_ranks` split the cores evenly."""
        self._cpus = _allowed_cpus()
        # torch counts physical cores, or reads OMP_NUM_THREADS.
        cores = max(1, round(min(torch.get_num_threads(), len(self._cpus), cpu_quota())))
        if cores < torch.get_num_threads():
            torch.set_num_threads(cores)  # for threads that start later too, such as those that run multimodal encoders
        self.most = self.count = max(1, cores // colocated_ranks)
        self._last = measure_usage(self._cpus)
        self._free = self.most

    def adjust(self) -> None:
        """Sets `count`, and with it the threads of torch's ops on the calling thread."""
        if self.most > 1 and time.monotonic() - self._last.wall >= MEASURED_SECONDS:
            # A load counts once it is seen twice, since after a pause the first measurement is of the pause.
            earlier, self._free = self._free, self._measure_free_cores()
            count = min(self.most, max(1, earlier, self._free))
            if count < self.count:  # the process that has just sent a request is runnable for a moment longer
                time.sleep(SETTLING_SECONDS)
                count = min(self.count, round(max(count, len(self._cpus) + 1 - runnable_threads())))
            self.count = count
        if torch.get_num_threads() != self.count:
            # `torch.set_num_threads` would also pass a momentary number on to each thread that starts later.
            with suppress(AttributeError):  # torch was built without OpenMP
                ctypes.CDLL(torch._C.__file__).omp_set_num_threads(self.count)

    def _measure_free_cores(self) -> int:
        last, now = self._last, measure_usage(self._cpus)
        self._last = now
        others = (now.everyone - last.everyone - (now.own - last.own)) / (now.wall - last.wall)
        # What a client has done between two requests is over by now.
        return round(len(self._cpus) - min(others, runnable_threads() - 1))


def measure_usage(cpus: set[int]) -> CpuTimes:
    times = (each for number, each in enumerate(psutil.cpu_times(percpu=True)) if number in cpus)
    return CpuTimes(time.monotonic(), time.process_time(), sum(each.user + each.system for each in times))


def runnable_threads() -> float:
    """On the whole host, at this moment. Only Linux tells."""
    try:
        return int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
    except OSError:
        return math.inf


def _allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
