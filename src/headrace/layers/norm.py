"""RMSNorm and LayerNorm."""

import torch
from torch import Tensor

from headrace.layers.weights import Scope, VectorWeight
from headrace.ops import Norm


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
    """Gemma's RMSNorm, which scales by 1 + weight. The sum is float32, since 16 bits would lose most digits."""

    def _declare(self, scope: Scope, size: int) -> VectorWeight:
        return scope.declare(_OffsetWeight(scope, scope.named({"weight": size}), torch.float32))


class LayerNorm(RMSNorm):
    """LayerNorm without a bias."""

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
