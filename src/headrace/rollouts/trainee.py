"""Takes new weights from wherever they come to the language model and its towers."""

import logging
import re
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from headrace.contract.checkpoint import read_config
from headrace.contract.errors import RequestError, StartupError
from headrace.contract.flags import Flags
from headrace.contract.orders import Broadcasts, Folder, Source, Tag, Tensors
from headrace.contract.quoting import some
from headrace.drafting import DraftModel, NextN
from headrace.models import Model, Runnable
from headrace.models.general import GeneralModel
from headrace.rollouts.groups import Groups
from headrace.rollouts.memory import Occupation
from headrace.rollouts.modules import ModuleWeights, Rebuildable
from headrace.rollouts.native import NativeWeights, Write

Fetched = Path | Mapping[str, Tensor]

# Settings that change in passing when a trainer saves. Whether a head is tied shows in the tensors.
INCIDENTAL = re.compile(
    r".*(_token_id|dtype|_version|_name_or_path|dropout|_pdrop|_coef|_logits)|use_cache|type|text_model_type|tie_.*"
)
WIDENED_AT_ONCE = 1 << 24  # elements

logger = logging.getLogger(__name__)


class DeviceTrainee:
    def __init__(
        self, flags: Flags, folder: Path, model: Runnable, draft_model: DraftModel | None, tower: Rebuildable | None,
        locate: Callable[[Flags], Path],
    ) -> None:  # fmt: skip
        """`locate` finds the folder of a model, and may download it."""
        self.groups = Groups(model.ops.device, flags.watchdog_timeout)
        self._flags = flags
        self._folder = folder  # of the checkpoint that was loaded last
        self._config = read_config(folder, flags.json_model_override_args)
        self._device = model.ops.device
        self._locate = locate
        self._downloads = ThreadPoolExecutor(1, "headrace-download")
        language = _language(model, draft_model, flags, self._config)
        towers = [ModuleWeights(tower, flags)] if tower else []
        self._parts = [language, *towers]
        others = (tensor for each in towers for tensor in each.tensors())
        self._memory = Occupation(model.ops, language.tensors(), others, flags.enable_weights_cpu_backup)

    @property
    def released(self) -> Collection[Tag]:
        return self._memory.released

    def release(self, tags: Collection[Tag]) -> None:
        self._memory.release(tags)

    def resume(self, tags: Collection[Tag]) -> None:
        undefined = "weights" in tags and "weights" in self.released and not self._flags.enable_weights_cpu_backup
        self._memory.resume(tags)
        if undefined:
            logger.warning(
                "The weights are undefined, and replies are garbage, until all of them have been updated. "
                "--enable-weights-cpu-backup would keep them."
            )

    def fetch(self, source: Source) -> Future[Any]:
        match source:
            case Broadcasts():
                return self.groups.receive(source)
            case Folder():
                return self._downloads.submit(self._find, source)
            case Tensors(named):
                for name, tensor in named.items():
                    if not _is_plain(tensor):
                        raise RequestError(f"{name} is no plain tensor with its data, but a {type(tensor).__name__}.")
                fetched: Future[Fetched] = Future()
                fetched.set_result({name: tensor.detach() for name, tensor in named.items()})
                return fetched

    def prepare(self, fetched: Fetched) -> Callable[[Callable[[], None]], None]:
        if "weights" in self.released:
            raise RequestError("The weights' memory is released. Resume the tag weights first.")
        try:
            writes = self._from_folder(fetched) if isinstance(fetched, Path) else self._from_tensors(fetched)
        except Exception as error:  # nothing has been written, so no error is a reason to end the engine
            reason = str(error) if isinstance(error, StartupError) else f"{type(error).__name__}: {error}."
            raise RequestError(f"{reason} The old weights are still being served.") from None
        return partial(self._write, writes, fetched if isinstance(fetched, Path) else self._folder)

    def _find(self, source: Folder) -> Path:
        flags = replace(self._flags, model_path=source.path, load_format=source.load_format)
        try:
            return self._locate(replace(flags, revision=None, tokenizer_path=None, skip_tokenizer_init=True))
        except Exception as error:  # from the Hub's client, or from a config of any content
            raise RequestError(str(error)) from None

    def _from_folder(self, folder: Path) -> list[Write]:
        old, new = map(_settings, (self._config, read_config(folder, self._flags.json_model_override_args)))
        if name := next((name for name in old if new.get(name, old[name]) != old[name]), None):
            raise StartupError(f"Only weights can be updated, but {name} is {new[name]} there, and {old[name]} here.")
        return [part.from_folder(folder) for part in self._parts]

    def _from_tensors(self, tensors: Mapping[str, Tensor]) -> list[Write]:
        for device in {each.device for each in tensors.values() if each.is_cuda}:
            torch.cuda.synchronize(device)  # they may still be being written, on any stream
        if faulty := [name for name, tensor in tensors.items() if not _is_finite(tensor)]:
            raise StartupError(f"These tensors hold NaN or infinity: {some(faulty)}.")
        return [part.from_tensors(tensors, self._folder) for part in self._parts]

    def _write(self, writes: list[Write], folder: Path, beat: Callable[[], None]) -> None:
        try:
            for write in writes:
                write(lambda _: beat())
        except (ValueError, OSError, torch.OutOfMemoryError) as error:
            raise RequestError(f"{error} The weights are now partly new, so update all of them again.") from None
        torch.get_device_module(self._device).synchronize(self._device)  # the caller may now change its tensors
        self._folder = folder


def _language(
    model: Runnable, draft_model: DraftModel | None, flags: Flags, config: dict[str, Any]
) -> NativeWeights | ModuleWeights:
    if isinstance(model, Model):
        return NativeWeights(model, flags, config, draft_model if isinstance(draft_model, NextN) else None)
    assert isinstance(model, GeneralModel)
    return ModuleWeights(model, flags)


def _is_plain(tensor: Any) -> bool:
    """Not a shard, for one."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta


def _is_finite(tensor: Tensor) -> bool:
    """A scalar may be infinite, since some models keep the bounds of a clamp so."""
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    if not tensor.dim():
        return not tensor.float().isnan()
    if tensor.itemsize == 1:  # torch reduces no 8-bit floats
        return all(_is_finite(part.float()) for part in tensor.flatten().split(WIDENED_AT_ONCE))
    return bool(torch.stack(tensor.aminmax()).isfinite().all())


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """Those that two releases of transformers would write alike."""
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    settings = config | (rope if isinstance(rope, dict) else {})
    kept = (name for name in settings if not INCIDENTAL.fullmatch(name))
    return {name: settings[name] for name in kept if isinstance(settings[name], str | int | float)}
