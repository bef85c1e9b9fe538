"""How many tokens the HTTP front end streams for each second of CPU time, with no model behind it.

    python benchmarks/frontend.py [STREAMS]

A fake engine gives every stream one token a step, and the clients are another process. It runs in two ways. In lockstep
it waits for the front end, so each token costs one event and one write to a socket. Running free, it waits for no one,
as a real engine, and a front end that falls behind sends several tokens in an event.
"""

import asyncio
import gc
import multiprocessing
import random
import statistics
import sys
import time
from collections.abc import Sequence

import aiohttp
import msgspec
import uvloop

from headrace.contract.messages import Command, EngineInfo, EngineOutputs, EngineRequest, Event, Finish, RequestOutput
from headrace.frontend import AsyncEngine, TokenizerBundle
from headrace.launch.args.resolve import resolve_flags
from headrace.launch.download import locate
from headrace.launch.serve import HttpServer, listen

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for its tokenizer and template
TOKENS = 256
RUNS = 3
FREE_RATE = 40_000  # tokens a second
Body = dict[str, object]
REQUESTS = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": TOKENS},
    "/v1/completions": {"prompt": "Hello", "max_tokens": TOKENS},
    "/generate": {"text": "Hello", "sampling_params": {"max_new_tokens": TOKENS}},
}


def run_clients(url: str, body: Body, streams: int) -> None:
    async def read(session: aiohttp.ClientSession) -> None:
        async with session.post(url, json=body | {"stream": True}, raise_for_status=True) as response:
            async for _ in response.content.iter_any():
                pass

    async def read_all() -> None:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(read(session) for _ in range(streams)))

    uvloop.run(read_all())


def fake_steps(request_ids: list[int]) -> list[bytes]:
    """Encoded as they come from the engine's process, so that decoding them is part of the cost."""
    endings = [*[None] * (TOKENS - 1), Finish("length")]
    steps = (
        [RequestOutput(id=each, tokens=[random.randrange(20, 49_000)], finish=end) for each in request_ids]
        for end in endings
    )
    return [msgspec.msgpack.encode(EngineOutputs(outputs=outputs)) for outputs in steps]


async def measure(frontend: AsyncEngine, submitted: list[int], url: str, body: Body, streams: int, free: bool) -> float:
    clients = multiprocessing.get_context("spawn").Process(target=run_clients, args=(url, body, streams))
    clients.start()
    while len(submitted) < streams:
        await asyncio.sleep(0.05)
    steps, decoder = fake_steps(submitted), msgspec.msgpack.Decoder(Event)
    submitted.clear()
    started, spent = time.perf_counter(), time.process_time()
    for index, step in enumerate(steps, 1):
        frontend.deliver(decoder.decode(step))
        wait = started + index * streams / FREE_RATE - time.perf_counter() if free else 0.001
        if wait > 0:
            await asyncio.sleep(wait)
    await asyncio.to_thread(clients.join)
    return streams * TOKENS / (time.process_time() - spent)


async def main(streams: int) -> None:
    submitted: list[int] = []

    def receive(commands: Sequence[Command]) -> None:
        submitted.extend(command.id for command in commands if isinstance(command, EngineRequest))

    flags = resolve_flags({"model_path": MODEL, "load_format": "dummy", "skip_server_warmup": True})
    frontend = AsyncEngine(flags, TokenizerBundle(flags, *locate(flags)), receive)
    frontend.deliver(
        EngineInfo(
            device="none",
            dtype="none",
            kernels="fake",
            vocab_size=49_152,
            hidden_size=576,
            routed_experts=0,
            logits_processors=[],
            context_length=8192,
            page_size=16,
            max_total_tokens=1 << 20,
            max_running_requests=streams,
            chunked_prefill_size=8192,
        )
    )
    await frontend.started()
    gc.freeze()  # as `headrace serve` does
    server = HttpServer(frontend)
    with listen("127.0.0.1", 0) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        print(f"{'Tokens a second per core':24} {'lockstep':>9} {'free':>9}")
        for path, body in REQUESTS.items():
            call = (frontend, submitted, f"http://127.0.0.1:{listener.getsockname()[1]}{path}", body, streams)
            await measure(*call, free=True)  # to warm up
            rates = [[await measure(*call, free=free) for _ in range(RUNS)] for free in (False, True)]
            print(f"{path:24}", *(f"{statistics.median(each):9,.0f}" for each in rates))
        server.should_exit = True
        await serving


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]) if len(sys.argv) > 1 else 256))
