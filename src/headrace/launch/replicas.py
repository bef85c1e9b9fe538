"""Joins a front end to its engines: directly if there is one, and otherwise through a dispatcher."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from headrace.contract.errors import StartupError
from headrace.contract.flags import Flags
from headrace.contract.layout import Layout
from headrace.contract.messages import Event, Start
from headrace.frontend import Frontend, ModelText
from headrace.routing.dispatcher import Dispatcher, Link


class Wiring(NamedTuple):
    """What one engine is run with."""

    start: Start
    deliver: Callable[[Event], None]


def connect(flags: Flags, text: ModelText, links: Sequence[Link]) -> tuple[Frontend, list[Wiring]]:
    if len(links) == 1:
        frontend = Frontend(flags, text, links[0].send)
        return frontend, [Wiring(text.start, frontend.deliver)]
    if flags.device and ":" in flags.device:
        raise StartupError(f"--device {flags.device} is one device, but --dp needs several. Use --base-gpu-id.")
    dispatcher = Dispatcher(flags, links, lambda event: frontend.deliver(event))
    frontend = Frontend(flags, text, dispatcher.send)
    return frontend, [Wiring(_start(text.start, index), partial(dispatcher.hear, index)) for index in range(len(links))]


def _start(start: Start, replica: int) -> Start:
    flags = start.flags
    first_gpu = flags.base_gpu_id + replica * Layout.of(flags).ranks * flags.gpu_id_step
    return replace(start, flags=replace(flags, dp_size=1, base_gpu_id=first_gpu), neighbours=flags.dp_size)
