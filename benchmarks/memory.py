"""Memory saver benchmark: the GPU memory that a release frees, and the time from release to the next token.

python benchmarks/memory.py [--no-backup] [MODEL]

The weights are random. Memory is what the driver reports, so it counts kernels and graphs too.
"""

import argparse
import time
from pathlib import Path

import torch

from headrace import Engine

GIB = 2**30
ROUNDS = 2
LLAMA_8B = Path(__file__).parent / "shapes/llama-3.1-8b"


def used() -> int:
    free, total = torch.cuda.mem_get_info()
    return total - free


def generate(engine: Engine, tokens: int) -> list[int]:
    sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
    output_ids: list[int] = engine.generate(None, sampling, list(range(100, 110)))["output_ids"]
    return output_ids


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", nargs="?", default=LLAMA_8B)
    parser.add_argument("--no-backup", action="store_true", help="let the weights be lost")
    options = parser.parse_args()
    context = used()
    flags = {"load_format": "dummy", "skip_tokenizer_init": True, "enable_weights_cpu_backup": not options.no_backup}
    with Engine(model_path=options.model, device="cuda", **flags) as engine:
        expected = generate(engine, 16)
        for _ in range(ROUNDS):
            held, started = used() - context, time.perf_counter()
            engine.release_memory_occupation()
            left, released = used() - context, time.perf_counter()
            engine.resume_memory_occupation()
            resumed = time.perf_counter()
            generate(engine, 1)
            ended = time.perf_counter()
            print(
                f"Freed {1 - left / held:.1%} of {held / GIB:.1f} GiB, beside a context of {context / GIB:.1f} GiB. "
                f"Release {released - started:.2f} s, resume {resumed - released:.2f} s, "
                f"token {ended - resumed:.2f} s: {ended - started:.2f} s. "
                f"The same tokens as before: {generate(engine, 16) == expected}."
            )


if __name__ == "__main__":
    main()
