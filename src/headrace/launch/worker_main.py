"""Any rank but 0. It builds its part of the model, and then does as it is told."""

import gc
import logging
import os
import signal
import sys
import threading
from typing import NoReturn

from msgspec import json
from msgspec.structs import replace

from headrace.config.parallel import RankArgs
from headrace.contract.messages import EngineConfig
from headrace.errors import StartupError
from headrace.launch.cluster.node_store import NodeStore
from headrace.launch.download import locate
from headrace.launch.logs import start_logging
from headrace.quoting import first_line

SWITCH_SECONDS = 1e-4  # rank 0 waits until the listening thread has had the GIL

logger = logging.getLogger(__name__)


def run_worker(seat: RankArgs) -> NoReturn:
    """It ends its process."""
    from headrace.distributed import Rendezvous, RpcServer
    from headrace.launch.worker import Worker  # these import torch

    sys.setswitchinterval(SWITCH_SECONDS)
    try:
        meeting = Rendezvous(seat)
        world = meeting.gloo("world", range(seat.ranks))
    except (RuntimeError, OSError) as error:
        cause = first_line(error)
        sys.exit(f"headrace: Rank {seat.rank} could not meet the others at {seat.host}:{seat.port}: {cause}")
    hand = RpcServer(world)
    try:
        start = _own_start(hand.expect(EngineConfig), seat)
        level = "debug" if start.flags.log_level == "debug" else "error"  # rank 0 says the rest
        start_logging(level, start.flags.log_format)
        side = Worker(start, seat, meeting, world)
        if start.flags.nnodes > 1 and seat.rank == 1:  # no rank gets this far before all do
            NodeStore(seat).note_ready()
        gc.freeze()
        hand.serve(side.worker_handlers())
    except StartupError as error:
        hand.await_echo()
        hand.give_up(str(error))
    except Exception as error:
        hand.await_echo()
        logger.exception("Rank %d has failed.", seat.rank)
        hand.give_up(f"{type(error).__name__}: {error}")


def _own_start(start: EngineConfig, seat: RankArgs) -> EngineConfig:
    """Another machine may keep the model elsewhere, or have yet to download it."""
    if not seat.own_flags:
        return start
    flags = replace(start.flags, **seat.own_flags)
    model, tokenizer = locate(flags)
    return replace(start, flags=flags, model_folder=str(model), tokenizer_folder=str(tokenizer))


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager sends it to all, and the server must drain first
    threading.Thread(target=_end_with_parent, daemon=True).start()
    run_worker(json.decode(sys.argv[1], type=RankArgs))
