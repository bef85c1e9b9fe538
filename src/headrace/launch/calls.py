"""One call of `Engine`. It is checked and tokenised on the caller's thread, and then runs on the front end's."""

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
# Keywords of SGLang's `Engine` that change no result: they route or trace a call, or qualify a refused one.
HINTS = frozenset({
    "session_id", "routing_key", "disagg_prefill_dp_rank", "kv_hints", "mm_hashes", "mm_content_hashes",
    "external_trace_header", "mm_routing_labels", "sampling_logprobs_mode", "embed_override_token_id",
})  # fmt: skip

Reply = dict[str, Any]
Body = TypeVar("Body", bound=Fields)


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


def parse_call(kind: type[Body], named: dict[str, Any], others: dict[str, Any]) -> Body:
    """Unlike a body over HTTP, a call has no unknown keywords."""
    known = (kind.model_fields.keys() - named.keys()).union(kind.unsupported, kind.accepts_only, HINTS)
    if unknown := others.keys() - known:
        raise RequestError(f"{min(unknown)}: there is no such argument")
    return parse(kind, named | others)


class GenerateCall:
    def __init__(
        self, frontend: AsyncEngine, prompt: Any, sampling_params: Any, input_ids: Any, fields: dict[str, Any]
    ) -> None:
        named = {"text": prompt, "sampling_params": sampling_params, "input_ids": _plain(input_ids)}
        body = parse_call(GenerateRequest, named, fields)
        self.streams = body.stream
        self._frontend = frontend
        self._replies = GenerateOutputBuilder(body, frontend.flags, frontend.text)
        self._jobs: list[ChildRequest] = frontend.input_processor.jobs(body.requests(), bounded=False)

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


class EncodeCall:
    def __init__(self, frontend: AsyncEngine, prompt: Any, images: Any, input_ids: Any, fields: dict[str, Any]) -> None:
        named = {"text": prompt, "image_data": images, "input_ids": _plain(input_ids)}
        self._frontend = frontend
        self._body = parse_call(EncodeRequest, named, fields)
        self._jobs = self._body.own_jobs(frontend, bounded=False)

    async def run(self, as_array: bool) -> Any:
        frontend, body = self._frontend, self._body
        results: Any
        if as_array:
            results = np.require(body.vectors(frontend, await frontend.complete(self._jobs)), requirements="W")
        else:  # making Python's floats takes as long as a GPU does to compute them, so that is done meanwhile
            values: dict[RequestState, list[float]] = {}
            with frontend.generate(self._jobs) as generation:
                async for finished in generation.updates():
                    values.update(zip(finished, body.vectors(frontend, finished).tolist(), strict=True))
            results = native_replies([values[each] for each in generation.completions], generation.completions)
        return results if is_batch(body.given) else results[0]


def _progress_bar() -> Progress:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=Console(stderr=True), refresh_per_second=2, redirect_stdout=False)
