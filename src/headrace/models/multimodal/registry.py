"""The multimodal registry: imports the processor and encoder that a checkpoint's `ModelInfo` names."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name

from headrace.config.hf_config import read_config
from headrace.config.model_info import model_info
from headrace.config.server_args import Flags
from headrace.contract.multimodal import PlaceholderExpander
from headrace.errors import StartupError
from headrace.models import families
from headrace.models.multimodal.encoder import MultiModalEncoder
from headrace.models.multimodal.processor import Origin, Processor
from headrace.models.transformers_backend.builder import quietly
from headrace.ops import Ops
from headrace.quoting import first_line


def open_processor(flags: Flags, folder: Path) -> Processor:
    with _as_startup_error("The model's processor cannot be read"):
        return _encoder_class(flags, folder).processor_class(Origin(flags, folder))


def load_encoder(flags: Flags, folder: Path, ops: Ops, opened: PlaceholderExpander | None = None) -> MultiModalEncoder:
    """`opened` is the front end's processor, if that is in this process."""
    processor = opened if isinstance(opened, Processor) else open_processor(flags, folder)
    with _as_startup_error("The model's encoders cannot be loaded"):
        return _encoder_class(flags, folder)(Origin(flags, folder), processor, ops.device, ops.activation_dtype)


def _encoder_class(flags: Flags, folder: Path) -> type[MultiModalEncoder]:
    name = model_info(read_config(folder, flags.json_model_override_args)).encoder
    if name is None:
        return MultiModalEncoder
    encoder_class: type[MultiModalEncoder] = resolve_name(f"{families.__name__}.{name.replace('.', ':')}")
    return encoder_class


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
