"""Places ranks on a Ray cluster, through a child process that is Ray's driver.

Ray's connection is global to a process, cannot be interrupted, and ends the process when the cluster is lost. In a
child, none of that touches the caller, who may use Ray too. The child ends when its channel closes, and Ray then takes
back all that its job held.
"""

import importlib.util
import logging
import os
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct, json
from msgspec.structs import replace

from headrace.config.parallel import ParallelConfig, RankArgs
from headrace.config.server_args import Flags
from headrace.errors import StartupError
from headrace.launch.args.parallel import host_and_port
from headrace.processes.child import ChildProcess

PATHS = ("model_path", "tokenizer_path", "download_dir", "speculative_draft_model_path")
CONNECT_SECONDS = 10.0
DRIVER_SECONDS = 60.0  # beyond --dist-timeout, to import Ray, connect and start the actors

logger = logging.getLogger(__name__)


class PlacementRequest(Struct):
    address: str
    ranks: int
    resource: str  # GPU or CPU
    timeout: float


class Bundle(Struct):
    index: int  # 0 is on the driver's node
    node: str
    address: str
    gpu: str | None  # as CUDA_VISIBLE_DEVICES names it


class Assignment(Struct):
    bundle: int
    rank_args: RankArgs
    gpus: list[str]  # of all ranks on its node, so that NCCL sees its peers


class Reserved(Struct, tag=True):
    bundles: list[Bundle]


class ReserveFailed(Struct, tag=True):
    reason: str


class WorkerExited(Struct):
    rank: int
    how: str


class RayPlacement:
    def __init__(self, flags: Flags) -> None:
        assert flags.ray_address
        if not importlib.util.find_spec("ray"):
            raise StartupError('--ray-address needs Ray. In Headrace\'s folder, run: pip install ".[ray]"')
        if flags.ray_address != "auto":
            _check_reachable(flags.ray_address, min(flags.dist_timeout, CONNECT_SECONDS))
        self._flags = flags = replace(flags, device=flags.device or _default_device())
        resource = "CPU" if flags.device == "cpu" else "GPU"
        request = PlacementRequest(str(flags.ray_address), ParallelConfig.of(flags).ranks, resource, flags.dist_timeout)
        self._bundles: list[Bundle] = []
        self._ended: dict[int, str] = {}
        # Ray's workers import from the driver's folder, so that must not be a checkpoint's.
        self._driver = ChildProcess("headrace.launch.cluster.ray_driver", json.encode(request).decode(), cwd="/")

    def reserve(self) -> str:
        """Returns this node's address in the cluster."""
        cluster, seconds = f"The Ray cluster at {self._flags.ray_address}", self._flags.dist_timeout + DRIVER_SECONDS
        self._driver.socket.settimeout(seconds)
        try:
            answer: Reserved | ReserveFailed = self._driver.receive(Reserved | ReserveFailed)
        except TimeoutError:
            raise StartupError(f"{cluster} did not answer within {seconds:g} seconds.") from None
        except EOFError:
            raise StartupError(f"{cluster} could not be joined. Is this host one of its nodes?") from None
        self._driver.socket.settimeout(None)
        if isinstance(answer, ReserveFailed):
            raise StartupError(f"{cluster} {answer.reason}")
        self._bundles = answer.bundles
        return self._bundles[0].address

    def start(self, port: int) -> RankArgs:
        """Returns rank 0's arguments."""
        rank_args = RankArgs.first(self._flags, self._bundles[0].address, port)
        first, *others = assignments = assign(replace(rank_args, own_flags=_portable_flags(self._flags)), self._bundles)
        for each in assignments:
            logger.info("Ray has placed rank %d on %s.", each.rank_args.rank, self._bundles[each.bundle].address)
        gpu = self._bundles[0].gpu
        local_rank = 0 if gpu is None else _local_gpu_index(gpu)
        self._driver.send(others)
        threading.Thread(target=self._collect_exits, name="headrace-ray", daemon=True).start()
        return replace(first.rank_args, local_rank=local_rank)

    def ended(self) -> dict[int, str]:
        return self._ended.copy()

    def close(self) -> None:
        self._driver.close()

    def _collect_exits(self) -> None:
        with suppress(EOFError):
            while True:
                exited = self._driver.receive(WorkerExited)
                self._ended[exited.rank] = exited.how
        for rank in range(1, len(self._bundles)):
            self._ended.setdefault(rank, "with the connection to Ray")


def assign(rank_args: RankArgs, bundles: Sequence[Bundle]) -> list[Assignment]:
    """One for each rank. A node's ranks are consecutive, since adjacent ranks communicate the most."""
    nodes: dict[str, list[Bundle]] = {}
    for bundle in bundles:
        nodes.setdefault(bundle.node, []).append(bundle)
    assignments: list[Assignment] = []
    for local in nodes.values():
        gpus = [bundle.gpu for bundle in local if bundle.gpu is not None]
        for local_rank, bundle in enumerate(local):
            own_args = replace(rank_args, rank=len(assignments), local_rank=local_rank, local_ranks=len(local))
            assignments.append(Assignment(bundle.index, own_args, gpus))
    return assignments


def _check_reachable(address: str, seconds: float) -> None:
    """Fails fast, since Ray itself would retry for minutes."""
    try:
        socket.create_connection(host_and_port(address, "--ray-address"), seconds).close()
    except OSError as error:
        raise StartupError(
            f"No Ray cluster answers at {address}: {error.strerror or error}. `ray start --head` starts one."
        ) from None


def _default_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def _portable_flags(flags: Flags) -> dict[str, Any]:
    """Ray's workers have another current folder, and perhaps another default device."""
    portable = {"device": flags.device}
    for name in PATHS:
        if (value := getattr(flags, name)) and (path := Path(value).expanduser()).exists():
            portable[name] = str(path.absolute())
    return portable


def _local_gpu_index(gpu: str) -> int:
    """Rank 0 is not one of Ray's workers, so it sees whichever GPUs this process does."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None and gpu.isdecimal():
        return int(gpu)
    if gpu not in (names := (visible or "").split(",")):
        raise StartupError(
            f"Ray has reserved GPU {gpu} for rank 0, but this process has no such GPU. Give it the "
            "CUDA_VISIBLE_DEVICES that `ray start` had."
        )
    return names.index(gpu)
