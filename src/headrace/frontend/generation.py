"""The completions of one call, for the coroutine that waits on them."""

import asyncio
from collections.abc import AsyncIterator

from headrace.contract.errors import RequestError
from headrace.frontend.completion import Completion


class Generation:
    def __init__(self, completions: list[Completion]) -> None:
        self.completions = completions
        self._unfinished = len(completions)
        # A set, in order. However slowly the consumer reads, its updates merge here and do not pile up.
        self._changed: dict[Completion, None] = {}
        self._error: Exception | None = None
        self._loop = asyncio.get_running_loop()
        self._news = self._loop.create_future()  # done while there is news; lighter than an Event, once a token

    def notify(self, completion: Completion) -> None:
        self._changed[completion] = None
        if finish := completion.finish:
            self._unfinished -= 1
            if finish.status is not None:
                self.fail(RequestError(finish.message or "", finish.status))
        self._wake()

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._wake()

    async def updates(self) -> AsyncIterator[list[Completion]]:
        """The completions that have changed. Deal with all of them before awaiting anything, or they may move on."""
        while self._unfinished or self._changed or self._error:
            await self._news
            self._news = self._loop.create_future()
            if self._error:
                raise self._error
            changed, self._changed = self._changed, {}
            yield list(changed)

    def _wake(self) -> None:
        if not self._news.done():
            self._news.set_result(None)
