"""Holds back requests that are not ready to be scheduled, because their grammar is still compiling."""

from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from headrace.contract.messages import Submit
from headrace.grammar import GrammarCompiler, Matcher


class Gate:
    def __init__(self, compiler: GrammarCompiler) -> None:
        self._compiler = compiler
        self._held: dict[Future[Any], dict[int, Submit]] = {}  # by what they wait for, then by id

    def __bool__(self) -> bool:
        return bool(self._held)

    def hold(self, submit: Submit) -> None:
        assert submit.constraint is not None
        self._held.setdefault(self._compiler.start(submit.constraint), {})[submit.id] = submit

    def drop(self, request_id: int) -> bool:
        for compiling, submits in self._held.items():
            if submits.pop(request_id, None):
                if not submits:
                    compiling.cancel()
                    del self._held[compiling]
                return True
        return False

    def release(self) -> Iterator[tuple[Submit, Matcher | BaseException]]:
        """The requests whose wait is over, each with its matcher or with why it has none."""
        for done in [compiling for compiling in self._held if compiling.done()]:
            for submit in self._held.pop(done).values():
                yield submit, done.exception() or self._compiler.matcher(done.result(), submit.sampling.stop_ids)

    def close(self) -> None:
        self._compiler.close()
