"""Helper processes, for native code that runs on a caller's input.

Such code cannot be interrupted, and an unlucky input can overflow the stack, take all memory or run for minutes. A
helper has a small stack and limits of memory and processor time, and its death harms no one. It ends when its input
does, so it cannot outlive its parent.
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

STACK_BYTES = 2 << 20  # no thread that repeats the work outside a helper has less
ATTEMPTS = 2
OVERFLOWS = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT)  # how native code ends for want of stack or memory


class OutOfTimeError(Exception):
    """The question took more processor time than it had."""


class TooLargeError(Exception):
    """The question overflowed the stack or the memory of one helper after another."""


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
    """As many as there are threads that ask at once. Each runs `module`, which calls `serve`."""

    def __init__(self, module: str, setting: Any = None) -> None:
        """A `setting` is the first line of each helper's input."""
        self._module = module
        self._setting = setting
        self._lock = threading.Lock()
        self._all: set[Sandbox] = set()
        self._idle: list[Sandbox] = []
        self._closed = False

    def prepare(self) -> None:
        """Has one start ahead of the first question."""
        self._give_back(self._take())

    def ask(self, question: Any, seconds: float) -> Any:
        """A helper that dies may have been killed, which says nothing of the question, so another one is asked."""
        statuses = []
        for _ in range(ATTEMPTS):
            helper = self._take()
            assert helper.process.stdout
            try:
                helper.tell((question, seconds))
                if (line := helper.process.stdout.readline()).endswith(b"\n"):
                    return msgspec.json.decode(line)
                statuses.append(helper.process.wait())
            finally:
                self._give_back(helper)
            if statuses[-1] == -signal.SIGPROF:
                raise OutOfTimeError
        if all(status in OVERFLOWS for status in statuses):
            raise TooLargeError
        raise RequestError(f"its helper process ended with status {statuses[-1]}. Try again.", 503)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for helper in self._all:
                helper.close()

    def _take(self) -> Sandbox:
        with self._lock:
            if self._closed:
                raise RequestError("the engine has been shut down.", 503)
            while self._idle:
                if (helper := self._idle.pop()).process.poll() is None:
                    return helper
                helper.close()
                self._all.remove(helper)
            try:
                self._all.add(helper := Sandbox(self._module))
            except OSError as error:
                raise RequestError(f"its helper process did not start: {error}", 503) from error
        if self._setting is not None:
            helper.tell(self._setting)
        return helper

    def _give_back(self, helper: Sandbox) -> None:
        with self._lock:
            self._idle.append(helper)


def serve(answer: Callable[[Any], Any], question_type: Any, memory_bytes: int) -> None:
    for limit, size in ((resource.RLIMIT_DATA, memory_bytes), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError):  # a lower limit is in force already
            resource.setrlimit(limit, (size, size))
    threading.stack_size(STACK_BYTES)
    decoder = msgspec.json.Decoder(tuple[question_type, float])
    with ThreadPoolExecutor(1) as thread:
        for line in sys.stdin.buffer:
            question, seconds = decoder.decode(line)
            signal.setitimer(signal.ITIMER_PROF, seconds)  # not the wall's clock, or a busy machine would decide
            reply = thread.submit(answer, question).result()
            signal.setitimer(signal.ITIMER_PROF, 0)
            sys.stdout.buffer.write(msgspec.json.encode(reply) + b"\n")
            sys.stdout.buffer.flush()
