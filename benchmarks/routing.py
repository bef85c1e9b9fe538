"""Routing benchmark: the prefix cache hit rate of each policy, on conversations that overflow one server's cache.

    python benchmarks/routing.py [--workers N] [--conversations N] [--turns N] MODEL [FLAG ...]

Conversations share a system prompt, and each sends its whole history in every turn. The next to speak is chosen at
random. Each server's cache has room for its share of the finished conversations, and for a quarter more.
"""

import argparse
import asyncio
import random
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from aiohttp import ClientError, ClientSession, ClientTimeout

SYSTEM, OPENING, QUESTION, ANSWER = 64, 256, 24, 8  # tokens
TOKEN_IDS = range(1000, 20000)
CACHE_HEADROOM = 1.25
POLL_SECONDS = 0.2


@contextmanager
def launch(*arguments: str) -> Iterator[str]:
    """Yields its URL, once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "headrace", *arguments, "--port", str(port), "--log-level", "warning"]
    with subprocess.Popen(command) as process:
        try:
            asyncio.run(await_health(url := f"http://127.0.0.1:{port}", process))
            yield url
        finally:
            process.terminate()


async def await_health(url: str, process: subprocess.Popen[bytes]) -> None:
    async with ClientSession(url) as session:
        while process.poll() is None:
            await asyncio.sleep(POLL_SECONDS)
            with suppress(ClientError):
                async with session.get("/health") as response:
                    if response.ok:
                        return
    sys.exit("A server exited.")


async def hit_rate(url: str, options: argparse.Namespace) -> float:
    rng = random.Random(options.seed)
    system = rng.choices(TOKEN_IDS, k=SYSTEM)
    idle = [(system + rng.choices(TOKEN_IDS, k=OPENING), options.turns) for _ in range(options.conversations)]
    sampling = {"max_new_tokens": ANSWER, "temperature": 0, "ignore_eos": True}
    counts = []

    async def client(session: ClientSession) -> None:
        while idle:
            history, turns = idle.pop(rng.randrange(len(idle)))
            prompt = history + rng.choices(TOKEN_IDS, k=QUESTION)
            async with session.post("/generate", json={"input_ids": prompt, "sampling_params": sampling}) as response:
                reply = await response.json()
            counts.append(reply["meta_info"])
            if turns > 1:
                idle.append((prompt + reply["output_ids"], turns - 1))

    async with ClientSession(url, raise_for_status=True, timeout=ClientTimeout()) as session:
        (await session.post("/flush_cache?timeout=10")).close()
        await asyncio.gather(*(client(session) for _ in range(options.concurrency)))
    return sum(each["cached_tokens"] for each in counts) / sum(each["prompt_tokens"] for each in counts)


def main() -> None:
    parser = argparse.ArgumentParser()
    for name, default in {"workers": 4, "conversations": 32, "turns": 6, "concurrency": 4, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    total = SYSTEM + options.conversations * (OPENING + options.turns * (QUESTION + ANSWER))
    cache_tokens = round(CACHE_HEADROOM * total / options.workers)
    serve = ("serve", *options.flags, "--max-total-tokens", str(cache_tokens))
    print(f"{total:,} tokens of conversation, and {options.workers} caches of {cache_tokens:,}")

    def measure(name: str, *arguments: str) -> None:
        with launch(*arguments) as url:
            print(f"{name:20} {asyncio.run(hit_rate(url, options)):6.1%}", flush=True)

    with ExitStack() as servers:
        urls = [servers.enter_context(launch(*serve)) for _ in range(options.workers)]
        for policy in ("round_robin", "cache_aware"):
            measure(f"route, {policy}", "route", *urls, "--policy", policy)
    measure(f"--dp {options.workers}", *serve, "--dp", str(options.workers))


if __name__ == "__main__":
    main()
