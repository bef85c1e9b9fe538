"""`Engine.generate` and `encode` calls: tokenised on the caller's thread, then run on `AsyncEngine`'s event loop."""

import time
from collections.abc import AsyncGenerator
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from headrace.errors import RequestError
from headrace.frontend import AsyncEngine
from headrace.frontend.output_processor import RequestState
from headrace.frontend.pooling.embed import EncodeRequest, is_batch, native_replies
from headrace.frontend.protocol.fields import Fields, parse
from headrace.frontend.protocol.generate import GenerateRequest
from headrace.frontend.protocol.generate_output import GenerateOutputBuilder
from headrace.frontend.request import ChildRequest

PROGRESS_AFTER_SECONDS = 2.0
# Keywords of SGLang's `Engine` that change no result: they route or trace a call, or qualify an unsupported one.
IGNORED_KEYWORDS = frozenset({
    "session_id", "routing_key", "disagg_prefill_dp_rank", "kv_hints", "mm_hashes", "mm_content_hashes",
    "external_trace_header", "mm_routing_labels", "sampling_logprobs_mode", "embed_override_token_id",
})  # fmt: skip

Reply = dict[str, Any]
Body = TypeVar("Body", bound=Fields)


def _to_lists(token_ids: Any) -> Any:
    """Arrays and tensors, whole or as the items of a list, become lists and ints."""
    if hasattr(token_ids, "tolist"):
        return token_ids.tolist()
    if not isinstance(token_ids, list | tuple):
        return token_ids
    with suppress(TypeError):
        if token_ids and type(token_ids[0]) is type(sum(token_ids)) is int:  # the quickest way to see that all are
            return token_ids
    return [_to_lists(item) for item in token_ids]


def parse_call(kind: type[Body], named: dict[str, Any], others: dict[str, Any]) -> Body:
    """Unlike an HTTP body, a Python call may not have unknown keywords."""
    known = (kind.model_fields.keys() - named.keys()).union(kind.unsupported, kind.accepts_only, IGNORED_KEYWORDS)
    if unknown := others.keys() - known:
        raise RequestError(f"{min(unknown)}: there is no such argument")
    return parse(kind, named | others)


class GenerateCall:
    def __init__(
        self, async_engine: AsyncEngine, prompt: Any, sampling_params: Any, input_ids: Any, fields: dict[str, Any]
    ) -> None:
        named = {"text": prompt, "sampling_params": sampling_params, "input_ids": _to_lists(input_ids)}
        body = parse_call(GenerateRequest, named, fields)
        self.streams = body.stream
        self._async_engine = async_engine
        self._output_builder = GenerateOutputBuilder(body, async_engine.flags, async_engine.bundle)
        self._requests: list[ChildRequest] = async_engine.input_processor.process_inputs(body.requests(), bounded=False)

    async def stream(self) -> AsyncGenerator[list[Reply], None]:
        """Yields an empty list as soon as the requests are submitted. If it is dropped, its event loop closes it."""
        with self._async_engine.generate(self._requests) as collector:
            yield []
            async for changed in collector.updates():
                yield [self._output_builder.reply(state) for state in changed]

    async def run(self, show_progress: bool) -> Reply | list[Reply]:
        show_progress &= len(self._requests) > 1 and self._async_engine.flags.log_level in ("debug", "info")
        show_from = time.monotonic() + PROGRESS_AFTER_SECONDS
        progress = None
        finished = 0
        with ExitStack() as stack:
            collector = stack.enter_context(self._async_engine.generate(self._requests))
            async for changed in collector.updates():
                finished += sum(state.finish is not None for state in changed)
                if show_progress and progress is None and time.monotonic() >= show_from:
                    progress = stack.enter_context(_progress_bar())
                    task = progress.add_task("Generating", total=len(self._requests))
                if progress is not None:
                    progress.update(task, completed=finished)
        return self._output_builder.whole(collector.completions)


class EncodeCall:
    def __init__(
        self, async_engine: AsyncEngine, prompt: Any, images: Any, input_ids: Any, fields: dict[str, Any]
    ) -> None:
        named = {"text": prompt, "image_data": images, "input_ids": _to_lists(input_ids)}
        self._async_engine = async_engine
        self._body = parse_call(EncodeRequest, named, fields)
        self._requests = self._body.child_requests(async_engine, bounded=False)

    async def run(self, as_array: bool) -> Any:
        async_engine, body = self._async_engine, self._body
        results: Any
        if as_array:
            results = np.require(
                body.vectors(async_engine, await async_engine.complete(self._requests)), requirements="W"
            )
        else:  # making Python's floats takes as long as a GPU does to compute them, so that is done meanwhile
            values: dict[RequestState, list[float]] = {}
            with async_engine.generate(self._requests) as collector:
                async for finished in collector.updates():
                    values.update(zip(finished, body.vectors(async_engine, finished).tolist(), strict=True))
            results = native_replies([values[each] for each in collector.completions], collector.completions)
        return results if is_batch(body.given) else results[0]


def _progress_bar() -> Progress:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=Console(stderr=True), refresh_per_second=2, redirect_stdout=False)
