"""The number of CPU threads, on a fake host."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from headrace.ops import threads
from headrace.ops.cpu import CpuOps
from headrace.ops.threads import CpuTimes, Threads
from tests.ops.conftest import make_matrix
from tests.support.engines import greedy, open_engine


def on_new_thread(work):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


class FakeHost:
    """It has 4 cores, and each measurement of its use covers a second."""

    def __init__(self, monkeypatch):
        self.own, self.others = 0.0, 0.0
        self._usage = CpuTimes(time.monotonic() - 1000, 0.0, 0.0)
        monkeypatch.setattr(threads, "_allowed_cpus", lambda: {0, 1, 2, 3})
        monkeypatch.setattr(threads, "cpu_quota", lambda: math.inf)
        monkeypatch.setattr(threads, "runnable_threads", lambda: 1 + math.ceil(self.others))
        monkeypatch.setattr(threads, "measure_usage", self._measure)

    def _measure(self, cpus):
        wall, own, everyone = self._usage
        self._usage = CpuTimes(wall + 1, own + self.own, everyone + self.own + self.others)
        return self._usage


@pytest.fixture
def host(monkeypatch):
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield FakeHost(monkeypatch)
    torch.set_num_threads(before)


def test_threads_give_way_to_other_processes_and_come_back(host):
    counted = Threads()
    for host.own, host.others, expected in [(3.8, 0.2, 4), (2.7, 1.3, 3), (0.4, 3.6, 1), (1, 2, 2), (1, 0, 4)]:
        counted.adjust()
        counted.adjust()
        assert counted.count == torch.get_num_threads() == expected
        assert on_new_thread(torch.get_num_threads) == 4


def test_a_process_that_is_about_to_wait_takes_no_thread(host, monkeypatch):
    counted = Threads()
    monkeypatch.setattr(threads.time, "sleep", lambda _: setattr(host, "others", 0))
    for host.others in (3, 3, 3):
        counted.adjust()
        assert counted.count == 4


def test_a_load_that_has_ended_takes_no_thread(host, monkeypatch):
    counted = Threads()
    for host.others in (3, 0, 3, 0):
        counted.adjust()
        assert counted.count == 4
    monkeypatch.setattr(threads, "runnable_threads", lambda: 1)
    for host.others in (3, 3):
        counted.adjust()
        assert counted.count == 4


@pytest.mark.parametrize(
    ("quota", "colocated_ranks", "cores", "each"), [(0.3, 1, 1, 1), (1.2, 1, 1, 1), (2, 2, 2, 1), (9, 2, 4, 2)]
)
def test_a_quota_bounds_all_of_torchs_threads_and_ranks_divide_it(
    host, monkeypatch, quota, colocated_ranks, cores, each
):
    monkeypatch.setattr(threads, "cpu_quota", lambda: quota)
    counted = Threads(colocated_ranks)
    counted.adjust()
    assert counted.count == torch.get_num_threads() == each
    assert on_new_thread(torch.get_num_threads) == cores


def test_a_captured_gemm_has_the_same_bits_on_any_number_of_threads(host):
    ops, x = CpuOps(torch.float32), torch.randn(40, 100)
    matrix = make_matrix(ops, torch.randn(900, 100))
    output, replay = ops.capture(lambda: ops.linear(x, matrix))
    first = output.clone()
    for host.others in (3, 3, 1, 0, 2, 2):
        ops.adjust_threads()
        output.zero_()
        assert torch.equal(replay(), first)
    ops.close()  # with some threads out of use


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_an_engines_steps_follow_the_free_cores(host, monkeypatch, tiny_llama, kernels):
    counts, adjust = [], Threads.adjust
    monkeypatch.setattr(Threads, "adjust", lambda self: (adjust(self), counts.append(torch.get_num_threads())))
    host.others = 3
    with open_engine(tiny_llama, kernels=kernels) as engine:
        engine.generate("one", greedy(3))
    assert counts[-1] == 1 and torch.get_num_threads() == 4
