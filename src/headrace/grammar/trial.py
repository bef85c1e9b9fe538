"""Tries each new grammar in a helper process first.

Compiling is native code that cannot be interrupted, and an unlucky grammar can overflow the stack, take all memory or
run for minutes. The helper has a small stack, a memory limit and an alarm, and its death harms no one.
"""

import json
import signal
import subprocess
from contextlib import suppress
from typing import Any

import msgspec

from headrace.contract.children import python_module
from headrace.contract.sampling import Constraint
from headrace.grammar.source import GrammarError, Vocabulary

DEADLINE_SECONDS = 10.0


class Helper:
    def __init__(self, vocabulary: Vocabulary) -> None:
        arguments, environment = python_module("headrace.grammar")
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(arguments, env=environment, start_new_session=True, **pipes)
        self._tell(vocabulary)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def check(self, constraint: Constraint) -> str:
        """Returns the grammar in llguidance's own format."""
        assert self._process.stdout
        self._tell((constraint, DEADLINE_SECONDS))
        if line := self._process.stdout.readline():
            compiles, text = json.loads(line)
            if compiles:
                return str(text)
            raise GrammarError(text)
        if self._process.wait() == -signal.SIGALRM:
            raise GrammarError(f"it did not compile within {DEADLINE_SECONDS:g} seconds")
        raise GrammarError("it is too large or too deeply nested to compile")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in (self._process.stdin, self._process.stdout):
            with suppress(BrokenPipeError):
                assert pipe
                pipe.close()

    def _tell(self, message: Any) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(msgspec.json.encode(message) + b"\n")
            self._process.stdin.flush()
