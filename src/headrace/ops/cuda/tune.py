"""The autotuner: times the configs of the backend that runs a GEMM, and keeps the fastest for each bucket."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from headrace.ops.cuda import dispatch
from headrace.ops.cuda.gemm.call import GemmCall
from headrace.ops.cuda.hopper.gemm_config import TOKEN_BUCKETS
from headrace.ops.cuda.moe.call import GroupedGemmCall, gate_up_and_down
from headrace.ops.cuda.ops import CudaOps
from headrace.ops.cuda.tuning_table import Key
from headrace.ops.interface import MANY_TOKENS
from headrace.ops.moe_types import Routes
from headrace.ops.quant import QuantScheme
from headrace.ops.sizes import ceil_div
from headrace.ops.timing import best_time
from headrace.ops.types import Experts, Matrix

TOKENS = sorted({1, 2, 4, 8, *TOKEN_BUCKETS[:-1], 2 * MANY_TOKENS}, reverse=True)  # the first stands for all larger
BEYOND_L2_BYTES = 128 << 20  # of weights that a timing reads in turn, or they would stay in the cache
MOST_COPIES = 32
ROUTINGS = 4  # likewise, since few tokens read few experts
NOISE = 1.02  # the default, or the last choice, is kept unless it is slower by more: each config is one more compile

Config = tuple[int, ...]


@runtime_checkable
class Tunable(Protocol):
    def key(self, call: Any) -> Key: ...

    def candidates(self, call: Any) -> Sequence[Config]:
        """The first is the default."""

    def run(self, call: Any, config: Any) -> object: ...


class Timing(NamedTuple):
    key: Key
    config: Config
    seconds: float
    default_seconds: float


class DenseLayer(NamedTuple):
    outputs: int
    inputs: int
    scheme: QuantScheme | None = None

    def calls(self, ops: CudaOps) -> Iterator[list[GemmCall]]:
        """For each number of tokens, equal calls on copies of the weights."""
        matrices = [random_matrix(ops, *self)]
        copies = min(MOST_COPIES, ceil_div(BEYOND_L2_BYTES, matrices[0].data.nbytes))
        matrices += (random_matrix(ops, *self) for _ in range(copies - 1))
        for tokens in TOKENS:
            x = _random_inputs(ops, tokens, self.inputs)
            yield [GemmCall(ops.gpu, ops.batch_invariant, x, matrix) for matrix in matrices]


class MoELayer(NamedTuple):
    top_k: int
    experts: int
    hidden: int
    inner: int
    gate_up: QuantScheme | None = None
    down: QuantScheme | None = None

    def random_experts(self, ops: CudaOps) -> Experts:
        return Experts(
            random_matrix(ops, 2 * self.inner, self.hidden, self.gate_up, self.experts),
            random_matrix(ops, self.hidden, self.inner, self.down, self.experts),
        )

    def calls(self, ops: CudaOps) -> Iterator[Sequence[GroupedGemmCall]]:
        """For each number of tokens and each of the two GEMMs, equal calls with uniformly random routes."""
        experts = self.random_experts(ops)
        for tokens in TOKENS:
            x, layers = _random_inputs(ops, tokens, self.hidden), []
            for _ in range(ROUTINGS):
                weights, ids = torch.rand(tokens, max(self.experts, self.top_k), device=ops.device).topk(self.top_k)
                layers.append(gate_up_and_down(ops.gpu, ops.batch_invariant, x, Routes(ids.int(), weights), experts))
                dispatch.grouped_gemm(layers[-1][0])  # for the inputs of the second
            yield from zip(*layers, strict=True)


def tunable_calls(ops: CudaOps, layer: DenseLayer | MoELayer) -> Iterator[tuple[Tunable, Sequence[Any]]]:
    """One for each key of the table, with the most tokens of its bucket."""
    backends: Any = dispatch.GEMM if isinstance(layer, DenseLayer) else dispatch.MOE
    seen: set[Key] = set()
    for calls in layer.calls(ops):
        backend = dispatch.choose(backends, calls[0])
        if isinstance(backend, Tunable) and (key := backend.key(calls[0])) not in seen:
            seen.add(key)
            yield backend, calls


def tune(ops: CudaOps, layer: DenseLayer | MoELayer) -> Iterator[Timing]:
    last_choices: dict[tuple[str, str], Config] = {}
    for backend, calls in tunable_calls(ops, layer):
        key, configs = backend.key(calls[0]), backend.candidates(calls[0])
        times = {config: _time(ops, backend, calls, config) for config in dict.fromkeys(configs)}
        best = min(times, key=times.__getitem__)
        preferred = (each for each in (configs[0], last_choices.get(key[:2], best), best) if each in times)
        chosen = last_choices[key[:2]] = next(each for each in preferred if times[each] <= NOISE * times[best])
        yield Timing(key, chosen, times[chosen], times[configs[0]])


def random_matrix(ops: CudaOps, outputs: int, inputs: int, scheme: QuantScheme | None, stacked: int = 1) -> Matrix:
    """A GPU multiplies zeros faster."""
    matrix = ops.new_matrix(outputs, inputs, stacked, scheme)
    if scheme is None:
        matrix.data.normal_(0, 0.02)
        return matrix
    matrix.data.random_(0x78)  # no NaN
    for table in matrix.tensors[1:]:
        table.normal_(0, 1e-4)
    return matrix


def _random_inputs(ops: CudaOps, tokens: int, width: int) -> Tensor:
    return torch.randn(tokens, width, dtype=ops.activation_dtype, device=ops.device)


def _time(ops: CudaOps, backend: Tunable, calls: Sequence[Any], config: Config) -> float:
    def run() -> Tensor:
        for call in calls:
            backend.run(call, config)
        x: Tensor = calls[0].x
        return x

    try:
        run()  # compiles
    except OutOfResources:
        return float("inf")
    return best_time(ops.capture(run)[1], ops.device, trials=3, repeats=2) / len(calls)
