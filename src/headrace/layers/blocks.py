from torch import Tensor

from headrace.layers.weights import Scope
from headrace.ops import Norm


class RMSNorm:
    def __init__(self, scope: Scope, size: int, eps: float) -> None:
        self.ops = scope.ops
        self.weight = scope.vector({"weight": size})
        self.eps = eps

    @property
    def value(self) -> Norm:
        return Norm(self.weight.value, self.eps)

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.norm(x, self.value)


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
        return self.ops.linear(
            x, self.weight.value, bias, norm=norm.value if norm else None, gated=gated, residual=residual
        )


class Embedding(Linear):
    """Called like any `Linear`, it is the head that is tied to it."""

    def lookup(self, token_ids: Tensor) -> Tensor:
        return self.ops.embed(token_ids, self.weight.value)


class GatedMLP:
    def __init__(self, norm: RMSNorm, gate_up: Linear, down: Linear) -> None:
        self.norm = norm
        self.gate_up = gate_up
        self.down = down

    def __call__(self, residual: Tensor) -> None:
        self.down(self.gate_up(residual, norm=self.norm, gated=True), residual=residual)
