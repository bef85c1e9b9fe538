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

from headrace.contract.errors import StartupError
from headrace.contract.flags import SECRETS
from headrace.contract.media import Speller
from headrace.contract.messages import Command, Event, Failed, Ready, Start, Stop
from headrace.engine import Encoder, EngineLoop, Handoff, Meter
from headrace.grammar import GrammarCompiler, Vocabulary
from headrace.launch.ranks import Ranks, gather_ranks
from headrace.scheduler import Lanes, Scheduler

if TYPE_CHECKING:
    from headrace.launch.device import DeviceSide
    from headrace.parallel import Crew

CAUSE_SECONDS = 1.0  # for news of a lost rank, once a collective has failed

Inbox = SimpleQueue[Sequence[Command]]

logger = logging.getLogger(__name__)


def run_engine(start: Start, inbox: Inbox, send: Callable[[Event], None], speller: Speller | None = None) -> None:
    """Returns once told to stop, or after sending `Failed`. Either way its memory has been given back.

    `speller` is the front end's processor of media, if that is in this process.
    """
    lock, lost = threading.Lock(), threading.Event()

    def tell(event: Event) -> None:
        with lock:
            send(event)

    def lose_rank(message: str) -> None:
        """On another thread, since this one may be waiting for that rank."""
        tell(Failed(message))
        lost.set()
        inbox.put([Stop()])

    try:
        with gather_ranks(start.flags, lose_rank) as ranks:
            try:
                _serve(start, ranks, inbox, tell, speller)
            except RuntimeError:
                if not (ranks.crew.others and lost.wait(CAUSE_SECONDS)):
                    raise
    except StartupError as error:
        tell(Failed(str(error)))
    except Exception as error:
        logger.exception("The engine has failed.")
        tell(Failed(f"The engine has failed: {type(error).__name__}: {error}"))
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _serve(start: Start, ranks: Ranks, inbox: Inbox, send: Callable[[Event], None], speller: Speller | None) -> None:
    from headrace.launch.device import DeviceSide  # these import torch
    from headrace.launch.handoff import open_handoff
    from headrace.launch.profiler import Profiler

    ranks.crew.tell(_for_followers(start))
    with closing(DeviceSide(start, ranks.seat, ranks.meeting, ranks.world, speller)) as side:
        lanes = _lanes(start, side, ranks.crew)
        with (
            open_handoff(start, side, lanes) as (handoff, bootstrap_port),
            closing(Profiler(side.ops.device)) as profiler,
        ):
            loop = _assemble(start, side, ranks.crew, lanes, handoff, send)
            loop.errands.handlers |= profiler.handlers
            loop.after_step = profiler.count_step
            ready = _describe(start, side, bootstrap_port)
            logger.info("Running in %s on %s, with the %s kernels.", ready.dtype, ready.device, ready.kernels)
            send(ready)
            loop.run(inbox)


def _for_followers(start: Start) -> Start:
    """They need no keys, and have processors only if they draw for a lane."""
    from headrace.launch.processors import importable

    flags = start.flags
    processors = importable(flags.logits_processors) if flags.attn_dp_size > 1 else {}
    return replace(start, flags=replace(flags, **dict.fromkeys(SECRETS), logits_processors=processors))


def _lanes(start: Start, side: "DeviceSide", crew: "Crew") -> Lanes:
    from headrace.runner import LaneDepot

    flags, runner, layout, tiered = start.flags, side.runner, side.mesh.layout, side.tiered
    reuses, fixed_drafts = not flags.disable_radix_cache, flags.speculative_num_steps is not None
    options = (flags.schedule_policy, reuses, runner.cost, side.whole_media, fixed_drafts, layout.stages)
    host, scaling = tiered.room if tiered else None, runner.model.length_scaling
    schedulers = [Scheduler(runner.capacity, *options, host, scaling) for _ in range(layout.lanes)]
    return Lanes(schedulers, [LaneDepot(tiered, crew, layout, lane) for lane in range(layout.lanes)] if tiered else ())


def _assemble(
    start: Start, side: "DeviceSide", crew: "Crew", lanes: Lanes, handoff: Handoff | None, send: Callable[[Event], None]
) -> EngineLoop:
    from headrace.rollouts import SpreadTrainee
    from headrace.runner import LaneRunner

    flags, runner, layout = start.flags, side.runner, side.mesh.layout
    runners = [LaneRunner(side.stepper, crew, layout, lane) for lane in range(layout.lanes)]
    tokenizer_file = Path(start.tokenizer_folder) / "tokenizer.json"
    tokenizer_json = tokenizer_file.read_bytes() if tokenizer_file.is_file() else b""
    trainee = SpreadTrainee(side.trainee, crew)
    loop = EngineLoop(
        lanes,
        runners if crew.others else [side.stepper],
        GrammarCompiler(Vocabulary(tokenizer_json, start.vocab_size, start.eos_ids)),
        send,
        overlap=not flags.disable_overlap_schedule,
        heartbeat_seconds=min(1.0, flags.watchdog_timeout / 10),
        encoder=Encoder(side.tower) if side.tower else None,
        trainee=trainee,
        handoff=handoff,
        meter=Meter(flags.decode_log_interval),
    )
    loop.errands.handlers |= trainee.handlers
    if side.library and runner.adapters:
        loop.errands.handlers |= side.library.open(runner.adapters.room, lanes.schedulers, crew)
    return loop


def _describe(start: Start, side: "DeviceSide", bootstrap_port: int) -> Ready:
    ops, sizes, capacity, lanes = side.ops, side.runner.model.sizes, side.runner.capacity, side.mesh.layout.lanes
    return Ready(
        device=str(ops.device),
        dtype=str(ops.weight_dtype).removeprefix("torch."),
        kernels=ops.name,
        vocab_size=start.vocab_size,
        hidden_size=sizes.hidden,
        routed_experts=sizes.layers * sizes.top_k,
        logits_processors=side.processors.names,
        context_length=capacity.context,
        page_size=capacity.page_size,
        max_total_tokens=capacity.tokens * lanes,
        max_running_requests=capacity.slots * lanes,
        chunked_prefill_size=capacity.step_tokens,
        whole_media=side.whole_media,
        adapters=side.library.paths if side.library else {},
        disaggregation_bootstrap_port=bootstrap_port,
    )
