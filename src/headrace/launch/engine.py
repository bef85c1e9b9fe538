"""`headrace.Engine`: the offline engine, with the API of SGLang's `Engine`."""

import asyncio
import os
import sys
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Annotated, Any, NamedTuple, Self, TypeVar

from pydantic import Field

from headrace.contract import control
from headrace.errors import EngineError, RequestError
from headrace.frontend import AsyncEngine, status
from headrace.frontend.lora_registry import LoRAResult
from headrace.frontend.pooling.embed import PairsRequest, native_replies
from headrace.frontend.pooling.score import ScoreRequest, ScoreResult
from headrace.frontend.protocol.control import body_for
from headrace.frontend.protocol.fields import Many, parse
from headrace.launch.args.resolve import resolve_flags
from headrace.launch.calls import EncodeCall, GenerateCall, Reply, parse_call
from headrace.launch.inproc_client import EngineThreads

# As a library, the engine queues any number of prompts and logs no throughput to the caller's terminal.
LIBRARY_DEFAULTS = {"max_queued_requests": sys.maxsize, "decode_log_interval": 0}

Result = TypeVar("Result")


class FlushResult(NamedTuple):
    success: bool


class TokenizerManager:
    """The two attributes of SGLang's `TokenizerManager` that evaluation harnesses read."""

    def __init__(self, async_engine: AsyncEngine) -> None:
        self.context_len = async_engine.engine.context_length
        self._folder = async_engine.bundle.engine_config.tokenizer_folder if async_engine.bundle.has_tokenizer else None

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
        self._threads = EngineThreads(resolve_flags(LIBRARY_DEFAULTS | flags))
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
        call = GenerateCall(self._frontend, prompt, sampling_params, input_ids, fields | {"image_data": image_data})
        if not call.streams:
            return self._wait(call.run(show_progress=True))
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
            GenerateCall, self._frontend, prompt, sampling_params, input_ids, fields | {"image_data": image_data}
        )
        call = prepare() if image_data is None and "audio_data" not in fields else await asyncio.to_thread(prepare)
        if call.streams:
            await asyncio.wrap_future(self._threads.submit(_next_batch(batches := call.stream())))
            return self._iterate_async(batches)
        return await asyncio.wrap_future(self._threads.submit(call.run(show_progress=False)))

    def score(
        self, query: Any, items: Any, label_token_ids: Any = None, apply_softmax: bool = False,
        item_first: bool = False, temperature: float = 1.0, lora_path: str | None = None, **fields: Any,
    ) -> ScoreResult:  # fmt: skip
        """For each item, the probability of each label as the token after query and item. It is /v1/score."""
        named = {"query": query, "items": items, "label_token_ids": label_token_ids, "temperature": temperature}
        named |= {"apply_softmax": apply_softmax, "item_first": item_first, "lora_path": lora_path}
        body = parse_call(ScoreRequest, named, fields)
        return body.result(self._frontend, self._wait(self._frontend.complete(body.child_requests(self._frontend))))

    def encode(
        self, prompt: Any = None, image_data: Any = None, *, input_ids: Any = None, convert_to_numpy: bool = False,
        **fields: Any,
    ) -> Any:  # fmt: skip
        """/encode: `{embedding, meta_info}`, or a list of them. A classifier gives its raw scores.

        With `convert_to_numpy` it is just the vectors, as one array of float32, which is much quicker for many.
        """
        return self._wait(EncodeCall(self._frontend, prompt, image_data, input_ids, fields).run(convert_to_numpy))

    async def async_encode(
        self, prompt: Any = None, image_data: Any = None, *, input_ids: Any = None, convert_to_numpy: bool = False,
        **fields: Any,
    ) -> Any:  # fmt: skip
        call = await asyncio.to_thread(EncodeCall, self._frontend, prompt, image_data, input_ids, fields)
        return await asyncio.wrap_future(self._threads.submit(call.run(convert_to_numpy)))

    def rerank(self, prompt: Any, **fields: Any) -> list[Reply]:
        """Takes `[[query, document], …]`. As in SGLang, each reply has its score under `embedding`."""
        body = parse_call(_Pairs, {"prompt": prompt}, fields)
        states = self._wait(self._frontend.complete(body.pair_requests(self._frontend, body.prompt, bounded=False)))
        return native_replies(body.scores(self._frontend, states), states)

    def abort_request(self, rid: str = "", abort_all: bool = False) -> None:
        """Requests whose ids start with `rid` end at once, and return what they have."""

        async def abort() -> None:
            self._frontend.abort(rid, abort_all)

        self._wait(abort())

    def flush_cache(self) -> FlushResult:
        """Empties the prefix cache, unless requests are running."""
        return FlushResult(self._wait(self._frontend.control.run(control.FlushCache())))

    def load_lora_adapter(self, lora_name: str, lora_path: str | os.PathLike[str], pinned: bool = False) -> LoRAResult:
        """From a folder that PEFT saved, or an id on the Hub. An error is in the result, and is not raised."""
        named = {"lora_name": lora_name, "lora_path": os.fspath(lora_path), "pinned": pinned}
        return self._wait(self._frontend.adapters.change(parse(body_for(control.LoadLoRARequest), named).call()))

    def unload_lora_adapter(self, lora_name: str) -> LoRAResult:
        """Requests in flight keep the adapter until they finish."""
        named = {"lora_name": lora_name}
        return self._wait(self._frontend.adapters.change(parse(body_for(control.UnloadLoRARequest), named).call()))

    def update_weights_from_disk(
        self, model_path: Any, load_format: str | None = None, **fields: Any
    ) -> tuple[bool, str, int]:
        """Whether it succeeded, a message, and how many requests were paused. Running ones finish first."""
        named = {"model_path": os.fspath(model_path), "load_format": load_format}
        try:
            reply = self._control(control.UpdateFromDisk, named, fields)
        except RequestError as error:
            return False, str(error), 0
        return True, reply["message"], reply["num_paused_requests"]

    def update_weights_from_tensor(
        self, named_tensors: Iterable[tuple[str, Any]] | Mapping[str, Any], load_format: str | None = None,
        flush_cache: bool = True, **fields: Any,
    ) -> tuple[bool, str]:  # fmt: skip
        """Copies any of the model's tensors, named as in its checkpoint or as transformers has them in memory."""
        pairs = list(named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors)
        named = {"named_tensors": pairs, "load_format": load_format, "flush_cache": flush_cache}
        return self._try_control(control.UpdateFromTensors, named, fields)

    def update_weights_from_distributed(
        self, names: Any, dtypes: Any, shapes: Any, group_name: str = control.GROUP, **fields: Any
    ) -> tuple[bool, str]:
        """Receives one broadcast from the group's rank 0 for each name, in order."""
        named = {"names": list(names), "dtypes": list(map(str, dtypes)), "shapes": list(map(list, shapes))}
        return self._try_control(control.UpdateFromGroup, named | {"group_name": group_name}, fields)

    def init_weights_update_group(
        self, master_address: str, master_port: int, rank_offset: int, world_size: int,
        group_name: str = control.GROUP, backend: str = "nccl",
    ) -> tuple[bool, str]:  # fmt: skip
        """Returns once all ranks have joined. The engine's is `rank_offset`."""
        address = {"master_address": master_address, "master_port": master_port, "rank_offset": rank_offset}
        group = {"world_size": world_size, "group_name": group_name, "backend": backend}
        return self._try_control(control.InitGroup, address | group)

    def destroy_weights_update_group(self, group_name: str = control.GROUP) -> tuple[bool, str]:
        return self._try_control(control.DestroyGroup, {"group_name": group_name})

    def begin_weight_update(self) -> tuple[bool, str]:
        """Running requests finish, and new ones wait for `end_weight_update`, so none sees half of the new weights."""
        return self._try_control(control.BeginUpdate, {})

    def end_weight_update(self) -> tuple[bool, str]:
        return self._try_control(control.EndUpdate, {})

    def update_weight_version(self, new_version: str, abort_all_requests: bool = True) -> tuple[bool, str]:
        named = {"new_version": new_version, "abort_all_requests": abort_all_requests}
        return self._try_control(control.UpdateVersion, named)

    def pause_generation(self, mode: str = "abort") -> None:
        """Requests end with what they have (abort), free their KV pages (retract) or keep them (in_place)."""
        self._control(control.PauseGeneration, {"mode": mode})

    def continue_generation(self) -> None:
        self._control(control.ContinueGeneration, {})

    def release_memory_occupation(self, tags: Iterable[str] | None = None) -> None:
        """Of kv_cache, weights and cuda_graph; by default all. Weights are lost without `enable_weights_cpu_backup`."""
        self._control(control.ReleaseMemory, {"tags": tags})

    def resume_memory_occupation(self, tags: Iterable[str] | None = None) -> None:
        self._control(control.ResumeMemory, {"tags": tags})

    def start_profile(self, **fields: Any) -> None:
        """Takes the fields of /start_profile."""
        if self._frontend.flags.dp_size > 1:
            raise RequestError("A process has one profiler, so replicas can be profiled only under `headrace serve`.")
        self._control(control.StartProfile, {}, fields)

    def stop_profile(self) -> None:
        self._control(control.StopProfile, {})

    def get_model_info(self) -> Reply:
        return status.model_info(self._frontend)

    def get_server_info(self) -> Reply:
        return self._wait(status.server_info(self._frontend))

    def shutdown(self) -> None:
        """Ends the threads and frees the weights and the cache. Calls still under way raise `EngineError`."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _control(self, kind: type[control.ControlCall[Any]], named: Reply, others: Reply | None = None) -> Reply:
        return self._wait(parse_call(body_for(kind), named, others or {}).run(self._frontend.control))

    def _try_control(
        self, kind: type[control.ControlCall[Any]], named: Reply, others: Reply | None = None
    ) -> tuple[bool, str]:
        """SGLang's callers expect an error to be returned, not raised."""
        try:
            return True, self._control(kind, named, others)["message"]
        except RequestError as error:
            return False, str(error)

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
            self._close_stream(batches)

    async def _iterate_async(self, batches: AsyncGenerator[list[Reply], None]) -> AsyncIterator[Reply]:
        try:
            while batch := await asyncio.wrap_future(self._threads.submit(_next_batch(batches))):
                for reply in batch:
                    yield reply
        finally:
            self._close_stream(batches)

    def _close_stream(self, batches: AsyncGenerator[list[Reply], None]) -> None:
        async def close() -> None:
            with suppress(RuntimeError):  # it is running, and so is being cancelled already
                await batches.aclose()

        with suppress(EngineError):
            self._threads.submit(close())


async def _next_batch(batches: AsyncIterator[list[Reply]]) -> list[Reply] | None:
    return await anext(batches, None)


class _Pairs(PairsRequest):
    prompt: Annotated[Many[tuple[str, str]], Field(min_length=1)]
