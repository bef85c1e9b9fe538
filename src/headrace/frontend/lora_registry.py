"""The LoRA registry: which adapters are loaded, and which of them a request asks for."""

import asyncio
from collections.abc import Collection
from typing import NamedTuple

from headrace.config.server_args import Flags
from headrace.contract.control import LoadLoRARequest, UnloadLoRARequest
from headrace.errors import RequestError
from headrace.frontend.control import ControlClient

NOT_ENABLED = "adapters need an engine that was started with --enable-lora or --lora-paths"
UNNAMED = ("default", "unknown")  # what SGLang and its router put for a `model` that was left out


class LoRAChoice(NamedTuple):
    """The two fields that can name an adapter."""

    lora_path: str | None = None
    model: str | None = None


class LoRAResult(NamedTuple):
    success: bool
    error_message: str
    loaded_adapters: dict[str, str]


class LoRARegistry:
    def __init__(self, flags: Flags, control: ControlClient) -> None:
        self.paths: dict[str, str] = {}  # by name; it is replaced whole, since other threads read it
        self._former: set[str] = set()  # unloaded; as a `model`, these must not fall back to the base
        self._enabled = flags.enable_lora
        self._base = flags.served_model_name or flags.model_path
        self._base_names = {self._base, flags.model_path, *UNNAMED}
        self._control = control

    async def change(self, call: LoadLoRARequest | UnloadLoRARequest) -> LoRAResult:
        """Loads or unloads an adapter. Shielded, since the engine goes on even if the caller disconnects."""
        return await asyncio.shield(self._change(call))

    def resolve(self, choice: LoRAChoice) -> str | None:
        """`model` outranks `lora_path`."""
        paths = self.paths
        if choice.model and (name := self._named_by(choice.model, paths)) is not None:
            if name not in paths:
                listed = f"This server has {', '.join([self._base, *paths])}"
                reason = listed if self._enabled else f"{listed}, and {NOT_ENABLED}"
                raise RequestError(f"The model {choice.model!r:.200} does not exist. {reason}.", 404)
            return name
        if not choice.lora_path or choice.lora_path in paths:
            return choice.lora_path or None
        reason = f"which is not loaded. These are: {list(paths)}" if self._enabled else f"but {NOT_ENABLED}"
        raise RequestError(f"lora_path names the adapter {choice.lora_path!r:.200}, {reason}.")

    def _named_by(self, model: str, loaded: Collection[str]) -> str | None:
        """The adapter that is meant, loaded or not. While there is none, the base may be called anything."""
        if model == self._base:
            return None
        if model in loaded or model in self._former:
            return model
        if model in self._base_names:
            return None
        if model.startswith(f"{self._base}:"):
            return model.removeprefix(f"{self._base}:")
        if self._enabled and ":" in model:  # without adapters, it may be such as llama3:8b
            return model.partition(":")[2]
        return model if loaded else None

    async def _change(self, call: LoadLoRARequest | UnloadLoRARequest) -> LoRAResult:
        if not self._enabled:
            return LoRAResult(False, f"{NOT_ENABLED.capitalize()}.", {})
        try:
            paths = await self._control.run(call)
        except RequestError as error:
            return LoRAResult(False, str(error), dict(self.paths))
        self._former |= self.paths.keys() - paths.keys()
        self.paths = paths
        return LoRAResult(True, "", dict(self.paths))
