from torch import Tensor

from headrace.layers.weights import Scope


class Linear:
    """Projections of one input, fused into one product. `parts` gives each one's name and number of outputs."""

    def __init__(self, scope: Scope, parts: dict[str, int], inputs: int, bias: bool = False) -> None:
        self.ops = scope.ops
        self.weight = scope.matrix({f"{name}.weight": outputs for name, outputs in parts.items()}, inputs)
        self.bias = scope.vector({f"{name}.bias": outputs for name, outputs in parts.items()}) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, self.weight.value, self.bias.value if self.bias else None)


class Embedding(Linear):
    """Called like any `Linear`, it is the head that is tied to it."""

    def lookup(self, token_ids: Tensor) -> Tensor:
        return self.ops.embed(token_ids, self.weight.value)


class RMSNorm:
    def __init__(self, scope: Scope, size: int, eps: float) -> None:
        self.ops = scope.ops
        self.weight = scope.vector({"weight": size})
        self.eps = eps

    def __call__(self, residual: Tensor, update: Tensor | None) -> Tensor:
        """Adds the last block's output to the residual stream, in place, and norms the sum."""
        return self.ops.add_norm(residual, update, self.weight.value, self.eps)


class GatedMLP:
    def __init__(self, gate_up: Linear, down: Linear) -> None:
        self.gate_up = gate_up
        self.down = down

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.down.ops.swiglu(self.gate_up(x)))
