"""Times Headrace or vLLM on the same GPU workloads, through its offline API, with default settings and random weights.

    python benchmarks/offline.py headrace benchmarks/shapes/llama-3.1-8b --quantization fp8
    python benchmarks/offline.py vllm benchmarks/shapes/llama-3.1-8b --quantization fp8

It imports only the engine that it is asked for, so each can have an environment of its own.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

TOKEN_IDS = range(100, 10_000)
WARM_UP_TOKENS = 32

Generate = Callable[[list[list[int]], list[int], float], list[int]]
"""From prompts, the tokens that each wants, and a temperature, to the tokens that each got."""


class Workload(NamedTuple):
    lengths: list[tuple[int, int]]  # each request's own prompt tokens, and its output tokens
    shared: int = 0  # cached tokens before every prompt
    temperature: float = 0.0
    runs: int = 2


def mixed_lengths() -> list[tuple[int, int]]:
    """Those of `headrace bench`'s G1."""
    rng = random.Random(0)
    inputs = [len([rng.randint(0, 10_000) for _ in range(rng.randint(100, 1024))]) for _ in range(256)]
    return [(length, rng.randint(100, 1024)) for length in inputs]


WORKLOADS = {
    "mixed": Workload(mixed_lengths(), temperature=0.6, runs=1),
    "one-stream": Workload([(128, 256)]),
    "prefill": Workload([(4096, 1)] * 8),
    "shared-prefix": Workload([(64, 128)] * 256, shared=4096),
    "32-streams": Workload([(1024, 256)] * 32),
    "long-prompt": Workload([(32_768, 1)]),
}


def open_headrace(folder: str, **options: Any) -> Generate:
    import headrace

    engine = headrace.Engine(model_path=folder, log_level="warning", **options)

    def generate(prompts: list[list[int]], lengths: list[int], temperature: float) -> list[int]:
        params = [{"max_new_tokens": each, "temperature": temperature, "ignore_eos": True} for each in lengths]
        return [len(reply["output_ids"]) for reply in engine.generate(input_ids=prompts, sampling_params=params)]

    return generate


def open_vllm(folder: str, **options: Any) -> Generate:
    import vllm

    engine = vllm.LLM(folder, max_model_len=33_000, **options)

    def generate(prompts: list[list[int]], lengths: list[int], temperature: float) -> list[int]:
        params = [vllm.SamplingParams(max_tokens=each, temperature=temperature, ignore_eos=True) for each in lengths]
        replies = engine.generate([{"prompt_token_ids": each} for each in prompts], params, use_tqdm=False)
        return [len(reply.outputs[0].token_ids) for reply in replies]

    return generate


def tokens_per_second(generate: Generate, workload: Workload, most_output: int = sys.maxsize) -> float:
    """Prompt tokens for a prefill, and else output tokens."""
    prefix = random.choices(TOKEN_IDS, k=workload.shared)
    prompts = [prefix + random.choices(TOKEN_IDS, k=own) for own, _ in workload.lengths]
    wanted = [min(output, most_output) for _, output in workload.lengths]
    if prefix:
        generate([prefix], [1], 0.0)
    start = time.perf_counter()
    generated = generate(prompts, wanted, workload.temperature)
    seconds = time.perf_counter() - start
    if generated != wanted:
        raise RuntimeError("The engine did not generate the tokens that were asked for.")
    return (sum(map(len, prompts)) if max(wanted) == 1 else sum(wanted)) / seconds


def main() -> None:
    engines = {"headrace": open_headrace, "vllm": open_vllm}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", choices=engines)
    parser.add_argument("shape", type=Path, help="a folder with a config.json")
    parser.add_argument("--layers", type=int, help="only so many of the model's")
    parser.add_argument("--quantization")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    args = parser.parse_args()

    config = json.loads((args.shape / "config.json").read_bytes())
    config["num_hidden_layers"] = args.layers or config["num_hidden_layers"]
    options = {"quantization": args.quantization, "kv_cache_dtype": args.kv_cache_dtype}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        generate = engines[args.engine](folder, load_format="dummy", skip_tokenizer_init=True, **options)
        for name in args.workloads:
            tokens_per_second(generate, WORKLOADS[name], WARM_UP_TOKENS)
            rates = [tokens_per_second(generate, WORKLOADS[name]) for _ in range(WORKLOADS[name].runs)]
            print(f"{name}: {statistics.median(rates):.1f} tokens a second ({min(rates):.1f} to {max(rates):.1f})")


if __name__ == "__main__":
    main()
