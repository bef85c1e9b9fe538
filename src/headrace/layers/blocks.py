from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from headrace.layers.adapters import LookupFactors
from headrace.layers.division import Division, stretch
from headrace.layers.weights import Scope, VectorWeight
from headrace.ops import Activation, Batch, Norm
from headrace.ops.sizes import ceil_div
from headrace.parallel import Group, Mesh


class RMSNorm:
    def __init__(self, scope: Scope, size: int, eps: float) -> None:
        self.ops = scope.ops
        self.weight = self._declare(scope, size)
        self.eps = eps

    @property
    def value(self) -> Norm:
        return Norm(self.weight.value, self.eps)

    def __call__(self, x: Tensor, in_place: bool = False, residual: Tensor | None = None) -> Tensor:
        return self.ops.norm(x, self.value, in_place, residual)

    def _declare(self, scope: Scope, size: int) -> VectorWeight:
        return scope.unrounded.vector({"weight": size})


class _OffsetWeight(VectorWeight):
    def write(self, name: str, first: int, rows: Tensor) -> None:
        super().write(name, first, rows.float() + 1)


class OffsetRMSNorm(RMSNorm):
    """Its gains are stored less one. In 16 bits the sum would lose most of their digits."""

    def _declare(self, scope: Scope, size: int) -> VectorWeight:
        return scope.declare(_OffsetWeight(scope, scope.named({"weight": size}), torch.float32))


class LayerNorm(RMSNorm):
    """With no bias."""

    @property
    def value(self) -> Norm:
        return super().value._replace(centers=True)


class BiasedLayerNorm(LayerNorm):
    def __init__(self, scope: Scope, size: int, eps: float) -> None:
        super().__init__(scope, size, eps)
        self.bias = scope.unrounded.vector({"bias": size})

    @property
    def value(self) -> Norm:
        return super().value._replace(bias=self.bias.value)


class Linear:
    """Projections of one input, fused into one product. `parts` gives each one's name and number of outputs."""

    def __init__(self, scope: Scope, parts: dict[str, int], inputs: int, bias: bool = False) -> None:
        self.ops = scope.ops
        self.weight = scope.matrix({f"{name}.weight": outputs for name, outputs in parts.items()}, inputs)
        self.weight.adaptable = scope.adapts
        self.bias = scope.vector({f"{name}.bias": outputs for name, outputs in parts.items()}) if bias else None
        self.summed: Group | None = None  # the ranks that have its other inputs

    def keep_outputs(self, runs: Sequence[range]) -> None:
        for weight in filter(None, (self.weight, self.bias)):
            weight.keep_rows(runs)

    def keep_inputs(self, run: range, summed: Group | None) -> None:
        """Without a group, its caller has to add up the ranks' outputs."""
        self.weight.keep_columns(run)
        self.summed = summed
        if self.bias and run.start:
            self.bias.keep_rows([])
            self.bias = None

    def __call__(
        self, x: Tensor, *, norm: RMSNorm | None = None, activation: Activation = Activation.NONE, gated: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """The keywords are those of `Ops.linear`."""
        if self.summed:
            return self.summed.sum(self._correct(x, norm, activation, gated, None), residual)
        return self._correct(x, norm, activation, gated, residual)

    def _correct(
        self, x: Tensor, norm: RMSNorm | None, activation: Activation, gated: bool, residual: Tensor | None
    ) -> Tensor:
        if not ((factors := self.weight.factors) and factors.active):
            return self._multiply(x, norm, activation, gated, residual)
        correction, x = factors.correction(), norm(x) if norm else x
        output = self._multiply(x, None, Activation.NONE, False, residual)
        return self.ops.correct(output, x, correction, activation, gated)

    def _multiply(
        self, x: Tensor, norm: RMSNorm | None, activation: Activation, gated: bool, residual: Tensor | None
    ) -> Tensor:
        bias = self.bias.value if self.bias else None
        if self.weight.order is not None:
            x, norm = (norm(x) if norm else x).index_select(1, self.weight.order), None
        return self.ops.linear(
            x,
            self.weight.value,
            bias,
            norm=norm.value if norm else None,
            activation=activation,
            gated=gated,
            residual=residual,
        )


class Vocabulary(Linear):
    """An output for each token. Ranks have equally many, so the last one's begin among those of the one before."""

    divisions = ()

    def __init__(self, scope: Scope, parts: dict[str, int], inputs: int) -> None:
        super().__init__(scope, parts, inputs)
        self.size = self.weight.rows
        self._shards: Group | None = None

    def divide(self, mesh: Mesh) -> None:
        if shards := mesh.shards:
            self._shards, each = shards, ceil_div(self.size, shards.size)
            self._first = min(shards.rank * each, self.size - each)
            self.keep_outputs([range(self._first, self._first + each)])

    def __call__(self, x: Tensor, **options: Any) -> Tensor:
        logits = super().__call__(x, **options)
        if self._shards is None:
            return logits
        *others, last = self._shards.gather(logits)
        return torch.cat([*others, last[:, self._shards.size * self.weight.rows - self.size :]], dim=1)


class Embedding(Vocabulary):
    """Called like any `Linear`, it is the head that is tied to it."""

    def __init__(self, scope: Scope, parts: dict[str, int], inputs: int) -> None:
        super().__init__(scope, parts, inputs)
        self.selection = scope.selection
        self.lookup_factors: LookupFactors | None = None

    def lookup(self, token_ids: Tensor) -> Tensor:
        embeddings, factors = self._find(token_ids), self.lookup_factors
        return factors.correct(embeddings, token_ids) if factors and factors.active else embeddings

    def _find(self, token_ids: Tensor) -> Tensor:
        if (shards := self._shards) is None:
            return self.ops.embed(token_ids, self.weight.value)
        rows = self.weight.rows
        found = self.ops.embed((token_ids - self._first).clamp_(0, rows - 1), self.weight.value)
        return shards.sum(found.masked_fill_((token_ids // rows != shards.rank)[:, None], 0.0))


class MLP:
    """If it is `gated`, `up` has the gates and then what they gate."""

    def __init__(self, up: Linear, down: Linear, activation: Activation, gated: bool = False) -> None:
        self.up = up
        self.down = down
        self._activation = activation
        self._gated = gated

    @property
    def divisions(self) -> Sequence[Division]:
        return [Division(self.down.weight.inputs, "units of an MLP", "dense")]

    def divide(self, mesh: Mesh) -> None:
        if mesh.shards and not mesh.whole_mlps:
            self.keep_units(mesh.shards)
            self.down.summed = mesh.shards

    def keep_units(self, shards: Group) -> None:
        """Its output is then this rank's part of a sum."""
        inner = self.down.weight.inputs
        own = shards.share(inner)
        self.up.keep_outputs([stretch(own, 1, half * inner) for half in range(1 + self._gated)])
        self.down.keep_inputs(own, None)

    def __call__(self, x: Tensor, norm: RMSNorm | None, residual: Tensor | None, batch: Batch) -> Tensor:
        return self.down(self.up(x, norm=norm, activation=self._activation, gated=self._gated), residual=residual)


class GatedMLP(MLP):
    def __init__(
        self, scope: Scope, hidden: int, inner: int, bias: bool = False, activation: Activation = Activation.SILU
    ) -> None:
        up = Linear(scope, {"gate_proj": inner, "up_proj": inner}, hidden, bias)
        super().__init__(up, Linear(scope, {"down_proj": hidden}, inner, bias), activation, gated=True)
