"""LoRA adapters, as the front end, the scheduler and the runner know them."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from headrace.contract.errors import StartupError
from headrace.contract.flags import Flags

Name = Annotated[str, Meta(min_length=1)]


class LoadAdapter(Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    """An order. Its result, like that of the next, is the path of each loaded adapter, by name."""

    lora_name: Name
    lora_path: Name
    pinned: bool = False  # once on the device, it stays there


class UnloadAdapter(Struct, frozen=True, tag=True):
    lora_name: str


class Adapter(Struct, frozen=True):
    """It stays in the host's memory for as long as a name or a request refers to it."""

    digest: str  # of its content
    pinned: bool
    factors: Any  # for the runner alone


def first_adapters(flags: Flags) -> list[LoadAdapter]:
    """An entry of --lora-paths is a path, name=path, or an object with the fields of /load_lora_adapter."""

    def read(entry: str | dict[str, Any]) -> LoadAdapter:
        try:
            if isinstance(entry, str) and entry.startswith("{"):
                return msgspec.json.decode(entry, type=LoadAdapter)
            if isinstance(entry, str):
                name, equals, path = entry.partition("=")
                return msgspec.convert({"lora_name": name, "lora_path": path if equals else name}, LoadAdapter)
            return msgspec.convert(entry, LoadAdapter)
        except msgspec.DecodeError as error:
            raise StartupError(f"--lora-paths cannot have {entry!r}: {error}.") from None

    return list(map(read, flags.lora_paths))
