"""Scheduler overhead: the time for a step of 64 decoding requests, as the queue, the radix tree and the contexts grow.

    python benchmarks/scheduler.py

The loop, the scheduler and the cache are the real ones, over a runner that computes nothing.
"""

import gc
import time
from itertools import count
from typing import Literal, NamedTuple

import numpy as np

from headrace.contract.kv_cache import EngineLimits, FullGroup
from headrace.contract.messages import EngineRequest
from headrace.contract.sampling import SamplingParams
from headrace.contract.step import Masks, Step, StepResult
from headrace.engine import EngineLoop
from headrace.grammar import GrammarCompiler, Vocabulary
from headrace.scheduler import Scheduler

ROWS = 64
PAGE = 16
STEPS = 256
RUNS = 9


class Load(NamedTuple):
    context: int = 256
    cached: int = 0
    queued: int = 0


LOADS = {
    "contexts of 256": Load(),
    "contexts of 65,536": Load(context=65_536),
    "1,000,000 cached tokens": Load(cached=1_000_000),
    "and 10,000 queued": Load(cached=1_000_000, queued=10_000),
}


class Sampled(NamedTuple):
    step: Step

    def ready(self) -> bool:
        return False

    def wait(self) -> StepResult:
        return StepResult(tokens=[[1] * samples for samples in self.step.samples])


class IdleRunner:
    mask_space = np.empty((ROWS, 1), np.int32)

    def forward(self, step: Step) -> None:
        pass

    def sample(self, step: Step, masks: Masks | None) -> Sampled:
        return Sampled(step)

    def expert_load(self) -> dict[int, list[int]]:
        return {}


def decoding_loop(load: Load, policy: Literal["fcfs", "lpm"]) -> EngineLoop:
    length = load.context + (RUNS + 1) * STEPS
    # With cached tokens, the pool soon has nothing free, so that pages come by eviction.
    pages = max(ROWS * (length + PAGE), load.cached) // PAGE
    capacity = EngineLimits((FullGroup(),), pages, PAGE, ROWS, 1 << 20, length)
    scheduler = Scheduler(capacity, policy=policy)
    loop = EngineLoop(scheduler, IdleRunner(), GrammarCompiler(Vocabulary(b"", 2, [])), lambda outputs: None)
    ids, rng = count(), np.random.default_rng(0)

    def submit(requests: int, prompt: int, new_tokens: int) -> None:
        prompts = rng.integers(10_000, size=(requests, prompt), dtype=np.int32)
        loop.step(
            [
                EngineRequest(
                    id=next(ids), packed_prompt=each.tobytes(), sampling=SamplingParams(max_new_tokens=new_tokens)
                )
                for each in prompts
            ]
        )

    submit(load.cached // 1000, 1000, 1)
    while not scheduler.idle:
        loop.step()
    submit(ROWS, load.context, length - load.context)
    submit(load.queued, 256, 1)
    while not all(request.decoding for request in scheduler.running) or len(scheduler.running) < ROWS:
        loop.step()
    return loop


def microseconds_a_step(loop: EngineLoop) -> float:
    started = time.perf_counter()
    for _ in range(STEPS):
        loop.step()
    return (time.perf_counter() - started) / STEPS * 1e6


def main() -> None:
    loops = {name: [decoding_loop(load, "fcfs"), decoding_loop(load, "lpm")] for name, load in LOADS.items()}
    gc.collect()
    runs = [[[microseconds_a_step(loop) for loop in pair] for pair in loops.values()] for _ in range(RUNS)]
    print(f"{'Microseconds a step':24} {'fcfs':>6} {'lpm':>6}")
    for name, pair in zip(loops, np.median(runs, axis=0), strict=True):
        print(f"{name:24}", *(f"{each:6.0f}" for each in pair))


if __name__ == "__main__":
    main()
