"""The worker process of a rank above 0: builds its model shard, then serves rank 0's RPCs."""

import gc
import logging
import sys
from typing import NoReturn

from msgspec import json
from msgspec.structs import replace

from headrace.config.parallel import RankArgs
from headrace.contract.messages import EngineConfig
from headrace.errors import StartupError
from headrace.launch.cluster.node_store import NodeStore
from headrace.launch.download import locate
from headrace.launch.logs import start_logging
from headrace.processes.child import ParentProcess
from headrace.quoting import first_line

SWITCH_SECONDS = 1e-4  # rank 0 waits until the listening thread has had the GIL

logger = logging.getLogger(__name__)


def run_worker(rank_args: RankArgs) -> NoReturn:
    """Never returns: it exits the process."""
    from headrace.distributed import Rendezvous, RpcServer
    from headrace.launch.worker import Worker  # these import torch

    sys.setswitchinterval(SWITCH_SECONDS)
    try:
        rendezvous = Rendezvous(rank_args)
        world = rendezvous.gloo("world", range(rank_args.ranks))
    except (RuntimeError, OSError) as error:
        cause = first_line(error)
        address = f"{rank_args.host}:{rank_args.port}"
        sys.exit(f"headrace: Rank {rank_args.rank} could not join the rendezvous at {address}: {cause}")
    rpc_server = RpcServer(world)
    try:
        engine_config = _node_local_config(rpc_server.expect(EngineConfig), rank_args)
        level = "debug" if engine_config.flags.log_level == "debug" else "error"  # rank 0 logs the rest
        start_logging(level, engine_config.flags.log_format)
        worker = Worker(engine_config, rank_args, rendezvous, world)
        if engine_config.flags.nnodes > 1 and rank_args.rank == 1:  # no rank gets this far before all do
            NodeStore(rank_args).set_ready()
        gc.freeze()
        rpc_server.serve(worker.worker_handlers())
    except StartupError as error:
        rpc_server.wait_for_shutdown()
        rpc_server.fail(str(error))
    except Exception as error:
        rpc_server.wait_for_shutdown()
        logger.exception("Rank %d has failed.", rank_args.rank)
        rpc_server.fail(f"{type(error).__name__}: {error}")


def _node_local_config(engine_config: EngineConfig, rank_args: RankArgs) -> EngineConfig:
    """Another node may keep the model elsewhere, or have yet to download it."""
    if not rank_args.own_flags:
        return engine_config
    flags = replace(engine_config.flags, **rank_args.own_flags)
    model, tokenizer = locate(flags)
    return replace(engine_config, flags=flags, model_folder=str(model), tokenizer_folder=str(tokenizer))


if __name__ == "__main__":
    ParentProcess().watch()
    run_worker(json.decode(sys.argv[1], type=RankArgs))
