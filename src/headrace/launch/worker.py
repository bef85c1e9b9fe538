"""Builds the engine and runs its loop, on a thread of the caller's process or in a process of its own."""

import gc
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from queue import SimpleQueue

from msgspec import Struct

from headrace.contract.errors import StartupError
from headrace.contract.flags import Flags
from headrace.contract.messages import Command, Event, Failed, Ready
from headrace.engine import EngineLoop
from headrace.grammar import GrammarCompiler
from headrace.scheduler import Scheduler

Inbox = SimpleQueue[Sequence[Command]]

logger = logging.getLogger(__name__)


class Start(Struct, frozen=True):
    flags: Flags
    model_folder: str
    tokenizer_folder: str
    eos_ids: list[int]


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
    from headrace.runner import build_runner  # imports torch

    flags = start.flags
    runner = build_runner(flags, Path(start.model_folder))
    ops, capacity, vocab_size = runner.ops, runner.capacity, runner.model.config.vocab_size
    tokenizer_file = Path(start.tokenizer_folder) / "tokenizer.json"
    loop = EngineLoop(
        Scheduler(capacity, flags.schedule_policy, reuse_prefixes=not flags.disable_radix_cache),
        runner,
        GrammarCompiler(lambda: tokenizer_file.read_text("utf-8-sig"), vocab_size, start.eos_ids),
        send,
        overlap=not flags.disable_overlap_schedule,
        heartbeat_seconds=min(1.0, flags.watchdog_timeout / 10),
    )
    ready = Ready(
        device=str(ops.device),
        dtype=str(ops.weight_dtype).removeprefix("torch."),
        kernels=ops.name,
        vocab_size=vocab_size,
        context_length=capacity.context,
        page_size=capacity.page_size,
        max_total_tokens=capacity.tokens,
        max_running_requests=capacity.slots,
        chunked_prefill_size=capacity.step_tokens,
    )
    logger.info("Running in %s on %s, with the %s kernels.", ready.dtype, ready.device, ready.kernels)
    send(ready)
    try:
        loop.run(inbox)
    finally:
        ops.close()
