"""The perplexity cost of each weight and KV cache quantisation, on Python's language reference.

    python benchmarks/perplexity.py MODEL [MODEL ...]

The text comes with the interpreter, so its version decides the exact figures.
"""

import math
import statistics
import sys
from pydoc_data.topics import topics
from typing import Any

import headrace

PASSAGES, TOKENS = 8, 512
SCHEMES: dict[str, dict[str, Any]] = {
    "int8": {"quantization": "int8"},
    "int8, weights alone": {"quantization": "int8", "dtype": "float32"},
    "fp8": {"quantization": "fp8"},
    # The CPU kernels have no scale for each token, so the reference kernels stand in for a GPU's.
    "fp8, W8A8": {"quantization": "fp8", "kernels": "reference"},
    "int8, W8A8": {"quantization": "w8a8_int8", "kernels": "reference"},
    "int4": {"quantization": "int4"},
    "int4, weights alone": {"quantization": "int4", "dtype": "float32"},
    "8-bit cache": {"kv_cache_dtype": "fp8_e4m3"},
}


def perplexity(model: str, **flags: Any) -> float:
    longest = sorted(topics.values(), key=len, reverse=True)[:PASSAGES]
    with headrace.Engine(model_path=model, log_level="error", **flags) as engine:
        passages = [engine.tokenizer_manager.tokenizer(" ".join(text.split())).input_ids[:TOKENS] for text in longest]
        replies = engine.generate(None, {"max_new_tokens": 0}, passages, return_logprob=True, logprob_start_len=0)
    entries = (entry for reply in replies for entry in reply["meta_info"]["input_token_logprobs"][1:])
    return math.exp(-statistics.fmean(logprob for logprob, _, _ in entries))


def main() -> None:
    print("| Model | 16 bits |", " | ".join(SCHEMES), "|")
    for model in sys.argv[1:]:
        plain = perplexity(model)
        changes = (f"{perplexity(model, **flags) / plain - 1:+.1%}" for flags in SCHEMES.values())
        print(f"| {model} | {plain:.2f} |", " | ".join(changes), "|", flush=True)


if __name__ == "__main__":
    main()
