"""Worker processes for tests, forked from one that has imported torch, so that a test need not wait for that."""

import socket

from torch.distributed import TCPStore

from headrace.launch.worker_main import run_worker
from tests.support.engines import open_engine
from tests.support.forks import CONTEXT


class Forked:
    def __init__(self, worker_args):
        self.processes = {
            args.rank: CONTEXT.Process(target=run_worker, args=(args,), daemon=True) for args in worker_args
        }
        for process in self.processes.values():
            process.start()

    def ended(self):
        return {rank: f"with status {each.exitcode}" for rank, each in self.processes.items() if not each.is_alive()}

    def close(self):
        for process in self.processes.values():
            process.kill()
            process.join()


def loopback_store():
    """As a trainer hosts one."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def open_ranks(folder, **flags):
    """On a GPU, they all share the first."""
    return open_engine(folder, **{"gpu_id_step": 0} | flags)
