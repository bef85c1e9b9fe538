"""Benchmark workloads. Outside a sweep all requests arrive at once. Each generates exactly the tokens it asks for."""

import random
from collections.abc import Callable
from typing import NamedTuple

LOWEST_ID = 100  # below this lie most vocabularies' special tokens
HIGHEST_ID = 10_000
MAX_ARRIVALS = 50_000  # at one rate of a sweep, whose prompts are all made before the clock starts

Lengths = list[tuple[int, int]]  # for each request, its own prompt tokens and its output tokens


class BenchPrompt(NamedTuple):
    token_ids: list[int]
    output_tokens: int
    arrival: float | None = None  # in a sweep, the seconds after the start at which it is sent


class Workload(NamedTuple):
    about: str
    lengths: Callable[[], Lengths]
    shared: int = 0  # tokens before every prompt, which are cached before the clock starts
    temperature: float = 0.0

    @property
    def counts(self) -> str:
        """A prefill workload is measured in prompt tokens, and any other in output tokens."""
        return "prompt" if all(outputs == 1 for _, outputs in self.lengths()) else "output"

    def tokens(self, lengths: Lengths) -> int:
        """Those that it `counts`."""
        of_prompts = self.counts == "prompt"
        return sum(own if of_prompts else outputs for own, outputs in lengths)

    def prompts(self, rng: random.Random, vocab_size: int) -> list[BenchPrompt]:
        ids = range(min(LOWEST_ID, vocab_size // 2), min(HIGHEST_ID, vocab_size))
        prefix = rng.choices(ids, k=self.shared)
        return [BenchPrompt(prefix + rng.choices(ids, k=own), outputs) for own, outputs in self.lengths()]


def _mixed_lengths() -> Lengths:
    """Those of the benchmark that nano-vllm and mini-sglang use, so that figures can be set side by side."""
    rng = random.Random(0)
    # That benchmark samples each prompt's ids between the lengths, so the same RNG calls are made here.
    inputs = [len([rng.randint(0, 10_000) for _ in range(rng.randint(100, 1024))]) for _ in range(256)]
    return [(length, rng.randint(100, 1024)) for length in inputs]


def _uniform(requests: int, inputs: int, outputs: int) -> Callable[[], Lengths]:
    return lambda: [(inputs, outputs)] * requests


WORKLOADS = {
    "G1": Workload("256 requests, 100 to 1,024 in and out", _mixed_lengths, temperature=0.6),
    "G2": Workload("one stream, 128 in, 256 out", _uniform(1, 128, 256)),
    "G3": Workload("prefill of 8 x 4,096", _uniform(8, 4096, 1)),
    "G4": Workload("256 share 4,096, add 64, get 128", _uniform(256, 64, 128), shared=4096),
    "G5": Workload("32 streams beside a prompt of 32,768", lambda: [(128, 64)] * 32 + [(32_768, 1)]),
    "G6": Workload("one stream over 130,816 cached, 128 in, 128 out", _uniform(1, 128, 128), shared=130_816),
    "C1": Workload("one stream, 128 in, 128 out", _uniform(1, 128, 128)),
    "C2": Workload("prefill of 512", _uniform(1, 512, 1)),
    "C3": Workload("16 streams, 128 in, 128 out", _uniform(16, 128, 128)),
    "C4": Workload("16 share 512, add 32, get 32", _uniform(16, 32, 32), shared=512),
    "C5": Workload("one stream over 4,096 cached, 16 in, 128 out", _uniform(1, 16, 128), shared=4096),
    "C6": Workload("prefill of 4,096", _uniform(1, 4096, 1)),
}

# An array too long for any workload to finish, so that every output token is under the grammar.
RECORDS_SCHEMA = {
    "type": "array",
    "minItems": 1000,
    "items": {
        "type": "object",
        "properties": {
            "name": {"type": "string"},
            "age": {"type": "integer", "minimum": 0, "maximum": 120},
            "role": {"enum": ["admin", "member", "guest"]},
            "active": {"type": "boolean"},
        },
        "required": ["name", "age", "role", "active"],
        "additionalProperties": False,
    },
}
