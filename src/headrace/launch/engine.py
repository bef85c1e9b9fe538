"""`headrace.Engine`"""

import asyncio
import sys
import time
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Iterator
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import Annotated, Any, NamedTuple, Self, TypeVar

from pydantic import Field
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from headrace.contract.errors import EngineError, RequestError
from headrace.frontend import Frontend
from headrace.frontend.completion import Completion
from headrace.frontend.fields import Fields, Many, parse
from headrace.frontend.native import GenerateBody
from headrace.frontend.pooling import EncodeBody, PairsBody, is_batch, native_replies
from headrace.frontend.replies import NativeReplies
from headrace.frontend.request import Job
from headrace.frontend.scoring import ScoreBody, ScoreResult
from headrace.launch.flags import resolve_flags
from headrace.launch.threads import EngineThreads

PROGRESS_AFTER_SECONDS = 2.0

Reply = dict[str, Any]
Result = TypeVar("Result")
Body = TypeVar("Body", bound=Fields)


class FlushResult(NamedTuple):
    success: bool


class TokenizerManager:
    """The two attributes of SGLang's that evaluation harnesses read."""

    def __init__(self, frontend: Frontend) -> None:
        self.context_len = frontend.engine.context_length
        self._folder = frontend.text.start.tokenizer_folder if frontend.text.has_tokenizer else None

    @cached_property
    def tokenizer(self) -> Any:
        """transformers' own, so this alone needs that package."""
        from transformers import AutoTokenizer

        return self._folder and AutoTokenizer.from_pretrained(self._folder)


class Engine:
    """Generates in this process. Keywords are the flags of `headrace serve`, in snake_case.

    It is ready when the constructor returns. Any thread or event loop may call it, and concurrent calls batch together.
    """

    def __init__(self, **flags: Any) -> None:
        self._threads = EngineThreads(resolve_flags({"max_queued_requests": sys.maxsize} | flags))
        self._frontend = self._threads.frontend
        self.tokenizer_manager = TokenizerManager(self._frontend)
        self._close = weakref.finalize(self, self._threads.close)

    def generate(
        self,
        prompt: Any = None,
        sampling_params: Any = None,
        input_ids: Any = None,
        image_data: Any = None,
        **fields: Any,
    ) -> Any:
        """Takes the fields of /generate, with `prompt` in place of `text`, and returns what that route does.

        That is a dict, or a list of them for a batch or `n` > 1. With `stream=True` it is an iterator of dicts, and
        closing it aborts the request. Bad input raises `RequestError`, which is a `ValueError`.
        """
        call = _Call(self._frontend, prompt, sampling_params, input_ids, fields | {"image_data": image_data})
        if not call.streams:
            return self._wait(call.whole(show_progress=True))
        self._wait(_next_batch(batches := call.stream()))
        return self._iterate(batches)

    async def async_generate(
        self,
        prompt: Any = None,
        sampling_params: Any = None,
        input_ids: Any = None,
        image_data: Any = None,
        **fields: Any,
    ) -> Any:
        """As `generate`, with an async iterator for a stream. Cancelling it aborts the request."""
        prepare = partial(
            _Call, self._frontend, prompt, sampling_params, input_ids, fields | {"image_data": image_data}
        )
        call = prepare() if image_data is None and "audio_data" not in fields else await asyncio.to_thread(prepare)
        if call.streams:
            await asyncio.wrap_future(self._threads.submit(_next_batch(batches := call.stream())))
            return self._iterate_async(batches)
        return await asyncio.wrap_future(self._threads.submit(call.whole(show_progress=False)))

    def score(
        self, query: Any, items: Any, label_token_ids: Any = None, apply_softmax: bool = False,
        item_first: bool = False, temperature: float = 1.0,
    ) -> ScoreResult:  # fmt: skip
        """For each item, the probability of each label as the token after query and item. It is /v1/score."""
        fields = {"query": query, "items": items, "label_token_ids": label_token_ids, "temperature": temperature}
        body = parse(ScoreBody, fields | {"apply_softmax": apply_softmax, "item_first": item_first})
        return body.result(self._frontend, self._wait(self._frontend.complete(body.jobs(self._frontend))))

    def encode(self, prompt: Any = None, image_data: Any = None, *, input_ids: Any = None, **fields: Any) -> Any:
        """/encode: `{embedding, meta_info}`, or a list of them. A classifier gives its raw scores."""
        body = _known(EncodeBody, {"text": prompt, "image_data": image_data, "input_ids": _plain(input_ids)}, fields)
        return self._wait(_encode(self._frontend, body, body.own_jobs(self._frontend, bounded=False)))

    async def async_encode(
        self, prompt: Any = None, image_data: Any = None, *, input_ids: Any = None, **fields: Any
    ) -> Any:
        body = _known(EncodeBody, {"text": prompt, "image_data": image_data, "input_ids": _plain(input_ids)}, fields)
        jobs = await asyncio.to_thread(body.own_jobs, self._frontend, bounded=False)
        return await asyncio.wrap_future(self._threads.submit(_encode(self._frontend, body, jobs)))

    def rerank(self, prompt: Any, **fields: Any) -> list[Reply]:
        """Takes `[[query, document], …]`. As in SGLang, each reply has its score under `embedding`."""
        body = _known(_Pairs, {"prompt": prompt}, fields)
        completions = self._wait(self._frontend.complete(body.pair_jobs(self._frontend, body.prompt, bounded=False)))
        return native_replies(body.scores(self._frontend, completions), completions)

    def abort_request(self, rid: str = "", abort_all: bool = False) -> None:
        """Requests whose ids start with `rid` end at once, and return what they have."""

        async def abort() -> None:
            self._frontend.abort(rid, abort_all)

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


async def _encode(frontend: Frontend, body: EncodeBody, jobs: list[Job]) -> Reply | list[Reply]:
    """Making Python floats of the vectors takes as long as a GPU does to compute them, so that is done meanwhile."""
    values: dict[Completion, list[float]] = {}
    with frontend.generate(jobs) as generation:
        async for finished in generation.updates():
            values.update(zip(finished, body.vectors(frontend, finished).tolist(), strict=True))
    replies = native_replies([values[each] for each in generation.completions], generation.completions)
    return replies if is_batch(body.given) else replies[0]


async def _next_batch(batches: AsyncIterator[list[Reply]]) -> list[Reply] | None:
    return await anext(batches, None)


def _plain(token_ids: Any) -> Any:
    """Arrays and tensors, whole or as the items of a list, become lists and ints."""
    if hasattr(token_ids, "tolist"):
        return token_ids.tolist()
    if not isinstance(token_ids, list | tuple):
        return token_ids
    with suppress(TypeError):
        if token_ids and type(token_ids[0]) is type(sum(token_ids)) is int:  # the quickest way to see that all are
            return token_ids
    return [_plain(item) for item in token_ids]


class _Pairs(PairsBody):
    prompt: Annotated[Many[tuple[str, str]], Field(min_length=1)]


def _known(kind: type[Body], named: dict[str, Any], others: dict[str, Any]) -> Body:
    """Unlike a body over HTTP, a call has no unknown keywords."""
    if unknown := others.keys() - (kind.model_fields.keys() - named.keys()) - kind.unsupported:
        raise RequestError(f"{min(unknown)}: there is no such argument")
    return parse(kind, named | others)


class _Call:
    """Is checked and tokenised on the caller's thread, and then runs on the front end's."""

    def __init__(
        self, frontend: Frontend, prompt: Any, sampling_params: Any, input_ids: Any, fields: dict[str, Any]
    ) -> None:
        named = {"text": prompt, "sampling_params": sampling_params, "input_ids": _plain(input_ids)}
        body = _known(GenerateBody, named, fields)
        self.streams = body.stream
        self._frontend = frontend
        self._replies = NativeReplies(body, frontend.flags, frontend.text)
        self._jobs: list[Job] = frontend.validator.jobs(body.requests(), bounded=False)

    async def stream(self) -> AsyncGenerator[list[Reply], None]:
        """Yields once, and nothing, as soon as the requests are submitted. If it is dropped, its loop closes it."""
        with self._frontend.generate(self._jobs) as generation:
            yield []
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
