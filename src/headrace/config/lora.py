"""LoRA adapters: their names, paths and files, and the parsing of --lora-paths."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from headrace.config.server_args import Flags
from headrace.errors import StartupError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PICKLED_ADAPTER = "adapter_model.bin"

LoRAName = Annotated[str, Meta(min_length=1, max_length=4096)]


class LoRARef(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An adapter to load."""

    lora_name: LoRAName
    lora_path: LoRAName
    pinned: bool = False  # never evicted from its LoRA slot


class LoRAAdapter(Struct, frozen=True):
    """A loaded adapter. It stays in host memory for as long as a name or a request refers to it."""

    digest: str  # of its content
    pinned: bool
    factors: Any  # the A and B matrices; opaque to all but the runner


def initial_loras(flags: Flags) -> list[LoRARef]:
    """An entry of --lora-paths is a path, name=path, or an object with the fields of /load_lora_adapter."""

    def read(entry: str | dict[str, Any]) -> LoRARef:
        try:
            if isinstance(entry, str) and entry.startswith("{"):
                return msgspec.json.decode(entry, type=LoRARef)
            if isinstance(entry, str):
                name, equals, path = entry.partition("=")
                return msgspec.convert({"lora_name": name, "lora_path": path if equals else name}, LoRARef)
            return msgspec.convert(entry, LoRARef)
        except msgspec.DecodeError as error:
            raise StartupError(f"--lora-paths cannot have {entry!r}: {error}.") from None

    return list(map(read, flags.lora_paths))
