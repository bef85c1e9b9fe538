"""Hierarchical cache benchmark: TTFT when a prompt's prefix is in host memory. The weights are random.

python benchmarks/hierarchy.py                                   # on a GPU: 16k tokens at Llama-3.1-8B's shape
python benchmarks/hierarchy.py --shape qwen3-0.6b --tokens 512   # on a CPU
"""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from headrace import Engine

SHAPES = Path(__file__).parent / "shapes"
TRIALS = 3
SPARE_TOKENS = 96  # so that the device holds one prompt and a short stream, and no more


def first_token(engine: Engine, prompt: list[int], from_host: int) -> float:
    start = time.perf_counter()
    reply = engine.generate(input_ids=prompt, sampling_params={"max_new_tokens": 1, "temperature": 0})
    seconds = time.perf_counter() - start
    found = reply["meta_info"]["cached_tokens_details"]["host"]
    assert from_host - SPARE_TOKENS <= found <= from_host, f"{found} tokens came from the host"
    return seconds


def longest_pause(engine: Engine, prompt: list[int], from_host: int) -> float:
    """Of a stream, while the prompt is served beside it."""
    stream = engine.generate(input_ids=[0], sampling_params={"max_new_tokens": 48, "ignore_eos": True}, stream=True)
    next(stream)
    with ThreadPoolExecutor() as threads:
        times, beside = [time.perf_counter()], threads.submit(first_token, engine, prompt, from_host)
        times += (time.perf_counter() for _ in stream)
        beside.result()
    return max(later - earlier for earlier, later in pairwise(times))


def main(shape: str, tokens: int) -> None:
    def new_prompt() -> list[int]:
        return rng.choices(range(1000), k=tokens + 1)

    rng, pool = random.Random(0), tokens + SPARE_TOKENS
    flags = {"load_format": "dummy", "skip_tokenizer_init": True, "max_running_requests": 2, "log_level": "warning"}
    flags |= {"max_total_tokens": pool, "context_length": pool, "enable_hierarchical_cache": True, "hicache_ratio": 3}
    with Engine(model_path=str(SHAPES / shape), **flags) as engine:
        first_token(engine, new_prompt(), 0)
        pinning = max(first_token(engine, new_prompt(), 0) for _ in range(4))  # after these, all host pages exist
        trials = []
        for _ in range(TRIALS):
            engine.flush_cache()
            one, other = new_prompt(), new_prompt()
            order = ((one, 0), (other, 0), (one, tokens), (other, tokens), (other, 0))
            trials.append([first_token(engine, *each) for each in order])
        pause = longest_pause(engine, one, tokens)

    computed, offloading, swapped, restored, stayed = map(min, zip(*trials, strict=True))
    for name, seconds in {
        "computed, on an empty device": computed,
        "computed, while as much is offloaded": offloading,
        "computed, while as much is offloaded to memory that is used for the first time": pinning,
        "from the host, while as much is offloaded": swapped,
        "from the host, in place of pages that it has too": restored,
        "from the device": stayed,
    }.items():
        print(f"{name}: {1e3 * seconds:.0f} ms, {computed / seconds:.2f} times as fast")
    print(f"the longest pause of another stream while the prefix comes back: {1e3 * pause:.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", default="llama-3.1-8b", help="a folder in benchmarks/shapes")
    parser.add_argument("--tokens", type=int, default=16384, help="of the prefix: a multiple of 16")
    main(**vars(parser.parse_args()))
