"""The engine core: builds rank 0's worker, scheduler and loop and runs them, on a thread or in its own process."""

import gc
import logging
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING

from msgspec.structs import replace

from headrace.config.server_args import SECRETS
from headrace.contract.kv_transfer import KVOffloader
from headrace.contract.messages import Command, EngineConfig, EngineDead, EngineInfo, Event, Stop
from headrace.contract.multimodal import PlaceholderExpander
from headrace.contract.step import Runner
from headrace.engine import DPExecutor, EngineLoop, KVConnector, MultiModalEncoderThread, StatsLogger, WeightVersion
from headrace.errors import StartupError
from headrace.grammar import GrammarCompiler, Vocabulary
from headrace.launch.cluster.ranks import Ranks, start_ranks
from headrace.scheduler import DPScheduler, RequestTable, Scheduler

if TYPE_CHECKING:
    from headrace.distributed import RpcClient
    from headrace.launch.profiler import Profiler
    from headrace.launch.worker import Worker

RANK_FAILURE_SECONDS = 1.0  # after a collective fails, how long to wait to learn which rank died

Inbox = SimpleQueue[Sequence[Command]]

logger = logging.getLogger(__name__)


def run_engine(
    engine_config: EngineConfig,
    inbox: Inbox,
    send: Callable[[Event], None],
    expander: PlaceholderExpander | None = None,
) -> None:
    """Returns after `Stop`, or after sending `EngineDead`. Either way its memory has been freed.

    `expander` is the front end's multimodal processor, if that is in this process.
    """
    lock, rank_failed = threading.Lock(), threading.Event()

    def send_locked(event: Event) -> None:
        with lock:
            send(event)

    def on_rank_failure(message: str) -> None:
        """Called on another thread, since the loop's may be blocked on that rank."""
        send_locked(EngineDead(message))
        rank_failed.set()
        inbox.put([Stop()])

    try:
        with start_ranks(engine_config.flags, on_rank_failure) as ranks:
            try:
                _serve(engine_config, ranks, inbox, send_locked, expander)
            except RuntimeError:
                if not (ranks.rpc.others and rank_failed.wait(RANK_FAILURE_SECONDS)):
                    raise
    except StartupError as error:
        send_locked(EngineDead(str(error)))
    except Exception as error:
        logger.exception("The engine has failed.")
        send_locked(EngineDead(f"The engine has failed: {type(error).__name__}: {error}"))
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _serve(
    engine_config: EngineConfig,
    ranks: Ranks,
    inbox: Inbox,
    send: Callable[[Event], None],
    expander: PlaceholderExpander | None,
) -> None:
    from headrace.launch.disaggregation import open_kv_connector
    from headrace.launch.profiler import Profiler
    from headrace.launch.worker import Worker  # these import torch

    ranks.rpc.tell(_for_workers(engine_config))
    with closing(Worker(engine_config, ranks.rank_args, ranks.rendezvous, ranks.world, expander)) as worker:
        schedulers = _build_schedulers(engine_config, worker, ranks.rpc)
        weight_version = WeightVersion()
        with (
            open_kv_connector(engine_config, worker, schedulers, weight_version) as (kv_connector, bootstrap_port),
            closing(Profiler(worker.ops.device)) as profiler,
        ):
            loop = _build_loop(
                engine_config, worker, ranks.rpc, schedulers, kv_connector, weight_version, profiler, send
            )
            info = _engine_info(engine_config, worker, bootstrap_port)
            logger.info("Running in %s on %s, with the %s kernels.", info.dtype, info.device, info.kernels)
            send(info)
            loop.run(inbox)


def _for_workers(engine_config: EngineConfig) -> EngineConfig:
    """Workers get no API keys, and get logits processors only under DP attention, where they sample."""
    from headrace.launch.logits_processors import importable

    flags = engine_config.flags
    processors = importable(flags.logits_processors) if flags.attn_dp_size > 1 else {}
    return replace(engine_config, flags=replace(flags, **dict.fromkeys(SECRETS), logits_processors=processors))


def _build_schedulers(engine_config: EngineConfig, worker: "Worker", rpc: "RpcClient") -> list[Scheduler]:
    """One for each DP-attention rank."""
    flags, parallel, runner = engine_config.flags, worker.mesh.parallel, worker.runner
    requests, lora_slots = RequestTable(), None
    if worker.lora_loader and runner.adapters:
        lora_slots = worker.lora_loader.load_initial(runner.adapters.room, rpc)
    return [
        Scheduler(
            runner.capacity,
            requests=requests,
            lora_slots=lora_slots,
            policy=flags.schedule_policy,
            reuse_prefixes=not flags.disable_radix_cache,
            cost=runner.cost,
            whole_media=worker.whole_media,
            fixed_drafts=flags.speculative_num_steps is not None,
            pp_size=parallel.pp_size,
            host=worker.offload_runner.room if worker.offload_runner else None,
            offloader=_build_offloader(worker, rpc, attn_dp_rank),
            length_scaling=runner.model.length_scaling,
        )
        for attn_dp_rank in range(parallel.attn_dp_size)
    ]


def _build_offloader(worker: "Worker", rpc: "RpcClient", attn_dp_rank: int) -> KVOffloader | None:
    from headrace.runner import ExecutorOffloader

    if worker.offload_runner and rpc.others:
        return ExecutorOffloader(worker.offload_runner, rpc, worker.mesh.parallel, attn_dp_rank)
    return worker.offload_runner


def _build_runner(worker: "Worker", rpc: "RpcClient") -> Runner:
    from headrace.runner import Executor

    if not rpc.others:
        return worker.step_runner
    parallel = worker.mesh.parallel
    executors = [Executor(worker.step_runner, rpc, parallel, rank) for rank in range(parallel.attn_dp_size)]
    return executors[0] if len(executors) == 1 else DPExecutor(executors)


def _build_loop(
    engine_config: EngineConfig,
    worker: "Worker",
    rpc: "RpcClient",
    schedulers: Sequence[Scheduler],
    kv_connector: KVConnector | None,
    weight_version: WeightVersion,
    profiler: "Profiler",
    send: Callable[[Event], None],
) -> EngineLoop:
    from headrace.weight_sync import DistributedWeightUpdater

    flags = engine_config.flags
    tokenizer_file = Path(engine_config.tokenizer_folder) / "tokenizer.json"
    tokenizer_json = tokenizer_file.read_bytes() if tokenizer_file.is_file() else b""
    updater = DistributedWeightUpdater(worker.updater, rpc)
    handlers = updater.handlers | profiler.handlers
    if worker.lora_loader and worker.runner.adapters:
        handlers |= worker.lora_loader.handlers
    return EngineLoop(
        schedulers[0] if len(schedulers) == 1 else DPScheduler(schedulers),
        _build_runner(worker, rpc),
        GrammarCompiler(Vocabulary(tokenizer_json, engine_config.vocab_size, engine_config.eos_ids)),
        send,
        overlap=not flags.disable_overlap_schedule,
        heartbeat_seconds=min(1.0, flags.watchdog_timeout / 10),
        encoder=MultiModalEncoderThread(worker.mm_encoder) if worker.mm_encoder else None,
        updater=updater,
        kv_connector=kv_connector,
        weight_version=weight_version,
        stats_logger=StatsLogger(flags.decode_log_interval),
        handlers=handlers,
        after_step=profiler.count_step,
    )


def _engine_info(engine_config: EngineConfig, worker: "Worker", bootstrap_port: int) -> EngineInfo:
    ops, sizes, limits = worker.ops, worker.runner.model.sizes, worker.runner.capacity
    attn_dp_size = worker.mesh.parallel.attn_dp_size
    return EngineInfo(
        device=str(ops.device),
        dtype=str(ops.weight_dtype).removeprefix("torch."),
        kernels=ops.name,
        vocab_size=engine_config.vocab_size,
        hidden_size=sizes.hidden,
        routed_experts=sizes.layers * sizes.top_k,
        logits_processors=worker.processors.names,
        context_length=limits.context,
        page_size=limits.page_size,
        max_total_tokens=limits.tokens * attn_dp_size,
        max_running_requests=limits.slots * attn_dp_size,
        chunked_prefill_size=limits.step_tokens,
        whole_media=worker.whole_media,
        adapters=worker.lora_loader.paths if worker.lora_loader else {},
        disaggregation_bootstrap_port=bootstrap_port,
    )
