"""Loads and unloads LoRA adapters on every rank, on a background thread."""

import logging
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from msgspec import Struct

from headrace.config.lora import LoRAAdapter, LoRARef, initial_loras
from headrace.contract.control import LoadLoRARequest, UnloadLoRARequest
from headrace.contract.messages import EngineConfig
from headrace.distributed import RpcClient
from headrace.engine.control import Handler
from headrace.errors import RequestError, StartupError
from headrace.launch.download import locate_lora
from headrace.models.lora.buffers import LoRACapacity, ModelLoRABuffers, PackedLoRA
from headrace.models.lora.peft import PeftReader, PeftWeights
from headrace.runner.build import uses_transformers_backend
from headrace.scheduler.lora_slots import LoRASlots

DEFAULT_RANK = 16

logger = logging.getLogger(__name__)


class WorkerLoadLoRA(Struct):
    """An RPC that makes a worker read an adapter. It returns the adapter's digest."""

    load_id: int
    path: str


class WorkerUnloadLoRA(Struct):
    load_id: int


class LoRALoader:
    """Reads the --lora-paths adapters first, since they determine the size of the model's LoRA buffers."""

    _buffers: ModelLoRABuffers  # these are set once the model is built
    _slots: LoRASlots
    _rpc: RpcClient

    def __init__(self, engine_config: EngineConfig, config: dict[str, Any]) -> None:
        flags = self._flags = engine_config.flags
        if uses_transformers_backend(flags, config):
            raise StartupError("LoRA needs a native model family, and this model runs on the Transformers backend.")
        self.paths: dict[str, str] = {}
        self._reader = PeftReader(
            Path(engine_config.model_folder), config, engine_config.pooling, flags.load_format != "dummy"
        )
        self._thread = ThreadPoolExecutor(1, "headrace-lora")  # one, so that requests run in order
        self._load_ids = count()
        # On a worker: the digest and weights of each adapter that rank 0 still references, by load id.
        self._worker_loras: dict[int, tuple[str, PackedLoRA]] = {}
        self._initial = [(request, self._read(request, StartupError)) for request in initial_loras(flags)]

    def required_capacity(self) -> LoRACapacity:
        flags, pairs = self._flags, [entry for _, update in self._initial for entry in update.pairs.items()]
        rank = flags.max_lora_rank or max((len(pair.down) for _, pair in pairs), default=DEFAULT_RANK)
        return LoRACapacity(flags.max_device_loras, rank, flags.lora_target_modules, {name for name, _ in pairs})

    def load_initial(self, buffers: ModelLoRABuffers, rpc: RpcClient) -> LoRASlots:
        """On rank 0: loads the --lora-paths adapters on every rank. Returns the slots for the scheduler to assign."""
        self._buffers, self._rpc, self._slots = buffers, rpc, LoRASlots(buffers.capacity.num_slots)
        while self._initial:
            self._add(*self._initial.pop(0), StartupError)
        return self._slots

    @property
    def handlers(self) -> dict[type, Handler]:
        return {
            LoadLoRARequest: lambda request: self._thread.submit(self._load, request),
            UnloadLoRARequest: lambda request: self._thread.submit(self._unload, request),
        }

    def worker_handlers(self, buffers: ModelLoRABuffers) -> dict[type, Handler]:
        """The RPC handlers of a worker, which reads each adapter from disk itself."""
        self._buffers, self._initial = buffers, []
        return {
            WorkerLoadLoRA: lambda request: self._thread.submit(self._load_on_worker, request),
            WorkerUnloadLoRA: lambda request: self._worker_loras.pop(request.load_id, None),
        }

    def packed_lora(self, digest: str) -> PackedLoRA:
        return next(packed for known, packed in list(self._worker_loras.values()) if known == digest)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _load(self, request: LoRARef) -> dict[str, str]:
        self._add(request, self._read(request, RequestError, self._buffers.has_original_embeddings), RequestError)
        return self.paths

    def _unload(self, request: UnloadLoRARequest) -> dict[str, str]:
        """Requests that have reached the scheduler keep their adapter until they finish."""
        if request.lora_name not in self.paths:
            raise RequestError(f"No adapter named {request.lora_name} is loaded.")
        self._slots.named = {name: each for name, each in self._slots.named.items() if name != request.lora_name}
        self.paths = {name: self.paths[name] for name in self._slots.named}
        return self.paths

    def _load_on_worker(self, request: WorkerLoadLoRA) -> str:
        update = self._reader.read(locate_lora(request.path, self._flags.download_dir), base_is_current=False)
        self._worker_loras[request.load_id] = update.digest, self._buffers.pack(update.pairs)
        return update.digest

    def _read(self, request: LoRARef, error_type: type[Exception], base_is_current: bool = True) -> PeftWeights:
        with _load_errors(request, error_type):
            return self._reader.read(locate_lora(request.lora_path, self._flags.download_dir), base_is_current)

    def _add(self, request: LoRARef, update: PeftWeights, error_type: type[Exception]) -> None:
        named, max_loras = self._slots.named, self._flags.max_device_loras
        with _load_errors(request, error_type):
            if request.lora_name == (self._flags.served_model_name or self._flags.model_path):
                raise StartupError("The base model is served under that name. Choose another.")
            if request.lora_name in named:
                raise StartupError("An adapter has that name already. Unload it first.")
            if request.pinned and sum(each.pinned for each in named.values()) + 1 >= max_loras:
                raise StartupError(
                    f"Pinning it would leave others none of the {max_loras} slots of --max-device-loras."
                )
            adapter = LoRAAdapter(update.digest, request.pinned, self._buffers.pack(update.pairs))
            weakref.finalize(adapter.factors, self._rpc.postpone, WorkerUnloadLoRA(load_id := next(self._load_ids)))
            if set(self._rpc.ask(WorkerLoadLoRA(load_id, request.lora_path), str).result()) - {update.digest}:
                raise StartupError(f"{request.lora_path} is not the same on all nodes.")
        self._slots.named = {**named, request.lora_name: adapter}
        self.paths = self.paths | {request.lora_name: request.lora_path}
        logger.info("Loaded the LoRA adapter %s from %s.", request.lora_name, request.lora_path)


@contextmanager
def _load_errors(request: LoRARef, error_type: type[Exception]) -> Iterator[None]:
    """Catches everything: neither a malformed file nor a lack of host memory may stop a serving engine."""
    try:
        yield
    except Exception as error:
        raise error_type(f"The adapter {request.lora_name} cannot be loaded. {error}") from error
