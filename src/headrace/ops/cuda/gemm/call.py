"""One call of a linear layer, as every GEMM backend takes it."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace.ops.cuda.gemm.dequant import arguments_of, dequantize_kernel
from headrace.ops.cuda.gemm.matmul import Epilogue
from headrace.ops.cuda.gpu import Gpu, next_power_of_two
from headrace.ops.cuda.norm_activation import apply_norm
from headrace.ops.cuda.tuning_table import dense_problem
from headrace.ops.interface import MANY_TOKENS
from headrace.ops.sizes import ceil_div
from headrace.ops.types import Matrix, Norm

DEQUANT_TOKENS = {4: 512, 8: 1024}  # by bits: from here on a matrix is dequantised once, and not for each M tile


def tuning_tokens(x: Tensor) -> int:
    return min(next_power_of_two(x.shape[0]), MANY_TOKENS)


class GemmCall(NamedTuple):
    """The arguments of `Ops.linear`. `x` is [M, K], and `matrix` is [N, K]."""

    gpu: Gpu
    batch_invariant: bool
    x: Tensor
    matrix: Matrix
    bias: Tensor | None = None
    norm: Norm | None = None
    epilogue: Epilogue = Epilogue()
    residual: Tensor | None = None
    output_dtype: torch.dtype | None = None  # if not that of `x`

    @property
    def bucket(self) -> int:
        """Backends choose by this and not by M, so that start-up can try every choice."""
        return tuning_tokens(self.x)

    @property
    def problem(self) -> str:
        """Its name in the tuning table."""
        return dense_problem(self.matrix.outputs, self.matrix.inputs, self.matrix.scheme, self.x.itemsize)

    @property
    def is_mixed(self) -> bool:
        """Float32 weights meet 16-bit activations."""
        return self.matrix.data.itemsize > self.x.itemsize

    @property
    def suits_plain_gemm(self) -> bool:
        """Sums may go in any order, and all has the dtype of `x`, if need be after dequantising the weights once."""
        if self.batch_invariant or self.is_mixed or self.output_dtype:
            return False
        return self.matrix.scheme is None or self.bucket >= DEQUANT_TOKENS[self.matrix.scheme.code.bits]

    def normed_x(self) -> Tensor:
        return apply_norm(self.gpu, self.x, self.norm) if self.norm else self.x

    def plain_weights(self) -> Tensor:
        matrix = self.matrix
        if matrix.scheme is None:
            return matrix.data
        plain, block_n, block_k = self.x.new_empty(matrix.outputs, matrix.inputs), 16, 512
        dequantize_kernel[(ceil_div(matrix.outputs, block_n), ceil_div(matrix.inputs, block_k))](
            plain, *arguments_of(matrix), matrix.outputs, matrix.inputs, block_n, block_k
        )
        return plain

    def output(self) -> Tensor:
        """The residual, or new memory."""
        if self.residual is not None:
            return self.residual
        width = self.matrix.outputs // 2 if self.epilogue.gated else self.matrix.outputs
        return self.x.new_empty(len(self.x), width, dtype=self.output_dtype)
