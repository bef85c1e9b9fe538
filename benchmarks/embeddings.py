"""Embedding throughput in texts/s, alternating with sentence-transformers, on 2,000 mixed texts. Both sides tokenise.

    python benchmarks/embeddings.py sentence-transformers/all-MiniLM-L6-v2
    python benchmarks/embeddings.py benchmarks/shapes/bge-large --random-with TOKENIZER

On a GPU both run in bfloat16, and on a CPU in float32. sentence-transformers runs batches of 32 (its default) and 256.
It returns an array, and Headrace is timed both with that and with the lists of its replies.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoConfig, AutoModel, AutoTokenizer

import headrace


def mixed_texts(count: int) -> list[str]:
    """Passages of Python's own manual, of 4 to 180 words. Short ones are the more common."""
    rng, words = random.Random(0), [word for word in " ".join(topics.values()).split() if word.isalpha()]
    spans = ((rng.randrange(len(words) - 180), round(4 * 45 ** rng.random())) for _ in range(count))
    return [" ".join(words[first : first + length]) for first, length in spans]


def compare(model: str, texts: list[str], runs: int) -> None:
    dtype = "bfloat16" if torch.cuda.is_available() else "float32"
    baseline = SentenceTransformer(model, model_kwargs={"dtype": dtype})
    with headrace.Engine(model_path=model, dtype=dtype, log_level="warning") as engine:
        sides: dict[str, Callable[[list[str]], object]] = {
            "Headrace": lambda texts: engine.encode(texts, truncate=True, convert_to_numpy=True),
            "Headrace, as lists": lambda texts: engine.encode(texts, truncate=True),
            "sentence-transformers, 32": baseline.encode,
            "sentence-transformers, 256": lambda texts: baseline.encode(texts, batch_size=256),
        }
        rates: dict[str, list[float]] = {name: [] for name in sides}
        for some in (texts if torch.cuda.is_available() else texts[:64], *[texts] * runs):  # the first warms up
            for name, encode in sides.items():
                started = time.perf_counter()
                encode(some)
                rates[name].append(len(some) / (time.perf_counter() - started))
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} CPU threads")
    for name, each in rates.items():
        print(f"{name:28}{statistics.median(each[1:]):8.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--random-with", metavar="TOKENIZER", help="use random weights for the model's config")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.random_with:
            AutoModel.from_config(AutoConfig.from_pretrained(options.model)).save_pretrained(folder)
            AutoTokenizer.from_pretrained(options.random_with).save_pretrained(folder)
        compare(folder if options.random_with else options.model, mixed_texts(2000), options.runs)


if __name__ == "__main__":
    main()
