"""CUDA graphs (replay lists on a CPU): a forward pass is captured once for each shape, and replayed from then on."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from torch import Tensor

from headrace.contract.kv_cache import EngineLimits
from headrace.ops import Ops
from headrace.runner.input_buffers import Shape

KEPT_GRAPHS = 128  # for backends that capture on first use
LARGE_GRAPH_TOKENS = 2048  # larger graphs come at multiples of this, and hold no prompt logprobs
HOST_BOUND_MACS = 2e11  # per layer; past this, an H100 is slower than the host that launches its kernels


def powers_of_two(limit: int) -> list[int]:
    return [min(1 << power, limit) for power in range((limit - 1).bit_length() + 1)]


def decode_shape(rows: int) -> Shape:
    return Shape(rows, rows, 1, rows)


def mixed_shape(tokens: int, capacity: EngineLimits) -> Shape:
    """A shape that holds any step of that many tokens."""
    return Shape(tokens, min(tokens, capacity.slots), tokens, tokens)


def graph_shapes(capacity: EngineLimits, largest_batch: int, layer_macs: float) -> list[Shape]:
    """The padded shapes to capture, in the order to try them: decode batches, one row with drafts, mixed batches."""
    max_rows = min(largest_batch, capacity.slots, capacity.step_tokens)
    batches = {1, 2, 4, *range(8, 64, 8), *range(64, max_rows, 16), max_rows}
    host_bound = min(capacity.step_tokens, int(HOST_BOUND_MACS / layer_macs))
    max_tokens = min(LARGE_GRAPH_TOKENS, host_bound)
    large = range(2 * LARGE_GRAPH_TOKENS, host_bound + 1, LARGE_GRAPH_TOKENS)  # only a small model has any
    sizes = {8, 16, *range(32, 256, 32), *range(256, 512, 64), *range(512, max_tokens, 128), max_tokens}
    verified = min(1 + capacity.drafts, capacity.step_tokens)
    return [
        *(decode_shape(rows) for rows in sorted(batches) if rows <= max_rows),
        *([mixed_shape(verified, capacity)._replace(rows=1)] if verified > 1 else []),
        *(mixed_shape(tokens, capacity) for tokens in sorted(sizes) if tokens <= max_tokens),
        *(mixed_shape(tokens, capacity)._replace(outputs=min(tokens, capacity.step_samples)) for tokens in large),
    ]


class GraphRunner:
    def __init__(self, ops: Ops, forward: Callable[[Shape], Tensor], capturable: bool = True) -> None:
        self._ops = ops
        self._capturable = capturable
        self._forward = forward
        self._padded_shapes: list[Shape] = []
        self._graphs: OrderedDict[Shape, Callable[[], Tensor]] = OrderedDict()

    def capture_at_startup(self, shapes: list[Shape], prepare: Callable[[Shape], None]) -> None:
        self._padded_shapes = shapes
        for shape in sorted(shapes, reverse=True):  # largest first, so that the others fit in its scratch memory
            prepare(shape)
            _, self._graphs[shape] = self._ops.capture(partial(self._forward, shape))

    def fit(self, shape: Shape) -> Shape:
        """The shape to pad a step to."""
        tokens = shape.tokens
        return next((each for each in self._padded_shapes if each.tokens >= tokens and each.holds(shape)), shape)

    def run(self, shape: Shape) -> Tensor:
        if replay := self._graphs.get(shape):
            self._graphs.move_to_end(shape)
            return replay()
        if self._ops.captures_at_startup or not self._capturable:
            return self._forward(shape)
        output, self._graphs[shape] = self._ops.capture(partial(self._forward, shape))
        if len(self._graphs) > KEPT_GRAPHS:
            self._graphs.popitem(last=False)
        return output
