"""One rank's weight updater: applies tensors, broadcasts or a checkpoint to the language model and its encoders."""

from collections.abc import Callable, Collection, Iterable, Mapping, Set
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from headrace.config.hf_config import read_config
from headrace.config.model_info import model_info
from headrace.config.server_args import Flags
from headrace.contract.control import Tag, UpdateFromDisk, UpdateFromGroup, UpdateFromTensors, UpdateWeights
from headrace.errors import RequestError, StartupError
from headrace.models import Checkpoint, Model, Runnable
from headrace.models.loader.multimodal import language_name
from headrace.models.transformers_backend import TransformersModel
from headrace.quoting import some
from headrace.speculative import MTP, DraftModel
from headrace.weight_sync.groups import WeightUpdateGroups
from headrace.weight_sync.memory_saver import MemorySaver
from headrace.weight_sync.modules import ModuleWeights, Rebuildable
from headrace.weight_sync.native import NativeWeights
from headrace.weight_sync.settings import check_same_model
from headrace.weight_sync.update import WeightUpdate

Fetched = Path | Mapping[str, Tensor]

WIDENED_AT_ONCE = 1 << 24  # elements


class PreparedUpdate(NamedTuple):
    names: Set[str]  # those of the updater's `names` that it writes
    changes_encoders: bool
    write: Callable[[Callable[[], None]], None]  # it calls its argument as it advances


class LocalWeightUpdater:
    def __init__(
        self, flags: Flags, folder: Path, model: Runnable, draft_model: DraftModel | None,
        mm_encoder: Rebuildable | None, locate: Callable[[Flags], Path], rank: int,
    ) -> None:  # fmt: skip
        """`locate` finds the folder of a model, and may download it."""
        self.groups = WeightUpdateGroups(model.ops.device, flags.watchdog_timeout)
        self._flags = flags
        self._folder = folder  # of the checkpoint that was loaded last
        self._config = read_config(folder, flags.json_model_override_args)
        self._device = model.ops.device
        self._locate = locate
        self._downloads = ThreadPoolExecutor(1, "headrace-download")
        self._language = language = _language(model, draft_model, flags, self._config)
        encoders = [ModuleWeights(mm_encoder, flags)] if mm_encoder else []
        self._parts = [language, *encoders]
        # Rank 0 is the one that would have the encoders, and it speaks for all.
        self._skips_encoders = rank == 0 and not mm_encoder and model_info(self._config).is_multimodal
        self.names = language.names()  # of the language model's weights, without any of which it gives garbage
        self.keeps_weights = flags.enable_weights_cpu_backup
        others = (tensor for each in encoders for tensor in each.tensors())
        self._memory = MemorySaver(model.ops, language.tensors(), others, self.keeps_weights)

    @property
    def released(self) -> Collection[Tag]:
        return self._memory.released

    def release(self, tags: Collection[Tag]) -> None:
        self._memory.release(tags)

    def resume(self, tags: Collection[Tag]) -> None:
        undefined = "weights" in tags and "weights" in self.released and not self.keeps_weights
        self._memory.resume(tags)
        if undefined and isinstance(self._language, ModuleWeights):
            self._language.mark_undefined()

    def fetch(self, call: UpdateWeights) -> Future[Any]:
        if isinstance(call, UpdateFromGroup):
            return self.groups.receive(call)
        if isinstance(call, UpdateFromDisk):
            return self._downloads.submit(self._find, call)
        assert isinstance(call, UpdateFromTensors)
        for name, tensor in call.named_tensors:
            if not _is_plain(tensor):
                raise RequestError(f"{name} is no plain tensor with its data, but a {type(tensor).__name__}.")
        fetched: Future[Fetched] = Future()
        fetched.set_result({name: tensor.detach() for name, tensor in call.named_tensors})
        return fetched

    def prepare(self, fetched: Fetched) -> PreparedUpdate:
        if "weights" in self.released:
            raise RequestError("The weights' memory is released. Resume the tag weights first.")
        try:
            updates = self._from_folder(fetched) if isinstance(fetched, Path) else self._from_tensors(fetched)
        except Exception as error:  # nothing has been written, so no error is a reason to end the engine
            reason = str(error) if isinstance(error, StartupError) else f"{type(error).__name__}: {error}."
            raise RequestError(f"{reason} No weight has been changed.") from None
        language, *encoders = updates
        write = partial(self._write, updates, fetched if isinstance(fetched, Path) else self._folder)
        return PreparedUpdate(language.names & self.names, any(each.names for each in encoders), write)

    def _find(self, call: UpdateFromDisk) -> Path:
        flags = replace(self._flags, model_path=call.model_path, load_format=call.load_format)
        try:
            return self._locate(replace(flags, revision=None, tokenizer_path=None, skip_tokenizer_init=True))
        except Exception as error:  # from the Hub's client, or from a config of any content
            raise RequestError(str(error)) from None

    def _from_folder(self, folder: Path) -> list[WeightUpdate]:
        check_same_model(self._config, read_config(folder, self._flags.json_model_override_args))
        return [part.from_folder(folder) for part in self._parts]

    def _from_tensors(self, tensors: Mapping[str, Tensor]) -> list[WeightUpdate]:
        for device in {each.device for each in tensors.values() if each.is_cuda}:
            torch.cuda.synchronize(device)  # they may still be being written, on any stream
        if faulty := [name for name, tensor in tensors.items() if not _is_finite(tensor)]:
            raise StartupError(f"These tensors hold NaN or infinity: {some(faulty)}.")
        if self._skips_encoders and isinstance(self._language, NativeWeights):
            _check_skipped(tensors, self._folder)
        return [part.from_tensors(tensors, self._folder) for part in self._parts]

    def _write(self, updates: list[WeightUpdate], folder: Path, heartbeat: Callable[[], None]) -> None:
        try:
            for update in updates:
                update.write(lambda _: heartbeat())
        except (ValueError, OSError, torch.OutOfMemoryError) as error:
            raise RequestError(
                f"{error} The weights are now partly new, and requests are refused until these are sent again."
            ) from None
        torch.get_device_module(self._device).synchronize(self._device)  # the caller may now change its tensors
        self._folder = folder


def _language(
    model: Runnable, draft_model: DraftModel | None, flags: Flags, config: dict[str, Any]
) -> NativeWeights | ModuleWeights:
    if isinstance(model, Model):
        return NativeWeights(model, flags, config, draft_model if isinstance(draft_model, MTP) else None)
    assert isinstance(model, TransformersModel)
    return ModuleWeights(model, flags)


def _check_skipped(names: Iterable[str], folder: Path) -> None:
    """Names outside the language model are skipped as an encoder's, which would hide one with a wrapper's prefix."""

    def module_of(name: str) -> str:
        return name.removeprefix("model.").partition(".")[0]

    try:
        known = {module_of(name) for name in Checkpoint(folder).tensors}
    except StartupError:  # dummy weights
        return
    if unknown := [name for name in names if not language_name(name) and module_of(name) not in known]:
        raise StartupError(f"The model has no place for tensors of these names: {some(unknown)}.")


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
