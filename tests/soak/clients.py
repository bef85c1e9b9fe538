"""Soak test clients that wait, read slowly, disconnect, abort and send bad requests, and check every response."""

import asyncio
import json
import time
from collections import Counter
from contextlib import suppress
from random import Random

import aiohttp

from tests.soak.answers import read_answer
from tests.soak.questions import MESSAGE, RESPOND, bad_request

ABORTED = {RESPOND: "incomplete", MESSAGE: "max_tokens"}  # these have no word of their own for it


class QueueFull(Exception):
    pass


class Clients:
    """A visit is one request. What it does follows from its number, and only its timing differs between runs."""

    def __init__(self, session, questions):
        self.outcomes = Counter()
        self._session = session
        self._questions = questions
        self._alone = []
        self._usual_seconds = 0.05  # that an answer takes, so that clients leave at all stages on any machine
        self._behaviours = {
            self._wait: 50,
            self._read_slowly: 8,
            self._leave: 14,
            self._leave_after_first_event: 8,
            self._abort: 8,
        }
        self._behaviours |= {self._send_bad_request: 10, self._leave_while_sending: 2}

    async def ask_each_alone(self):
        for path, body in self._questions:
            await self._post("/flush_cache?timeout=30", {})
            self._alone.append(read_answer(path, await self._post(path, body), stream=False))
        return self._alone

    async def visit(self, numbers, at_once):
        remaining = iter(numbers)

        async def client():
            for number in remaining:
                outcome = await self._visit(number)
                self.outcomes[outcome] += 1

        async with asyncio.TaskGroup() as clients:
            for _ in range(at_once):
                clients.create_task(client())

    async def _visit(self, number):
        random = Random(number)
        index = random.randrange(len(self._questions))
        path, body = self._questions[index]
        body = body | {"stream": random.random() < 0.5, "rid": f"visit-{number}."}
        if random.random() < 0.1:
            body["cache_salt"] = str(number)
        [behaviour] = random.choices(list(self._behaviours), list(self._behaviours.values()))
        while True:
            try:
                return await behaviour(random, path, body, self._alone[index])
            except QueueFull:
                self.outcomes["found the queue full, and tried again"] += 1
                await asyncio.sleep(self._usual_seconds)
            except Exception as error:
                error.add_note(f"In visit {number}, {behaviour.__name__}, to {path} with {body}")
                raise

    async def _wait(self, random, path, body, alone):
        started = time.monotonic()
        assert read_answer(path, await self._post(path, body), body["stream"]) == alone
        self._usual_seconds += (time.monotonic() - started - self._usual_seconds) / 20
        return "answered in a stream" if body["stream"] else "answered whole"

    async def _read_slowly(self, random, path, body, alone):
        async with self._session.post(path, json=body | {"stream": True}, read_bufsize=256) as response:
            await expect(response, 200)
            content = b""
            for _ in range(4):
                content += await response.content.read(100)
                await self._pause(random)
            content += await response.content.read()
        assert read_answer(path, content, stream=True) == alone
        return "answered to a slow reader"

    async def _leave(self, random, path, body, alone):
        """At any moment: in the queue, in prefill, or later."""
        with suppress(TimeoutError):
            async with asyncio.timeout(random.random() * self._usual_seconds):
                assert read_answer(path, await self._post(path, body), body["stream"]) == alone
                return "answered before leaving"
        return "left a stream" if body["stream"] else "left a whole reply"

    async def _leave_after_first_event(self, random, path, body, alone):
        async with self._session.post(path, json=body | {"stream": True}) as response:
            await expect(response, 200)
            await response.content.readany()
            response.close()
        return "left after the first event"

    async def _abort(self, random, path, body, alone):
        async def abort():
            await self._pause(random)
            await self._post("/abort_request", {"rid": body["rid"]})

        aborting = asyncio.create_task(abort())
        try:
            choices = read_answer(path, await self._post(path, body), body["stream"])
        finally:
            await aborting
        for choice, whole in zip(choices, alone, strict=True):
            if choice != whole:
                assert choice.finish == ABORTED.get(path, "abort")
                assert choice.token_ids == whole.token_ids[: len(choice.token_ids)]
        return "aborted" if choices != alone else "answered before the abort"

    async def _send_bad_request(self, random, *_):
        path, content = bad_request(random)
        async with self._session.post(path, data=content) as response:
            await expect(response, 400)
            assert (await response.json())["error"]["message"]
        return "refused"

    async def _leave_while_sending(self, random, path, body, alone):
        async def half():
            content = json.dumps(body).encode()
            yield content[: len(content) // 2]
            await asyncio.Event().wait()

        with suppress(TimeoutError):
            async with asyncio.timeout(self._usual_seconds), self._session.post(path, data=half()) as response:
                await expect(response, "no reply")
        return "left while sending"

    async def _post(self, path, body):
        async with self._session.post(path, json=body) as response:
            await expect(response, 200)
            return await response.read()

    async def _pause(self, random):
        await asyncio.sleep(random.random() * self._usual_seconds)


async def expect(response, status):
    if response.status == 503 and "queue is full" in await response.text() and "Retry-After" in response.headers:
        raise QueueFull
    assert response.status == status, await response.text()


def open_session(url):
    # On a busy machine a client can stall for longer than the server keeps an idle connection, so none is used twice.
    return aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(force_close=True))
