"""Hyper-connections. A token's shares are a row of targets for the block's output, and one for each stream."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda.gpu import next_power_of_two
from headrace.ops.cuda.pdl import pdl_wait
from headrace.ops.custom.hyper_connections import Collapsed, HyperConnectionOps, Mixing
from headrace.ops.sizes import ceil_div
from headrace.ops.types import Matrix

if TYPE_CHECKING:
    from headrace.ops.cuda.ops import CudaOps


class CudaHyperConnectionOps(HyperConnectionOps):
    ops: "CudaOps"

    def pre(self, streams: Tensor, matrix: Matrix, mixing: Mixing) -> Collapsed:
        logits, tokens, count = self.ops.float32_gemm(streams, matrix, None), len(streams), mixing.streams
        width = streams.shape[1] // count
        x, blank = (streams.new_empty(tokens, width) for _ in range(2))
        collapsed = Collapsed(x, blank, logits.new_empty(tokens, count + count * count))
        hyper_connections_pre_kernel[(tokens,)](
            *collapsed, streams, logits, *mixing, matrix.outputs, width, *map(next_power_of_two, (count, width)),
            num_warps=16 if width > 1024 else 4, **self.ops.gpu.pdl,
        )  # fmt: skip
        return collapsed

    def post(self, streams: Tensor, output: Tensor, shares: Tensor) -> None:
        (tokens, width), block = output.shape, 1024
        count = streams.shape[1] // width
        hyper_connections_post_kernel[(tokens, ceil_div(width, block))](
            streams, output, shares, count, width, next_power_of_two(count), block, **self.ops.gpu.pdl
        )


@triton.jit
def _sinkhorn(logits: tl.tensor, real: tl.tensor, eps: tl.tensor, ROUNDS: tl.constexpr) -> tl.tensor:
    """Softmax and Sinkhorn normalisation of [from, to] logits."""
    mixing = tl.where(real, tl.exp(logits - tl.max(tl.where(real, logits, -1e30), 1)[:, None]), 0.0)
    mixing = tl.where(real, mixing / tl.maximum(tl.sum(mixing, 1), 1.0)[:, None] + eps, 0.0)
    for done in range(ROUNDS):
        if done > 0:
            mixing /= tl.maximum(tl.sum(mixing, 1) + eps, 1e-30)[:, None]
        mixing /= tl.maximum(tl.sum(mixing, 0) + eps, 1e-30)[None, :]
    return mixing


@triton.jit
def _load_logits(
    sources: tl.tuple, gain: tl.tensor, SET: tl.constexpr, offsets: tl.tensor, real: tl.tensor
) -> tl.tensor:
    logits, scales, bias = sources
    return tl.load(logits + offsets, real, 0.0) * gain * tl.load(scales + SET) + tl.load(bias + offsets, real, 0.0)


@triton.jit
def hyper_connections_pre_kernel(
    x: tl.tensor,
    blank: tl.tensor,
    shares: tl.tensor,
    streams: tl.tensor,
    logits: tl.tensor,
    STREAMS: tl.constexpr,
    scales: tl.tensor,
    bias: tl.tensor,
    norm_eps: tl.tensor,
    eps: tl.tensor,
    ROUNDS: tl.constexpr,
    LOGITS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_STREAMS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each token."""
    token = tl.program_id(0).to(tl.int64)
    numbers = tl.arange(0, BLOCK_STREAMS)
    columns = tl.arange(0, BLOCK_WIDTH)
    real = numbers < STREAMS
    sources = (logits + token * LOGITS, scales, bias)
    pdl_wait(USE_PDL)
    offsets = (token * STREAMS + numbers[:, None]) * WIDTH + columns[None, :]
    tile = tl.load(streams + offsets, real[:, None] & (columns[None, :] < WIDTH), 0.0).to(tl.float32)
    gain = tl.rsqrt(tl.sum(tl.sum(tile * tile, 0)) / (STREAMS * WIDTH) + norm_eps)
    weights = tl.sigmoid(_load_logits(sources, gain, 0, numbers, real)) + eps
    tl.store(x + token * WIDTH + columns, tl.sum(tile * weights[:, None], 0), columns < WIDTH)
    tl.store(blank + token * WIDTH + columns, 0.0, columns < WIDTH)
    if LOGITS > STREAMS:
        shares += token * (LOGITS - STREAMS)
        tl.store(shares + numbers, 2 * tl.sigmoid(_load_logits(sources, gain, 1, numbers + STREAMS, real)), real)
        square = (numbers[:, None] + 1) * STREAMS + numbers[None, :]
        inside = real[:, None] & real[None, :]
        mixing = _sinkhorn(_load_logits(sources, gain, 2, square + STREAMS, inside), inside, eps, ROUNDS)
        tl.store(shares + square, mixing, inside)


@triton.jit
def hyper_connections_post_kernel(
    streams: tl.tensor,
    output: tl.tensor,
    shares: tl.tensor,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_STREAMS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each token and block of columns."""
    token = tl.program_id(0).to(tl.int64)
    targets = tl.arange(0, BLOCK_STREAMS)[:, None]
    columns = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
    streams += token * STREAMS * WIDTH + columns
    shares += token * (STREAMS + 1) * STREAMS + targets
    pdl_wait(USE_PDL)
    mixed = tl.load(shares, targets < STREAMS) * tl.load(output + token * WIDTH + columns, columns < WIDTH)
    for stream in tl.static_range(STREAMS):
        share = tl.load(shares + (stream + 1) * STREAMS, targets < STREAMS)
        mixed += share * tl.load(streams + stream * WIDTH, columns < WIDTH)
    tl.debug_barrier()  # another thread may have yet to read what this one writes
    tl.store(streams + targets * WIDTH, mixed, (targets < STREAMS) & (columns < WIDTH))
