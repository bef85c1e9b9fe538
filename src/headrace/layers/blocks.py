from torch import Tensor

from headrace.layers.weights import Scope
from headrace.ops import Batch, Norm


class RMSNorm:
    def __init__(self, scope: Scope, size: int, eps: float) -> None:
        self.ops = scope.ops
        self.weight = scope.vector({"weight": size})
        self.eps = eps

    @property
    def value(self) -> Norm:
        return Norm(self.weight.value, self.eps)

    def __call__(self, x: Tensor, in_place: bool = False) -> Tensor:
        return self.ops.norm(x, self.value, in_place)


class LayerNorm(RMSNorm):
    """With no bias."""

    @property
    def value(self) -> Norm:
        return super().value._replace(centers=True)


class Linear:
    """Projections of one input, fused into one product. `parts` gives each one's name and number of outputs."""

    def __init__(self, scope: Scope, parts: dict[str, int], inputs: int, bias: bool = False) -> None:
        self.ops = scope.ops
        self.weight = scope.matrix({f"{name}.weight": outputs for name, outputs in parts.items()}, inputs)
        self.bias = scope.vector({f"{name}.bias": outputs for name, outputs in parts.items()}) if bias else None

    def __call__(
        self, x: Tensor, *, norm: RMSNorm | None = None, gated: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        """The keywords are those of `Ops.linear`."""
        bias = self.bias.value if self.bias else None
        if self.weight.order is not None:
            x, norm = (norm(x) if norm else x).index_select(1, self.weight.order), None
        return self.ops.linear(
            x, self.weight.value, bias, norm=norm.value if norm else None, gated=gated, residual=residual
        )


class Embedding(Linear):
    """Called like any `Linear`, it is the head that is tied to it."""

    def lookup(self, token_ids: Tensor) -> Tensor:
        return self.ops.embed(token_ids, self.weight.value)


class GatedMLP:
    def __init__(self, scope: Scope, hidden: int, inner: int, bias: bool = False) -> None:
        self.gate_up = Linear(scope, {"gate_proj": inner, "up_proj": inner}, hidden, bias)
        self.down = Linear(scope, {"down_proj": hidden}, inner, bias)

    def __call__(self, x: Tensor, norm: RMSNorm | None, residual: Tensor, batch: Batch) -> None:
        self.down(self.gate_up(x, norm=norm, gated=True), residual=residual)
