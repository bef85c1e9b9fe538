"""Collects the outputs of one API call's requests, for the coroutine that waits on them."""

import asyncio
from collections.abc import AsyncIterator

from headrace.contract.messages import Finish
from headrace.errors import RequestError
from headrace.frontend.output_processor import RequestState


class OutputCollector:
    def __init__(self, completions: list[RequestState]) -> None:
        self.completions = completions
        self._unfinished = len(completions)
        # An ordered set. However slowly the consumer reads, its updates merge here and do not pile up.
        self._changed: dict[RequestState, None] = {}
        self._unchecked: list[RequestState] = []  # finished, but held back until their schema check
        self._error: Exception | None = None
        self._loop = asyncio.get_running_loop()
        self._updated = self._loop.create_future()  # done while updates wait; cheaper per token than an Event

    def notify(self, completion: RequestState) -> None:
        if completion.needs_check:
            self._changed.pop(completion, None)
            self._unchecked.append(completion)
        else:
            self._changed[completion] = None
            if finish := completion.finish:
                self._unfinished -= 1
                if finish.status is not None:
                    self.fail(RequestError(finish.message or "", finish.status))
        self._wake()

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._wake()

    async def updates(self) -> AsyncIterator[list[RequestState]]:
        """The completions that have changed. Handle them all before any await, or they may change again."""
        for check in dict.fromkeys(each.check for each in self.completions):
            if check is not None and not self._error:
                await check(None)  # a schema that no validator takes is refused before anything is sent
        while self._unfinished or self._changed or self._error:
            await self._updated
            if self._unchecked and not self._error:
                await self._check(self._unchecked.pop(0))
            self._updated = self._loop.create_future()
            if self._unchecked:
                self._wake()
            if self._error:
                raise self._error
            changed, self._changed = self._changed, {}
            yield list(changed)

    async def _check(self, completion: RequestState) -> None:
        assert completion.check is not None
        try:
            await completion.check(completion.answer)
        except RequestError as error:
            completion.finish = Finish("abort", str(error), error.status)
            raise
        self._changed[completion] = None
        self._unfinished -= 1

    def _wake(self) -> None:
        if not self._updated.done():
            self._updated.set_result(None)
