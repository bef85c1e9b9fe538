"""Engines of several ranks. Their workers are forked, so that a test need not wait for each to import torch."""

import socket
import sys

import pytest
from torch.distributed import TCPStore

from headrace.processes import child
from tests.support.engines import open_engine
from tests.support.forks import WORKER, ForkedProcess


@pytest.fixture(autouse=True)
def forked_workers(monkeypatch):
    """The workers that engines in the test's own process have started, in order."""
    started, spawn = [], child.spawn

    def spawn_or_fork(module, arguments, channel, *options):
        if module != WORKER:
            return spawn(module, arguments, channel, *options)
        started.append(ForkedProcess([sys.executable, "-m", module, *arguments], channel=channel))
        return started[-1]

    monkeypatch.setattr(child, "spawn", spawn_or_fork)
    return started


def loopback_store():
    """As a trainer hosts one."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def open_ranks(folder, **flags):
    """On a GPU, they all share the first."""
    return open_engine(folder, **{"gpu_id_step": 0} | flags)
