"""Joins a front end to its engines: directly if there is one, and otherwise through a dispatcher."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from headrace.config.parallel import ParallelConfig
from headrace.config.server_args import Flags
from headrace.contract.messages import EngineConfig, Event
from headrace.errors import StartupError
from headrace.frontend import AsyncEngine, ModelText
from headrace.router.dp_controller import DPController, ReplicaLink


class Wiring(NamedTuple):
    """What one engine is run with."""

    start: EngineConfig
    deliver: Callable[[Event], None]


def connect(flags: Flags, text: ModelText, links: Sequence[ReplicaLink]) -> tuple[AsyncEngine, list[Wiring]]:
    if len(links) == 1:
        frontend = AsyncEngine(flags, text, links[0].send)
        return frontend, [Wiring(text.start, frontend.deliver)]
    if flags.device and ":" in flags.device:
        raise StartupError(f"--device {flags.device} is one device, but --dp needs several. Use --base-gpu-id.")
    dispatcher = DPController(flags, links, lambda event: frontend.deliver(event))
    frontend = AsyncEngine(flags, text, dispatcher.send)
    return frontend, [Wiring(_start(text.start, index), partial(dispatcher.hear, index)) for index in range(len(links))]


def _start(start: EngineConfig, replica: int) -> EngineConfig:
    flags = start.flags
    first_gpu = flags.base_gpu_id + replica * ParallelConfig.of(flags).ranks * flags.gpu_id_step
    return replace(start, flags=replace(flags, dp_size=1, base_gpu_id=first_gpu), neighbours=flags.dp_size)
