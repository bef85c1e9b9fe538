"""The child of `RayPlacement`. It reserves a bundle for each rank, and has an actor in each start that rank."""

import logging
import os
import signal
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import ray
from msgspec import json
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from headrace import version
from headrace.errors import StartupError
from headrace.launch.cluster.ranks import Children
from headrace.launch.cluster.ray_placement import Assignment, Bundle, Ended, Refused, Reserved, Wanted

POLL_SECONDS = 0.5


class RankActor:
    """The actor. Its rank is an ordinary child, which ends with it."""

    def describe(self, index: int) -> tuple[str, bytes]:
        node, gpus = ray.get_runtime_context().get_node_id(), ray.get_gpu_ids()
        bundle = Bundle(index, node, ray.util.get_node_ip_address(), str(gpus[0]) if gpus else None)
        return version.__version__, json.encode(bundle)

    def run(self, packed: bytes) -> str:
        assignment = json.decode(packed, type=Assignment)
        if assignment.gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(assignment.gpus)
        with closing(Children([assignment.seat])) as child:
            while not (ended := child.ended()):
                time.sleep(POLL_SECONDS)
        return ended[assignment.seat.rank]


def _reserve(wanted: Wanted) -> tuple[list[Any], list[Bundle]]:
    """The actors, and where they are."""
    try:
        ray.init(wanted.address, logging_level=logging.ERROR)
    except Exception as error:
        raise StartupError(
            f"could not be joined. Is this machine one of its nodes? Ray says: {_last_line(error)}"
        ) from None
    here = ray.get_runtime_context().get_node_id()
    shapes = [{wanted.resource: 1} for _ in range(wanted.ranks)]
    selectors = [{"ray.io/node-id": here}, *({} for _ in shapes[1:])]
    group = ray.util.placement_group(shapes, "PACK", bundle_label_selector=selectors)
    if not group.wait(wanted.timeout):
        raise StartupError(_shortage(wanted, here))
    needs = {"num_cpus": 0, f"num_{wanted.resource.lower()}s": 1}
    keeper = ray.remote(**needs)(RankActor)
    places = [PlacementGroupSchedulingStrategy(group, index) for index in range(wanted.ranks)]
    keepers = [keeper.options(scheduling_strategy=place).remote() for place in places]
    try:
        answers = ray.get([each.describe.remote(index) for index, each in enumerate(keepers)])
    except ray.exceptions.RayError as error:
        raise StartupError(f"could not run Headrace, which every node must have: {_last_line(error)}") from None
    if others := {theirs for theirs, _ in answers} - {version.__version__}:
        raise StartupError(f"has a node with Headrace {min(others)}, but this machine has {version.__version__}.")
    return keepers, [json.decode(packed, type=Bundle) for _, packed in answers]


def _shortage(wanted: Wanted, here: str) -> str:
    name, nodes = wanted.resource, [node for node in ray.nodes() if node["Alive"]]
    counts = {node["NodeID"]: node["Resources"].get(name, 0) for node in nodes}
    return (
        f"did not provide {wanted.ranks} {name}s, one of them on this machine, within {wanted.timeout:g} seconds "
        f"(--dist-timeout). Its {len(nodes)} node(s) have {sum(counts.values()):g}, of which "
        f"{ray.available_resources().get(name, 0):g} are free and {counts[here]:g} are on this machine."
    )


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2]


def _drive(pipe: Connection, wanted: Wanted, orders: Future[bytes]) -> None:
    try:
        keepers, bundles = _reserve(wanted)
    except StartupError as error:
        pipe.send_bytes(json.encode(Refused(str(error))))
        return
    pipe.send_bytes(json.encode(Reserved(bundles)))
    assignments = json.decode(orders.result(), type=list[Assignment])
    running = {keepers[each.bundle].run.remote(json.encode(each)): each.seat.rank for each in assignments}
    while running:
        (outcome,), _ = ray.wait(list(running))
        try:
            how = ray.get(outcome)
        except ray.exceptions.RayError as error:
            how = f"with its Ray actor ({_last_line(error)})"
        pipe.send_bytes(json.encode(Ended(running.pop(outcome), how)))


def _end_with_parent(pipe: Connection, orders: Future[bytes]) -> NoReturn:
    with suppress(EOFError, ConnectionError):
        orders.set_result(pipe.recv_bytes())
        pipe.recv_bytes()
    os._exit(0)


def main() -> None:
    pipe, orders = Connection(int(sys.argv[1])), Future[bytes]()
    listener = threading.Thread(target=_end_with_parent, args=(pipe, orders), daemon=True)
    listener.start()
    _drive(pipe, json.decode(sys.argv[2], type=Wanted), orders)
    listener.join()  # rank 0 needs its bundle until then


if __name__ == "__main__":
    # A service manager sends it to all, and the server must drain first. It is blocked, since Ray would set a handler.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    main()
