"""Holds back requests that are not ready to be scheduled, because their grammar is still compiling."""

import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple

from headrace.contract.messages import Submit
from headrace.grammar import GrammarCompiler, GrammarError, Matcher

DEADLINE_SECONDS = 30.0


class Held(NamedTuple):
    submit: Submit
    matcher: Future[Matcher]
    deadline: float


class Gate:
    def __init__(self, compiler: GrammarCompiler) -> None:
        self._compiler = compiler
        self._held: dict[int, Held] = {}

    def __len__(self) -> int:
        return len(self._held)

    def hold(self, submit: Submit) -> None:
        assert submit.constraint is not None
        matcher = self._compiler.start(submit.constraint, submit.sampling.stop_ids)
        self._held[submit.id] = Held(submit, matcher, time.monotonic() + DEADLINE_SECONDS)

    def drop(self, request_id: int) -> bool:
        held = self._held.pop(request_id, None)
        if held is not None:
            held.matcher.cancel()
        return held is not None

    def release(self) -> Iterator[tuple[Submit, Matcher | BaseException]]:
        """The requests whose wait is over, each with its matcher or with why it has none."""
        for submit, matcher, deadline in list(self._held.values()):
            if matcher.done():
                yield submit, matcher.exception() or matcher.result()
            elif time.monotonic() > deadline:
                yield submit, GrammarError(f"it did not compile within {DEADLINE_SECONDS:.0f} seconds")
            else:
                continue
            self.drop(submit.id)

    def close(self) -> None:
        self._compiler.close()
