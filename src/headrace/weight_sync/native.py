"""Weight updates for a native model. They go through the start-up checkpoint loader, into the same memory."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from headrace.config.server_args import Flags
from headrace.errors import StartupError
from headrace.layers import MatrixWeight
from headrace.models import Checkpoint, Model, PoolingModel
from headrace.models.loader.checkpoint import HEAD, InMemoryCheckpoint
from headrace.models.loader.load import Weighted, WeightLoader
from headrace.models.quantization import choose_quant_config
from headrace.models.quantization.kv_cache import is_for_cache
from headrace.models.registry import adapt_checkpoint
from headrace.quoting import some
from headrace.speculative import MTP
from headrace.weight_sync.names import as_saved
from headrace.weight_sync.update import WeightUpdate


class NativeWeights:
    def __init__(self, model: Model, flags: Flags, config: dict[str, Any], mtp: MTP | None = None) -> None:
        """If an MTP layer drafts, it takes what an update has for it. Trainers often leave it out."""
        self._model = model
        self._flags = flags
        self._config = config
        self._mtp = mtp

    def tensors(self) -> Iterator[Tensor]:
        """The large ones."""
        return (
            each
            for weight in self._trained_matrices()
            if weight.rows
            for matrix in weight.matrices
            for each in matrix.tensors
        )

    def names(self) -> set[str]:
        """Those of all ranks that a trainer must send. Other vectors may be buffers, which it need not have."""
        vectors = (weight for weight in self._model.weights if not isinstance(weight, MatrixWeight))
        gains = {name for weight in vectors for name in weight.shapes if name.endswith(".weight")}
        return gains | {name for weight in self._trained_matrices() for name in weight.shapes}

    def from_folder(self, folder: Path) -> WeightUpdate:
        return self._check(self._adapt(Checkpoint(folder)), Checkpoint(folder), whole=True)

    def from_tensors(self, tensors: Mapping[str, Tensor], folder: Path) -> WeightUpdate:
        """`folder` has the checkpoint that was loaded last."""
        checkpoint = self._adapt(InMemoryCheckpoint(folder, tensors))
        declared = {name for weight in self._model.weights for name in weight.shapes}
        packed_weights = (each for weight in self._model.weights for each in weight.packed_weights.values())
        declared |= {name for each in packed_weights for name in each.tensors}
        declared |= set(filter(is_for_cache, checkpoint.tensors))
        if unknown := {each.name for name, each in checkpoint.tensors.items() if name not in declared}:
            saved = as_saved({name: tensors[name] for name in unknown & tensors.keys()}, self._flags, folder)
            usual = {name: tensor for name, tensor in tensors.items() if name not in unknown}
            checkpoint = self._adapt(InMemoryCheckpoint(folder, usual | saved))
        return self._check(checkpoint, InMemoryCheckpoint(folder, tensors), whole=False)

    def _trained_matrices(self) -> list[MatrixWeight]:
        """Not those of LoRAs that are a part of the model, as Phi-4's are. A trainer may well not have them."""
        return [weight for weight in _matrices(self._model) if not any(".lora_" in name for name in weight.shapes)]

    def _adapt(self, checkpoint: Checkpoint) -> Checkpoint:
        if isinstance(self._model, PoolingModel):
            return adapt_checkpoint(self._config, checkpoint, self._model.pooling)
        adapt_checkpoint(self._config, checkpoint)
        if not any(HEAD in weight.shapes for weight in self._model.weights) and not checkpoint.tie_head():
            raise StartupError(f"This model's {HEAD} is its embedding, but the two that were given differ.")
        return checkpoint

    def _check(self, adapted: Checkpoint, given: Checkpoint, whole: bool) -> WeightUpdate:
        fillings = [self._filling(self._model, adapted, whole)]
        if self._mtp and self._mtp.select(given).tensors:
            fillings.append(self._filling(self._mtp, given, whole))

        def write(advance: Callable[[int], None]) -> None:
            for filling in fillings:
                filling.run(advance)

        plain = {name for weight in self._model.weights for name in weight.shapes if name in adapted.tensors}
        packed_weights = (entry for weight in self._model.weights for entry in weight.packed_weights.items())
        packed = {name for name, packed_weight in packed_weights if packed_weight.tensors[0] in adapted.tensors}
        return WeightUpdate(plain | packed, write)

    def _filling(self, part: Weighted, checkpoint: Checkpoint, whole: bool) -> WeightLoader:
        self._check_packed_weights(part, checkpoint, whole)
        filling = WeightLoader(part, checkpoint, whole)
        filling.check_values()
        return filling

    def _check_packed_weights(self, part: Weighted, checkpoint: Checkpoint, whole: bool) -> None:
        """A matrix that came quantised must come so again, since the graphs were captured for its scheme."""
        given = {name.rpartition(".")[0] for name in checkpoint.tensors}
        packed = {
            name: (weight, packed_weight)
            for weight in _matrices(part)
            for name, packed_weight in weight.packed_weights.items()
            if whole or name.rpartition(".")[0] in given
        }
        if not packed:
            return
        dtypes = {stored.dtype for stored in checkpoint.tensors.values()}
        if dtypes <= {torch.float32, torch.bfloat16, torch.float16}:
            raise StartupError(f"These were loaded quantised, and need their codes and scales: {some(packed)}.")
        quant_config = choose_quant_config(self._config, checkpoint, self._flags.quantization)
        for name, (weight, old) in packed.items():
            new = quant_config.find(name, *weight.shapes[name])
            if new is None or new._replace(unpack=old.unpack) != old:
                raise StartupError(f"{name} is not quantised as it was when the engine started.")


def _matrices(part: Weighted) -> list[MatrixWeight]:
    return [weight for weight in part.weights if isinstance(weight, MatrixWeight)]
