"""The executor of one DP-attention rank: sends every step to all of its workers, and the first of them answers."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from headrace.config.parallel import ParallelConfig
from headrace.contract.kv_transfer import KVOffloader, SwapOps, TransferSpec
from headrace.contract.step import Masks, PendingResult, Runner, Step, StepResult
from headrace.distributed import RpcClient


class Sample(Struct):
    """Asks a worker to sample a step that it has run."""

    step_id: int
    masked: list[int] | None = None
    bits: bytes = b""


class Collect(Struct):
    """Asks a worker for the result of the step that it sampled last."""


class CountExperts(Struct):
    pass


class RemoteResult:
    def __init__(self, rpc: RpcClient, rank: int) -> None:
        self._rpc = rpc
        self._rank = rank

    def ready(self) -> bool:
        return False

    def wait(self) -> StepResult:
        result: StepResult = self._rpc.ask(Collect(), StepResult, [self._rank]).result()[0]
        return result


class Executor:
    def __init__(self, local: Runner, rpc: RpcClient, parallel: ParallelConfig, attn_dp_rank: int) -> None:
        """`local` is rank 0's, which belongs to the first DP-attention rank."""
        ranks = parallel.attn_dp_group_ranks(attn_dp_rank)
        self.mask_space = np.empty_like(local.mask_space) if attn_dp_rank else local.mask_space
        self._local = None if attn_dp_rank else local
        self._rpc = rpc
        self._leader = ranks[0]
        self._others = [rank for rank in ranks if rank]
        self._tp_peers = ranks[1 : parallel.attn_tp_size]  # the other shards of the LM head

    def forward(self, step: Step) -> None:
        named = {lora_slot: replace(adapter, factors=None) for lora_slot, adapter in step.adapters.items()}
        self._rpc.tell(replace(step, adapters=named) if named else step, self._others)
        if self._local:
            self._local.forward(step)

    def sample(self, step: Step, masks: Masks | None) -> PendingResult:
        self._rpc.tell(Sample(step.id, [] if masks else None), self._tp_peers)  # so that all replay the same graph
        if self._local:
            return self._local.sample(step, masks)
        request = Sample(step.id, masks.samples, masks.bits.tobytes()) if masks else Sample(step.id)
        self._rpc.tell(request, [self._leader])
        return RemoteResult(self._rpc, self._leader)

    def expert_load(self) -> dict[int, list[int]]:
        if self._local:
            return self._local.expert_load()
        load: dict[int, list[int]] = self._rpc.ask(CountExperts(), dict[int, list[int]], [self._leader]).result()[0]
        return load


class ExecutorOffloader:
    """Offloads on all workers of a DP-attention rank. Each keeps its own shard of every host page."""

    def __init__(self, local: KVOffloader, rpc: RpcClient, parallel: ParallelConfig, attn_dp_rank: int) -> None:
        self._local = None if attn_dp_rank else local
        self._rpc = rpc
        self._others = [rank for rank in parallel.attn_dp_group_ranks(attn_dp_rank) if rank]

    def move(self, moves: SwapOps) -> None:
        self._rpc.tell(moves, self._others)
        if self._local:
            self._local.move(moves)

    def start_transfer(self, transfer_spec: TransferSpec) -> Future[str | None]:
        outcome: Future[str | None] = Future()
        others = self._rpc.ask(transfer_spec, str | None, self._others)
        own = self._local.start_transfer(transfer_spec) if self._local else None

        def end(_: Future[Any]) -> None:
            failures = ["a rank has ended"] if others.exception() else [own.result() if own else None, *others.result()]
            outcome.set_result(next(filter(None, failures), None))

        others.add_done_callback(lambda _: own.add_done_callback(end) if own else end(others))
        return outcome


class WorkerRunner:
    """Serves an `Executor`'s requests, on any rank but 0."""

    _pending: PendingResult

    def __init__(self, runner: Runner, samples: bool, find_lora_weights: Callable[[str], Any] | None) -> None:
        """`find_lora_weights` looks up a LoRA adapter's weights by its digest."""
        self._runner = runner
        self._find_lora_weights = find_lora_weights
        self._samples = samples
        self._steps: dict[int, Step] = {}  # by id, until they are sampled

    @property
    def handlers(self) -> dict[type, Callable[[Any], Any]]:
        return {
            Step: self._forward,
            Sample: self._sample,
            Collect: lambda _: self._pending.wait(),
            CountExperts: lambda _: self._runner.expert_load(),
        }

    def _forward(self, step: Step) -> None:
        if step.adapters and (find := self._find_lora_weights):
            found = {lora_slot: replace(each, factors=find(each.digest)) for lora_slot, each in step.adapters.items()}
            step = replace(step, adapters=found)
        self._runner.forward(step)
        if self._samples and step.slots:
            self._steps[step.id] = step

    def _sample(self, request: Sample) -> None:
        masks = None
        if request.masked is not None:
            masks = Masks(request.masked, self._runner.mask_space[: len(request.masked)])
            masks.bits.reshape(-1)[:] = np.frombuffer(request.bits, np.int32)
        self._pending = self._runner.sample(self._steps.pop(request.step_id), masks)
