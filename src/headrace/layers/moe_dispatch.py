"""Expert-parallel dispatch and combine: sends tokens to the ranks that have their experts, and sums the results.

The TP shards of one DP-attention rank have the same tokens. Each shard does an all-to-all with the matching shard of
every other DP-attention rank, and the shards then all-reduce what came back. Without DP attention nothing is sent,
since every rank already has every token.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from headrace.distributed import Mesh
from headrace.ops import Routes
from headrace.ops.moe_types import NO_EXPERT

Apply = Callable[[Tensor, Routes, Tensor | None], Tensor]
"""Runs this rank's experts, given tokens, their top-k ids and weights, and their LoRA slots."""


class MoEDispatch:
    def __init__(self, mesh: Mesh, experts: int, scored: int, device: torch.device) -> None:
        """The router scores `scored` ids. Those from `experts` on are zero experts, which return their input."""
        self._dp_group = mesh.attn_dp_group
        self._first_identity = experts if scored > experts and mesh.coords.attn_tp_rank == 0 else None
        # [DP-attention rank, expert id] -> the local expert id there. Padding (-1) indexes the last column.
        table = torch.full((mesh.parallel.attn_dp_size, scored + 1), NO_EXPERT, dtype=torch.int32)
        for attn_dp_rank, ids in enumerate(table):
            own = mesh.own_experts(experts, attn_dp_rank)
            ids[own.start : own.stop] = torch.arange(len(own))
        self._table = table.to(device)

    def __call__(self, x: Tensor, routes: Routes, lora_slots: Tensor | None, apply: Apply) -> Tensor:
        """Returns this TP shard's partial sum."""
        ids = self._table[:, routes.ids].contiguous()  # [DP-attention ranks, T, k]
        output = self._dispatch_and_combine(x, ids, routes.weights, lora_slots, apply)
        if self._first_identity is not None:
            identity_weights = routes.weights.masked_fill(routes.ids < self._first_identity, 0.0)
            output.add_(x * sum(identity_weights.split(1, dim=1)))  # summed in top-k order, to be batch-invariant
        return output

    def _dispatch_and_combine(
        self, x: Tensor, ids: Tensor, weights: Tensor, lora_slots: Tensor | None, apply: Apply
    ) -> Tensor:
        if (group := self._dp_group) is None:
            return apply(x, Routes(ids[0], weights), lora_slots)
        count = ids.shape[2]
        metadata = [weights.view(torch.int32), *([] if lora_slots is None else [lora_slots])]
        header = group.all_to_all(torch.cat([ids, *(each.expand(group.size, -1, -1) for each in metadata)], dim=2))
        sent, expected = (ids >= 0).any(2), (header[:, :, :count] >= 0).any(2)
        received = group.all_to_all(x.expand(group.size, -1, -1), sent, expected)

        own_ids, own_weights, own_lora_slots = (
            each.contiguous() for each in header.flatten(0, 1).tensor_split([count, 2 * count], 1)
        )
        routes = Routes(own_ids, own_weights.view(torch.float32))
        outputs = apply(received.flatten(0, 1), routes, None if lora_slots is None else own_lora_slots)
        return group.add_up(group.all_to_all(outputs.view(received.shape), expected, sent)).to(x.dtype)
