"""Builds the engine and runs its loop, on a thread of the caller's process or in a process of its own."""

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
from headrace.contract.messages import Command, EngineConfig, EngineDead, EngineInfo, Event, Stop
from headrace.contract.multimodal import PlaceholderExpander
from headrace.engine import EngineLoop, KVConnector, MultiModalEncoderThread, StatsLogger
from headrace.errors import StartupError
from headrace.grammar import GrammarCompiler, Vocabulary
from headrace.launch.cluster.ranks import Ranks, gather_ranks
from headrace.scheduler import DPScheduler, Scheduler

if TYPE_CHECKING:
    from headrace.distributed import RpcClient
    from headrace.launch.worker import Worker

CAUSE_SECONDS = 1.0  # for news of a lost rank, once a collective has failed

Inbox = SimpleQueue[Sequence[Command]]

logger = logging.getLogger(__name__)


def run_engine(
    start: EngineConfig, inbox: Inbox, send: Callable[[Event], None], expander: PlaceholderExpander | None = None
) -> None:
    """Returns once told to stop, or after sending `EngineDead`. Either way its memory has been given back.

    `expander` is the front end's processor of media, if that is in this process.
    """
    lock, lost = threading.Lock(), threading.Event()

    def tell(event: Event) -> None:
        with lock:
            send(event)

    def lose_rank(message: str) -> None:
        """On another thread, since this one may be waiting for that rank."""
        tell(EngineDead(message))
        lost.set()
        inbox.put([Stop()])

    try:
        with gather_ranks(start.flags, lose_rank) as ranks:
            try:
                _serve(start, ranks, inbox, tell, expander)
            except RuntimeError:
                if not (ranks.rpc.others and lost.wait(CAUSE_SECONDS)):
                    raise
    except StartupError as error:
        tell(EngineDead(str(error)))
    except Exception as error:
        logger.exception("The engine has failed.")
        tell(EngineDead(f"The engine has failed: {type(error).__name__}: {error}"))
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _serve(
    start: EngineConfig, ranks: Ranks, inbox: Inbox, send: Callable[[Event], None], expander: PlaceholderExpander | None
) -> None:
    from headrace.launch.disaggregation import open_kv_connector
    from headrace.launch.profiler import Profiler
    from headrace.launch.worker import Worker  # these import torch

    ranks.rpc.tell(_for_workers(start))
    with closing(Worker(start, ranks.seat, ranks.meeting, ranks.world, expander)) as side:
        scheduler = _scheduler(start, side, ranks.rpc)
        with (
            open_kv_connector(start, side, scheduler) as (kv_connector, bootstrap_port),
            closing(Profiler(side.ops.device)) as profiler,
        ):
            loop = _assemble(start, side, ranks.rpc, scheduler, kv_connector, send)
            loop.control_requests.handlers |= profiler.handlers
            loop.after_step = profiler.count_step
            ready = _describe(start, side, bootstrap_port)
            logger.info("Running in %s on %s, with the %s kernels.", ready.dtype, ready.device, ready.kernels)
            send(ready)
            loop.run(inbox)


def _for_workers(start: EngineConfig) -> EngineConfig:
    """They need no keys, and have processors only if they draw for a lane."""
    from headrace.launch.logits_processors import importable

    flags = start.flags
    processors = importable(flags.logits_processors) if flags.attn_dp_size > 1 else {}
    return replace(start, flags=replace(flags, **dict.fromkeys(SECRETS), logits_processors=processors))


def _scheduler(start: EngineConfig, side: "Worker", rpc: "RpcClient") -> DPScheduler:
    from headrace.runner import ExecutorOffloader

    flags, runner, layout, tiered = start.flags, side.runner, side.mesh.layout, side.tiered
    reuses, fixed_drafts = not flags.disable_radix_cache, flags.speculative_num_steps is not None
    options = (flags.schedule_policy, reuses, runner.cost, side.whole_media, fixed_drafts, layout.stages)
    host, scaling = tiered.room if tiered else None, runner.model.length_scaling
    schedulers = [Scheduler(runner.capacity, *options, host, scaling) for _ in range(layout.attn_dp_size)]
    return DPScheduler(
        schedulers,
        [ExecutorOffloader(tiered, rpc, layout, attn_dp_rank) for attn_dp_rank in range(layout.attn_dp_size)]
        if tiered
        else (),
    )


def _assemble(
    start: EngineConfig,
    side: "Worker",
    rpc: "RpcClient",
    scheduler: DPScheduler,
    kv_connector: KVConnector | None,
    send: Callable[[Event], None],
) -> EngineLoop:
    from headrace.runner import Executor
    from headrace.weight_sync import DistributedWeightUpdater

    flags, runner, layout = start.flags, side.runner, side.mesh.layout
    runners = [Executor(side.stepper, rpc, layout, attn_dp_rank) for attn_dp_rank in range(layout.attn_dp_size)]
    tokenizer_file = Path(start.tokenizer_folder) / "tokenizer.json"
    tokenizer_json = tokenizer_file.read_bytes() if tokenizer_file.is_file() else b""
    updater = DistributedWeightUpdater(side.updater, rpc)
    loop = EngineLoop(
        scheduler,
        runners if rpc.others else [side.stepper],
        GrammarCompiler(Vocabulary(tokenizer_json, start.vocab_size, start.eos_ids)),
        send,
        overlap=not flags.disable_overlap_schedule,
        heartbeat_seconds=min(1.0, flags.watchdog_timeout / 10),
        encoder=MultiModalEncoderThread(side.mm_encoder) if side.mm_encoder else None,
        updater=updater,
        kv_connector=kv_connector,
        meter=StatsLogger(flags.decode_log_interval),
    )
    loop.control_requests.handlers |= updater.handlers
    if side.library and runner.adapters:
        loop.control_requests.handlers |= side.library.open(runner.adapters.room, scheduler.schedulers, rpc)
    return loop


def _describe(start: EngineConfig, side: "Worker", bootstrap_port: int) -> EngineInfo:
    ops, sizes, capacity, scheduler = (
        side.ops,
        side.runner.model.sizes,
        side.runner.capacity,
        side.mesh.layout.attn_dp_size,
    )
    return EngineInfo(
        device=str(ops.device),
        dtype=str(ops.weight_dtype).removeprefix("torch."),
        kernels=ops.name,
        vocab_size=start.vocab_size,
        hidden_size=sizes.hidden,
        routed_experts=sizes.layers * sizes.top_k,
        logits_processors=side.processors.names,
        context_length=capacity.context,
        page_size=capacity.page_size,
        max_total_tokens=capacity.tokens * scheduler,
        max_running_requests=capacity.slots * scheduler,
        chunked_prefill_size=capacity.step_tokens,
        whole_media=side.whole_media,
        adapters=side.library.paths if side.library else {},
        disaggregation_bootstrap_port=bootstrap_port,
    )
