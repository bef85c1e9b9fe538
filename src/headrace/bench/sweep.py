"""The request-rate sweep: latency (TTFT, TPOT) against throughput, with Poisson arrivals at each of several rates."""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice

from headrace.bench.measure import has_streamed, percentiles, run_once
from headrace.bench.targets import Target, Trace
from headrace.bench.workloads import MAX_ARRIVALS, WORKLOADS, Workload
from headrace.errors import EngineError

SATURATION_FRACTIONS = (0.2, 0.4, 0.6, 0.8, 1.0, 1.2)  # of the saturation, where no rates are given
MIN_SPEEDUP = 1.1  # a burst that is twice as large and less than this much faster has saturated the target
MIN_SERVED_FRACTION = 0.8  # of the lowest rate, for a curve that starts below saturation

logger = logging.getLogger(__name__)


@dataclass
class Point:
    offered_per_second: float
    requests: int
    refused: int  # for a full queue
    timed: int  # the requests that the latencies come from
    served_per_second: float
    tokens_per_second: float
    first_token_ms: dict[str, float]
    per_output_token_ms: dict[str, float]


@dataclass
class Curve:
    workload: str
    target: str
    counts: str  # "prompt" or "output" tokens
    saturation_per_second: float | None = None
    points: list[Point] = field(default_factory=list)


def sweep(name: str, targets: Sequence[Target], rates: Sequence[float], seconds: float, vocab_size: int) -> list[Curve]:
    """With no `rates`, each target gets its own. The targets are interleaved, as in `measure`."""
    workload = WORKLOADS[name]
    curves = [Curve(name, target.name, workload.counts) for target in targets]
    plans = []
    for target, curve in zip(targets, curves, strict=True):
        _run_point(target, workload, [0.0] * len(workload.lengths()), 0.0, vocab_size)  # to warm up
        if rates:
            plans.append(sorted(rates))
        else:
            curve.saturation_per_second = _saturation(target, workload, seconds, vocab_size)
            plans.append([share * curve.saturation_per_second for share in SATURATION_FRACTIONS])
    for round_rates in zip(*plans, strict=True):
        for target, curve, rate in zip(targets, curves, round_rates, strict=True):
            logger.info("%s: %.3g requests a second", target.name, rate)
            curve.points.append(_run_point(target, workload, *arrivals(rate, seconds), vocab_size))
    for curve in curves:
        if (share := curve.points[0].served_per_second / curve.points[0].offered_per_second) < MIN_SERVED_FRACTION:
            logger.warning(
                "%s served only %.0f%% of the lowest rate. Either that is too high, or --seconds %g is short beside "
                "the time that one request takes.", curve.target, 100 * share, seconds,
            )  # fmt: skip
    return curves


def arrivals(rate: float, seconds: float) -> tuple[list[float], float]:
    """The times of a Poisson process, and its length: the nearest to `seconds` that holds a whole number of requests.

    Given their number, such times are independent and uniform. Sampled that way, they have exactly the rate.
    """
    count = min(max(1, round(rate * seconds)), MAX_ARRIVALS)
    rng = random.Random(0)
    return sorted(rng.uniform(0, count / rate) for _ in range(count)), count / rate


def _saturation(target: Target, workload: Workload, seconds: float, vocab_size: int) -> float:
    """The requests a second at which it serves a burst, which doubles while that helps and takes under `seconds`."""
    count, best = len(workload.lengths()), 0.0
    while True:
        burst = _run_point(target, workload, [0.0] * count, 0.0, vocab_size)
        rate = burst.served_per_second
        logger.info("%s: a burst of %d is served at %.3g requests a second", target.name, count, rate)
        if rate < MIN_SPEEDUP * best or burst.refused or count / rate > seconds or 2 * count > MAX_ARRIVALS:
            return max(best, rate)
        count, best = 2 * count, rate


def _run_point(target: Target, workload: Workload, times: list[float], window: float, vocab_size: int) -> Point:
    """No request waits for another, and its latency counts from its planned time, so a late client hides nothing."""
    lengths = list(islice(cycle(workload.lengths()), len(times)))
    # Seeded afresh, or a server would have these prompts cached.
    prompts = workload._replace(lengths=lambda: lengths).prompts(random.Random(), vocab_size)
    traces = run_once(target, workload, [each._replace(arrival=at) for each, at in zip(prompts, times, strict=True)])
    served = [length for length, trace in zip(lengths, traces, strict=True) if trace]
    if not served:
        raise EngineError(f"{target.name} served none of {len(times)} requests. Is it busy with others, or paused?")
    elapsed = max(window, *(trace[-1][0] for trace in traces if trace))
    timed = [(at, trace) for at, trace in zip(times, traces, strict=True) if has_streamed(trace)]
    return Point(
        offered_per_second=len(times) / (window or elapsed),
        requests=len(times),
        refused=len(times) - len(served),
        timed=len(timed),
        served_per_second=len(served) / elapsed,
        tokens_per_second=workload.tokens(served) / elapsed,
        first_token_ms=percentiles([trace[0][0] - at for at, trace in timed]),
        per_output_token_ms=percentiles([_tpot(trace) for _, trace in timed if len(trace) > 1]),
    )


def _tpot(trace: Trace) -> float:
    (began, had), (ended, has) = trace[0], trace[-1]
    return (ended - began) / (has - had)
