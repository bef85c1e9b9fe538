"""Sandbox subprocesses, for native code that runs on a caller's input.

Such code cannot be interrupted, and an unlucky input can overflow the stack, take all memory or run for minutes. A
sandbox has a small stack and limits on memory and CPU time, and its death harms nothing else. It exits when its stdin
closes, so it cannot outlive its parent.
"""

import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import msgspec

from headrace.contract.child_process import python_module
from headrace.errors import RequestError

STACK_BYTES = 2 << 20  # no thread that repeats the work outside a sandbox has less
ATTEMPTS = 2
OVERFLOWS = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT)  # how native code dies when out of stack or memory


class OutOfTimeError(Exception):
    """The call used up its CPU time."""


class TooLargeError(Exception):
    """The call overflowed the stack or the memory on every attempt."""


class Sandbox:
    def __init__(self, module: str) -> None:
        arguments, environment = python_module(module)
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(arguments, env=environment, start_new_session=True, **pipes)

    def tell(self, message: Any) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError):
            self.process.stdin.write(msgspec.json.encode(message) + b"\n")
            self.process.stdin.flush()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        for pipe in (self.process.stdin, self.process.stdout):
            with suppress(BrokenPipeError):
                assert pipe
                pipe.close()


class SandboxPool:
    """One sandbox for each thread that calls at once. Each runs `module`, which calls `serve`."""

    def __init__(self, module: str, setting: Any = None) -> None:
        """`setting`, if given, is sent as the first line of each sandbox's input."""
        self._module = module
        self._setting = setting
        self._lock = threading.Lock()
        self._all: set[Sandbox] = set()
        self._idle: list[Sandbox] = []
        self._closed = False

    def prepare(self) -> None:
        """Starts a sandbox ahead of the first call."""
        self._release(self._take())

    def ask(self, question: Any, seconds: float) -> Any:
        """Runs a call. A sandbox that dies may have been killed from outside, so the call is retried in another."""
        statuses = []
        for _ in range(ATTEMPTS):
            sandbox = self._take()
            assert sandbox.process.stdout
            try:
                sandbox.tell((question, seconds))
                if (line := sandbox.process.stdout.readline()).endswith(b"\n"):
                    return msgspec.json.decode(line)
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

    def _take(self) -> Sandbox:
        with self._lock:
            if self._closed:
                raise RequestError("the engine has been shut down.", 503)
            while self._idle:
                if (sandbox := self._idle.pop()).process.poll() is None:
                    return sandbox
                sandbox.close()
                self._all.remove(sandbox)
            try:
                self._all.add(sandbox := Sandbox(self._module))
            except OSError as error:
                raise RequestError(f"its sandbox process did not start: {error}", 503) from error
        if self._setting is not None:
            sandbox.tell(self._setting)
        return sandbox

    def _release(self, sandbox: Sandbox) -> None:
        with self._lock:
            self._idle.append(sandbox)


def serve(answer: Callable[[Any], Any], question_type: Any, memory_bytes: int) -> None:
    for limit, size in ((resource.RLIMIT_DATA, memory_bytes), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError):  # a lower limit is in force already
            resource.setrlimit(limit, (size, size))
    threading.stack_size(STACK_BYTES)
    decoder = msgspec.json.Decoder(tuple[question_type, float])
    with ThreadPoolExecutor(1) as thread:
        for line in sys.stdin.buffer:
            question, seconds = decoder.decode(line)
            signal.setitimer(signal.ITIMER_PROF, seconds)  # CPU time, so that load on the node does not count
            reply = thread.submit(answer, question).result()
            signal.setitimer(signal.ITIMER_PROF, 0)
            sys.stdout.buffer.write(msgspec.json.encode(reply) + b"\n")
            sys.stdout.buffer.flush()
