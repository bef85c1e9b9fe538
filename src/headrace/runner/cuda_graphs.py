"""A pass over a step is recorded once for each shape, and replayed from then on."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from torch import Tensor

from headrace.contract.kv_cache import EngineLimits
from headrace.ops import Ops
from headrace.runner.input_buffers import Shape

KEPT_GRAPHS = 128  # where they are made on first use
LARGEST_MIXED_GRAPH = 2048  # tokens
HOST_BOUND_MULTIPLIES = 2e11  # in a layer; past this, an H100 is slower than the host that launches its kernels


def doublings(most: int) -> list[int]:
    return [min(1 << power, most) for power in range((most - 1).bit_length() + 1)]


def decoding(rows: int) -> Shape:
    return Shape(rows, rows, 1, rows)


def mixed(tokens: int, capacity: EngineLimits) -> Shape:
    """It holds any step of so many tokens."""
    return Shape(tokens, min(tokens, capacity.slots), tokens, tokens)


def graph_shapes(capacity: EngineLimits, largest_batch: int, layer_multiplies: float) -> list[Shape]:
    """The padded shapes worth a graph, in the order to try them: rows of one token, a row with drafts, any mix."""
    most_rows = min(largest_batch, capacity.slots, capacity.step_tokens)
    batches = {1, 2, 4, *range(8, 64, 8), *range(64, most_rows, 16), most_rows}
    host_bound = min(capacity.step_tokens, int(HOST_BOUND_MULTIPLIES / layer_multiplies))
    most_tokens = min(LARGEST_MIXED_GRAPH, host_bound)
    # An encoder's steps are nearly all large, and it has no graphs for decoding to spend the start on.
    large = range(2 * LARGEST_MIXED_GRAPH, host_bound + 1, LARGEST_MIXED_GRAPH) if capacity.disable_chunking else ()
    sizes = {8, 16, *range(32, 256, 32), *range(256, 512, 64), *range(512, most_tokens, 128), most_tokens}
    verified = min(1 + capacity.drafts, capacity.step_tokens)
    return [
        *(decoding(rows) for rows in sorted(batches) if rows <= most_rows),
        *([mixed(verified, capacity)._replace(rows=1)] if verified > 1 else []),
        *(mixed(tokens, capacity) for tokens in sorted(sizes) if tokens <= most_tokens),
        *(mixed(tokens, capacity)._replace(outputs=min(tokens, capacity.slots)) for tokens in large),
    ]


class GraphRunner:
    def __init__(self, ops: Ops, forward: Callable[[Shape], Tensor], capturable: bool = True) -> None:
        self._ops = ops
        self._capturable = capturable
        self._forward = forward
        self._padded_shapes: list[Shape] = []
        self._replays: OrderedDict[Shape, Callable[[], Tensor]] = OrderedDict()

    def capture_at_startup(self, shapes: list[Shape], prepare: Callable[[Shape], None]) -> None:
        self._padded_shapes = shapes
        for shape in sorted(shapes, reverse=True):  # largest first, so that the others fit in its scratch memory
            prepare(shape)
            _, self._replays[shape] = self._ops.capture(partial(self._forward, shape))

    def fit(self, shape: Shape) -> Shape:
        """The shape to pad a step to."""
        tokens = shape.tokens
        return next((each for each in self._padded_shapes if each.tokens >= tokens and each.holds(shape)), shape)

    def run(self, shape: Shape) -> Tensor:
        if replay := self._replays.get(shape):
            self._replays.move_to_end(shape)
            return replay()
        if self._ops.captures_at_startup or not self._capturable:
            return self._forward(shape)
        output, self._replays[shape] = self._ops.capture(partial(self._forward, shape))
        if len(self._replays) > KEPT_GRAPHS:
            self._replays.popitem(last=False)
        return output
