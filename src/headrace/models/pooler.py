"""Pooling models, which give one vector for each input: embedders, rerankers, classifiers and reward models."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headrace.config.model_info import ScoreLayer, model_info
from headrace.config.pooling import Dense, Pooling
from headrace.errors import StartupError
from headrace.layers import Linear, Scope
from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.loader.weight_mapping import drop, rename
from headrace.models.model import Model
from headrace.ops import Activation, Batch

TORCH_ACTIVATIONS = {
    "Identity": Activation.NONE,
    "Tanh": Activation.TANH,
    "ReLU": Activation.RELU,
    "GELU": Activation.GELU,
    "SiLU": Activation.SILU,
}


class HeadLayer(NamedTuple):
    linear: Linear
    activation: Activation = Activation.NONE


@dataclass(frozen=True)
class PoolingModel(Model):
    pooling: Pooling
    head: Sequence[HeadLayer]

    @property
    def width(self) -> int:
        return self.head[-1].linear.weight.outputs if self.head else self.config.hidden_size

    @property
    def disable_chunking(self) -> bool:
        """Chunked prefill works only for a causal model's last token, which needs nothing but the KV cache."""
        return self.pooling.mode != "lasttoken" or self.encoder_only

    @property
    def default_context_length(self) -> int:
        return min(super().default_context_length, self.pooling.longest or self.context_length)

    def run(self, token_ids: Tensor, batch: Batch, outputs: Tensor) -> Tensor:
        if not (batch.media and self.media and self.media.vector_width):
            return super().run(token_ids, batch, outputs)
        present, embeds = (each.index_select(0, outputs) for each in (batch.media.present, batch.media.embeds))
        return torch.where(present, embeds[:, 0], super().run(token_ids, batch._replace(media=None), outputs))

    def tokens_to_pool(self, batch: Batch, outputs: Tensor) -> Tensor | None:
        """`outputs` are the inputs' last tokens."""
        if self.pooling.mode == "cls":
            return outputs - batch.positions.index_select(0, outputs)
        return outputs if self.pooling.mode == "lasttoken" else None

    def pool(self, hidden: Tensor, batch: Batch, outputs: Tensor) -> Tensor:
        vectors = hidden if self.pooling.mode in ("cls", "lasttoken") else self._reduce(hidden, outputs, batch)
        for layer in self.head:
            if self.pooling.classifies and layer is self.head[-1] and vectors.itemsize == 2:
                return _precise_scores(layer.linear, vectors)
            vectors = layer.linear(vectors, activation=layer.activation)
        return vectors

    def _reduce(self, hidden: Tensor, lasts: Tensor, batch: Batch) -> Tensor:
        """[tokens, width] -> [inputs, width]"""
        if self.pooling.mode == "mean":
            return self.ops.average(hidden, lasts, batch)
        if self.pooling.mode == "max":  # rows count from 1 here, and padding comes after them all
            rows = torch.bucketize(torch.arange(len(hidden), device=hidden.device), batch.starts, right=True)
            peaks = hidden.new_zeros(len(batch.starts) + 1, hidden.shape[1])
            peaks.scatter_reduce_(0, rows[:, None].expand_as(hidden), hidden, "amax", include_self=False)
            return peaks.index_select(0, rows.index_select(0, lasts))
        counts = batch.positions[:, None].float() + 1  # in float32, since these products could overflow float16
        lengths = counts.index_select(0, lasts)
        if self.pooling.mode == "weightedmean":
            return (self.ops.average(hidden * counts, lasts, batch) * 2 / (lengths + 1)).to(hidden.dtype)
        return (self.ops.average(hidden, lasts, batch) * lengths.sqrt()).to(hidden.dtype)


def _precise_scores(linear: Linear, x: Tensor) -> Tensor:
    """Scores in float64. In 16 bits close scores would tie, and float64 hides the batch-dependent summation order."""
    labels = torch.arange(linear.weight.outputs, dtype=torch.int32, device=x.device)
    scores = x.double() @ linear.ops.embed(labels, linear.weight.value).double().T
    return (scores + linear.bias.value if linear.bias else scores).float()


def adapt_head(checkpoint: Checkpoint, pooling: Pooling) -> None:
    """Maps the head's tensors, and adds the `model.` prefix that a bare backbone's checkpoint lacks."""
    drop(checkpoint, r"lm_head\.")
    if not pooling.classifies:
        drop(checkpoint, r"pooler\.")
        rename(checkpoint, {r"^(?!model\.)": "model."})
    for module in pooling.dense:
        tensors = Checkpoint(checkpoint.folder / module.folder).tensors
        checkpoint.tensors |= {f"{_name(module)}.{name}": stored for name, stored in tensors.items()}


def declare_head(scope: Scope, config: dict[str, Any], hidden: int, pooling: Pooling) -> list[HeadLayer]:
    def layer(declared: ScoreLayer, outputs: int) -> HeadLayer:
        linear = Linear(scope.plain.fixed, {declared.name: outputs}, hidden, declared.bias)
        return HeadLayer(linear, TORCH_ACTIVATIONS[declared.activation])

    if pooling.projection:
        return [layer(ScoreLayer("model.text_projection", bias=False), pooling.projection)]
    if not pooling.classifies:
        widths = [hidden, *(module.out_features for module in pooling.dense)]
        return [_dense(scope, module, width) for module, width in zip(pooling.dense, widths, strict=False)]
    *inner, last = model_info(config).score_head
    return [*(layer(each, hidden) for each in inner), layer(last, pooling.labels)]


def _dense(scope: Scope, module: Dense, width: int) -> HeadLayer:
    activation = TORCH_ACTIVATIONS.get(module.activation_function.rpartition(".")[2])
    if activation is None or module.use_residual or module.in_features != width:
        raise StartupError(
            f"{module.folder} is not supported. A Dense module must take {width} features, have no residual, and use "
            f"one of {', '.join(TORCH_ACTIVATIONS)}."
        )
    return HeadLayer(
        Linear(scope.plain.fixed, {f"{_name(module)}.linear": module.out_features}, width, module.bias), activation
    )


def _name(module: Dense) -> str:
    return f"dense_{module.folder}"
