"""Measures throughput, TTFT and ITL. The targets' runs are interleaved, so that drift affects them alike."""

import random
import statistics
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import psutil

from headrace.bench.targets import Target, Trace
from headrace.bench.workloads import WORKLOADS, BenchPrompt, Workload
from headrace.errors import EngineError

PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
MEMORY_POLL_SECONDS = 0.25


@dataclass
class Result:
    workload: str
    target: str
    counts: str  # "prompt" or "output" tokens
    tokens: int
    tokens_per_second: float = 0.0  # the median of the runs
    runs: list[float] = field(default_factory=list)
    first_token_ms: dict[str, float] = field(default_factory=dict)
    inter_token_ms: dict[str, float] = field(default_factory=dict)
    peak_host_bytes: int | None = None  # resident, over the target's processes
    peak_device_bytes: int | None = None
    limit_tokens_per_second: float | None = None
    share_of_limit: float | None = None


def measure(name: str, targets: Sequence[Target], runs: int, vocab_size: int) -> list[Result]:
    workload = WORKLOADS[name]
    tokens = workload.tokens(workload.lengths())
    results = [Result(name, target.name, workload.counts, tokens) for target in targets]
    traces: list[list[Trace]] = [[] for _ in targets]
    rng = random.Random()  # seeded afresh, or a server would have these prompts cached from the last benchmark
    for run in range(1 + runs):
        for target, result, kept in zip(targets, results, traces, strict=True):
            prompts = workload.prompts(rng, vocab_size)
            with _watch_memory(target.process, result):
                finished = run_once(target, workload, prompts)
            if run:
                result.runs.append(tokens / max(trace[-1][0] for trace in finished))
                kept += filter(has_streamed, finished)

    for result, kept in zip(results, traces, strict=True):
        result.tokens_per_second = statistics.median(result.runs)
        result.first_token_ms = percentiles([trace[0][0] for trace in kept])
        result.inter_token_ms = percentiles([gap for trace in kept for gap in _gaps(trace)])
    return results


def run_once(target: Target, workload: Workload, prompts: list[BenchPrompt]) -> list[Trace]:
    if workload.shared:
        target.run([BenchPrompt(prompts[0].token_ids[: workload.shared], 1)] * target.caches, workload.temperature)
    traces = target.run(prompts, workload.temperature)
    for prompt, trace in zip(prompts, traces, strict=True):
        was_refused = not trace and prompt.arrival is not None
        if not was_refused and (got := trace[-1][1] if trace else 0) != prompt.output_tokens:
            raise EngineError(f"{target.name} gave {got} tokens for {prompt.output_tokens}. Does it know ignore_eos?")
    return traces


def has_streamed(trace: Trace) -> bool:
    """Tokens that came all at once tell nothing of latency."""
    return len(trace) > 1 or (len(trace) == 1 and trace[0][1] == 1)


def _gaps(trace: Trace) -> Iterator[float]:
    """An event that brings several tokens shares its wait among them."""
    for (earlier, had), (later, has) in pairwise(trace):
        yield from [(later - earlier) / max(1, has - had)] * (has - had)


def percentiles(seconds: list[float]) -> dict[str, float]:
    return {name: float(np.percentile(seconds, rank)) * 1000 for name, rank in PERCENTILES.items()} if seconds else {}


@contextmanager
def _watch_memory(process: psutil.Process | None, result: Result) -> Iterator[None]:
    processes = [process, *process.children(recursive=True)] if process else []
    done = threading.Event()

    def watch() -> None:
        last = not processes
        while not last:
            last = done.wait(MEMORY_POLL_SECONDS)
            with suppress(psutil.Error):
                resident = sum(each.memory_info().rss for each in processes)
                result.peak_host_bytes = max(result.peak_host_bytes or 0, resident)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
