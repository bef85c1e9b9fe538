"""`headrace.Engine`"""

import asyncio
import time
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Iterator
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, Self, TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from headrace.contract.errors import EngineError, RequestError
from headrace.frontend import Frontend
from headrace.frontend.fields import parse
from headrace.frontend.native import GenerateBody, NativeReplies
from headrace.frontend.request import Job
from headrace.launch.flags import resolve_flags
from headrace.launch.threads import EngineThreads

PROGRESS_AFTER_SECONDS = 2.0

Reply = dict[str, Any]
Result = TypeVar("Result")


class FlushResult(NamedTuple):
    success: bool


class Engine:
    """Generates in this process. Keywords are the flags of `headrace serve`, in snake_case.

    It is ready when the constructor returns. Any thread or event loop may call it, and concurrent calls batch together.
    """

    def __init__(self, **flags: Any) -> None:
        self._threads = EngineThreads(resolve_flags(flags))
        self._frontend = self._threads.frontend
        self._close = weakref.finalize(self, self._threads.close)

    def generate(self, prompt: Any = None, sampling_params: Any = None, input_ids: Any = None, **fields: Any) -> Any:
        """Takes the fields of /generate, with `prompt` in place of `text`, and returns what that route does.

        That is a dict, or a list of them for a batch or `n` > 1. With `stream=True` it is an iterator of dicts, and
        closing it aborts the request. Bad input raises `RequestError`, which is a `ValueError`.
        """
        call = _Call(self._frontend, prompt, sampling_params, input_ids, fields)
        return self._iterate(call.stream()) if call.streams else self._wait(call.whole(show_progress=True))

    async def async_generate(
        self, prompt: Any = None, sampling_params: Any = None, input_ids: Any = None, **fields: Any
    ) -> Any:
        """As `generate`, with an async iterator for a stream. Cancelling it aborts the request."""
        call = _Call(self._frontend, prompt, sampling_params, input_ids, fields)
        if call.streams:
            return self._iterate_async(call.stream())
        return await asyncio.wrap_future(self._threads.submit(call.whole(show_progress=False)))

    def abort_request(self, rid: str = "", abort_all: bool = False) -> None:
        """Requests whose ids start with `rid` end at once, and return what they have."""

        async def abort() -> None:
            self._frontend.abort("" if abort_all else rid)

        if rid or abort_all:
            self._wait(abort())

    def flush_cache(self) -> FlushResult:
        """Empties the prefix cache, unless requests are running."""
        return FlushResult(self._wait(self._frontend.flush_cache()))

    def get_model_info(self) -> Reply:
        return self._frontend.model_info()

    def get_server_info(self) -> Reply:
        return self._wait(self._frontend.server_info())

    def shutdown(self) -> None:
        """Ends the threads and frees the weights and the cache. Calls still under way raise `EngineError`."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _wait(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        future = self._threads.submit(coroutine)
        try:
            return future.result()
        finally:
            future.cancel()  # a keyboard interrupt aborts the request

    def _iterate(self, batches: AsyncGenerator[list[Reply], None]) -> Iterator[Reply]:
        try:
            while batch := self._wait(_next_batch(batches)):
                yield from batch
        finally:
            self._abandon(batches)

    async def _iterate_async(self, batches: AsyncGenerator[list[Reply], None]) -> AsyncIterator[Reply]:
        try:
            while batch := await asyncio.wrap_future(self._threads.submit(_next_batch(batches))):
                for reply in batch:
                    yield reply
        finally:
            self._abandon(batches)

    def _abandon(self, batches: AsyncGenerator[list[Reply], None]) -> None:
        async def close() -> None:
            with suppress(RuntimeError):  # it is running, and so is being cancelled already
                await batches.aclose()

        with suppress(EngineError):
            self._threads.submit(close())


async def _next_batch(batches: AsyncIterator[list[Reply]]) -> list[Reply] | None:
    return await anext(batches, None)


class _Call:
    """Is checked and tokenised on the caller's thread, and then runs on the front end's."""

    def __init__(
        self, frontend: Frontend, prompt: Any, sampling_params: Any, input_ids: Any, fields: dict[str, Any]
    ) -> None:
        if unknown := fields.keys() - (GenerateBody.model_fields.keys() - {"text"}) - GenerateBody.unsupported:
            raise RequestError(f"{min(unknown)}: there is no such argument")
        if hasattr(input_ids, "tolist"):  # an array or a tensor
            input_ids = input_ids.tolist()
        body = parse(
            GenerateBody, {"text": prompt, "sampling_params": sampling_params, "input_ids": input_ids} | fields
        )
        self.streams = body.stream
        self._frontend = frontend
        self._replies = NativeReplies(body, frontend.flags, frontend.text)
        self._jobs: list[Job] = frontend.validator.jobs(body.requests())

    async def stream(self) -> AsyncGenerator[list[Reply], None]:
        with self._frontend.generate(self._jobs) as generation:
            async for changed in generation.updates():
                yield [self._replies.reply(completion) for completion in changed]

    async def whole(self, show_progress: bool) -> Reply | list[Reply]:
        show_progress &= len(self._jobs) > 1 and self._frontend.flags.log_level in ("debug", "info")
        show_from = time.monotonic() + PROGRESS_AFTER_SECONDS
        progress = None
        finished = 0
        with ExitStack() as stack:
            generation = stack.enter_context(self._frontend.generate(self._jobs))
            async for changed in generation.updates():
                finished += sum(completion.finish is not None for completion in changed)
                if show_progress and progress is None and time.monotonic() >= show_from:
                    progress = stack.enter_context(_progress_bar())
                    task = progress.add_task("Generating", total=len(self._jobs))
                if progress is not None:
                    progress.update(task, completed=finished)
        return self._replies.whole(generation.completions)


def _progress_bar() -> Progress:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=Console(stderr=True), refresh_per_second=2, redirect_stdout=False)
