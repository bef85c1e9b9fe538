"""Launches `gemm.cu` and `grouped_gemm.cu`."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from headrace.ops.cuda.gpu import Gpu
from headrace.ops.cuda.hopper.activations import quantize_per_token
from headrace.ops.cuda.hopper.driver import Kernel, TensorMap, tensor_map
from headrace.ops.cuda.hopper.gemm_config import (
    TOKEN_BUCKETS,
    GemmConfig,
    GemmProblem,
    ranked_configs,
    shared_bytes,
    stages,
    store_m,
    token_buckets,
    with_block_k,
)
from headrace.ops.cuda.hopper.source import Source, assemble, load, wgmma
from headrace.ops.cuda.tuning_table import Key, tuned
from headrace.ops.sizes import ceil_div
from headrace.ops.types import Matrix, Norm

MOST_CANDIDATES = 6  # that the tuner times for a number of tokens


class Gemm:
    """One problem's kernels. Those for all numbers of tokens are compiled at once, so no request waits for one."""

    def __init__(self, gpu: Gpu, problem: GemmProblem) -> None:
        self._gpu = gpu
        self.problem = problem
        self._configs = [self._tuned(tokens) for tokens in token_buckets(problem)]
        self._kernels: dict[GemmConfig, Kernel] = {}
        self._load(self._configs)

    def key(self, tokens: int) -> Key:
        problem, bucket = self.problem, TOKEN_BUCKETS[_bucket_index(tokens)]
        return Key("wgmma moe" if problem.experts else "wgmma gemm", problem.name, bucket)

    def load_candidates(self, tokens: int) -> list[GemmConfig]:
        """For the tuner. The first is the default."""
        configs = ranked_configs(self.problem, self.key(tokens).tokens, self._gpu.num_sms)[:MOST_CANDIDATES]
        self._load(configs)
        return configs

    def dense(
        self, output: Tensor, x: Tensor, matrix: Matrix, bias: Tensor | None, norm: Norm | None,
        config: GemmConfig | None = None,
    ) -> None:  # fmt: skip
        """Only quantising can take a norm."""
        problem, (tokens, width) = self.problem, output.shape
        config = config or self._configs[_bucket_index(tokens)]
        kernel = self._kernels[config]
        x, x_scales = self._inputs(x, norm)
        output_box = (32 if problem.gated else 64, store_m(problem, config))
        output_map = tensor_map(output.data_ptr(), output.dtype, (width, tokens), (2 * width,), output_box)
        x_sizes, x_box = (problem.k * x.itemsize, tokens), (128, config.block_m // config.multicast)
        x_map = tensor_map(x.data_ptr(), torch.uint8, x_sizes, (x.stride(0) * x.itemsize,), x_box)
        clusters = ceil_div(tokens, config.block_m) * ceil_div(problem.n, 64 * config.consumers * config.multicast)
        if config.splits == 1:
            clusters = min(clusters, self._gpu.num_sms * config.blocks_per_sm // config.multicast)
        blocks, weight_map = clusters * config.splits * config.multicast, _weight_map(problem, config, matrix)
        kernel(blocks, output_map, x_map, weight_map, matrix.scales, matrix.zeros, bias, x_scales, tokens)

    def grouped(
        self, output: Tensor, x: Tensor, stack: Matrix, bias: Tensor | None, order: Tensor, starts: Tensor,
        config: GemmConfig | None = None,
    ) -> None:  # fmt: skip
        config = config or self._configs[_bucket_index(len(order) // self.problem.top_k)]
        kernel = self._kernels[config]
        x, x_scales = self._inputs(x, None)
        blocks, weight_map = self._gpu.num_sms * config.blocks_per_sm, _weight_map(self.problem, config, stack)
        kernel(blocks, weight_map, output, x, stack.scales, stack.zeros, bias, x_scales, order, starts)

    def _tuned(self, tokens: int) -> GemmConfig:
        """A config is tuned without the epilogue, on which its BLOCK_K depends."""
        configs = ranked_configs(self.problem, tokens, self._gpu.num_sms)
        shapes = {each._replace(block_k=0) for each in configs}
        config = tuned(self._gpu, self.key(tokens), configs[0], lambda each: each._replace(block_k=0) in shapes)
        return with_block_k(self.problem, config)

    def _load(self, configs: Sequence[GemmConfig]) -> None:
        missing = [config for config in dict.fromkeys(configs) if config not in self._kernels]
        self._kernels.update(zip(missing, load([source(self.problem, config) for config in missing]), strict=True))

    def _inputs(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor | None]:
        dtype = self.problem.x_dtype
        return (x, None) if x.dtype == dtype else quantize_per_token(self._gpu, x, dtype, norm)


@cache
def gemm_for(gpu: Gpu, problem: GemmProblem) -> Gemm:
    return Gemm(gpu, problem)


def _bucket_index(tokens: int) -> int:
    return bisect_left(TOKEN_BUCKETS, min(tokens, TOKEN_BUCKETS[-1]))


def source(problem: GemmProblem, config: GemmConfig) -> Source:
    code, group, zeros = problem.scheme[:3] if problem.scheme else (-1, problem.k, False)
    block_m = config.block_m
    # Experts have any number of tokens, so a large tile is computed at one of three heights.
    heights = [block_m // 2, block_m * 3 // 4, block_m] if problem.experts and block_m >= 128 else [block_m] * 3
    # A whole warpgroup loads where it has many rows to gather, or registers to give to the others.
    whole_warpgroup = block_m >= 128 if problem.experts else block_m > 128 and config.consumers == 2
    constants = {
        "THREADS": 128 * config.consumers + (128 if whole_warpgroup else 32),
        "SHARED_BYTES": shared_bytes(problem, config),
        "SHORT_M": heights[0],
        "MIDDLE_M": heights[1],
        "N": problem.n,
        "K": problem.k,
        "EXPERTS": problem.experts,
        "TOP_K": problem.top_k,
        "CODE": code,
        "GROUP": group if group < problem.k else 1 << 30,
        "ZEROS": zeros,
        "QUANTIZED_X": problem.x_dtype.itemsize == 1,
        "GATED": problem.gated,
        "ADDS": problem.adds,
        "STAGES": stages(problem, config),
        "STORE_M": store_m(problem, config),
        **{name.upper(): value for name, value in (problem.gating._asdict() | config._asdict()).items()},
    }
    cluster = config.splits * config.multicast
    functions = [
        *(wgmma("mma", each, problem.x_dtype, a_in_registers=problem.dequantizes) for each in sorted({*heights})),
        f"#define CLUSTER_DIMS {f'__cluster_dims__({cluster}, 1, 1)' if cluster > 1 else ''}",
    ]
    return assemble("grouped_gemm" if problem.experts else "gemm", problem.dtype, constants, functions)


def _weight_map(problem: GemmProblem, config: GemmConfig, matrix: Matrix) -> TensorMap:
    """As `PipelineStage::load_weights` describes it."""
    rows, row_bytes, half = len(matrix.data), problem.k * problem.weight_bits // 8, problem.n // 2
    count, steps = ((rows - half) // 8, (1, half, 8)) if problem.gated else (rows // 16, (1, 8, 16))
    strides = tuple(step * row_bytes for step in steps)
    box = (min(128, config.block_k * problem.weight_bits // 8), 8, 2, 4 * config.consumers)
    return tensor_map(matrix.data.data_ptr(), torch.uint8, (row_bytes, 8, 2, count), strides, box)
