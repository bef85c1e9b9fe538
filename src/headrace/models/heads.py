"""Models that give one vector for each input: embedders, rerankers, classifiers and reward models."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from headrace.contract.checkpoint import named_architecture
from headrace.contract.errors import StartupError
from headrace.contract.pooling import Dense, Pooling
from headrace.layers import Linear, Scope
from headrace.models.checkpoint import Checkpoint
from headrace.models.layouts import drop, rename
from headrace.models.model import Model
from headrace.ops import Activation, Batch

TORCH_ACTIVATIONS = {
    "Identity": Activation.NONE,
    "Tanh": Activation.TANH,
    "ReLU": Activation.RELU,
    "GELU": Activation.GELU,
    "SiLU": Activation.SILU,
}


class Stage(NamedTuple):
    linear: Linear
    activation: Activation = Activation.NONE


@dataclass(frozen=True)
class PoolingModel(Model):
    pooling: Pooling
    head: Sequence[Stage]

    @property
    def width(self) -> int:
        return self.head[-1].linear.weight.outputs if self.head else self.config.hidden_size

    @property
    def whole_prompts(self) -> bool:
        """Only a causal model's last token needs nothing but the cache."""
        return self.pooling.mode != "lasttoken" or any(reader.spec.both_ways for reader in self.readers)

    @property
    def default_context_length(self) -> int:
        return min(super().default_context_length, self.pooling.longest or self.context_length)

    def forward(self, embeddings: Tensor, batch: Batch, outputs: Tensor) -> Tensor:
        """`outputs` are the inputs' last tokens."""
        if self.pooling.mode == "mean":
            vectors = self.ops.average(self.decoder.forward(embeddings, batch, None), outputs, batch)
        else:
            pooled = outputs - batch.positions.index_select(0, outputs) if self.pooling.mode == "cls" else outputs
            vectors = self.decoder.forward(embeddings, batch, pooled)
        for linear, activation in self.head:
            vectors = linear(vectors, activation=activation)
        return vectors


def adapt_head(checkpoint: Checkpoint, pooling: Pooling) -> None:
    """A bare backbone's names lack the prefix that its family declares."""
    drop(checkpoint, r"lm_head\.")
    if not pooling.classifies:
        drop(checkpoint, r"pooler\.")
        rename(checkpoint, {r"^(?!model\.)": "model."})
    for module in pooling.dense:
        tensors = Checkpoint(checkpoint.folder / module.folder).tensors
        checkpoint.tensors |= {f"{_name(module)}.{name}": stored for name, stored in tensors.items()}


def declare_head(scope: Scope, config: dict[str, Any], hidden: int, pooling: Pooling) -> list[Stage]:
    def stage(name: str, outputs: int, activation: Activation = Activation.NONE, bias: bool = True) -> Stage:
        return Stage(Linear(scope.plain, {name: outputs}, hidden, bias), activation)

    if not pooling.classifies:
        widths = [hidden, *(module.out_features for module in pooling.dense)]
        return [_dense(scope, module, width) for module, width in zip(pooling.dense, widths, strict=False)]
    architecture, labels = named_architecture(config), pooling.labels
    if architecture.startswith("Bert"):
        return [stage("pooler.dense", hidden, Activation.TANH), stage("classifier", labels)]
    if "Roberta" in architecture:
        return [stage("classifier.dense", hidden, Activation.TANH), stage("classifier.out_proj", labels)]
    if architecture == "Qwen2ForRewardModel":
        return [stage("score.0", hidden, Activation.RELU), stage("score.2", 1)]
    if architecture == "InternLM2ForRewardModel":
        return [stage("v_head", 1, bias=False)]
    return [stage("score", labels, bias=False)]


def _dense(scope: Scope, module: Dense, width: int) -> Stage:
    activation = TORCH_ACTIVATIONS.get(module.activation_function.rpartition(".")[2])
    if activation is None or module.use_residual or module.in_features != width:
        raise StartupError(
            f"{module.folder} is not supported. A Dense module must take {width} features, have no residual, and use "
            f"one of {', '.join(TORCH_ACTIVATIONS)}."
        )
    return Stage(Linear(scope.plain, {f"{_name(module)}.linear": module.out_features}, width, module.bias), activation)


def _name(module: Dense) -> str:
    return f"dense_{module.folder}"
