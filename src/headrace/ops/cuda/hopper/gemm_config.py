"""What the Hopper GEMM kernels take, and how a problem is cut into tiles."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from math import log2
from typing import NamedTuple

import torch

from headrace.ops.activation import Activation
from headrace.ops.cuda.tuning_table import dense_problem, grouped_problem
from headrace.ops.moe_types import Gating
from headrace.ops.quant import QuantDtype, QuantScheme
from headrace.ops.sizes import ceil_div, round_up
from headrace.ops.types import Matrix

SM_SHARED_BYTES = 228 << 10
RESERVED_BYTES = 1024  # by the system, for each block
FEWEST_STAGES, MOST_STAGES = 3, 16
TOKEN_BUCKETS = (16, 32, 48, 64, 96, 128, 160, 192, 224, 256, 384, 512, 768, 1024, 8192)
"""Each has a config for up to so many tokens, and the last for any more."""
MOST_PLAIN_TOKENS = 256  # with more, and 16-bit weights, cuBLAS is as fast
ACTIVATIONS = (Activation.NONE, Activation.SILU, Activation.GELU_TANH)
CODE_DTYPES = {QuantDtype.INT8: torch.int8, QuantDtype.FP8: torch.float8_e4m3fn}
UNGATED = Gating(activation=Activation.NONE)


class GemmProblem(NamedTuple):
    """All but the number of tokens."""

    n: int
    k: int
    dtype: torch.dtype  # of the output
    x_dtype: torch.dtype
    scheme: QuantScheme | None
    gated: bool = False
    gating: Gating = UNGATED  # its activation also applies without a gate
    adds: bool = False
    experts: int = 0  # in a grouped GEMM
    top_k: int = 0

    @property
    def name(self) -> str:
        """In the tuning table."""
        formats = (self.scheme, self.x_dtype.itemsize)
        if self.experts:
            return grouped_problem(self.top_k, self.experts, self.n, self.k, self.gated, *formats)
        return dense_problem(self.n, self.k, *formats)

    @property
    def weight_bits(self) -> int:
        return self.scheme.code.bits if self.scheme else 16

    @property
    def dequantizes(self) -> bool:
        return self.scheme is not None and self.x_dtype.itemsize == 2

    @property
    def is_supported(self) -> bool:
        slope, _, _, activation, weighs_inputs = self.gating
        if weighs_inputs or activation not in ACTIVATIONS or (slope != 1 and activation != Activation.SILU):
            return False
        if self.dtype.itemsize != 2 or self.n % 16 or self.k * self.weight_bits % 128:  # TMA moves rows of 16 bytes
            return False
        if self.scheme is None:
            return True
        code, group, zeros = self.scheme[:3]
        if zeros and code != QuantDtype.INT4:
            return False
        if group >= self.k:
            return True
        if self.dequantizes and code.bits == 8 and self.dtype == torch.float16:  # too narrow for their scales
            return False
        return (
            group >= 16 and group.bit_count() == 1 if self.dequantizes else code == QuantDtype.FP8 and group % 128 == 0
        )


class GemmConfig(NamedTuple):
    block_m: int
    consumers: int  # warpgroups, of 64 rows of weights each
    block_k: int
    splits: int = 1
    multicast: int = 1
    blocks_per_sm: int = 1


LARGEST_CONFIG = GemmConfig(256, 2, 0, multicast=2)
GROUPED_CONFIGS = (
    *(GemmConfig(block_m, 2, 0, blocks_per_sm=2) for block_m in (16, 32, 64)),
    *(GemmConfig(block_m, 3, 0) for block_m in (16, 32, 64, 128)),
    GemmConfig(128, 4, 0),
)


def find_problem(
    matrix: Matrix, dtype: torch.dtype, gated: bool, gating: Gating, adds: bool = False, top_k: int = 0
) -> GemmProblem | None:
    """With quantised inputs where the scheme and the kernels allow them. None if the kernels do not take it."""
    scheme, experts = matrix.scheme, matrix.stacked if top_k else 0
    if scheme is None and matrix.data.dtype != dtype:
        return None
    x_dtypes = [CODE_DTYPES[scheme.code], dtype] if scheme and scheme.quantizes_inputs else [dtype]
    for x_dtype in x_dtypes:
        problem = GemmProblem(
            matrix.outputs, matrix.inputs, dtype, x_dtype, scheme, gated, gating, adds, experts, top_k
        )
        if problem.is_supported:
            return problem
    return None


def store_m(problem: GemmProblem, config: GemmConfig) -> int:
    """The tokens whose outputs are in shared memory at once."""
    most = (256 if problem.gated else 128) // (4 if config.blocks_per_sm > 1 else 2 if problem.experts else 1)
    own = config.block_m // config.splits
    return next(size for size in range(min(own, most), 0, -8) if own % size == 0)


def shared_bytes(problem: GemmProblem, config: GemmConfig) -> int:
    partial_sums = 256 * config.consumers * config.block_m if config.splits > 1 else 0
    return max(stages(problem, config) * _stage_bytes(problem, config), partial_sums) + _other_bytes(problem, config)


def stages(problem: GemmProblem, config: GemmConfig) -> int:
    """As many as shared memory holds. Beside small tiles there is room for the kernels before and after to overlap."""
    room = (SM_SHARED_BYTES - (4096 if config.block_m < 128 else 0)) // config.blocks_per_sm - RESERVED_BYTES
    return min(MOST_STAGES, (room - _other_bytes(problem, config)) // _stage_bytes(problem, config))


def _stage_bytes(problem: GemmProblem, config: GemmConfig) -> int:
    return config.block_k * (8 * config.consumers * problem.weight_bits + config.block_m * problem.x_dtype.itemsize)


def _other_bytes(problem: GemmProblem, config: GemmConfig) -> int:
    output = round_up(store_m(problem, config) * (64 if problem.gated else 128), 1024)
    token_tables = (8 if problem.experts else 4) * config.block_m
    return config.consumers * (output + token_tables) + 16 * MOST_STAGES


def with_block_k(problem: GemmProblem, config: GemmConfig) -> GemmConfig:
    """Rows of weights as long as TMA's swizzle, or shorter if 16-bit tokens would then leave too few stages."""
    config = config._replace(block_k=1024 // problem.weight_bits)
    while config.block_k * problem.x_dtype.itemsize > 128 and stages(problem, config) < FEWEST_STAGES:
        config = config._replace(block_k=config.block_k // 2)
    return config


def token_buckets(problem: GemmProblem) -> list[int]:
    return [tokens for tokens in TOKEN_BUCKETS if problem.scheme or tokens <= MOST_PLAIN_TOKENS]


def ranked_configs(problem: GemmProblem, tokens: int, sms: int) -> list[GemmConfig]:
    """Those that can run a bucket of tokens, the likeliest to be fastest first."""
    if problem.experts:
        default = _grouped_config(problem, tokens)
        others = (each for each in GROUPED_CONFIGS if each.consumers < 4 or not problem.dequantizes)
        configs = [default, *sorted(others, key=lambda each: abs(log2(each.block_m / default.block_m)))]
    else:
        configs = sorted(_dense_configs(problem, tokens, sms), key=partial(estimate_cycles, problem, tokens, sms))
        if tokens == TOKEN_BUCKETS[-1]:
            configs.insert(0, LARGEST_CONFIG)
    return list(dict.fromkeys(with_block_k(problem, config) for config in configs))


def _grouped_config(problem: GemmProblem, tokens: int) -> GemmConfig:
    """Most experts' tokens should fit one tile."""
    usual = tokens * problem.top_k / problem.experts
    if usual <= 8:
        return GemmConfig(16, 2, 0, blocks_per_sm=2)
    if problem.dequantizes:
        return GemmConfig(32 if usual <= 16 else 128, 3, 0)
    return GemmConfig(32 if usual <= 16 else 64, 2, 0, blocks_per_sm=2) if usual <= 48 else GemmConfig(128, 4, 0)


def _dense_configs(problem: GemmProblem, tokens: int, sms: int) -> Iterator[GemmConfig]:
    heights = {round_up(ceil_div(tokens, tiles), 16) for tiles in (1, 2, 3, 4, 6, 8)} | {32}
    for block_m, consumers, splits in product(sorted(heights), (1, 2, 3), (1, 2, 4)):
        if block_m > (128 if consumers == 3 else 256):  # for the registers that the sums take
            continue
        # A warpgroup that dequantises waits for its own results, so a second block finds the SM free.
        blocks_per_sm = 2 if problem.dequantizes and consumers <= 2 and block_m * consumers <= 128 else 1
        config = with_block_k(problem, GemmConfig(block_m, consumers, 0, splits, 1, blocks_per_sm))
        blocks = ceil_div(tokens, block_m) * ceil_div(problem.n, 64 * consumers) * splits
        can_split = blocks <= sms * blocks_per_sm and block_m % (8 * splits) == 0
        if splits == 1 or (can_split and splits <= problem.k // config.block_k):
            yield config


def estimate_cycles(problem: GemmProblem, tokens: int, sms: int, config: GemmConfig) -> float:
    """It ranks configs. Its constants are fitted to a sweep on an H200."""
    block_m, consumers, _, splits, _, blocks_per_sm = config
    block_n, x_bytes = 64 * consumers, problem.x_dtype.itemsize
    blocks = ceil_div(tokens, block_m) * ceil_div(problem.n, block_n) * splits
    waves = ceil_div(blocks, sms if splits <= 2 else sms * 10 // 11)  # a cluster must fit within one GPC
    # In one block, for each input.
    loaded_bytes = block_n * problem.weight_bits / 8 + block_m * x_bytes
    multiplying = block_m * block_n * x_bytes / 4096
    if problem.dequantizes:
        dequantizing = 0.042 * block_n * (1 + 1 / (consumers * min(blocks_per_sm, waves)))
        cycles = max(multiplying + 0.82 * dequantizing, dequantizing)
    else:
        cycles = max(multiplying, 1.1 * x_bytes)
    inputs, epilogue = problem.k / splits, 190 + (2600 + 4.3 * block_m * consumers if splits > 1 else 0)
    return waves * (inputs * max(cycles, loaded_bytes / 97) + epilogue) + blocks * inputs * loaded_bytes / 33_000
