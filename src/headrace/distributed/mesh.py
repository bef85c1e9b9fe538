"""The device mesh: a rank's TP, DP-attention and PP process groups, and the rendezvous that creates them."""

import math
import socket
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
from msgspec import msgpack

from headrace.config.parallel import ParallelConfig, RankArgs, RankCoords
from headrace.config.server_args import Flags
from headrace.distributed.collectives import Group, Link, share
from headrace.distributed.process_groups import distributed, gloo_group, nccl_group
from headrace.distributed.rpc import FOR_EVER
from headrace.distributed.sockets import keeping_alive, own_address
from headrace.errors import StartupError
from headrace.ops import Ops

ABORT_SECONDS = 5.0

Value = TypeVar("Value")


class Mesh(NamedTuple):
    """A group of one rank is None. So the defaults describe a model on one device."""

    parallel: ParallelConfig = ParallelConfig()
    coords: RankCoords = RankCoords(0, 0, 0)
    attn_tp_group: Group | None = None  # this stage's ranks that have the same tokens
    attn_dp_group: Group | None = None  # this stage's ranks with the same attention TP rank
    prev_stage: Link | None = None  # of the pipeline; for the first stage, the last
    next_stage: Link | None = None
    ep_size: int = 1  # each run of consecutive ranks in the stage has a run of the experts
    whole_mlps: bool = False  # dense MLPs are replicated (--moe-dense-tp-size 1)
    world: Any = None

    @property
    def spreads_experts(self) -> bool:
        """A token's experts may be on other ranks than its attention."""
        return self.ep_size > 1 or self.attn_dp_group is not None

    @property
    def within_attn_dp_group(self) -> "Mesh":
        """The mesh of a module that one DP-attention rank runs by itself, in one stage."""
        parallel = ParallelConfig(attn_tp_size=self.parallel.attn_tp_size)
        coords = RankCoords(0, 0, self.coords.attn_tp_rank)
        ep_size = math.gcd(self.ep_size, parallel.attn_tp_size)
        return Mesh(parallel, coords, self.attn_tp_group, ep_size=ep_size, whole_mlps=self.whole_mlps)

    def own_experts(self, experts: int, attn_dp_rank: int) -> range:
        """The experts of the rank that has this attention TP rank in the given DP-attention rank."""
        ep_rank = (attn_dp_rank * self.parallel.attn_tp_size + self.coords.attn_tp_rank) // self._moe_tp_size
        return share(experts, ep_rank, self.ep_size)

    def own_expert_units(self, inner: int) -> range:
        """This rank's shard of an expert's intermediate size. Ranks with the same experts shard each of them."""
        index = (self.coords.attn_dp_rank * self.parallel.attn_tp_size + self.coords.attn_tp_rank) % self._moe_tp_size
        return share(inner, index, self._moe_tp_size)

    @property
    def _moe_tp_size(self) -> int:
        return self.parallel.attn_dp_size * self.parallel.attn_tp_size // self.ep_size

    def all_reduce_min(self, values: Sequence[int]) -> list[int]:
        """All-reduce (min) over all ranks. It blocks, so it is also a barrier."""
        tensor = torch.tensor(values, dtype=torch.int64)
        if self.world:
            self.world.allreduce(tensor, distributed.ReduceOp.MIN).wait()
        return tensor.tolist()


class Rendezvous:
    """The TCPStore where the ranks find each other. Rank 0 hosts it, on a socket that is listening already."""

    def __init__(self, rank_args: RankArgs, listener: socket.socket | None = None) -> None:
        self._rank_args = rank_args
        self._timeout = timedelta(seconds=rank_args.timeout)
        self._nccl: list[Any] = []
        with keeping_alive(rank_args):
            self._store = distributed.TCPStore(
                rank_args.host, rank_args.port, is_master=listener is not None, timeout=self._timeout,
                wait_for_workers=False, master_listen_fd=listener.detach() if listener else None,
            )  # fmt: skip
        self._store.set(f"arrived/{rank_args.rank}", "")

    def missing_ranks(self) -> list[int]:
        return [rank for rank in range(self._rank_args.ranks) if not self._store.check([f"arrived/{rank}"])]

    def broadcast_object(self, value: Value | None, kind: type[Value]) -> Value:
        """Returns rank 0's value, which the others wait for. It may be called once for each `kind`."""
        if self._rank_args.rank == 0:
            self._store.set(kind.__name__, msgpack.encode(value))
        return msgpack.decode(self._store.get(kind.__name__), type=kind)

    def gloo(self, name: str, ranks: Sequence[int]) -> Any:
        address = own_address(self._rank_args.host, self._rank_args.port)
        with keeping_alive(self._rank_args):
            backend = gloo_group(*self._members(name, ranks), self._timeout, address)
        backend._set_default_timeout(FOR_EVER)  # from here on, the watchdog judges what takes too long
        return backend

    def nccl(self, name: str, ranks: Sequence[int], device: torch.device) -> Any:
        backend = nccl_group(*self._members(name, ranks), FOR_EVER)
        self._nccl.append(backend)
        backend.allreduce(torch.zeros(1, device=device)).wait()  # NCCL connects lazily, which must precede capture
        return backend

    def mesh(self, flags: Flags, ops: Ops, world: Any) -> Mesh:
        parallel, rank = ParallelConfig.of(flags), self._rank_args.rank
        coords, tp_size = parallel.coords(rank), flags.tp_size
        on_gpu = ops.device.type == "cuda"
        has_own_gpu = on_gpu and flags.gpu_id_step > 0  # NCCL refuses two ranks on one
        # These are also barriers. Unlike a wait at the store, they fail when a rank dies, and outlast any download.
        self._check_uniform(world, on_gpu, "a GPU (--device)")
        self._check_uniform(world, has_own_gpu, "a GPU of their own (--gpu-id-step)")

        def connect(name: str, ranks: Sequence[int]) -> Any:
            return self.nccl(name, ranks, ops.device) if has_own_gpu else self.gloo(name, ranks)

        def group(name: str, first: int, count: int, step: int) -> Group | None:
            return Group(ops, connect(name, range(first, first + count * step, step))) if count > 1 else None

        attn_tp_group = group("attn_tp", rank - coords.attn_tp_rank, parallel.attn_tp_size, 1)
        first = rank - coords.attn_dp_rank * parallel.attn_tp_size
        dp_group = group("attn_dp", first, parallel.attn_dp_size, parallel.attn_tp_size)
        previous, links = (rank - tp_size) % parallel.ranks, {}
        for sender in sorted({previous, rank}) if parallel.pp_size > 1 else ():  # in one order, or the ring deadlocks
            backend = connect("link", [sender, (sender + tp_size) % parallel.ranks])
            links[sender] = Link(ops, backend, parallel.pp_size + 1)
        options = (flags.ep_size, flags.moe_dense_tp_size == 1, world)
        return Mesh(parallel, coords, attn_tp_group, dp_group, links.get(previous), links.get(rank), *options)

    def abort(self) -> None:
        """Aborts NCCL kernels that wait for a dead rank. Each abort then blocks until its CUDA graphs are dropped."""
        backends, self._nccl = self._nccl, []
        threads = [threading.Thread(target=each.abort, name="headrace-abort", daemon=True) for each in backends]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(ABORT_SECONDS)

    def _check_uniform(self, world: Any, has: bool, what: str) -> None:
        """Nodes choose their own devices, but all must use the same backend."""
        count = torch.tensor([int(has)])
        world.allreduce(count).wait()
        if 0 < int(count) < self._rank_args.ranks:
            raise StartupError(
                f"{int(count)} of the {self._rank_args.ranks} ranks have {what}. Either all must, or none."
            )

    def _members(self, name: str, ranks: Sequence[int]) -> tuple[Any, int, int]:
        return distributed.PrefixStore(f"{name}/{ranks[0]}", self._store), ranks.index(self._rank_args.rank), len(ranks)
