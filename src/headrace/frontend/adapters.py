"""Which adapters are loaded, and which of them a request asks for."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from headrace.contract.adapters import LoadAdapter, UnloadAdapter
from headrace.contract.errors import RequestError
from headrace.contract.flags import Flags
from headrace.frontend.fields import Fields
from headrace.frontend.limits import MAX_NAME_LENGTH

NOT_ENABLED = "adapters need an engine that was started with --enable-lora or --lora-paths"

Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]


class AdapterChoice(NamedTuple):
    """The two fields that can name an adapter."""

    lora_path: str | None = None
    model: str | None = None


class UnloadBody(Fields):
    lora_name: Name

    def order(self) -> LoadAdapter | UnloadAdapter:
        return UnloadAdapter(self.lora_name)


class LoadBody(UnloadBody):
    lora_path: Name
    pinned: bool = False

    def order(self) -> LoadAdapter:
        return LoadAdapter(self.lora_name, self.lora_path, self.pinned)


class AdapterResult(NamedTuple):
    success: bool
    error_message: str
    loaded_adapters: dict[str, str]


class AdapterNames:
    def __init__(self, flags: Flags, send: Callable[[LoadAdapter | UnloadAdapter], Awaitable[Any]]) -> None:
        self.paths: dict[str, str] = {}  # by name; it is replaced whole, since other threads read it
        self._former: set[str] = set()  # as a `model`, these must not come to mean the base
        self._enabled = flags.enable_lora
        self._base = flags.served_model_name or flags.model_path
        self._send = send

    async def change(self, body: UnloadBody) -> AdapterResult:
        """The engine goes on with it if the caller leaves, so this does too."""
        return await asyncio.shield(self._change(body))

    def resolve(self, choice: AdapterChoice) -> str | None:
        """`model` outranks `lora_path`."""
        own = self._named_by(choice.model or self._base)
        field, name = ("lora_path", choice.lora_path or None) if own is None else ("model", own)
        if name is None or name in self.paths:
            return name
        reason = f"which is not loaded. These are: {list(self.paths)}" if self._enabled else f"but {NOT_ENABLED}"
        raise RequestError(f"{field} names the adapter {name!r:.200}, {reason}.")

    def _named_by(self, model: str) -> str | None:
        """Without adapters, clients may call the model anything, such as llama3:8b."""
        if model == self._base:
            return None
        if model in self.paths or model in self._former:
            return model
        if model.startswith(f"{self._base}:"):
            return model.removeprefix(f"{self._base}:")
        return model.partition(":")[2] if self._enabled and ":" in model else None

    async def _change(self, body: UnloadBody) -> AdapterResult:
        if not self._enabled:
            return AdapterResult(False, f"{NOT_ENABLED.capitalize()}.", {})
        try:
            paths = await self._send(body.order())
        except RequestError as error:
            return AdapterResult(False, str(error), dict(self.paths))
        self._former |= self.paths.keys() - paths.keys()
        self.paths = paths
        return AdapterResult(True, "", dict(self.paths))
