"""Reference hyper-connections."""

import torch
from torch import Tensor

from headrace.ops.types import Collapsed, Mixing


def hyper_connections_pre(streams: Tensor, weights: Tensor, mixing: Mixing) -> Collapsed:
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


def hyper_connections_post(streams: Tensor, output: Tensor, shares: Tensor) -> None:
    sources = torch.cat([output, streams], dim=1).float().unflatten(1, (-1, output.shape[1]))
    streams.copy_((shares.unflatten(1, (sources.shape[1], -1)).mT @ sources).flatten(1))
