"""Builds the engine and runs its loop, on a thread of the caller's process or in a process of its own."""

import gc
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from queue import SimpleQueue

from headrace.contract.checkpoint import read_config
from headrace.contract.errors import StartupError
from headrace.contract.messages import Command, Event, Failed, Ready, Start
from headrace.contract.orders import JoinGroup, LeaveGroup
from headrace.engine import Encoder, EngineLoop
from headrace.grammar import GrammarCompiler, Vocabulary
from headrace.launch.download import locate
from headrace.launch.speculation import fetch_drafter
from headrace.scheduler import Scheduler

Inbox = SimpleQueue[Sequence[Command]]

logger = logging.getLogger(__name__)


def run_engine(start: Start, inbox: Inbox, send: Callable[[Event], None]) -> None:
    """Returns once told to stop, or after sending `Failed`. Either way its memory has been given back."""
    try:
        _serve(start, inbox, send)
    except StartupError as error:
        send(Failed(str(error)))
    except Exception as error:
        logger.exception("The engine has failed.")
        send(Failed(f"The engine has failed: {type(error).__name__}: {error}"))
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _serve(start: Start, inbox: Inbox, send: Callable[[Event], None]) -> None:
    from headrace.launch.adapters import AdapterLibrary  # these import torch
    from headrace.launch.processors import register_processors
    from headrace.rollouts import DeviceTrainee
    from headrace.runner import build_runner, choose_ops

    flags = fetch_drafter(start.flags)
    processors = register_processors(start)
    folder = Path(start.model_folder)
    config = read_config(folder, flags.json_model_override_args)
    ops = choose_ops(flags, config)
    library = AdapterLibrary(start, config) if flags.enable_lora else None
    encoder = media = tower = None
    if start.takes_media:  # first, so that the cache is given only the memory that the towers leave
        from headrace.media import load_tower

        tower = load_tower(flags, folder, ops)
        encoder, media = Encoder(tower), tower.spec
    whole_media = bool(media and media.both_ways)
    runner = build_runner(
        flags, folder, ops, processors, start.pooling, media, library.wanted_room() if library else None
    )
    capacity, vocab_size = runner.capacity, start.vocab_size
    tokenizer_file = Path(start.tokenizer_folder) / "tokenizer.json"
    tokenizer_json = tokenizer_file.read_bytes() if tokenizer_file.is_file() else b""
    reuses, fixed_drafts = not flags.disable_radix_cache, flags.speculative_num_steps is not None
    scheduler = Scheduler(capacity, flags.schedule_policy, reuses, runner.cost, whole_media, fixed_drafts)
    trainee = DeviceTrainee(flags, folder, runner.model, runner.draft_model, tower, lambda wanted: locate(wanted)[0])
    loop = EngineLoop(
        scheduler,
        runner,
        GrammarCompiler(Vocabulary(tokenizer_json, vocab_size, start.eos_ids)),
        send,
        overlap=not flags.disable_overlap_schedule,
        heartbeat_seconds=min(1.0, flags.watchdog_timeout / 10),
        encoder=encoder,
        trainee=trainee,
    )
    loop.errands.handlers |= {JoinGroup: trainee.groups.join, LeaveGroup: trainee.groups.leave}
    if library and runner.adapters:
        loop.errands.handlers |= library.open(runner.adapters.room, scheduler)
    ready = Ready(
        device=str(ops.device),
        dtype=str(ops.weight_dtype).removeprefix("torch."),
        kernels=ops.name,
        vocab_size=vocab_size,
        hidden_size=runner.model.sizes.hidden,
        routed_experts=runner.model.sizes.layers * runner.model.sizes.top_k,
        logits_processors=processors.names,
        context_length=capacity.context,
        page_size=capacity.page_size,
        max_total_tokens=capacity.tokens,
        max_running_requests=capacity.slots,
        chunked_prefill_size=capacity.step_tokens,
        whole_media=whole_media,
        adapters=library.paths if library else {},
    )
    logger.info("Running in %s on %s, with the %s kernels.", ready.dtype, ready.device, ready.kernels)
    send(ready)
    try:
        loop.run(inbox)
    finally:
        trainee.groups.close()
        if library:
            library.close()
        ops.close()
