"""Weight updates for a torch module: a multimodal encoder, or a model on the Transformers backend."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor, nn

from headrace.config.server_args import Flags
from headrace.errors import StartupError
from headrace.models import Checkpoint
from headrace.models.loader.checkpoint import InMemoryCheckpoint
from headrace.models.loader.multimodal import NESTED, language_name
from headrace.quoting import first_line, some
from headrace.weight_sync.names import as_saved
from headrace.weight_sync.update import WeightUpdate


class Rebuildable(Protocol):
    @property
    def module(self) -> nn.Module: ...

    def uses(self, name: str) -> bool:
        """Whether one of a checkpoint's tensors may be the module's."""

    def rebuild(self, checkpoint: Checkpoint) -> nn.Module:
        """Another module like it, on the host, with the checkpoint's weights."""


class ModuleWeights:
    def __init__(self, owner: Rebuildable, flags: Flags) -> None:
        self._owner = owner
        self._flags = flags

    def tensors(self) -> Iterator[Tensor]:
        return self._owner.module.parameters()

    def names(self) -> set[str]:
        """Those that a trainer must send. Tied parameters have one between them, and encoders are never run."""
        names = {name for name, _ in self._owner.module.named_parameters()}
        if any(NESTED.match(name) for name in names):
            return {name for name in names if language_name(name)}
        return names

    def mark_undefined(self) -> None:
        """A parameter may come in parts, such as one for each expert. NaN shows those that have yet to."""
        for parameter in self.tensors():
            if parameter.is_floating_point():
                parameter.data.fill_(torch.nan)

    def from_folder(self, folder: Path) -> WeightUpdate:
        return self._check(self._rebuilt(Checkpoint(folder)))

    def from_tensors(self, tensors: Mapping[str, Tensor], folder: Path) -> WeightUpdate:
        state = self._owner.module.state_dict()
        own, others = {}, {}
        for name, tensor in tensors.items():
            if not self._owner.uses(name):
                continue
            key = name if name in state else name.removeprefix("model.")
            if key in state and state[key].shape == tensor.shape:
                own[key] = tensor
            else:
                others[name] = tensor
        converted = self._converted(others, folder) if others else {}
        unfinished = {name for name, tensor in converted.items() if name not in own and tensor.isnan().any()}
        return self._check(converted | own, unfinished)

    def _converted(self, tensors: Mapping[str, Tensor], folder: Path) -> dict[str, Tensor]:
        """From a checkpoint's names. A module is built with NaN for all other tensors, which shows where these land."""
        try:
            stored = Checkpoint(folder).tensors
        except StartupError:  # dummy weights
            stored = {}
        if unknown := {name: tensors[name] for name in tensors.keys() - stored.keys()}:
            tensors = {name: tensors[name] for name in tensors.keys() - unknown} | as_saved(
                unknown, self._flags, folder
            )
        if wrong := [name for name, each in tensors.items() if name not in stored or stored[name].shape != each.shape]:
            raise StartupError(f"The model has no place for tensors of these names and shapes: {some(wrong)}.")
        blanks = {
            name: torch.full(each.shape, torch.nan, dtype=each.dtype)
            for name, each in stored.items()
            if self._owner.uses(name) and name not in tensors and each.dtype.is_floating_point
        }
        checkpoint = InMemoryCheckpoint(folder, blanks | dict(tensors))
        checkpoint.tensors = stored | checkpoint.tensors
        state = self._owner.module.state_dict()
        return {
            name: torch.where(new.isnan(), state[name].cpu(), new)
            for name, new in self._rebuilt(checkpoint).items()
            if new.is_floating_point() and not new.isnan().all()
        }

    def _rebuilt(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        try:
            with torch.random.fork_rng([]):  # the generator may be a trainer's
                return self._owner.rebuild(checkpoint).state_dict()
        except Exception as error:  # not our code, which may raise anything
            raise StartupError(f"The tensors do not fit the model: {first_line(error).rstrip('.')}.") from None

    def _check(self, tensors: dict[str, Tensor], unfinished: Collection[str] = ()) -> WeightUpdate:
        state = self._owner.module.state_dict()
        for name, tensor in tensors.items():
            if tensor.is_floating_point() != state[name].is_floating_point():
                raise StartupError(f"{name} is {tensor.dtype}, which cannot stand for {state[name].dtype}.")
        whole = {state[name].data_ptr() for name in tensors if name not in unfinished}
        names = {name for name, each in self._owner.module.named_parameters() if each.data_ptr() in whole}
        return WeightUpdate(names, partial(_copy, tensors, state))


def _copy(tensors: dict[str, Tensor], state: dict[str, Tensor], advance: Callable[[int], None]) -> None:
    for name, tensor in tensors.items():
        state[name].copy_(tensor)
        advance(tensor.nbytes)
