"""The roofline limit of a workload: its minimum bytes and FLOPs, at a measured bandwidth and GEMM rate."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch

from headrace.bench.workloads import Workload
from headrace.contract.kv_cache_spec import CrossAttentionSpec, StateSpec
from headrace.layers import MatrixWeight
from headrace.models import LanguageModel
from headrace.ops import Matrix, Ops, Quantized, QuantScheme, best_time

STREAMED_BYTES = 1 << 30  # far more than any cache holds


class Ceilings(NamedTuple):
    hardware: str
    bytes_per_second: float
    flops_per_second: float
    quantized_flops_per_second: float = 0  # with the model's quantised weights, which 8-bit arithmetic may multiply


def measure_ceilings(ops: Ops, layers: Iterable[MatrixWeight] = ()) -> Ceilings:
    """Each is the better of what torch and our own kernels reach."""
    on_cpu = ops.device.type == "cpu"
    inputs, side = (512, 2048) if on_cpu else (8192, 8192)

    def random(rows: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.randn(rows, inputs, dtype=dtype, device=ops.device)

    def fastest(*works: Callable[[], object]) -> float:
        return min(best_time(work, ops.device, *((32, 1) if on_cpu else (4, 8))) for work in works)

    weights = random(side, ops.activation_dtype)
    square = ops.new_matrix(side, inputs)
    ops.write_matrix(square, 0, weights)
    x = random(side, ops.activation_dtype)
    sums = x.new_zeros(side, side)  # a new output would cost page faults
    flops = 2 * side * side * inputs
    plain_rate = flops / fastest(lambda: ops.linear(x, square, residual=sums), lambda: x @ weights.T)

    quantized_rate = 0.0
    for scheme in {_with_inputs(each.scheme, each.inputs, inputs) for each in layers if each.scheme}:
        matrix = _random_quantized(ops, side, inputs, scheme)
        quantized_rate = max(quantized_rate, flops / fastest(partial(ops.linear, x, matrix, residual=sums)))

    tall = ops.new_matrix(STREAMED_BYTES // inputs // ops.weight_dtype.itemsize, inputs)
    for first in range(0, tall.outputs, side):
        ops.write_matrix(tall, first, weights)
    read_seconds = fastest(lambda: ops.linear(x[:1], tall), tall.data.view(torch.float32).sum)
    return Ceilings(_hardware(ops.device), STREAMED_BYTES / read_seconds, plain_rate, quantized_rate)


def roofline_seconds(workload: Workload, model: LanguageModel, ops: Ops, ceilings: Ceilings) -> float:
    """One pass over all prompts, then one for each further token. A pass is bound by reading or by arithmetic.

    GEMMs and attention are bounded separately, and a shared prefix is read once for the whole batch. Tokens are
    taken to choose their experts at random.
    """
    config = model.config
    head = config.vocab_size * config.hidden_size
    macs_per_token = model.token_macs
    layouts = [
        layer.spec.layout for layer in model.kv_layers if not isinstance(layer.spec, StateSpec | CrossAttentionSpec)
    ]
    state_bytes = 4 * sum(layer.spec.layout.state for layer in model.kv_layers)
    key_bytes = sum(each.entry_elements / each.stride * ops.cache_format(each).itemsize for each in layouts)
    matrix_bytes: Counter[float] = Counter()  # by the fraction of its experts that one token uses
    for matrix in model.layer_matrices:
        matrix_bytes[matrix.used / matrix.stacked] += matrix.nbytes
    gemm_rate = max(ceilings.flops_per_second, ceilings.quantized_flops_per_second)

    def bound(num_bytes: float, flops: float, flops_per_second: float) -> float:
        return max(num_bytes / ceilings.bytes_per_second, flops / flops_per_second)

    def one_pass(rows: list[tuple[int, int]]) -> float:
        """Each row is a request's length beyond the shared prefix, and its query length."""
        tokens = sum(new for _, new in rows)
        keys = workload.shared + sum(own for own, _ in rows)
        pairs = sum(new * (workload.shared + own - (new - 1) / 2) for own, new in rows)
        weights = sum(size * (1 - (1 - share) ** tokens) for share, size in matrix_bytes.items())
        gemms = bound(weights + model.head.weight.nbytes, 2 * (tokens * macs_per_token + len(rows) * head), gemm_rate)
        cache_bytes = keys * key_bytes + len(rows) * state_bytes
        return gemms + bound(cache_bytes, 2 * pairs * model.pair_macs, ceilings.flops_per_second)

    lengths = workload.lengths()
    seconds = one_pass([(own, own) for own, _ in lengths])
    for step in range(1, max(outputs for _, outputs in lengths)):
        seconds += one_pass([(own + step, 1) for own, outputs in lengths if step < outputs])
    return seconds


def _with_inputs(scheme: QuantScheme, inputs: int, new_inputs: int) -> QuantScheme:
    """A scale for each row stays so in a matrix of another width."""
    return scheme._replace(group=new_inputs) if scheme.group >= inputs else scheme


def _random_quantized(ops: Ops, outputs: int, inputs: int, scheme: QuantScheme) -> Matrix:
    codes = torch.randint(16 if scheme.code.bits == 4 else 0x78, (outputs, inputs), dtype=torch.uint8)  # no NaN
    scales = torch.full((outputs, scheme.groups(inputs)), 1e-3)
    matrix = ops.new_matrix(outputs, inputs, scheme=scheme)
    ops.write_matrix(matrix, 0, Quantized(scheme, codes, scales, torch.ones_like(scales) if scheme.zeros else None))
    return matrix


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        return f"{torch.get_num_threads()} CPU threads, {torch.backends.cpu.get_cpu_capability()}"
    return device.type
