"""Reads the LoRA adapters that PEFT saves, and maps their A and B matrices to the model's weight names."""

import hashlib
import logging
import re
from collections.abc import Iterator, Mapping
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from headrace.config.lora import ADAPTER_WEIGHTS, PICKLED_ADAPTER
from headrace.config.pooling import Pooling
from headrace.errors import StartupError
from headrace.models.loader.checkpoint import EMBEDDING, HEAD, Checkpoint
from headrace.models.loader.tensor_index import Stored
from headrace.models.loader.torch_bin import read_pickled
from headrace.models.lora.peft_config import PeftConfig, read_peft_config
from headrace.models.registry import adapt_checkpoint, family_config

PREFIX = "base_model.model."
LORA_WEIGHT = re.compile(r"(.+?)(\.base_layer)?\.lora_(?:embedding_([AB])|([AB])\.weight)")
BASE_COPY = re.compile(r"(.+?)(?:\.base_layer)?\.weight")
EXPERT = re.compile(r"\.experts\.(\d+)\.(gate|up|down)_proj\.weight$")
STACKS = ("gate_up_proj", "down_proj")  # PEFT wraps a module of experts once for each, the first one innermost
PROBE = 4  # the size of a dummy matrix that stands in for a weight during a family's weight mapping

logger = logging.getLogger(__name__)


class Pair(NamedTuple):
    """LoRA's A (`down`) and B (`up`) for one weight, which gains `up @ down`. Both are float32."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    source: str  # what the adapter calls the weight


class PeftWeights(NamedTuple):
    digest: str
    pairs: dict[str, Pair]  # by the model's name for the weight


class PeftReader:
    def __init__(self, folder: Path, config: dict[str, Any], pooling: Pooling | None, has_weights: bool) -> None:
        """The arguments describe the base model."""
        self._folder = folder
        self._config = config
        self._pooling = pooling
        self._has_weights = has_weights

    def read(self, folder: Path, base_is_current: bool = True) -> PeftWeights:
        """`base_is_current` says that the embedding and the head in use are those of the base model's folder."""
        config, tensors = read_peft_config(folder), _read_tensors(folder)
        copies = {name: tensors.pop(name) for name in list(tensors) if not LORA_WEIGHT.fullmatch(name)}
        found = dict(_pairs(config, tensors))
        if not found:
            raise StartupError("It has no LoRA weights: its targets match nothing.")
        shapes = {name: (*pair.down.shape[:-2], PROBE, PROBE) for name, pair in found.items()}
        hidden = family_config(self._config).hidden_size
        found = {name: _fix_orientation(pair, hidden) if pair.down.ndim == 3 else pair for name, pair in found.items()}
        pairs = {
            name: _select_pair(name, stored, found[stored.name]) for name, stored in self._map_names(shapes).items()
        }
        self._check_copies(copies, base_is_current)
        digest = hashlib.sha256()
        for name, (down, up, _) in sorted(pairs.items()):
            for part in (f"{name} {len(down)}".encode(), down.contiguous().numpy().data, up.contiguous().numpy().data):
                digest.update(part)
        return PeftWeights(digest.hexdigest(), pairs)

    def _map_names(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Stored]:
        """Runs the family's weight mapping on dummy tensors with those names and shapes."""
        stand_ins = {name: Stored(Path(), 0, name, shape, "F32") for name, shape in shapes.items()}
        adapted = adapt_checkpoint(self._config, Checkpoint(self._folder, stand_ins), self._pooling).tensors
        arranged = {name: stored for name, stored in adapted.items() if stored.path == Path()}
        if dropped := shapes.keys() - {stored.name for stored in arranged.values()}:
            raise StartupError(f"It targets {min(dropped)}, which is not part of the language model that is served.")
        return arranged

    def _check_copies(self, copies: Mapping[str, Tensor], base_is_current: bool) -> None:
        """PEFT saves the embedding and the head beside their LoRA weights. They must still be the base model's."""
        if not copies:
            return
        base = self._open_base() if base_is_current else None
        matches = {name: BASE_COPY.fullmatch(name) for name in copies}
        sources = {f"{match[1]}.weight" if match else name: name for name, match in matches.items()}
        for name, stored in self._map_names(dict.fromkeys(sources, (PROBE, PROBE))).items():
            if name not in (EMBEDDING, HEAD):
                raise StartupError(f"It has the tensor {sources[stored.name]}, which is not a LoRA weight.")
            if base is None:
                logger.warning("An adapter's copy of %s is not used, and cannot be compared with the model's.", name)
            elif not _matches_base(base, name, copies[sources[stored.name]]):
                raise StartupError(f"It replaces {stored.name} with other values, which is not supported.")

    def _open_base(self) -> Checkpoint | None:
        try:
            return (
                adapt_checkpoint(self._config, Checkpoint(self._folder), self._pooling) if self._has_weights else None
            )
        except (StartupError, OSError):  # its files have gone since the start
            return None


def _matches_base(base: Checkpoint, name: str, tensor: Tensor) -> bool:
    """Whether `tensor` equals the base model's, up to a trainer's rounding to 16 bits."""
    name = name if name in base.tensors else EMBEDDING if name == HEAD else HEAD
    if name not in base.tensors or base.tensors[name].shape != tensor.shape:
        return False
    return all(
        torch.allclose(tensor[first : first + len(rows)].float(), rows.float(), rtol=2**-8, atol=1e-7)
        for _, first, rows in base.read([name])
    )


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    try:
        if (folder / ADAPTER_WEIGHTS).is_file():
            tensors = safetensors.torch.load_file(folder / ADAPTER_WEIGHTS)
        elif (folder / PICKLED_ADAPTER).is_file():
            tensors = read_pickled(folder / PICKLED_ADAPTER)
        else:
            raise StartupError(f"{folder} has neither {ADAPTER_WEIGHTS} nor {PICKLED_ADAPTER}.")
    except (SafetensorError, OSError) as error:
        raise StartupError(f"Its {ADAPTER_WEIGHTS} is damaged or incomplete: {error}") from None
    return {name.removeprefix(PREFIX): tensor for name, tensor in tensors.items()}


def _pairs(config: PeftConfig, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Pair]]:
    """Yields each parameter's name and LoRA weights. For a stack of experts, their first axis is the expert."""
    halves: dict[tuple[str, bool], dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        match = LORA_WEIGHT.fullmatch(name)
        assert match is not None
        if tensor.ndim != 2 or not tensor.is_floating_point() or not tensor.numel():
            raise StartupError(f"{name} is not a matrix of real numbers.")
        halves.setdefault((match[1], bool(match[2])), {})[match[3] or match[4]] = tensor.to(torch.float32, copy=True)
    for (module, inner), both in halves.items():
        if len(both) < 2:
            raise StartupError(f"It has only one of lora_A and lora_B for {module}.")
        stack = _stack_name(config, module, inner, nested=(module, True) in halves)
        target, name = (stack, stack) if stack else (module, f"{module}.weight")
        down, up, rank = both["A"], both["B"].mul_(config.scale(target)), config.rank(target)
        if len(down) != up.shape[1] or (len(down) % rank if stack else len(down) != rank):
            shapes = f"{list(down.shape)} and {list(up.shape)}"
            raise StartupError(f"Its config gives {target} the rank {rank}, but lora_A and lora_B are {shapes}.")
        if stack:  # `down` is expert-major, and `up` is rank-major
            down, up = down.unflatten(0, (-1, rank)), up.unflatten(1, (rank, -1)).permute(2, 0, 1)
        yield name, Pair(down, up, name)


def _stack_name(config: PeftConfig, module: str, inner: bool, nested: bool) -> str | None:
    if not module.endswith(".experts"):
        return None
    names = [f"{module}.{each}" for each in STACKS]
    if nested:
        return names[0] if inner else names[1]
    targeted = [name for name in names if any(f".{name}".endswith(f".{each}") for each in config.target_parameters)]
    if len(targeted) != 1:
        raise StartupError(f"It has one lora_A and lora_B for {module}, and target_parameters does not say for what.")
    return targeted[0]


def _fix_orientation(stack: Pair, hidden: int) -> Pair:
    """PEFT guesses which axis of a stack has the inputs. Where it guessed wrong, A and B are those of the transpose."""
    inputs, outputs = stack.down.shape[2], stack.up.shape[1]
    right = hidden == (outputs if stack.source.endswith("down_proj") else inputs)
    return stack if right else Pair(stack.up.mT, stack.down.mT, stack.source)


def _select_pair(name: str, stored: Stored, pair: Pair) -> Pair:
    """The LoRA weights for `stored`. From a stack, that is one projection of one expert."""
    steps = stored.view[1] if stored.view else ()
    if pair.down.ndim == 2 and set(steps) <= {Tensor.t}:  # A and B have one layout, even if W is transposed
        return pair
    if pair.down.ndim == 2 or not (match := EXPERT.search(name)):
        raise StartupError(f"It targets {pair.source}, which is not supported in this family.")
    down, up = pair.down[int(match[1])], pair.up[int(match[1])]
    if match[2] != "down":
        probe = reduce(lambda tensor, step: step(tensor), steps, torch.empty(PROBE, PROBE))
        interleaved, second = probe.stride(0) in (2, 2 * PROBE), match[2] == "up"
        up = up[int(second) :: 2] if interleaved else up.tensor_split(2)[int(second)]
    return Pair(down, up, pair.source)
