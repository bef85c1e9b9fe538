"""The in-process engine client: each replica's engine core runs on a thread, and `AsyncEngine` on another."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from headrace.config.server_args import Flags
from headrace.contract.messages import Command, EngineInfo, Event, Stop
from headrace.errors import EngineError
from headrace.launch.engine_core import Inbox, run_engine
from headrace.launch.replicas import ReplicaArgs, connect
from headrace.launch.tokenizer_bundle import open_tokenizer_bundle

SHUT_DOWN = "The engine has been shut down."

Result = TypeVar("Result")


class ThreadLink:
    def __init__(self) -> None:
        self.inbox: Inbox = SimpleQueue()

    def send(self, commands: Sequence[Command]) -> None:
        self.inbox.put(commands)

    def kill(self) -> None:
        self.send([Stop()])  # a thread that hangs cannot be ended


class EngineThreads:
    def __init__(self, flags: Flags, trusted: bool = True) -> None:
        bundle = open_tokenizer_bundle(flags, trusted)
        self._expander = bundle.open_processor()  # now, since two threads must not import transformers at once
        self._links = [ThreadLink() for _ in range(flags.dp_size)]
        self.frontend, replicas = connect(flags, bundle, self._links)
        self._unstarted = zip(self._links, replicas, strict=True)
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._lock = threading.Lock()  # no coroutine is submitted once closing has begun
        self._closed = False
        self._threads: list[threading.Thread] = []
        self._spawn("headrace-frontend", self._run_frontend)
        self._start_next_engine()
        try:
            self.submit(self.frontend.started()).result()
        except BaseException:
            self.close(wait=self.frontend.failure is not None)  # after Ctrl-C, the load ends in the background
            raise

    def submit(self, coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
        """Runs a coroutine on the front end's loop. Cancelling the future cancels it."""
        with self._lock:
            if self._closed:
                coroutine.close()
                raise EngineError(SHUT_DOWN)
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def close(self, wait: bool = True) -> None:
        with self._lock:
            self._closed = True
        for link in self._links:
            link.kill()
        self._loop.call_soon_threadsafe(self._closing.set)
        if not wait:
            return
        for thread in self._threads:
            if thread is not threading.current_thread():  # a garbage collection can close from any thread
                thread.join(self.frontend.flags.watchdog_timeout)

    def _spawn(self, name: str, work: Callable[[], None]) -> None:
        thread = threading.Thread(target=work, name=name, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _start_next_engine(self) -> None:
        """One at a time, since loading imports modules and measures free memory."""
        if not self._closed and (pair := next(self._unstarted, None)):
            link, replica = pair
            forward = partial(self._forward, replica)
            self._spawn(
                "headrace-engine", partial(run_engine, replica.engine_config, link.inbox, forward, self._expander)
            )

    def _forward(self, replica: ReplicaArgs, event: Event) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(replica.deliver, event)
        if isinstance(event, EngineInfo):
            self._start_next_engine()

    def _run_frontend(self) -> None:
        async def run() -> None:
            await self._closing.wait()
            self.frontend.fail(SHUT_DOWN)
            if waiting := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(waiting, timeout=1)  # so that they end with that error, and not by cancellation

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(run())
