"""The multimodal registry: finds a checkpoint's processor and encoder by the architecture in its config."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from headrace.config.hf_config import named_architecture, read_config
from headrace.config.server_args import Flags
from headrace.contract.multimodal import PlaceholderExpander
from headrace.errors import StartupError
from headrace.models.transformers_backend.builder import quietly
from headrace.multimodal.encoder import MultiModalEncoder
from headrace.multimodal.processor import Origin, Processor
from headrace.ops import Ops
from headrace.quoting import first_line

Kind = TypeVar("Kind", bound=type[MultiModalEncoder])

_ENCODERS: dict[str, type[MultiModalEncoder]] = {}  # filled at import, and only then


def register_encoder(*architectures: str) -> Callable[[Kind], Kind]:
    def register(kind: Kind) -> Kind:
        _ENCODERS.update(dict.fromkeys(architectures, kind))
        return kind

    return register


def open_processor(flags: Flags, folder: Path) -> Processor:
    with _as_startup_error("The model's processor cannot be read"):
        return _find(flags, folder).processor_class(Origin(flags, folder))


def load_encoder(flags: Flags, folder: Path, ops: Ops, opened: PlaceholderExpander | None = None) -> MultiModalEncoder:
    """`opened` is the front end's processor, if that is in this process."""
    processor = opened if isinstance(opened, Processor) else open_processor(flags, folder)
    with _as_startup_error("The model's encoders cannot be loaded"):
        return _find(flags, folder)(Origin(flags, folder), processor, ops.device, ops.activation_dtype)


def _find(flags: Flags, folder: Path) -> type[MultiModalEncoder]:
    architecture = named_architecture(read_config(folder, flags.json_model_override_args))
    if architecture not in _ENCODERS:
        raise StartupError(f"The encoders of {architecture} are not supported.")
    return _ENCODERS[architecture]


@contextmanager
def _as_startup_error(failure: str) -> Iterator[None]:
    """Around code that is not ours, which may raise anything."""
    try:
        with quietly():
            yield
    except Exception as error:
        kind = "" if isinstance(error, StartupError) else f"{type(error).__name__}: "
        reason = kind + first_line(error).rstrip(".")
        raise StartupError(f"{failure}: {reason}. --no-enable-multimodal serves text alone.") from error
