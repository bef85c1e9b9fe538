"""Sandbox subprocesses, for native code that runs on a caller's input.

Such code cannot be interrupted, and an unlucky input can overflow the stack, take all memory or run for minutes. A
sandbox has a small stack and limits on memory and CPU time, and its death harms nothing else.
"""

import resource
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from headrace.errors import RequestError
from headrace.processes.child import ChildProcess, ParentProcess

STACK_BYTES = 2 << 20  # no thread that repeats the work outside a sandbox has less
ATTEMPTS = 2
OVERFLOWS = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT)  # how native code dies when out of stack or memory


class OutOfTimeError(Exception):
    """The call used up its CPU time."""


class TooLargeError(Exception):
    """The call overflowed the stack or the memory on every attempt."""


class SandboxPool:
    """One sandbox for each thread that calls at once. Each runs `module`, which calls `serve`."""

    def __init__(self, module: str, setting: Any = None) -> None:
        """`setting`, if given, is the first message to each sandbox."""
        self._module = module
        self._setting = setting
        self._lock = threading.Lock()
        self._all: set[ChildProcess] = set()
        self._idle: list[ChildProcess] = []
        self._closed = False

    def prepare(self) -> None:
        """Starts a sandbox ahead of the first call."""
        self._release(self._take())

    def ask(self, question: Any, seconds: float) -> Any:
        """Runs a call. A sandbox that dies may have been killed from outside, so the call is retried in another."""
        statuses = []
        for _ in range(ATTEMPTS):
            sandbox = self._take()
            try:
                sandbox.send((question, seconds))
                return sandbox.receive()
            except EOFError:
                statuses.append(sandbox.process.wait())
            finally:
                self._release(sandbox)
            if statuses[-1] == -signal.SIGPROF:
                raise OutOfTimeError
        if all(status in OVERFLOWS for status in statuses):
            raise TooLargeError
        raise RequestError(f"its sandbox process ended with status {statuses[-1]}. Try again.", 503)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for sandbox in self._all:
                sandbox.close()

    def _take(self) -> ChildProcess:
        with self._lock:
            if self._closed:
                raise RequestError("the engine has been shut down.", 503)
            while self._idle:
                if (sandbox := self._idle.pop()).process.poll() is None:
                    return sandbox
                sandbox.close()
                self._all.remove(sandbox)
            try:
                sandbox = ChildProcess(self._module, quiet=True)
            except OSError as error:
                raise RequestError(f"its sandbox process did not start: {error}", 503) from error
            self._all.add(sandbox)
        if self._setting is not None:
            sandbox.send(self._setting)
        return sandbox

    def _release(self, sandbox: ChildProcess) -> None:
        with self._lock:
            self._idle.append(sandbox)


def serve(parent: ParentProcess, answer: Callable[[Any], Any], question_type: Any, memory_bytes: int) -> None:
    for limit, size in ((resource.RLIMIT_DATA, memory_bytes), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError):  # a lower limit is in force already
            resource.setrlimit(limit, (size, size))
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread, suppress(EOFError):
        while True:
            question, seconds = parent.receive(tuple[question_type, float])
            signal.setitimer(signal.ITIMER_PROF, seconds)  # CPU time, so that load on the node does not count
            reply = thread.submit(answer, question).result()
            signal.setitimer(signal.ITIMER_PROF, 0)
            parent.send(reply)
