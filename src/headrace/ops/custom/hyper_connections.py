"""The ops of hyper-connections (DeepSeek-V4's mHC)."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace.ops.interface import CustomOps
from headrace.ops.reference import matrices
from headrace.ops.types import Matrix


class Mixing(NamedTuple):
    """Hyper-connections between n residual streams. A GEMM of the normed streams gives three sets of logits.

    Sigmoids of the first n weigh the streams for a block's input, and twice those of the next n its output for each
    stream. The n x n after them say how much of each stream goes to each, after a softmax over the targets and
    `rounds` of Sinkhorn normalisation. The GEMM may have only the first set.
    """

    streams: int
    scales: Tensor  # float32, one for each set
    bias: Tensor  # float32, added after them
    norm_eps: float
    eps: float  # added to the first weights, to the softmax, and to each sum that divides
    rounds: int


class Collapsed(NamedTuple):
    """The result of `pre`: a block's input, and the weights for `post`."""

    x: Tensor  # [T, width]
    blank: Tensor  # zeros like it, for the block to add to
    shares: Tensor  # [T, n + n * n] float32


class HyperConnectionOps(CustomOps):
    def pre(self, streams: Tensor, matrix: Matrix, mixing: Mixing) -> Collapsed:
        """Reduces the residual streams, [T, n * width], to a block's input. The GEMM is in float32."""
        weights = matrices.read(matrix, torch.float32)
        count, eps, exact = mixing.streams, mixing.eps, streams.float()
        logits = exact @ weights.T * torch.rsqrt(exact.square().mean(1, keepdim=True) + mixing.norm_eps)
        sets = (torch.arange(len(weights), device=streams.device) // count).clamp(max=2)
        logits = logits * mixing.scales[sets] + mixing.bias
        x = ((logits[:, :count, None].sigmoid() + eps) * exact.unflatten(1, (count, -1))).sum(1).to(streams.dtype)
        shares = exact.new_zeros(len(x), count + count * count)
        if len(weights) > count:
            mixing_matrix = logits[:, 2 * count :].unflatten(1, (count, count)).softmax(2) + eps  # [T, from, to]
            for iteration in range(2 * mixing.rounds - 1):
                mixing_matrix = mixing_matrix / (mixing_matrix.sum(1 + iteration % 2, keepdim=True) + eps)
            shares = torch.cat([2 * logits[:, count : 2 * count].sigmoid(), mixing_matrix.flatten(1)], dim=1)
        return Collapsed(x, torch.zeros_like(x), shares)

    def post(self, streams: Tensor, output: Tensor, shares: Tensor) -> None:
        """In place: mixes the residual streams with each other, and adds a block's output to each."""
        sources = torch.cat([output, streams], dim=1).float().unflatten(1, (-1, output.shape[1]))
        streams.copy_((shares.unflatten(1, (sources.shape[1], -1)).mT @ sources).flatten(1))
