"""Takes tokens to the ranks that have their experts, and brings the results back.

The shards of a lane have the same tokens. So each sends them to its counterparts in the other lanes, and the lane then
adds up what its shards got back. With one lane there is nothing to send: every rank has every token already.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from headrace.distributed import Mesh
from headrace.ops import Routes
from headrace.ops.moe_types import NO_EXPERT

Apply = Callable[[Tensor, Routes, Tensor | None], Tensor]
"""This rank's experts, on tokens, their routes and the places of their adapters."""


class MoEDispatch:
    def __init__(self, mesh: Mesh, experts: int, scored: int, device: torch.device) -> None:
        """Of the `scored` ids, those from `experts` on pass their input through."""
        self._attn_dp_size = mesh.attn_dp_size
        self._first_identity = experts if scored > experts and mesh.place.shard == 0 else None
        # For each lane and id, the id on that lane's rank. Padding finds the last column.
        table = torch.full((mesh.layout.attn_dp_size, scored + 1), NO_EXPERT, dtype=torch.int32)
        for attn_dp_rank, ids in enumerate(table):
            own = mesh.own_experts(experts, attn_dp_rank)
            ids[own.start : own.stop] = torch.arange(len(own))
        self._table = table.to(device)

    def __call__(self, x: Tensor, routes: Routes, places: Tensor | None, apply: Apply) -> Tensor:
        """This shard's part of the sum."""
        ids = self._table[:, routes.ids].contiguous()  # [lanes, T, routes]
        total = self._abroad(x, ids, routes.weights, places, apply)
        if self._first_identity is not None:
            shares = routes.weights.masked_fill(routes.ids < self._first_identity, 0.0)
            total.add_(x * sum(shares.split(1, dim=1)))  # in the routes' order, whatever the batch
        return total

    def _abroad(self, x: Tensor, ids: Tensor, weights: Tensor, places: Tensor | None, apply: Apply) -> Tensor:
        if (attn_dp_size := self._attn_dp_size) is None:
            return apply(x, Routes(ids[0], weights), places)
        count = ids.shape[2]
        labels = [weights.view(torch.int32), *([] if places is None else [places])]
        header = attn_dp_size.exchange(
            torch.cat([ids, *(each.expand(attn_dp_size.size, -1, -1) for each in labels)], dim=2)
        )
        sent, expected = (ids >= 0).any(2), (header[:, :, :count] >= 0).any(2)
        guests = attn_dp_size.exchange(x.expand(attn_dp_size.size, -1, -1), sent, expected)

        own_ids, own_weights, own_places = (
            each.contiguous() for each in header.flatten(0, 1).tensor_split([count, 2 * count], 1)
        )
        routes = Routes(own_ids, own_weights.view(torch.float32))
        outputs = apply(guests.flatten(0, 1), routes, None if places is None else own_places)
        return attn_dp_size.add_up(attn_dp_size.exchange(outputs.view(guests.shape), expected, sent)).to(x.dtype)
