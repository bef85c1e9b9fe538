"""A model runner with KV offload: adds host pages, for the hierarchical cache and for PD transfers."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial

import torch

from headrace.config.server_args import Flags
from headrace.contract.kv_transfer import HostCacheConfig, SwapOps, TransferSpec
from headrace.contract.step import Masks, PendingResult, Step
from headrace.distributed import GlooKVTransport, Mesh
from headrace.errors import StartupError
from headrace.layers import KVCacheLayer
from headrace.runner.memory import HOST_SHARE, NodeShare, measure_memory, size
from headrace.runner.model_runner import ModelRunner
from headrace.runner.offload.copier import KVCopier
from headrace.runner.offload.host_pool import HostKVPool

DEFAULT_RATIO = 2.0
TRANSIT_RATIO = 1.0  # if host pages only stage PD transfers
STEP_BYTES = 1 << 30  # the most to load from the host before a step that other requests wait for

logger = logging.getLogger(__name__)


class OffloadRunner:
    """It is both a `Runner` and a `KVOffloader`."""

    def __init__(self, runner: ModelRunner, copier: KVCopier, flags: Flags, mesh: Mesh, share: NodeShare) -> None:
        self.mask_space = runner.mask_space
        self.expert_load = runner.expert_load
        self._runner = runner
        self._copier = copier
        name = f"{mesh.coords.pp_rank}/{mesh.coords.attn_tp_rank}"
        self._transport = GlooKVTransport(name, flags.disaggregation_timeout)
        # In a pipeline, a step gets to the drafter's layers only when it is sampled, so their moves wait for that.
        late = runner.draft_model.kv_layers if runner.draft_model and mesh.parallel.pp_size > 1 else []
        self._pools = list(self._host_pools([each for each in runner.kv_layers if each not in late]))
        self._late_pools = list(self._host_pools(late))
        self._after_sampling: dict[int, list[Callable[[], None]]] = {}  # by the id of a step in the pipeline
        self.room = self._plan_host_cache(flags, mesh, share)

    def forward(self, step: Step) -> None:
        self._runner.forward(step)
        if self._late_pools and step.slots:
            self._after_sampling[step.id] = []

    def sample(self, step: Step, masks: Masks | None) -> PendingResult:
        result = self._runner.sample(step, masks)
        for work in self._after_sampling.pop(step.id, ()):
            work()
        return result

    def move(self, moves: SwapOps) -> None:
        self._move(self._pools, moves)
        self._once_sampled(partial(self._move, self._late_pools, moves))

    def start_transfer(self, transfer_spec: TransferSpec) -> Future[str | None]:
        outcome: Future[str | None] = Future()
        pages = [
            host_pool.page(host_page)
            for host_pool in self._pools + self._late_pools
            for host_page in transfer_spec.transfer_pages[host_pool.group]
        ]
        self._once_sampled(lambda: self._transport.transfer(transfer_spec, pages, self._copier.fence(), outcome))
        return outcome

    def close(self) -> None:
        self._transport.close()
        self._copier.close()

    def _move(self, host_pools: Sequence[HostKVPool], moves: SwapOps) -> None:
        for host_pool in host_pools:
            self._copier.move(host_pool, moves.offloads[host_pool.group], moves.loads[host_pool.group])

    def _once_sampled(self, work: Callable[[], None]) -> None:
        if self._after_sampling:
            self._after_sampling[max(self._after_sampling)].append(work)
        else:
            work()

    def _host_pools(self, kv_layers: Sequence[KVCacheLayer]) -> Iterator[HostKVPool]:
        for index, group in enumerate(self._runner.capacity.groups):
            if caches := [each.cache for each in kv_layers if each.spec.group == group]:
                yield HostKVPool(index, caches)

    def _plan_host_cache(self, flags: Flags, mesh: Mesh, share: NodeShare) -> HostCacheConfig:
        """Each group has the same ratio of host pages to device pages."""
        capacity, keeps = self._runner.capacity, flags.enable_hierarchical_cache
        pools = [capacity.pool(group) for group in capacity.groups]
        device_bytes = max(1, sum(each.page_bytes * pools[each.group] for each in self._pools + self._late_pools))
        free = measure_memory(torch.device("cpu")).free // (share.ranks * share.engines)
        free = max(0, free - device_bytes) if self._runner.ops.device.type == "cpu" else free  # yet to be touched
        ratio = flags.hicache_size * 1e9 / device_bytes if flags.hicache_size else flags.hicache_ratio
        if ratio is None:
            ratio = min(DEFAULT_RATIO if keeps else TRANSIT_RATIO, HOST_SHARE * free / device_bytes)
        elif ratio * device_bytes > free:
            raise StartupError(
                f"The host KV cache needs {size(ratio * device_bytes)} for each rank, but only {size(free)} is free. "
                "Lower --hicache-ratio or --hicache-size, or leave them out."
            )
        wanted = [int(ratio * pool) for pool in pools]
        step_pages, *pages = mesh.all_reduce_min([max(1, STEP_BYTES * capacity.pages // device_bytes), *wanted])
        if not all(pages):
            raise StartupError(
                f"{size(ratio * device_bytes)} of host memory is too little for a page of each kind. Raise "
                "--hicache-ratio or --hicache-size."
            )
        logger.info(
            "Host KV cache: %s for %s tokens, taken only as it is used.",
            *(size(ratio * device_bytes), f"{max(pages) * capacity.page_size:,}"),
        )
        return HostCacheConfig(tuple(pages), step_pages, keeps)
