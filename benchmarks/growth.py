"""How CPU time and memory grow with each dimension of a request: at its usual size, and at ten times that.

    python benchmarks/growth.py [WORD ...]    # only the rows whose names have one of the words

The routes, the front end, the scheduler and the runner are the real ones, in one process and with no sockets. The model
is one tiny layer with a sliding window, so that its own cost is small and linear. Memory is the peak of Python's heap.
Each figure is for the usual size, with the ratio at ten times that in brackets.
"""

import asyncio
import gc
import json
import sys
import threading
import time
import tracemalloc
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from starlette.types import ASGIApp, Message

from headrace.contract.control import FlushCache
from headrace.launch.args.resolve import resolve_flags
from headrace.launch.inproc_client import EngineThreads
from headrace.server import create_app

RUNS = 2
CHAT = "/v1/chat/completions"
SHAPE = {
    "architectures": ["MistralForCausalLM"], "model_type": "mistral", "num_hidden_layers": 1, "hidden_size": 32,
    "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32, "sliding_window": 64,
    "max_position_embeddings": 1 << 17,
}  # fmt: skip
FLAGS = {
    "model_path": "HuggingFaceTB/SmolLM2-135M-Instruct",  # for its tokenizer and template
    "json_model_override_args": SHAPE, "load_format": "dummy", "device": "cpu", "max_total_tokens": 1 << 18,
    "preferred_sampling_params": {"temperature": 0, "ignore_eos": True}, "log_level": "error",
}  # fmt: skip

Body = dict[str, Any]


class Dimension(NamedTuple):
    name: str
    usual: int
    path: str
    bodies: Callable[[int], list[Body]]  # to send at once


def chat(tokens: int = 1, **fields: Any) -> list[Body]:
    return [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": tokens, **fields}]


def generate(text: Any, tokens: int, **fields: Any) -> list[Body]:
    return [{"text": text, "sampling_params": {"max_new_tokens": tokens}, **fields}]


def turns(count: int) -> list[Body]:
    return [{"role": ("user", "assistant")[at % 2], "content": f"This is turn {at}."} for at in range(count + 1)]


def schema(properties: int) -> Body:
    """No two are alike, or the grammar would come from the cache."""
    fields = {f"field_{at}": {"type": ("string", "integer")[at % 2]} for at in range(properties)}
    return {"type": "object", "title": uuid.uuid4().hex, "properties": fields, "required": list(fields)}


def tools(count: int) -> list[Body]:
    return [{"type": "function", "function": {"name": f"tool_{at}", "parameters": schema(4)}} for at in range(count)]


def formatted(properties: int) -> Body:
    return {"type": "json_schema", "json_schema": {"schema": schema(properties)}}


USAGE = {"stream": True, "stream_options": {"continuous_usage_stats": True}}
SCORED = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 5}
DIMENSIONS = [
    Dimension("Prompt tokens", 8000, "/generate", lambda size: generate(" word" * size, 1)),
    Dimension("Messages", 200, CHAT, lambda size: chat(messages=turns(size))),
    Dimension("Tools", 40, CHAT, lambda size: chat(8, tools=tools(size), tool_choice="required")),
    Dimension("Stop strings", 3, CHAT, lambda size: chat(200, stop=[f" never {at}" for at in range(size)])),
    Dimension("Entries in `logit_bias`", 300, CHAT, lambda size: chat(20, logit_bias=dict.fromkeys(range(size), 1))),
    Dimension("Properties of a schema", 100, CHAT, lambda size: chat(8, response_format=formatted(size))),
    Dimension("Prompts in a batch", 128, "/generate", lambda size: generate([f"{at}" for at in range(size)], 8)),
    Dimension("`n`, with usage in each event", 12, CHAT, lambda size: chat(32, n=size, **USAGE)),
    Dimension("Output tokens", 250, CHAT, chat),
    Dimension("Output tokens, streamed", 250, CHAT, lambda size: chat(size, stream=True)),
    Dimension("The same on `/generate`", 250, "/generate", lambda size: generate("Hello", size, stream=True)),
    Dimension("Output tokens with logprobs", 100, CHAT, lambda size: chat(size, logprobs=True, top_logprobs=5)),
    Dimension("Top logprobs", 10, CHAT, lambda size: chat(100, logprobs=True, top_logprobs=size)),
    Dimension("Prompt tokens with logprobs", 250, "/generate", lambda size: generate(" word" * size, 1, **SCORED)),
    Dimension("Queued requests", 500, CHAT, lambda size: chat(4) * size),
]


async def post(app: ASGIApp, path: str, body: bytes) -> None:
    inbox: asyncio.Queue[Message] = asyncio.Queue()
    inbox.put_nowait({"type": "http.request", "body": body})

    async def send(message: Message) -> None:
        if message.get("status", 200) != 200:
            raise RuntimeError(f"{path} answered {message['status']}.")

    await app({"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": []}, inbox.get, send)


def clocks() -> np.ndarray:
    """Seconds of CPU time in the engine's thread, and in all others."""
    [engine] = (each.ident for each in threading.enumerate() if each.name == "headrace-engine" and each.ident)
    in_engine = time.clock_gettime(time.pthread_getcpuclockid(engine))
    return np.array([in_engine, time.process_time() - in_engine])


def measure(threads: EngineThreads, app: ASGIApp, dimension: Dimension, size: int) -> np.ndarray:
    """The least milliseconds on each clock in some runs, and the peak of MiB in one more."""

    async def run() -> np.ndarray:
        bodies = [json.dumps(body).encode() for body in dimension.bodies(size)]
        await threads.frontend.control.run(FlushCache())
        gc.collect()
        tracemalloc.clear_traces()
        started = clocks()
        await asyncio.gather(*(post(app, dimension.path, body) for body in bodies))
        return clocks() - started

    seconds = np.min([threads.submit(run()).result() for _ in range(RUNS)], axis=0)
    tracemalloc.start()
    threads.submit(run()).result()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return np.array([*seconds * 1e3, peak / 2**20])


def main(words: list[str]) -> None:
    torch.set_num_threads(1)  # or the time would count threads that spin
    threads = EngineThreads(resolve_flags(FLAGS), trusted=False)
    app = create_app(threads.frontend)
    gc.freeze()  # as `headrace serve` does
    print("| Dimension | Usual size | Engine, ms | The rest, ms | Memory, MiB |\n|---|--:|--:|--:|--:|")
    for dimension in DIMENSIONS:
        if not words or any(word in dimension.name for word in words):
            usual, tenfold = (measure(threads, app, dimension, factor * dimension.usual) for factor in (1, 10))
            cells = (
                f"{float(f'{small:.3g}'):g} ({large / small:.1f})" for small, large in zip(usual, tenfold, strict=True)
            )
            print(f"| {dimension.name} | {dimension.usual:,} | {' | '.join(cells)} |")
    threads.close()


if __name__ == "__main__":
    main(sys.argv[1:])
