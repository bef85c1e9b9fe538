"""The engine in the caller's process: its loop on one thread, and the front end's event loop on another."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from headrace.contract.errors import EngineError
from headrace.contract.flags import Flags
from headrace.contract.messages import Event, Stop
from headrace.frontend import Frontend
from headrace.launch.text import open_text
from headrace.launch.worker import Inbox, run_engine

SHUT_DOWN = "The engine has been shut down."

Result = TypeVar("Result")


class EngineThreads:
    def __init__(self, flags: Flags, trusted: bool = True) -> None:
        text = open_text(flags, trusted)
        text.open_processor()  # now, since two threads must not import transformers at once
        self._inbox: Inbox = SimpleQueue()
        self.frontend = Frontend(flags, text, self._inbox.put)
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._lock = threading.Lock()  # no coroutine is submitted once closing has begun
        self._closed = False
        self._threads = [
            threading.Thread(target=self._run_frontend, name="headrace-frontend", daemon=True),
            threading.Thread(
                target=run_engine, args=(text.start, self._inbox, self._deliver), name="headrace-engine", daemon=True
            ),
        ]
        for thread in self._threads:
            thread.start()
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
        self._inbox.put([Stop()])
        self._loop.call_soon_threadsafe(self._closing.set)
        for thread in self._threads if wait else ():
            if thread is not threading.current_thread():  # a garbage collection can close from any thread
                thread.join(self.frontend.flags.watchdog_timeout)

    def _deliver(self, event: Event) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.frontend.deliver, event)

    def _run_frontend(self) -> None:
        async def run() -> None:
            await self._closing.wait()
            self.frontend.fail(SHUT_DOWN)
            if waiting := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(waiting, timeout=1)  # so that they end with that error, and not by cancellation

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(run())
