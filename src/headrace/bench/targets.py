"""Benchmark targets: an in-process `Engine`, or an OpenAI-compatible server."""

import asyncio
import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from typing import Any, Protocol

import aiohttp
import psutil
from yarl import URL

from headrace.bench.workloads import BenchPrompt
from headrace.client.endpoint import Endpoint
from headrace.client.stream import Chunk, StatusError, stream_completion
from headrace.errors import EngineError, RequestError

NUM_STREAMED = 32
NUM_STREAMED_IN_SWEEP = 128  # enough for a 99th percentile
OVERLOADED = (429, 503)

Schema = dict[str, Any] | None
Trace = list[tuple[float, int]]
"""For each event of one stream: the seconds since the start, and how many tokens had then arrived.

It is empty for a request of a sweep that found the queue full.
"""


class Target(Protocol):
    name: str
    process: psutil.Process | None  # if it runs on this host
    caches: int  # prefixes are not shared between adapters, so each has a cache to be filled

    def run(self, prompts: Sequence[BenchPrompt], temperature: float) -> list[Trace]: ...


class EngineTarget:
    """An offline batch. Of a large one, only about `NUM_STREAMED` requests stream, enough to give latencies."""

    def __init__(self, generate: Callable[..., Any], schema: Schema, adapters: Sequence[str] = ()) -> None:
        self.name = "in process" + (", schema" if schema else "") + (f", {len(adapters)} adapters" if adapters else "")
        self._adapters = adapters
        self.caches = len(adapters) or 1
        self._common = {"ignore_eos": True, "json_schema": schema and json.dumps(schema)}
        self.process: psutil.Process | None = psutil.Process()
        self._generate = generate

    def run(self, prompts: Sequence[BenchPrompt], temperature: float) -> list[Trace]:
        sampling = self._sampling(prompts, temperature, NUM_STREAMED)
        traces: list[Trace] = [[] for _ in prompts]
        token_ids, adapters = [each.token_ids for each in prompts], list(islice(cycle(self._adapters), len(prompts)))
        start = time.perf_counter()
        for reply in self._generate(None, sampling, token_ids, stream=True, lora_path=adapters or None):
            traces[reply["index"]].append((time.perf_counter() - start, reply["meta_info"]["completion_tokens"]))
        return traces

    def _sampling(self, prompts: Sequence[BenchPrompt], temperature: float, num_streamed: int) -> list[dict[str, Any]]:
        sampling = [
            {"max_new_tokens": prompt.output_tokens, "temperature": temperature, **self._common} for prompt in prompts
        ]
        stride = max(1, len(prompts) // num_streamed)
        for index, prompt in enumerate(prompts):
            if index % stride:
                sampling[index]["stream_interval"] = prompt.output_tokens
        return sampling


class PacedEngineTarget(EngineTarget):
    """Makes a call of `async_generate` for each request, at its time. Streams take the GIL from the engine's thread."""

    def run(self, prompts: Sequence[BenchPrompt], temperature: float) -> list[Trace]:
        return asyncio.run(self._run(prompts, temperature))

    async def _run(self, prompts: Sequence[BenchPrompt], temperature: float) -> list[Trace]:
        sampling = self._sampling(prompts, temperature, NUM_STREAMED_IN_SWEEP)
        stream = partial(self._stream, time.perf_counter())
        return await asyncio.gather(*map(stream, prompts, sampling, cycle(self._adapters or [None])))

    async def _stream(self, start: float, prompt: BenchPrompt, sampling: dict[str, Any], adapter: str | None) -> Trace:
        await _wait_for_arrival(prompt, start)
        trace: Trace = []
        try:
            async for reply in await self._generate(None, sampling, prompt.token_ids, stream=True, lora_path=adapter):
                if (tokens := reply["meta_info"]["completion_tokens"]) > (trace[-1][1] if trace else 0):
                    trace.append((time.perf_counter() - start, tokens))
        except RequestError as error:
            if error.status not in OVERLOADED:
                raise
        return trace


class ServerTarget:
    caches = 1

    def __init__(self, url: str, api_key: str | None, schema: Schema) -> None:
        self._endpoint = Endpoint.of(url, api_key, follows_redirects=True)
        shown = self._endpoint.url if self._endpoint.login else url  # a report must not hold the password
        self.name = shown + (", schema" if schema else "")
        self._schema = schema
        self.process = _server_process(URL(self._endpoint.url))

    def run(self, prompts: Sequence[BenchPrompt], temperature: float) -> list[Trace]:
        try:
            return asyncio.run(self._run(prompts, temperature))
        except RequestError as error:
            raise EngineError(f"{self.name} failed: {error}") from None

    async def _run(self, prompts: Sequence[BenchPrompt], temperature: float) -> list[Trace]:
        # Between arrivals, a server may close an idle connection just as it is used again.
        connector = aiohttp.TCPConnector(limit=0, force_close=prompts[0].arrival is not None)
        options: dict[str, Any] = {"connector": connector, "timeout": aiohttp.ClientTimeout()}
        async with aiohttp.ClientSession(headers=self._endpoint.headers, **options) as session:
            card, *_ = await self._endpoint.model_cards(session)  # which opens the first connection before the clock
            common = {"model": card["id"], "temperature": temperature, "ignore_eos": True}
            common["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
            if self._schema:
                common["response_format"] = {
                    "type": "json_schema",
                    "json_schema": {"name": "x", "schema": self._schema},
                }
            start = time.perf_counter()
            return await asyncio.gather(*(self._stream(session, common, prompt, start) for prompt in prompts))

    async def _stream(
        self, session: aiohttp.ClientSession, common: dict[str, Any], prompt: BenchPrompt, start: float
    ) -> Trace:
        await _wait_for_arrival(prompt, start)
        body = {**common, "prompt": prompt.token_ids, "max_tokens": prompt.output_tokens}
        trace: Trace = []

        def record(chunk: Chunk) -> None:
            before = trace[-1][1] if trace else 0
            if chunk.usage:
                tokens = chunk.usage.completion_tokens
            else:  # with no running usage, an event with text counts as one token until the last
                tokens = before + any(choice.text for choice in chunk.choices)
            if tokens > before:
                trace.append((time.perf_counter() - start, tokens))

        try:
            await stream_completion(self._endpoint, session, "/v1/completions", body, record)
        except StatusError as error:
            if error.status not in OVERLOADED or prompt.arrival is None:
                raise EngineError(f"{self.name} answered {error.status}: {error}") from None
        return trace


async def _wait_for_arrival(prompt: BenchPrompt, start: float) -> None:
    if prompt.arrival:
        await asyncio.sleep(start + prompt.arrival - time.perf_counter())


def _server_process(address: URL) -> psutil.Process | None:
    if address.host in ("localhost", "127.0.0.1", "::1"):
        with suppress(psutil.Error):
            for connection in psutil.net_connections("tcp"):
                if connection.status == "LISTEN" and connection.laddr[1:2] == (address.port,) and connection.pid:
                    return psutil.Process(connection.pid)
    return None
