"""Loads and unloads adapters, on a thread beside the loop."""

import logging
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from msgspec import Struct

from headrace.config.lora import LoadLoRA, LoRAAdapter, UnloadLoRA, initial_loras
from headrace.contract.messages import EngineConfig
from headrace.distributed import RpcClient
from headrace.engine.control import Handler
from headrace.errors import RequestError, StartupError
from headrace.launch.download import locate_adapter
from headrace.models.lora.buffers import LoRACapacity, ModelLoRABuffers, PackedLoRA
from headrace.models.lora.peft import PeftReader, Update
from headrace.runner.build import uses_transformers_backend
from headrace.scheduler import Scheduler
from headrace.scheduler.lora_slots import LoRASlots

DEFAULT_RANK = 16

logger = logging.getLogger(__name__)


class Keep(Struct):
    """Its result is the adapter's digest."""

    ticket: int
    path: str


class Forget(Struct):
    ticket: int


class LoRALoader:
    """Those of --lora-paths are read first, since the room that the model makes for adapters follows from them."""

    _room: ModelLoRABuffers  # these exist once it is open
    _places: LoRASlots
    _rpc: RpcClient

    def __init__(self, start: EngineConfig, config: dict[str, Any]) -> None:
        flags = self._flags = start.flags
        if uses_transformers_backend(flags, config):
            raise StartupError("Adapters need one of our own families, and this model runs on transformers' code.")
        self.paths: dict[str, str] = {}
        self._reader = PeftReader(Path(start.model_folder), config, start.pooling, flags.load_format != "dummy")
        self._thread = ThreadPoolExecutor(1, "headrace-adapters")  # one, so that orders take effect in their order
        self._tickets = count()
        self._kept: dict[int, tuple[str, PackedLoRA]] = {}  # on the other ranks, with digests: what rank 0 still has
        self._first = [(order, self._read(order, StartupError)) for order in initial_loras(flags)]

    def wanted_room(self) -> LoRACapacity:
        flags, pairs = self._flags, [entry for _, update in self._first for entry in update.pairs.items()]
        rank = flags.max_lora_rank or max((len(pair.down) for _, pair in pairs), default=DEFAULT_RANK)
        return LoRACapacity(flags.max_device_loras, rank, flags.lora_target_modules, {name for name, _ in pairs})

    def open(self, room: ModelLoRABuffers, schedulers: Sequence[Scheduler], rpc: RpcClient) -> dict[type, Handler]:
        """On rank 0."""
        self._room, self._rpc, self._places = room, rpc, LoRASlots(room.room.places)
        for scheduler in schedulers:
            scheduler.adapters = self._places
        while self._first:
            self._add(*self._first.pop(0), StartupError)
        return {
            LoadLoRA: lambda order: self._thread.submit(self._load, order),
            UnloadLoRA: lambda order: self._thread.submit(self._unload, order),
        }

    def follow(self, room: ModelLoRABuffers) -> dict[type, Handler]:
        """On the other ranks, each of which reads an adapter for itself."""
        self._room, self._first = room, []
        return {
            Keep: lambda order: self._thread.submit(self._keep, order),
            Forget: lambda order: self._kept.pop(order.ticket, None),
        }

    def factors(self, digest: str) -> PackedLoRA:
        return next(laid for known, laid in list(self._kept.values()) if known == digest)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _load(self, order: LoadLoRA) -> dict[str, str]:
        self._add(order, self._read(order, RequestError, self._room.has_first_tables), RequestError)
        return self.paths

    def _unload(self, order: UnloadLoRA) -> dict[str, str]:
        """Requests that the scheduler has already keep their adapter to their end."""
        if order.lora_name not in self.paths:
            raise RequestError(f"No adapter named {order.lora_name} is loaded.")
        self._places.named = {name: each for name, each in self._places.named.items() if name != order.lora_name}
        self.paths = {name: self.paths[name] for name in self._places.named}
        return self.paths

    def _keep(self, order: Keep) -> str:
        update = self._reader.read(locate_adapter(order.path, self._flags.download_dir), base_is_current=False)
        self._kept[order.ticket] = update.digest, self._room.lay_out(update.pairs)
        return update.digest

    def _read(self, order: LoadLoRA, failure: type[Exception], base_is_current: bool = True) -> Update:
        with _refusing(order, failure):
            return self._reader.read(locate_adapter(order.lora_path, self._flags.download_dir), base_is_current)

    def _add(self, order: LoadLoRA, update: Update, failure: type[Exception]) -> None:
        named, most = self._places.named, self._flags.max_device_loras
        with _refusing(order, failure):
            if order.lora_name == (self._flags.served_model_name or self._flags.model_path):
                raise StartupError("The base model is served under that name. Choose another.")
            if order.lora_name in named:
                raise StartupError("An adapter has that name already. Unload it first.")
            if order.pinned and sum(each.pinned for each in named.values()) + 1 >= most:
                raise StartupError(f"Pinning it would leave others none of the {most} places of --max-device-loras.")
            adapter = LoRAAdapter(update.digest, order.pinned, self._room.lay_out(update.pairs))
            weakref.finalize(adapter.factors, self._rpc.postpone, Forget(ticket := next(self._tickets)))
            if set(self._rpc.ask(Keep(ticket, order.lora_path), str).result()) - {update.digest}:
                raise StartupError(f"{order.lora_path} is not the same on all machines.")
        self._places.named = {**named, order.lora_name: adapter}
        self.paths = self.paths | {order.lora_name: order.lora_path}
        logger.info("Loaded the adapter %s from %s.", order.lora_name, order.lora_path)


@contextmanager
def _refusing(order: LoadLoRA, failure: type[Exception]) -> Iterator[None]:
    """No file, however odd, and no lack of host memory may end an engine that is serving."""
    try:
        yield
    except Exception as error:
        raise failure(f"The adapter {order.lora_name} cannot be loaded. {error}") from error
