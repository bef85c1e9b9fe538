"""How many tokens the HTTP front end streams for each second of processor time, with no model behind it.

    python benchmarks/frontend.py [STREAMS]

A fake engine gives every stream one token a step, and the clients are another process, so each token costs the front
end one event and one write to a socket: nothing is merged.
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

from headrace.contract.messages import Command, Event, Finish, Output, Ready, Report, Submit
from headrace.frontend import Frontend, ModelText
from headrace.launch.download import locate
from headrace.launch.flags import resolve_flags
from headrace.launch.serve import HttpServer, listen

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for its tokenizer and template
TOKENS = 256
RUNS = 3  # after one to warm up
REQUESTS = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": TOKENS},
    "/v1/completions": {"prompt": "Hello", "max_tokens": TOKENS},
    "/generate": {"text": "Hello", "sampling_params": {"max_new_tokens": TOKENS}},
}


def run_clients(url: str, body: dict[str, object], streams: int) -> None:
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
    steps = ([Output(each, [random.randrange(20, 49_000)], finish=end) for each in request_ids] for end in endings)
    return [msgspec.msgpack.encode(Report(outputs)) for outputs in steps]


async def measure(frontend: Frontend, submitted: list[int], url: str, body: dict[str, object], streams: int) -> float:
    clients = multiprocessing.get_context("spawn").Process(target=run_clients, args=(url, body, streams))
    clients.start()
    while len(submitted) < streams:
        await asyncio.sleep(0.05)
    steps, decoder = fake_steps(submitted), msgspec.msgpack.Decoder(Event)
    submitted.clear()
    started = time.process_time()
    for step in steps:
        frontend.deliver(decoder.decode(step))
        await asyncio.sleep(0.001)  # every stream writes its event before the next step
    await asyncio.to_thread(clients.join)
    return streams * TOKENS / (time.process_time() - started)


async def main(streams: int) -> None:
    submitted: list[int] = []

    def receive(commands: Sequence[Command]) -> None:
        submitted.extend(command.id for command in commands if isinstance(command, Submit))

    flags = resolve_flags({"model_path": MODEL, "load_format": "dummy", "skip_server_warmup": True})
    frontend = Frontend(flags, ModelText(flags, *locate(flags)), receive)
    frontend.deliver(Ready("none", "none", "fake", 49_152, 576, [], 8192, 16, 1 << 20, streams, 8192))
    await frontend.started()
    gc.freeze()  # as `headrace serve` does
    server = HttpServer(frontend)
    with listen("127.0.0.1", 0) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        for path, body in REQUESTS.items():
            url = f"http://127.0.0.1:{listener.getsockname()[1]}{path}"
            _, *rates = [await measure(frontend, submitted, url, body, streams) for _ in range(1 + RUNS)]
            print(f"{path:22} {statistics.median(rates):8,.0f} tokens a second per core", [round(r) for r in rates])
        server.should_exit = True
        await serving


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]) if len(sys.argv) > 1 else 256))
