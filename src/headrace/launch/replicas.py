"""Connects `AsyncEngine` to its engine cores: directly to one, or to --dp replicas through a `DPController`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from headrace.config.parallel import ParallelConfig
from headrace.config.server_args import Flags
from headrace.contract.messages import EngineConfig, Event
from headrace.errors import StartupError
from headrace.frontend import AsyncEngine, TokenizerBundle
from headrace.router.dp_controller import DPController, ReplicaLink


class ReplicaArgs(NamedTuple):
    """One engine core's config, and the callback for its events."""

    engine_config: EngineConfig
    deliver: Callable[[Event], None]


def connect(
    flags: Flags, bundle: TokenizerBundle, links: Sequence[ReplicaLink]
) -> tuple[AsyncEngine, list[ReplicaArgs]]:
    if len(links) == 1:
        async_engine = AsyncEngine(flags, bundle, links[0].send)
        return async_engine, [ReplicaArgs(bundle.engine_config, async_engine.deliver)]
    if flags.device and ":" in flags.device:
        raise StartupError(f"--device {flags.device} is one device, but --dp needs several. Use --base-gpu-id.")
    controller = DPController(flags, links, lambda event: async_engine.deliver(event))
    async_engine = AsyncEngine(flags, bundle, controller.send)
    return async_engine, [
        ReplicaArgs(_replica_config(bundle.engine_config, index), partial(controller.receive, index))
        for index in range(len(links))
    ]


def _replica_config(engine_config: EngineConfig, replica: int) -> EngineConfig:
    flags = engine_config.flags
    first_gpu = flags.base_gpu_id + replica * ParallelConfig.of(flags).ranks * flags.gpu_id_step
    return replace(engine_config, flags=replace(flags, dp_size=1, base_gpu_id=first_gpu), engines_on_node=flags.dp_size)
