"""A linear layer for one token, where all the time goes to reading the weights."""

import triton
import triton.language as tl

from headrace.ops.cuda.chain import await_inputs


@triton.jit
def gemv_kernel(
    output: tl.tensor,
    x: tl.tensor,
    matrix: tl.tensor,
    bias: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    columns = tl.arange(0, BLOCK_INPUTS)[None, :]
    weights = matrix + tl.minimum(rows, OUTPUTS - 1).to(tl.int64)[:, None] * INPUTS + columns
    # Weights do not depend on the kernel before, so their first tile is on its way while that kernel finishes.
    tile = tl.load(weights, columns < INPUTS, 0.0, eviction_policy="evict_first")
    await_inputs(CHAINED)
    sums = tile.to(tl.float32) * tl.load(x + columns, columns < INPUTS, 0.0).to(tl.float32)
    for start in tl.static_range(BLOCK_INPUTS, INPUTS, BLOCK_INPUTS):
        inside = start + columns < INPUTS
        tile = tl.load(weights + start, inside, 0.0, eviction_policy="evict_first")
        sums += tile.to(tl.float32) * tl.load(x + start + columns, inside, 0.0).to(tl.float32)
    total = tl.sum(sums, 1)
    if bias is not None:
        total += tl.load(bias + rows, rows < OUTPUTS).to(tl.float32)
    tl.store(output + rows, total, rows < OUTPUTS)
